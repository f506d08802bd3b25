"""Does every replayed step give the live one's outputs and metrics, up to what precision and sampling explain?"""

import functools
from typing import Any

from torch import nn

from lightning_devguard.findings import Finding, format_names
from lightning_devguard.parity.checks.gaps import (
    DIRECT_FORWARD,
    Place,
    ResultKey,
    gaps,
    input_error,
    is_layer_output,
    on_rows,
    output_errors,
    sketch_at,
    step_at,
)
from lightning_devguard.parity.checks.layers import SENSITIVE_FIX, UNEXPLAINED_FIX, non_finite_layer
from lightning_devguard.parity.checks.limits import OUTPUT_LIMIT, WIDEST_FOR_ROUNDING, WIDEST_FOR_SAMPLING
from lightning_devguard.parity.record.eval_record import INPUTS, RETURNED, OutputKey, StepRecord
from lightning_devguard.parity.record.intercept import Arguments
from lightning_devguard.parity.record.reference import Reference
from lightning_devguard.parity.record.rows import row_count
from lightning_devguard.parity.replay.check_unsaved_state import StateResult
from lightning_devguard.parity.replay.judge import Comparison, Judge
from lightning_devguard.parity.replay.noise import results_of_the_model
from lightning_devguard.parity.replay.padded_positions import on_the_live_path
from lightning_devguard.parity.replay.rows import take_rows
from lightning_devguard.parity.replay.target import Scope
from lightning_devguard.parity.report import unverified
from lightning_devguard.state import modules
from lightning_devguard.state.sketches import dense_tensors

_FEW_ROWS = 8


def _name(key: ResultKey, reference: Reference) -> str:
    names = {RETURNED: reference.step_name, "": "forward", DIRECT_FORWARD: "forward"}
    return key if isinstance(key, str) else names.get(key.layer, key.layer)


def _floats(value: Any) -> list[Any]:
    return [tensor for _, tensor in dense_tensors(value) if tensor.is_floating_point()]


def _first_non_finite_output(live: StepRecord, replayed: StepRecord) -> OutputKey | None:
    for key, sketch in live.outputs.items():
        if sketch.non_finite and key.layer == INPUTS:
            return None
        if sketch.non_finite and sketch.shape and is_layer_output(key) and key in replayed.outputs:
            return key
    return None


def _first_non_finite_layer(comparison: Comparison, batches: int) -> str | None:
    paths = modules.module_paths(comparison.target.module)
    found = []

    def look(module: nn.Module, arguments: Arguments, output: Any, is_leaf: bool) -> None:
        if id(module) in paths and any(bool((one.isnan() | one.isposinf()).any()) for one in _floats(output)):
            found.append(paths[id(module)])

    comparison.target.run(comparison.overrides, comparison.scope.at_most(batches), hook=look)
    return found[0] if found else None


def _marks_missing_labels(comparison: Comparison, position: tuple[int, int], key: OutputKey) -> bool:
    """Whether the batch holds NaN that a later call than the first, such as a loss, may have been given."""
    outputs = comparison.live.by_position()[position].outputs
    is_first_call = key.layer == next(one.layer for one in outputs if one.layer != INPUTS)
    return not is_first_call and any(bool(one.isnan().any()) for one in _floats(comparison.target.batch(*position)))


def _non_finite(comparison: Comparison, reference: Reference) -> Finding | None:
    """The first output that holds NaN or infinity although the step's inputs do not."""
    live = comparison.live.by_position()
    for position, step in comparison.replay.record.by_position().items():
        key = _first_non_finite_output(live[position], step)
        if key is None or _marks_missing_labels(comparison, position, key):
            continue
        if step.outputs[key].non_finite:
            layer = _first_non_finite_layer(comparison, position[1] + 1)
            return non_finite_layer(comparison.target.module, layer or key.layer)
        if comparison.precision.eps:
            name = _name(key, reference)
            message = f"{name} returns NaN or infinity under {comparison.precision.name}, but not in float32."
            return Finding("error", "non-finite", name, message, "use bf16, or run that part in float32.")
    return None


