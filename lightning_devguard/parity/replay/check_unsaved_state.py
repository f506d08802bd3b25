"""Does the model need anything that the file lacks? Each value that differs is tried in the reloaded model."""

import dataclasses
import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import nn

from lightning_devguard.findings import Finding, format_names
from lightning_devguard.parity.record.eval_record import RETURNED, EvalRecord, OutputKey
from lightning_devguard.parity.record.reference import Reference
from lightning_devguard.parity.replay.attribute_usage import read_elsewhere
from lightning_devguard.parity.replay.causes import explain_causes
from lightning_devguard.parity.replay.noise import results_of_the_model
from lightning_devguard.parity.replay.overrides import Cause, Experiment, bisect_overrides, find_differences
from lightning_devguard.parity.replay.target import Override, Place, Replay, Target
from lightning_devguard.state import modules, tree
from lightning_devguard.state.equality import same
from lightning_devguard.state.unsaved import MISSING, StateKey, unsaved_state

_LOSS = re.compile(r"loss|elbo|nll|objective|penalty|(?<![a-z])(kld?|reg)(?![a-z])", re.IGNORECASE)


@dataclass(frozen=True)
class StateResult:
    """What the experiments with the unsaved state found.

    Attributes:
        as_loaded: The replay that a user would get. Only ignored values, and those without which the step's own
            accounting raises, were overridden.
        with_live_state: The replay with the `as_validated` overrides.
        harmless: Those of them that no finding blames.
        as_saved: The overrides that give the model the state that it had when the file was taken.
        left_out: The state that may differ, but that was too large to be overridden with its live value.
        is_stateful: Tells whether the steps change any state, which later steps may then depend on.
    """

    findings: list[Finding]
    as_loaded: Replay
    with_live_state: Replay
    as_validated: list[Override]
    harmless: list[Override]
    as_saved: list[Override]
    left_out: list[str]
    is_stateful: Callable[[], bool]


def _is_prediction(place: Place, replay: Replay, model: nn.Module) -> bool:
    if not isinstance(key := place.key, OutputKey):
        return False
    sketch = replay.record.steps[place.dataloader_idx][place.batch].outputs[key]
    is_loss = type(modules.layers(model).get(key.layer)).__name__.endswith("Loss")
    return bool(sketch.shape) and not is_loss and not (key.layer == RETURNED and _LOSS.search(key.path))


def _train_mode(model: nn.Module, live: dict[str, bool], here: dict[str, bool]) -> list[Finding]:
    """Layers that the model's own hooks keep in train mode agree here, but not for whoever calls `.eval()`."""
    layers = modules.layers(model)
    training = [path for path, on in live.items() if on and here.get(path) and path in layers]
    if norms := [path for path in training if getattr(layers[path], "track_running_stats", False)]:
        message = (
            f"{format_names(norms)} is validated in train mode, so it normalises with each validation batch's own "
            "statistics and saves them. After a reload and .eval() the model computes something else."
        )
        return [Finding("error", "mode-differs", norms[0], message, "leave it in eval mode during validation.")]
    if leaves := [path for path in training if path and not list(layers[path].children())]:
        message = f"{format_names(leaves)} is validated in train mode; a plain .eval() after loading changes that."
        return [Finding("note", "mode-differs", leaves[0], message, "call on_validation_model_eval() after loading.")]
    return []


