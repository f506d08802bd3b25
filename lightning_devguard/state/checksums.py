"""Exact checksums of a model's tensors, and a quick way to see which of them have changed."""

import functools
import itertools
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
    """Sums of the bytes as wrapping integers, which are exact. Only they need to leave a device that can add so."""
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


def _kinds(tensors: Iterable[Tensor]) -> tuple[Kind, ...]:
    return tuple([(tensor.shape, tensor.dtype, tensor.device, tensor.layout) for tensor in tensors])


@functools.lru_cache(maxsize=8)
def _transfers(kinds: tuple[Kind, ...]) -> list[tuple[list[int], list[int]]]:
    """Group tensors by device and dtype into a few megabytes each. A group has their positions and sizes in bytes."""
    groups: list[tuple[list[int], list[int]]] = []
    filling: dict[object, tuple[int, int]] = {}
    for position, (shape, dtype, device, _) in enumerate(kinds):
        size = shape.numel() * dtype.itemsize
        group, filled = filling.get((dtype, device), (0, _TRANSFER_BYTES))
        if filled >= _TRANSFER_BYTES:
            group, filled = len(groups), 0
            groups.append(([], []))
        groups[group][0].append(position)
        groups[group][1].append(size)
        filling[dtype, device] = group, filled + size
    return groups


@functools.lru_cache(maxsize=8)
def _not_copied_whole(kinds: tuple[Kind, ...]) -> list[int]:
    """The positions of the tensors that are large, or that are no plain array of numbers."""
    return [
        position
        for position, (shape, dtype, device, layout) in enumerate(kinds)
        if shape.numel() > _SMALL
        or (layout is not torch.strided or device.type == "meta" or dtype.is_complex or dtype in _QUANTIZED)
    ]


@functools.lru_cache(maxsize=8)
def _widened_bytes(kinds: tuple[Kind, ...]) -> int:
    return sum(shape.numel() * max(4, dtype.itemsize) for shape, dtype, _, layout in kinds if layout is torch.strided)


def _same_bytes(a: np.ndarray, b: np.ndarray) -> bool:
    whole = len(a) - len(a) % 8  # eight at a time is several times faster
    return np.array_equal(a[:whole].view(np.int64), b[:whole].view(np.int64)) and np.array_equal(a[whole:], b[whole:])


class _HostCopies:
    """Flat copies of many small tensors. They are fetched in groups, since each transfer waits for the device."""

    def __init__(self, keys: list[str], tensors: list[Tensor], kinds: tuple[Kind, ...] | None = None) -> None:
        self._keys, self._groups = keys, _transfers(kinds or _kinds(tensors))
        with torch.no_grad():
            flat = (flatten_together([tensors[at] for at in positions]) for positions, _ in self._groups)
            self._blocks = [block.cpu().view(torch.uint8).numpy() for block in flat]

    def __iter__(self) -> Iterator[tuple[str, np.ndarray]]:
        for (positions, sizes), block in zip(self._groups, self._blocks, strict=True):
            end = 0
            for position, size in zip(positions, sizes, strict=True):
                yield self._keys[position], block[end : (end := end + size)]

    def same(self, other: "_HostCopies") -> bool:
        alike = self._keys == other._keys and self._groups == other._groups
        return alike and all(map(_same_bytes, self._blocks, other._blocks))


def _sums_on_host(tensors: Mapping[str, Tensor]) -> list[_HostCopies]:
    parts = ((key, part) for key, tensor in tensors.items() for part in _column_sums(tensor))
    batches = iter(lambda: list(itertools.islice(parts, _PARTS_PER_TRANSFER)), [])
    return [_HostCopies([key for key, _ in batch], [part for _, part in batch]) for batch in batches]


class WeightSnapshot:
    """Tensors at one moment: a host copy of each small one, and a sample of each large one.

    With `exact`, every byte of the large ones is summed too. On the CPU a thread does that, so leave the tensors as
    they are until `wait` returns.
    """

    def __init__(self, tensors: Mapping[str, Tensor], *, exact: bool = False) -> None:
        keys, copied, large = list(tensors), list(tensors.values()), {}
        self.keys, self._kinds = keys, _kinds(copied)
        self._sampled: dict[str, torch.dtype] = {}
        for at in _not_copied_whole(self._kinds):
            dense = _dense(copied[at])
            if dense.numel() > _SMALL:
                large[keys[at]], dense = dense, _sample(dense)
            copied[at], self._sampled[keys[at]] = dense, dense.dtype
        self._copies = _HostCopies(keys, copied, None if self._sampled else self._kinds)
        self._sums: Future[list[_HostCopies]] = Future()
        if exact and large and all(tensor.is_cpu for tensor in large.values()):
            thread = ThreadPoolExecutor(1, thread_name_prefix="devguard-checksums")
            self._sums = thread.submit(_sums_on_host, large)
            thread.shutdown(wait=False)
        else:
            self._sums.set_result(_sums_on_host(large if exact else {}))

    @property
    def reloaded_bytes(self) -> int:
        """The size of the tensors in float32 at least."""
        return _widened_bytes(self._kinds)

    def wait(self) -> None:
        self._sums.result()

    def checksums(self) -> dict[str, TensorChecksum]:
        """For an `exact` snapshot. This reads only copies, so any thread may call it at any later time."""
        crcs = dict.fromkeys(self.keys, 0)
        for key, data in itertools.chain(self._copies, *self._sums.result()):
            crcs[key] = zlib.crc32(data.data, crcs[key])
        kinds = zip(self.keys, self._kinds, strict=True)
        return {key: TensorChecksum(tuple(shape), dtype, crcs[key]) for key, (shape, dtype, _, _) in kinds}

    def changed_keys(self, other: "WeightSnapshot") -> list[str]:
        """The tensors that both snapshots have, and whose copies or samples differ."""
        if self._copies.same(other._copies):
            return []
        ours, theirs = dict(self._copies), dict(other._copies)
        return [key for key in self.keys if key in theirs and not np.array_equal(ours[key], theirs[key])]

    def values(self, keys: Collection[str], *, whole: bool = False) -> dict[str, Tensor]:
        """The flat copy or sample of each of these tensors. With `whole`, only the copies, in their own shape."""
        copies, kinds = dict(self._copies if keys else ()), dict(zip(self.keys, self._kinds, strict=True))
        return {
            key: torch.tensor(copies[key])
            .view(self._sampled.get(key, kinds[key][1]))
            .view(kinds[key][0] if whole else -1)
            for key in keys
            if len(copies.get(key, ())) and not (whole and key in self._sampled)
        }


def swapped_keys(before: WeightSnapshot, during: WeightSnapshot, after: WeightSnapshot) -> list[str]:
    """The tensors that had other values for the length of a validation, and got their own back at its end."""
    keys = before.changed_keys(during)
    first, middle, last = (snapshot.values(keys) for snapshot in (before, during, after))

    def restored(a: Tensor, b: Tensor, c: Tensor) -> bool:
        # Swapping by interpolation, as schedule-free optimizers do, restores a tensor only up to rounding.
        a, b, c = a.double(), b.double(), c.double()
        return a.shape == b.shape == c.shape and bool((c - a).norm() < 0.01 * (b - a).norm())

    return [key for key in first if key in middle and key in last and restored(first[key], middle[key], last[key])]
