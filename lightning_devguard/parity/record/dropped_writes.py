"""Drop the file writes of code that is being run a second time."""

import builtins
import contextlib
import hashlib
import io
import os
import pathlib
import shutil
import sys
import tempfile
import threading
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from lightning_devguard.compat.patching import patched

_CACHE_VARIABLES = ("XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "TORCH_HOME", "TRITON_CACHE_DIR", "MPLCONFIGDIR")
# Trainers in two threads could undo their patches out of order, and leave one in place for good.
_ONE_THREAD = threading.RLock()


def is_harmless(path: Any, scratch: str) -> bool:
    """Whether `path` is none of the user's own files: it is in `scratch`, a device or a library's cache."""
    if not isinstance(path, (str, bytes, os.PathLike)):
        return True
    target = Path(os.path.realpath(os.fsdecode(path)))
    caches = [os.environ[name] for name in _CACHE_VARIABLES if os.environ.get(name)]
    folders = (scratch, "/dev", os.path.expanduser("~/.cache"), os.path.expanduser("~/.triton"), *caches)
    return "__pycache__" in target.parts or any(target.is_relative_to(os.path.realpath(f)) for f in folders)


class WriteRedirector:
    """Sends writes into a scratch folder, and reads of what was written there after them."""

    def __init__(self, scratch: str, project: str | None) -> None:
        self.dropped: list[str] = []  # the paths that were to be written
        self.scratch, self.project, self.thread = scratch, project, threading.get_ident()
        self._mkdir = os.mkdir  # as it is before a nested redirector patches it
        self._written: set[str] = set()  # an enclosing redirector sends these elsewhere, so `scratch` lacks them

    def applies(self, path: Any) -> bool:
        return threading.get_ident() == self.thread and not is_harmless(path, self.scratch)

    def redirect(self, path: Any, writing: bool) -> Any:
        if threading.get_ident() != self.thread or not isinstance(path, (str, bytes, os.PathLike)):
            return path
        name = os.fsdecode(path)
        real = os.path.realpath(name)
        if Path(real).is_relative_to(os.path.realpath(self.scratch)):
            if writing:  # a relative path, whose folder exists only where the user's script ran
                with contextlib.suppress(OSError):
                    os.makedirs(os.path.dirname(real), exist_ok=True)
            elif self.project and not os.path.exists(name):
                return os.path.join(self.project, name)
            return path
        target = os.path.join(self.scratch, hashlib.sha256(os.fsencode(real)).hexdigest()[:24])
        if not (writing or target in self._written or os.path.exists(target)) or not self.applies(path):
            return path
        self._written.add(target)
        self.dropped += [name] * writing
        with contextlib.suppress(FileExistsError):
            self._mkdir(self.scratch, 0o700)
        return target

    def wrap_open(self, real: Callable[..., Any]) -> Callable[..., Any]:
        def open_(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
            if "opener" not in kwargs:
                file = self.redirect(file, writing=bool(set(mode) & set("wax+")))
            return real(file, mode, *args, **kwargs)

        return open_

    def wrap_save(self, real: Callable[..., Any]) -> Callable[..., Any]:
        return lambda obj, f, *args, **kwargs: real(obj, self.redirect(f, writing=True), *args, **kwargs)

    def wrap_change(self, real: Callable[..., Any], paths: int) -> Callable[..., Any]:
        def change(*args: Any, **kwargs: Any) -> Any:
            if kwargs.get("dir_fd") is None and any(self.applies(path) for path in args[:paths]):
                return None
            return real(*args, **kwargs)

        return change


@contextlib.contextmanager
def redirect_writes(scratch: str | None = None, project: str | None = None) -> Iterator[WriteRedirector]:
    """Keep this thread's `open`, `torch.save` and file operations inside `scratch`, by default a temporary folder.

    A relative path that is read and is not in `scratch` is looked for in `project`.
    """
    with _ONE_THREAD, contextlib.ExitStack() as stack:
        if scratch is None:  # made at the first write, since most code has none and a killed run would leave it behind
            scratch = os.path.join(tempfile.gettempdir(), f"devguard-{uuid.uuid4().hex}")
            stack.callback(shutil.rmtree, scratch, ignore_errors=True)
        redirector = WriteRedirector(scratch, project)
        for owner in (builtins, io):
            stack.enter_context(patched(owner, "open", redirector.wrap_open(owner.open)))
        stack.enter_context(patched(torch, "save", redirector.wrap_save(torch.save)))
        operations = {"mkdir": 1, "remove": 1, "unlink": 1, "rmdir": 1, "chmod": 1, "rename": 2, "replace": 2}
        for name, paths in operations.items():
            stack.enter_context(patched(os, name, redirector.wrap_change(getattr(os, name), paths)))
        if sys.version_info < (3, 11):  # there, pathlib keeps its own references to these functions
            for name in {"open", *operations} - {"remove"}:
                stack.enter_context(
                    patched(pathlib._normal_accessor, name, getattr(io if name == "open" else os, name))
                )
        yield redirector
