"""Write finished checks into the guard's folder. No later check replaces a file's record."""

import contextlib
import functools
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from lightning_devguard.files.manifest import REPORT_SUFFIX, SIDECAR_SUFFIX
from lightning_devguard.findings import Finding, FindingLog, format_error
from lightning_devguard.parity import report_files
from lightning_devguard.parity.against_record import WORSE_THAN_RECORDED
from lightning_devguard.parity.evidence import Evidence
from lightning_devguard.parity.file_check import FinishedCheck, Origin
from lightning_devguard.parity.recorded_scores import logged_numbers
from lightning_devguard.parity.report import ParityReport
from lightning_devguard.parity.report_files import StoredReport
from lightning_devguard.save.folder import Folder


def adds_to_the_record(report: ParityReport, record: StoredReport | None) -> bool:
    """Whether a check is worth storing. Once a file has passed, only a pass that brings a missing test vector is."""
    if any(finding.kind == WORSE_THAN_RECORDED and finding.severity != "note" for finding in report.findings):
        return False  # as a record, it would pass the code that is in doubt and fail the original
    if record is None or record.report.verdict != "pass":
        return True
    return report.verdict == "pass" and record.test_vector is None


def _stem(check: FinishedCheck) -> str:
    is_later = check.origin in (Origin.CKPT_PATH, Origin.EARLIER_RUN)
    return report_files.stem(check.path, check.fingerprint, is_later=is_later)


def _as_stored(check: FinishedCheck, record: StoredReport | None) -> StoredReport:
    made_by = {Origin.CKPT_PATH: check.live.stage, Origin.EARLIER_RUN: "resume"}.get(check.origin, "fit")
    saw_the_fit = check.origin is Origin.EARLIER_RUN or (record is not None and record.speaks_for_the_fit)
    return StoredReport(
        report=check.report,
        sidecar=check.sidecar,
        made_by=made_by,
        confirms_fit=saw_the_fit and check.report.verdict == "pass",
        scores=logged_numbers(check.live.logged),
        inputs=check.live.inputs,
        evidence=Evidence.from_plain(check.result.evidence),
    )


class ReportStore:
    """Any thread may call it."""

    def __init__(self, folder: Folder, log: FindingLog) -> None:
        self.folder = folder
        self._log = log

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Turn a fault in writing to the folder into a warning."""
        try:
            yield
        except Exception as error:
            message = f"A verdict could not be stored in {self.folder.location}: {format_error(error)}."
            fix = "pass DeviceGuard(dirpath=...) a folder that can be written to."
            self._log.add(Finding("warning", "report-not-stored", self.folder.location, message, fix))

    def write_report(self, check: FinishedCheck, record: StoredReport | None = None) -> None:
        """`record` is the stored report that the check was held against."""
        with self.writing():
            content = report_files.encode(_as_stored(check, record), check.fingerprint)
            beside = os.path.basename(check.path) + REPORT_SUFFIX
            if not (check.is_portable and self.folder.write_own(beside, lambda file: file.write(content))):
                self.folder.write(_stem(check) + REPORT_SUFFIX, lambda file: file.write(content))

    def keep_sidecar(self, check: FinishedCheck, sidecar: Path) -> str:
        """Copy the sidecar of a file that lies outside the guard's folder, and return the copy's name. May raise."""
        name = _stem(check) + SIDECAR_SUFFIX
        with sidecar.open("rb") as source:
            self.folder.write(name, functools.partial(shutil.copyfileobj, source))
        return name
