"""The stand-ins over which Lightning iterates in place of the training dataloaders. They change no batch."""

import functools
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from lightning_devguard.compat import loaders, loops
from lightning_devguard.findings import FindingLog
from lightning_devguard.resume.data.draws import Generators
from lightning_devguard.resume.data.passes import Pass, SavedPass, copy_state, needs_own_state
from lightning_devguard.resume.data.workers import WorkerDraws
from lightning_devguard.resume.rng_state import GLOBAL_GENERATORS, generators_under

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


class TrackedIterator:
    """Only Lightning holds it, since workers end when it is freed. `waiting` is handed out before any new batch."""

    def __init__(self, record: Pass, trainer: "Trainer") -> None:
        self.record, self.inner, self._trainer = record, record.open(), trainer
        self.waiting: list[Any] = []

    def __iter__(self) -> "TrackedIterator":
        return self

    def __next__(self) -> Any:
        if self.waiting:
            return self.waiting.pop()
        # Lightning fetches one batch ahead if the epoch has no length.
        return self.record.fetch(self.inner, self._trainer.num_training_batches == math.inf)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the Trainer drops its iterators, as it does without the guard."""
        return type(None), ()


class TrackedLoader:
    """Records the latest pass over `loader` in `current`. An iterator put in `prepared` is the next one it gives."""

    def __init__(self, loader: Any, trainer: "Trainer", log: FindingLog) -> None:
        self.loader, self._trainer, self._log = loader, trainer, log
        self.current: Pass | None = None
        self.prepared: Iterator[Any] | None = None
        self.has_run = False  # so that its state is no longer that of a new loader
        self._generators: Generators | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def __len__(self) -> int:
        return len(self.loader)

    def __reduce__(self) -> tuple[Any, ...]:
        return next, (iter([self.loader]),)  # a copy is the loader alone

    def __iter__(self) -> Iterator[Any]:
        prepared, self.prepared = self.prepared, None
        if prepared is not None:
            return prepared
        self.current = None
        with self._log.warn_on_error("following the training data"):
            record = self.new_pass()
            record.before_hooks = not loops.inside_epoch(self._trainer)
            # Asking a loader that has never run could make it start early.
            if self.has_run and needs_own_state(self.loader) and not loaders.is_torchdata(self.loader):
                record.start_state = copy_state(self.loader)
        self.has_run = True
        return iter(self.loader) if self.current is None else TrackedIterator(self.current, self._trainer)

    @functools.cached_property
    def _workers(self) -> WorkerDraws:
        return WorkerDraws(self.loader)

    def generators(self) -> Generators:
        """They are looked up for each pass, since a hook or the pass before may have replaced one."""
        seen = {id(self._trainer), id(self._trainer.lightning_module)}
        found = GLOBAL_GENERATORS | generators_under({"loader": self.loader}, seen, seeded=["loader"])
        if self._generators is None or not self._generators.are(found):
            self._generators = Generators(found)
        return self._generators

    def new_pass(self, saved: SavedPass | None = None) -> Pass:
        self.current = Pass(self.loader, self.generators(), self._workers, saved)
        return self.current

    def restart(self, saved: SavedPass, state: Any = None) -> TrackedIterator:
        """A new iterator, made as that of `saved` was. `state` is for a stateful loader."""
        loader, self.has_run = self.loader, True
        with self._workers.watching():
            self.generators().restore(saved.start)
            loaders.reset_workers(loader, running=saved.reused_workers and state is None)
        self.generators().restore(saved.start)
        if state is not None:
            loader.load_state_dict(state)
        return TrackedIterator(self.new_pass(saved), self._trainer)
