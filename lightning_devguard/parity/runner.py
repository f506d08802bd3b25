"""Take one file through its check: ask the worker, complete its answer, and store the report."""

import dataclasses
import functools
import os
from collections import deque
from pathlib import Path

import torch

from lightning_devguard.files.filesystem import exists
from lightning_devguard.files.integrity import require_intact
from lightning_devguard.files.manifest import SIDECAR_SUFFIX, CheckpointError
from lightning_devguard.findings import Finding, FindingLog, format_error
from lightning_devguard.parity import against_record, report_files
from lightning_devguard.parity.file_check import CheckJob, FinishedCheck, Origin, Reload
from lightning_devguard.parity.logged_findings import curve_notes
from lightning_devguard.parity.protocol import CheckRequest, CheckResult
from lightning_devguard.parity.record.reference import PASSED_IN_SUFFIX
from lightning_devguard.parity.recorded_scores import logged_numbers
from lightning_devguard.parity.reloader import Reloader
from lightning_devguard.parity.report import NOT_VALIDATED, ParityReport, unverified
from lightning_devguard.parity.report_store import ReportStore, adds_to_the_record

# How many results are kept for a ModelCheckpoint's file to share. Each holds a test vector.
_MOST_SHARED = 200
_SCRATCH_SIDECAR = "users_sidecar"
_IN_THE_FIT = "The fit's own code, reloaded, was compared with the live model."
_AFTER_THE_FIT = "Today's code, reloaded, was compared with what the fit recorded."
_DELETED = unverified("file", "the file was deleted before its check had finished", expected=True)


def _held_against_its_record(job: CheckJob, result: CheckResult) -> tuple[list[Finding], str]:
    """The findings on a `ckpt_path`, and the report's basis. A record that cannot be used must not give a pass."""
    try:
        now = against_record.Evaluation(result, logged_numbers(job.live.logged), job.live.file_scores)
        findings = against_record.blaming_the_live_model(now) + against_record.findings_against(job.record, now)
        return findings, against_record.basis_of_evaluation(job.record, now)
    except Exception as error:
        reason = f"it could not be compared with the file's record ({format_error(error)})"
        return [*result.findings, unverified("record", reason)], ""


