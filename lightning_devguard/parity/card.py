"""The Markdown card that sums up a run's checks in TensorBoard."""

import os
import re
from collections.abc import Iterable, Sequence

from lightning_devguard.findings import format_names
from lightning_devguard.parity.file_check import FinishedCheck
from lightning_devguard.parity.report import ParityReport

_MOST_ROWS = 30
_MOST_METRICS = 3
_SIDES = (("live", "live"), ("cpu_reload", "reloaded"))


def _text(text: str) -> str:
    """As character references, no part of a name is taken for Markdown or HTML."""
    return re.sub(r"[^\w =.,/()-]|_", lambda match: f"&#{ord(match[0])};" if match[0].isprintable() else "?", text)


def _table(rows: Sequence[Iterable[str]]) -> str:
    head, *body = [list(row) for row in rows]
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *body))


def _verdict(report: ParityReport) -> str:
    if report.verdict == "pass":
        return report.verdict
    causes = dict.fromkeys(error.path for error in report.errors())
    return f"**{report.verdict}** {_text(format_names(causes))}"


def _files(checks: Sequence[FinishedCheck], metrics: Sequence[str]) -> str:
    tags = [(f"{name}/{side}", f"{name} {word}") for name in metrics for side, word in _SIDES]
    rows = [["File", "Verdict and cause", *(_text(title) for _, title in tags)]]
    for check in checks:
        scalars = check.result.scalars
        name = os.path.basename(check.path) + (f" ({check.label})" if check.label else "")
        values = [f"{scalars[tag]:.4g}" if tag in scalars else "" for tag, _ in tags]
        rows.append([_text(name), _verdict(check.report), *values])
    return _table(rows)


def _layers(check: FinishedCheck) -> str:
    name = _text(os.path.basename(check.path))
    if not (errors := {layer: error for layer, error in check.result.layer_errors.items() if error}):
        return f"After a reload of {name}, no output that was compared differs."
    how = "as validated" if check.result.layer_error is None else "in strict precision"
    layers = ", ".join(f"**{_text(layer)}** {error:.2g}" for layer, error in errors.items())
    return f"The layers that differ most after a reload of {name} (relative error, {how}): {layers}"


def card(checks: Sequence[FinishedCheck], metrics: Sequence[str]) -> str:
    """The newest file comes first. `metrics` are the compared ones, the most important first."""
    parts = [_files(checks[::-1][:_MOST_ROWS], metrics[:_MOST_METRICS])]
    if earlier := checks[:-_MOST_ROWS]:
        passed = sum(check.report.verdict == "pass" for check in earlier)
        parts.append(f"Earlier files that passed: {passed} of {len(earlier)}.")
    if compared := [check for check in checks if check.result.layer_errors]:
        # A comparison in strict precision says more than a newer one without it.
        shown = max(compared, key=lambda check: (check.result.layer_error is not None, check.live.step or 0))
        parts.insert(0, _layers(shown))
    return "\n\n".join(parts)
