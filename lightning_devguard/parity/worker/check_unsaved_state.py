"""Does the model need anything that the file lacks? Each value that differs is tried in the reloaded model."""

import dataclasses
import functools
import numbers
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor, nn

from lightning_devguard.findings import Finding, format_names
from lightning_devguard.parity.eval_record import RETURNED, EvalRecord, OutputKey
from lightning_devguard.parity.reference import Reference
from lightning_devguard.parity.report import unverified
from lightning_devguard.parity.worker.causes import explain_causes, explain_loss
from lightning_devguard.parity.worker.noise import results_of_the_model
from lightning_devguard.parity.worker.overrides import Cause, Experiment, StateDiff, bisect_overrides, find_differences
from lightning_devguard.parity.worker.readers import attribute_uses
from lightning_devguard.parity.worker.target import Override, Place, Replay, Target
from lightning_devguard.state import modules, tree
from lightning_devguard.state.equality import same
from lightning_devguard.state.unsaved import MISSING, StateKey, unsaved_state

_LOSS = re.compile(r"loss|elbo|nll|objective|penalty|(?<![a-z])(kld?|reg)(?![a-z])", re.IGNORECASE)
_SERVING = ("forward", "predict_step", "test_step")
_START_HOOKS = [
    f"on_{stage}_{hook}" for stage in ("test", "predict") for hook in ("start", "epoch_start", "batch_start")
]
_PLAIN_DATA = (Tensor, np.ndarray, np.generic, nn.Module, numbers.Number, str, bytes, type(None))
# A resumed run calls the script's own constructor, so only these causes keep it from being exact.
_LOST_ON_RESUME = ("changed-by-training", "random-state", "non-persistent-buffer", "set-order", "unregistered-layer")


@dataclass(frozen=True)
class StateResult:
    """What the experiments with the unsaved state found.

    Attributes:
        as_loaded: The replay that a user would get. Only ignored values, and those without which the step's own
            accounting raises, were overridden.
        with_live_state: The replay with the `as_validated` overrides.
        as_saved: The overrides that give the model the state that it had when the file was taken.
        left_out: The state that may differ, but that was too large to be overridden with its live value.
    """

    findings: list[Finding]
    as_loaded: Replay
    with_live_state: Replay
    as_validated: list[Override]
    as_saved: list[Override]
    left_out: list[str]


def _is_prediction(place: Place, replay: Replay, model: nn.Module) -> bool:
    if not isinstance(key := place.key, OutputKey):
        return False
    sketch = replay.record.steps[place.dataloader_idx][place.batch].outputs[key]
    is_loss = type(modules.layers(model).get(key.layer)).__name__.endswith("Loss")
    return bool(sketch.shape) and not is_loss and not (key.layer == RETURNED and _LOSS.search(key.path))


def _split_bookkeeping(
    experiment: Experiment, fixed: Sequence[Override], target: Target, is_working: Callable[[StateKey], bool]
) -> tuple[list[Cause], list[Cause]]:
    """The causes that change what the model predicts, and those that only the step's own accounting needs."""

    @functools.cache
    def of_the_model(batches: int) -> set[OutputKey | str]:
        return results_of_the_model(target, [*fixed, *experiment.applied], batches)

    def is_bookkeeping(cause: Cause) -> bool:
        if cause.without.error is not None:
            return not cause.without.error_in_layer
        if any(_is_prediction(place, experiment.with_all, target.module) for place in cause.effect):
            return False
        if is_working(cause.override.key):
            return True  # a running total that validation itself keeps
        scores = [place for place in cause.effect if isinstance(place.key, str) and not _LOSS.search(place.key)]
        batches = 1 + max((place.batch for place in scores), default=0)
        return not any(place.key in of_the_model(batches) for place in scores)

    bookkeeping = [cause for cause in experiment.causes if is_bookkeeping(cause)]
    return [cause for cause in experiment.causes if not any(cause is one for one in bookkeeping)], bookkeeping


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


def _is_plain_data(value: Any) -> bool:
    """Whether a difference in it is certain. A tokenizer or a handle never equals its copy in another process."""
    return all(isinstance(leaf, _PLAIN_DATA) for _, leaf in tree.walk(value, "").leaves)


