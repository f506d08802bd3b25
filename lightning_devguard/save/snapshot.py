"""`torch.save` in two steps: take a checkpoint apart into a pickle and its storages, and later write the archive.

Pickling is the copy. It fixes every container, array and object as it is now, keeps whatever is shared shared, and
runs no constructor of the user's. Only tensor data remains to be copied, as plain bytes, whatever the kind of tensor.

Torch takes about 35 microseconds to pickle a tensor. So for an ordinary dense one the pickle gets a placeholder where
its arguments belong, and `Snapshot.pickled` fills those in later, while training goes on.
"""

import functools
import io
import pickle
import sys
import threading
import types
import uuid
from collections import OrderedDict, defaultdict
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
# What the pickle says for them. Random, so that no data holds it. A number, since a string would be memoised.
_PLACEHOLDER = uuid.uuid4().int
_NEVER_STORAGES = frozenset({str, int, tuple, dict, Tensor, types.FunctionType})  # a short cut for the commonest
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
    pickler = _Pickler(output := io.BytesIO())
    pickler.dump(value)
    for position, tensors in pickler.in_large_storage.items():
        if position not in pickler.needed_whole:
            pickler.cut_out(position, tensors)
    imports = frozenset(pickler.imports)
    return Snapshot(output.getvalue(), pickler.positions, pickler.layouts, pickler.storages, pickler.sizes, imports)


class _Pickler(pickle.Pickler):
    """The public accessors of TypedStorage warn, and only `_cdata` identifies a storage."""

    def __init__(self, output: io.BytesIO) -> None:
        super().__init__(output, _PROTOCOL)
        self.positions: list[int] = []
        self.layouts: list[_Layout] = []
        self.storages: list[UntypedStorage] = []
        self.sizes: list[int] = []
        self.imports: set[int] = set()
        self.in_large_storage: dict[int, dict[int, Tensor]] = defaultdict(dict)  # by position, then by placeholder
        self.needed_whole: set[int] = set()
        self._seen: dict[torch.dtype, dict[int, int]] = defaultdict(dict)  # `torch.load` gives a storage one dtype
        self._distinct: dict[_Layout, _Layout] = {}
        self._fixed_devices: list[torch.device] = []

    def persistent_id(self, value: Any) -> Any:
        if type(value) in _NEVER_STORAGES:
            return _PLACEHOLDER if value is _ARGUMENTS_TO_COME else None
        if isinstance(value, TypedStorage):
            storage, dtype, count = value._untyped_storage, value.dtype, value._size()
            kind = getattr(torch, value._pickle_storage_type())
        elif isinstance(value, UntypedStorage):
            storage, dtype, count, kind = value, torch.uint8, value.nbytes(), UntypedStorage
        else:
            return None
        self.needed_whole.add(position := self._position(storage, dtype))
        return "storage", kind, str(position), "cpu", count

    def reducer_override(self, value: Any) -> Any:
        if type(value) is Tensor:
            return self._reduce_tensor(value)
        if isinstance(value, (type, types.FunctionType, types.BuiltinFunctionType)):
            self.imports.add(id(value))
        elif isinstance(value, torch.device):
            if value.type not in ("cpu", "meta") and not any(value is fixed for fixed in self._fixed_devices):
                return torch.device, ("cpu",)
        elif isinstance(value, torch.Generator):
            # A generator's state fits its own kind of device only.
            reduced: Any = value.__reduce__()
            self._fixed_devices.extend(reduced[1])
            return reduced
        return NotImplemented

    def _reduce_tensor(self, tensor: Tensor) -> Any:
        """Note an ordinary dense tensor, and leave any other to torch. A Parameter is pickled by way of a tensor."""
        dtype = tensor.dtype
        if dtype not in STORAGE_CLASSES or tensor.layout is not torch.strided or tensor.__dict__:
            return NotImplemented
        if tensor.is_nested or tensor.is_meta or tensor.is_neg() or (dtype.is_complex and tensor.is_conj()):
            return NotImplemented
        position = self._position(tensor.untyped_storage(), dtype)
        if self.sizes[position] > _TOLERATED_WASTE:
            self.in_large_storage[position][len(self.layouts)] = tensor
        layout: Any = dtype, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.requires_grad
        self.positions.append(position)
        # Equal layouts are kept once, since thousands of new tuples would set off the garbage collector.
        self.layouts.append(self._distinct.setdefault(layout, layout))
        return tensor_rebuilder(), _ARGUMENTS_TO_COME

    def _position(self, storage: UntypedStorage, dtype: torch.dtype) -> int:
        position = self._seen[dtype].setdefault(storage_identity(storage), count := len(self.storages))
        if position == count:
            self.storages.append(storage)
            self.sizes.append(storage.nbytes())
        return position

    def cut_out(self, position: int, tensors: dict[int, Tensor]) -> None:
        """Swap a storage for a host copy of the part that `tensors` use, if that is less than half of it."""
        first, stored = next(iter(tensors.values())), self.sizes[position]
        if stored - first.nbytes < _TOLERATED_WASTE or not all(tensor.numel() for tensor in tensors.values()):
            return
        layouts = {self.layouts[index][1:4] for index in tensors}
        start, end = min(offset for offset, _, _ in layouts), max(_end(*layout) for layout in layouts)
        alone_with_gaps = len(layouts) == 1 and first.numel() < end - start
        part = first.detach() if alone_with_gaps else first.detach().as_strided((end - start,), (1,), start)
        if 2 * part.nbytes < min(stored, available_bytes() // 2):
            part = part.to("cpu", copy=True)
            self.storages[position], self.sizes[position] = part.untyped_storage(), part.nbytes
            for index in tensors:
                dtype, offset, shape, strides, requires_grad = self.layouts[index]
                strides = part.stride() if alone_with_gaps else strides
                self.layouts[index] = dtype, offset - start, shape, strides, requires_grad


def _end(offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    return offset + 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))


def write_archive(snapshot: Snapshot, file: IO[bytes], cancelled: threading.Event | None = None) -> None:
    """Stream `snapshot` to `file`, always with checksums. Storages on a device come to the host one at a time."""
    sink, pickled = _Sink(file, cancelled), snapshot.pickled()
    # Torch makes five writes a record. Gathered, they run no Python, which would take the GIL from training.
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
