"""Exact checksums of a model's tensors, and a quick way to see which of them have changed."""

import functools
import itertools
import operator
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_devguard.compat.torch import flatten_together
from lightning_devguard.state.sketches import pieces

_COLUMNS = 509  # a prime, so that moving whole rows of a weight changes the sums
_SMALL = 8192  # in elements, so that a tensor is sampled alike before and after a cast
_SAMPLED = 256
_TRANSFER_BYTES = 4 << 20
_PARTS_PER_TRANSFER = 1024
_QUANTIZED = (torch.qint8, torch.quint8, torch.qint32, torch.quint4x2)
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class TensorChecksum(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    crc: int

    def matches(self, tensor: Tensor, *, rounded: bool = False) -> bool:
        """Whether `tensor` holds exactly these values, in any dtype. With `rounded`, a cast to this one may round."""
        if tensor.dtype != self.dtype:
            cast = tensor.detach().to(self.dtype)
            if rounded and cast.is_floating_point():
                return checksum(cast) == self
            return checksum(cast) == self and checksum(cast.to(tensor.dtype)) == checksum(tensor)
        return checksum(tensor) == self


def checksum(tensor: Tensor) -> TensorChecksum:
    return WeightSnapshot({"": tensor}, exact=True).checksums()[""]


def _dense(tensor: Tensor) -> Tensor:
    if tensor.is_meta:
        return torch.empty(0)
    if tensor.is_quantized:
        return tensor.dequantize()
    if tensor.layout is not torch.strided:
        return _dense(tensor.to_sparse().coalesce().values())
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


@functools.lru_cache(maxsize=256)
def _sample_positions(count: int, device: torch.device) -> Tensor:
    """Spread by the golden ratio: unlike a fixed stride, that never stays within one column."""
    return torch.from_numpy((np.arange(_SAMPLED) * 0.6180339887498949 % 1 * count).astype(np.int64)).to(device)


@functools.lru_cache(maxsize=256)
def _sample_indices(shape: torch.Size, device: torch.device) -> tuple[Tensor, ...]:
    """The same positions, as one index for each dimension."""
    indices = np.unravel_index(_sample_positions(shape.numel(), torch.device("cpu")).numpy(), shape)
    return tuple(torch.from_numpy(index.copy()).to(device) for index in indices)


def _sample(tensor: Tensor) -> Tensor:
    bits = tensor.detach().view(_INTEGERS[tensor.element_size()])  # indexing lacks some dtypes
    if tensor.is_cpu or tensor.is_cuda:  # the only devices that have `take`, which is the fastest way
        return bits.take(_sample_positions(tensor.numel(), tensor.device)).view(tensor.dtype)
    return bits[_sample_indices(tensor.shape, tensor.device)].view(tensor.dtype)


def _sum_columns(raw: Tensor) -> Tensor:
    return raw.view(torch.int64).view(-1, _COLUMNS).sum(0).view(torch.uint8)


@functools.cache
def _sums_exactly(device: torch.device) -> bool:
    """Whether sums of int64 wrap there as on the CPU. A backend may saturate, add in floats, or lack the dtype."""
    raw = torch.frombuffer(bytearray(np.random.RandomState(0).bytes(64 * 8 * _COLUMNS)), dtype=torch.uint8)
    try:
        return torch.equal(_sum_columns(raw.to(device)).cpu(), _sum_columns(raw))
    except (RuntimeError, TypeError):
        return False


def _column_sums(tensor: Tensor) -> Iterator[Tensor]:
    """Exact sums of the bytes, read as integers that wrap. A device that can add so sends the host only these."""
    on_host = not (tensor.is_cpu or _sums_exactly(tensor.device))
    for piece in pieces(tensor.detach()):
        piece = piece.cpu() if on_host else piece
        if piece.stride(0) != 1 or piece.storage_offset() * piece.element_size() % 8:
            piece = piece.clone(memory_format=torch.contiguous_format)
        raw = piece.view(torch.uint8)
        split = len(raw) - len(raw) % (8 * _COLUMNS)
        yield _sum_columns(raw[:split])
        yield raw[split:].clone()  # the piece may be a copy, all of which a view would keep alive


Kind = tuple[torch.Size, torch.dtype, torch.device, torch.layout]


class _Transfer(NamedTuple):
    """Tensors that come to the host in one block. In that block's bytes, tensor `n` lies from `ends[n]` to the next."""

    positions: list[int]
    ends: list[int]


def _kinds(tensors: Iterable[Tensor]) -> tuple[Kind, ...]:
    return tuple(map(operator.attrgetter("shape", "dtype", "device", "layout"), tensors))


def _transfers(kinds: Iterable[Kind]) -> list[_Transfer]:
    """Group tensors by device and dtype into a few megabytes each."""
    transfers: list[_Transfer] = []
    filling: dict[object, _Transfer] = {}
    for position, (shape, dtype, device, _) in enumerate(kinds):
        transfer = filling.get((dtype, device))
        if transfer is None or transfer.ends[-1] >= _TRANSFER_BYTES:
            transfer = filling[dtype, device] = _Transfer([], [0])
            transfers.append(transfer)
        transfer.positions.append(position)
        transfer.ends.append(transfer.ends[-1] + shape.numel() * dtype.itemsize)
    return transfers


def _is_copied_whole(kind: Kind) -> bool:
    """Whether it is a small, plain array of numbers."""
    shape, dtype, device, layout = kind
    is_plain = layout is torch.strided and device.type != "meta" and not dtype.is_complex and dtype not in _QUANTIZED
    return is_plain and shape.numel() <= _SMALL


class _Plan(NamedTuple):
    """What follows from the kinds of a model's tensors. They are the same at nearly every snapshot.

    Attributes:
        special: The positions of the tensors that are not copied whole.
        widened_bytes: The size of all the tensors in float32 at least.
    """

    kinds: tuple[Kind, ...]
    special: list[int]
    transfers: list[_Transfer]
    widened_bytes: int


@functools.lru_cache(maxsize=8)
def _plan(kinds: tuple[Kind, ...]) -> _Plan:
    special = [position for position, kind in enumerate(kinds) if not _is_copied_whole(kind)]
    widened = sum(shape.numel() * max(4, dtype.itemsize) for shape, dtype, _, way in kinds if way is torch.strided)
    return _Plan(kinds, special, _transfers(kinds), widened)


def _same_bytes(a: np.ndarray, b: np.ndarray) -> bool:
    whole = len(a) - len(a) % 8  # eight at a time is several times faster
    return np.array_equal(a[:whole].view(np.int64), b[:whole].view(np.int64)) and np.array_equal(a[whole:], b[whole:])


class _HostCopies:
    """Flat copies of many small tensors. They are fetched in groups, since each transfer waits for the device."""

    def __init__(self, keys: list[str], tensors: list[Tensor], transfers: list[_Transfer] | None = None) -> None:
        self._keys = keys
        self._transfers = transfers or _transfers(_kinds(tensors))
        with torch.no_grad():
            flat = (flatten_together([tensors[at] for at in transfer.positions]) for transfer in self._transfers)
            self._blocks = [block.cpu().view(torch.uint8).numpy() for block in flat]

    def __iter__(self) -> Iterator[tuple[str, np.ndarray]]:
        for transfer, block in zip(self._transfers, self._blocks, strict=True):
            for position, (start, end) in zip(transfer.positions, itertools.pairwise(transfer.ends), strict=True):
                yield self._keys[position], block[start:end]

    def same(self, other: "_HostCopies") -> bool:
        alike = self._keys == other._keys and self._transfers == other._transfers
        return alike and all(map(_same_bytes, self._blocks, other._blocks))


def _sums_on_host(tensors: Mapping[str, Tensor]) -> list[_HostCopies]:
    parts = ((key, part) for key, tensor in tensors.items() for part in _column_sums(tensor))
    batches = iter(lambda: list(itertools.islice(parts, _PARTS_PER_TRANSFER)), [])
    return [_HostCopies([key for key, _ in batch], [part for _, part in batch]) for batch in batches]


def _start_sums(tensors: Mapping[str, Tensor]) -> Future[list[_HostCopies]]:
    """Tensors on the CPU are summed by another thread. Only the calling thread may use a device."""
    if tensors and all(tensor.is_cpu for tensor in tensors.values()):
        thread = ThreadPoolExecutor(1, thread_name_prefix="devguard-checksums")
        sums = thread.submit(_sums_on_host, tensors)
        thread.shutdown(wait=False)
    else:
        sums = Future()
        sums.set_result(_sums_on_host(tensors))
    return sums


class WeightSnapshot:
    """Tensors at one moment: a host copy of each small one, and a sample of each large one.

    With `exact`, every byte of the large ones is summed too. On the CPU a thread does that, so leave the tensors as
    they are until `wait` returns.
    """

    def __init__(self, tensors: Mapping[str, Tensor], *, exact: bool = False) -> None:
        self.keys = list(tensors)
        copied = list(tensors.values())
        self._plan = _plan(_kinds(copied))
        self._sampled: dict[str, torch.dtype] = {}
        large = {}
        for at in self._plan.special:
            dense = _dense(copied[at])
            if dense.numel() > _SMALL:
                large[self.keys[at]] = dense
                dense = _sample(dense)
            copied[at] = dense
            self._sampled[self.keys[at]] = dense.dtype
        of_copies = _plan(_kinds(copied)) if self._sampled else self._plan
        self._copies = _HostCopies(self.keys, copied, of_copies.transfers)
        self._sums = _start_sums(large if exact else {})

    @property
    def reloaded_bytes(self) -> int:
        """The size of the tensors in float32 at least."""
        return self._plan.widened_bytes

    def wait(self) -> None:
        self._sums.result()

    def checksums(self) -> dict[str, TensorChecksum]:
        """For an `exact` snapshot. This reads only copies, so any thread may call it at any later time."""
        crcs = dict.fromkeys(self.keys, 0)
        for key, data in itertools.chain(self._copies, *self._sums.result()):
            crcs[key] = zlib.crc32(data.data, crcs[key])
        kinds = zip(self.keys, self._plan.kinds, strict=True)
        return {key: TensorChecksum(tuple(shape), dtype, crcs[key]) for key, (shape, dtype, _, _) in kinds}

    def changed_keys(self, other: "WeightSnapshot") -> list[str]:
        """The tensors that both snapshots have, and whose copies or samples differ."""
        if self._copies.same(other._copies):
            return []
        ours = dict(self._copies)
        theirs = dict(other._copies)
        return [key for key in self.keys if key in theirs and not np.array_equal(ours[key], theirs[key])]

    def values(self, keys: Collection[str], *, whole: bool = False) -> dict[str, Tensor]:
        """The flat copy or sample of each of these tensors. With `whole`, only the copies, in their own shape."""
        if not keys:
            return {}
        copies = dict(self._copies)
        kinds = dict(zip(self.keys, self._plan.kinds, strict=True))
        found = {}
        for key in keys:
            if len(copies.get(key, ())) and not (whole and key in self._sampled):
                shape, dtype, _, _ = kinds[key]
                flat = torch.tensor(copies[key]).view(self._sampled.get(key, dtype))
                found[key] = flat.view(shape) if whole else flat
        return found


def swapped_keys(before: WeightSnapshot, during: WeightSnapshot, after: WeightSnapshot) -> list[str]:
    """The tensors that had other values for the length of a validation, and got their own back at its end."""
    keys = before.changed_keys(during)
    first, middle, last = (snapshot.values(keys) for snapshot in (before, during, after))

    def restored(a: Tensor, b: Tensor, c: Tensor) -> bool:
        # Swapping by interpolation, as schedule-free optimizers do, restores a tensor only up to rounding.
        if not a.shape == b.shape == c.shape:
            return False
        return bool(torch.dist(c.double(), a.double()) < 0.01 * torch.dist(b.double(), a.double()))

    return [key for key in first if key in middle and key in last and restored(first[key], middle[key], last[key])]
