"""Exact checksums of a model's tensors, and a quick way to see which of them have changed."""

import functools
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_devguard.compat.torch import flatten_together
from lightning_devguard.state.sketches import pieces

_COLUMNS = 509  # a prime, so that moving whole rows of a weight changes the sums
_SMALL_BYTES = 32 << 10
_SAMPLED = 256
_TRANSFER_BYTES = 4 << 20
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class TensorChecksum(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    crc: int

    def matches(self, tensor: Tensor) -> bool:
        """Whether `tensor` holds exactly these values, in this dtype or another one."""
        if tensor.dtype != self.dtype:
            cast = tensor.detach().to(self.dtype)
            return checksum(cast) == self and checksum(cast.to(tensor.dtype)) == checksum(tensor)
        return checksum(tensor) == self


def checksum(tensor: Tensor) -> TensorChecksum | None:
    return WeightSnapshot({"": tensor}, exact=True).checksums().get("")


def _dense(tensor: Tensor) -> Tensor:
    if tensor.is_quantized:
        return tensor.dequantize()
    if tensor.layout is not torch.strided:
        return _dense(tensor.to_sparse().coalesce().values())
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


@functools.lru_cache(maxsize=256)
def _sample_positions(count: int, device: torch.device) -> Tensor:
    """Spread by the golden ratio: unlike a fixed stride, that never stays within one column."""
    return torch.from_numpy((np.arange(_SAMPLED) * 0.6180339887498949 % 1 * count).astype(np.int64)).to(device)


def _sample(tensor: Tensor) -> Tensor:
    bits = tensor.detach().view(_INTEGERS[tensor.element_size()])  # `take` lacks some dtypes
    return bits.take(_sample_positions(tensor.numel(), tensor.device)).view(tensor.dtype)


def _column_sums(tensor: Tensor) -> Iterator[Tensor]:
    """Sums of the bytes as wrapping integers, which are exact on any device. Only they need to leave it."""
    for piece in pieces(tensor.detach()):
        if piece.stride(0) != 1 or piece.storage_offset() * piece.element_size() % 8:
            piece = piece.clone(memory_format=torch.contiguous_format)
        raw = piece.view(torch.uint8)
        split = len(raw) - len(raw) % (8 * _COLUMNS)
        yield raw[:split].view(torch.int64).view(-1, _COLUMNS).sum(0).view(torch.uint8)
        yield raw[split:]


class _HostCopies:
    """Flat copies of many small tensors, fetched a few megabytes at a time: each transfer waits for the device."""

    def __init__(self, items: Iterable[tuple[str, Tensor]]) -> None:
        self.blocks: list[tuple[list[str], list[int], np.ndarray]] = []
        groups: dict[object, tuple[list[str], list[int], list[Tensor]]] = defaultdict(lambda: ([], [], []))
        waiting = 0
        for key, tensor in items:
            keys, sizes, tensors = groups[tensor.device, tensor.dtype]
            keys.append(key)
            sizes.append(size := tensor.nbytes)
            tensors.append(tensor)
            if (waiting := waiting + size) > _TRANSFER_BYTES:
                self._fetch(groups)
                waiting = 0
        self._fetch(groups)

    def _fetch(self, groups: dict[object, tuple[list[str], list[int], list[Tensor]]]) -> None:
        with torch.no_grad():
            for keys, sizes, tensors in groups.values():
                self.blocks.append((keys, sizes, flatten_together(tensors).cpu().view(torch.uint8).numpy()))
        groups.clear()

    def __iter__(self) -> Iterator[tuple[str, np.ndarray]]:
        for keys, sizes, block in self.blocks:
            end = 0
            for key, size in zip(keys, sizes, strict=True):
                yield key, block[end : (end := end + size)]

    def same(self, other: "_HostCopies") -> bool:
        pairs = zip(self.blocks, other.blocks, strict=False)
        return len(self.blocks) == len(other.blocks) and all(
            ours[:2] == theirs[:2] and np.array_equal(ours[2], theirs[2]) for ours, theirs in pairs
        )


class WeightSnapshot:
    """Tensors at one moment: a host copy of each small one, and a sample of each large one.

    With `exact`, every byte of the large ones is summed too. On the CPU a thread does that, so leave the tensors as
    they are until `wait` returns.
    """

    def __init__(self, tensors: Mapping[str, Tensor], *, exact: bool = False) -> None:
        self._kinds = {key: (tensor.shape, tensor.dtype) for key, tensor in tensors.items() if not tensor.is_meta}
        dense = {key: _dense(tensors[key]) for key in self._kinds}
        large = {key: tensor for key, tensor in dense.items() if tensor.nbytes > _SMALL_BYTES}
        self._whole = {key for key in dense if key not in large and dense[key] is tensors[key]}
        self._dtypes = {key: dense[key].dtype for key in self._kinds if key not in self._whole}
        self._copies = _HostCopies((key, _sample(t) if key in large else t) for key, t in dense.items())
        parts = ((key, part) for key, tensor in large.items() if exact for part in _column_sums(tensor))
        self._sums: Future[_HostCopies] = Future()
        if exact and large and all(tensor.is_cpu for tensor in large.values()):
            thread = ThreadPoolExecutor(1, thread_name_prefix="devguard-checksums")
            self._sums = thread.submit(_HostCopies, parts)
            thread.shutdown(wait=False)
        else:
            self._sums.set_result(_HostCopies(parts))

    def __len__(self) -> int:
        return len(self._kinds)

    def wait(self) -> None:
        self._sums.result()

    def checksums(self) -> dict[str, TensorChecksum]:
        """For an `exact` snapshot. This reads only copies, so any thread may call it at any later time."""
        crcs = dict.fromkeys(self._kinds, 0)
        for key, data in (*self._copies, *self._sums.result()):
            crcs[key] = zlib.crc32(data, crcs[key])
        return {key: TensorChecksum(tuple(shape), dtype, crcs[key]) for key, (shape, dtype) in self._kinds.items()}

    def changed_keys(self, other: "WeightSnapshot") -> list[str]:
        """The tensors that both snapshots have, and whose copies or samples differ."""
        if self._copies.same(other._copies):
            return []
        ours, theirs = dict(self._copies), dict(other._copies)
        return [key for key in self._kinds if key in theirs and not np.array_equal(ours[key], theirs[key])]

    def values(self, keys: Iterable[str]) -> dict[str, Tensor]:
        """The copy or the sample of each of these tensors, flat."""
        copies = dict(self._copies)
        return {
            key: torch.tensor(copies[key]).view(self._dtypes.get(key) or self._kinds[key][1])
            for key in keys
            if len(copies.get(key, ()))
        }

    def whole_tensors(self, keys: Iterable[str]) -> dict[str, Tensor]:
        """Those of these tensors that were small enough to be copied whole."""
        return {key: flat.view(self._kinds[key][0]) for key, flat in self.values(keys).items() if key in self._whole}


def swapped_keys(before: WeightSnapshot, during: WeightSnapshot, after: WeightSnapshot) -> list[str]:
    """The tensors that had other values for the length of a validation, and got their own back at its end."""
    keys = before.changed_keys(during)
    first, middle, last = (snapshot.values(keys) for snapshot in (before, during, after))

    def restored(a: Tensor, b: Tensor, c: Tensor) -> bool:
        # Swapping by interpolation, as schedule-free optimizers do, restores a tensor only up to rounding.
        a, b, c = a.double(), b.double(), c.double()
        return a.shape == b.shape == c.shape and bool((c - a).norm() < 0.01 * (b - a).norm())

    return [key for key in first if key in middle and key in last and restored(first[key], middle[key], last[key])]
