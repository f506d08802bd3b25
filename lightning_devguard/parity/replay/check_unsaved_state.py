"""Does the model need anything that the file lacks? Each value that differs is tried in the reloaded model."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from torch import nn

from lightning_devguard.findings import Finding, format_names
from lightning_devguard.parity.checks.gaps import gaps, on_rows
from lightning_devguard.parity.record.eval_record import EvalRecord
from lightning_devguard.parity.record.reference import Reference
from lightning_devguard.parity.replay.bisection import Cause, Experiment, bisect_overrides
from lightning_devguard.parity.replay.causes import explain_causes
from lightning_devguard.parity.replay.influence import LOSS_NAME, is_prediction
from lightning_devguard.parity.replay.noise import results_of_the_model
from lightning_devguard.parity.replay.state_differences import StateDiff, find_differences
from lightning_devguard.parity.replay.state_readers import Readers, certainly_lost, read_elsewhere
from lightning_devguard.parity.replay.target import START_HOOKS_ONLY, Override, Replay, Scope, Target, weight_override
from lightning_devguard.state import modules, tree
from lightning_devguard.state.attribute_usage import attribute_uses
from lightning_devguard.state.equality import same
from lightning_devguard.state.unsaved import MISSING, StateKey, unsaved_state


@dataclass(frozen=True)
class StateResult:
    """What the experiments with the unsaved state found.

    Attributes:
        as_loaded: The replay that a user would get. Only ignored values, and those without which the step's own
            accounting raises, were overridden.
        as_validated: The overrides that give the reloaded model the live one's state for a replay.
        harmless: Those of them that no finding blames.
        as_saved: The overrides that give it the state that the live one had when its layers were recorded.
        lost: The keys that had other values when the file was taken than they have after a reload.
        left_out: The state that may differ, but that was too large to be overridden with its live value.
        is_stateful: Tells whether the steps change any state, which later steps may then depend on.
    """

    findings: list[Finding]
    as_loaded: Replay
    as_validated: list[Override]
    harmless: list[Override]
    as_saved: list[Override]
    lost: list[StateKey]
    left_out: list[str]
    is_stateful: Callable[[], bool]


def starting_weights(reference: Reference, validated: bool) -> list[Override]:
    """The saved tensors that the validation steps change, as the first live step found them."""
    weights = reference.weights.at_start if validated else {}
    return [weight_override(key, tensor) for key, tensor in weights.items() if tensor is not None]


def _train_mode(model: nn.Module, live: Mapping[str, bool], here: Mapping[str, bool]) -> list[Finding]:
    """Layers that the model's own hooks keep in train mode agree here, but not for whoever calls `.eval()`."""
    training = {path: layer for path, layer in modules.layers(model).items() if live.get(path) and here.get(path)}
    if norms := [path for path, layer in training.items() if getattr(layer, "track_running_stats", False)]:
        message = (
            f"Validation runs {format_names(norms)} in train mode, which normalises with each validation batch's own "
            "statistics and saves them. After a reload and .eval() the model computes something else."
        )
        return [Finding("error", "mode-differs", norms[0], message, "leave it in eval mode during validation.")]
    if leaves := [path for path, layer in training.items() if path and not list(layer.children())]:
        message = f"Validation runs {format_names(leaves)} in train mode; a plain .eval() after loading changes that."
        return [Finding("note", "mode-differs", leaves[0], message, "call on_validation_model_eval() after loading.")]
    return []


def _bookkeeping_note(causes: Mapping[StateKey, Cause]) -> list[Finding]:
    if not causes:
        return []
    paths = [key.path for key in causes]
    metrics = [place.key for cause in causes.values() for place in cause.effect if isinstance(place.key, str)]
    message = f"{format_names(paths)} is not saved. The step uses it for its own accounting, not for the model's output"
    if not metrics:
        return [Finding("note", "unsaved-bookkeeping", paths[0], f"{message}.")]
    message += f", so the live and reloaded curves of {format_names(dict.fromkeys(metrics))} differ."
    fix = "keep it in a buffer, if those curves should agree."
    return [Finding("note", "unsaved-bookkeeping", paths[0], message, fix)]


def _not_ignored(diff: StateDiff, reference: Reference, ignore: Sequence[str]) -> StateDiff:
    """Without what the user has asked to ignore, and what had another value only for the length of the validation."""
    lost = [one for one in diff.candidates if one.key not in reference.state.toggled]
    return StateDiff(
        candidates=[one for one in lost if not tree.is_ignored(one.key.path, ignore)],
        unknown=[key for key in diff.unknown if not tree.is_ignored(key.path, ignore)],
    )


