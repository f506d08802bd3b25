"""Bring new iterators to the saved place in an epoch, in the fastest way that proves to be exact."""

import contextlib
import copy
import enum
import sys
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from lightning_devguard.compat import fetching, loaders
from lightning_devguard.compat.loops import TRAIN, fit_loaders
from lightning_devguard.resume.data.checksum import matches
from lightning_devguard.resume.data.facts import cycle_lengths
from lightning_devguard.resume.data.place import DataPlace, Mark
from lightning_devguard.resume.data.workers import WorkerDraws
from lightning_devguard.resume.owners import data_generators
from lightning_devguard.resume.put_back import PutBack
from lightning_devguard.state.rng import States, moved

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


class Way(enum.Enum):
    STATE = "load the loaders' own state from the last mark, and then the batches since"
    SKIP = "drop the samplers' indices without loading their samples"
    REPLAY = "load every batch of the epoch again"


class Doubt(enum.Enum):
    """Why the iterators may not be at the saved place."""

    OTHER_BATCH = "a batch was not the one that the saved run got"
    SHARED_GENERATOR = "it draws random numbers during the epoch, from a generator that other code uses too"
    WORKERS_DRAW = "the workers draw random numbers, and some of their batches were not loaded"


@dataclass(frozen=True)
class Arrival:
    """How a seek ended. `waiting` is the last fetch, if it is still to be trained on."""

    way: Way
    doubt: Doubt | None
    waiting: fetching.Fetch | None
    left_batches_out: bool
    seconds: float


class _Attempt:
    """One run of new iterators towards the place. Each marked fetch is repeated, and the others are passed over."""

    def __init__(
        self, trainer: "Trainer", place: DataPlace, way: Way, attributes: PutBack, draws: WorkerDraws, *, is_last: bool
    ) -> None:
        self._attributes = attributes
        self._trainer = trainer
        self._place = place
        self._way = way
        self._draws = draws
        self._is_last = is_last
        self._loaders = fit_loaders(trainer)[TRAIN]
        self._marks = {mark.fetch: mark for mark in place.marks if mark.fetch < place.fetches}
        self._count = 0
        self._drawn: set[str] = set()  # the generators that were drawn from since the last mark
        self._doubt: Doubt | None = None
        self._left_batches_out = way is Way.STATE
        self._skip_is_proven = is_last

    def run(self, start: int, bar: tqdm) -> Arrival:
        began = time.monotonic()
        self._count = start
        last = None
        try:
            for stop in self._stops(start):
                self._pass_over(stop, bar)
                last = self._fetch(bar)
                if self._find_doubt() and not self._is_last:
                    break
            else:
                self._pass_over(self._place.fetches, bar)
                self._set_generators(self._place.generators)
        except StopIteration:
            self._doubt = Doubt.OTHER_BATCH
        waiting = last if self._place.waiting is not None else None
        return Arrival(self._way, self._find_doubt(), waiting, self._left_batches_out, time.monotonic() - began)

    def _find_doubt(self) -> Doubt | None:
        workers_drew = self._draws.from_global if self._way is Way.STATE else self._draws.from_any
        return Doubt.WORKERS_DRAW if workers_drew and self._left_batches_out else self._doubt

    def _stops(self, start: int) -> list[int]:
        """The fetches that are made one by one: the marked ones, where a loader starts again, and a waiting one."""
        total = self._place.fetches
        stops = {0, *self._marks}
        for length in cycle_lengths(self._trainer):
            stops.update(range(length, total, length))
        if self._place.waiting is not None:
            stops.update((1, total - 1))
        return sorted(stop for stop in stops if start <= stop < total)

    def _set_generators(self, saved: States) -> None:
        """If the data's own draws did not lead to the saved state, other code had drawn in between."""
        generators = data_generators(self._trainer)
        before = generators.states()
        generators.restore(saved)
        if self._drawn & moved(before, generators.states()) and not self._place.has_every_draw:
            self._doubt = self._doubt or Doubt.SHARED_GENERATOR
        self._drawn.clear()

    def _repeat_start_hooks(self) -> None:
        """The first epoch's start hooks ran when its iterators existed, and after any fetch ahead of training."""
        place = self._place
        fetches_ahead = int(place.waiting is not None)
        if place.after_hooks is not None and self._way is not Way.STATE and self._count == fetches_ahead:
            self._attributes.apply_difference(place.made.attributes, place.after_hooks)

    def _fetch(self, bar: tqdm) -> fetching.Fetch:
        self._repeat_start_hooks()
        mark = self._marks.get(self._count)
        if mark is not None:
            self._set_generators(mark.generators)
        batches = fetching.fetch(self._trainer)
        self._count += 1
        bar.update()
        is_waiting = self._count == self._place.fetches and self._place.waiting is not None
        checksums = self._place.waiting if is_waiting else mark and mark.checksums
        if checksums and not matches(batches, checksums):
            self._doubt = self._doubt or Doubt.OTHER_BATCH
        elif checksums and self._left_batches_out:
            self._skip_is_proven = True
        return batches

    def _pass_over(self, stop: int, bar: tqdm) -> None:
        if stop == self._count:
            return
        before = data_generators(self._trainer).states()
        if self._way is Way.SKIP:
            for loader, iterator in zip(self._loaders, fetching.iterators(self._trainer), strict=True):
                self._skip(loader, iterator, stop)
        else:
            for _ in range(stop - self._count):
                fetching.fetch(self._trainer)
                bar.update()
        self._count = stop
        self._drawn |= moved(before, data_generators(self._trainer).states())

    def _skip(self, loader: Any, iterator: Iterator[Any], stop: int) -> None:
        batches = stop - self._count
        if not loaders.worker_count(loader):
            loaders.skip_indices(iterator, batches)
            return
        # Workers may keep a state that the guard cannot see, so a later checksum has to show that skipping is safe.
        is_checked = stop in self._marks and bool(self._marks[stop].checksums)
        # The batches that the workers have been asked for already must be taken from them.
        skipped = max(0, batches - loaders.batches_ahead(loader)) if is_checked or self._skip_is_proven else 0
        skipped -= skipped % loaders.skip_unit(loader)
        loaders.skip_indices(iterator, skipped)
        self._left_batches_out |= skipped > 0
        for _ in range(batches - skipped):
            next(iterator, None)