class _StateCheck:
    """`fixed` overrides are in every run: the weights as the first step found them, and the ignored values."""

    def __init__(
        self, reference: Reference, target: Target, batches: int, validated: bool, ignore: Sequence[str]
    ) -> None:
        self._reference, self._target, self._batches = reference, target, batches
        self._validated, self._ignore = validated, ignore
        weights = reference.weights.at_start if validated else {}
        self._left_out = [key for key, tensor in weights.items() if tensor is None]
        self._fixed = [Override(StateKey("weight", "", k), t.clone) for k, t in weights.items() if t is not None]
        self._base = target.run(self._fixed, batches)
        self._own, self._rebuilt = unsaved_state(target.module), self._base.state
        self._is_working = functools.cache(self._steps_change)

    def _steps_change(self, key: StateKey) -> bool:
        """Whether validation itself sets this value, as it does a cache, a running total or a carried state."""
        return key.place == "mode" or not same(self._rebuilt.get(key, MISSING), self._own.get(key, MISSING))

    def _is_ignored(self, key: StateKey) -> bool:
        return tree.is_ignored(key.path, self._ignore)

    def _try_as_validated(self, modes: dict[str, bool]) -> tuple[Experiment, list[Override]]:
        """The experiment with the state that the first live step found, and the candidates for it."""
        target = self._target
        diff = find_differences(self._reference.state.at_start, self._reference, target, self._rebuilt)
        prepared = target.run(batches=0).state if diff.candidates else {}  # as the start hooks leave it
        found = [
            one for one in diff.candidates if not (one.exact and same(one.value(), prepared.get(one.key, MISSING)))
        ]
        other_mode = [path for path, on in modes.items() if self._base.record.modes.get(path, False) != on]
        found += [
            Override(StateKey("mode", path, "training"), functools.partial(bool, modes[path])) for path in other_mode
        ]
        self._left_out += [key.path for key in (*diff.unknown, *(one.key for one in found if not one.exact))]
        if ignored := [one for one in found if one.exact and self._is_ignored(one.key)]:
            self._fixed += ignored
            self._base = target.run(self._fixed, self._batches)
        # With other weights, the values of that validation are out of date, but for those that each one starts from.
        found = [
            one for one in found if not self._is_ignored(one.key) and (self._validated or self._is_working(one.key))
        ]
        # What the hooks compute from another candidate is taken away first, which leaves that other one as the cause.
        found.sort(key=lambda one: one.key.place != "layer" and not self._is_working(one.key))
        return bisect_overrides(target, self._fixed, self._base, found, self._batches), found

    def _try_as_saved(self, candidates: Sequence[Override], first: Experiment) -> Experiment:
        """The experiment with what the end hooks have set since, or training after the validation."""
        earlier = {one.key: one for one in first.applied}
        later = {
            one.key: dataclasses.replace(one, after_hooks=True)
            for one in candidates
            if not self._is_working(one.key)
            if one.key not in earlier or (one.exact and not same(one.value(), earlier[one.key].value()))
        }
        fixed = [*self._fixed, *(one for one in first.applied if one.key not in later)]
        base = self._target.run(fixed, self._batches) if later.keys() & earlier.keys() else first.with_all
        return bisect_overrides(self._target, fixed, base, list(later.values()), self._batches)

    def run(self, modes: dict[str, bool]) -> StateResult:
        reference, target = self._reference, self._target
        first, tried = self._try_as_validated(modes)
        at_save = find_differences(reference.state.at_save, reference, target, self._rebuilt)
        skipped = reference.state.toggled | {one.key for one in tried if one not in first.applied}  # these break a run
        lost = [one for one in at_save.candidates if one.key not in skipped and not self._is_ignored(one.key)]
        second = self._try_as_saved(lost, first)
        causes = [(cause, self._is_bookkeeping(cause, each)) for each in (first, second) for cause in each.causes]
        faults = {cause.override.key: cause for cause, is_bookkeeping in causes if not is_bookkeeping}
        bookkeeping = {cause.override.key: cause for cause, _ in causes if cause.override.key not in faults}
        findings = explain_causes(faults.values(), target) + _train_mode(target.module, modes, self._base.record.modes)
        if paths := [key.path for key in bookkeeping]:
            message = f"{format_names(paths)} is not saved. It enters the step's own accounting, not the model's output"
            parting = [place.key for one in bookkeeping.values() for place in one.effect if isinstance(place.key, str)]
            message += f", so the curves of {format_names(dict.fromkeys(parting))} part." if parting else "."
            fix = "keep it in a buffer, if those curves should meet." if parting else ""
            findings.append(Finding("note", "unsaved-bookkeeping", paths[0], message, fix))
        if not faults:
            unknown = [key for key in at_save.unknown if not self._is_ignored(key)]
            findings += read_elsewhere(lost, unknown, target, self._is_working, bookkeeping)
        lent = [cause.override for cause in bookkeeping.values() if cause.without.error is not None]
        # A start hook may change a live value once more, so those that matter are set again after the hooks.
        needed = [cause.override for cause in first.causes]
        live = [*self._fixed, *(dataclasses.replace(one, after_hooks=one in needed) for one in first.applied)]
        with_live_state = first.with_all if self._validated else second.with_all
        at_layers = at_save
        if reference.state.at_layers is not None:
            at_layers = find_differences(reference.state.at_layers, reference, target, self._rebuilt)
        return StateResult(
            findings=findings,
            as_loaded=target.run([*self._fixed, *lent], self._batches) if lent else self._base,
            with_live_state=target.run(live, self._batches) if needed and self._validated else with_live_state,
            as_validated=live,
            harmless=[one for one in live if one.key not in faults and one.exact],
            as_saved=[one for one in (*at_layers.candidates, *at_layers.rounded) if one.exact],
            left_out=self._left_out,
            is_stateful=lambda: bool(reference.weights.at_start) or any(map(self._is_working, self._rebuilt)),
        )

    def _is_bookkeeping(self, cause: Cause, experiment: Experiment) -> bool:
        """Whether only the step's own accounting needs the value, and not what the model predicts."""
        if cause.without.error is not None:
            return not cause.without.error_in_layer
        if any(_is_prediction(place, cause.with_all, self._target.module) for place in cause.effect):
            return False
        scores = {place.key for place in cause.effect if isinstance(place.key, str) and not _LOSS.search(place.key)}
        if not scores or self._is_working(cause.override.key):  # such as a running total that validation keeps
            return True
        overrides = [*experiment.fixed, *experiment.applied]
        return not scores & results_of_the_model(self._target, overrides, cause.with_all.record.batches)


def check_unsaved_state(
    reference: Reference, target: Target, batches: int, validated: bool, ignore: Sequence[str] = ()
) -> StateResult:
    """Try the state as the validation found it, then what has changed since, on `batches` of each dataloader."""
    assert isinstance(reference.record, EvalRecord)
    return _StateCheck(reference, target, batches, validated, ignore).run(reference.record.modes)
