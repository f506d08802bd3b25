"""Put reports into the Trainer's loggers. Only the main thread may: CSVLogger loses rows otherwise."""

import re
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

from lightning_devguard.findings import Finding
from lightning_devguard.parity.report import ParityReport


def _tensorboards(loggers: Iterable[Any]) -> list[Any]:
    boards = [logger for logger in loggers if any("TensorBoard" in cls.__name__ for cls in type(logger).__mro__)]
    return [logger.experiment for logger in boards]


class Curves:
    def __init__(self, loggers: Sequence[Any]) -> None:
        self._loggers = loggers
        self._charted: set[str] = set()
        self._findings_shown = 0

    def log_report(self, report: ParityReport, step: int) -> None:
        if not report.metrics:
            return
        for logger in self._loggers:
            logger.log_metrics(dict(report.metrics), step=step)
            logger.save()
        if names := set(report.compared_metrics()) - self._charted:
            self._charted |= names
            # The tags in a layout are regular expressions.
            charts = {
                name: ["Multiline", [f"^{re.escape(f'parity/{name}/{side}')}$" for side in ("live", "cpu_reload")]]
                for name in sorted(self._charted)
            }
            for board in _tensorboards(self._loggers):
                board.add_custom_scalars({"DeviceGuard: live against CPU reload": charts})

    def log_findings(self, findings: Sequence[Finding], step: int) -> None:
        """Show the findings that are new since the last call, each under a tag of its own."""
        for finding in findings[self._findings_shown :]:
            self._findings_shown += 1
            # Indented, Markdown shows it as code and leaves underscores alone; but then it does not wrap.
            lines = f"{finding.severity}: {finding}".splitlines()
            text = "\n".join(textwrap.fill(line, 90, initial_indent="    ", subsequent_indent="    ") for line in lines)
            for board in _tensorboards(self._loggers):
                board.add_text(f"DeviceGuard/{self._findings_shown}_{finding.kind}", text, step)