def _with_a_stranger(comparison: Comparison, dataloader_idx: int, index: int) -> Any:
    """The replayed rows, followed by the batch's last one, whose floating-point values are made extreme."""
    rows = comparison.scope.rows or 0
    whole = comparison.target.batch(dataloader_idx, index)
    size = row_count(whole)
    if size <= rows:
        return whole
    batch = take_rows(whole, size, [*range(rows), size - 1])
    for tensor in _floats(batch):
        if tensor.dim():
            tensor[-1] = 4 * tensor[-1] + 1
    return batch


class _Unexplained:
    """A gap that neither rounding nor sampling explains. It is a fault unless the replay cannot be trusted there."""

    def __init__(
        self, place: Place, judge: Judge, comparison: Comparison, reference: Reference, state: StateResult
    ) -> None:
        self._place = place
        self._judge = judge
        self._comparison = comparison
        self._reference = reference
        self._state = state
        self._path, self._what = self._describe()

    def _figures(self) -> str:
        live = sketch_at(self._comparison.live, self._place)
        replayed = sketch_at(self._comparison.replay.record, self._place)
        if live.shape != replayed.shape:
            return f"its shape is {live.shape} live and {replayed.shape} reloaded"
        if live.non_finite != replayed.non_finite:
            return "only one of the two holds NaN or infinity"
        limit = max(self._judge.floor(self._place), self._judge.limit(self._place))
        return f"relative error {self._judge.open[self._place].relative:.2g} against a limit of {limit:.2g}"

    def _describe(self) -> tuple[str, str]:
        """The path for the finding, and what differs."""
        place = self._place
        live = step_at(self._comparison.live, place)
        replayed = step_at(self._comparison.replay.record, place)
        where = f"batch {place.batch} of {self._reference.dataloader_name} {place.dataloader_idx}"
        if isinstance(place.key, str):
            values = f"{live.metrics[place.key].value:.4g} live and {replayed.metrics[place.key].value:.4g} reloaded"
            return place.key, f"{place.key} is {values} after {where}, although no layer's output differs"
        error = input_error(live, replayed)
        if error > self._judge.floor(place) and place.key not in self._judge.sampled:
            step = self._reference.step_name
            what = f"{step} feeds the reloaded model other inputs than the live one, from {where}"
            return step, f"{what} (relative error {error:.2g})"
        name = _name(place.key, self._reference)
        return name, f"The output of {name} differs after a reload on {where} ({self._figures()})"

    def _state_too_large(self) -> Finding | None:
        if not (left_out := self._state.left_out):
            return None
        reason = f"{self._what}. The cause may be {format_names(left_out)}, which is too large to be copied"
        return unverified(left_out[0], reason, "keep it in a buffer that validation does not change.")

    def _sampling(self) -> Finding | None:
        if self._place.key not in self._judge.sampled:
            return None
        reason = f"{self._what}, which is more than its sampling explains"
        return unverified(self._path, reason, "turn sampling off in validation.")

    def _other_rows(self) -> Finding | None:
        comparison = self._comparison
        if comparison.scope.rows is None:
            return None
        read = functools.partial(_with_a_stranger, comparison)
        larger = comparison.target.run(comparison.overrides, comparison.scope, read=read)
        plain = comparison.target.plain(comparison.overrides, comparison.scope).record
        gap = gaps(on_rows(larger.record, comparison.scope.rows, plain), plain).get(self._place)
        if gap is not None and gap.relative <= OUTPUT_LIMIT:
            return None
        reason = f"{self._what}, but it depends on the rest of the batch, and only a few samples were replayed"
        return unverified(self._path, reason, "pass parity_batches=1, or validate in smaller batches.", expected=True)

    def _earlier_batches(self) -> Finding | None:
        comparison = self._comparison
        replayed_all = self._reference.whole and comparison.scope.batches == comparison.live.batches
        if not self._place.dataloader_idx or (replayed_all and comparison.scope.rows is None):
            return None
        if not self._state.is_stateful():
            return None
        reason = f"{self._what}, but its steps may carry state from batches that were not replayed"
        return unverified(self._path, reason, 'pass parity_batches="all".', expected=True)

    def _other_processes(self) -> Finding | None:
        run = self._reference.run
        if run is None or not (run.sharded or (run.world_size > 1 and not is_layer_output(self._place.key))):
            return None
        return unverified(self._path, f"{self._what}, but it may depend on the other processes", expected=True)

    def _callbacks(self) -> Finding | None:
        names = self._comparison.live.set_by_callbacks
        if not names or not self._place.batch:
            return None
        reason = (
            f"{self._what}, but a hook sets {format_names(names)} between the steps, and callbacks are not replayed"
        )
        return unverified(names[0], reason, "set it in the module's own hook or step.", expected=True)

    def _trainer(self) -> Finding | None:
        """A step may read the run, as to log its gap to the training loss. What the model predicts must not."""
        comparison = self._comparison
        is_models_answer = is_layer_output(self._place.key) and sketch_at(comparison.live, self._place).shape
        if is_models_answer and self._path != self._reference.step_name:
            return None
        names = comparison.target.asked_of_the_run(comparison.overrides, self._judge.scope_up_to(self._place))
        if not names:
            return None
        reason = f"{self._what}. The step reads {format_names(names)}, which only the live run has"
        fix = f"move the code that reads it into on_{self._reference.stage}_epoch_end."
        return unverified(self._path, reason, fix, expected=True)

    def _sensitivity(self) -> Finding | None:
        if not self._judge.rounding_may_explain(self._place):
            return None
        reason = f"{self._what}, but the model is so sensitive to rounding that {self._judge.rounding} may explain that"
        return unverified(self._path, reason, SENSITIVE_FIX, expected=True)

    def finding(self) -> Finding:
        doubts = (
            self._state_too_large,
            self._other_rows,
            self._sampling,
            self._earlier_batches,
            self._other_processes,
            self._callbacks,
            self._trainer,
            self._sensitivity,
        )
        for doubt in doubts:
            if finding := doubt():
                return finding
        fix = UNEXPLAINED_FIX
        if self._comparison.device != "cpu":
            fix = f"look for a branch on the device or a custom kernel. Then {fix}"
        rounding = "rounding"
        if self._judge.precision.eps:
            rounding = f"the rounding of {self._judge.rounding}"
        if self._judge.precision.is_half:
            fix = (
                "validate once in float32. If that passes, look for values that overflow or underflow in half "
                f"precision, or for code that depends on autocast or on a dtype. Otherwise {fix}"
            )
        message = f"{self._what}. Neither lost state nor {rounding} explains that."
        return Finding("error", "unexplained", self._path, message, fix, cause=self._what)


