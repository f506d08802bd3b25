"""The lines that end a fit, or the check of a file in `validate` or `test`."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence

from lightning_devguard.findings import Finding, format_names
from lightning_devguard.parity.file_check import FileCheck
from lightning_devguard.parity.report import UNVERIFIED, ParityReport

_NOTES_PER_KIND = 2
_OWNER = "ModelCheckpoint's "
# Notes on what plain `load_from_checkpoint` refuses. They go into the verdict's own line.
_REFUSALS = {
    "loaded-into-copy": "unless you pass it {}",
    "refused-by-weights-only": "unless you pass weights_only=False, because of {}",
}
# Notes that only explain the curves, or that describe code which may well be right.
_QUIET = {"metric-not-compared", "logged-differs", "unsaved-bookkeeping", "plain-tensor", "batch-dtype", *_REFUSALS}


def _count(number: int, noun: str, plural: str = "s") -> str:
    return f"{number} {noun}{plural * (number != 1)}"


def _cause(report: ParityReport) -> str:
    if report.verdict == "unverified":
        reasons = (finding.message for finding in report.findings if finding.kind == UNVERIFIED)
        return next(reasons).partition("unverified: ")[2].removesuffix(".")
    return format_names(f"{one.path} ({one.kind})" for one in report.findings if one.severity == "error")


def _verdict(report: ParityReport) -> str:
    return f"{report.headline()}: {cause}" if (cause := _cause(report)) else report.headline()


def _refusal(findings: Sequence[Finding]) -> str:
    paths = {kind: [finding.path for finding in findings if finding.kind == kind] for kind in _REFUSALS}
    reasons = [_REFUSALS[kind].format(format_names(dict.fromkeys(paths[kind]), 2)) for kind in paths if paths[kind]]
    return f" But load_from_checkpoint will refuse the file {', and '.join(reasons)}." if reasons else ""


def _newest(checks: Sequence[FileCheck], findings: Sequence[Finding]) -> str:
    report, result, verdicts = checks[-1].report, checks[-1].result, Counter(check.report.verdict for check in checks)
    line = f"the CPU reload of epoch {report.epoch}: {_verdict(report)}"
    if any(finding.path == "example_input_array" for finding in report.findings):
        line += ", on example_input_array"
    elif result.batches and not result.whole and report.verdict == "pass":
        line += f", on the first {_count(result.batches, 'validation batch', 'es')}"
    counts = ", ".join(f"{count} {verdict}" for verdict, count in verdicts.items())
    return f"{line}.{_refusal(findings)}" + (f" Of {len(checks)} files: {counts}." if len(checks) > 1 else "")


def _other_files(reports: Sequence[tuple[str, ParityReport]]) -> list[str]:
    """Those that passed share a line."""
    passed = [(label, report) for label, report in reports if report.verdict == "pass"]
    parts = [f"{label}: {report.checkpoint}: {report.headline()}" for label, report in passed[:1]]
    parts += [f"{label.removeprefix(_OWNER)}: {report.checkpoint}: pass" for label, report in passed[1:]]
    others = [f"{label}: {one.checkpoint}: {_verdict(one)}" for label, one in reports if one.verdict != "pass"]
    return ["; ".join(parts)] * bool(parts) + others


def _resume(files: Sequence[str], reports: Sequence[ParityReport], obstacle: str) -> list[str]:
    passed = [str(report.checkpoint) for report in reports if report.verdict == "pass" and report.checkpoint in files]
    # Only the last file's layers are compared on the device, and a layer that diverges does so in every file.
    diverges = any(finding.kind == "device-divergence" for report in reports for finding in report.findings)
    path = passed[-1] if passed and not diverges else files[-1]
    lines = [] if path == files[-1] else [f"Newest good file: {path}"]
    if diverges and passed:
        lines.append("The earlier files have the same fault, although they passed.")
    if obstacle:
        return [*lines, f"{path} will not resume: {obstacle}"]
    return [*lines, f"Resume with: trainer.fit(model, ckpt_path={json.dumps(path, ensure_ascii=False)})"]


def _notes(findings: Sequence[Finding], causes: Sequence[str]) -> list[str]:
    """The notes that ask something of the user. Of one that is among the `causes` above, only the fix is new."""
    by_kind: dict[str, list[Finding]] = {}
    for one in findings:
        if one.severity == "note" and one.fix and not one.fix.startswith("nothing") and one.kind not in _QUIET:
            by_kind.setdefault(one.kind, []).append(one)
    lines = []
    for notes in by_kind.values():
        for note in notes[:_NOTES_PER_KIND]:
            is_said = any(cause and cause in note.message for cause in causes)
            lines.append(f"To get a verdict: {note.fix}" if is_said else f"Note: {note}".replace("\n", "\n  "))
        if rest := notes[_NOTES_PER_KIND:]:
            lines.append(f"  Likewise {format_names((note.path for note in rest), 6)}; see guard.findings.")
    return lines


def evaluation_summary(report: ParityReport) -> str:
    """One line, and any note that the verdict may not be the whole story."""
    line = f"DeviceGuard: the CPU reload of {report.checkpoint}: {_verdict(report)}.{_refusal(report.findings)}"
    notes = [finding for finding in report.findings if finding.kind in (UNVERIFIED, "worse-than-recorded")]
    return "\n  ".join([line, *_notes(notes, [_cause(report)])])


def summary(
    batches_checked: Mapping[str, int],
    device: str,
    files: Sequence[str] | None,
    checks: Sequence[FileCheck],
    other_reports: Sequence[tuple[str, ParityReport]],
    findings: Sequence[Finding],
    unprinted: Sequence[Finding],
    resume_obstacle: str = "",
) -> str:
    """`files` is None if saving was off. `other_reports` are on files that the guard did not write, by their label."""
    if checks:
        first = _newest(checks, findings)
    else:
        saved = "saved without a check" if files else "saved no portable checkpoint"
        batches = _count(sum(batches_checked.values()), "batch", "es")
        first = f"checked {batches} against the model on {device}, and {saved}.{_refusal(findings)}"
    reports = [check.report for check in checks]
    lines = [f"DeviceGuard: {first}", *_other_files(other_reports)]
    lines += _resume(files, reports, resume_obstacle) if files else []
    severities = Counter(finding.severity for finding in findings)
    if loud := [_count(severities[name], name) for name in ("error", "warning") if severities[name]]:
        lines.append(f"{' and '.join(loud)}: printed above, and kept in guard.findings.")
    causes = [_cause(report) for report in (*reports[-1:], *(report for _, report in other_reports))]
    return "\n  ".join([*lines, *_notes(unprinted, causes)])
