"""Go on with the training data inside a saved epoch, and say where that is not exact."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from lightning_devguard.compat import fetching, loaders, loops
from lightning_devguard.findings import Finding, Severity, format_count
from lightning_devguard.resume.data import dealing
from lightning_devguard.resume.data.facts import length_of, loader_facts
from lightning_devguard.resume.data.place import DataPlace, LoaderFacts, Snapshot
from lightning_devguard.resume.data.seek import Arrival, Doubt, Seek, Way
from lightning_devguard.resume.data.workers import WorkerDraws
from lightning_devguard.resume.owners import data_generators
from lightning_devguard.resume.put_back import PutBack
from lightning_devguard.state.inventory import Change
from lightning_devguard.state.rng import States

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_NAME = loops.TRAIN


@dataclass(frozen=True)
class SavedEpoch:
    """The place of each saved process, after `done` batches of `total`. `loader_states` are those of rank 0."""

    places: Sequence[DataPlace]
    done: int
    total: int | None
    loader_states: Sequence[Any]


@dataclass(frozen=True)
class Restored:
    """`place` is where the iterators now stand. `skipped` is true if workers did not load some of their batches."""

    place: DataPlace
    findings: list[Finding]
    skipped: bool = False


def workers_drew_finding(*, persistent: bool) -> Finding:
    order = "The order of the samples is kept, and random augmentation differs."
    if persistent:
        message = f"{_NAME} has persistent workers that draw random numbers, and their state cannot be saved. {order}"
        fix = "pass persistent_workers=False from the start of a run."
        return Finding("warning", "persistent-workers", _NAME, message, fix)
    message = f"The workers of {_NAME} draw random numbers, and some earlier batches were skipped. {order}"
    fix = "seed a generator in __getitem__ from the epoch and the sample's index."
    return Finding("warning", "data-differs", _NAME, message, fix)


def _doubt_finding(doubt: Doubt, place: DataPlace) -> Finding:
    is_persistent = any(facts.reused_workers for facts in place.loaders)
    if doubt is Doubt.WORKERS_DRAW:
        return workers_drew_finding(persistent=is_persistent)
    message = f"{_NAME} may not be where the saved run left it: {doubt.value}. Samples may repeat or be skipped."
    fix = (
        "keep the data and its seed as they were, and give the loader, the dataset and the sampler a generator "
        "of their own. If they keep other state, use StatefulDataLoader and give them state_dict() and "
        "load_state_dict()."
    )
    if is_persistent:
        fix = "pass persistent_workers=False from the start of a run, since their state cannot be saved."
    return Finding("warning", "persistent-workers" if is_persistent else "data-differs", _NAME, message, fix)


def _replay_note(found: Sequence[Any], fetches: int, seconds: float) -> Finding:
    if any(map(loaders.needs_own_state, found)):
        reason = "its saved state did not lead to the same batch"
        fix = ""
    elif all(map(loaders.reads_by_index, found)):
        reason = "its workers or its sampler draw random numbers as they go"
        fix = "to skip by index instead, seed a generator in __getitem__ from the epoch and the sample's index."
    else:
        reason = "it has no indices to skip"
        fix = "to go on at once, use StatefulDataLoader and give the dataset state_dict() and load_state_dict()."
    message = f"{fetches} batches of {_NAME} were loaded again in {seconds:.1f} s, since {reason}."
    return Finding("note", "data-replayed", _NAME, message, fix)


def starts_again(name: str, reason: str) -> Finding:
    message = f"{name} cannot go on where it was, since {reason}. Samples may repeat or be skipped in this epoch."
    fix = "finish this epoch with the saved run's processes, batch size and data, and change them at its end."
    return Finding("warning", "mid-epoch-resume", name, message, fix)


def _dealt_finding(name: str, change: str, batches: int, *, is_sure: bool) -> Finding:
    severity: Severity = "note" if is_sure else "warning"
    message = (
        f"{name} finishes this epoch with each remaining sample once, in {batches} batches for each process. "
        f"Since {change}, their order, their augmentation and the epoch's logged means differ from the saved run's."
    )
    if not is_sure:
        message += " Its sampler was run again to find the used samples. If it gave another order, some will repeat."
    return Finding(severity, "samples-dealt-anew", name, message)


class DataRestorer:
    """Makes the iterators with which one resumed epoch goes on."""

    def __init__(self, trainer: "Trainer", saved: SavedEpoch, attributes: PutBack, draws: WorkerDraws) -> None:
        self._trainer = trainer
        self._saved = saved
        self._attributes = attributes
        self._draws = draws
        self._loaders = loops.fit_loaders(trainer)[loops.TRAIN]
        self._facts = [loader_facts(loader) for loader in self._loaders]
        self._own = saved.places[trainer.global_rank % len(saved.places)]

    def run(self, final_attributes: Sequence[Change]) -> Restored:
        if len(self._own.loaders) != len(self._loaders):
            reason = f"the saved run had {format_count(len(self._own.loaders), 'training loader')}"
            self._attributes.apply(final_attributes)
            return Restored(self._start_pass(self._facts, {}, self._saved.done), [starts_again(_NAME, reason)])
        if change := next(self._changes(), ""):
            return self._take_over(change, final_attributes)
        restored = self._seek()
        self._attributes.apply(final_attributes)
        return restored

    def _changes(self) -> Iterator[str]:
        """Why the loaders cannot give the batches of the saved pass."""
        if len(self._saved.places) != self._trainer.world_size:
            yield f"it had {len(self._saved.places)} process(es) and now has {self._trainer.world_size}"
        for old, new in zip(self._own.loaders, self._facts, strict=True):
            if old.batch_size != new.batch_size:
                yield f"it had {old.batch_size} samples in a batch and now has {new.batch_size}"
            if old.length != new.length:
                yield f"it had {old.length} samples and now has {new.length}"

    def _restore_generators(self, states: States) -> None:
        data_generators(self._trainer).restore(states)

    def _fixed_batches(self, index: int) -> Any:
        """The batches of indices that a loader has to read, if its own sampler would now give others."""
        loader = self._loaders[index]
        old = self._own.loaders[index]
        if old.left_out is not None:
            samples = dealing.epoch_samples(loader, self._facts[index], self._trainer.world_size)
            facts = dataclasses.replace(self._facts[index], left_out=old.left_out)
            return None if samples is None else dealing.deal(samples, facts, self._trainer.current_epoch)
        # With workers a sampler shuffles when the iterator is made, and without them at the first fetch.
        shuffles_as_before = bool(old.workers) == bool(loaders.worker_count(loader))
        if shuffles_as_before or not loaders.reads_by_index(loader) or loader.batch_sampler is None:
            return None
        self._attributes.apply(self._own.after_hooks or self._own.made.attributes)
        return dealing.draw_order(loader.batch_sampler, loader, old, self._own, self._restore_generators)

    def _seek(self) -> Restored:
        place = self._own
        fixed = {index: batches for index in range(len(self._loaders)) if (batches := self._fixed_batches(index))}
        arrival = Seek(self._trainer, place, self._attributes, self._draws, fixed).run()
        progress = fetching.Progress(place.fetches, self._saved.done, place.used_up, arrival.waiting)
        fetching.go_on(self._trainer, progress)
        return Restored(place, list(self._seek_findings(arrival)), arrival.left_batches_out and arrival.way is Way.SKIP)

    def _seek_findings(self, arrival: Arrival) -> Iterator[Finding]:
        place = self._own
        # With only a few batches behind it, a stateful loader has no state to go on from yet.
        is_brief = place.fetches <= 2 and any(map(loaders.needs_own_state, self._loaders))
        if arrival.way is Way.REPLAY and not is_brief:
            yield _replay_note(self._loaders, place.fetches, arrival.seconds)
        for loader, old, new in zip(self._loaders, place.loaders, self._facts, strict=True):
            if old.workers != new.workers and loaders.reads_by_index(loader):
                message = (
                    f"{_NAME} had {old.workers} worker(s) and now has {new.workers}. The order of the samples is kept, "
                    "and any random augmentation differs."
                )
                yield Finding("note", "workers-changed", _NAME, message, f"pass num_workers={old.workers}.")
                return
        if arrival.doubt is not None:
            yield _doubt_finding(arrival.doubt, place)

    def _used_by(self, place: DataPlace, index: int, samples: np.ndarray) -> np.ndarray | None:
        """The indices that one saved process had trained on."""
        old = place.loaders[index]
        epoch = self._trainer.current_epoch
        if not (old.length and old.batch_size):
            return None
        earlier = np.flatnonzero(dealing.unpack(old.left_out, old.length))
        if old.used is not None:
            return np.concatenate([earlier, np.flatnonzero(dealing.unpack(old.used, old.length))])
        if old.left_out is not None:
            batches = dealing.deal(samples[samples < old.length], old, epoch)[: place.trained]
            return np.concatenate([earlier, np.fromiter(itertools.chain(*batches), np.int64)])
        self._attributes.apply(place.after_hooks or place.made.attributes)
        order = dealing.saved_order(self._loaders[index], old, place, epoch, self._restore_generators)
        return None if order is None else np.array(order[: place.trained * old.batch_size], np.int64)

    def _deal(self, index: int) -> tuple[LoaderFacts, dealing.Batches] | None:
        loader = self._loaders[index]
        facts = self._facts[index]
        if loaders.needs_own_state(loader):
            return None
        samples = dealing.epoch_samples(loader, facts, self._trainer.world_size)
        if samples is None or facts.length is None:
            return None
        used = np.zeros(facts.length, bool)
        for place in self._saved.places:
            if (indices := self._used_by(place, index, samples)) is None:
                return None
            used[indices[indices < facts.length]] = True
        facts = dataclasses.replace(facts, left_out=dealing.pack(used))
        return facts, dealing.deal(samples, facts, self._trainer.current_epoch)

    def _take_over(self, change: str, final_attributes: Sequence[Change]) -> Restored:
        """Start a pass over the samples that the saved processes had not used."""
        findings = []
        facts = list(self._facts)
        batches = {}
        states = iter(self._saved.loader_states)
        own_generators = data_generators(self._trainer).states()
        unfinished = [index for index in range(len(facts)) if not any(self._own.used_up[index : index + 1])]
        for index, loader in enumerate(self._loaders):
            name = f"{_NAME}[{index}]" if len(facts) > 1 else _NAME
            state = next(states, None) if loaders.is_stateful(loader) else None
            if index not in unfinished:
                continue
            if (dealt := self._deal(index)) is not None:
                facts[index], batches[index] = dealt
                old = self._own.loaders[index]
                is_sure = old.order != "other" or old.used is not None
                findings.append(_dealt_finding(name, change, len(batches[index]), is_sure=is_sure))
                continue
            if state is not None and loaders.needs_own_state(loader):
                loader.load_state_dict(state)  # some loaders can share out the state of any one process
            findings.append(starts_again(name, change))
        self._attributes.apply(final_attributes)
        self._restore_generators(own_generators)
        done = self._batches_done([len(batches[index]) if index in batches else None for index in unfinished])
        loops.set_batches_done(self._trainer, done)
        return Restored(self._start_pass(facts, batches, done), findings)

    def _start_pass(self, facts: list[LoaderFacts], batches: dict[int, dealing.Batches], done: int) -> DataPlace:
        made = Snapshot(data_generators(self._trainer).states(), self._attributes.inventory.changes())
        with contextlib.ExitStack() as stack:
            for index, dealt in batches.items():
                stack.enter_context(loaders.next_pass_reads(self._loaders[index], dealt))
            fetching.start_iterators(self._trainer)
        waiting = None if math.isfinite(self._trainer.num_training_batches) else fetching.fetch(self._trainer)
        fetching.go_on(self._trainer, fetching.Progress(fetching.fetch_count(self._trainer), done, waiting=waiting))
        return DataPlace(facts, made)

    def _batches_done(self, left: list[int | None]) -> int:
        """The count from which the epoch ends with the last of its remaining batches, or keeps its share of them."""
        saved = self._saved
        if not saved.total or not math.isfinite(self._trainer.num_training_batches):
            return saved.done
        total = int(self._trainer.num_training_batches)
        share = math.ceil((saved.total - saved.done) * total / saved.total)
        known = [batches for batches in left if batches is not None]
        if not known or len(known) < len(left):
            return total - share
        pick = min if fetching.ends_with_shortest_loader(self._trainer) else max
        is_limited = total < pick(length_of(loader) or math.inf for loader in self._loaders)
        return max(0, total - (min(share, pick(known)) if is_limited else pick(known)))
