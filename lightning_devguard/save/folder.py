"""A folder, local or remote, in which a file appears whole or not at all."""

import contextlib
import errno
import hashlib
import math
import os
import posixpath
import re
import shutil
import socket
import time
import uuid
from collections.abc import Callable, Iterator
from typing import IO, TYPE_CHECKING

import psutil
from fsspec import AbstractFileSystem
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem
from fsspec.spec import AbstractBufferedFile

from lightning_devguard.compat.lightning import SHARDED_REST
from lightning_devguard.files.manifest import DEFAULT_FOLDER, REPORT_SUFFIX, SIDECAR_SUFFIX

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

Fill = Callable[[IO[bytes]], object]
_OBJECT_STORES = {"s3", "gs", "gcs", "abfs", "az"}
# How mounts of object stores refuse a rename.
_NO_RENAME = {errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EPERM, errno.EXDEV}
ABANDONED_AFTER_S = 3600.0
# A temporary file's name says who writes it, so that a later run can tell a dead run's from a live one's.
_TEMPORARY = re.compile(r"\.(?P<target>.+)\.(?P<host>[0-9a-f]{8})-(?P<pid>\d+)-(?P<started>\d+)-[0-9a-f]{8}\.tmp")
# The identity of each file that this process wrote, by its path. It tells the guard's reports from a user's files.
_OWN_FILES: dict[str, object] = {}


def checkpoint_stem(epoch: int, step: int) -> str:
    return f"epoch={epoch}-step={step}"


def default_folder(trainer: "Trainer") -> str:
    """ModelCheckpoint's rule. `trainer.log_dir` follows it for two loggers only."""
    if not trainer.loggers:
        return os.path.join(trainer.default_root_dir, DEFAULT_FOLDER)
    logger = trainer.loggers[0]
    root = trainer.default_root_dir if logger.save_dir is None else logger.save_dir
    version = logger.version if isinstance(logger.version, str) else f"version_{logger.version}"
    return os.path.join(root, str(logger.name), version, DEFAULT_FOLDER)


def open_folder(location: str) -> "Folder":
    """The folder at a path or an fsspec URL. It is made when the first file is written."""
    # Lightning writes in a transaction on the cached filesystem object, which would capture another thread's files.
    fs, root = url_to_fs(location, skip_instance_cache=True)
    if type(fs) is LocalFileSystem:
        return _LocalFolder(fs, root, os.path.abspath(root))
    is_store = _OBJECT_STORES.intersection([fs.protocol] if isinstance(fs.protocol, str) else fs.protocol)
    return (_ObjectStoreFolder if is_store else Folder)(fs, root.rstrip("/"), location.rstrip("/"))


