"""What becomes of finished checks: reports, findings, curves, and the decision to stop."""

import dataclasses
from typing import TYPE_CHECKING

from lightning_devguard.findings import FindingLog, echo
from lightning_devguard.parity.file_check import FinishedCheck, Origin
from lightning_devguard.parity.loggers import Curves
from lightning_devguard.parity.report import NOT_VALIDATED, UNVERIFIED, ParityReport
from lightning_devguard.parity.report_files import CHECK_AGAIN
from lightning_devguard.parity.verdicts import Verdicts
from lightning_devguard.settings import Settings

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


class Publisher:
    """Only the main thread may call it, since loggers are not thread-safe.

    Attributes:
        checks: The checks of portable files.
        other_reports: The label and the report of each file that the guard did not write in this call.
        resumed: The stored report on the file that the fit resumes from.
    """

    def __init__(self, trainer: "Trainer", settings: Settings, log: FindingLog, verdicts: Verdicts) -> None:
        self.checks: list[FinishedCheck] = []
        self.other_reports: list[tuple[str, ParityReport]] = []
        self.resumed: ParityReport | None = None
        self._trainer = trainer
        self._settings = settings
        self._log = log
        self._verdicts = verdicts
        callbacks = [*trainer.checkpoint_callbacks, *trainer.early_stopping_callbacks]
        self._curves = Curves(trainer.loggers, [name for one in callbacks if (name := getattr(one, "monitor", None))])
        self._announced = "pass"  # the last verdict that was printed, or that needs no line

    def add_resumed(self, report: ParityReport) -> None:
        """Repeat the errors in the stored report on the file that the fit resumes from."""
        self.resumed = report
        for finding in report.errors():
            message = f"The run resumes from {report.checkpoint}, which failed its check. {finding.message}"
            fix = f"{finding.fix} If that is done already, {CHECK_AGAIN}"
            self._log.add(dataclasses.replace(finding, message=message, fix=fix))

    def add_other(self, label: str, report: ParityReport, *, with_notes: bool = False) -> None:
        self.other_reports.append((label, report))
        for finding in report.findings:
            if with_notes or finding.severity != "note":
                self._log.add(finding)

    def add(self, check: FinishedCheck, *, training_goes_on: bool) -> None:
        """ModelCheckpoint's files have the same steps as its portable ones, so they get no points on the curves."""
        is_listed = check.origin in (Origin.PORTABLE, Origin.CKPT_PATH)
        self._verdicts.add(check.report, check.fingerprint, self._trainer.lightning_module, listed=is_listed)
        if check.is_portable:
            self._add_portable(check, training_goes_on)
        else:
            self.add_other(check.label, check.report, with_notes=is_listed)
        with self._log.warn_on_error("logging the parity curves"):
            self._curves.add(check, plotted=is_listed)
        self.log_findings(check.live.logger_step)

    def _add_portable(self, check: FinishedCheck, training_goes_on: bool) -> None:
        report = check.report
        # A file from between two validations cannot have one, so that is no news. Its own report still says so.
        quiet_kinds = (UNVERIFIED, NOT_VALIDATED) if check.live.between_validations else ()
        findings = [one for one in report.findings if one.severity != "note" or one.kind not in quiet_kinds]
        is_news = report.verdict != self._announced and (bool(findings) or report.verdict != "unverified")
        if is_news and training_goes_on:  # otherwise the summary is about to say it
            self._announced = report.verdict
            echo(f"DeviceGuard: the CPU reload of epoch {report.epoch}: {report.headline()}")
        self.checks.append(check)
        for finding in findings:
            self._log.add(finding)

    def log_findings(self, step: int) -> None:
        with self._log.warn_on_error("logging findings"):
            self._curves.log_findings(list(self._log.findings), step)

    def log_card(self) -> None:
        with self._log.warn_on_error("logging the parity curves"):
            self._curves.log_card()

    def reason_to_stop(self, *, final: bool) -> str:
        """Why the call must raise, if it must. Whether the newest files are unverified is known only when `final`."""
        reason = self._first_failure() if self._settings.on_divergence == "raise" else ""
        if not reason and final and self._settings.on_unverified == "raise":
            return self._first_unverified()
        return reason

    def _first_failure(self) -> str:
        reports = [self.resumed, *(check.report for check in self.checks), *(one for _, one in self.other_reports)]
        for report in reports:
            if report is not None and report.verdict == "fail":
                return f"DeviceGuard stopped the run (on_divergence='raise'):\n{report}"
        return ""

    def _first_unverified(self) -> str:
        """Of the portable files, only the newest counts."""
        stopped = "DeviceGuard stopped the run (on_unverified='raise'):"
        reports = [*(check.report for check in self.checks[-1:]), *(report for _, report in self.other_reports)]
        for report in reports:
            if report.verdict == "unverified":
                return f"{stopped}\n{report}"
        return "" if reports else f"{stopped} no file was checked."