def _read_elsewhere(
    diff: StateDiff, target: Target, is_working: Callable[[StateKey], bool], bookkeeping: set[StateKey]
) -> list[Finding]:
    """Report lost state that changed no replay, but that code for serving or training reads."""
    model, own = target.module, unsaved_state(target.module)
    lost = [one for one in diff.candidates if one.key.place in ("attribute", "buffer")]
    lost = [one for one in lost if not one.exact or own.get(one.key) is None or _is_plain_data(one.value())]
    unknown = [key for key in diff.unknown if key.place in ("attribute", "buffer")]
    if not lost and not unknown:
        return []
    uses = {name: attribute_uses(model, [name]) for name in (*_SERVING, "validation_step", "training_step")}
    rewritten = attribute_uses(model, [*_SERVING, *_START_HOOKS, "train", "eval"]).writes

    def reader(key: StateKey) -> str | None:
        at, validation = (key.owner, key.name), uses["validation_step"]
        if at in rewritten or (is_working(key) and at in validation.reads | validation.reads_by_mode):
            return None
        readers = _SERVING[:-1] if key in bookkeeping else _SERVING  # a test step does the same accounting
        return next((name for name in readers if at in uses[name].reads), None)

    findings = []
    for one in lost:
        at = one.key.owner, one.key.name
        if name := reader(one.key):
            effect = f"{name} reads it, although it changes nothing in validation."
            findings.append(dataclasses.replace(explain_loss(one, target, effect), severity="warning"))
        elif at in uses["training_step"].reads | uses["training_step"].reads_by_mode and not is_working(one.key):
            finding = explain_loss(one, target, "training_step reads it, so a resume is not exact.")
            if finding.kind in _LOST_ON_RESUME:
                findings.append(dataclasses.replace(finding, severity="note", kind="unsaved-training-state"))
    if needed := [key.path for key in unknown if reader(key)]:
        reason = f"{format_names(needed)} is not saved, and is too large to be compared with its reloaded value"
        fix = f'keep it in a buffer; or, if the constructor always rebuilds it, pass ignore=["{needed[0]}"].'
        findings.append(unverified(needed[0], reason, fix, expected=True))
    return findings


