"""The lines that end a fit, or the check of a file in `validate` or `test`."""

import json
import textwrap
from collections import Counter
from collections.abc import Mapping, Sequence

from lightning_devguard.findings import Finding, format_names
from lightning_devguard.parity.file_check import FileCheck
from lightning_devguard.parity.report import UNVERIFIED, ParityReport

_NOTES_PER_KIND = 2


def _count(number: int, noun: str, plural: str = "s") -> str:
    return f"{number} {noun}{plural * (number != 1)}"


def _cause(report: ParityReport, *, with_notes: bool = False) -> str:
    causes = [f"{f.path} ({f.kind})" for f in report.findings if f.severity == "error"]
    if report.verdict == "unverified":
        reasons = [f for f in report.findings if f.kind == UNVERIFIED and (with_notes or f.severity != "note")]
        causes = [finding.message.partition("unverified: ")[2] for finding in reasons[:1]]
    return format_names(causes)


def _file_verdict(report: ParityReport) -> str:
    cause = _cause(report, with_notes=True)
    return f"{report.checkpoint}: {report.headline()}" + (f": {cause}" if cause else "")


def _reloads(checks: Sequence[FileCheck]) -> list[str]:
    report, result, verdicts = checks[-1].report, checks[-1].result, Counter(check.report.verdict for check in checks)
    counts = ", ".join(f"{count} {verdict}" for verdict, count in verdicts.items())
    line = f"Reloads:  {counts}, on the CPU in a new process"
    if any(finding.path == "example_input_array" for finding in report.findings):
        line += ", with example_input_array"
    elif result.batches:
        leading = f"the first {_count(result.batches, 'batch', 'es')} of each validation loader"
        line += f", with {'the whole validation set' if result.whole else leading}"
    lines = [line, f"Verdict:  epoch {report.epoch}: {report.headline()}"]
    if report.verdict == "pass" and result.layer_error is not None:
        lines[-1] += f"; in strict precision all layers agree within {max(result.layer_error, 1e-7):.0e}"
    return [*lines, f"Cause:    {cause}"] if (cause := _cause(report)) else lines  # a cause that is a note follows


def _files(files: Sequence[str], reports: Sequence[ParityReport], resume_obstacle: str) -> list[str]:
    passed = [str(report.checkpoint) for report in reports if report.verdict == "pass" and report.checkpoint in files]
    # Only the last file's layers are compared on the device, and a layer that diverges does so in every file.
    if any(finding.kind == "device-divergence" for report in reports for finding in report.findings):
        path, line = files[-1], f"Newest file (the earlier ones have the same fault): {files[-1]}"
    elif passed:
        path, line = passed[-1], f"Newest good file: {passed[-1]}"
    else:
        path, line = files[-1], f"Newest file ({'none passed' if reports else 'not checked'}): {files[-1]}"
    if resume_obstacle:
        return [line, f"It will not resume: {resume_obstacle}"]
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


def evaluation_summary(report: ParityReport) -> str:
    """One line, and any note that the verdict may not be the whole story."""
    notes = [finding for finding in report.findings if finding.kind in (UNVERIFIED, "worse-than-recorded")]
    return "\n  ".join([f"DeviceGuard: the CPU reload of {report.checkpoint}: {report.headline()}", *_notes(notes)])


def summary(
    batches_checked: Mapping[str, int],
    device: str,
    files: Sequence[str] | None,
    checks: Sequence[FileCheck],
    other_reports: Sequence[tuple[str, ParityReport]],
    findings: Sequence[Finding],
    resume_obstacle: str = "",
) -> str:
    """`files` is None if saving was off. `other_reports` are on files that the guard did not write, by their label."""
    checked = ", ".join(f"{count} from {loader}" for loader, count in batches_checked.items())
    lines = [f"Batches:  {checked}, checked against the model on {device}" if checked else "Batches:  none checked"]
    if checks:
        lines += _reloads(checks)
    lines += [f"{label}: {_file_verdict(report)}" for label, report in other_reports]
    reports = [check.report for check in checks]
    lines += _files(files, reports, resume_obstacle) if files else ["No portable checkpoint was saved."]
    severities = Counter(finding.severity for finding in findings)
    if loud := [_count(severities[name], name) for name in ("error", "warning") if severities[name]]:
        lines.append(f"{' and '.join(loud)}: printed above, and kept in guard.findings.")
    lines += _notes(findings)
    return "DeviceGuard summary\n" + textwrap.indent("\n".join(lines), "  ")
