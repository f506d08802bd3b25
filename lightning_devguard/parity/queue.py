"""The saved files that wait for their check, and the thread that hands them to the worker."""

import contextlib
import queue
import shutil
import tempfile
import threading
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path

from lightning_devguard.checkpoint.filesystem import exists, local_copy
from lightning_devguard.checkpoint.manifest import SIDECAR_SUFFIX
from lightning_devguard.findings import Finding, format_error
from lightning_devguard.parity import worker_process
from lightning_devguard.parity.load_spec import LoadSpec
from lightning_devguard.parity.protocol import CheckRequest, CheckResult
from lightning_devguard.parity.reference import to_bytes
from lightning_devguard.parity.report import ParityReport, unverified
from lightning_devguard.state.memory import available_bytes

MOST_WAITING = 20
_MOST_WAITING_BYTES = 4 << 30
# The reloaded model, the copy that each replay works on and room to run it, beside the libraries.
_COPIES, _BASE_BYTES = 3, 512 << 20


@dataclass
class Check:
    """The check of one file.

    Attributes:
        written: The file's path, once it is on disk.
        model_bytes: The model's size when it is reloaded.
        findings: These go into the report whatever the worker says.
        skipped: Whether the worker is not asked; `findings` then says why.
        result: The worker's answer, once the check has finished.
    """

    written: Future[str]
    epoch: int
    step: int
    logger_step: int
    model_bytes: int
    findings: list[Finding]
    skipped: bool = False
    result: CheckResult | None = None

    @property
    def report(self) -> ParityReport:
        assert self.result is not None
        findings = [*self.result.findings, *self.findings]
        return ParityReport.of(findings, self.result.scalars, self.written.result(), self.epoch, self.step)


class CheckQueue:
    """Owns the worker, which starts at once and imports its libraries while the first epoch trains."""

    def __init__(self, timeout_s: float, load_spec: LoadSpec | None) -> None:
        self.finished: deque[Check] = deque()
        self._timeout_s, self._load_spec = timeout_s, load_spec
        self._scratch = Path(tempfile.mkdtemp(prefix="devguard-"))
        self._open: deque[Check] = deque()
        self._waiting: queue.SimpleQueue[Check | None] = queue.SimpleQueue()
        self._progress = threading.Condition()
        self._batches: int | None = None
        self._closed = False
        self._worker: worker_process.Worker | None = None
        with contextlib.suppress(OSError):  # it is tried again, and reported, at the first check
            self._worker = worker_process.Worker(self._scratch)
        self._thread = threading.Thread(target=self._serve, name="devguard-checks", daemon=True)
        self._thread.start()

    def submit(self, check: Check) -> list[Check]:
        """Queue `check`. Return the earlier ones that were given up to make room; their files need not be kept."""
        with self._progress:
            self._open.append(check)
            room = min(MOST_WAITING, max(2, _MOST_WAITING_BYTES // max(_COPIES * check.model_bytes, 1)))
            given_up = self._give_up_oldest(room, f"more than {room} files were waiting for their check")
        self._waiting.put(check)
        return given_up

    def _give_up_oldest(self, room: int, reason: str) -> list[Check]:
        """The first open check is under way, and the newest will always be made."""
        given_up = [check for check in list(self._open)[1:] if not check.skipped][:-room]
        for check in given_up:
            check.skipped = True
            fix = "raise every_n_epochs or lower parity_batches."
            check.findings.append(unverified("backlog", reason, fix, expected=True))
        return given_up

    def _serve(self) -> None:
        while (check := self._waiting.get()) is not None and not self._closed:
            if check.written.exception() is None:  # a failed write has been reported by the saver
                check.result = CheckResult() if check.skipped else self._result(check)
                if not self._closed:
                    self.finished.append(check)
            with self._progress:
                self._open.popleft()
                self._progress.notify_all()

    def _result(self, check: Check) -> CheckResult:
        if (needed := _COPIES * check.model_bytes + _BASE_BYTES) > (free := available_bytes()):
            reason = f"reloading needs about {needed / 2**30:.1f} GB of host memory, and {free / 2**30:.1f} GB are free"
            return CheckResult([unverified("memory", reason, "run `lightning-devguard verify` on the file later.")])
        try:
            if not exists((path := check.written.result()) + SIDECAR_SUFFIX):
                return CheckResult([unverified(SIDECAR_SUFFIX, "the sidecar with the live model's results is missing")])
            result = self._ask(path)
        except Exception as error:
            return CheckResult([self._recover(error)])
        if result.batches and not result.whole:
            self._batches = result.batches
        return result

    def _ask(self, path: str) -> CheckResult:
        with self._progress:
            if self._closed:
                return CheckResult()
            worker = self._worker = self._worker or worker_process.Worker(self._scratch)
        if self._load_spec is not None:
            (self._scratch / "load_spec").write_bytes(to_bytes(self._load_spec))
            self._load_spec = None
        with (
            local_copy(path, self._scratch / "model.ckpt") as checkpoint,
            local_copy(path + SIDECAR_SUFFIX, self._scratch / "sidecar") as sidecar,
        ):
            request = CheckRequest(checkpoint, sidecar, str(self._scratch / "load_spec"), self._batches)
            return worker.ask(request, self._timeout_s)

    def _recover(self, error: Exception) -> Finding:
        with self._progress:
            worker, self._worker = self._worker, None
            self._give_up_oldest(1, "an earlier check gave no answer, so the queue skipped to the newest file")
        if worker is not None:
            worker.stop()
        known = isinstance(error, worker_process.WorkerError)
        reason = str(error) if known else f"the check failed with {format_error(error)}"
        return unverified("worker", reason, "training goes on; `lightning-devguard verify` repeats the check.")

    def wait(self, seconds: float) -> int:
        """Wait up to `seconds` for the next check to finish. Return how many are still open."""
        with self._progress:
            if self._open:
                self._progress.wait(seconds)
            return len(self._open)

    def close(self) -> None:
        with self._progress:
            self._closed = True
            worker, self._worker = self._worker, None
        self._waiting.put(None)
        if worker is not None:
            worker.stop()
        self._thread.join(5)
        shutil.rmtree(self._scratch, ignore_errors=True)
