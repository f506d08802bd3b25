"""Work out which samples the saved processes had used, and deal the others out to the present ones."""

import copy
import math
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler

from lightning_devguard.resume.data.facts import plain_sampler
from lightning_devguard.resume.data.place import DataPlace, LoaderFacts, Share
from lightning_devguard.state.rng import States

# Each sample takes one byte of memory.
_MOST_SAMPLES = 2**28
Batches = list[list[int]]


def pack(used: np.ndarray) -> bytes:
    return zlib.compress(np.packbits(used).tobytes(), 1)


def unpack(packed: bytes | None, length: int) -> np.ndarray:
    if packed is None:
        return np.zeros(length, bool)
    bits = zlib.decompressobj().decompress(packed, length // 8 + 1)
    return np.unpackbits(np.frombuffer(bits, np.uint8), count=length).view(bool)


def inner_sampler(sampler: Any) -> Any:
    """Lightning shares a sampler of the user's among processes by making a dataset of it."""
    return getattr(getattr(sampler, "dataset", None), "_sampler", sampler)


def epoch_samples(loader: Any, facts: LoaderFacts, processes: int) -> np.ndarray | None:
    """The sorted indices of a whole epoch over all processes, if every epoch takes the same ones, each once."""
    sampler = plain_sampler(loader)
    if sampler is None or not facts.length or facts.length > _MOST_SAMPLES or (processes > 1 and not facts.share):
        return None
    if facts.order != "other":
        return np.arange(facts.length)
    sampler = inner_sampler(sampler)
    if isinstance(sampler, DistributedSampler):
        sampler = copy.copy(sampler)
        sampler.rank = 0
        sampler.num_replicas = 1
        sampler.num_samples = sampler.total_size = len(sampler.dataset)  # type: ignore[arg-type]
    try:
        first, second = (np.sort(np.fromiter(sampler, np.int64)) for _ in range(2))
    except (TypeError, ValueError):  # keys that are no integers
        return None
    return first if np.array_equal(first, second) and np.diff(first).all() else None


def draw_order(
    order: Iterable[Any], loader: Any, facts: LoaderFacts, place: DataPlace, restore: Callable[[States], None]
) -> list[Any]:
    """Run a sampler with the random numbers that the saved pass had, in the sequence that torch's iterators keep."""
    restore(place.made.generators)
    iterator = iter(BatchSampler(order, 1, drop_last=False))  # which starts the sampler only when it is first read
    if not facts.reused_workers:
        torch.empty((), dtype=torch.int64).random_(generator=loader.generator)  # the seed for the workers
    if not facts.workers and place.marks and place.marks[0].fetch == 0:
        restore(place.marks[0].generators)
    return [item for (item,) in iterator]


def _positions(count: int, share: Share, epoch: int) -> list[int]:
    dataset: Any = range(count)
    sampler: Any = DistributedSampler(dataset, share.replicas, share.rank, share.shuffle, share.seed, share.drop_last)
    sampler.set_epoch(epoch)
    return list(sampler)


def saved_order(
    loader: Any, facts: LoaderFacts, place: DataPlace, epoch: int, restore: Callable[[States], None]
) -> list[int] | None:
    """The indices that one saved process took in the epoch, in their order."""
    assert facts.length is not None
    if facts.order == "sequential":
        order: Any = range(facts.length)
    elif facts.order == "random":
        sampler = RandomSampler(range(facts.length), generator=loader.generator)
        order = draw_order(sampler, loader, facts, place, restore)
    elif isinstance(own := inner_sampler(plain_sampler(loader)), DistributedSampler):
        return None
    else:
        order = draw_order(own, loader, facts, place, restore)
    if facts.share is None:
        return list(order)
    return [order[position] for position in _positions(len(order), facts.share, epoch)]


def _without_batch_of_one(batches: Batches, spare: Sequence[int]) -> Batches:
    """BatchNorm refuses a single sample. It gets another from the batch before, or a `spare` one a second time."""
    if len(batches) > 1 and len(batches[-2]) > 2:
        return [*batches[:-2], batches[-2][:-1], [batches[-2][-1], *batches[-1]]]
    extra = next(index for index in spare if index != batches[-1][0])
    return [*batches[:-1], [*batches[-1], int(extra)]]


def deal(samples: np.ndarray, facts: LoaderFacts, epoch: int) -> Batches:
    """One process's batches of those `samples` that are not in `facts.left_out`.

    Every process computes the same order, and pads or drops its end as the DistributedSampler would.
    """
    assert facts.length is not None
    assert facts.batch_size is not None
    share = facts.share or Share(1, 0, 0, shuffle=facts.order != "sequential", drop_last=False)
    unused = samples[~unpack(facts.left_out, facts.length)[samples]]
    # An epoch without a last batch would lose its validation and its scheduler step.
    least = share.replicas * (facts.batch_size if facts.drop_last else 1)
    unused = np.concatenate([unused, np.resize(samples, max(0, least - len(unused)))])
    if share.shuffle:
        unused = unused[torch.randperm(len(unused), generator=torch.Generator().manual_seed(epoch)).numpy()]
    each, extra = divmod(len(unused), share.replicas)
    if extra and not share.drop_last:
        each += 1
    own = np.resize(unused, each * share.replicas)[share.rank :: share.replicas]
    batches = list(BatchSampler(own.tolist(), facts.batch_size, facts.drop_last))
    whole_share = (math.floor if share.drop_last else math.ceil)(len(samples) / share.replicas)
    has_batch_of_one_anyway = 1 in (facts.batch_size, whole_share % facts.batch_size)
    if len(batches[-1]) == 1 and not has_batch_of_one_anyway:
        return _without_batch_of_one(batches, samples[:2].tolist())
    return batches
