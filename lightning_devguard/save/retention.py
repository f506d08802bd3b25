"""Which of a run's own files stay."""

import contextlib
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from lightning_devguard.files.manifest import REPORT_SUFFIX, SIDECAR_SUFFIX
from lightning_devguard.findings import FindingLog
from lightning_devguard.save import messages
from lightning_devguard.save.folder import Folder

# How long after a release anyone still waits for its deletions.
_PRUNE_WAIT_S = 30.0


@dataclass(eq=False)
class Saved:
    """A file that this run wrote. While it is `held`, it is not deleted."""

    name: str
    identity: object
    held: bool
    passed: bool = False


def start_daemon(name: str, job: Callable[[], None]) -> threading.Event:
    """Run `job` on a new thread. The event is set when it ends."""
    done = threading.Event()

    def run() -> None:
        try:
            job()
        finally:
            done.set()

    # A daemon, so that a dead disk cannot keep the process alive. An event, because Ctrl-C breaks `Thread.join`.
    threading.Thread(target=run, name=name, daemon=True).start()
    return done


class Retention:
    """Remembers what this run wrote, and deletes nothing else. Any thread may call it."""

    def __init__(self, folder: Folder, keep_last: int, log: FindingLog) -> None:
        self._folder = folder
        self._keep_last = keep_last
        self._log = log
        self._files: list[Saved] = []
        self._undeleted: list[Saved] = []
        self._pruners: list[threading.Event] = []
        self._wait_until = 0.0
        self._lock = threading.Lock()  # never held while the filesystem is in use

    def wait(self) -> bool:
        """Wait a limited time for the deletions that `release` began. Return whether they are done."""
        return all(done.wait(max(0.0, self._wait_until - time.monotonic())) for done in self._pruners)

    def paths(self) -> list[str]:
        responsive = self.wait()
        with self._lock:
            files = self._undeleted + self._files
        # A folder that cannot be read at the moment has not lost its files.
        with contextlib.suppress(Exception):
            files = [file for file in files if not responsive or self._is_ours(file)]
        return [self._folder.path(file.name) for file in files]

    def newest(self) -> str | None:
        """The last file written, from memory, since the folder may be out of reach."""
        with self._lock:
            return self._folder.path(self._files[-1].name) if self._files else None

    def add(self, name: str, *, held: bool) -> None:
        saved = Saved(name, self._folder.identity(name), held)
        with self._lock:
            self._files.append(saved)
        self._prune()

    def release(self, path: str, passed: bool) -> None:
        with self._lock:
            for file in self._files:
                if self._folder.path(file.name) == path:
                    file.held = False
                    file.passed = passed
            if self._surplus():
                self._wait_until = time.monotonic() + _PRUNE_WAIT_S
                running = [done for done in self._pruners if not done.is_set()]
                self._pruners = [*running, start_daemon("devguard-pruner", self._prune)]

    def _surplus(self) -> list[Saved]:
        """All files but the last few, those that are held and the newest that passed."""
        if self._keep_last == -1:
            return []
        newest_passed = next((file for file in reversed(self._files) if file.passed), None)
        return [file for file in self._files[: -self._keep_last] if not file.held and file is not newest_passed]

    def _prune(self) -> None:
        with self._lock:
            doomed = self._undeleted + self._surplus()
            self._files = [file for file in self._files if file not in doomed]
            self._undeleted = []
        for file in doomed:
            try:
                # The user may have moved the file away, and another run may have taken its name since.
                if self._is_ours(file):
                    for suffix in (REPORT_SUFFIX, SIDECAR_SUFFIX):
                        self._folder.remove(file.name + suffix)
                    self._folder.remove_checkpoint(file.name)
            except Exception as error:
                with self._lock:
                    self._undeleted.append(file)
                self._log.add(messages.not_deleted(self._folder.location, self._folder.path(file.name), error))

    def _is_ours(self, file: Saved) -> bool:
        return file.identity is not None and self._folder.identity(file.name) == file.identity
