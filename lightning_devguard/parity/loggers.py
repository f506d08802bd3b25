"""Put reports into the Trainer's loggers. Only the main thread may: CSVLogger loses rows otherwise."""

import re
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

from lightning_devguard.findings import Finding
from lightning_devguard.parity.card import card
from lightning_devguard.parity.file_check import FinishedCheck
from lightning_devguard.parity.report import ParityReport

_SIDES = ("live", "cpu_reload")
_CARD_GROWTH = 10


def _tensorboards(loggers: Iterable[Any]) -> list[Any]:
    boards = [logger for logger in loggers if any("TensorBoard" in cls.__name__ for cls in type(logger).__mro__)]
    return [logger.experiment for logger in boards]


def _chart(*tags: str) -> list[Any]:
    return ["Multiline", [f"^{re.escape(f'parity/{tag}')}$" for tag in tags]]  # a layout takes regular expressions


class Curves:
    """`monitored` are the metrics by which the Trainer's callbacks judge a run."""

    def __init__(self, loggers: Sequence[Any], monitored: Sequence[str]) -> None:
        self._loggers = loggers
        self._monitored = monitored
        self._checks: list[FinishedCheck] = []
        # Of each compared metric, the first value, and whether any other has been seen, live or reloaded.
        self._first: dict[str, str] = {}
        self._varies: set[str] = set()
        self._charts: list[str] = []
        self._on_card = 0
        self._findings_shown = 0

    def add(self, check: FinishedCheck, *, plotted: bool) -> None:
        """The card is renewed at the first file, at a change of verdict, and after ten times as many files."""
        report = check.report
        is_new_verdict = not self._checks or report.verdict != self._checks[-1].report.verdict
        self._checks.append(check)
        if plotted and report.metrics:
            for logger in self._loggers:
                logger.log_metrics(dict(report.metrics), step=check.live.logger_step)
                logger.save()
        self._note_what_varies(report)
        self._log_layout()
        if check.is_portable and (is_new_verdict or len(self._checks) >= _CARD_GROWTH * self._on_card):
            self.log_card()

    def _note_what_varies(self, report: ParityReport) -> None:
        for name in report.compared_metrics():
            for side in _SIDES:
                value = str(report.metrics[f"parity/{name}/{side}"])  # as text, NaN equals itself
                if self._first.setdefault(name, value) != value:
                    self._varies.add(name)

    def _metrics(self) -> list[str]:
        """The monitored metric first. A constant one, such as the -1 of an absent class, is left out."""
        names = sorted(self._first, key=lambda name: (name not in self._monitored, "acc" not in name.lower(), name))
        varying = [name for name in names if name in self._varies or name in self._monitored]
        if varying:
            return varying
        return names if len(self._checks) == 1 else names[:1]  # after one file, nothing has had a chance to vary

    def _log_layout(self) -> None:
        if (names := self._metrics()) == self._charts:
            return
        self._charts = names
        charts = [(name, _chart(*(f"{name}/{side}" for side in _SIDES))) for name in names]
        if "agreement" in self._checks[-1].result.scalars:
            charts.insert(1, ("agreement of the predictions", _chart("agreement")))
        for board in _tensorboards(self._loggers):
            board.add_custom_scalars({"DeviceGuard: live against CPU reload": dict(charts)})

    def log_card(self) -> None:
        """Show the table of all files, unless it is up to date."""
        if self._on_card < len(self._checks):
            self._on_card = len(self._checks)
            step = max(check.live.logger_step for check in self._checks)
            for board in _tensorboards(self._loggers):
                board.add_text("DeviceGuard/0_files", card(self._checks, self._metrics()), step)

    def log_findings(self, findings: Sequence[Finding], step: int) -> None:
        """Show the findings that are new since the last call, each under a tag of its own."""
        for finding in findings[self._findings_shown :]:
            self._findings_shown += 1
            # Indented, Markdown shows it as code and leaves underscores alone; but then it does not wrap.
            lines = f"{finding.severity}: {finding}".splitlines()
            text = "\n".join(textwrap.fill(line, 90, initial_indent="    ", subsequent_indent="    ") for line in lines)
            for board in _tensorboards(self._loggers):
                board.add_text(f"DeviceGuard/{self._findings_shown}_{finding.kind}", text, step)
