"""Does every replayed step give the live one's outputs and metrics, up to what precision and sampling explain?"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

from lightning_devguard.findings import Finding, format_names
from lightning_devguard.parity.checks.layers import MARGIN, OUTPUT_LIMIT, ROUNDING_NOISE, non_finite_layer
from lightning_devguard.parity.record.eval_record import INPUTS, RETURNED, EvalRecord, OutputKey
from lightning_devguard.parity.record.intercept import Arguments
from lightning_devguard.parity.record.precision import Precision
from lightning_devguard.parity.record.reference import Reference
from lightning_devguard.parity.replay.check_unsaved_state import StateResult
from lightning_devguard.parity.replay.noise import results_of_the_model, run_rounded, run_with_noise
from lightning_devguard.parity.replay.target import UNCHANGED, Gap, Place, Replay, Target, gaps
from lightning_devguard.parity.report import unverified
from lightning_devguard.state import modules
from lightning_devguard.state.sketches import dense_tensors, distance

_METRIC_LIMIT = 1e-3
# Multiples of the precision's rounding error, and seeds. Each noise is followed by its mirror image, and the later ones
# are stronger, so that a prediction which the live rounding flipped is all but sure to flip in one of them.
_NOISE_RUNS = [(sign * scale, seed) for seed, scale in enumerate((1, 2, 2, 2, 2)) for sign in (1, -1)]
_SAMPLING_SEEDS = range(2, 10)
_FIX = "look for what it reads from outside the model: a file, an environment variable, a closure, hash()."


def _is_layer(key: OutputKey | str) -> bool:
    return isinstance(key, OutputKey) and key.layer != RETURNED


def _name(key: OutputKey | str, reference: Reference) -> str:
    names = {RETURNED: reference.step_name, "": "forward", "<forward>": "forward"}
    return key if isinstance(key, str) else names.get(key.layer, key.layer)


class _Judge:
    """Raises each result's limit by what replays with noise or other random numbers show, as far as that is needed.

    Attributes:
        sampled: The results that change with the random numbers.
        open: The gaps that are beyond their limit, in the order of the live run.
    """

    def __init__(self, reference: Reference, live: EvalRecord, target: Target, state: StateResult) -> None:
        self._live, self._target, self._state, self._replay = live, target, state, state.with_live_state
        self.precision = reference.precision
        if self._replay.asks_for_eps > self.precision.eps:
            self.precision = Precision("autocast", self._replay.asks_for_eps)
        self.rounding = self.precision.name if self.precision.eps else "rounding"
        self.gaps = gaps(live, self._replay.record, same_calls=False)
        self.open = {place: gap for place, gap in self.gaps.items() if gap.relative > self.floor(place)}
        self.sampled: set[OutputKey | str] = set()
        self._by_cause: list[dict[Any, float]] = [defaultdict(float), defaultdict(float)]
        theirs = self._replay.record.by_position()
        steps = [(step, theirs[at]) for at, step in live.by_position().items() if at in theirs]
        self._resample = reference.device != "cpu" or any(ours.rng != replayed.rng for ours, replayed in steps)

    def floor(self, place: Place) -> float:
        return max(OUTPUT_LIMIT if isinstance(place.key, OutputKey) else _METRIC_LIMIT, MARGIN * self.precision.eps)

    def limit(self, place: Place) -> float:
        """The largest change of that result in any batch of its dataloader counts for each batch."""
        return sum(limits[place.dataloader_idx, place.key] for limits in self._by_cause)

    def _allow(self, cause: int, other: Replay, margin: Callable[[Place], float]) -> dict[Place, Gap]:
        found = gaps(self._plain.record, other.record)
        for place, gap in found.items():
            key = place.dataloader_idx, place.key
            if gap.size < math.inf:
                self._by_cause[cause][key] = max(self._by_cause[cause][key], margin(place) * gap.size)
            elif other.error is None and place in self.open:  # another shape, which says nothing of other batches
                del self.open[place]
        self.open = {place: gap for place, gap in self.open.items() if gap.size > self.limit(place)}
        return found

    def _open_within(self, batches: int) -> list[Place]:
        return [place for place in self.open if place.batch < batches]

    def _allow_sampling(self, batches: int) -> None:
        for seed in _SAMPLING_SEEDS:
            other = self._target.run(self._state.as_validated, batches, seed=seed, resample=self._resample)
            found = self._allow(0, other, lambda place: MARGIN)
            self.sampled |= {place.key for place, gap in found.items() if gap.relative > UNCHANGED}
            if not self.sampled or not self._open_within(batches):
                return

    def _allow_precision(self, batches: int) -> None:
        for scale, seed in _NOISE_RUNS:
            if not self._open_within(batches):
                return
            eps = scale * (self.precision.eps or ROUNDING_NOISE)
            other = run_with_noise(self._target, self._state.as_validated, batches, eps, seed)
            # A layer's output changes in proportion to the noise. A count of right answers does not.
            self._allow(1, other, lambda place: MARGIN / abs(scale) if _is_layer(place.key) else MARGIN)  # noqa: B023

    def _drop_what_the_model_has_no_part_in(self, batches: int) -> None:
        doubtful = {place.key for place in self._open_within(batches) if not _is_layer(place.key)}
        if doubtful and not any(_is_layer(place.key) for place in self._open_within(batches)):
            doubtful -= results_of_the_model(self._target, self._state.as_validated, batches)
            self.open = {place: gap for place, gap in self.open.items() if place.key not in doubtful}
            self.gaps = {place: gap for place, gap in self.gaps.items() if place.key not in doubtful}

    def rounding_may_explain(self, place: Place) -> bool:
        """Whether the live precision, applied to every operation, moves this result about as far."""
        if not self.precision.eps:
            return False
        other = run_rounded(self._target, self._state.as_validated, self._plain.record.batches, self.precision.eps)
        sizes = [gap.size for at, gap in gaps(self._plain.record, other.record).items() if at.key == place.key]
        return other.error is None and MARGIN * max(sizes, default=0.0) >= self.open[place].size

    def first_unexplained(self) -> Place | None:
        """The experiments run on a number of batches that at least doubles, so that an early fault is cheap to find."""
        while self.open:
            batches = 2 * (1 + min(place.batch for place in self.open))
            batches = min(batches, self._replay.record.batches)
            # Steps may carry state to later ones, so only runs of one length can be compared.
            self._plain = self._target.run(self._state.as_validated, batches)
            self._allow_sampling(batches)
            self._allow_precision(batches)
            self._drop_what_the_model_has_no_part_in(batches)
            if left := self._open_within(batches):
                return min(left, key=lambda place: not _is_layer(place.key))
        return None


def _holds_nan(batch: Any) -> bool:
    return any(bool(tensor.isnan().any()) for _, tensor in dense_tensors(batch) if tensor.is_floating_point())


def _non_finite(reference: Reference, live: EvalRecord, target: Target, state: StateResult) -> Finding | None:
    """The first output that holds NaN or infinity although the step's inputs do not."""
    replayed = state.with_live_state.record.by_position()
    for position, step in replayed.items():
        recorded = live.by_position()[position] if position[0] < len(live.steps) else step
        first = next((key.layer for key in recorded.outputs if key.layer != INPUTS), None)
        for key, sketch in recorded.outputs.items():
            if sketch.non_finite and key.layer == INPUTS:
                break
            if not (sketch.non_finite and sketch.shape and _is_layer(key) and key in step.outputs):
                continue
            if key.layer != first and _holds_nan(target.batch(*position)):
                break  # NaN marks a missing label, and a later call, such as a loss, may have been given it
            if step.outputs[key].non_finite:
                return non_finite_layer(target.module, _first_non_finite(target, state, position[1] + 1) or key.layer)
            if reference.precision.eps:
                name = _name(key, reference)
                message = f"{name} returns NaN or infinity under {reference.precision.name}, but not in float32."
                return Finding("error", "non-finite", name, message, "use bf16, or run that part in float32.")
    return None


