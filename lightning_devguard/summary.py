"""The lines that end a fit, or the check of a file in `validate` or `test`."""

import json
import os
from collections import Counter
from collections.abc import Mapping, Sequence

from lightning_devguard.findings import Finding, format_count, format_names
from lightning_devguard.parity.against_record import DATA_CHANGED, WORSE_THAN_RECORDED
from lightning_devguard.parity.file_check import FinishedCheck
from lightning_devguard.parity.report import UNVERIFIED, ParityReport
from lightning_devguard.save.best import BestFile

_NOTES_PER_KIND = 2
# Notes on what plain `load_from_checkpoint` refuses. They go into the verdict's own line.
_REFUSALS = {
    "loaded-into-copy": "unless you pass it {}",
    "refused-by-weights-only": "unless you pass weights_only=False, because of {}",
}
# Notes that only explain the curves, or that describe code which may well be right.
_QUIET = {"metric-not-compared", "logged-differs", "unsaved-bookkeeping", "plain-tensor", "batch-dtype", *_REFUSALS}
# The advice that this process has printed, with the working folder, so that the fits of a sweep do not each repeat it.
_ADVICE_GIVEN: set[tuple[str, str, str, str]] = set()


def _batches(count: int, what: str = "batch") -> str:
    return f"{count} {what}" if count == 1 else f"{count} {what}es"


def _why_unverified(report: ParityReport) -> Finding | None:
    reasons = (finding for finding in report.findings if finding.kind == UNVERIFIED)
    return next(reasons) if report.verdict == "unverified" else None


def _verdict(report: ParityReport) -> str:
    """The verdict with a score, and with its cause unless it is a pass."""
    if (reason := _why_unverified(report)) is not None:
        return f"{report.headline()}: {reason.cause or reason.message.rstrip('.')}"
    causes = format_names(f"{error.path} ({error.kind})" for error in report.errors())
    return f"{report.headline()}: {causes}" if causes else report.headline()


def _refusal(findings: Sequence[Finding]) -> str:
    conditions = []
    for kind, condition in _REFUSALS.items():
        if paths := dict.fromkeys(finding.path for finding in findings if finding.kind == kind):
            conditions.append(condition.format(format_names(paths, 2)))
    return f" But load_from_checkpoint will refuse the file {', and '.join(conditions)}." if conditions else ""


def _coverage(check: FinishedCheck) -> str:
    """What the verdict rests on, unless that is the whole validation set."""
    result = check.result
    if any(finding.path == "example_input_array" for finding in check.report.findings):
        return ", on example_input_array"
    if check.report.verdict != "pass" or result.whole or not result.batches:
        return ""
    if result.rows is not None:
        return f", on the first {result.rows} of the {result.batch_rows} samples in the first batch"
    return f", on the first {_batches(result.batches, 'validation batch')}"


def _newest(checks: Sequence[FinishedCheck], findings: Sequence[Finding]) -> str:
    report = checks[-1].report
    line = f"the CPU reload of epoch {report.epoch}: {_verdict(report)}{_coverage(checks[-1])}.{_refusal(findings)}"
    if len(checks) == 1:
        return line
    verdicts = Counter(check.report.verdict for check in checks)
    counts = ", ".join(f"{count} {verdict}" for verdict, count in verdicts.items())
    return f"{line} Of {len(checks)} files: {counts}."


def _best_files(best_files: Sequence[BestFile], reports: Sequence[ParityReport]) -> list[str]:
    """A second file is there only if the first did not pass."""
    by_path = {os.path.abspath(str(report.checkpoint)): report for report in reports}
    lines = []
    for title, best in zip(("Best file", "Best file that passed"), best_files, strict=False):
        line = f"{title} ({best.monitor} {best.score:.4g}, epoch {best.epoch}): {best.path}"
        if (report := by_path.get(os.path.abspath(best.path))) is not None:
            line += ": pass" if report.verdict == "pass" else f": {_verdict(report)}"
        lines.append(line)
    return lines


def _other_files(reports: Sequence[tuple[str, ParityReport]]) -> list[str]:
    """Those that passed share a line."""
    passed: list[str] = []
    others = []
    for label, report in reports:
        if report.verdict != "pass":
            others.append(f"{label}: {report.checkpoint}: {_verdict(report)}")
        else:
            passed.append(f"{label}: {report.checkpoint}: {'pass' if passed else report.headline()}")
    return ["; ".join(passed), *others] if passed else others


