"""Unsaved state: every place outside `state_dict` where a model can keep something that decides its output."""

import enum
import functools
import types
from collections.abc import Collection, Mapping, MutableMapping
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torchmetrics import Metric, MetricCollection

from lightning_devguard.compat.fsdp import flattened_parameters
from lightning_devguard.compat.lightning import HPARAMS_ATTRIBUTE, RUN_ATTRIBUTES, has_compiled_steps
from lightning_devguard.compat.torch import (
    BUFFERS,
    CHILDREN,
    FORWARD_HOOKS,
    MODULE_ATTRIBUTES,
    PARAMETERS,
    UNSAVED_BUFFERS,
)
from lightning_devguard.state import modules
from lightning_devguard.state.rng import GENERATORS
from lightning_devguard.state.shared_variables import Variable, shared_variables

SHARED_PLACES = ("global", "class", "closure")
_NUMBERS = frozenset({bool, int, float, type(None)})
_SCALARS = _NUMBERS | {str}
_SHORT = 1024
_BOOKKEEPING = MODULE_ATTRIBUTES | RUN_ATTRIBUTES
_NOT_STATE = (*GENERATORS, Dataset, DataLoader, torch.optim.Optimizer, types.ModuleType)


class _Missing(enum.Enum):
    MISSING = enum.auto()


MISSING = _Missing.MISSING  # the value under a key that a model does not have


class StateKey(NamedTuple):
    """One place of unsaved state.

    Attributes:
        place: "attribute", "buffer", "layer" (one without weights), "hook", "mode", or one of `SHARED_PLACES`.
        owner: The layer's path. For a shared variable, the name of its Python module, class or function.
    """

    place: str
    owner: str
    name: str

    @property
    def path(self) -> str:
        """The name in the user's own code."""
        if self.place in ("hook", "mode"):
            return self.owner or "the model"
        if self.place in ("global", "closure"):
            return self.name
        return modules.join(self.owner, "hparams" if self.name == HPARAMS_ATTRIBUTE else self.name)


def is_immutable(value: Any) -> bool:
    """Whether `value` is a scalar or a short string or tuple, and so is its own copy. A long one needs a budget."""
    if type(value) in _NUMBERS:
        return True
    if type(value) is tuple:
        return len(value) <= _SHORT and _SCALARS.issuperset(map(type, value))
    return type(value) is str and len(value) <= _SHORT


_key = functools.lru_cache(maxsize=1 << 17)(StateKey)  # a model's keys are made several times in each epoch


def _has_no_weights(module: nn.Module, flattened: Collection[int]) -> bool:
    """`flattened` has the ids of the layers whose parameters FSDP keeps."""
    for parameter in getattr(module, PARAMETERS).values():
        if parameter is not None:
            return False
    unsaved = getattr(module, UNSAVED_BUFFERS, ())
    saved = (buffer for name, buffer in getattr(module, BUFFERS).items() if name not in unsaved)
    if id(module) in flattened or any(buffer is not None for buffer in saved):
        return False
    return all(child is None or _has_no_weights(child, flattened) for child in getattr(module, CHILDREN).values())


@functools.lru_cache(maxsize=1024)
def _state_names(cls: type, names: tuple[str, ...]) -> list[str]:
    """Those of a layer's attributes that may be state. Torch's and torchmetrics' private ones are caches."""
    is_metric = issubclass(cls, (Metric, MetricCollection))
    private_is_cache = is_metric or modules.is_torch_code(cls)
    skipped = _BOOKKEEPING | ({"update", "compute", "sync_on_compute"} if is_metric else set())
    return [name for name in names if name not in skipped and not (private_is_cache and name.startswith("_"))]


def _is_state(layer: nn.Module, name: str, value: Any) -> bool:
    return not (
        isinstance(value, _NOT_STATE)
        or (isinstance(layer, Metric) and name in layer.metric_state)  # it starts afresh in each validation
        or f"{name}_orig" in getattr(layer, PARAMETERS)  # pruning computes this weight before each call
        or getattr(value, "__func__", MISSING) is getattr(type(layer), name, None)  # DDP leaves the own method behind
    )


