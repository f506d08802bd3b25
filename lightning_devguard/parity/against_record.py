"""Hold a later check of a file against the file's record, and tell changed code, changed data and lost state apart.

A later check by itself only shows that today's model survives a reload. A model that was edited, or that has lost state
for good, does so too.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from lightning_devguard.findings import Finding, format_names
from lightning_devguard.parity import data_summary
from lightning_devguard.parity.data_summary import DataComparison, Relation
from lightning_devguard.parity.evidence import Evidence
from lightning_devguard.parity.protocol import CheckResult
from lightning_devguard.parity.recorded_scores import Drop, Score, with_directions, without_stage, worst_drop
from lightning_devguard.parity.report import ParityReport, unverified
from lightning_devguard.parity.report_files import StoredReport
from lightning_devguard.vector.explain import CODE_CHANGED, OTHER_WEIGHTS

WORSE_THAN_RECORDED = "worse-than-recorded"
DATA_CHANGED = "data-changed"
# The share of a score that may be lost without a word, and without a warning where the runs may differ in any case.
_SMALL_DROP = 0.05
_LARGE_DROP = 0.25
_SAME_OUTPUT = 1e-4
_SAME_SCORE = 1e-3
# The errors on a setting or a layer that the live model has had from the start, and that the reloaded one lacks.
_OTHER_SETUP = ("unsaved-state", "unsaved-argument", "edited-argument")


@dataclass(frozen=True)
class Evaluation:
    """A `validate` or `test` of a file: the worker's answer, the scores that were logged, and those in the file."""

    result: CheckResult
    scores: Mapping[str, float]
    file_scores: Mapping[str, Score]

    @property
    def evidence(self) -> Evidence:
        return Evidence.from_plain(self.result.evidence)

    @property
    def samples(self) -> bool:
        """Whether the results change with the random numbers."""
        return any(finding.kind == "sampling" for finding in self.result.findings)

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.result.findings if finding.severity == "error"]


def findings_against(record: StoredReport | None, now: Evaluation) -> list[Finding]:
    """What the record adds to the worker's findings, which include what its test vector has shown."""
    data = data_summary.compare(record.evidence.data if record else None, now.evidence.data)
    if record is not None and record.failed_in_the_fit:
        return _unless_mended(record, now, data)
    drop = _drop(record, now, data)
    if data.relation is Relation.CHANGED:
        return [_data_changed(data, drop)]
    if drop is None or now.errors:  # an error has named the cause
        return []
    if data.relation is Relation.UNKNOWN:
        return [_drop_without_a_record(drop)]
    if data.relation is Relation.SAME and data.is_same_length:
        return _drop_on_the_same_data(drop, data, now)
    return [_drop_on_other_data(drop)]


def _drop(record: StoredReport | None, now: Evaluation, data: DataComparison) -> Drop | None:
    """The score that has fallen most, if that is more than a little."""
    recorded = with_directions(record.scores if record else {}) | dict(now.file_scores)
    drop = worst_drop(recorded, now.scores, any_stage=data.relation in (Relation.SAME, Relation.CHANGED))
    return drop if drop is not None and drop.share > _SMALL_DROP else None


def can_be_repeated(report: ParityReport) -> bool:
    """Whether an earlier report on the same file and model may stand for a new check, whatever the data is now."""
    is_about_data = any(finding.kind in (DATA_CHANGED, WORSE_THAN_RECORDED) for finding in report.findings)
    return report.verdict != "unverified" and not is_about_data


def has_dropped(record: StoredReport | None, scores: Mapping[str, float]) -> bool:
    drop = worst_drop(with_directions(record.scores if record else {}), scores, any_stage=False)
    return drop is not None and drop.share > _SMALL_DROP


def blaming_the_live_model(now: Evaluation) -> list[Finding]:
    """The worker's findings. If the file still loads as the trained model, it is the live model that differs."""
    if now.evidence.held != "pass":
        return list(now.result.findings)
    lead = (
        "The file still loads as the model that was trained, so the model in this call was built or set up otherwise."
    )
    fix = "give the model the arguments and settings of the fit, as load_from_checkpoint(path) does."
    return [
        dataclasses.replace(finding, message=f"{lead} {finding.message}", fix=fix)
        if finding.severity == "error" and finding.kind in _OTHER_SETUP
        else finding
        for finding in now.result.findings
    ]


def _data_changed(data: DataComparison, drop: Drop | None) -> Finding:
    """Without a drop this is only a note, since validation data may be augmented or corrupted on purpose."""
    changed = format_names(data.changed)
    message = f"The data has changed: the first samples are those that the file was validated on, but {changed} "
    message += "differ" if data.changed[1:] else "differs"
    message += f" while {format_names(data.kept)} is the same." if data.kept else " in scale, offset, size or order."
    message += f" {drop}." if drop else ""
    fix = f"prepare {changed} as in training: compare the transforms, the normalisation and the order of the classes."
    return Finding("warning" if drop else "note", DATA_CHANGED, data.changed[0], message, fix)