def _first_non_finite(target: Target, state: StateResult, batches: int) -> str | None:
    paths, found = modules.module_paths(target.module), []

    def look(module: nn.Module, arguments: Arguments, output: Any, is_leaf: bool) -> None:
        if id(module) in paths and any(
            bool((t.isnan() | t.isposinf()).any()) for _, t in dense_tensors(output) if t.is_floating_point()
        ):
            found.append(paths[id(module)])

    target.run(state.as_validated, batches, hook=look)
    return found[0] if found else None


def _describe(place: Place, judge: _Judge, reference: Reference, replayed: EvalRecord) -> tuple[str, str]:
    """The path for the finding, and what differs."""
    live, step, name = reference.record, reference.step_name, _name(place.key, reference)
    assert isinstance(live, EvalRecord)
    ours, theirs = (record.steps[place.dataloader_idx][place.batch] for record in (live, replayed))
    where = f"batch {place.batch} of {reference.dataloader_name} {place.dataloader_idx}"
    if isinstance(place.key, str):
        values = f"{ours.metrics[place.key].value:.4g} live and {theirs.metrics[place.key].value:.4g} reloaded"
        return place.key, f"{place.key} is {values} after {where}, although no layer's output differs"
    inputs = [
        distance(one, theirs.outputs[k]) for k, one in ours.outputs.items() if k.layer == INPUTS and k in theirs.outputs
    ]
    if (error := max(inputs, default=0.0)) > judge.floor(place) and place.key not in judge.sampled:
        return step, (
            f"{step} feeds the reloaded model other inputs than the live one, from {where} (relative error {error:.2g})"
        )
    limit = max(judge.floor(place), judge.limit(place))
    figures = f"relative error {judge.open[place].relative:.2g} against a limit of {limit:.2g}"
    if (shapes := [one.outputs[place.key].shape for one in (ours, theirs)])[0] != shapes[1]:
        figures = f"its shape is {shapes[0]} live and {shapes[1]} reloaded"
    elif ours.outputs[place.key].non_finite != theirs.outputs[place.key].non_finite:
        figures = "only one of the two holds NaN or infinity"
    return name, f"The output of {name} differs after a reload on {where} ({figures})"


