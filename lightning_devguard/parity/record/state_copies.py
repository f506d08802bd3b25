"""Copies of a live model's unsaved state, within a byte budget."""

import contextlib
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_devguard.parity.record.pickling import ModelReferences, Pickled, code_references, dumps
from lightning_devguard.state import modules, tree
from lightning_devguard.state.sketches import Sketch, Sketcher, dense_tensors
from lightning_devguard.state.unsaved import SHARED_PLACES, StateKey, is_immutable, unsaved_state

SHARED_BYTES = 4 << 20  # a larger global or class variable is taken for a dataset
_SMALL_BYTES = 64 << 10
_MOST_SKETCHES = 256


@dataclass(frozen=True)
class Uncopied:
    """Stands for a value that was too large to copy. If it is made of tensors, `sketches` describes them."""

    sketches: dict[str, Sketch] | None


class OrderedSet(set[Any]):
    """A set that is iterated in the order that it had in the live process."""

    def __init__(self, items: Sequence[Any]) -> None:
        super().__init__(items)
        self.order = list(items)

    def __iter__(self) -> Iterator[Any]:
        known = [item for item in self.order if item in self]
        return iter([*known, *self.difference(known)])


def _tensors_of(leaf: Any) -> list[tuple[str, Tensor]]:
    if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf" and leaf.flags.writeable:
        return [("", torch.from_numpy(np.ascontiguousarray(leaf)))]
    if isinstance(leaf, nn.Module):
        return dense_tensors(modules.stored_tensors(leaf))
    return dense_tensors(leaf) if isinstance(leaf, Tensor) else []


def tensors_in(value: Any) -> dict[str, Tensor] | None:
    """The tensors, numeric arrays and layers' weights in `value`, sharing its memory. None if it is too intricate."""
    contents = tree.walk(value, "")
    found = {path + suffix: tensor for path, leaf in contents.leaves for suffix, tensor in _tensors_of(leaf)}
    if contents.skipped or any(map(modules.is_freed, found.values())):
        return None
    return found or None


def sketch_value(value: Any) -> dict[str, Sketch] | None:
    """Sketches of the tensors in `value`. Neighbours share one if there are very many."""
    if (tensors := tensors_in(value)) is None:
        return None
    sketcher: Sketcher[str] = Sketcher(_MOST_SKETCHES)
    paths = list(tensors)
    together = math.ceil(len(tensors) / _MOST_SKETCHES)
    for index, tensor in enumerate(tensors.values()):
        sketcher.add(paths[index - index % together], tensor)
    return sketcher.sketches()


def copied_bytes(copies: Mapping[StateKey, Any]) -> int:
    """About what these copies take in a file."""
    pickles = {id(value): value for value in copies.values() if isinstance(value, Pickled)}
    sketches = sum(len(value.sketches or ()) for value in copies.values() if isinstance(value, Uncopied))
    return 100 * len(copies) + 8192 * sketches + sum(value.nbytes for value in pickles.values())


class StateCopier:
    """Copies one model's unsaved state again and again. `definitions` is the code that the worker already has."""

    def __init__(self, model: nn.Module, definitions: Sequence[Any] = ()) -> None:
        self._model = model
        self._definitions = definitions
        # A layer's attributes have keys of their own, so the layer itself is copied once.
        self._layers: dict[StateKey, tuple[nn.Module, Any]] = {}

    def copy(self, limit: float) -> dict[StateKey, Any]:
        """Each value as itself if it is immutable, else as `Pickled`, else as `Uncopied`; `limit` bytes in all."""
        state = unsaved_state(self._model)
        mutable = {key: value for key, value in state.items() if not is_immutable(value)}
        values = {key: value for key, value in mutable.items() if key.place != "layer"}
        pickles = self._pickles(values, limit)
        for key, value in mutable.items():
            if key.place == "layer":
                state[key] = self._layer(key, value)
            elif id(value) in pickles:
                state[key] = pickles[id(value)]
            else:
                state[key] = Uncopied(None if key.place in SHARED_PLACES else sketch_value(value))
        return state

    def _pickles(self, values: Mapping[StateKey, Any], limit: float) -> dict[int, Pickled]:
        """The values that fit, by their id. Small ones go first, so that one large value cannot crowd them out."""
        references = ModelReferences(self._model, self._definitions)
        pickles: dict[int, Pickled] = {}
        for most in (_SMALL_BYTES, limit):
            for key, value in values.items():
                room = min(most, limit, SHARED_BYTES if key.place in SHARED_PLACES else limit)
                if id(value) not in pickles and (copy := _try_copy(value, references, room)) is not None:
                    pickles[id(value)] = copy
                    limit -= copy.nbytes
        return pickles

    def _layer(self, key: StateKey, layer: nn.Module) -> Any:
        if key not in self._layers or self._layers[key][0] is not layer:
            copy = _try_copy(layer, code_references(self._definitions), _SMALL_BYTES)
            self._layers[key] = layer, copy or Uncopied(None)
        return self._layers[key][1]


def _try_copy(value: Any, references: Mapping[int, Hashable], limit: float) -> Pickled | None:
    with contextlib.suppress(Exception):  # too large or unpicklable; the check says what it had to leave out
        return dumps(OrderedSet(list(value)) if type(value) in (set, frozenset) else value, references, limit)
    return None
