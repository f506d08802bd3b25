"""What becomes of finished checks: reports, findings, curves, and the decision to stop."""

import dataclasses
from typing import TYPE_CHECKING

from lightning_devguard.findings import FindingLog, echo
from lightning_devguard.parity.file_check import FileCheck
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
        self.checks: list[FileCheck] = []
        self.other_reports: list[tuple[str, ParityReport]] = []
        self.resumed: ParityReport | None = None
        self._settings, self._log, self._verdicts = settings, log, verdicts
        callbacks = [*trainer.checkpoint_callbacks, *trainer.early_stopping_callbacks]
        self._curves = Curves(trainer.loggers, [name for one in callbacks if (name := getattr(one, "monitor", None))])
        self._in_fit = trainer.state.fn == "fit"
        self._announced = "pass"  # the last verdict that was printed, or that needs no line

    def add_resumed(self, report: ParityReport) -> None:
        """Repeat its errors."""
        self.resumed = report
        for finding in (finding for finding in report.findings if finding.severity == "error"):
            message = f"The run resumes from {report.checkpoint}, which failed its check. {finding.message}"
            fix = f"{finding.fix} If that is done already, {CHECK_AGAIN}"
            self._log.add(dataclasses.replace(finding, message=message, fix=fix))

    def add_other(self, label: str, report: ParityReport, *, with_notes: bool = False) -> None:
        self.other_reports.append((label, report))
        for finding in report.findings:
            if with_notes or finding.severity != "note":
                self._log.add(finding)

    def add(self, check: FileCheck, *, training_goes_on: bool) -> None:
        """ModelCheckpoint's files have the same steps as its portable ones, so they get no points on the curves."""
        report, is_listed = check.report, not (check.label and self._in_fit)
        self._verdicts.add(report, check.fingerprint, listed=is_listed)
        if check.label:
            self.add_other(check.label, report, with_notes=is_listed)
        else:
            self._add_portable(check, report, training_goes_on)
        with self._log.warn_on_error("logging the parity curves"):
            self._curves.add(check, plotted=is_listed)
        self.log_findings(check.logger_step)

    def _add_portable(self, check: FileCheck, report: ParityReport, training_goes_on: bool) -> None:
        # That such a file lacks a validation asks nothing of the user. Its own report still says so.
        quiet_kinds = (UNVERIFIED, NOT_VALIDATED) if check.between_validations else ()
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
        portable, others = [check.report for check in self.checks], [report for _, report in self.other_reports]
        if self._settings.on_divergence == "raise":
            for report in (*([self.resumed] if self.resumed else []), *portable, *others):
                if report.verdict == "fail":
                    return f"DeviceGuard stopped the run (on_divergence='raise'):\n{report}"
        if final and self._settings.on_unverified == "raise":
            stopped = "DeviceGuard stopped the run (on_unverified='raise'):"
            for report in (*portable[-1:], *others):
                if report.verdict == "unverified":
                    return f"{stopped}\n{report}"
            if not portable and not others:
                return f"{stopped} no file was checked."
        return ""
