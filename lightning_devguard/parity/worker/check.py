"""The one check: hold a target against a reference. A fit's worker, `verify` and `compare` all use it."""

from collections.abc import Callable, Sequence

from lightning_devguard.findings import Finding, format_error, format_names
from lightning_devguard.parity.eval_record import EvalRecord
from lightning_devguard.parity.protocol import CheckResult
from lightning_devguard.parity.reference import Reference
from lightning_devguard.parity.report import Skipped, unverified
from lightning_devguard.parity.worker import scalars
from lightning_devguard.parity.worker.check_layers import check_layers
from lightning_devguard.parity.worker.check_outputs import check_outputs
from lightning_devguard.parity.worker.check_unsaved_state import StateResult, check_unsaved_state
from lightning_devguard.parity.worker.check_weights import check_weights
from lightning_devguard.parity.worker.target import Replay, Target, overridden

# Given the replay as loaded, it reports what a target that is a copy has merely inherited.
InheritedCheck = Callable[[Replay], list[Finding]]
_NOT_VALIDATED = (
    "The saved weights were not validated: they changed after the last validation. The file was checked against the "
    "model as it was saved, and has no live metrics."
)


def _has_failed(findings: Sequence[Finding]) -> bool:
    return any(finding.severity == "error" for finding in findings)


def _crash(replay: Replay, device: str) -> Finding:
    assert replay.error is not None
    fix = "code that needs the live run can skip itself when the variable LIGHTNING_DEVGUARD_REPLAY is set."
    if device != "cpu":
        fix = f"look for a hard-coded device, such as .cuda(); other {fix}"
    where = "forward" if replay.error_in_layer else "validation_step"
    reason = f"{where} raised {format_error(replay.error)} on the CPU, also with the live state"
    return unverified(where, reason, fix, expected=not replay.error_in_layer)


def _batches_to_replay(reference: Reference, record: EvalRecord, target: Target, asked: int | None) -> int:
    if not reference.by_time or record.batches == 1:
        return record.batches
    return min(record.batches, asked or scalars.affordable_batches(record.batches, target.run().seconds))


def _check_function(reference: Reference, target: Target, state: StateResult, validated: bool) -> CheckResult:
    """For a model whose state is right: its layers on their device, then its steps."""
    result = CheckResult()
    if reference.layers is not None:
        with overridden(target.module, state.as_saved):
            result.findings, result.layer_error = check_layers(
                target.module, reference.layers, reference.device, target.definitions
            )
    if not validated:
        result.findings.append(Finding("note", "not-validated", "weights", _NOT_VALIDATED))
    elif not _has_failed(result.findings):
        result.findings += check_outputs(reference, target, state)
    return result


def check(
    reference: Reference,
    target: Target,
    *,
    batches: int | None = None,
    ignore: Sequence[str] = (),
    inherited: InheritedCheck | None = None,
    how_to_load: str = "",
) -> CheckResult:
    """Compare the weights, the unsaved state, the layers and the steps. A later part runs only if the earlier agree.

    Args:
        reference: What the live model was and did.
        target: The reloaded model.
        batches: How many batches of each dataloader there is time for, if an earlier check has found that out.
        ignore: Globs of unsaved state that is meant to differ.
        inherited: For a target that is a copy.
        how_to_load: The fix for what such a copy cannot show.
    """
    weights = check_weights(reference.weights, target)
    findings, record = weights.findings, reference.record
    if weights.unknown:
        names = format_names(weights.unknown)
        reason = f"{names} is not in the checkpoint, and only your own constructor call can supply it"
        return CheckResult([*findings, unverified(weights.unknown[0], reason, how_to_load, expected=True)])
    if isinstance(record, Skipped):
        reason = f"{record.reason}, so only the saved tensors were compared"
        return CheckResult([*findings, unverified("validation", reason, expected=record.expected)])
    batches = _batches_to_replay(reference, record, target, batches)
    state = check_unsaved_state(reference, target, batches, weights.validated, ignore)
    findings += state.findings
    result = CheckResult()
    if state.with_live_state.error is not None and not _has_failed(findings):
        findings.append(_crash(state.with_live_state, reference.device))
    elif not _has_failed(findings):
        result = _check_function(reference, target, state, weights.validated)
        if inherited is not None and not _has_failed(result.findings) and state.as_loaded.error is None:
            result.findings += inherited(state.as_loaded)
    result.findings[:0] = findings
    if state.as_loaded.error is None:
        result.scalars = scalars.compare_metrics(record, state.as_loaded.record, target, weights.validated)
    result.batches, result.whole = batches, reference.whole and batches == record.batches
    return result
