"""The one check: hold a target against a reference. A fit's worker, `verify` and `compare` all use it."""

import math
from collections.abc import Callable, Sequence

from lightning_devguard.findings import Finding, format_error, format_names
from lightning_devguard.parity.checks import scalars
from lightning_devguard.parity.checks.layers import check_layers
from lightning_devguard.parity.checks.weights import changed_again, check_weights
from lightning_devguard.parity.protocol import CheckResult
from lightning_devguard.parity.record.eval_record import EvalRecord
from lightning_devguard.parity.record.reference import Reference
from lightning_devguard.parity.replay.check_outputs import check_outputs
from lightning_devguard.parity.replay.check_unsaved_state import StateResult, check_unsaved_state
from lightning_devguard.parity.replay.target import Replay, Target, overridden
from lightning_devguard.parity.report import NOT_VALIDATED, Skipped, unverified

# Given the replay as loaded, it reports what a target that is a copy has merely inherited.
InheritedCheck = Callable[[Replay], list[Finding]]
_NOT_VALIDATED = (
    "No validation ran on the saved weights, so the file has no live metrics. Its weights and unsaved state were "
    "compared with the model's as it was saved."
)
_ON_EXAMPLE = "No validation ran, so the file was checked on example_input_array, and has no metrics."


def _has_failed(findings: Sequence[Finding]) -> bool:
    return any(finding.severity == "error" for finding in findings)


def _crash(replay: Replay, reference: Reference) -> Finding:
    assert replay.error is not None
    fix = "code that needs the live run can skip itself when the variable LIGHTNING_DEVGUARD_REPLAY is set."
    if reference.device != "cpu":
        fix = f"look for a hard-coded device, such as .cuda(); other {fix}"
    where = "forward" if replay.error_in_layer else reference.step_name
    reason = f"{where} raised {format_error(replay.error)} on the CPU, also with the live state"
    return unverified(where, reason, fix, expected=not replay.error_in_layer)


def batches_to_replay(reference: Reference, record: EvalRecord, target: Target, asked: int | None) -> int:
    if not reference.by_time or record.batches == 1:
        return record.batches
    return min(record.batches, asked or scalars.affordable_batches(record.batches, target.run().seconds))


def check_function(reference: Reference, target: Target, state: StateResult, validated: bool) -> CheckResult:
    """For a model whose state is right: its layers on their device, then its steps."""
    result = CheckResult()
    if reference.layers is not None:
        with overridden(target.module, state.as_saved):
            result.findings, errors = check_layers(
                target.module, reference.layers, reference.device, target.definitions
            )
        result.layer_error = max(errors.values(), default=None)
        result.layer_errors = scalars.worst_layers(errors.items())
    if reference.is_example:
        result.findings.append(Finding("note", NOT_VALIDATED, "example_input_array", _ON_EXAMPLE))
    elif not validated:
        result.findings.append(Finding("note", NOT_VALIDATED, "weights", _NOT_VALIDATED))
    elif not _has_failed(result.findings):
        result.findings += check_outputs(reference, target, state)
    if validated and any(finding.kind == "unexplained" for finding in result.findings):
        result.findings = changed_again(reference.weights, target) or result.findings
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
    if weights.unknown and _has_failed(findings):
        return CheckResult(findings)  # a replay of made-up weights would plot a gap that no user gets
    if weights.unknown:
        names = format_names(weights.unknown)
        reason = f"{names} is not in the checkpoint, and only your own constructor call can supply it"
        return CheckResult([*findings, unverified(weights.unknown[0], reason, how_to_load, expected=True)])
    if isinstance(record, Skipped):
        reason = f"{record.reason}, so only the saved tensors were compared"
        return CheckResult([*findings, unverified("validation", reason, record.fix, expected=record.expected)])
    batches = batches_to_replay(reference, record, target, batches)
    state = check_unsaved_state(reference, target, batches, weights.validated, ignore)
    findings += state.findings
    result = CheckResult()
    if state.with_live_state.error is not None and not _has_failed(findings):
        findings.append(_crash(state.with_live_state, reference))
    elif not _has_failed(findings):
        result = check_function(reference, target, state, weights.validated)
        if inherited is not None and not _has_failed(result.findings) and state.as_loaded.error is None:
            result.findings += inherited(state.as_loaded)
    result.findings[:0] = findings
    if state.as_loaded.error is None:
        result.scalars = scalars.compare_metrics(record, state.as_loaded.record, target, weights.validated)
        if weights.validated and not result.layer_errors:
            result.layer_errors = scalars.worst_layers(scalars.output_errors(record, state.as_loaded.record))
    result.draws = any(step.rng for step in state.with_live_state.record.by_position().values())
    if reference.is_example and result.layer_error is not None and math.isfinite(result.layer_error):
        result.scalars["output_error"] = result.layer_error
    result.batches, result.whole = batches, reference.whole and batches == record.batches
    return result
