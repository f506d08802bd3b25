"""Find a bare network's weights among those of a module that held it, such as a LightningModule."""

import json
from collections import OrderedDict, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from lightning_devguard.compat.serialization import layer_versions, set_layer_versions
from lightning_devguard.files.keys import match_keys, strip_wrapper_names
from lightning_devguard.files.manifest import CheckpointError
from lightning_devguard.findings import echo, format_names, printable
from lightning_devguard.tools.loading import pretrained
from lightning_devguard.tools.loading.load_weights import Allowance, LoadPlan, load_weights, plan_load
from lightning_devguard.tools.loading.mismatch import MismatchError

_DEEPEST_CHILD = 8


def load_whole_or_child(model: nn.Module, state: Mapping[str, Any], path: str, ignore: Sequence[str]) -> None:
    """Load `state` into `model`. If its keys have a prefix that the model's lack, load the one child that fits."""
    children = _candidates(state, model, Allowance(ignore))
    plans = {prefix: _plan(model, child, path, _below(ignore, prefix)) for prefix, child in children.items()}
    fitting = [prefix for prefix, plan in plans.items() if not plan.mismatch]
    if len(fitting) > 1:
        raise _several_fit(model, fitting, path)
    if fitting:
        _load(model, plans[fitting[0]], path, ignore)
        _announce(model, fitting[0], state, path)
        return
    whole = _plan(model, state, path, ignore)
    if whole.mismatch and plans:
        _raise_for_closest(model, plans, path)
    _load(model, whole, path, ignore)


def _candidates(state: Mapping[str, Any], model: nn.Module, allowance: Allowance) -> dict[str, Mapping[str, Any]]:
    """The weights of each child that has some of the model's keys, by its prefix. The user can ignore a child."""
    own = model.state_dict()
    # A file that has most of the keys as they are is of this model. A child that fits is then a copy, such as an EMA.
    if 2 * len(match_keys(state, own)) >= len(own):
        return {}
    wanted = {strip_wrapper_names(key) for key in own}
    return {
        prefix: _with_versions(child, state, prefix)
        for prefix, child in _children(state).items()
        if any(strip_wrapper_names(key) in wanted and not allowance.ignores(prefix + key) for key in child)
    }


def _children(state: Mapping[str, Any]) -> dict[str, "OrderedDict[str, Any]"]:
    """The weights of each submodule at any depth. A wrapper and the module that it wraps count as one."""
    children: dict[str, OrderedDict[str, Any]] = defaultdict(OrderedDict)
    for key, value in state.items():
        prefix = ""
        for name in key.split(".", _DEEPEST_CHILD)[:-1]:
            prefix += f"{name}."
            if strip_wrapper_names(f"{name}."):
                children[prefix][key.removeprefix(prefix)] = value
    return children


def _with_versions(child: "OrderedDict[str, Any]", state: Mapping[str, Any], prefix: str) -> Mapping[str, Any]:
    """Layers read the version of their format from the state dict's metadata, under their own path."""
    versions = layer_versions(state) or {}
    inside = {f"{layer}.": version for layer, version in versions.items() if f"{layer}.".startswith(prefix)}
    set_layer_versions(child, {layer.removeprefix(prefix)[:-1]: version for layer, version in inside.items()})
    return child


def _below(ignore: Sequence[str], prefix: str) -> list[str]:
    """The user may spell a key as the file does or as the model does."""
    return [glob.removeprefix(prefix) for glob in ignore]


def _plan(model: nn.Module, state: Mapping[str, Any], path: str, ignore: Sequence[str]) -> LoadPlan:
    return plan_load(model, pretrained.with_models_names(state, model), path, Allowance(ignore))


def _load(model: nn.Module, plan: LoadPlan, path: str, ignore: Sequence[str]) -> None:
    own = model.state_dict()
    if ignore and own and not plan.mismatch and own.keys().isdisjoint(plan.state):
        raise CheckpointError(
            f"{path} has no key in common with {type(model).__name__}, so nothing was loaded.",
            "load it without ignore= to see how they differ.",
        )
    load_weights(model, plan, path)


def _announce(model: nn.Module, prefix: str, state: Mapping[str, Any], path: str) -> None:
    others = [key for key in state if not key.startswith(prefix)]
    left_out = f", and left out {format_names(others)}" if others else ""
    echo(printable(f'load_model: filled {type(model).__name__} from the keys under "{prefix}" in {path}{left_out}.'))


def _quoted(prefixes: Sequence[str]) -> str:
    return format_names((f'"{prefix}"' for prefix in prefixes), most=10)


def _several_fit(model: nn.Module, prefixes: Sequence[str], path: str) -> CheckpointError:
    others = json.dumps([f"{prefix}*" for prefix in prefixes[1:10]], ensure_ascii=False)
    return CheckpointError(
        f"{path} has weights that fit {type(model).__name__} under each of the prefixes {_quoted(prefixes)}, "
        "so nothing was loaded.",
        f'choose one by ignoring the others: ignore={others} loads "{prefixes[0]}".',
    )


def _raise_for_closest(model: nn.Module, plans: Mapping[str, LoadPlan], path: str) -> None:
    """Under the wrong prefix every key differs. Only the differences of the closest child tell the user something."""
    prefixes = sorted(plans, key=lambda prefix: len(plans[prefix].mismatch))
    try:
        load_weights(model, plans[prefixes[0]], path)
    except MismatchError as error:
        found = f"  The file has such keys under the prefix {_quoted(prefixes)}."
        details = [f'{found} Below, "{prefixes[0]}" is left out of its keys.', *error.details]
        raise MismatchError(error.cause, error.fix, details) from None
