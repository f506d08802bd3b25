"""Drop the file writes of code that is being run a second time.

The code is not told. What it writes goes to a stand-in file in a scratch folder, and it reads that file back.
"""

import builtins
import contextlib
import functools
import io
import os
import pathlib
import shutil
import sys
import tempfile
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from lightning_devguard.compat.patching import patched

Access = Literal["look", "read", "write", "append", "update"]
WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_MOST_COPIED_BYTES = 64 << 20
_CACHE_VARIABLES = ("XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "TORCH_HOME", "TRITON_CACHE_DIR", "MPLCONFIGDIR")
# Common functions that open a file without looking up `open`, and where their path argument is.
_PAST_OPEN: tuple[tuple[Any, str, int, str, Access], ...] = (
    (torch, "save", 1, "f", "write"),
    (np, "savetxt", 0, "fname", "write"),
    (np, "loadtxt", 0, "fname", "read"),
)
# Trainers in two threads could undo their patches out of order, and leave one in place for good.
_ONE_THREAD = threading.RLock()


def _is_path(value: Any) -> bool:
    return isinstance(value, (str, bytes, os.PathLike))


def _real(path: Any) -> str:
    return os.path.realpath(os.fsdecode(path))


def is_inside(path: Any, folders: Sequence[str]) -> bool:
    """Whether changing `path` changes nothing outside `folders`, which are real paths. A descriptor is open already."""
    if not _is_path(path) or os.fsdecode(path) == os.devnull:
        return True
    real = Path(_real(path))
    return any(real.is_relative_to(folder) for folder in folders)


def _access_of_mode(mode: str) -> Access:
    if "w" in mode or "x" in mode:
        return "write"
    if "a" in mode:
        return "append"
    return "update" if "+" in mode else "read"


def _access_of_flags(flags: int) -> Access:
    if flags & (os.O_TRUNC | os.O_EXCL):
        return "write"
    if flags & os.O_APPEND:
        return "append"
    return "update" if flags & WRITING_FLAGS else "read"


class WriteRedirector:
    """Stands in for Python's file functions while it is `installed`.

    Attributes:
        dropped: The paths that were to be written, made, moved or removed, as the code named them.
        unread: The real paths of the binary files that were written, and that Python has not opened since.
        project: Where to look for a relative path that the scratch folder lacks, while the code runs in there.
    """

    def __init__(self, scratch: str, *, exempt: Sequence[str] = (), thread: int | None = None) -> None:
        """Writes into the `exempt` folders are real. With a `thread`, so are those of all other threads."""
        self.dropped: list[str] = []
        self.unread: set[str] = set()
        self.project: str | None = None
        self._scratch = _real(scratch)
        self._writable = [self._scratch, *map(_real, exempt)]
        self._thread = thread
        self._stand_ins: dict[str, str] = {}
        # These are about to be patched. In a nested redirector they are the enclosing one's.
        self._open = io.open
        self._stat = os.stat
        self._mkdir = os.mkdir
        self._replace = os.replace

    def _is_watched(self, path: Any) -> bool:
        return _is_path(path) and self._thread in (None, threading.get_ident())

    def _is_protected(self, path: Any) -> bool:
        return self._is_watched(path) and not is_inside(path, self._writable)

    def _size(self, path: Any) -> int | None:
        try:
            return self._stat(path).st_size
        except (OSError, ValueError):
            return None

    def redirect(self, path: Any, access: Access) -> Any:
        """The path to use in place of `path`."""
        if not self._is_watched(path):
            return path
        if access in ("look", "read"):
            return self._for_reading(path, access)
        if self._is_protected(path):
            return self._for_writing(path, access)
        if self.project is not None and not os.path.isabs(path):
            return self._for_relative_writing(path, access)
        return path

    def _for_reading(self, path: Any, access: Access) -> Any:
        if self.project is not None and not os.path.isabs(path) and self._size(path) is None:
            path = os.path.join(self.project, os.fsdecode(path))
        if not self._stand_ins:
            return path
        real = _real(path)
        if access == "read":
            self.unread.discard(real)
        return self._stand_ins.get(real, path)

    def _for_relative_writing(self, path: Any, access: Access) -> Any:
        """The file, or its folder, may exist only where the user's script ran."""
        original = self._for_reading(path, "look")
        if access == "update" and self._size(path) is None and self._size(original) is not None:
            return self.redirect(original, access)
        with contextlib.suppress(OSError):
            os.makedirs(os.path.dirname(_real(path)), exist_ok=True)
        return path

    def _for_writing(self, path: Any, access: Access) -> Any:
        real = _real(path)
        self.dropped.append(os.fsdecode(path))
        if real in self._stand_ins:
            return self._stand_ins[real]
        size = self._size(real) if access != "write" and os.path.isfile(real) else None
        if access == "update" and size is not None and size > _MOST_COPIED_BYTES:
            return path  # an empty stand-in would give wrong values, so this is left to be refused
        stand_in = self._new_stand_in(real)
        if size is not None and size <= _MOST_COPIED_BYTES:
            with self._open(real, "rb") as source, self._open(stand_in, "wb") as copy:
                shutil.copyfileobj(source, copy)
        return stand_in

    def _new_stand_in(self, real: str) -> str:
        with contextlib.suppress(FileExistsError):
            self._mkdir(self._scratch, 0o700)
        parent, name = os.path.split(real)
        if parent not in self._stand_ins:  # in a folder that the code has made, it may list what it wrote
            name = uuid.uuid4().hex + Path(real).suffix[:20]  # some writers choose their format by the suffix
        self._stand_ins[real] = os.path.join(self._stand_ins.get(parent, self._scratch), name)
        return self._stand_ins[real]

    def wrap(self, real: Callable[..., Any], position: int, keyword: str, access: Access) -> Callable[..., Any]:
        """Redirect one argument of a function that hands a path to native code."""

        def redirect(path: Any) -> Any:
            if access == "write" and self._is_protected(path):
                self.unread.add(_real(path))
            return self.redirect(path, access)

        @functools.wraps(real)
        def redirected(*args: Any, **kwargs: Any) -> Any:
            if len(args) > position:
                args = (*args[:position], redirect(args[position]), *args[position + 1 :])
            elif keyword in kwargs:
                kwargs[keyword] = redirect(kwargs[keyword])
            return real(*args, **kwargs)

        return redirected

    def _open_file(self, real: Callable[..., Any], file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("opener") is not None:  # it calls `os.open`
            return real(file, mode, *args, **kwargs)
        access = _access_of_mode(mode)
        if access == "write" and "b" in mode and self._is_protected(file):
            self.unread.add(_real(file))
        return real(self.redirect(file, access), mode, *args, **kwargs)

    def _open_descriptor(self, real: Callable[..., Any], path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("dir_fd") is None and not flags & getattr(os, "O_DIRECTORY", 0):
            path = self.redirect(path, _access_of_flags(flags))
        return real(path, flags, *args, **kwargs)

    def _look(self, real: Callable[..., Any], path: Any = None, *args: Any, **kwargs: Any) -> Any:
        # `realpath` must see the real files, and under Python 3.10 `Path.lstat` comes through here.
        if kwargs.get("dir_fd") is None and kwargs.get("follow_symlinks", True):
            path = self.redirect(path, "look")
        return real(path, *args, **kwargs)

    def _make_folder(self, real: Callable[..., Any], path: Any, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("dir_fd") is not None or not self._is_watched(path):
            real(path, *args, **kwargs)
        elif not self._is_protected(path):
            real(self.redirect(path, "write"), *args, **kwargs)
        elif not os.path.isdir(path):
            self.dropped.append(os.fsdecode(path))
            self._mkdir(self._new_stand_in(_real(path)))

    def _change(self, real: Callable[..., Any], path: Any, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("dir_fd") is not None or not self._is_watched(path):
            real(path, *args, **kwargs)
        elif self._is_protected(self._for_reading(path, "look")):
            self.dropped.append(os.fsdecode(path))
        elif not self._is_protected(path):
            real(path, *args, **kwargs)

    def _remove(self, real: Callable[..., Any], path: Any, *args: Any, **kwargs: Any) -> None:
        if self._is_protected(path):
            removed = _real(path)
            if removed in self._stand_ins:
                with contextlib.suppress(OSError):
                    real(self._stand_ins[removed], *args, **kwargs)
            for name in [name for name in self._stand_ins if Path(name).is_relative_to(removed)]:
                del self._stand_ins[name]
                self.unread.discard(name)
        self._change(real, path, *args, **kwargs)

    def _move(self, real: Callable[..., Any], src: Any, dst: Any, **kwargs: Any) -> None:
        if not self._is_watched(src) or any(value is not None for value in kwargs.values()):
            real(src, dst, **kwargs)
            return
        source = self._for_reading(src, "read")
        if self._is_protected(source):
            self.dropped.append(os.fsdecode(src))
            return
        self._replace(source, self.redirect(dst, "write"))
        self._stand_ins.pop(_real(src), None)

    def _link(self, real: Callable[..., Any], src: Any, dst: Any, *args: Any, **kwargs: Any) -> None:
        # The new name is judged by its folder, since an old link of that name may lead anywhere.
        if self._is_watched(dst) and self._is_protected(os.path.dirname(os.path.abspath(dst))):
            self.dropped.append(os.fsdecode(dst))
        else:
            real(src, dst, *args, **kwargs)

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        in_os: dict[str, Callable[..., Any]] = {
            "open": self._open_descriptor,
            "stat": self._look,
            "listdir": self._look,
            "scandir": self._look,
            "mkdir": self._make_folder,
            "remove": self._remove,
            "unlink": self._remove,
            "rmdir": self._remove,
            "chmod": self._change,
            "utime": self._change,
            "truncate": self._change,
            "rename": self._move,
            "replace": self._move,
            "link": self._link,
            "symlink": self._link,
        }
        patches = [(os, name, through) for name, through in in_os.items()]
        patches += [
            (builtins, "open", self._open_file),
            (io, "open", self._open_file),
            (shutil, "rmtree", self._remove),
        ]
        with contextlib.ExitStack() as stack:
            for owner, name, through in patches:
                stack.enter_context(patched(owner, name, functools.partial(through, getattr(owner, name))))
            for owner, name, position, keyword, access in _PAST_OPEN:
                stack.enter_context(patched(owner, name, self.wrap(getattr(owner, name), position, keyword, access)))
            if sys.version_info < (3, 11):  # there, pathlib keeps its own references to these functions
                for name in in_os.keys() - {"remove", "utime", "truncate"}:
                    function = io.open if name == "open" else getattr(os, name)
                    stack.enter_context(patched(pathlib._normal_accessor, name, function))
            yield


def _caches() -> list[str]:
    named = [os.environ[name] for name in _CACHE_VARIABLES if os.environ.get(name)]
    return ["/dev", os.path.expanduser("~/.cache"), os.path.expanduser("~/.triton"), *named]


@contextlib.contextmanager
def redirect_writes() -> Iterator[None]:
    """Drop this thread's writes in the training process. Libraries may still fill their caches, as in training."""
    # The folder is made at the first write, since most code has none and a killed run would leave it behind.
    scratch = os.path.join(tempfile.gettempdir(), f"devguard-{uuid.uuid4().hex}")
    with _ONE_THREAD:
        try:
            with WriteRedirector(scratch, exempt=_caches(), thread=threading.get_ident()).installed():
                yield
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
