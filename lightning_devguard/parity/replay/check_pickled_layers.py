"""Does the model need something that came back only because a layer is pickled among its hyperparameters?

`save_hyperparameters` stores a network that was passed to the constructor whole, with all its attributes. Projects that
pass one in, as Hydra's do, mostly build it anew for evaluation and load the state_dict alone.
"""

import copy
import functools
from collections.abc import Sequence
from typing import Any

from torch import nn

from lightning_devguard.findings import Finding
from lightning_devguard.parity.replay.causes import stray_layers
from lightning_devguard.parity.replay.experiments import Replayed
from lightning_devguard.parity.replay.influence import influential
from lightning_devguard.parity.replay.inherited import as_if_drawn_again, looks_random
from lightning_devguard.parity.replay.state_fixes import how_to_register, how_to_save
from lightning_devguard.parity.replay.target import Override
from lightning_devguard.state import modules, tree
from lightning_devguard.state.attribute_usage import assignments
from lightning_devguard.state.equality import same
from lightning_devguard.state.unsaved import MISSING, StateKey, unsaved_state

_DRAWS = frozenset(
    {
        *("rand", "rand_like", "randn", "randn_like", "randint", "randperm", "normal", "bernoulli", "multinomial"),
        *("normal_", "uniform_", "orthogonal_", "random", "choice", "shuffle", "permutation"),
    }
)
_SEEDS = frozenset({"manual_seed", "seed", "Generator", "RandomState", "default_rng", "generator"})
# The relative error of a value that has only been cast to half precision.
_CAST_ERROR = 2**-7


def _pickled_layers(model: nn.Module) -> dict[str, str]:
    """The name of each hyperparameter that is one of the model's layers, by that layer's path."""
    paths = modules.module_paths(model)
    return {
        paths[id(leaf)]: name
        for name, value in getattr(model, "hparams", {}).items()
        for _, leaf in tree.walk(value, "").leaves
        if id(leaf) in paths
    }


def _is_drawn(key: StateKey, value: Any, model: nn.Module) -> bool:
    """Whether the constructor gives it other values each time. A table of sines only looks as if it did."""
    if stray_layers(value, model):
        return True
    made_by = assignments(type(modules.layers(model)[key.owner]), key.name)
    return any(one.names & _DRAWS and not one.names & _SEEDS for one in made_by) and looks_random(value, model)


def _trial(key: StateKey, value: Any, untrained: Any, model: nn.Module) -> Override | None:
    """What a network that is built anew would have under `key`, if that is not `value`."""
    if not same(untrained, value, _CAST_ERROR):
        return Override(key, functools.partial(copy.deepcopy, untrained))
    return as_if_drawn_again(model, key) if _is_drawn(key, value, model) else None


def _finding(key: StateKey, argument: str, value: Any, untrained: Any, model: nn.Module) -> Finding:
    why = "is drawn at random" if same(untrained, value, _CAST_ERROR) else "was changed by training"
    message = (
        f"{key.path} {why}, the output depends on it, and it is not in the state_dict. load_from_checkpoint gets it "
        f"back only because the argument `{argument}` is pickled whole among the hyperparameters. A script that "
        f"builds `{argument}` anew and loads the state_dict computes something else."
    )
    fix = how_to_register(key, value) if stray_layers(value, model) else how_to_save(key, value, untrained, model)
    return Finding("warning", "only-in-hyperparameters", key.path, message, fix)


def _arguments_by_key(replayed: Replayed, ignore: Sequence[str]) -> dict[StateKey, str]:
    """The values inside pickled layers that the steps leave alone, each with the argument that holds it."""
    model = replayed.target.module
    found = {}
    for path, argument in _pickled_layers(model).items():
        for key, value in unsaved_state(model).items():
            is_inside = key.place in ("attribute", "buffer") and modules.is_under(key.owner, path)
            if (
                is_inside
                and not tree.is_ignored(key.path, ignore)
                and same(value, replayed.state.as_loaded.state.get(key))
            ):
                found[key] = argument
    return found


def check_pickled_layers(replayed: Replayed, ignore: Sequence[str]) -> list[Finding]:
    model = replayed.target.module
    arguments = _arguments_by_key(replayed, ignore)
    untrained = replayed.target.untrained() if arguments else None
    if untrained is None:
        return []
    now = unsaved_state(model)
    before = unsaved_state(untrained)
    trials = [trial for key in arguments if (trial := _trial(key, now[key], before.get(key, MISSING), model))]
    keys = [trial.key for trial in influential(replayed.target, (), trials, replayed.plan.small_scope)]
    return [_finding(key, arguments[key], now[key], before.get(key, MISSING), model) for key in keys]