class _StateCheck:
    def __init__(
        self, reference: Reference, target: Target, batches: int, validated: bool, ignore: Sequence[str]
    ) -> None:
        assert isinstance(reference.record, EvalRecord)
        self._reference, self._target, self._batches, self._validated = reference, target, batches, validated
        self._live_modes, self._ignore = reference.record.modes, ignore
        first_weights = reference.weights.at_start if validated else {}
        self._left_out = [key for key, tensor in first_weights.items() if tensor is None]
        self._fixed = [Override(StateKey("weight", "", k), t.clone) for k, t in first_weights.items() if t is not None]
        self._own = unsaved_state(target.module)
        self._base = target.run(self._fixed, batches)
        self._rebuilt = self._base.state

    def _is_working(self, key: StateKey) -> bool:
        """Whether validation itself sets this value, as it does a cache, a running total or a carried state."""
        return key.place == "mode" or not same(self._rebuilt.get(key, MISSING), self._own.get(key, MISSING))

    def _is_ignored(self, key: StateKey) -> bool:
        return tree.is_ignored(key.path, self._ignore)

    def _as_validated(self) -> list[Override]:
        """The candidates from the start of the validation. The ignored ones are added to the fixed overrides."""
        diff = find_differences(self._reference.state.at_start, self._reference, self._target, self._rebuilt)
        modes = [path for path, on in self._live_modes.items() if self._base.record.modes.get(path, False) != on]
        found = [Override(StateKey("mode", p, "training"), functools.partial(bool, self._live_modes[p])) for p in modes]
        found = diff.candidates + found
        self._left_out += [key.path for key in (*diff.unknown, *(one.key for one in found if not one.exact))]
        if lent := [one for one in found if one.exact and self._is_ignored(one.key)]:
            self._fixed += lent
            self._base = self._target.run(self._fixed, self._batches)
        # With other weights, the values of that validation are out of date, but for those that each one starts from.
        found = [
            one for one in found if not self._is_ignored(one.key) and (self._validated or self._is_working(one.key))
        ]
        # What the hooks compute from another candidate is taken away first, which leaves that other one as the cause.
        return sorted(found, key=lambda one: one.key.place != "layer" and not self._is_working(one.key))

    def _changed_since(self, at_save: StateDiff, tried: Sequence[Override]) -> list[Override]:
        """The candidates that the end hooks have set, or training after the validation."""
        earlier = {one.key: one for one in tried}
        return [
            dataclasses.replace(one, after_hooks=True)
            for one in at_save.candidates
            if not self._is_working(one.key)
            if one.key not in earlier or (one.exact and not same(one.value(), earlier[one.key].value()))
        ]

    def run(self) -> StateResult:
        reference, target = self._reference, self._target
        first = bisect_overrides(target, self._fixed, self._base, (tried := self._as_validated()), self._batches)
        at_save = find_differences(reference.state.at_save, reference, target, self._rebuilt)
        as_saved = [one for one in (*at_save.candidates, *at_save.rounded) if one.exact]
        harmful = {one.key for one in tried if one not in first.applied}
        skipped = harmful | reference.state.toggled
        at_save.candidates[:] = [c for c in at_save.candidates if c.key not in skipped and not self._is_ignored(c.key)]
        at_save.unknown[:] = [key for key in at_save.unknown if not self._is_ignored(key)]
        experiments = [(first, list(self._fixed))]
        if later := self._changed_since(at_save, tried):
            fixed = [*self._fixed, *(one for one in first.applied if one.key not in {new.key for new in later})]
            base = first.with_all if len(fixed) == len(self._fixed) + len(first.applied) else None
            base = base or target.run(fixed, self._batches)
            experiments.append((bisect_overrides(target, fixed, base, later, self._batches), fixed))
        findings, bookkeeping = self._judge(experiments, at_save)
        findings += _train_mode(target.module, self._live_modes, self._base.record.modes)
        lent = [cause.override for cause in bookkeeping if cause.without.error is not None]
        as_loaded = target.run([*self._fixed, *lent], self._batches) if lent else self._base
        # A start hook may change a live value once more, so those that matter are set again after the hooks.
        needed = [cause.override for cause in first.causes]
        live = [*self._fixed, *(dataclasses.replace(one, after_hooks=one in needed) for one in first.applied)]
        with_live_state = target.run(live, self._batches) if needed else first.with_all
        if not self._validated:
            with_live_state = experiments[-1][0].with_all
        return StateResult(findings, as_loaded, with_live_state, live, as_saved, self._left_out)

    def _judge(
        self, experiments: list[tuple[Experiment, list[Override]]], at_save: StateDiff
    ) -> tuple[list[Finding], list[Cause]]:
        findings, bookkeeping, named = [], list[Cause](), set[StateKey]()
        for experiment, fixed in experiments:
            faults, harmless = _split_bookkeeping(experiment, fixed, self._target, self._is_working)
            faults = [cause for cause in faults if cause.override.key not in named]
            findings += explain_causes(faults, experiment.with_all, self._target)
            named |= {cause.override.key for cause in faults}
            bookkeeping += harmless
        keys = dict.fromkeys(cause.override.key for cause in bookkeeping if cause.override.key not in named)
        if paths := [key.path for key in keys]:
            message = (
                f"{format_names(paths)} is not saved. It enters the step's own accounting, not the model's output."
            )
            findings.append(Finding("note", "unsaved-bookkeeping", paths[0], message))
        if not named:
            findings += _read_elsewhere(at_save, self._target, self._is_working, set(keys))
        return findings, bookkeeping


def check_unsaved_state(
    reference: Reference, target: Target, batches: int, validated: bool, ignore: Sequence[str] = ()
) -> StateResult:
    """Try the state as the validation found it, then what has changed since, on `batches` of each dataloader."""
    return _StateCheck(reference, target, batches, validated, ignore).run()
