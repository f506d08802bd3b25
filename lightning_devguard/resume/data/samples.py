"""Which samples an epoch has used, and how the others are dealt out to another number of processes."""

import copy
import itertools
import zlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from lightning_devguard.compat import loaders

# Each sample takes one byte of memory.
_MOST_SAMPLES = 2**28
_DRAW_AT_ONCE = (SequentialSampler, RandomSampler, SubsetRandomSampler, WeightedRandomSampler, DistributedSampler)


def dataset_length(loader: Any) -> int | None:
    try:
        return len(loader.dataset)
    except (AttributeError, TypeError, NotImplementedError):
        return None


def batch_size(loader: Any) -> int | None:
    size = getattr(getattr(loader, "batch_sampler", None), "batch_size", None) or getattr(loader, "batch_size", None)
    return size if isinstance(size, int) else None


def _has_plain_batches(loader: Any) -> bool:
    return type(loader.batch_sampler) is BatchSampler or loaders.is_torchdata(loader.batch_sampler)


def draws_order_at_once(loader: Any) -> bool:
    """Whether the sampler is known to fix the whole order by its first index, so that it needs no more watching."""
    if not _has_plain_batches(loader):
        return False
    sampler = loader.batch_sampler.sampler
    if type(sampler) is RandomSampler or loaders.is_torchdata(sampler):
        return not getattr(sampler, "replacement", False) and len(sampler) <= len(loader.dataset)
    return type(sampler) in (*_DRAW_AT_ONCE, list)


def _pack(used: np.ndarray) -> bytes:
    return zlib.compress(np.packbits(used).tobytes(), 1)


def _unpack(packed: bytes, length: int) -> np.ndarray:
    bits = zlib.decompressobj().decompress(packed, length // 8 + 1)
    return np.unpackbits(np.frombuffer(bits, np.uint8), count=length).view(bool)


class UsedSamples:
    """A set of dataset indices. It packs to None for a loader whose batches are not plain lists of indices."""

    def __init__(self, loader: Any, packed: bytes | None) -> None:
        length = dataset_length(loader)
        self._used: np.ndarray | None = None
        if length and length <= _MOST_SAMPLES and _has_plain_batches(loader):
            self._used = _unpack(packed, length) if packed else np.zeros(length, bool)

    def add(self, batches: Iterable[Any]) -> None:
        try:
            if self._used is not None:
                self._used[np.fromiter(itertools.chain.from_iterable(batches), np.int64)] = True
        except (TypeError, ValueError, IndexError, OverflowError):  # keys of another kind
            self._used = None

    def pack(self) -> bytes | None:
        return None if self._used is None else _pack(self._used)


def _epoch_samples(sampler: Any, processes: int) -> np.ndarray | None:
    """The sorted indices of a whole epoch over all processes, if every epoch takes the same ones, each once."""
    if isinstance(sampler, DistributedSampler):
        sampler = copy.copy(sampler)
        sampler.rank, sampler.num_replicas = 0, 1
        sampler.num_samples = sampler.total_size = len(sampler.dataset)
    elif processes > 1:
        return None
    first, second = (np.sort(np.fromiter(sampler, np.int64)) for _ in range(2))
    return first if np.array_equal(first, second) and np.diff(first).all() else None


def remaining_batches(loader: Any, used: bytes, processes: int, seed: int) -> BatchSampler | None:
    """This process's batches of the samples that are not in `used`. None if the loader has no such set.

    Every process computes the same order, and pads or drops its end as the DistributedSampler would.
    """
    length = dataset_length(loader)
    if not (length and loaders.reads_by_index(loader) and _has_plain_batches(loader)):
        return None
    sampler, size = loader.batch_sampler.sampler, loader.batch_sampler.batch_size
    if (samples := _epoch_samples(sampler, processes)) is None:
        return None
    unused = samples[~_unpack(used, length)[samples]]
    # An epoch without a last batch would lose its validation and its scheduler step.
    least = getattr(sampler, "num_replicas", 1) * (size if loader.batch_sampler.drop_last else 1)
    samples = np.concatenate([unused, np.resize(samples, max(0, least - len(unused)))])
    if not isinstance(sampler, SequentialSampler) and getattr(sampler, "shuffle", True):
        samples = samples[torch.randperm(len(samples), generator=torch.Generator().manual_seed(seed)).numpy()]
    if isinstance(sampler, DistributedSampler):
        shares, extra = divmod(len(samples), sampler.num_replicas)
        shares += bool(extra) and not sampler.drop_last
        samples = np.resize(samples, shares * sampler.num_replicas)[sampler.rank :: sampler.num_replicas]
    return BatchSampler(samples.tolist(), size, loader.batch_sampler.drop_last)


def union(used: Sequence[bytes | None], length: int | None) -> bytes | None:
    """One packed set with the indices of all of `used`. None if one of them is unknown."""
    sets = [_unpack(packed, length) for packed in used if packed and length]
    return _pack(np.logical_or.reduce(sets)) if len(sets) == len(used) else None
