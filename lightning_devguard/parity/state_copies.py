"""The record of a live model's state: digests of its saved tensors, and copies of all the rest."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from lightning_devguard.parity.serialization import NullObject, Pickled, pack
from lightning_devguard.state import modules
from lightning_devguard.state.checksums import TensorChecksum
from lightning_devguard.state.unsaved import StateKey, slots

Resolver = Callable[[Any], Any]
_SLOT_BYTES = 64 << 20
_GLOBAL_BYTES = 4 << 20  # a large global is a dataset
_TOTAL_BYTES = 256 << 20
_PLAIN = (bool, int, float, str, type(None))


@dataclass(frozen=True)
class ModelState:
    """A value in `slots` is a Parcel unless it is a plain scalar. `uncopied` slots were too large or unpicklable.

    `at_start` has the slots as the validation found them, which tells state that it carries from state that was lost.
    """

    digests: dict[str, TensorChecksum]
    trainable: frozenset[str]
    slots: dict[StateKey, Any]
    uncopied: list[StateKey]
    modes: dict[str, bool]
    device: str
    dtype: torch.dtype
    at_start: dict[StateKey, Any] = field(default_factory=dict)


class OrderedSet(set[Any]):
    """A set that is iterated in the order that it had in the live process."""

    def __init__(self, items: Sequence[Any]) -> None:
        super().__init__(items)
        self.order = list(items)

    def __iter__(self) -> Iterator[Any]:
        known = [item for item in self.order if item in self]
        return iter([*known, *self.difference(known)])


def code_references(definitions: Sequence[Any]) -> dict[int, Hashable]:
    return {id(item): ("definition", index) for index, item in enumerate(definitions)}


def references(model: nn.Module, definitions: Sequence[Any] = ()) -> dict[int, Hashable]:
    """Keys for what the other side has its own version of: the layers, their saved tensors, and shipped code."""
    found = code_references(definitions)
    for name, module in model.named_modules():
        path = modules.plain_name(name)
        found[id(module)] = ("layer", path)
        found |= {id(p): ("tensor", (path, key)) for key, p in module.named_parameters(recurse=False)}
    return found


def resolver(model: nn.Module, definitions: Sequence[Any] = ()) -> Resolver:
    """Looks up the keys of `references` in another model."""
    layers = modules.layers(model)

    def resolve(reference: tuple[str, Any]) -> Any:
        kind, key = reference
        if kind == "definition":
            return definitions[key]
        return layers.get(key, NullObject()) if kind == "layer" else getattr(layers.get(key[0]), key[1], NullObject())

    return resolve


def copy_slots(model: nn.Module, definitions: Sequence[Any] = ()) -> tuple[dict[StateKey, Any], list[StateKey]]:
    """A copy of each slot's value, and the slots that could not be copied."""
    known = references(model, definitions)
    code = code_references(definitions)
    copies: dict[StateKey, Any] = {}
    uncopied, room = [], _TOTAL_BYTES
    for slot, value in slots(model).items():
        if type(value) in _PLAIN:
            copies[slot] = value
            continue
        if type(value) in (set, frozenset):
            value = OrderedSet(list(value))
        limit = _GLOBAL_BYTES if slot.place == "global" else _SLOT_BYTES
        try:
            parcel: Pickled = pack(value, code if slot.place == "layer" else known, min(limit, room))
        except Exception:
            uncopied.append(slot)
        else:
            copies[slot], room = parcel, room - parcel.nbytes
    return copies, uncopied


def record_state(
    model: nn.Module,
    digests: dict[str, TensorChecksum],
    modes: dict[str, bool],
    device: torch.device,
    definitions: Sequence[Any] = (),
) -> ModelState:
    copies, uncopied = copy_slots(model, definitions)
    parameters = model.named_parameters(remove_duplicate=False)
    trainable = frozenset(modules.plain_name(name) for name, parameter in parameters if parameter.requires_grad)
    return ModelState(digests, trainable, copies, uncopied, modes, str(device), modules.float_dtype(model))
