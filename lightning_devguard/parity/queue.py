"""The saved files that wait for their check, and the thread that runs the checks in turn."""

import queue
import threading
from collections import deque

from lightning_devguard.findings import Finding
from lightning_devguard.parity.file_check import CheckJob, FinishedCheck, Origin
from lightning_devguard.parity.reloader import MODEL_COPIES
from lightning_devguard.parity.report import unverified
from lightning_devguard.parity.runner import CheckRunner

MOST_WAITING = 20
_MOST_WAITING_BYTES = 4 << 30
_CLOSE_S = 5.0


class CheckQueue:
    """`finished` has the checks that are ready to be published, oldest first."""

    def __init__(self, runner: CheckRunner) -> None:
        self.finished: deque[FinishedCheck] = deque()
        self.runner = runner
        self._open: deque[CheckJob] = deque()
        self._given_up: dict[CheckJob, Finding] = {}
        self._waiting: queue.SimpleQueue[CheckJob | None] = queue.SimpleQueue()
        self._progress = threading.Condition()
        self._thread = threading.Thread(target=self._serve, name="devguard-checks", daemon=True)
        self._thread.start()

    def submit(self, job: CheckJob) -> list[CheckJob]:
        """Queue `job`. Return the earlier ones that were given up to make room; their files need not be kept."""
        model_bytes = job.reload.model_bytes if job.reload else 0
        room = min(MOST_WAITING, max(2, _MOST_WAITING_BYTES // max(MODEL_COPIES * model_bytes, 1)))
        with self._progress:
            self._open.append(job)
            given_up = self._give_up_oldest(room, f"more than {room} files were waiting for their check")
        self._waiting.put(job)
        return given_up

    def _give_up_oldest(self, room: int, reason: str) -> list[CheckJob]:
        """The first open job is under way. The newest files, the best one and the user's own are always checked."""
        waiting = [job for job in list(self._open)[1:] if job.reload and job not in self._given_up]
        portable = [job for job in waiting if job.origin is Origin.PORTABLE]
        best = [job for job in portable if job.is_best][-1:]
        given_up = [job for job in portable[:-room] if job not in best]
        why = unverified("backlog", reason, "save less often or lower parity_batches.", expected=True)
        self._given_up.update(dict.fromkeys(given_up, why))
        return given_up

    def _serve(self) -> None:
        while (job := self._waiting.get()) is not None:
            was_written = job.written.exception() is None  # a failed write has been reported by the saver
            why = self._given_up.pop(job, None)
            if was_written:
                self.finished.append(self.runner.run(job) if why is None else self.runner.give_up(job, why))
            with self._progress:
                if self.runner.reloader.has_timed_out:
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
        self.runner.reloader.stop()
        self._waiting.put(None)
        self._thread.join(_CLOSE_S)
