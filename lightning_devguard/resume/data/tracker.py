"""Follow the place in the training data of a fit that saves. This only reads, and leaves most fetches alone."""

import contextlib
import copy
import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from lightning_devguard.compat import fetching, loaders, loops
from lightning_devguard.compat.events import Event, Events
from lightning_devguard.findings import FindingLog
from lightning_devguard.resume.data.checksum import fetch_checksums
from lightning_devguard.resume.data.facts import cycle_lengths, loader_facts
from lightning_devguard.resume.data.place import DataPlace, Mark, Snapshot
from lightning_devguard.resume.owners import data_generators
from lightning_devguard.state.inventory import Inventory

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_ACTIVITY = "following the training data"
# A resume from a loader's own state loads the batches since the last mark again, so at most this many.
_LONGEST_GAP = 256


def next_mark(fetches: int, cycles: list[int]) -> int:
    """The first count from `fetches` on that gets a mark: 0, 1, 4, 16, 64, each 256th, and where a loader cycles."""
    regular = next((count for count in (0, 1, 4, 16, 64) if count >= fetches), None)
    gaps = cycles if regular is not None else [*cycles, _LONGEST_GAP]
    multiples = [math.ceil(fetches / gap) * gap for gap in gaps]
    return min(multiples if regular is None else [regular, *multiples])


def _needed(marks: list[Mark], cycles: list[int]) -> list[Mark]:
    """The first mark, the last two, and the latest start of each cycling loader. The last may never get its fetch."""
    wanted = {marks[0].fetch, *(mark.fetch for mark in marks[-2:])}
    for length in cycles:
        wanted.update([mark.fetch for mark in marks if mark.fetch % length == 0][-2:])
    return [mark for mark in marks if mark.fetch in wanted]


class DataTracker:
    """Notes what each epoch's iterators start from, and marks a few of their fetches."""

    def __init__(self, trainer: "Trainer", events: Events, log: FindingLog, inventory: Inventory) -> None:
        self._trainer = trainer
        self._events = events
        self._log = log
        self._inventory = inventory
        self._place: DataPlace | None = None
        self._cycles: list[int] = []
        self._batches_to_mark: float = math.inf
        self._awaiting_batch = contextlib.ExitStack()
        events.after(Event.TRAIN_LOADERS_READY, self._on_new_loaders, _ACTIVITY)
        events.around(Event.BATCHES_START, self._around_batches_start, _ACTIVITY)

    def before_iterators(self) -> DataPlace:
        """What a pass starts from, if its iterators are made now."""
        facts = [loader_facts(loader) for loader in loops.fit_loaders(self._trainer)[loops.TRAIN]]
        return DataPlace(facts, Snapshot(data_generators(self._trainer).states(), self._inventory.changes()))

    def follow(self, place: DataPlace | None) -> None:
        """Go on from `place`, at which the iterators stand. None if that is not known."""
        self._place = place
        if place is None:
            self._batches_to_mark = math.inf
            return
        self._cycles = cycle_lengths(self._trainer)
        fetches = fetching.fetch_count(self._trainer)
        self._batches_to_mark = next_mark(fetches, self._cycles) - fetches
        if not self._batches_to_mark:
            self._mark_next_fetch()

    def after_batch(self) -> None:
        self._batches_to_mark -= 1
        if self._batches_to_mark <= 0:
            with self._log.warn_on_error(_ACTIVITY):
                self._mark_next_fetch()

    def place(self) -> DataPlace | None:
        """None if the guard has lost track."""
        if self._place is None:
            return None
        waiting = fetching.prefetched(self._trainer)
        return dataclasses.replace(
            self._place,
            fetches=fetching.fetch_count(self._trainer),
            waiting=None if waiting is None else fetch_checksums(waiting),
            used_up=fetching.used_up(self._trainer),
            generators=data_generators(self._trainer).states(),
        )

    def _on_new_loaders(self) -> None:
        """Lightning makes iterators at once. They serve the first epoch, although its start hooks are still to come."""
        self.follow(None)
        self._inventory.note_start()
        self._place = self.before_iterators()

    @contextlib.contextmanager
    def _around_batches_start(self) -> Iterator[None]:
        earlier = self._place
        self.follow(None)
        place = self.before_iterators()
        self._inventory.note_fetching(has_ended=False)
        iterators = fetching.iterator_reference(self._trainer)
        yield
        if earlier is not None and iterators() is fetching.iterator_reference(self._trainer)():
            place = dataclasses.replace(earlier, after_hooks=place.made.attributes)
        self.follow(place)

    def _loader_states(self) -> list[Any] | None:
        found = loops.fit_loaders(self._trainer)[loops.TRAIN]
        if not (all(map(loaders.is_stateful, found)) and any(map(loaders.needs_own_state, found))):
            return None
        try:
            return copy.deepcopy([loader.state_dict() for loader in found])
        except Exception:  # the loaders can still be replayed
            return None

    def _mark_next_fetch(self) -> None:
        assert self._place is not None
        count = fetching.fetch_count(self._trainer)
        self._batches_to_mark = next_mark(count + 1, self._cycles) - count
        # A loader that has not fetched yet may still show the state of its last pass.
        mark = Mark(count, data_generators(self._trainer).states(), self._loader_states() if count else None)
        earlier = [one for one in self._place.marks if one.fetch < count]
        self._place = dataclasses.replace(self._place, marks=_needed([*earlier, mark], self._cycles))
        self._awaiting_batch.close()
        self._awaiting_batch = self._events.through(Event.BATCH_CAST, self._take_checksums, _ACTIVITY)

    def _take_checksums(self, cast: Callable[..., Any], batch: Any, *args: Any, **kwargs: Any) -> Any:
        """The cast is the first thing that Lightning does to a batch. Hooks and steps may edit it later."""
        if self._trainer.training and self._place is not None and self._place.marks:
            self._awaiting_batch.close()
            *earlier, mark = self._place.marks
            if fetching.fetch_count(self._trainer) == mark.fetch + 1:
                fetched = fetching.prefetched(self._trainer) or fetching.split_by_loader(self._trainer, batch)
                mark = dataclasses.replace(mark, checksums=fetch_checksums(fetched))
                self._place = dataclasses.replace(self._place, marks=[*earlier, mark])
        return cast(batch, *args, **kwargs)
