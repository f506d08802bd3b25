"""Record one pass over a dataloader: enough to bring a new iterator to the same place, and to tell if it got there."""

import contextlib
import inspect
import pickle
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils.data import IterableDataset

from lightning_devguard.compat import loaders
from lightning_devguard.resume.data import samples
from lightning_devguard.resume.data.checksum import batch_checksum
from lightning_devguard.resume.data.draws import DrawLog, Generators, States
from lightning_devguard.resume.data.workers import WorkerDraws, worker_count

# A loader's state is taken before a fetch only if that keeps its cost below this share of the training time.
_SNAPSHOT_SHARE = 0.02
_INDEX_BATCHES_HELD = 512


@dataclass(frozen=True)
class SavedPass:
    """Stored in checkpoints under these field names, so plain data only."""

    batches: int  # fetched, which includes one that Lightning has prefetched
    finished: bool
    length: int | None  # of the dataset
    batch_size: int | None
    workers: int
    before_hooks: bool  # whether the iterator was made ahead of the epoch's start hooks
    reused_workers: bool  # persistent ones, from an earlier pass
    workers_drew: list[str]
    start: States  # of the generators, at `iter()`
    draws: dict[int, States]
    start_state: Any  # of a stateful loader
    snapshot: tuple[int, Any, States] | None  # a count of batches, and the loader's and generators' states after it
    batch_checksum: int | None  # of the last batch
    index_checksum: int | None
    used: bytes | None  # the indices of the samples that were trained on
    left_out: bytes | None  # those that other processes had used when this pass took over from them


def is_stateful(loader: Any) -> bool:
    """Whether Lightning saves this dataloader's state."""
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")


def needs_own_state(loader: Any) -> bool:
    """Whether the loader's state says more than a count of batches. Torchdata's does only with a stateful part."""
    if not loaders.is_torchdata(loader):
        return is_stateful(loader)
    dataset, parts = loader.dataset, (loader.dataset, loader.sampler, loader.batch_sampler)
    has_iterator = _streams(loader) and not inspect.isgeneratorfunction(type(dataset).__iter__)
    return has_iterator or any(is_stateful(part) and not loaders.is_torchdata(part) for part in parts)


def carries_state(loader: Any) -> bool:
    """Whether a pass starts from a state that the one before left. New workers get their stream as it first was."""
    has_new_workers = worker_count(loader) and not loaders.has_persistent_workers(loader)
    return needs_own_state(loader) and not (has_new_workers and loaders.is_torchdata(loader) and _streams(loader))


def _streams(loader: Any) -> bool:
    return isinstance(loader.dataset, IterableDataset)


def copy_state(loader: Any) -> bytes | None:
    """A state may share its containers with the live loader. The pickle never leaves this process."""
    with contextlib.suppress(Exception):  # the loader can still be replayed
        return pickle.dumps(loader.state_dict())
    return None


