"""Bring a new iterator of a dataloader to where a saved pass stood, in the fastest way that proves to be exact."""

import contextlib
import copy
import pickle
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass

from tqdm import tqdm

from lightning_devguard.compat import loaders
from lightning_devguard.compat.patching import ContextFactory
from lightning_devguard.findings import Finding, echo
from lightning_devguard.resume.data.passes import SavedPass, carries_state, copy_state, needs_own_state
from lightning_devguard.resume.data.tracked import TrackedIterator, TrackedLoader
from lightning_devguard.resume.data.workers import GLOBAL, worker_count


def _from_snapshot(tracked: TrackedLoader, saved: SavedPass) -> TrackedIterator:
    assert saved.snapshot is not None
    iterator = tracked.restart(saved, copy.deepcopy(saved.snapshot[1]))
    iterator.record.go_on_from(*saved.snapshot)
    return iterator


def repeat_end_of_pass(tracked: TrackedLoader, saved: SavedPass) -> None:
    """Leave a stateful loader's dataset as the `saved` pass left it."""
    if saved.snapshot is not None and saved.snapshot[1] is not None:
        iterator = _from_snapshot(tracked, saved)
        for _ in range(saved.batches - iterator.record.batches + saved.finished):
            next(iterator, None)


@dataclass
class Seek:
    """The search for one loader's place. With `prefetched`, the saved pass's last batch is handed out again."""

    tracked: TrackedLoader
    name: str
    saved: SavedPass
    prefetched: bool
    show_progress: bool
    before_hooks: ContextFactory  # undoes what the epoch's start hooks did to the loader

    def run(self) -> Iterator[Finding]:
        """Leave the iterator in `tracked.prepared`, and say what that cost and how it differs."""
        saved, loader = self.saved, self.tracked.loader
        start_state = saved.start_state
        if carries_state(loader) and start_state is None and (state := copy_state(loader)):
            start_state = pickle.loads(state)  # the saved pass was the first of a new loader
        iterator, started = self._from_state() or self._by_index(), time.monotonic()
        if iterator is None:
            iterator = self._replay(copy.deepcopy(start_state))
            yield self._replay_cost(time.monotonic() - started)
        iterator.record.start_state = None if start_state is None else pickle.dumps(start_state)
        yield from self._differences(iterator)
        if saved.finished:
            next(iterator, None)
        if saved.finished or not self.prefetched:
            iterator.waiting.clear()
        self.tracked.prepared = iterator

    def _as_at_the_start(self) -> contextlib.AbstractContextManager[object]:
        return self.before_hooks() if self.saved.before_hooks else contextlib.nullcontext()

    def _restart(self, state: object = None) -> TrackedIterator:
        with self._as_at_the_start():
            return self.tracked.restart(self.saved, state)

    def _from_state(self) -> TrackedIterator | None:
        saved = self.saved
        if saved.snapshot is None or saved.snapshot[1] is None or (GLOBAL in saved.workers_drew and self._can_replay()):
            return None
        with contextlib.suppress(Exception):  # a replay needs no state, and raises the same if the data is at fault
            with self._as_at_the_start():
                iterator = _from_snapshot(self.tracked, saved)
            self._fetch_the_rest(iterator)
            if self._same_batch(iterator) or (saved.workers_drew and not self._can_replay()):
                return iterator
        return None

    def _by_index(self) -> TrackedIterator | None:
        saved, loader = self.saved, self.tracked.loader
        if needs_own_state(loader) or not loaders.reads_by_index(loader) or (saved.workers_drew and self._can_replay()):
            return None
        iterator = self._restart()
        with contextlib.suppress(StopIteration):
            if worker_count(loader):
                # The last batch is loaded, since its checksum reveals randomness that the workers did not notice.
                batches = max(0, saved.batches - 1 - loaders.batches_ahead(loader))
                iterator.record.skip(iterator.inner, batches - batches % loaders.skip_unit(loader))
            else:
                iterator.record.skip(iterator.inner, saved.batches - (self.prefetched and not saved.finished))
                self.tracked.generators().restore(saved.snapshot[2] if saved.snapshot else {})
        self._fetch_the_rest(iterator)
        return iterator if self._same_batch(iterator) or not self._can_replay() else None

    def _can_replay(self) -> bool:
        """Whether a replay would put the workers into their saved state."""
        return not self.saved.reused_workers and self.saved.workers == worker_count(self.tracked.loader)

    def _replay(self, start_state: object) -> TrackedIterator:
        total = self.saved.batches
        if self.show_progress:
            echo(f"DeviceGuard: loading {total} batches of {self.name} again, to reach the saved place.")
        iterator = self._restart(start_state)
        options = {"unit": "batch", "file": sys.stderr, "delay": 1.0, "leave": False}
        with tqdm(desc="Replaying", total=total, disable=not self.show_progress, **options) as bar:
            self._fetch_the_rest(iterator, bar)
        return iterator

    def _fetch_the_rest(self, iterator: TrackedIterator, bar: tqdm | None = None) -> None:
        """The last batch is left waiting."""
        record, last = iterator.record, []
        with contextlib.suppress(StopIteration):
            while record.batches < self.saved.batches:
                last = [next(iterator)]
                if bar is not None:
                    bar.update()
        iterator.waiting = last

    def _same_batch(self, iterator: TrackedIterator) -> bool:
        checksums = iterator.record.batch_checksum, self.saved.batch_checksum
        return iterator.record.batches == self.saved.batches and (None in checksums or checksums[0] == checksums[1])

    def _same_indices(self, iterator: TrackedIterator) -> bool:
        return iterator.record.index_checksum() == self.saved.index_checksum

    def _replay_cost(self, seconds: float) -> Finding:
        loader = self.tracked.loader
        if self.saved.workers_drew or (loaders.reads_by_index(loader) and not needs_own_state(loader)):
            reason = "its workers draw random numbers"
            fix = "to skip by index instead, have the dataset make a generator from the epoch and the sample's index."
        elif needs_own_state(loader):
            reason, fix = "its saved state did not lead to the same batch", ""
        else:
            reason = "it has no indices to skip"
            fix = "to go on at once, use StatefulDataLoader and give the dataset state_dict() and load_state_dict()."
        message = f"{self.saved.batches} batches of {self.name} were loaded again in {seconds:.1f} s, since {reason}."
        return Finding("note", "data-replayed", self.name, message, fix)

    def _differences(self, iterator: TrackedIterator) -> Iterator[Finding]:
        saved, workers = self.saved, worker_count(self.tracked.loader)
        same_order = iterator.record.by_index and self._same_indices(iterator)
        same = self._same_batch(iterator) and (same_order or not iterator.record.by_index)
        order = "The order of the samples is kept, and random augmentation differs."
        if saved.workers != workers and (same_order or same):
            message = f"{self.name} had {saved.workers} worker(s) and now has {workers}. {order}"
            if saved.workers_drew or not saved.workers or not workers:
                yield Finding("note", "workers-changed", self.name, message, f"pass num_workers={saved.workers}.")
        elif saved.reused_workers and (saved.workers_drew or (same_order and not same)):
            message = f"{self.name} has persistent workers that draw random numbers, and their state is not saved."
            message += f" {order}" if same_order else " Batches may repeat or be skipped."
            fix = "pass persistent_workers=False from the start of a run."
            yield Finding("warning", "persistent-workers", self.name, message, fix)
        elif not same:
            message = f"Batch {saved.batches} of {self.name} is not the one that the saved run got. "
            message += order if same_order else "Samples may repeat or be skipped in this epoch."
            fix = (
                f"keep the data and num_workers={saved.workers}. Give the dataset a generator of its own with a fixed "
                "seed. If it keeps other state, use StatefulDataLoader and give it state_dict() and load_state_dict()."
            )
            yield Finding("warning", "data-differs", self.name, message, fix)