def _drop_on_the_same_data(drop: Drop, data: DataComparison, now: Evaluation) -> list[Finding]:
    may_differ = now.samples or not data.is_same_batch_size
    if may_differ and drop.share <= _LARGE_DROP:
        message = f"{drop}. The data is the same, but sampling or the batch size may explain that."
        return [Finding("note", WORSE_THAN_RECORDED, drop.name, message)]
    if now.evidence.held == "pass":
        suspects = "The network is unchanged, so the step, the metric, a callback or later samples have changed."
    else:
        suspects = "No state was lost in the save, so the code, a callback or later samples have changed."
    message = f"{drop}, although the data begins with the same samples. {suspects}"
    fix = "compare validation_step, the Trainer's callbacks and the data with those of the fit."
    reason = f"the reload matches today's model, but that model does not reach the recorded {drop.name}"
    return [
        Finding("warning", WORSE_THAN_RECORDED, drop.name, message, fix),
        unverified(drop.name, reason, expected=True),
    ]


def _drop_on_other_data(drop: Drop) -> Finding:
    message = f"{drop}. That was measured on other data, or in another order, so a difference is to be expected."
    return Finding("note", WORSE_THAN_RECORDED, drop.name, message)


def _drop_without_a_record(drop: Drop) -> Finding:
    message = (
        f"{drop}. If the data is the same, then the code has changed, the trained model had state that the file lacks, "
        "or the score belongs to other weights."
    )
    fix = "train for one epoch under DeviceGuard, which sees the trained model and names what is lost."
    return Finding("warning" if drop.share > _LARGE_DROP else "note", WORSE_THAN_RECORDED, drop.name, message, fix)


def _unless_mended(record: StoredReport, now: Evaluation, data: DataComparison) -> list[Finding]:
    """Repeat the errors of the fit's check, unless today's model gives the results that the trained one gave."""
    if _reproduces(record, now, data):
        return []
    found_again = {finding.path for finding in now.errors}
    # A stale score is no fault of the model, and this call has measured a new one.
    errors = [one for one in record.report.findings if one.severity == "error" and one.kind != "stale-score"]
    lead = "The file failed its check in the fit, and this call does not give the trained model's results."
    again = "Once that is fixed, validate the file on the fit's validation data."
    return [
        dataclasses.replace(error, message=f"{lead} {error.message}", fix=f"{error.fix} {again}")
        for error in errors
        if error.path not in found_again
    ]


def _reproduces(record: StoredReport, now: Evaluation, data: DataComparison) -> bool:
    """The outputs of the first step tell best. Where the batches differ or the model samples, the scores must do."""
    rounding = 3 * max(record.evidence.rounding, now.evidence.rounding)
    norms = _paired_norms(record.evidence.live_outputs, now.evidence.live_outputs)
    if norms and data.relation is Relation.SAME and not now.samples:
        return _all_close(norms, max(_SAME_OUTPUT, rounding))
    old = {without_stage(name): value for name, value in record.scores.items()}
    new = {without_stage(name): value for name, value in now.scores.items()}
    return _all_close([(old[name], new[name]) for name in old.keys() & new.keys()], max(_SAME_SCORE, rounding))


def _paired_norms(old: list[list[float]] | None, new: list[list[float]] | None) -> list[tuple[float, float]]:
    """Empty unless both steps gave outputs of the same sizes."""
    if not old or not new or [size for size, _ in old] != [size for size, _ in new]:
        return []
    return [(a[1], b[1]) for a, b in zip(old, new, strict=True)]


def _all_close(pairs: Sequence[tuple[float, float]], tolerance: float) -> bool:
    return bool(pairs) and all(math.isclose(a, b, rel_tol=tolerance) for a, b in pairs)


def basis_of_evaluation(record: StoredReport | None, now: Evaluation) -> str:
    """Which code a `validate` or `test` has held against which record."""
    reloaded = "The file was reloaded with today's code, and compared with the model of this call"
    if record is not None and record.failed_in_the_fit:
        return f"{reloaded} and with the results in {record.title}."
    if record is None or record.report.verdict != "pass":
        return f"{reloaded}. No record of the file's training was found."
    if now.evidence.held:
        return f"{reloaded} and with the test vector in {record.title}."
    return f"{reloaded} and with the scores in {record.title}. No test vector could be used."


def with_later_causes(findings: Sequence[Finding], record: StoredReport | None, held: str) -> list[Finding]:
    """Reword the errors of a repeated check for a file that once passed it: the cause is then a change since."""
    if record is None or record.report.verdict != "pass":
        return list(findings)
    if held == "fail":  # the test vector has named the layer, and whatever else the replay found follows from that
        return [finding for finding in findings if finding.kind in (CODE_CHANGED, OTHER_WEIGHTS, "script-code")]
    lead = "The file passed this check when it was saved, so the code, a library or the machine has changed since."
    reworded = []
    for finding in findings:
        if finding.kind == "unexplained":
            fix = f"compare {finding.path} with the code and the library versions that the file was trained with."
            finding = dataclasses.replace(finding, kind=CODE_CHANGED, fix=fix)
        is_error = finding.severity == "error"
        reworded.append(dataclasses.replace(finding, message=f"{lead} {finding.message}") if is_error else finding)
    return reworded
