"""Every place outside `state_dict` where a model can keep something that decides its output."""

import types
from collections.abc import Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from lightning_devguard.compat.lightning import HPARAMS_ATTRIBUTE, RUN_ATTRIBUTES
from lightning_devguard.parity.clone import FORWARD_HOOKS, GENERATORS, is_torch_code
from lightning_devguard.parity.intercept import is_metric
from lightning_devguard.state import modules
from lightning_devguard.state.shared_variables import Variable, shared_variables

Place = Literal["attribute", "buffer", "layer", "hook", "global", "class", "mode"]
_BOOKKEEPING = frozenset(vars(nn.Module())) | RUN_ATTRIBUTES
_NOT_STATE = (*GENERATORS, Dataset, DataLoader, torch.optim.Optimizer, types.ModuleType)


class Missing:
    """The value of a slot that a model does not have."""


@dataclass(frozen=True)
class StateKey:
    """`owner` is a layer's path; for a global it is a Python module's name, and for a class variable the class's."""

    place: Place
    owner: str
    name: str

    @property
    def path(self) -> str:
        if self.place in ("hook", "mode"):
            return self.owner or "the model"
        if self.place == "global":
            return self.name
        return modules.join(self.owner, "hparams" if self.name == HPARAMS_ATTRIBUTE else self.name)


def _is_stateless(module: nn.Module) -> bool:
    return not modules.saved_tensors(module)


def _layer_slots(path: str, layer: nn.Module) -> Iterator[tuple[StateKey, Any]]:
    metric = is_metric(layer)
    # Torch's and torchmetrics' private attributes are caches, and a metric's state starts afresh in each validation.
    private_is_cache = metric or is_torch_code(type(layer))
    skipped = {*getattr(layer, "metric_state", ()), "update", "compute", "sync_on_compute"} if metric else set()
    skipped |= {name.removesuffix("_orig") for name, _ in layer.named_parameters(recurse=False)}
    for name, value in modules.own_state(layer).items():
        if name in _BOOKKEEPING or name in skipped or (private_is_cache and name.startswith("_")):
            continue
        is_own_method = getattr(value, "__func__", Missing) is getattr(type(layer), name, None)  # DDP leaves one behind
        if not isinstance(value, _NOT_STATE) and not is_own_method:
            yield StateKey("attribute", path, name), value
    for name in sorted(modules.unsaved_buffers(layer)):
        yield StateKey("buffer", path, name), getattr(layer, name, None)
    for name, child in layer.named_children():
        if not metric and _is_stateless(child):
            yield StateKey("layer", path, name), modules.unwrapped(child)
    for name in FORWARD_HOOKS:
        if hooks := [hook for hook in vars(layer).get(name, {}).values() if not is_torch_code(hook)]:
            yield StateKey("hook", path, name), hooks


def _outside_slots(model: nn.Module) -> dict[StateKey, Variable]:
    return {StateKey(one.place, one.owner, one.name): one for one in shared_variables(model)}


def slots(model: nn.Module) -> dict[StateKey, Any]:
    """Each slot of `model` with its present value."""
    found: dict[StateKey, Any] = {}
    for path, layer in modules.layers(model).items():
        if not isinstance(layer, torch.jit.ScriptModule):
            found.update(_layer_slots(path, layer))
    return found | {slot: variable.get() for slot, variable in _outside_slots(model).items()}


def _set_hooks(table: MutableMapping[Any, Any], hooks: Any) -> None:
    for key in [key for key, hook in table.items() if not is_torch_code(hook)]:
        del table[key]
    table.update({-1 - index: hook for index, hook in enumerate(() if hooks is Missing else hooks)})


def _refill(old: Any, new: Any) -> bool:
    """Give a container its new contents in place, if it is one, so that a hook that fills it stays connected."""
    if type(old) is not type(new) or old is new:
        return False
    if type(old) is list:
        old[:] = new
        return True
    is_plain_object = hasattr(old, "__dict__") and type(old).__new__ is object.__new__ and not callable(old)
    if type(old) is dict or (is_plain_object and not isinstance(old, Mapping)):
        old, new = (old, new) if type(old) is dict else (vars(old), vars(new))
        old.clear()
        old.update(new)
        return True
    return False


def put(model: nn.Module, slot: StateKey, value: Any) -> None:
    """Give `model` this value, in place of whatever it keeps under that name. `Missing` removes it."""
    if slot.place in ("global", "class"):
        if (variable := _outside_slots(model).get(slot)) is not None and value is not Missing:
            variable.set(value)
        return
    if (layer := modules.layers(model).get(slot.owner)) is None:
        return
    state = vars(layer)
    if slot.place == "hook":
        _set_hooks(state[slot.name], value)
        return
    # `setattr` would register a stray layer or refuse a change of kind, so write where torch itself keeps each kind.
    home = {"buffer": state["_buffers"], "layer": state["_modules"]}.get(slot.place, state)
    if value is Missing:
        home.pop(slot.name, None)
        return
    if slot.place == "attribute" and _refill(state.get(slot.name), value):
        return
    for other in (state, state["_buffers"], state["_modules"]):
        if other is not home:
            other.pop(slot.name, None)
    home[slot.name] = value
    if slot.place == "buffer":
        state["_non_persistent_buffers_set"].add(slot.name)
