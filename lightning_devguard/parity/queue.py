"""The queue of saved files that wait for the worker, served by one thread."""

import contextlib
import queue
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path

from lightning_devguard.checkpoint.filesystem import local_copy
from lightning_devguard.findings import Finding, format_error
from lightning_devguard.parity import worker_process
from lightning_devguard.parity.protocol import CheckRequest, CheckResult
from lightning_devguard.parity.report import ParityReport, unverified
from lightning_devguard.state.memory import available_bytes

MOST_WAITING = 20
_MOST_WAITING_BYTES = 4 << 30
# The reloaded model, its float32 twin and room to run them, beside the libraries.
_COPIES, _BASE_BYTES = 3, 512 << 20


@dataclass
class Job:
    """One file to check. `known` findings go into its report whatever the worker says; `skip` is why it is left out."""

    written: Future[str]
    companion: Path | None
    epoch: int
    step: int
    logger_step: int
    model_bytes: int
    known: list[Finding]
    skip: str = ""


@dataclass(frozen=True)
class Outcome:
    report: ParityReport
    logger_step: int
    answer: CheckResult


class CheckQueue:
    """Checks files in order. `release(path, passed)` is called once a file need not be kept for its check any more."""

    def __init__(self, timeout_s: float, release: Callable[[str, bool], None], scratch: Path) -> None:
        self.outcomes: deque[Outcome] = deque()
        self._timeout_s, self._release, self._scratch = timeout_s, release, scratch
        self._open: deque[Job] = deque()
        self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._progress = threading.Condition()
        self._batches: int | None = None
        self._closed = False
        self._worker: worker_process.Worker | None = None
        with contextlib.suppress(OSError):  # it is tried again, and reported, at the first check
            self._worker = worker_process.Worker(self._scratch)
        self._thread = threading.Thread(target=self._serve, name="devguard-checks", daemon=True)
        self._thread.start()

    def submit(self, job: Job) -> None:
        with self._progress:
            self._open.append(job)
            room = min(MOST_WAITING, max(2, _MOST_WAITING_BYTES // max(_COPIES * job.model_bytes, 1)))
            self._thin(room, f"more than {room} files were waiting for their check")
        self._jobs.put(job)

    def _thin(self, room: int, reason: str) -> None:
        """Give up the oldest waiting files. The first open job is being checked, and the newest always will be."""
        for job in [job for job in list(self._open)[1:] if not job.skip][:-room]:
            job.skip = reason
            job.written.add_done_callback(self._release_unchecked)

    def _release_unchecked(self, written: Future[str]) -> None:
        if written.exception() is None:
            self._release(written.result(), False)

    def _serve(self) -> None:
        while (job := self._jobs.get()) is not None and not self._closed:
            if job.written.exception() is None:  # a failed write has been reported by the saver
                path, answer = job.written.result(), self._answer(job)
                report = ParityReport.of([*answer.findings, *job.known], answer.scalars, path, job.epoch, job.step)
                if not job.skip:
                    self._release(path, report.verdict == "pass")
                if not self._closed:
                    self.outcomes.append(Outcome(report, job.logger_step, answer))
            if job.companion is not None:
                job.companion.unlink(missing_ok=True)
            with self._progress:
                self._open.popleft()
                self._progress.notify_all()

    def _answer(self, job: Job) -> CheckResult:
        if job.companion is None:
            return CheckResult()
        if job.skip:
            return CheckResult(
                [unverified("backlog", job.skip, "raise every_n_epochs or lower parity_batches.", expected=True)]
            )
        if (needed := _COPIES * job.model_bytes + _BASE_BYTES) > (free := available_bytes()):
            reason = f"reloading needs about {needed / 2**30:.1f} GB of host memory, and {free / 2**30:.1f} GB are free"
            return CheckResult([unverified("memory", reason, "run `lightning-devguard verify` on the file later.")])
        try:
            with self._progress:
                if self._closed:
                    return CheckResult()
                process = self._worker = self._worker or worker_process.Worker(self._scratch)
            with local_copy(job.written.result(), job.companion.with_suffix(".ckpt")) as path:
                answer = process.ask(CheckRequest(path, str(job.companion), self._batches), self._timeout_s)
        except Exception as error:
            return CheckResult([self._recover(error)])
        if answer.batches and not answer.whole:
            self._batches = answer.batches
        return answer

    def _recover(self, error: Exception) -> Finding:
        with self._progress:
            process, self._worker = self._worker, None
            self._thin(1, "an earlier check gave no answer, so the queue skipped to the newest file")
        if process is not None:
            process.stop()
        reason = (
            str(error)
            if isinstance(error, worker_process.WorkerError)
            else f"the check failed with {format_error(error)}"
        )
        return unverified("worker", reason, "training goes on; `lightning-devguard verify` repeats the check.")

    def wait(self, seconds: float) -> int:
        """Wait up to `seconds` for the next outcome. Return how many files are still open."""
        with self._progress:
            if self._open:
                self._progress.wait(seconds)
            return len(self._open)

    def close(self) -> None:
        with self._progress:
            self._closed = True
            process, self._worker = self._worker, None
        self._jobs.put(None)
        if process is not None:
            process.stop()
        self._thread.join(5)