class Pass:
    """Makes one iterator of a loader, and follows it. Given the `saved` record of a pass, it repeats that one."""

    def __init__(self, loader: Any, generators: Generators, workers: WorkerDraws, saved: SavedPass | None) -> None:
        self.batches, self.finished, self.before_hooks = 0, False, bool(saved and saved.before_hooks)
        self.start_state: bytes | None = None
        self.left_out: bytes | None = None
        self._loader, self._generators, self._workers = loader, generators, workers
        self._draws = DrawLog(generators, saved.draws if saved else {})
        self._start = generators.states()
        self._worker_count = worker_count(loader)
        self._reused_workers = loaders.workers_running(loader)
        self._stateful = needs_own_state(loader)
        self._snapshot: tuple[int, bytes | None, States] | None = None
        self._snapshot_due = 0.0
        self.batch_checksum: int | None = None
        # With indices to watch, a fetch in this process needs no record of its own: it can be skipped.
        self.by_index = loaders.reads_by_index(loader) and not self._stateful
        self._order_is_fixed = self.by_index and samples.draws_order_at_once(loader)
        self._used = samples.UsedSamples(loader, saved.used if saved else None) if self.by_index else None
        self._index_count = 0
        self._indices: list[Any] = []  # the latest batches of them

    def open(self) -> Iterator[Any]:
        loader = self._loader
        with self._workers.watching():
            iterator = loaders.iterate_watching_indices(loader, self._take_indices) if self.by_index else iter(loader)
        if self.start_state is None and loaders.is_torchdata(loader) and carries_state(loader):
            self.start_state = copy_state(loader)
        return iterator

    def fetch(self, iterator: Iterator[Any], is_prefetch: bool) -> Any:
        if (self._stateful and self.batches) or (is_prefetch and self.by_index and not self._worker_count):
            self._take_snapshot()
        try:
            batch = next(iterator) if self.by_index else self._draws.call(self.batches, iterator.__next__)
        except StopIteration:
            self.finished = True
            raise
        self.batches += 1
        if self._worker_count or not self.by_index:
            self.batch_checksum = batch_checksum(batch)  # now, since a training step may edit its batch
        return batch

    def go_on_from(self, batches: int, state: Any, generators: States) -> None:
        """Continue from a saved pass's snapshot, whose `state` the loader has been given."""
        self.batches, self._snapshot = batches, (batches, pickle.dumps(state), generators)
        self._generators.restore(generators)

    def skip(self, iterator: Iterator[Any], batches: int) -> None:
        """Count `batches` as fetched without loading them. With workers, those already ordered are still to come."""
        # The first index fixes the order, and the last one shows whether it is the saved order.
        unwatched = max(0, batches - 2) if self._order_is_fixed else 0
        loaders.skip_indices(iterator, min(batches, 1), watched=True)
        loaders.skip_indices(iterator, unwatched, watched=False)
        self._index_count += unwatched
        loaders.skip_indices(iterator, max(0, batches - 1 - unwatched), watched=True)
        self.batches += batches

    def index_checksum(self) -> int | None:
        """Of the last batch that was fetched."""
        back = self._index_count - self.batches + 1
        return batch_checksum(self._indices[-back]) if 0 < back <= len(self._indices) else None

    def save(self, prefetched: bool) -> SavedPass:
        """`prefetched` says that the last batch fetched has not been trained on."""
        if self._used is not None:
            self._note_used(self._index_count - self.batches + (prefetched and not self.finished))
        snapshot = self._snapshot and (self._snapshot[0], _loaded(self._snapshot[1]), self._snapshot[2])
        return SavedPass(
            batches=self.batches,
            finished=self.finished,
            length=samples.dataset_length(self._loader),
            batch_size=samples.batch_size(self._loader),
            workers=self._worker_count,
            before_hooks=self.before_hooks,
            reused_workers=self._reused_workers,
            workers_drew=self._workers.kinds(),
            start=self._start,
            draws=dict(self._draws.entries),
            start_state=_loaded(self.start_state),
            snapshot=snapshot,
            batch_checksum=self.batch_checksum,
            index_checksum=self.index_checksum(),
            used=self._used.pack() if self._used else None,
            left_out=self.left_out,
        )

    def _take_snapshot(self) -> None:
        """Before a fetch, so that a resume repeats at least one: it may be prefetched, and it proves the state."""
        if self._snapshot and self._snapshot[0] == self.batches:
            return  # a state that has just been loaded may not show until the next fetch
        if (started := time.perf_counter()) >= self._snapshot_due:
            state = copy_state(self._loader) if self._stateful else None
            self._snapshot = self.batches, state, self._generators.states()
            if self._stateful:
                self._snapshot_due = started + (time.perf_counter() - started) / _SNAPSHOT_SHARE

    def _take_indices(self, take: Callable[[], Any]) -> Any:
        number = self._index_count
        indices = take() if number and self._order_is_fixed else self._draws.call(number, take)
        self._index_count += 1
        self._indices.append(indices)
        if not number % _INDEX_BATCHES_HELD:
            self._note_used(loaders.batches_ahead(self._loader) + 2)
        return indices

    def _note_used(self, unused: int) -> None:
        """Add all but the last `unused` batches of indices to the used samples, and let go of all but one of those."""
        used = max(0, len(self._indices) - unused)
        if self._used is not None:
            self._used.add(self._indices[:used])
        del self._indices[: max(0, used - 1)]


def _loaded(state: bytes | None) -> Any:
    return state and pickle.loads(state)
