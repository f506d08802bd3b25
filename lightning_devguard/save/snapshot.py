"""`torch.save` in two steps: take a checkpoint apart into a pickle and its storages, and later write the archive.

Pickling is the copy. It fixes every container, array and object as it is now, keeps whatever is shared shared, and
runs no constructor of the user's. Only tensor data remains to be copied, as plain bytes, whatever the kind of tensor.

Torch takes about 35 microseconds to pickle a tensor. So for an ordinary dense one the pickle gets a placeholder where
its arguments belong, and `Snapshot.pickled` fills those in later, while training goes on.
"""

import functools
import io
import operator
import pickle
import sys
import threading
import types
import uuid
from collections import OrderedDict, defaultdict
from collections.abc import Collection, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass
from typing import IO, Any

import torch
from torch import Tensor, TypedStorage, UntypedStorage

from lightning_devguard.compat.serialization import STORAGE_CLASSES, storage_identity, tensor_rebuilder, zip_writer
from lightning_devguard.state.memory import available_bytes

_PROTOCOL = torch.serialization.DEFAULT_PROTOCOL
_CHUNK = 2**24
_TOLERATED_WASTE = 2**20
_ARGUMENTS_TO_COME = (object(),)
# It stands for them in the pickle. It is random, so that no data holds it, and a number, which is never memoised.
_PLACEHOLDER = uuid.uuid4().int
_NEVER_STORAGES = frozenset({str, int, tuple, dict, Tensor, types.FunctionType})  # a short cut for the commonest
# What an ordinary dense tensor has. Torch itself pickles any other.
_traits = operator.attrgetter("layout", "is_nested", "is_meta", "__dict__")
_ORDINARY: tuple[Any, ...] = (torch.strided, False, False, {})
# How a dense tensor reads its storage: dtype, offset, shape, strides and `requires_grad`.
_Layout = tuple[torch.dtype, int, tuple[int, ...], tuple[int, ...], bool]


@dataclass(frozen=True)
class Snapshot:
    """`outline` is the pickle with its placeholders. `imports` are the ids of its classes and functions."""

    outline: bytes
    positions: list[int]  # in `storages`, for each placeholder
    layouts: list[_Layout]  # for each placeholder
    storages: list[UntypedStorage]
    sizes: list[int]
    imports: frozenset[int]

    @property
    def nbytes(self) -> int:
        return len(self.outline) + sum(self.sizes)

    def pickled(self) -> bytes:
        """Torch's `data.pkl`. It says "cpu" throughout and refers to `storages` by position."""
        first, *rest = self.outline.split(_opcodes(_PLACEHOLDER) + pickle.BINPERSID)
        parts = [first]
        for position, layout, following in zip(self.positions, self.layouts, rest, strict=True):
            before, after = _arguments(layout, self.sizes[position])
            key = b"%d" % position
            parts += before, pickle.BINUNICODE, len(key).to_bytes(4, "little"), key, after, following
        return b"".join(parts)


