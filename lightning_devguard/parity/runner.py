"""Take one file through its check: ask the worker, complete its answer, and store the report."""

import contextlib
import copy
import functools
import os
import shutil
from collections.abc import Iterator

import torch

from lightning_devguard.files.filesystem import exists
from lightning_devguard.files.integrity import require_intact
from lightning_devguard.files.manifest import REPORT_SUFFIX, SIDECAR_SUFFIX, CheckpointError
from lightning_devguard.findings import Finding, FindingLog, format_error
from lightning_devguard.parity import report_files
from lightning_devguard.parity.file_check import FileCheck
from lightning_devguard.parity.logged_findings import curve_notes
from lightning_devguard.parity.protocol import CheckRequest, CheckResult
from lightning_devguard.parity.record.load_spec import LoadSpec
from lightning_devguard.parity.record.reference import PASSED_IN_SUFFIX
from lightning_devguard.parity.reloader import Reloader
from lightning_devguard.parity.report import NOT_VALIDATED, unverified
from lightning_devguard.save.folder import Folder

PASSED_IN_BYTES = 2 << 30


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
        self._folder = folder
        self._log = log
        self._passed_in = run_id + PASSED_IN_SUFFIX
        self._world_size = world_size
        self._replayed: list[FileCheck] = []
        self._reloader = Reloader(load_spec, timeout_s)

    def run(self, check: FileCheck) -> bool:
        """Fill in the check's result and store its report. Return False if the check timed out."""
        try:
            check.fingerprint = report_files.fingerprint(check.path)
            if not check.skipped:
                check.result = self._result(check)
        except CheckpointError as error:
            if not check.skipped:
                check.result = CheckResult([unverified("file", error.cause.rstrip("."), error.fix)])
        except Exception as error:
            check.result = self._reloader.no_result(error)
        with self._log.warn_on_error("explaining the curves"):
            if not any(finding.kind == "metric-not-reset" for finding in check.findings):
                check.findings += curve_notes(check.result, check.logged, one_process=self._world_size == 1)
        check.findings += self._faults_of_other_files(check)
        check.write_sidecar, check.left_out = None, {}
        if check.result.digest:
            self._replayed.append(check)
        self.store(check)
        return not self._reloader.has_timed_out

    def _result(self, check: FileCheck) -> CheckResult:
        if check.label:
            require_intact(check.path)
        if check.write_sidecar is not None:
            return self._result_for_users_file(check)
        if not exists(sidecar := check.path + SIDECAR_SUFFIX):
            return CheckResult([unverified(SIDECAR_SUFFIX, "the sidecar with the live model's results is missing")])
        return self._ask(check, sidecar, [])

    def _result_for_users_file(self, check: FileCheck) -> CheckResult:
        """A file that equals one of the same step gets that one's result, and shares its sidecar if that is kept."""
        assert check.write_sidecar is not None
        with (sidecar := self._reloader.scratch() / "users_sidecar").open("wb") as file:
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
        request = CheckRequest(
            check.path,
            sidecar,
            passed_in=self._passed_in_weights(check),
            is_portable=check.write_sidecar is None,
            checked=checked,
        )
        return self._reloader.check(request, check.model_bytes, with_load_spec=check.from_this_run)

    def _passed_in_weights(self, check: FileCheck) -> str | None:
        """The file of the weights that every checkpoint of the run lacks. It is written at the first check."""
        if not 0 < sum(tensor.nbytes for tensor in check.left_out.values()) <= PASSED_IN_BYTES:
            return None
        if not exists(path := self._folder.path(self._passed_in)):
            with self._storing():
                self._folder.write(self._passed_in, functools.partial(torch.save, check.left_out))
        return path if exists(path) else None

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

    def stop(self) -> None:
        """From now on every check is unverified. Any thread may call this."""
        self._reloader.stop()
