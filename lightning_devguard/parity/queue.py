"""The saved files that wait for their check, and the thread that runs the checks in turn."""

import queue
import threading
from collections import deque

from lightning_devguard.parity.file_check import FileCheck
from lightning_devguard.parity.reloader import MODEL_COPIES
from lightning_devguard.parity.report import unverified
from lightning_devguard.parity.runner import CheckRunner

MOST_WAITING = 20
_MOST_WAITING_BYTES = 4 << 30
_CLOSE_S = 5.0


class CheckQueue:
    """`finished` has the checks that are ready to be published, oldest first."""

    def __init__(self, runner: CheckRunner) -> None:
        self.finished: deque[FileCheck] = deque()
        self._runner = runner
        self._open: deque[FileCheck] = deque()
        self._waiting: queue.SimpleQueue[FileCheck | None] = queue.SimpleQueue()
        self._progress = threading.Condition()
        self._thread = threading.Thread(target=self._serve, name="devguard-checks", daemon=True)
        self._thread.start()

    def submit(self, check: FileCheck) -> list[FileCheck]:
        """Queue `check`. Return the earlier ones that were given up to make room; their files need not be kept."""
        with self._progress:
            self._open.append(check)
            room = min(MOST_WAITING, max(2, _MOST_WAITING_BYTES // max(MODEL_COPIES * check.model_bytes, 1)))
            given_up = self._give_up_oldest(room, f"more than {room} files were waiting for their check")
        self._waiting.put(check)
        return given_up

    def _give_up_oldest(self, room: int, reason: str) -> list[FileCheck]:
        """The first open check is under way. The newest, and those of the user's own files, will always be made."""
        given_up = [check for check in list(self._open)[1:] if not (check.skipped or check.label)][:-room]
        for check in given_up:
            check.skipped = True
            check.findings.append(
                unverified("backlog", reason, "save less often or lower parity_batches.", expected=True)
            )
        return given_up

    def _serve(self) -> None:
        while (check := self._waiting.get()) is not None:
            answered = True
            if check.written.exception() is None:  # a failed write has been reported by the saver
                answered = self._runner.run(check)
                self.finished.append(check)
            with self._progress:
                if not answered:
                    self._give_up_oldest(1, "an earlier check timed out, so the queue skipped to the newest file")
                self._open.popleft()
                self._progress.notify_all()

    def wait(self, seconds: float) -> int:
        """Wait up to `seconds` for the next check to finish. Return how many are still open."""
        with self._progress:
            if self._open:
                self._progress.wait(seconds)
            return len(self._open)

    def close(self) -> None:
        """Stop the worker, and give the open checks a few seconds to be stored as unverified."""
        self._runner.stop()
        self._waiting.put(None)
        self._thread.join(_CLOSE_S)