@functools.lru_cache(maxsize=2**14)
def _arguments(layout: _Layout, stored: int) -> tuple[bytes, bytes]:
    """The pickled arguments that rebuild a tensor, up to and from the key of its storage of `stored` bytes."""
    dtype, offset, shape, strides, requires_grad = layout
    before = 2 * pickle.MARK + _opcodes("storage", STORAGE_CLASSES[dtype])
    after = _opcodes("cpu", stored // dtype.itemsize) + pickle.TUPLE + pickle.BINPERSID
    return before, after + _opcodes(offset, tuple(shape), strides, requires_grad, OrderedDict()) + pickle.TUPLE


def _opcodes(*values: Any) -> bytes:
    """What pushes `values` onto an unpickler's stack. It uses no memo, so it fits anywhere in another pickle."""
    opcodes = b""
    for value in values:
        pickler = pickle.Pickler(output := io.BytesIO(), _PROTOCOL)
        pickler.fast = True
        pickler.dump(value)
        opcodes += output.getvalue()[2:-1]  # less the protocol's number and the stop
    return opcodes


def take_snapshot(value: Any) -> Snapshot:
    """Pickle `value` for the CPU without touching it. The storages are still the live ones."""
    output = io.BytesIO()
    pickler = _Pickler(output)
    pickler.dump(value)
    pickler.place_tensors()
    storages = pickler.storages
    sizes = list(map(UntypedStorage.nbytes, storages))
    layouts = _layouts(pickler.tensors)
    # A small view of a large storage would bring all of that into the file.
    views: dict[int, list[int]] = defaultdict(list)
    for index, position in enumerate(pickler.positions):
        if sizes[position] > _TOLERATED_WASTE and position not in pickler.needed_whole:
            views[position].append(index)
    for position, indices in views.items():
        if cut := _cut_out([pickler.tensors[index] for index in indices], sizes[position]):
            storages[position], new_layouts = cut
            sizes[position] = storages[position].nbytes()
            for index, layout in zip(indices, new_layouts, strict=True):
                layouts[index] = layout
    return Snapshot(output.getvalue(), pickler.positions, layouts, storages, sizes, frozenset(pickler.imports))


def _layouts(tensors: Sequence[Tensor]) -> list[_Layout]:
    # Equal layouts are kept once, since thousands of new tuples would set off the garbage collector.
    distinct: dict[Any, _Layout] = {}
    layouts: Any = ((one.dtype, one.storage_offset(), one.shape, one.stride(), one.requires_grad) for one in tensors)
    return [distinct.setdefault(layout, layout) for layout in layouts]


class _Pickler(pickle.Pickler):
    """The public accessors of TypedStorage warn, so private ones are used.

    Attributes:
        tensors: The ordinary dense tensors, one for each placeholder. `positions` are those of their storages.
        needed_whole: The positions of the storages that the pickle refers to by itself.
    """

    def __init__(self, output: io.BytesIO) -> None:
        super().__init__(output, _PROTOCOL)
        self.tensors: list[Tensor] = []
        self.positions: list[int] = []
        self.storages: list[UntypedStorage] = []
        self.imports: set[int] = set()
        self.needed_whole: set[int] = set()
        self._seen: dict[torch.dtype, dict[int, int]] = defaultdict(dict)  # `torch.load` gives a storage one dtype
        self._fixed_devices: list[torch.device] = []
        self._reduced_tensor = (tensor_rebuilder(), _ARGUMENTS_TO_COME)

    def persistent_id(self, value: Any) -> Any:
        if type(value) in _NEVER_STORAGES:
            return _PLACEHOLDER if value is _ARGUMENTS_TO_COME else None
        if isinstance(value, TypedStorage):
            kind = getattr(torch, value._pickle_storage_type())
            return "storage", kind, self._key(value._untyped_storage, value.dtype), "cpu", value._size()
        if isinstance(value, UntypedStorage):
            return "storage", UntypedStorage, self._key(value, torch.uint8), "cpu", value.nbytes()
        return None

    def reducer_override(self, value: Any) -> Any:
        # A Parameter is pickled by way of a tensor, and so comes here too.
        if type(value) is Tensor and value.dtype in STORAGE_CLASSES and _traits(value) == _ORDINARY:
            if value.is_neg() or value.is_conj():
                return NotImplemented
            self.tensors.append(value)
            return self._reduced_tensor
        if isinstance(value, (type, types.FunctionType, types.BuiltinFunctionType)):
            self.imports.add(id(value))
        elif isinstance(value, torch.device):
            return self._reduce_device(value)
        elif isinstance(value, torch.Generator):
            # A generator's state fits its own kind of device only.
            reduced: Any = value.__reduce__()
            self._fixed_devices.extend(reduced[1])
            return reduced
        return NotImplemented

    def place_tensors(self) -> None:
        """Give a position to the storage of each tensor that has none yet. In bulk this is much faster."""
        new = self.tensors[len(self.positions) :]
        self.positions += self._place([tensor.untyped_storage() for tensor in new], [tensor.dtype for tensor in new])

    def _reduce_device(self, device: torch.device) -> Any:
        if device.type in ("cpu", "meta") or any(device is fixed for fixed in self._fixed_devices):
            return NotImplemented
        return torch.device, ("cpu",)

    def _key(self, storage: UntypedStorage, dtype: torch.dtype) -> str:
        self.place_tensors()  # so that storages are numbered in the order in which they come, as torch does
        (position,) = self._place([storage], [dtype])
        self.needed_whole.add(position)
        return str(position)

    def _place(self, storages: list[UntypedStorage], dtypes: list[torch.dtype]) -> list[int]:
        known = self.storages
        seen = self._seen
        positions = []
        for storage, identity, dtype in zip(storages, map(storage_identity, storages), dtypes, strict=True):
            position = seen[dtype].setdefault(identity, len(known))
            if position == len(known):
                known.append(storage)
            positions.append(position)
        return positions


def _cut_out(views: Sequence[Tensor], stored: int) -> tuple[UntypedStorage, list[_Layout]] | None:
    """A host copy of the part of a storage that `views` use, and their layouts in it, if that is under half of it."""
    first = views[0].detach()
    if stored - first.nbytes < _TOLERATED_WASTE or not all(view.numel() for view in views):
        return None
    layouts = _layouts(views)
    places = {layout[1:4] for layout in layouts}  # offset, shape and strides
    start, length = _span(places)
    # A single view with gaps, such as a column, is copied without them.
    closes_gaps = len(places) == 1 and first.numel() < length
    part = first if closes_gaps else first.as_strided((length,), (1,), start)
    if 2 * part.nbytes >= min(stored, available_bytes() // 2):
        return None
    part = part.to("cpu", copy=True)
    moved = [
        (dtype, offset - start, shape, part.stride() if closes_gaps else strides, requires_grad)
        for dtype, offset, shape, strides, requires_grad in layouts
    ]
    return part.untyped_storage(), moved


def _span(places: Collection[tuple[int, tuple[int, ...], tuple[int, ...]]]) -> tuple[int, int]:
    """The start and the length of the shortest run of elements that holds all these views."""
    start = min(offset for offset, _, _ in places)
    last = max(offset + sum(map(operator.mul, shape, strides)) - sum(strides) for offset, shape, strides in places)
    return start, last + 1 - start


def write_archive(snapshot: Snapshot, file: IO[bytes], cancelled: threading.Event | None = None) -> None:
    """Stream `snapshot` to `file`, always with checksums. Storages on a device come to the host one at a time."""
    sink = _Sink(file, cancelled)
    pickled = snapshot.pickled()
    # Torch makes five writes for each record. The buffer joins them without Python, which would slow down training.
    with io.BufferedWriter(sink, 2**20) as buffered:
        archive = zip_writer(buffered)
        try:
            archive.write_record("data.pkl", pickled, len(pickled))
            archive.write_record("byteorder", sys.byteorder, len(sys.byteorder))
            for position, (storage, size) in enumerate(zip(snapshot.storages, snapshot.sizes, strict=False)):
                if sink.error:
                    break
                archive.write_record(f"data/{position}", storage.cpu(), size)
        finally:
            archive.write_end_of_file()
    if sink.error:
        raise sink.error


class _Sink(io.RawIOBase):
    """Keeps a file's error from torch's writer, which would replace it by "unexpected pos" or abort the process."""

    def __init__(self, file: IO[bytes], cancelled: threading.Event | None) -> None:
        self.error: Exception | None = None
        self._file = file
        self._cancelled = cancelled

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        data = data[:_CHUNK]  # a remote file buffers all that it is given at once
        try:
            if self._cancelled and self._cancelled.is_set():
                raise CancelledError
            if not self.error:
                self._file.write(data)
        except Exception as error:
            self.error = self.error or error
        return len(data)