class Seek:
    """The search for the place. Loaders whose index is in `batches` read those in place of their sampler's."""

    def __init__(
        self, trainer: "Trainer", place: DataPlace, attributes: PutBack, draws: WorkerDraws, batches: Mapping[int, Any]
    ) -> None:
        self._trainer = trainer
        self._place = place
        self._attributes = attributes
        self._draws = draws
        self._batches = batches
        self._loaders = fit_loaders(trainer)[TRAIN]

    def run(self) -> Arrival:
        """Try each way in turn. If none is exact, end with the one that comes closest."""
        *faster, last = self._ways()
        for way in faster:
            with contextlib.suppress(Exception):  # a replay needs no state, and raises the same if the data is at fault
                if (arrival := self._attempt(way, is_last=False)).doubt is None:
                    return arrival
        arrival = self._attempt(last, is_last=True)
        if arrival.doubt is Doubt.OTHER_BATCH and Way.STATE in faster:
            return self._attempt(Way.STATE, is_last=True)
        return arrival

    def _ways(self) -> list[Way]:
        # A stream that has been read once cannot be read again.
        if any(isinstance(loader, Iterator) and not loaders.is_stateful(loader) for loader in self._loaders):
            return [Way.REPLAY]
        if self._state_mark() is not None:
            faster = [Way.STATE]
        elif all(loaders.reads_by_index(one) and not loaders.needs_own_state(one) for one in self._loaders):
            faster = [Way.SKIP]
        else:
            return [Way.REPLAY]
        # A replay cannot bring back workers that had served earlier epochs, or of which there were more or fewer.
        pairs = zip(self._loaders, self._place.loaders, strict=True)
        is_futile = any(saved.reused_workers or saved.workers != loaders.worker_count(one) for one, saved in pairs)
        return faster if is_futile else [*faster, Way.REPLAY]

    def _state_mark(self) -> Mark | None:
        """The last mark with the loaders' states whose fetch can be compared. A waiting fetch has to be made again."""
        place = self._place
        if not all(map(loaders.is_stateful, self._loaders)):
            return None
        marks = [mark for mark in place.marks if mark.loader_states and mark.fetch < place.fetches]
        return marks[-1] if marks else None

    def _attempt(self, way: Way, *, is_last: bool) -> Arrival:
        mark = self._state_mark() if way is Way.STATE else None
        start = mark.fetch if mark else 0
        self._start_iterators(mark)
        is_shown = way is not Way.SKIP and self._trainer.is_global_zero
        options = {"desc": "DeviceGuard: loading earlier batches again", "unit": "batch", "delay": 1.0, "leave": False}
        with tqdm(total=self._place.fetches - start, disable=not is_shown, file=sys.stderr, **options) as bar:
            return _Attempt(self._trainer, self._place, way, self._attributes, self._draws, is_last=is_last).run(
                start, bar
            )

    def _load_states(self, mark: Mark) -> None:
        if self._place.after_hooks is not None and not any(map(loaders.worker_count, self._loaders)):
            self._attributes.apply(self._place.after_hooks)
        for loader, state in zip(self._loaders, mark.loader_states or (), strict=False):
            loader.load_state_dict(copy.deepcopy(state))

    def _start_iterators(self, mark: Mark | None) -> None:
        place = self._place
        with self._draws.watching(), contextlib.ExitStack() as stack:
            # Persistent workers keep the data as it was when training began.
            self._attributes.apply([])
            data_generators(self._trainer).restore(place.made.generators)
            for loader, saved in zip(self._loaders, place.loaders, strict=True):
                loaders.reset_workers(loader, running=saved.reused_workers and mark is None)
            self._attributes.apply(place.made.attributes)
            data_generators(self._trainer).restore(place.made.generators)
            if mark is not None:
                self._load_states(mark)
            for index, batches in self._batches.items():
                stack.enter_context(loaders.next_pass_reads(self._loaders[index], batches))
            fetching.start_iterators(self._trainer)
