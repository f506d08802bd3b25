"""A folder, local or remote, in which a file appears whole or not at all."""

import contextlib
import hashlib
import os
import posixpath
import re
import socket
import time
import uuid
from collections.abc import Callable
from typing import IO, TYPE_CHECKING

import psutil
from fsspec import AbstractFileSystem
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from lightning_devguard.checkpoint.manifest import DEFAULT_FOLDER, SIDECAR_SUFFIX

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

Fill = Callable[[IO[bytes]], object]
# These have no folders to make, and asking for one would create a mistyped bucket.
_OBJECT_STORES = {"s3", "gs", "gcs", "abfs", "az"}
ABANDONED_AFTER_S = 3600.0
# A temporary file's name says who writes it, so that a later run can tell a dead run's from a live one's.
_TEMPORARY = re.compile(r"\.(?P<target>.+)\.(?P<host>[0-9a-f]{8})-(?P<pid>\d+)-(?P<started>\d+)-[0-9a-f]{8}\.tmp")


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
    return Folder(fs, root.rstrip("/"), location.rstrip("/"))


class Folder:
    """Files go by their bare names. `location` is what the user would pass to reach the folder."""

    def __init__(self, fs: AbstractFileSystem, root: str, location: str) -> None:
        self.location = location
        self._fs = fs
        self._root = root
        self._has_folders = _OBJECT_STORES.isdisjoint([fs.protocol] if isinstance(fs.protocol, str) else fs.protocol)

    def path(self, name: str) -> str:
        return posixpath.join(self.location, name)

    def probe(self) -> None:
        """Do all that a save does, raising what it would raise, and leave nothing behind."""
        existed = not self._has_folders or self._fs.exists(self._root)
        name = temporary_name("probe")
        self.write(name, lambda file: file.write(b"\0"), exclusive=True)
        self.remove(name)
        if not existed:
            with contextlib.suppress(OSError):
                self._fs.rmdir(self._root)

    def add(self, stem: str, fill: Fill) -> str:
        """Write `stem.ckpt`, or a variant if that name is taken, and return the name."""
        name = f"{stem}.ckpt"
        while not self.write(name, fill, exclusive=True):
            name = f"{stem}-{uuid.uuid4().hex[:8]}.ckpt"
        return name

    def write(self, name: str, fill: Fill, *, exclusive: bool = False) -> bool:
        """Write beside `name` and rename. If `exclusive`, return False rather than take a name that is in use."""
        temporary = temporary_name(name)
        if self._has_folders:
            self._fs.makedirs(self._root, exist_ok=True)
        try:
            if exclusive and not self._claim(name, temporary):
                self.remove(temporary)
                return False
            with self._fs.open(self._at(temporary), "wb") as file:
                fill(file)
                self._flush(file)
            self._rename(temporary, name)
        except BaseException:
            with contextlib.suppress(Exception):
                self.remove(temporary)
            raise
        return True

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._fs.rm_file(self._at(name))

    def identity(self, name: str) -> tuple[object, ...] | None:
        """What changes when another file takes this name. None if there is no such file."""
        self._fs.invalidate_cache()
        try:
            info = self._fs.info(self._at(name))
        except (FileNotFoundError, NotADirectoryError):
            return None
        return tuple(info.get(key) for key in ("size", "mtime", "ETag", "etag"))

    def remove_stale_temp_files(self) -> None:
        """Delete the temporary files of runs that were killed. What cannot be deleted does no harm."""
        with contextlib.suppress(OSError):
            for name in self.names():
                with contextlib.suppress(OSError, NotImplementedError):
                    if self._is_abandoned(name):
                        self.remove(name)

    def of_every_version(self) -> list["Folder"]:
        """The default folders of all runs of the logger whose default folder this is. Each run has a new version."""
        parent = open_folder(posixpath.dirname(posixpath.dirname(self.location)))
        with contextlib.suppress(OSError):
            below = [f"{version}/{DEFAULT_FOLDER}" for version in parent.names()]
            return [type(self)(parent._fs, parent._at(path), parent.path(path)) for path in below]
        return []

    def names(self) -> list[str]:
        self._fs.invalidate_cache()
        return [posixpath.basename(path.rstrip("/")) for path in self._fs.ls(self._root, detail=False)]

    def _claim(self, name: str, temporary: str) -> bool:
        """Announce first and look second: of two runs that want one name, at least one sees the other.

        That needs neither locks nor hard links, which many filesystems lack. The finished file is looked for last,
        since a rival's temporary file may be renamed during the listing.
        """
        self._fs.pipe_file(self._at(temporary), b"")
        for other in self.names():
            match = _TEMPORARY.fullmatch(other)
            is_rival = match and match["target"] == name and other != temporary
            if is_rival or other == name + SIDECAR_SUFFIX:
                return False
        return self.identity(name) is None

    def _at(self, name: str) -> str:
        return f"{self._root}/{name}"

    def _is_abandoned(self, name: str) -> bool:
        """Whether `name` is a temporary file of the guard's that nobody writes any more."""
        if not (match := _TEMPORARY.fullmatch(name)):
            return False
        if match["host"] != _host():
            return time.time() - self._fs.modified(self._at(name)).timestamp() > ABANDONED_AFTER_S
        try:
            process = psutil.Process(int(match["pid"]))
            return process.status() == psutil.STATUS_ZOMBIE or abs(_started(process) - int(match["started"])) > 1
        except psutil.NoSuchProcess:
            return True
        except psutil.AccessDenied:
            return False

    def _flush(self, file: IO[bytes]) -> None:
        """Closing a remote file commits it."""

    def _rename(self, source: str, target: str) -> None:
        self._fs.mv(self._at(source), self._at(target))


class _LocalFolder(Folder):
    """Adds what fsspec leaves out: fsync, and a rename that never turns into a copy."""

    def probe(self) -> None:
        # Making the folder and removing it again could pull it from under a run that starts at the same moment.
        nearest = self.location
        while not os.path.lexists(nearest) and nearest != os.path.dirname(nearest):
            nearest = os.path.dirname(nearest)
        if not os.path.isdir(nearest):
            raise NotADirectoryError(f"{nearest} is not a folder")
        Folder.probe(_LocalFolder(self._fs, nearest, nearest))

    def names(self) -> list[str]:
        return os.listdir(self._root)

    def _flush(self, file: IO[bytes]) -> None:
        file.flush()
        os.fsync(file.fileno())

    def _rename(self, source: str, target: str) -> None:
        os.replace(self._at(source), self._at(target))
        # The new name must be on disk before an older file goes. Windows and some mounts cannot sync a folder.
        with contextlib.suppress(OSError):
            descriptor = os.open(self._root, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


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