class CheckRunner:
    """Only the queue's thread runs checks.

    Attributes:
        kept: The portable files that will not be pruned any more, so that another file may share their sidecar.
    """

    def __init__(self, reloader: Reloader, store: ReportStore, log: FindingLog, run_id: str, world_size: int) -> None:
        self.kept: list[str] = []
        self.reloader = reloader
        self._store = store
        self._log = log
        self._passed_in = run_id + PASSED_IN_SUFFIX
        self._world_size = world_size
        self._replayed: deque[FinishedCheck] = deque(maxlen=_MOST_SHARED)
        self._first_errors: dict[str, Finding] = {}  # of each kind, over all the files so far

    def give_up(self, job: CheckJob, why: Finding) -> FinishedCheck:
        """The outcome of a job that is not run. No report is stored, since its file may be pruned at any moment."""
        return self._finished(job, CheckResult([why]), "")

    def run(self, job: CheckJob) -> FinishedCheck:
        """Never raises: what goes wrong makes the report unverified."""
        fingerprint, result = self._fingerprint_and_result(job)
        equal = self._of_the_same_step(job).get(result.digest)
        check = self._finished(job, equal.result if equal else result, fingerprint)
        if self._was_pruned(check):
            return self.give_up(job, _DELETED)
        if fingerprint and adds_to_the_record(check.report, job.record):
            check = dataclasses.replace(check, sidecar=self._kept_sidecar(job, check, equal))
            self._store.write_report(check, job.record)
        return self._remember(check)

    def _fingerprint_and_result(self, job: CheckJob) -> tuple[str, CheckResult]:
        fingerprint = ""
        try:
            fingerprint = report_files.fingerprint(job.path)
            return fingerprint, self._ask(job, job.reload) if job.reload else CheckResult()
        except CheckpointError as error:
            # A job that is not to be reloaded, such as a folder of shards, has its reason already.
            return fingerprint, CheckResult(
                [unverified("file", error.cause.rstrip("."), error.fix)] if job.reload else []
            )
        except Exception as error:
            return fingerprint, self.reloader.no_result(error)

    def _was_pruned(self, check: FinishedCheck) -> bool:
        """On a tight disk, a portable file does not wait for its check."""
        if not check.is_portable or check.report.verdict == "pass":
            return False
        with self._log.warn_on_error("looking for a saved file"):
            return not exists(check.path)
        return False

    def _of_the_same_step(self, job: CheckJob) -> dict[str, FinishedCheck]:
        """The earlier checks whose result a ModelCheckpoint's file gets if it loads as the same model, by digest."""
        if job.origin is not Origin.MODEL_CHECKPOINT:
            return {}
        return {check.result.digest: check for check in self._replayed if check.live.step == job.live.step}

    def _ask(self, job: CheckJob, reload: Reload) -> CheckResult:
        if job.origin is not Origin.PORTABLE:
            require_intact(job.path)
        sidecar = job.path + SIDECAR_SUFFIX
        if reload.write_sidecar is not None:
            sidecar = str(self._scratch_sidecar())
            with open(sidecar, "wb") as file:
                reload.write_sidecar(file)
        elif not exists(sidecar):
            reason = f"{sidecar}, which holds the live model's results, is missing"
            return CheckResult([unverified(SIDECAR_SUFFIX, reason)])
        request = CheckRequest(
            job.path,
            sidecar,
            passed_in=self._passed_in_weights(reload),
            is_portable=reload.write_sidecar is None,
            checked=list(self._of_the_same_step(job)),
            test_vector=job.record.test_vector if job.record else None,
        )
        return self.reloader.check(request, reload.model_bytes, with_load_spec=job.origin is not Origin.EARLIER_RUN)

    def _scratch_sidecar(self) -> Path:
        return self.reloader.scratch() / _SCRATCH_SIDECAR

    def _passed_in_weights(self, reload: Reload) -> str | None:
        """The file of the weights that every checkpoint of the run lacks. It is written at the first check."""
        if not reload.left_out:
            return None
        path = self._store.folder.path(self._passed_in)
        if not exists(path):
            with self._store.writing():
                self._store.folder.write(self._passed_in, functools.partial(torch.save, dict(reload.left_out)))
        return path if exists(path) else None

    def _kept_sidecar(self, job: CheckJob, check: FinishedCheck, equal: FinishedCheck | None) -> str | None:
        """The name under which the sidecar of a user's file stays in the guard's folder, for `verify` to find."""
        if job.reload is None or job.reload.write_sidecar is None or not check.result.digest:
            return None
        if equal is not None and equal.path in self.kept:
            return os.path.basename(equal.path) + SIDECAR_SUFFIX
        if equal is not None and equal.sidecar is not None:
            return equal.sidecar
        with self._store.writing():
            return self._store.keep_sidecar(check, self._scratch_sidecar())
        return None

    def _finished(self, job: CheckJob, result: CheckResult, fingerprint: str) -> FinishedCheck:
        findings = list(result.findings)
        basis = _AFTER_THE_FIT if job.origin is Origin.EARLIER_RUN else _IN_THE_FIT
        if job.origin is Origin.CKPT_PATH:
            findings, basis = _held_against_its_record(job, result)
        findings += job.live.findings
        findings += self._curve_notes(job, result)
        if result.layer_error is None and ParityReport.of(findings).verdict == "pass":
            findings += self._faults_of_other_files(job, result)
        findings = [job.about_this_file(finding) for finding in findings]
        basis = basis if result.digest else ""  # without a digest, the worker has not even opened the file
        report = ParityReport.of(findings, result.scalars, job.path, job.live.epoch, job.live.step, basis)
        return FinishedCheck(job.origin, job.label, job.live, job.path, result, report, fingerprint)

    def _curve_notes(self, job: CheckJob, result: CheckResult) -> list[Finding]:
        """None if a metric that was not reset already explains why the curves are not what was logged."""
        with self._log.warn_on_error("explaining the curves"):
            if not any(finding.kind == "metric-not-reset" for finding in job.live.findings):
                return curve_notes(result, job.live.logged, one_process=self._world_size == 1)
        return []

    def _faults_of_other_files(self, job: CheckJob, result: CheckResult) -> list[Finding]:
        """What the run's other files have shown about the model's code, and this check had no means to see."""
        diverging = self._first_errors.get("device-divergence")
        if diverging is not None and job.origin is not Origin.PORTABLE:
            return [diverging]
        unexplained = self._first_errors.get("unexplained", diverging)
        if unexplained is not None and any(finding.kind == NOT_VALIDATED for finding in result.findings):
            reason = f"no validation ran on these weights, and {unexplained.path} differed for an earlier file"
            return [unverified(unexplained.path, reason, expected=True)]
        return []

    def _remember(self, check: FinishedCheck) -> FinishedCheck:
        """Return the check without its test vector, which is stored by now and would only take up memory."""
        if check.result.digest:
            self._replayed.append(check)
        for finding in check.result.findings:
            if finding.severity == "error":
                self._first_errors.setdefault(finding.kind, finding)
        evidence = {name: value for name, value in check.result.evidence.items() if name != "test_vector"}
        return dataclasses.replace(check, result=dataclasses.replace(check.result, evidence=evidence))