def _left_out(comparison: Comparison) -> list[Finding]:
    live = comparison.live.by_position()
    layers: dict[str, None] = {}
    metrics: dict[str, None] = {}
    for position in comparison.replay.record.by_position():
        layers |= dict.fromkeys(layer or "forward" for layer in live[position].left_out)
        metrics |= dict.fromkeys(copy.names[0] for copy in live[position].torchmetrics or () if copy.pickled is None)
    findings = []
    if layers:
        reason = f"a step has more outputs than the guard can record, so those of {format_names(layers)} were left out"
        fix = "call the layers from the model's forward."
        findings.append(unverified(next(iter(layers)), reason, fix, expected=True))
    if metrics:
        message = f"{format_names(metrics)} was not compared: its state is too large to copy."
        findings.append(Finding("note", "metric-not-compared", next(iter(metrics)), message))
    return findings


def _unsteady_note(judge: Judge) -> list[Finding]:
    if not (names := sorted(judge.unsteady)):
        return []
    message = (
        f"{format_names(names)} was not compared: it has another value each time that the step runs on the same batch, "
        "as a clock or an unseeded random number has."
    )
    return [Finding("note", "metric-not-compared", names[0], message)]


def _nothing_compared(judge: Judge, comparison: Comparison, step: str) -> Finding | None:
    """Why the agreement that was found proves too little, if it does."""
    fix = "call the model as self(x), or log a metric."
    live = comparison.live.by_position()
    compared = {place[:2] for place in judge.gaps if is_layer_output(place.key)}
    for position in comparison.replay.record.by_position():
        if position not in compared and any(map(is_layer_output, live[position].outputs)):
            reason = f"the replayed step calls other layers than the live one, on batch {position[1]}"
            return unverified(step, reason, fix, expected=True)
    if compared:
        return None
    of_the_model = results_of_the_model(comparison.target, comparison.overrides, comparison.scope.at_most(1))
    if any(place.key in of_the_model for place in judge.gaps):
        return None
    if comparison.scope.rows is not None:
        reason = f"only a few samples were replayed, and no output of {step} has one row for each sample"
        return unverified(step, reason, "pass parity_batches=1, or validate in smaller batches.", expected=True)
    reason = f"{step} calls no layer that the guard can see, and logs or returns nothing that depends on the model"
    return unverified(step, reason, fix, expected=True)


