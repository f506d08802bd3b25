"""The lines that end a fit."""

import json
import textwrap
from collections import Counter
from collections.abc import Mapping, Sequence

from lightning_devguard.findings import Finding, format_names
from lightning_devguard.parity.queue import Outcome
from lightning_devguard.parity.report import UNVERIFIED

_NOTES_PER_KIND = 2


def _count(number: int, noun: str, plural: str = "s") -> str:
    return f"{number} {noun}{plural * (number != 1)}"


def _reloads(outcomes: Sequence[Outcome]) -> list[str]:
    last, verdicts = outcomes[-1], Counter(outcome.report.verdict for outcome in outcomes)
    counts = ", ".join(f"{count} {verdict}" for verdict, count in verdicts.items())
    line = f"Reloads:  {counts}, on the CPU in a new process"
    if last.answer.batches:
        leading = f"the first {_count(last.answer.batches, 'batch', 'es')} of each validation loader"
        line += f", with {'the whole validation set' if last.answer.whole else leading}"
    lines = [line, f"Verdict:  epoch {last.report.epoch}: {last.report.headline()}"]
    if last.report.verdict == "pass" and last.answer.layer_error is not None:
        lines[-1] += f"; in strict precision all layers agree within {max(last.answer.layer_error, 1e-7):.0e}"
    causes = [f"{f.path} ({f.kind})" for f in last.report.findings if f.severity == "error"]
    if last.report.verdict == "unverified":
        warned = [f for f in last.report.findings if f.kind == UNVERIFIED and f.severity != "note"]  # notes follow
        causes = [finding.message.partition(": ")[2] for finding in warned[:1]]
    return [*lines, f"Cause:    {format_names(causes)}"] if causes else lines


def _files(files: Sequence[str], outcomes: Sequence[Outcome]) -> list[str]:
    passed = [o.report.checkpoint for o in outcomes if o.report.verdict == "pass" and o.report.checkpoint in files]
    if passed:
        path, line = passed[-1], f"Newest good file: {passed[-1]}"
    else:
        path, line = files[-1], f"Newest file ({'none passed' if outcomes else 'not checked'}): {files[-1]}"
    return [line, f"Resume with: trainer.fit(model, ckpt_path={json.dumps(path, ensure_ascii=False)})"]


def _notes(findings: Sequence[Finding]) -> list[str]:
    by_kind: dict[str, list[Finding]] = {}
    for finding in findings:
        if finding.severity == "note":
            by_kind.setdefault(finding.kind, []).append(finding)
    lines = []
    for notes in by_kind.values():
        lines += [f"Note: {note}" for note in notes[:_NOTES_PER_KIND]]
        if rest := notes[_NOTES_PER_KIND:]:
            lines.append(f"  Likewise {format_names((note.path for note in rest), 6)}; see guard.findings.")
    return lines


def summary(
    batches_checked: Mapping[str, int],
    device: str,
    files: Sequence[str] | None,
    outcomes: Sequence[Outcome],
    findings: Sequence[Finding],
) -> str:
    """`files` is None if saving was off."""
    checked = ", ".join(f"{count} from {loader}" for loader, count in batches_checked.items())
    lines = [f"Batches:  {checked}, checked against the model on {device}" if checked else "Batches:  none checked"]
    if outcomes:
        lines += _reloads(outcomes)
    lines += _files(files, outcomes) if files else ["No portable checkpoint was saved."]
    severities = Counter(finding.severity for finding in findings)
    if loud := [_count(severities[name], name) for name in ("error", "warning") if severities[name]]:
        lines.append(f"{' and '.join(loud)}: printed above, and kept in guard.findings.")
    lines += _notes(findings)
    return "DeviceGuard summary\n" + textwrap.indent("\n".join(lines), "  ")
