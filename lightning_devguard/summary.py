"""The lines that end a fit."""

import json
import textwrap
from collections import Counter
from collections.abc import Mapping, Sequence

from lightning_devguard.findings import Finding, format_names
from lightning_devguard.parity.queue import Check
from lightning_devguard.parity.report import UNVERIFIED, ParityReport

_NOTES_PER_KIND = 2


def _count(number: int, noun: str, plural: str = "s") -> str:
    return f"{number} {noun}{plural * (number != 1)}"


def _reloads(checks: Sequence[Check]) -> list[str]:
    report, result, verdicts = checks[-1].report, checks[-1].result, Counter(check.report.verdict for check in checks)
    assert result is not None
    counts = ", ".join(f"{count} {verdict}" for verdict, count in verdicts.items())
    line = f"Reloads:  {counts}, on the CPU in a new process"
    if result.batches:
        leading = f"the first {_count(result.batches, 'batch', 'es')} of each validation loader"
        line += f", with {'the whole validation set' if result.whole else leading}"
    lines = [line, f"Verdict:  epoch {report.epoch}: {report.headline()}"]
    if report.verdict == "pass" and result.layer_error is not None:
        lines[-1] += f"; in strict precision all layers agree within {max(result.layer_error, 1e-7):.0e}"
    causes = [f"{f.path} ({f.kind})" for f in report.findings if f.severity == "error"]
    if report.verdict == "unverified":
        warned = [f for f in report.findings if f.kind == UNVERIFIED and f.severity != "note"]  # notes follow
        causes = [finding.message.partition(": ")[2] for finding in warned[:1]]
    return [*lines, f"Cause:    {format_names(causes)}"] if causes else lines


def _files(files: Sequence[str], reports: Sequence[ParityReport]) -> list[str]:
    passed = [str(report.checkpoint) for report in reports if report.verdict == "pass" and report.checkpoint in files]
    # Only the last file's layers are compared on the device, and a layer that diverges does so in every file.
    if any(finding.kind == "device-divergence" for report in reports for finding in report.findings):
        path, line = files[-1], f"Newest file (the earlier ones have the same fault): {files[-1]}"
    elif passed:
        path, line = passed[-1], f"Newest good file: {passed[-1]}"
    else:
        path, line = files[-1], f"Newest file ({'none passed' if reports else 'not checked'}): {files[-1]}"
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
    checks: Sequence[Check],
    findings: Sequence[Finding],
) -> str:
    """`files` is None if saving was off."""
    checked = ", ".join(f"{count} from {loader}" for loader, count in batches_checked.items())
    lines = [f"Batches:  {checked}, checked against the model on {device}" if checked else "Batches:  none checked"]
    if checks:
        lines += _reloads(checks)
    lines += _files(files, [check.report for check in checks]) if files else ["No portable checkpoint was saved."]
    severities = Counter(finding.severity for finding in findings)
    if loud := [_count(severities[name], name) for name in ("error", "warning") if severities[name]]:
        lines.append(f"{' and '.join(loud)}: printed above, and kept in guard.findings.")
    lines += _notes(findings)
    return "DeviceGuard summary\n" + textwrap.indent("\n".join(lines), "  ")
