"""Take one file through its check: ask the worker, complete its answer, and store the report."""

import contextlib
import copy
import functools
import os
import shutil
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

import torch

from lightning_devguard.files.filesystem import exists, local_copy
from lightning_devguard.files.integrity import require_intact
from lightning_devguard.files.manifest import REPORT_SUFFIX, SIDECAR_SUFFIX, CheckpointError
from lightning_devguard.findings import Finding, FindingLog, format_error
from lightning_devguard.parity import report_files, worker_process
from lightning_devguard.parity.file_check import FileCheck
from lightning_devguard.parity.logged_findings import curve_notes
from lightning_devguard.parity.protocol import CheckRequest, CheckResult
from lightning_devguard.parity.record.load_spec import LoadSpec
from lightning_devguard.parity.record.reference import PASSED_IN_SUFFIX, passed_in_file, to_bytes
from lightning_devguard.parity.report import NOT_VALIDATED, unverified
from lightning_devguard.save.folder import Folder
from lightning_devguard.state.memory import available_bytes

# The reloaded model, the copy that each replay works on and room to run it, beside the libraries.
MODEL_COPIES, _BASE_BYTES = 3, 512 << 20
PASSED_IN_BYTES = 2 << 30
_VERIFY_LATER = "run `lightning-devguard verify` on the file."


