"""The one check: hold a target against a reference. A fit's worker, `verify` and `compare` all use it."""

import dataclasses
import functools
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from lightning_devguard.findings import Finding, format_error, format_names
from lightning_devguard.parity.checks import scalars
from lightning_devguard.parity.checks.gaps import on_rows, output_errors
from lightning_devguard.parity.checks.weights import WeightsResult
from lightning_devguard.parity.layer_comparison import check_layers
from lightning_devguard.parity.protocol import REPLAY_VARIABLE, Budget, CheckResult
from lightning_devguard.parity.record.eval_record import EvalRecord
from lightning_devguard.parity.record.reference import Reference
from lightning_devguard.parity.replay import blame
from lightning_devguard.parity.replay.check_outputs import check_outputs
from lightning_devguard.parity.replay.check_unsaved_state import (
    StateResult,
    check_state_alone,
    check_unsaved_state,
    starting_weights,
)
from lightning_devguard.parity.replay.check_weights import changed_again, check_weights
from lightning_devguard.parity.replay.judge import Comparison
from lightning_devguard.parity.replay.plan import Plan, StateAlone, batch_rows, coverage_note, make_plan
from lightning_devguard.parity.replay.state_differences import find_differences
from lightning_devguard.parity.replay.target import FIRST_BATCH, Override, Replay, Target, overridden
from lightning_devguard.parity.report import NOT_VALIDATED, Skipped, unverified

_NOT_VALIDATED = (
    "No validation ran on the saved weights, so the file has no live metrics. Its weights and unsaved state were "
    "compared with the model's as it was saved."
)
_ON_EXAMPLE = "No validation ran, so the file was checked on example_input_array, and has no metrics."


@dataclass(frozen=True)
class Replayed:
    """A target whose steps have been replayed, and whose unsaved state has been tried.

    Attributes:
        live: All the recorded steps.
        validated: Whether they ran with the weights that the target has.
    """

    reference: Reference
    live: EvalRecord
    target: Target
    plan: Plan
    state: StateResult
    validated: bool

    def with_live_state(self) -> Replay:
        return self.target.plain(self.state.as_validated, self.plan.scope)

    def comparison(self, replay: Replay) -> Comparison:
        """`replay` against the live steps."""
        scope = self.plan.scope
        live = on_rows(self.live, scope.rows, replay.record)
        reference = self.reference
        return Comparison(
            live, reference.precision, reference.device, replay, self.target, self.state.as_validated, scope
        )


# Further experiments on a model in which the check has found no fault.
FollowUp = Callable[[Replayed], list[Finding]]


def has_failed(findings: Sequence[Finding]) -> bool:
    return any(finding.severity == "error" for finding in findings)


def replay_state(
    reference: Reference, target: Target, budget: Budget | None, validated: bool, ignore: Sequence[str]
) -> Replayed | StateAlone:
    """Plan the replay, make it, and try the unsaved state. Without a `budget`, the first batch is replayed."""
    live = reference.record
    assert isinstance(live, EvalRecord)
    fixed = starting_weights(reference, validated)

    @functools.cache
    def live_state() -> list[Override]:
        return find_differences(reference.state.at_start, reference, target, {}).candidates

    plan: Plan | StateAlone = Plan(FIRST_BATCH)
    if budget is not None:
        plan = make_plan(live, target, budget, by_time=reference.by_time, fixed=fixed, live_state=live_state)
    if isinstance(plan, StateAlone):
        return plan
    state = check_unsaved_state(reference, target, plan.scope, fixed, validated, ignore)
    return Replayed(reference, live, target, plan, state, validated)


def not_replayed(why: StateAlone, reference: Reference) -> Finding:
    reason = f"{why.reason}, so only the weights and the unsaved state were compared"
    return unverified(reference.step_name, reason, why.fix, expected=True)


def _crash(replay: Replay, reference: Reference) -> Finding:
    assert replay.error is not None
    where = "forward" if replay.error_in_layer else reference.step_name
    if restriction := blame.restriction_behind(replay.error, dropped=()):
        reason = f"the check is not allowed to {restriction}, and {where} raised {format_error(replay.error)}"
        return unverified(where, reason, blame.SKIP_IT, expected=True)
    fix = f"code that needs the live run can skip itself when the variable {REPLAY_VARIABLE} is set."
    if reference.precision.is_half and re.search(r"\b(Half|BFloat16)\b", str(replay.error)):
        fix = "autocast lets dtypes differ, and the CPU runs without it. Cast the input of the half-precision part."
    elif reference.device != "cpu":
        fix = f"look for a hard-coded device, such as .cuda(); other {fix}"
    reason = f"{where} raised {format_error(replay.error)} on the CPU, even with the live model's attributes"
    return unverified(where, reason, fix, expected=not replay.error_in_layer)


def _check_layers(replayed: Replayed) -> CheckResult:
    reference = replayed.reference
    target = replayed.target
    if reference.layers is None:
        return CheckResult()
    with overridden(target.module, replayed.state.as_saved):
        findings, errors = check_layers(target.module, reference.layers, reference.device, target.definitions)
    worst = scalars.worst_layers(errors.items())
    return CheckResult(findings, layer_error=max(errors.values(), default=None), layer_errors=worst)


