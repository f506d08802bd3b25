"""Which of a run's own files stay."""

import contextlib
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from lightning_devguard.checkpoint.manifest import SIDECAR_SUFFIX
from lightning_devguard.checkpoint.saving.folder import Folder
from lightning_devguard.findings import Finding, FindingLog, format_error

# How long after a release anyone still waits for its deletions.
_PRUNE_WAIT_S = 30.0


@dataclass(frozen=True)
class Saved:
    """A file that this run wrote. While it is `held`, it is not deleted."""

    name: str
    identity: object
    held: bool
    passed: bool = False


def files_to_delete(files: Sequence[Saved], keep_last: int) -> list[Saved]:
    """Of `files`, oldest first, all but the last few, those that are held and the newest that passed."""
    if keep_last == -1:
        return []
    newest_passed = next((file for file in reversed(files) if file.passed), None)
    return [file for file in files[:-keep_last] if not file.held and file is not newest_passed]


class Retention:
    """Remembers what this run wrote, and deletes nothing else. Any thread may call it."""

    def __init__(self, folder: Folder, keep_last: int, log: FindingLog) -> None:
        self._folder = folder
        self._keep_last = keep_last
        self._log = log
        self._files: list[Saved] = []
        self._undeleted: list[Saved] = []
        self._pruning = 0
        self._wait_until = 0.0
        self._lock = threading.Condition()  # never held while the filesystem is in use

    def wait(self) -> bool:
        """Wait a limited time for the deletions that `release` began. Return whether they are done."""
        with self._lock:
            return self._lock.wait_for(lambda: not self._pruning, self._wait_until - time.monotonic())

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
            self._files = [
                replace(file, held=False, passed=passed) if self._folder.path(file.name) == path else file
                for file in self._files
            ]
            if files_to_delete(self._files, self._keep_last):
                # A daemon, so that a dead disk cannot keep the process alive.
                threading.Thread(target=self._prune_and_notify, name="devguard-pruner", daemon=True).start()
                self._pruning += 1
                self._wait_until = time.monotonic() + _PRUNE_WAIT_S

    def _prune_and_notify(self) -> None:
        try:
            self._prune()
        finally:
            with self._lock:
                self._pruning -= 1
                self._lock.notify_all()

    def _prune(self) -> None:
        with self._lock:
            doomed = files_to_delete(self._files, self._keep_last)
            self._files = [file for file in self._files if file not in doomed]
            doomed, self._undeleted = self._undeleted + doomed, []
        for file in doomed:
            try:
                self._delete(file)
            except Exception as error:
                with self._lock:
                    self._undeleted.append(file)
                self._log.add(_not_deleted(self._folder, file, error))

    def _delete(self, file: Saved) -> None:
        # The user may have moved the file away, and another run may have taken its name since.
        if self._is_ours(file):
            self._folder.remove(file.name + SIDECAR_SUFFIX)
            self._folder.remove(file.name)

    def _is_ours(self, file: Saved) -> bool:
        return file.identity is not None and self._folder.identity(file.name) == file.identity


def _not_deleted(folder: Folder, file: Saved, error: Exception) -> Finding:
    return Finding(
        "warning",
        "prune-failed",
        folder.location,
        f"The old checkpoint {folder.path(file.name)} could not be deleted ({format_error(error)}), "
        "so the folder holds more files than keep_last. The guard tries again at each save.",
        "allow deleting in that folder, or pass DeviceGuard(keep_last=-1).",
    )
