"""Does `forward` need a value that only the validation's start hooks give it?

A replay runs those hooks, and so agrees with the live steps. Whoever loads the file and calls the model does not.
"""

import copy
import functools
from collections.abc import Mapping
from typing import Any

from torch import nn

from lightning_devguard.findings import Finding
from lightning_devguard.parity.replay.causes import show
from lightning_devguard.parity.replay.experiments import Replayed
from lightning_devguard.parity.replay.influence import influential
from lightning_devguard.parity.replay.state_fixes import how_to_save
from lightning_devguard.parity.replay.target import START_HOOKS_ONLY, Override, overridden
from lightning_devguard.state.attribute_usage import attribute_uses
from lightning_devguard.state.equality import same
from lightning_devguard.state.unsaved import MISSING, StateKey, unsaved_state

_PREDICT_HOOKS = ("on_predict_start", "on_predict_epoch_start", "on_predict_batch_start")

State = Mapping[StateKey, Any]


def _state_after_eval(model: nn.Module) -> State:
    with overridden(model, ()):
        model.eval()
        return unsaved_state(model)


def _finding(key: StateKey, prepared: Any, loaded: Any, model: nn.Module, stage: str) -> Finding:
    message = (
        f"forward reads {key.path}, which a hook sets when the {stage} starts and no checkpoint holds. It is "
        f"{show(prepared)} after that hook, and {show(loaded)} after a reload alone. So a loaded model that is called "
        "directly computes something else than the validated one."
    )
    if (key.owner, key.name) in attribute_uses(model, _PREDICT_HOOKS).writes:
        return Finding("note", "set-by-start-hook", key.path, f"{message} trainer.predict sets it too.")
    return Finding("warning", "set-by-start-hook", key.path, message, how_to_save(key, prepared, loaded, model))


def check_start_hooks(replayed: Replayed) -> list[Finding]:
    """Put back each such value as a plain load has it, after the hooks, and see whether a prediction changes."""
    model = replayed.target.module
    if not replayed.state.lost:
        return []
    reads = attribute_uses(model, ["forward"]).reads
    keys = [key for key in replayed.state.lost if (key.owner, key.name) in reads]
    if not keys:
        return []
    loaded = _state_after_eval(model)
    prepared = replayed.target.plain((), START_HOOKS_ONLY).state
    after_steps = replayed.state.as_loaded.state

    def is_set_by_hooks(key: StateKey) -> bool:
        """A value that the steps go on to change is a state that they carry, and the hook only resets it."""
        value = prepared.get(key, MISSING)
        return not same(value, loaded.get(key, MISSING)) and same(value, after_steps.get(key, MISSING))

    trials = [
        Override(key, functools.partial(copy.deepcopy, loaded.get(key, MISSING)), after_hooks=True)
        for key in filter(is_set_by_hooks, keys)
    ]
    return [
        _finding(one.key, prepared.get(one.key, MISSING), loaded.get(one.key, MISSING), model, replayed.reference.stage)
        for one in influential(replayed.target, (), trials, replayed.plan.small_scope)
    ]
