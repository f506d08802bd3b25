"""Confine one check, which runs the user's code a second time.

There are three layers. Plain Python writes are dropped, so that most code notices nothing. The kernel refuses what gets
past that, also from native code and subprocesses. Where the kernel cannot, an audit hook refuses what Python reports.
Whatever was refused is noted, so that the model is not blamed for it.
"""

import contextlib
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from lightning_devguard.findings import printable
from lightning_devguard.parity.record.dropped_writes import WRITING_FLAGS, WriteRedirector, is_inside
from lightning_devguard.parity.replay import blame, kernel, sockets, stand_ins
from lightning_devguard.parity.replay.target import Replay

T = TypeVar("T")
# Audit events that change a file, with the positions of the paths that they change.
_CHANGES = {
    **dict.fromkeys(("os.remove", "os.rmdir", "os.mkdir", "os.truncate", "shutil.rmtree"), (0,)),
    **dict.fromkeys(("os.chmod", "os.chown", "os.utime", "os.setxattr", "os.removexattr"), (0,)),
    **dict.fromkeys(("os.link", "os.rename"), (0, 1)),
    "os.symlink": (1,),
}
_NEW_PROGRAMS = {"subprocess.Popen", "os.system", "os.exec", "os.posix_spawn", "os.spawn", "os.startfile"}
_AUDITED = frozenset({"open", "sqlite3.connect", *_CHANGES, *_NEW_PROGRAMS})


class RefusedError(PermissionError):
    pass


def _changed_paths(event: str, args: tuple[Any, ...]) -> list[Any]:
    if event == "open":
        return [args[0]] if args[2] & WRITING_FLAGS else []
    if event in ("os.remove", "os.rmdir") and args[1] not in (None, -1):
        return []  # a name inside an open folder: `shutil.rmtree` at work, on a root that was checked
    return [args[position] for position in _CHANGES.get(event, ())]


