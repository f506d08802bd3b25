"""Keep the worker out of the user's world. What `redirect_writes` does not catch, an audit hook refuses."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

from lightning_devguard.compat.patching import patched
from lightning_devguard.parity.record.dropped_writes import WriteRedirector, is_harmless, redirect_writes

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
# Audit events that change a file, with the positions of the paths that they change.
_CHANGES = {"os.remove": (0,), "os.rmdir": (0,), "os.mkdir": (0,), "os.truncate": (0,), "os.rename": (0, 1)}
_CHANGES |= {"os.link": (1,), "os.symlink": (1,), "shutil.rmtree": (0,), "sqlite3.connect": (0,)}
_REACHING_OUT = {"subprocess.Popen", "os.system", "os.exec", "os.posix_spawn", "socket.connect"}


class RefusedError(PermissionError):
    pass


class Sandbox:
    """An audit hook cannot be removed, so a process makes one Sandbox and keeps it."""

    def __init__(self, scratch: str, allowed: str) -> None:
        """Code runs in `scratch`. Anything under `allowed`, which holds it, may be changed."""
        self._scratch, self._allowed = scratch, allowed
        self._active = self._replaying = False
        self._redirectors: list[WriteRedirector] = []
        sys.addaudithook(self._audit)

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        if not self._active:
            return
        if event in _REACHING_OUT and self._replaying:
            raise RefusedError(f"a replayed step may not use {event}")
        positions = (0,) if event == "open" and args[2] & _WRITING else _CHANGES.get(event, ())
        if event in ("os.remove", "os.rmdir") and args[1] not in (None, -1):
            return  # a name inside an open folder: `shutil.rmtree` at work, on a root that was checked
        for path in (args[position] for position in positions):
            if path != ":memory:" and not is_harmless(path, self._allowed):
                raise RefusedError(f"the reload check may not write to {os.fsdecode(path)}")

    @contextlib.contextmanager
    def _inside(self, cwd: str, project: str | None, replaying: bool) -> Iterator[None]:
        before = os.getcwd(), self._active, self._replaying
        os.chdir(cwd if os.path.isdir(cwd) else self._scratch)
        self._active, self._replaying = True, replaying
        try:
            with redirect_writes(self._scratch, project) as redirector, contextlib.ExitStack() as stack:
                self._redirectors.append(redirector)
                stack.callback(self._redirectors.pop)
                yield
        finally:
            cwd, self._active, self._replaying = before
            os.chdir(cwd)

    def dropped_writes(self) -> list[str]:
        """The paths whose writes the innermost `loading` or `replaying` has dropped so far."""
        return self._redirectors[-1].dropped

    @contextlib.contextmanager
    def lifted(self) -> Iterator[str]:
        """Let the user's code write where it asks to. Gives a new folder that goes with the worker."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(patched(self, "_active", False))
            for redirector in self._redirectors:
                stack.enter_context(patched(redirector, "thread", None))
            yield tempfile.mkdtemp(dir=self._scratch)

    def loading(self, project: str) -> contextlib.AbstractContextManager[None]:
        """For imports and constructors, which read files by relative paths and may ask a model hub."""
        return self._inside(project, None, replaying=False)

    def replaying(self, project: str) -> contextlib.AbstractContextManager[None]:
        """For hooks and steps. In the scratch folder, even native code's relative writes do no harm."""
        return self._inside(self._scratch, project, replaying=True)