def _file_to_resume(files: Sequence[str], reports: Sequence[ParityReport]) -> tuple[str, list[str]]:
    """The newest file that passed, or else the newest, with the lines that explain the choice."""
    verdicts = {report.checkpoint: report.verdict for report in reports}
    passed = [path for path in files if verdicts.get(path) == "pass"]
    # Only the last file's layers are compared on the device, and a layer that diverges does so in every file.
    if passed and any(error.kind == "device-divergence" for report in reports for error in report.errors()):
        return files[-1], ["The earlier files have the same fault, although they passed."]
    if passed and passed[-1] != files[-1]:
        return passed[-1], [f"Newest good file: {passed[-1]}"]
    return files[-1], []


def _resume(files: Sequence[str], reports: Sequence[ParityReport], obstacle: str) -> list[str]:
    path, lines = _file_to_resume(files, reports)
    if obstacle:
        return [*lines, f"{path} will not resume: {obstacle}"]
    if any(report.checkpoint == path and report.verdict == "fail" for report in reports):
        lines.append("Caution: the newest file failed its check, and a run that resumes from it inherits the fault.")
    return [*lines, f"Resume with: trainer.fit(model, ckpt_path={json.dumps(path, ensure_ascii=False)})"]


def _note(note: Finding, quoted: Sequence[Finding | None]) -> str:
    """Of a note whose reason has been `quoted` beside a verdict, only the fix is new."""
    if any(other is not None and other.cause and other.cause == note.cause for other in quoted):
        return f"To get a verdict: {note.fix}"
    return f"Note: {note}".replace("\n", "\n  ")


def _new_advice(findings: Sequence[Finding]) -> list[Finding]:
    """The notes that ask something of the user, unless an earlier fit has asked the same."""
    new = []
    for note in findings:
        advice = (os.getcwd(), note.kind, note.path, note.fix)
        if note.severity == "note" and note.fix and note.kind not in _QUIET and advice not in _ADVICE_GIVEN:
            _ADVICE_GIVEN.add(advice)
            new.append(note)
    return new


def _notes(notes: Sequence[Finding], quoted: Sequence[Finding | None]) -> list[str]:
    by_kind: dict[str, list[Finding]] = {}
    for note in notes:
        by_kind.setdefault(note.kind, []).append(note)
    lines = []
    for alike in by_kind.values():
        lines += [_note(note, quoted) for note in alike[:_NOTES_PER_KIND]]
        if rest := alike[_NOTES_PER_KIND:]:
            lines.append(f"  The same goes for {format_names((note.path for note in rest), 6)}; see guard.findings.")
    return lines


def _warnings(findings: Sequence[Finding]) -> list[str]:
    severities = Counter(finding.severity for finding in findings)
    counts = [format_count(severities[name], name) for name in ("error", "warning") if severities[name]]
    return [f"{' and '.join(counts)}: printed above, and kept in guard.findings."] if counts else []


def evaluation_summary(report: ParityReport) -> str:
    """The verdict, what it rests on, and any note that it may not be the whole story."""
    lines = [f"DeviceGuard: the CPU reload of {report.checkpoint}: {_verdict(report)}.{_refusal(report.findings)}"]
    if report.basis:
        lines.append(report.basis)
    notes = [finding for finding in report.findings if finding.severity == "note"]
    how_to_verify = _new_advice([note for note in notes if note.kind == UNVERIFIED])
    against_the_record = [note for note in notes if note.kind in (WORSE_THAN_RECORDED, DATA_CHANGED)]
    return "\n  ".join([*lines, *_notes([*how_to_verify, *against_the_record], [_why_unverified(report)])])


def summary(
    batches_checked: Mapping[str, int],
    device: str,
    files: Sequence[str] | None,
    checks: Sequence[FinishedCheck],
    other_reports: Sequence[tuple[str, ParityReport]],
    findings: Sequence[Finding],
    unprinted: Sequence[Finding],
    resume_obstacle: str = "",
    best_files: Sequence[BestFile] = (),
) -> str:
    """`files` is None if saving was off. `other_reports` are on files that this fit's guard did not write, by label."""
    if checks:
        first = _newest(checks, findings)
    else:
        saved = "saved without a reload check" if files else "saved no portable checkpoint"
        batches = _batches(sum(batches_checked.values()))
        first = f"checked the devices and dtypes of {batches} on {device}, and {saved}.{_refusal(findings)}"
    reports = [check.report for check in checks]
    others = [report for _, report in other_reports]
    best_paths = [best.path for best in best_files]
    lines = [f"DeviceGuard: {first}"]
    lines += _best_files(best_files, [*reports, *others])
    lines += _other_files([(label, one) for label, one in other_reports if one.checkpoint not in best_paths])
    lines += _resume(files, reports, resume_obstacle) if files else []
    lines += _warnings(findings)
    lines += _notes(_new_advice(unprinted), [_why_unverified(report) for report in (*reports[-1:], *others)])
    return "\n  ".join(lines)
