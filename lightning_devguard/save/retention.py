"""Which of a run's own files stay."""

import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from lightning_devguard.findings import FindingLog
from lightning_devguard.save import messages
from lightning_devguard.save.best import BestFile
from lightning_devguard.save.folder import Folder

# How long after a release anyone still waits for its deletions.
_PRUNE_WAIT_S = 30.0
# Older files wait for their check only while the disk has room for this many more, so that other saves find space.
SPARE_FILES = 10


@dataclass(eq=False)
class Saved:
    """A file that this run wrote.

    Attributes:
        identity: Changes if another file takes the name.
        best: Set if the file had the best score when it was saved.
    """

    name: str
    identity: object
    check: Literal["waiting", "passed", "not passed"]
    best: BestFile | None = None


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


def _best(files: Sequence[Saved]) -> list[Saved]:
    """The best file, and if that has not passed, the best one that has. Each record beats those before it."""
    records = [file for file in files if file.best]
    passed = [file for file in records if file.check == "passed"]
    return list(dict.fromkeys(records[-1:] + passed[-1:]))


def unwanted(files: Sequence[Saved], keep_last: int) -> list[Saved]:
    """All of `files`, which are oldest first, but the last few, the newest that passed and the best."""
    if keep_last == -1:
        return []
    passed = [file for file in files if file.check == "passed"]
    wanted = {*files[-keep_last:], *passed[-1:], *_best(files)}
    return [file for file in files if file not in wanted]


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
        if responsive:
            # A folder that cannot be read at the moment has not lost its files.
            with contextlib.suppress(Exception):
                files = [file for file in files if self._is_ours(file)]
        return [self._folder.path(file.name) for file in files]

    def newest(self) -> str | None:
        """The last file written, from memory, since the folder may be out of reach."""
        with self._lock:
            return self._folder.path(self._files[-1].name) if self._files else None

    def best(self) -> list[BestFile]:
        """The best file, and if that has not passed its check, the best one that has."""
        with self._lock:
            return [file.best for file in _best(self._files) if file.best]

    def add(self, name: str, *, awaits_check: bool, best: BestFile | None = None) -> None:
        saved = Saved(name, self._folder.identity(name), "waiting" if awaits_check else "not passed", best)
        with self._lock:
            self._files.append(saved)
        self._prune()
        self._make_room(name)

    def release(self, path: str, passed: bool) -> None:
        """Take note of a finished check, and prune in the background."""
        with self._lock:
            for file in self._files:
                if self._folder.path(file.name) == path:
                    file.check = "passed" if passed else "not passed"
            if any(file.check != "waiting" for file in unwanted(self._files, self._keep_last)):
                self._wait_until = time.monotonic() + _PRUNE_WAIT_S
                running = [done for done in self._pruners if not done.is_set()]
                self._pruners = [*running, start_daemon("devguard-pruner", self._prune)]

    def _prune(self) -> None:
        with self._lock:
            checked = [file for file in unwanted(self._files, self._keep_last) if file.check != "waiting"]
            self._files = [file for file in self._files if file not in checked]
            doomed = self._undeleted + checked
            self._undeleted = []
        for file in doomed:
            self._delete(file)

    def _make_room(self, newest: str) -> None:
        """On a nearly full disk, delete the files that only their check still needs, oldest first."""
        while (file := self._oldest_unwanted()) is not None:
            free = self._folder.free_bytes()
            if free >= SPARE_FILES * self._folder.bytes_with_companions(newest):
                return
            with self._lock:
                self._files = [other for other in self._files if other is not file]
            self._log.add(messages.disk_nearly_full(self._folder.location, free))
            self._delete(file)

    def _oldest_unwanted(self) -> Saved | None:
        with self._lock:
            return next(iter(unwanted(self._files, self._keep_last)), None)

    def _delete(self, file: Saved) -> None:
        try:
            # The user may have moved the file away, and another run may have taken its name since.
            if self._is_ours(file):
                self._folder.remove_companions(file.name)
                self._folder.remove_checkpoint(file.name)
        except Exception as error:
            with self._lock:
                self._undeleted.append(file)
            self._log.add(messages.not_deleted(self._folder.location, self._folder.path(file.name), error))

    def _is_ours(self, file: Saved) -> bool:
        return file.identity is not None and self._folder.identity(file.name) == file.identity