def _add_values(found: dict[StateKey, Any], path: str, layer: nn.Module, parameters: Collection[str]) -> None:
    """The layer's attributes but those that stand for `parameters`, and its unsaved buffers."""
    state = modules.own_state(layer) if has_compiled_steps(vars(layer)) else vars(layer)
    cls: Any = type(layer)
    for name in _state_names(cls, tuple(state)):
        value = state[name]
        if is_immutable(value) or (name not in parameters and _is_state(layer, name, value)):
            found[_key("attribute", path, name)] = value
    for name in sorted(state[UNSAVED_BUFFERS]):
        found[_key("buffer", path, name)] = state[BUFFERS].get(name)


def _add_code(found: dict[StateKey, Any], path: str, layer: nn.Module, flattened: Collection[int]) -> None:
    """The layer's children that have no weights, and the user's hooks on it."""
    state = vars(layer)
    for name, child in state[CHILDREN].items():
        if child is not None and _has_no_weights(child, flattened) and not modules.is_torchmetric(layer):
            found[_key("layer", path, name)] = modules.unwrap_module(child)
    for name in FORWARD_HOOKS:
        if state[name] and (hooks := _users_hooks(state[name])):
            found[_key("hook", path, name)] = list(hooks.values())


def _users_hooks(table: Mapping[Any, Any]) -> dict[Any, Any]:
    return {key: hook for key, hook in table.items() if not modules.is_torch_code(hook)}


def _shared(layers: Mapping[str, nn.Module]) -> dict[StateKey, Variable]:
    variables = [one for one in shared_variables(layers.values()) if not isinstance(one.get(), _NOT_STATE)]
    return {StateKey(one.place, one.owner, one.name): one for one in variables}


def unsaved_state(model: nn.Module) -> dict[StateKey, Any]:
    """The present value in each place of unsaved state. A layer comes before what it holds."""
    found: dict[StateKey, Any] = {}
    layers = modules.layers(model)
    flattened = flattened_parameters(layers.values())
    for path, layer in layers.items():
        if not issubclass(type(layer), torch.jit.ScriptModule):
            _add_values(found, path, layer, flattened.get(id(layer), ()))
            _add_code(found, path, layer, flattened)
    return found | {key: variable.get() for key, variable in _shared(layers).items()}


def _set_hooks(table: MutableMapping[Any, Any], hooks: Any) -> None:
    for key in _users_hooks(table):
        del table[key]
    table.update({-1 - index: hook for index, hook in enumerate(() if hooks is MISSING else hooks)})


def _replace_contents(old: Any, new: Any) -> bool:
    """Give a container its new contents in place, if it is one, so that a hook that fills it stays connected."""
    if type(old) is not type(new) or old is new:
        return False
    if type(old) is list:
        old[:] = new
        return True
    if type(old) is dict:
        old.clear()
        old.update(new)
        return True
    is_plain_object = hasattr(old, "__dict__") and type(old).__new__ is object.__new__ and not callable(old)
    return is_plain_object and not isinstance(old, Mapping) and _replace_contents(vars(old), vars(new))


def _set_on_layer(state: dict[str, Any], key: StateKey, value: Any) -> None:
    # `setattr` would register a stray layer or refuse a change of kind, so write where torch itself keeps each kind.
    home = {"buffer": state[BUFFERS], "layer": state[CHILDREN]}.get(key.place, state)
    if value is MISSING:
        home.pop(key.name, None)
    elif key.place != "attribute" or not _replace_contents(state.get(key.name), value):
        for other in (state, state[BUFFERS], state[CHILDREN]):
            if other is not home:
                other.pop(key.name, None)
        home[key.name] = value
        if key.place == "buffer":
            state[UNSAVED_BUFFERS].add(key.name)


def set_unsaved(model: nn.Module, key: StateKey, value: Any) -> None:
    """Give `model` this value, in place of whatever it keeps under that name. `MISSING` removes it."""
    layers = modules.layers(model)
    if key.place in SHARED_PLACES:
        if (variable := _shared(layers).get(key)) is not None and value is not MISSING:
            variable.set(value)
    elif (layer := layers.get(key.owner)) is not None:
        if key.place == "hook":
            _set_hooks(vars(layer)[key.name], value)
        else:
            _set_on_layer(vars(layer), key, value)