class Folder:
    """Files go by their bare names. `location` is what the user would pass to reach the folder."""

    def __init__(self, fs: AbstractFileSystem, root: str, location: str) -> None:
        self.location = location
        self._fs = fs
        self._root = root
        self.can_rename = True  # as far as is known

    def path(self, name: str) -> str:
        return posixpath.join(self.location, name)

    def probe(self) -> None:
        """Do all that a save does, raising what it would raise, and leave nothing behind."""
        existed = self._exists()
        name = temporary_name("probe")
        self.write(name, lambda file: file.write(b"\0"), exclusive=True)
        self.remove(name)
        if not existed:
            with contextlib.suppress(OSError):
                self._fs.rmdir(self._root)

    def add(self, stem: str, fill: Fill) -> str:
        """Write `stem.ckpt`, or a variant if that name is taken, and return the name."""
        return next(name for name in _names_for(stem) if self.write(name, fill, exclusive=True))

    def reserve(self, stem: str) -> tuple[str, str]:
        """A free name for a folder of shards, and the temporary file that holds the name until it is removed."""
        self._make()
        for name in _names_for(stem):
            self._fs.pipe_file(self._at(temporary := temporary_name(name)), b"")
            if self._is_free(name, temporary):
                break
            self.remove(temporary)
        return name, temporary

    def below(self, name: str) -> "Folder":
        return type(self)(self._fs, self._at(name), self.path(name))

    def write(self, name: str, fill: Fill, *, exclusive: bool = False) -> bool:
        """Write beside `name` and rename. If `exclusive`, return False rather than take a name that is in use."""
        temporary = temporary_name(name)
        self._make()
        try:
            written = self._write(name, temporary, fill, exclusive)
            if not written:
                self.remove(temporary)
        except BaseException:
            with contextlib.suppress(Exception):
                self.remove(temporary)
            raise
        if written:
            _OWN_FILES[self.path(name)] = self.identity(name)
        return written

    def write_own(self, name: str, fill: Fill) -> bool:
        """Write a checkpoint's companion, such as its report. Return False if someone else's file has that name."""
        return self.write(name, fill, exclusive=not self._is_own(name))

    def remove_companions(self, checkpoint: str) -> None:
        """Remove what this process wrote under names that extend the checkpoint's, unless it has been edited since."""
        for name in self._companions(checkpoint):
            if self._is_own(name):
                self.remove(name)

    def bytes_with_companions(self, checkpoint: str) -> int:
        total = 0
        for name in (checkpoint, *self._companions(checkpoint)):
            with contextlib.suppress(FileNotFoundError):
                total += self._fs.du(self._at(name))
        return total

    def free_bytes(self) -> float:
        """Only a local disk can be asked."""
        return math.inf

    def _companions(self, checkpoint: str) -> list[str]:
        prefix = self.path(f"{checkpoint}.")
        return [os.path.basename(path) for path in list(_OWN_FILES) if path.startswith(prefix)]

    def _is_own(self, name: str) -> bool:
        written = _OWN_FILES.get(self.path(name))
        return written is not None and written == self.identity(name)

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._fs.rm_file(self._at(name))
        _OWN_FILES.pop(self.path(name), None)

    def remove_checkpoint(self, name: str) -> None:
        """Remove a file, or a folder of shards. That ceases to be a checkpoint before any shard goes."""
        if not self._fs.isdir(self._at(name)):
            self.remove(name)
            return
        shards = self.below(name)
        for file in (SHARDED_REST, *shards.names()):
            shards.remove(file)
        if self._fs.exists(self._at(name)):
            self._fs.rmdir(self._at(name))

    def identity(self, name: str) -> tuple[object, ...] | None:
        """What changes when another file takes this name. None if there is no such file."""
        self._fs.invalidate_cache()
        try:
            info = self._fs.info(self._at(name))
        except (FileNotFoundError, NotADirectoryError):
            return None
        if info["type"] == "directory":
            return "directory", self.below(name).identity(SHARDED_REST)
        return tuple(info.get(key) for key in ("size", "mtime", "ETag", "etag"))

    def remove_stale_temp_files(self) -> None:
        """Delete the temporary files of runs that were killed. What cannot be deleted does no harm."""
        with contextlib.suppress(OSError):
            for name in self.names():
                with contextlib.suppress(OSError, NotImplementedError):
                    if (match := _TEMPORARY.fullmatch(name)) and self._is_abandoned(match):
                        self._remove_unfinished_shards(match["target"], name)
                        self.remove(name)

    def of_every_version(self) -> list["Folder"]:
        """The default folders of all runs of the logger whose default folder this is. Each run has a new version."""
        parent = self._grandparent()
        with contextlib.suppress(OSError):
            return [parent.below(version).below(DEFAULT_FOLDER) for version in parent.names()]
        return []

    def names(self) -> list[str]:
        self._fs.invalidate_cache()
        return [posixpath.basename(path.rstrip("/")) for path in self._fs.ls(self._root, detail=False)]

    def _grandparent(self) -> "Folder":
        return open_folder(posixpath.dirname(posixpath.dirname(self.location)))

    def _exists(self) -> bool:
        return bool(self._fs.exists(self._root))

    def _make(self) -> None:
        self._fs.makedirs(self._root, exist_ok=True)

    def _write(self, name: str, temporary: str, fill: Fill, exclusive: bool) -> bool:
        if exclusive and not self._claim(name, temporary):
            return False
        with self._fs.open(self._at(temporary), "wb") as file:
            fill(file)
        self._fs.mv(self._at(temporary), self._at(name))
        return True

    def _claim(self, name: str, temporary: str) -> bool:
        self._fs.pipe_file(self._at(temporary), b"")
        return self._is_free(name, temporary)

    def _is_free(self, name: str, temporary: str) -> bool:
        """Whether nobody has or is writing `name`, and its companions' names are free too.

        Call it once `temporary` exists. Of two runs that want one name, at least one then sees the other's file. That
        needs neither locks nor hard links, which many filesystems lack. The finished file is looked for last, since a
        rival's temporary file may be renamed during the listing.
        """
        names = self.names()
        if name + SIDECAR_SUFFIX in names or name + REPORT_SUFFIX in names:
            return False
        return not _has_rival(names, name, temporary) and self.identity(name) is None

    def _at(self, name: str) -> str:
        return f"{self._root}/{name}"

    def _remove_unfinished_shards(self, name: str, temporary: str) -> None:
        """Remove the folder `name` that a killed run left. Its file `temporary` has kept other runs from that name."""
        if self.identity(name) == ("directory", None) and not _has_rival(self.names(), name, temporary):
            files = self.below(name).names()
            if all(file.endswith((".distcp", ".metadata", ".tmp")) for file in files):
                self.remove_checkpoint(name)

    def _is_abandoned(self, match: re.Match[str]) -> bool:
        """Whether nobody writes this temporary file any more."""
        if match["host"] != _host():
            return time.time() - self._fs.modified(self._at(match[0])).timestamp() > ABANDONED_AFTER_S
        try:
            process = psutil.Process(int(match["pid"]))
            return process.status() == psutil.STATUS_ZOMBIE or abs(_started(process) - int(match["started"])) > 1
        except psutil.NoSuchProcess:
            return True
        except psutil.AccessDenied:
            return False


