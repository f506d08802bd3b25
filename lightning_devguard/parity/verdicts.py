"""The reports that one guard has made, over all the Trainer calls that it served."""

import dataclasses
import os
from dataclasses import dataclass, field

from lightning_devguard.parity.report import ParityReport


@dataclass
class Verdicts:
    """`reports` is what `DeviceGuard.reports` shows. `by_fingerprint` also has those on ModelCheckpoint's files."""

    reports: list[ParityReport] = field(default_factory=list)
    by_fingerprint: dict[str, ParityReport] = field(default_factory=dict)

    def add(self, report: ParityReport, fingerprint: str, *, listed: bool) -> None:
        if fingerprint:
            self.by_fingerprint[fingerprint] = report
        if listed:
            self.reports.append(report)

    def recall(self, path: str) -> ParityReport | None:
        """This guard's own report on what `path` holds now."""
        return self._find(path, None)

    def report_for(self, path: str, folder: str | os.PathLike[str] | None) -> ParityReport | None:
        """The report on what `path` holds now, from memory or else as stored. A pruned portable file keeps its own."""
        from lightning_devguard.files.filesystem import exists

        if not exists(path):
            return next((one for one in self.reports[::-1] if one.checkpoint in (path, os.path.abspath(path))), None)
        return self._find(path, [] if folder is None else [os.fspath(folder)])

    def _find(self, path: str, folders: list[str] | None) -> ParityReport | None:
        # These read files, and importing the guard must stay cheap.
        from lightning_devguard.files.integrity import require_intact
        from lightning_devguard.files.manifest import CheckpointError
        from lightning_devguard.parity.report_files import find_report, fingerprint

        try:
            report = self.by_fingerprint.get(fingerprint(path))
            if report is None and folders is not None and (stored := find_report(path, folders)):
                report = stored.report
            if report is not None and report.verdict == "pass":
                require_intact(path)
        except CheckpointError:
            return None
        if report is None or report.checkpoint in (path, os.path.abspath(path)):
            return report
        return dataclasses.replace(report, checkpoint=path)
