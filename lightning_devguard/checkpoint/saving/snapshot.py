"""A checkpoint taken apart as `torch.save` does it: one pickle, and the storages that it refers to.

Pickling is the copy. It fixes every container, array and object as it is now, keeps whatever is shared shared, and
runs no constructor of the user's. Only tensor data remains to be copied, as plain bytes, whatever the kind of tensor.
"""

import io
import pickle
import types
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, TypedStorage, UntypedStorage

from lightning_devguard.state.memory import available_bytes

_PROTOCOL = torch.serialization.DEFAULT_PROTOCOL
_TOLERATED_WASTE = 2**20


@dataclass(frozen=True)
class Snapshot:
    """`pickled` says "cpu" throughout and refers to `storages` by position. `imports` are its classes and functions."""

    pickled: bytes
    storages: list[UntypedStorage]
    imports: frozenset[int]

    @property
    def nbytes(self) -> int:
        return len(self.pickled) + sum(storage.nbytes() for storage in self.storages)


class _Source(NamedTuple):
    """A storage read as one dtype. `torch.load` gives each record a single dtype."""

    storage: int
    dtype: torch.dtype


class _View(NamedTuple):
    source: _Source
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def end(self) -> int:
        return self.offset + 1 + sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))


def take_snapshot(value: Any) -> Snapshot:
    """Pickle `value` for the CPU without touching it. The storages are still the live ones."""
    pickler = _Pickler(value, {})
    if cut_out := _cut_out_small_views(pickler):
        pickler = _Pickler(value, cut_out)
    return Snapshot(pickler.output.getvalue(), pickler.storages, frozenset(pickler.imports))


class _Pickler(pickle.Pickler):
    """Writes torch's `data.pkl`. The public accessors of TypedStorage warn, and only `_cdata` identifies a storage."""

    def __init__(self, value: Any, replacements: dict[_View, Tensor]) -> None:
        self.output = io.BytesIO()
        super().__init__(self.output, _PROTOCOL)
        self.storages: list[UntypedStorage] = []
        self.imports: set[int] = set()
        self.uses: dict[_Source, int] = defaultdict(int)
        self.views: dict[_Source, list[Tensor]] = defaultdict(list)
        self._positions: dict[_Source, int] = {}
        self._replacements = replacements
        self._fixed_devices: list[torch.device] = []
        self.dump(value)

    def persistent_id(self, value: Any) -> tuple[Any, ...] | None:
        if isinstance(value, TypedStorage):
            storage, dtype, count = value._untyped_storage, value.dtype, value._size()
            kind = getattr(torch, value._pickle_storage_type())
        elif isinstance(value, UntypedStorage):
            storage, dtype, count, kind = value, torch.uint8, value.nbytes(), UntypedStorage
        else:
            return None
        source = _Source(storage._cdata, dtype)
        if source not in self._positions:
            self._positions[source] = len(self.storages)
            self.storages.append(storage)
        self.uses[source] += 1
        return "storage", kind, str(self._positions[source]), "cpu", count

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, (type, types.FunctionType, types.BuiltinFunctionType)):
            self.imports.add(id(value))
        elif isinstance(value, torch.device):
            if value.type not in ("cpu", "meta") and not any(value is fixed for fixed in self._fixed_devices):
                return torch.device, ("cpu",)
        elif isinstance(value, torch.Generator):
            # A generator's state fits its own kind of device only.
            recipe: Any = value.__reduce__()
            self._fixed_devices.extend(recipe[1])
            return recipe
        elif view := _view_of(value):
            self.views[view.source].append(value)
            if view in self._replacements:
                return self._replacements[view].detach().requires_grad_(value.requires_grad).__reduce_ex__(_PROTOCOL)
        return NotImplemented


def _view_of(value: Any) -> _View | None:
    """Where an ordinary dense tensor lies in its storage. A Parameter is pickled by way of such a tensor."""
    if type(value) is not Tensor or value.layout != torch.strided or vars(value) or not value.numel():
        return None
    if value.is_quantized or value.is_nested or value.is_meta or value.is_conj() or value.is_neg():
        return None
    source = _Source(value.untyped_storage()._cdata, value.dtype)
    return _View(source, int(value.storage_offset()), tuple(value.shape), value.stride())


def _cut_out_small_views(pickler: _Pickler) -> dict[_View, Tensor]:
    """Host copies of the tensors that use less than half of a large storage, all of which would be saved otherwise."""
    copies = {}
    for source, tensors in pickler.views.items():
        first = tensors[0]
        stored = first.untyped_storage().nbytes()
        if stored - first.nbytes < _TOLERATED_WASTE or pickler.uses[source] != len(tensors):
            continue
        views = {view for tensor in tensors if (view := _view_of(tensor))}
        start, end = min(view.offset for view in views), max(view.end for view in views)
        alone_with_gaps = len(views) == 1 and first.numel() < end - start
        part = first.detach() if alone_with_gaps else first.detach().as_strided((end - start,), (1,), start)
        if 2 * part.nbytes < min(stored, available_bytes() // 2):
            part = part.to("cpu", copy=True)
            for view in views:
                copies[view] = (
                    part if alone_with_gaps else part.as_strided(view.shape, view.strides, view.offset - start)
                )
    return copies