class _ObjectStoreFolder(Folder):
    """An upload appears whole when it is closed, so it goes straight to its name.

    A rename would copy and delete, and on Azure the source may be gone before the copy is complete.
    """

    def _exists(self) -> bool:
        return True

    def _make(self) -> None:
        """There are no folders, and asking for one would create a mistyped bucket."""

    def _write(self, name: str, temporary: str, fill: Fill, exclusive: bool) -> bool:
        if exclusive and not self._claim(name, temporary):
            return False
        file: AbstractBufferedFile = self._fs.open(self._at(name), "wb")
        try:
            fill(file)
            file.close()
        except BaseException:
            with contextlib.suppress(Exception):
                file.discard()
            file.closed = True  # or its finalizer would publish the part that was written
            if exclusive:
                # A zonal bucket shows an upload from its first byte on, and `discard` does nothing there.
                with contextlib.suppress(Exception):
                    self.remove(name)
            raise
        if exclusive:
            self.remove(temporary)
        return True


class _LocalFolder(Folder):
    """Adds what fsspec leaves out: fsync, and a rename that turns into a copy only on a mount that has no other."""

    def path(self, name: str) -> str:
        return os.path.join(self.location, name)

    def probe(self) -> None:
        # Making the folder and removing it again could pull it from under a run that starts at the same moment.
        nearest = self.location
        while not os.path.lexists(nearest) and nearest != os.path.dirname(nearest):
            nearest = os.path.dirname(nearest)
        if not os.path.isdir(nearest):
            raise NotADirectoryError(f"{nearest} is not a folder")
        Folder.probe(existing := _LocalFolder(self._fs, nearest, nearest))
        self.can_rename = existing.can_rename

    def names(self) -> list[str]:
        return os.listdir(self._root)

    def free_bytes(self) -> float:
        usage = shutil.disk_usage(self._root)
        return usage.free if usage.total else math.inf  # some mounts report no size at all

    def _grandparent(self) -> Folder:
        location = os.path.dirname(os.path.dirname(self.location))
        return _LocalFolder(self._fs, location, location)

    def _write(self, name: str, temporary: str, fill: Fill, exclusive: bool) -> bool:
        # Opened only once, since a mount of an object store may refuse to open an existing file for writing.
        with self._fs.open(self._at(temporary), "wb") as file:
            if exclusive and not self._is_free(name, temporary):
                return False
            fill(file)
            _sync(file)
        self._rename(temporary, name)
        return True

    def _copy(self, source: str, target: str) -> None:
        self.remove(target)
        try:
            with open(self._at(source), "rb") as whole, self._fs.open(self._at(target), "wb") as file:
                shutil.copyfileobj(whole, file, 2**24)
                _sync(file)
        except BaseException:
            with contextlib.suppress(OSError):
                self.remove(target)
            raise

    def _rename(self, source: str, target: str) -> None:
        try:
            os.replace(self._at(source), self._at(target))
        except OSError as error:
            if error.errno not in _NO_RENAME:
                raise
            self.can_rename = False
            self._copy(source, target)
            self.remove(source)
        # The new name must be on disk before an older file goes. Windows and some mounts cannot sync a folder.
        with contextlib.suppress(OSError):
            descriptor = os.open(self._root, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def _sync(file: IO[bytes]) -> None:
    file.flush()
    os.fsync(file.fileno())


def _names_for(stem: str) -> Iterator[str]:
    yield f"{stem}.ckpt"
    while True:
        yield f"{stem}-{uuid.uuid4().hex[:8]}.ckpt"


def _has_rival(names: list[str], target: str, own: str) -> bool:
    """Whether another temporary file than `own` is to become `target`."""
    return any((match := _TEMPORARY.fullmatch(name)) and match["target"] == target for name in names if name != own)


def temporary_name(target: str) -> str:
    """A new name under which this process can write what is to become `target`."""
    return f".{target}.{_host()}-{os.getpid()}-{_started(psutil.Process())}-{uuid.uuid4().hex[:8]}.tmp"


def _host() -> str:
    """Stands for the processes that this one can see. Containers may share a host name but not their process ids."""
    namespace = os.path.basename(os.path.realpath("/proc/self/ns/pid"))
    return hashlib.sha256(f"{socket.gethostname()} {namespace}".encode()).hexdigest()[:8]


def _started(process: psutil.Process) -> int:
    """Tells apart processes that had the same id. It counts from boot, so that setting the clock changes nothing."""
    return max(0, round(process.create_time() - psutil.boot_time()))