def check_function(replayed: Replayed) -> CheckResult:
    """For a model whose state is right: its layers on their device, then its steps."""
    reference = replayed.reference
    result = _check_layers(replayed)
    findings = list(result.findings)
    if reference.is_example:
        findings.append(Finding("note", NOT_VALIDATED, "example_input_array", _ON_EXAMPLE))
    elif not replayed.validated:
        findings.append(Finding("note", NOT_VALIDATED, "weights", _NOT_VALIDATED))
    elif not has_failed(findings):
        comparison = replayed.comparison(replayed.with_live_state())
        layers_agree = result.layer_error is not None
        findings += check_outputs(comparison, reference, replayed.state, layers_agree=layers_agree)
    if replayed.validated and any(finding.kind == "unexplained" for finding in findings):
        findings = changed_again(reference.weights, replayed.target) or findings
    return dataclasses.replace(result, findings=findings)


def _curves(replayed: Replayed, replay: Replay) -> dict[str, float]:
    if replay.error is not None or not replay.record.batches:
        return {}
    rows = replayed.plan.scope.rows
    live = on_rows(replayed.live, rows, replay.record)
    read_batch = functools.partial(replayed.target.batch, rows=rows)
    curves: dict[str, float] = {}
    if rows or not replayed.validated:
        curves |= scalars.reloaded_scalars(live, replay.record, read_batch)
    if replayed.validated:
        curves |= scalars.compared_scalars(live, replay.record, read_batch)
    return curves


def completed(result: CheckResult, replayed: Replayed, replay: Replay) -> CheckResult:
    """`result` with the curves of `replay`, which is what a user would get, and with what the check has covered."""
    reference = replayed.reference
    scope = replayed.plan.scope
    curves = _curves(replayed, replay)
    if reference.is_example and result.layer_error is not None and math.isfinite(result.layer_error):
        curves["output_error"] = result.layer_error
    layer_errors = result.layer_errors
    if not layer_errors and "output_error" in curves:
        errors = output_errors(replayed.comparison(replay).live, replay.record)
        layer_errors = scalars.worst_layers((place.key, error) for place, error in errors.items())
    return dataclasses.replace(
        result,
        findings=[*result.findings, *coverage_note(replayed.live, scope, reference.stage)],
        scalars=curves,
        layer_errors=layer_errors,
        batches=scope.batches,
        whole=reference.whole and scope.batches == replayed.live.batches and scope.rows is None,
        depth="batches" if scope.rows is None else "rows",
        rows=scope.rows,
        batch_rows=batch_rows(replayed.live),
    )


def _weights_alone(reference: Reference, weights: WeightsResult, how_to_load: str) -> list[Finding] | None:
    """The findings, if there is nothing to replay."""
    if weights.unknown and has_failed(weights.findings):
        return weights.findings  # a replay of made-up weights would plot a gap that no user gets
    if weights.unknown:
        names = format_names(weights.unknown)
        reason = f"{names} is not in the checkpoint, and only your own constructor call can supply it"
        return [*weights.findings, unverified(weights.unknown[0], reason, how_to_load, expected=True)]
    if isinstance(record := reference.record, Skipped):
        reason = f"{record.reason}, so only the saved tensors were compared"
        return [*weights.findings, unverified("validation", reason, record.fix, expected=record.expected)]
    return None


def _check_steps(replayed: Replayed, follow_up: FollowUp) -> CheckResult:
    replay = replayed.with_live_state()
    if replay.error is not None:
        return CheckResult([_crash(replay, replayed.reference)])
    result = check_function(replayed)
    if has_failed(result.findings) or replayed.state.as_loaded.error is not None:
        return result
    return dataclasses.replace(result, findings=[*result.findings, *follow_up(replayed)])


def check(
    reference: Reference,
    target: Target,
    budget: Budget | None,
    follow_up: FollowUp,
    *,
    ignore: Sequence[str] = (),
    how_to_load: str = "",
) -> CheckResult:
    """Compare the weights, the unsaved state, the layers and the steps. A later part runs only if the earlier agree.

    Args:
        reference: What the live model was and did.
        target: The reloaded model.
        budget: The time and memory to plan for. None for a reference with one batch, which is replayed whole.
        follow_up: Runs last, if all agrees.
        ignore: Globs of unsaved state that is meant to differ.
        how_to_load: For a target that is a copy, the fix for what it cannot show.
    """
    weights = check_weights(reference.weights, target)
    if (findings := _weights_alone(reference, weights, how_to_load)) is not None:
        return CheckResult(findings)
    replayed = replay_state(reference, target, budget, weights.validated, ignore)
    if isinstance(replayed, StateAlone):
        lost = check_state_alone(reference, target, ignore)
        return CheckResult([*weights.findings, *lost, not_replayed(replayed, reference)], depth="state")
    findings = [*weights.findings, *replayed.state.findings]
    result = CheckResult() if has_failed(findings) else _check_steps(replayed, follow_up)
    result = dataclasses.replace(result, findings=[*findings, *result.findings])
    return completed(result, replayed, replayed.state.as_loaded)