def _unexplained(place: Place, judge: _Judge, reference: Reference, state: StateResult) -> Finding:
    live, replayed = reference.record, state.with_live_state.record.by_position()
    assert isinstance(live, EvalRecord)
    path, what = _describe(place, judge, reference, state.with_live_state.record)
    if state.left_out:
        reason = f"{what}, and {format_names(state.left_out)} was too large to be given its live value"
        return unverified(state.left_out[0], reason, "keep it in a buffer that validation does not change.")
    if place.key in judge.sampled:
        return unverified(path, f"{what}, which is more than its sampling explains", "turn sampling off in validation.")
    if (
        place.dataloader_idx
        and state.is_stateful()
        and not (reference.whole and len(replayed) == len(live.by_position()))
    ):
        reason = f"{what}, but its steps may carry state from batches that were not replayed"
        return unverified(path, reason, 'pass parity_batches="all".', expected=True)
    run = reference.run
    if run is not None and (run.sharded or (run.world_size > 1 and not _is_layer(place.key))):
        return unverified(path, f"{what}, but it may depend on the other processes", expected=True)
    if live.set_by_callbacks and place.batch:
        names = format_names(live.set_by_callbacks)
        reason = f"{what}, but a hook sets {names} between the steps, and callbacks are not replayed"
        return unverified(live.set_by_callbacks[0], reason, "set it in the module's own hook or step.", expected=True)
    if judge.rounding_may_explain(place):
        reason = f"{what}, but the model is so sensitive to rounding that {judge.rounding} may explain that"
        return unverified(path, reason, "run the sensitive part, or validation, in plain float32.", expected=True)
    fix = _FIX if reference.device == "cpu" else f"look for a branch on the device or a custom kernel. Else {_FIX}"
    return Finding("error", "unexplained", path, f"{what}. Neither lost state nor {judge.rounding} explains that.", fix)


def _left_out(live: EvalRecord, positions: Iterable[tuple[int, int]]) -> list[Finding]:
    steps = [live.by_position()[position] for position in positions]
    findings = []
    if layers := list(dict.fromkeys(layer or "forward" for step in steps for layer in step.left_out)):
        reason = f"a step has more outputs than a record holds, so those of {format_names(layers)} were left out"
        findings.append(unverified(layers[0], reason, "call the layers from the model's forward.", expected=True))
    large = [copy.names[0] for step in steps for copy in step.torchmetrics or () if copy.pickled is None]
    if large := list(dict.fromkeys(large)):
        message = f"{format_names(large)} was not compared: its state is too large to copy."
        findings.append(Finding("note", "metric-not-compared", large[0], message))
    return findings


def _nothing_compared(judge: _Judge, live: EvalRecord, target: Target, state: StateResult, step: str) -> str:
    """Why the agreement that was found proves too little, if it does."""
    compared = {place[:2] for place in judge.gaps if _is_layer(place.key)}
    for position in state.with_live_state.record.by_position():
        if position not in compared and any(
            _is_layer(k) and k.layer != INPUTS for k in live.by_position()[position].outputs
        ):
            return f"the replayed step calls other layers than the live one, on batch {position[1]}"
    if compared or {place.key for place in judge.gaps} & results_of_the_model(target, state.as_validated, 1):
        return ""
    return f"{step} shows no layer's output, and logs or returns nothing that depends on the model"


def check_outputs(reference: Reference, target: Target, state: StateResult) -> list[Finding]:
    """Hold the replay with the live state against the live steps. Both must have had the same weights."""
    live = reference.record
    assert isinstance(live, EvalRecord)
    if finding := _non_finite(reference, live, target, state):
        return [finding]
    judge = _Judge(reference, live, target, state)
    if (place := judge.first_unexplained()) is not None:
        return [_unexplained(place, judge, reference, state)]
    findings = _left_out(live, state.with_live_state.record.by_position())
    if reason := _nothing_compared(judge, live, target, state, reference.step_name):
        return [
            *findings,
            unverified(reference.step_name, reason, "call the model as self(x), or log a metric.", expected=True),
        ]
    error = max((gap.relative for place, gap in judge.gaps.items() if _is_layer(place.key)), default=0.0)
    if names := list(dict.fromkeys(_name(place.key, reference) for place in judge.gaps if place.key in judge.sampled))[
        :1
    ]:
        message = f"{names[0]} changes with the random numbers that validation draws, so the curves may part."
        fix = "nothing, if it is meant to sample; else turn that off when self.training is False."
        findings.append(Finding("note", "sampling", names[0], message, fix))
    elif error > OUTPUT_LIMIT:
        message = f"Only precision: under {judge.rounding} the outputs are {error:.1g} (relative) from the CPU's."
        fix = "nothing; the curves may part by as much, and meet if validation runs in float32."
        findings.append(Finding("note", "precision", judge.precision.name, message, fix))
    return findings