def _within_noise(key: OutputKey, error: float, cause: str, fix: str, reference: Reference) -> Finding:
    name = _name(key, reference)
    reason = (
        f"the output of {name} differs after a reload by {error:.2g} (relative). "
        f"The check cannot tell whether there is a fault, since {cause} alone can cause that much"
    )
    return unverified(name, reason, fix, expected=True)


def _close_on_a_few_rows(comparison: Comparison) -> set[ResultKey]:
    """The outputs whose first few samples agree. A choice that rounding flips in one sample moves its whole batch."""
    if not all(_FEW_ROWS in steps[0].leading for steps in comparison.live.steps if steps):
        return set()
    few = comparison.target.plain(comparison.overrides, Scope(rows=_FEW_ROWS)).record
    errors = output_errors(on_rows(comparison.live, _FEW_ROWS, few), few)
    far = {place.key for place, error in errors.items() if error > WIDEST_FOR_ROUNDING}
    return {place.key for place in errors} - far


def _limit_too_wide(judge: Judge, comparison: Comparison, reference: Reference, layers_agree: bool) -> Finding | None:
    """A limit that would excuse another function earns no pass. Sampling may hide some outputs, but not all."""
    steady = judge.typical_errors(sampled=False)
    too_far = {key: error for key, error in steady.items() if error > WIDEST_FOR_ROUNDING}
    close = _close_on_a_few_rows(comparison) if too_far else set()
    for key, error in too_far.items():
        if key not in close:
            return _within_noise(key, error, judge.rounding, SENSITIVE_FIX, reference)
    sampled = judge.typical_errors(sampled=True)
    if steady or layers_agree or min(sampled.values(), default=0.0) <= WIDEST_FOR_SAMPLING:
        return None
    fix = "turn sampling off in validation, or draw the noise on the CPU."
    return _within_noise(*next(iter(sampled.items())), "its own sampling", fix, reference)


def _why_curves_may_differ(judge: Judge, comparison: Comparison, reference: Reference) -> list[Finding]:
    if sampled := next((place.key for place in judge.gaps if place.key in judge.sampled), None):
        name = _name(sampled, reference)
        message = (
            f"{name} changes with the random numbers that validation draws, so it was compared only up to "
            "that noise, and the live and reloaded curves may differ. If it is not meant to sample, "
            "turn that off when self.training is False."
        )
        return [Finding("note", "sampling", name, message)]
    worst = max(output_errors(comparison.live, comparison.replay.record).values(), default=0.0)
    if worst <= OUTPUT_LIMIT:
        return []
    message = (
        f"The live outputs differ from the CPU's by up to {worst:.1g} (relative). "
        f"That is no fault: {judge.rounding} can cause that much."
    )
    if worst > WIDEST_FOR_ROUNDING:
        message += " Most agree closely, but in some samples rounding flips a choice, such as the order of two boxes."
    return [Finding("note", "precision", judge.precision.name, message)]


def check_outputs(
    comparison: Comparison, reference: Reference, state: StateResult, *, layers_agree: bool = False
) -> list[Finding]:
    """Hold the replay against the live steps. `layers_agree` if they were compared on equal inputs already."""
    if finding := _non_finite(comparison, reference):
        return [finding]
    findings: list[Finding] = []
    if Judge(comparison).open:
        comparison, findings = on_the_live_path(comparison)
    judge = Judge(comparison)
    if (place := judge.first_unexplained()) is not None:
        return [*findings, _Unexplained(place, judge, comparison, reference, state).finding()]
    findings += _left_out(comparison) + _unsteady_note(judge)
    doubt = _nothing_compared(judge, comparison, reference.step_name)
    if doubt := doubt or _limit_too_wide(judge, comparison, reference, layers_agree):
        return [*findings, doubt]
    return [*findings, *_why_curves_may_differ(judge, comparison, reference)]