class _StateCheck:
    """`fixed` overrides are in every run. The ignored values are added to them."""

    def __init__(
        self,
        reference: Reference,
        target: Target,
        scope: Scope,
        fixed: Sequence[Override],
        validated: bool,
        ignore: Sequence[str],
    ) -> None:
        assert isinstance(reference.record, EvalRecord)
        self._reference = reference
        self._live = reference.record
        self._target = target
        self._scope = scope
        self._validated = validated
        self._ignore = ignore
        self._base = target.plain(fixed, scope)
        self._own = unsaved_state(target.module)
        self._is_working = functools.cache(self._steps_change)
        self._at_start = find_differences(reference.state.at_start, reference, target, self._base.state)
        self._at_save = find_differences(reference.state.at_save, reference, target, self._base.state)
        self._differing = self._differing_at_first_step()
        self._fixed = [*fixed, *(one for one in self._differing if one.exact and self._is_ignored(one.key))]

    def _steps_change(self, key: StateKey) -> bool:
        """Whether validation itself sets this value, as it does a cache, a running total or a carried state."""
        return key.place == "mode" or not same(self._base.state.get(key, MISSING), self._own.get(key, MISSING))

    def _is_ignored(self, key: StateKey) -> bool:
        return tree.is_ignored(key.path, self._ignore)

    def _differing_at_first_step(self) -> list[Override]:
        """The values and modes that the first live step found, and that the start hooks do not give the replay."""
        candidates = self._at_start.candidates
        prepared = self._target.plain((), START_HOOKS_ONLY).state if candidates else {}
        found = [one for one in candidates if not (one.exact and same(one.value(), prepared.get(one.key, MISSING)))]
        for path, training in self._live.modes.items():
            if self._base.record.modes.get(path, False) != training:
                found.append(Override(StateKey("mode", path, "training"), functools.partial(bool, training)))
        return found

    def _candidates_as_validated(self) -> list[Override]:
        found = [one for one in self._differing if not self._is_ignored(one.key)]
        if not self._validated:  # the values of an earlier validation are stale, but for those that each starts from
            found = [one for one in found if self._is_working(one.key)]
        return sorted(found, key=self._place_in_search)

    def _place_in_search(self, candidate: Override) -> int:
        """What the hooks compute from another candidate is taken away first, which leaves that other one as the cause.

        Private values come next. They seldom matter, so one run often clears them all.
        """
        if candidate.key.place == "layer" or self._is_working(candidate.key):
            return 0
        return 1 if candidate.key.name.startswith("_") else 2

    def _is_contradicted(self, cause: Cause) -> bool:
        """Whether the live results are met better without the live value. Newer code may read it in another way."""
        if not self._validated or cause.without.error is not None:
            return False

        def distance_from_live(replay: Replay) -> float:
            live = on_rows(self._live, self._scope.rows, replay.record)
            found = gaps(live, replay.record, same_calls=False)
            return max((gap.relative for place, gap in found.items() if place in cause.effect), default=0.0)

        return 10 * distance_from_live(cause.without) < distance_from_live(cause.with_all)

    def _try_as_validated(self, candidates: list[Override]) -> Experiment:
        """The experiment with the state that the first live step found."""
        experiment = bisect_overrides(self._target, self._fixed, candidates, self._scope)
        contradicted = [cause.override for cause in experiment.causes if self._is_contradicted(cause)]
        if contradicted:
            return self._try_as_validated([one for one in experiment.applied if one not in contradicted])
        return experiment

    def _try_as_saved(self, lost: Sequence[Override], first: Experiment) -> Experiment:
        """The experiment with what the end hooks have set since, or training after the validation."""
        earlier = {one.key: one for one in first.applied}

        def is_new(one: Override) -> bool:
            return one.key not in earlier or (one.exact and not same(one.value(), earlier[one.key].value()))

        later = [one for one in lost if not self._is_working(one.key) and is_new(one)]
        keys = {one.key for one in later}
        fixed = [*self._fixed, *(one for one in first.applied if one.key not in keys)]
        candidates = [dataclasses.replace(one, after_hooks=True) for one in later]
        return bisect_overrides(self._target, fixed, candidates, self._scope)

    def _is_bookkeeping(self, cause: Cause, experiment: Experiment) -> bool:
        """Whether only the step's own accounting needs the value, and not what the model predicts."""
        if cause.without.error is not None:
            return not cause.without.error_in_layer
        if any(is_prediction(place, cause.with_all, self._target.module) for place in cause.effect):
            return False
        scores = {place.key for place in cause.effect if isinstance(place.key, str) and not LOSS_NAME.search(place.key)}
        if not scores or self._is_working(cause.override.key):  # such as a running total that validation keeps
            return True
        scope = self._scope.at_most(cause.with_all.record.batches)
        return not scores & results_of_the_model(self._target, experiment.overrides, scope)

    def _sort_causes(self, experiments: Iterable[Experiment]) -> tuple[dict[StateKey, Cause], dict[StateKey, Cause]]:
        """The causes that are faults, and those that are bookkeeping."""
        faults = {}
        bookkeeping = {}
        for experiment in experiments:
            for cause in experiment.causes:
                if self._is_bookkeeping(cause, experiment):
                    bookkeeping[cause.override.key] = cause
                else:
                    faults[cause.override.key] = cause
        return faults, {key: cause for key, cause in bookkeeping.items() if key not in faults}

    def _read_elsewhere(self, lost: StateDiff, bookkeeping: Mapping[StateKey, Cause]) -> list[Finding]:
        values = certainly_lost(lost.candidates, self._target.module)
        if not values and not lost.unknown:
            return []
        readers = Readers(self._target.module, self._is_working, bookkeeping)
        why_unseen = "although it changes no output in validation"
        return read_elsewhere(values, lost.unknown, self._target, readers, why_unseen)

    def _as_validated(self, first: Experiment, second: Experiment) -> list[Override]:
        if not self._validated:
            return second.overrides
        # A start hook may change a live value once more, so those that matter are set again after the hooks.
        needed = [cause.override for cause in first.causes]
        return [dataclasses.replace(one, after_hooks=True) if one in needed else one for one in first.overrides]

    def _as_saved(self) -> list[Override]:
        diff = self._at_save
        if self._reference.state.at_layers is not None:
            diff = find_differences(self._reference.state.at_layers, self._reference, self._target, self._base.state)
        return [one for one in (*diff.candidates, *diff.rounded) if one.exact]

    def _left_out(self) -> list[str]:
        weights = self._reference.weights.at_start if self._validated else {}
        return [
            *(key for key, tensor in weights.items() if tensor is None),
            *(key.path for key in self._at_start.unknown),
            *(one.key.path for one in self._differing if not one.exact),
        ]

    def _is_stateful(self) -> bool:
        return bool(self._reference.weights.at_start) or any(map(self._is_working, self._base.state))

    def run(self) -> StateResult:
        as_loaded = self._target.plain(self._fixed, self._scope)
        candidates = self._candidates_as_validated()
        first = self._try_as_validated(candidates)
        harmful = {one.key for one in candidates if one not in first.applied}
        lost = _not_ignored(self._at_save, self._reference, self._ignore)
        lost = dataclasses.replace(lost, candidates=[one for one in lost.candidates if one.key not in harmful])
        second = self._try_as_saved(lost.candidates, first)
        faults, bookkeeping = self._sort_causes([first, second])
        findings = explain_causes(faults.values(), self._target)
        findings += _train_mode(self._target.module, self._live.modes, as_loaded.record.modes)
        findings += _bookkeeping_note(bookkeeping)
        if not faults:
            findings += self._read_elsewhere(lost, bookkeeping)
        if lent := _needed_to_run(bookkeeping.values()):
            as_loaded = self._target.plain([*self._fixed, *lent], self._scope)
        as_validated = self._as_validated(first, second)
        return StateResult(
            findings=findings,
            as_loaded=as_loaded,
            as_validated=as_validated,
            harmless=_blameless(as_validated, faults),
            as_saved=self._as_saved(),
            lost=[one.key for one in lost.candidates],
            left_out=self._left_out(),
            is_stateful=self._is_stateful,
        )


