"""The reports that one guard has made, over all the Trainer calls that it served."""

import dataclasses
import os
import weakref
from dataclasses import dataclass, field
from typing import Any

from lightning_devguard.parity.report import ParityReport

# The model that each file was last checked with, and its layers then, by the file's fingerprint. This lies outside
# `Verdicts` because that is pickled for spawned processes.
_CHECKED_WITH: dict[str, tuple[weakref.ref[Any], int]] = {}


def _layout(model: Any) -> int:
    return hash(tuple(type(layer) for layer in model.modules()))


@dataclass
class Verdicts:
    """`reports` is what `DeviceGuard.reports` shows. `by_fingerprint` also has those on ModelCheckpoint's files."""

    reports: list[ParityReport] = field(default_factory=list)
    by_fingerprint: dict[str, ParityReport] = field(default_factory=dict)

    def add(self, report: ParityReport, fingerprint: str, model: Any, *, listed: bool) -> None:
        if fingerprint:
            self.by_fingerprint[fingerprint] = report
            _CHECKED_WITH[fingerprint] = (weakref.ref(model), _layout(model))
        if listed:
            self.reports.append(report)

    def recall(self, path: str, model: Any) -> ParityReport | None:
        """This guard's own report on what `path` holds now, if it was made with this very model."""
        digest = _fingerprint(path)
        checked_with, layout = _CHECKED_WITH.get(digest, (lambda: None, 0))
        if checked_with() is not model or layout != _layout(model):
            return None
        return _if_intact(self.by_fingerprint.get(digest), path)

    def report_for(self, path: str, folder: str | os.PathLike[str] | None) -> ParityReport | None:
        """The report on what `path` holds now, from memory or else as stored. A pruned portable file keeps its own."""
        # These read files, and importing the guard must stay cheap.
        from lightning_devguard.files.filesystem import exists
        from lightning_devguard.files.manifest import CheckpointError
        from lightning_devguard.parity.report_files import find_report

        if not exists(path):
            return next((one for one in reversed(self.reports) if _is_about(one, path)), None)
        if (own := self.by_fingerprint.get(_fingerprint(path))) is not None:
            return _if_intact(own, path)
        try:
            stored = find_report(path, [] if folder is None else [os.fspath(folder)])
        except CheckpointError:
            return None
        return _if_intact(stored.report, path) if stored else None


def _is_about(report: ParityReport, path: str) -> bool:
    return report.checkpoint in (path, os.path.abspath(path))


def _fingerprint(path: str) -> str:
    """Empty if the file cannot be read."""
    from lightning_devguard.files.manifest import CheckpointError
    from lightning_devguard.parity.report_files import fingerprint

    try:
        return fingerprint(path)
    except CheckpointError:
        return ""


def _if_intact(report: ParityReport | None, path: str) -> ParityReport | None:
    """`report` under the name `path`. A fingerprint does not show damage, and a damaged file must not pass."""
    from lightning_devguard.files.integrity import require_intact
    from lightning_devguard.files.manifest import CheckpointError

    if report is None:
        return None
    try:
        if report.verdict == "pass":
            require_intact(path)
    except CheckpointError:
        return None
    return report if _is_about(report, path) else dataclasses.replace(report, checkpoint=path)