class Sandbox:
    """Confines this process for the rest of its life, so that it can change nothing outside `scratch`.

    The user's code first loads with the network, since a constructor may ask a model hub. `start_replay` takes that
    away. The code runs in the project's folder, where its relative paths lead. Steps move to the scratch folder if they
    must write natively, or if the kernel cannot keep them from it.

    Attributes:
        is_enforced: Whether the kernel protects the files.
        refused: What the check was kept from doing, each as the end of "the check is not allowed to ...".
        opened: The paths that Python has opened while loading.
    """

    def __init__(self, scratch: str) -> None:
        self.refused: list[str] = []
        self.opened: list[str] = []
        self.writes = WriteRedirector(scratch)
        self.is_enforced = kernel.restrict_files(scratch)
        self._scratch = os.path.realpath(scratch)
        self._work = self.new_folder()
        self._project = self._work
        self._is_replaying = False
        self._steps_are_in_scratch = not self.is_enforced
        self._kernel_mutes_steps = False
        self._muted_threads: set[threading.Thread] = set()
        self._loader: ThreadPoolExecutor | None = None
        self._for_good = contextlib.ExitStack()
        self._for_good.enter_context(self.writes.installed())
        stand_ins.map_files_privately(self._is_users_file)
        stand_ins.share_no_memory()
        sockets.drop_sends(self._is_muted, self._refusal)
        self._note_failed_programs()
        # Python reports every call of `id()` too, so the hook must return quickly from what does not concern it.
        sys.addaudithook(lambda event, args: self._audit(event, args) if event in _AUDITED else None)

    def new_folder(self) -> str:
        return tempfile.mkdtemp(dir=self._scratch)

    def _is_users_file(self, path: Any) -> bool:
        """False for a file that this check has written itself."""
        return not is_inside(self.writes.redirect(path, "look"), [self._scratch])

    def _is_muted(self) -> bool:
        return self._is_replaying or threading.current_thread() in self._muted_threads

    def _refusal(self, what: str) -> RefusedError:
        self.refused.append(what)
        return RefusedError(f"the check is not allowed to {what}")

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        if event in _NEW_PROGRAMS and not self._may_run_programs():
            raise self._refusal("run another program on this system")
        if event == "sqlite3.connect" and not self.is_enforced and args[0] != ":memory:":
            self._require_inside(args[0])  # opening a database may create or change it
        for path in _changed_paths(event, args):
            self._require_inside(path)
        if event == "open":
            self._note_opened(args[0])

    def _require_inside(self, path: Any) -> None:
        if not is_inside(path, [self._scratch]):
            raise self._refusal(f"change {printable(os.fsdecode(path))}")

    def _note_opened(self, path: Any) -> None:
        if not self._is_replaying and not isinstance(path, int):
            self.opened.append(os.path.abspath(os.fsdecode(path)))

    def _may_run_programs(self) -> bool:
        """Only the kernel can confine another program."""
        return self.is_enforced and (self._kernel_mutes_steps or not self._is_replaying)

    def _note_failed_programs(self) -> None:
        """The kernel does not say what it has refused to a program, so one that fails counts as having been refused."""
        system = os.system
        wait = subprocess.Popen.wait

        def noted(command: Any, status: int) -> int:
            if status:
                text = " ".join(map(str, command)) if isinstance(command, (list, tuple)) else str(command)
                self.refused.append(f"change files through a program (`{printable(text[:100])}` failed)")
            return status

        def noting_wait(process: Any, timeout: float | None = None) -> int:
            return noted(process.args, wait(process, timeout))

        os.system = lambda command: noted(command, system(command))
        subprocess.Popen.wait = noting_wait  # type: ignore[assignment]

    def enter_project(self, project: str) -> None:
        """Name the folder that the user's script ran in. The code that is loaded from now on runs there."""
        self._project = project if os.path.isdir(project) else self._work
        self._work_in_project()

    def _work_in_project(self) -> None:
        os.chdir(self._project)
        self.writes.project = None

    def _work_in_scratch(self) -> None:
        """Here even native code can write to a relative path. Python still finds the project's files by theirs."""
        os.chdir(self._work)
        self.writes.project = self._project

    @contextlib.contextmanager
    def in_scratch(self) -> Iterator[None]:
        """Leave the project's folder for a while."""
        self._work_in_scratch()
        try:
            yield
        finally:
            self._work_in_project()

    def start_replay(self) -> None:
        """From now on hooks and steps run, without sockets. Only `load` gets them back."""
        self._muted_threads = set(threading.enumerate()) - {threading.current_thread()}
        # The kernel's restriction binds this thread for good, so later loads need one that is started before it.
        loader = ThreadPoolExecutor(1)
        loader.submit(int).result()
        self._kernel_mutes_steps = kernel.restrict_sockets()
        self._loader = loader if self._kernel_mutes_steps else None
        self._resume_replay()

    def _resume_replay(self) -> None:
        self._is_replaying = True
        sockets.disconnect_all()
        if self._steps_are_in_scratch:
            self._work_in_scratch()

    def replay(self, run: Callable[[], Replay]) -> Replay:
        """Run steps. If a refused write makes them raise, try them in the scratch folder, and stay if that helps."""
        earlier = len(self.refused)
        replay = run()
        if replay.error is None or self._steps_are_in_scratch:
            return replay
        if len(self.refused) == earlier and not blame.restriction_behind(replay.error, ()):
            return replay
        refused_in_project = self.refused[earlier:]
        del self.refused[earlier:]
        with self.in_scratch():
            again = run()
        if again.error is not None:
            self.refused += refused_in_project
            return replay
        self._steps_are_in_scratch = True
        self._work_in_scratch()
        return again

    def load(self, function: Callable[[], T]) -> T:
        """Call a function that imports or constructs, whether or not the replay has started."""
        if not self._is_replaying:
            return function()
        self._is_replaying = False
        self._work_in_project()
        try:
            return function() if self._loader is None else self._loader.submit(function).result()
        finally:
            self._resume_replay()