def _needed_to_run(causes: Iterable[Cause]) -> list[Override]:
    return [cause.override for cause in causes if cause.without.error is not None]


def _blameless(overrides: Iterable[Override], faults: Mapping[StateKey, Cause]) -> list[Override]:
    return [one for one in overrides if one.exact and one.key not in faults]


def check_unsaved_state(
    reference: Reference,
    target: Target,
    scope: Scope,
    fixed: Sequence[Override],
    validated: bool,
    ignore: Sequence[str],
) -> StateResult:
    """Try the state as the validation found it, then what has changed since. `fixed` are the `starting_weights`."""
    return _StateCheck(reference, target, scope, fixed, validated, ignore).run()


def check_state_alone(reference: Reference, target: Target, ignore: Sequence[str]) -> list[Finding]:
    """Without a replay, name the lost values that the model's code reads. Those that validation sets are not lost."""
    model = target.module
    lost = _not_ignored(find_differences(reference.state.at_save, reference, target, {}), reference, ignore)
    hooks = (f"on_{reference.stage}_{hook}" for hook in ("start", "epoch_start", "batch_start"))
    working = attribute_uses(model, [reference.step_name, *hooks]).writes
    readers = Readers(model, lambda key: (key.owner, key.name) in working, ())
    why_unseen = "so the reloaded model may compute something else"
    return read_elsewhere(certainly_lost(lost.candidates, model), [], target, readers, why_unseen)