class CheckRunner:
    """Owns the worker, which starts at once and imports its libraries while the first epoch trains.

    Attributes:
        kept: The portable files that will not be pruned any more, so that another file may share their sidecar.
    """

    def __init__(
        self,
        folder: Folder,
        log: FindingLog,
        load_spec: LoadSpec | None,
        run_id: str,
        timeout_s: float,
        world_size: int,
    ) -> None:
        self.kept: list[str] = []
        self._folder, self._log, self._load_spec, self._timeout_s = folder, log, load_spec, timeout_s
        self._passed_in, self._world_size = run_id + PASSED_IN_SUFFIX, world_size
        self._scratch = Path(tempfile.mkdtemp(prefix="devguard-"))
        self._replayed: list[FileCheck] = []
        self._batches: int | None = None
        self._stopped, self._lock = False, threading.Lock()
        self._worker: worker_process.Worker | None = None
        with contextlib.suppress(OSError):  # it is tried again, and reported, at the first check
            self._worker = worker_process.Worker(self._scratch)

    def run(self, check: FileCheck) -> bool:
        """Fill in the check's result and store its report. Return False if the worker gave no answer."""
        answered = True
        try:
            check.fingerprint = report_files.fingerprint(check.path)
            if not check.skipped:
                check.result = self._result(check)
        except CheckpointError as error:
            if not check.skipped:
                reason, _, fix = str(error).partition("\n  Fix: ")
                check.result = CheckResult([unverified("file", reason.rstrip("."), fix)])
        except Exception as error:
            check.result, answered = CheckResult([self._recover(error)]), self._stopped
        with self._log.warn_on_error("explaining the curves"):
            if not any(finding.kind == "metric-not-reset" for finding in check.findings):
                check.findings += curve_notes(check.result, check.logged, one_process=self._world_size == 1)
        check.findings += self._faults_of_other_files(check)
        check.write_sidecar, check.left_out = None, {}
        if check.result.digest:
            self._replayed.append(check)
        self.store(check)
        return answered

    def _result(self, check: FileCheck) -> CheckResult:
        if (needed := MODEL_COPIES * check.model_bytes + _BASE_BYTES) > (free := available_bytes()):
            reason = f"reloading needs about {needed / 2**30:.1f} GB of host memory, and {free / 2**30:.1f} GB are free"
            return CheckResult([unverified("memory", reason, "run `lightning-devguard verify` on the file later.")])
        if check.label:
            require_intact(check.path)
        if check.write_sidecar is not None:
            return self._result_for_users_file(check)
        if not exists(sidecar := check.path + SIDECAR_SUFFIX):
            return CheckResult([unverified(SIDECAR_SUFFIX, "the sidecar with the live model's results is missing")])
        result = self._ask(check, sidecar, [])
        if result.batches and not result.whole:
            self._batches = result.batches
        return result

    def _result_for_users_file(self, check: FileCheck) -> CheckResult:
        """A file that equals one of the same step gets that one's result, and shares its sidecar if that is kept."""
        assert check.write_sidecar is not None
        with (sidecar := self._scratch / "users_sidecar").open("wb") as file:
            check.write_sidecar(file)
        same_step = {one.result.digest: one for one in self._replayed if one.step == check.step}
        result = self._ask(check, str(sidecar), list(same_step))
        if (equal := same_step.get(result.digest)) is not None:
            result, check.sidecar = copy.deepcopy(equal.result), equal.sidecar
            if equal.path in self.kept:
                check.sidecar = os.path.basename(equal.path) + SIDECAR_SUFFIX
        if check.sidecar is None:
            with self._storing(), sidecar.open("rb") as source:
                name = report_files.stem(check.path, check.fingerprint) + SIDECAR_SUFFIX
                self._folder.write(name, functools.partial(shutil.copyfileobj, source))
                check.sidecar = name
        return result

    def _ask(self, check: FileCheck, sidecar: str, checked: list[str]) -> CheckResult:
        with self._lock:
            if self._stopped:
                raise worker_process.WorkerError("it was stopped")
            worker = self._worker = self._worker or worker_process.Worker(self._scratch)
        if self._load_spec is not None:
            (self._scratch / "load_spec").write_bytes(to_bytes(self._load_spec))
            self._load_spec = None
        spec = str(self._scratch / "load_spec") if check.from_this_run else None
        with (
            local_copy(check.path, self._scratch / "model.ckpt") as local,
            local_copy(sidecar, self._scratch / "sidecar") as local_sidecar,
            self._passed_in_weights(check, sidecar, local_sidecar) as passed_in,
        ):
            request = CheckRequest(
                local, local_sidecar, spec, self._batches, None, passed_in, check.write_sidecar is None, checked
            )
            return worker.ask(request, self._timeout_s)

    def _passed_in_weights(
        self, check: FileCheck, sidecar: str, local_sidecar: str
    ) -> contextlib.AbstractContextManager[str | None]:
        """A local path of the weights that every checkpoint of the run lacks. They are written at the first check."""
        if not check.from_this_run and (earlier := passed_in_file(sidecar, local_sidecar)):
            return local_copy(earlier, self._scratch / "passed_in")
        if not 0 < sum(tensor.nbytes for tensor in check.left_out.values()) <= PASSED_IN_BYTES:
            return contextlib.nullcontext()
        if not exists(path := self._folder.path(self._passed_in)):
            with self._storing():
                self._folder.write(self._passed_in, functools.partial(torch.save, check.left_out))
        return local_copy(path, self._scratch / "passed_in") if exists(path) else contextlib.nullcontext()

    def _faults_of_other_files(self, check: FileCheck) -> list[Finding]:
        """What the run's other files have shown about the model's code, and this check had no means to see."""
        if check.result.layer_error is not None or check.report.verdict != "pass":
            return []
        errors = [one for other in self._replayed for one in other.result.findings if one.severity == "error"]
        if check.label and (diverging := [one for one in errors if one.kind == "device-divergence"]):
            return diverging[:1]
        unexplained = [one for one in errors if one.kind in ("unexplained", "device-divergence")]
        if unexplained and any(one.kind == NOT_VALIDATED for one in check.result.findings):
            reason = f"no validation ran on these weights, and {unexplained[0].path} differed for an earlier file"
            return [unverified(unexplained[0].path, reason, expected=True)]
        return []

    def _recover(self, error: Exception) -> Finding:
        if self._stopped:
            return unverified("stopped", "the run was stopped before the check had finished", _VERIFY_LATER)
        self._stop_worker()
        known = isinstance(error, worker_process.WorkerError)
        reason = str(error) if known else f"the check failed with {format_error(error)}"
        return unverified("worker", reason, "training goes on; `lightning-devguard verify` repeats the check.")

    @contextlib.contextmanager
    def _storing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            message = f"A verdict could not be stored in {self._folder.location}: {format_error(error)}."
            fix = "pass DeviceGuard(dirpath=...) a folder that can be written to."
            self._log.add(Finding("warning", "report-not-stored", self._folder.location, message, fix))

    def store(self, check: FileCheck) -> None:
        """Write the report into the guard's folder. A file that is gone, or that was given up, gets none."""
        if not check.fingerprint or any(finding.path == "backlog" for finding in check.findings):
            return
        beside = not check.label and check.from_this_run
        stem = os.path.basename(check.path) if beside else report_files.stem(check.path, check.fingerprint)
        with self._storing():
            content = report_files.encode(check.report, check.fingerprint, check.sidecar)
            self._folder.write(stem + REPORT_SUFFIX, lambda file: file.write(content))

    def _stop_worker(self) -> None:
        with self._lock:
            worker, self._worker = self._worker, None
        if worker is not None:
            worker.stop()

    def stop(self) -> None:
        """From now on every check is unverified. Any thread may call this."""
        with self._lock:
            self._stopped = True
        self._stop_worker()

    def remove_scratch(self) -> None:
        shutil.rmtree(self._scratch, ignore_errors=True)
