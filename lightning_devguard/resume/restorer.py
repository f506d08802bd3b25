"""Bring a fit to the state that a portable checkpoint holds for it, at the start of its first epoch."""

import contextlib
import copy
import dataclasses
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from lightning_devguard.compat import fetching, loaders, loops
from lightning_devguard.compat.events import Event, Events
from lightning_devguard.compat.lightning import lightning_package
from lightning_devguard.compat.loops import TRAIN, VAL
from lightning_devguard.findings import Finding, FindingLog, format_names
from lightning_devguard.resume.data.place import DataPlace
from lightning_devguard.resume.data.requests import TrainRequests, ValidationRequests, keep_sampler_seed
from lightning_devguard.resume.data.restore import DataRestorer, SavedEpoch, starts_again, workers_drew_finding
from lightning_devguard.resume.data.workers import WorkerDraws
from lightning_devguard.resume.owners import Inventories, all_generators
from lightning_devguard.resume.parts import GENERATORS, PARTS, Restoring
from lightning_devguard.resume.put_back import PutBack, copies_of_loaded_weights, put_back_note
from lightning_devguard.resume.saved_run import SavedRun
from lightning_devguard.resume.tracker import RunTracker
from lightning_devguard.state.inventory import ABSENT, USED_ITERATOR, Change, Inventory

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_PLACE = "restoring the place in the training data"
_ATTRIBUTES = "putting back the attributes that training changed"


def _ended_twice(weights: Sequence[str]) -> Finding:
    message = (
        f"The saved run stopped inside this epoch, and its on_train_epoch_end then changed {format_names(weights)}. "
        "An unbroken run does that only at the epoch's end."
    )
    fix = "return early from that hook unless trainer.is_last_batch."
    return Finding("warning", "epoch-ended-twice", "on_train_epoch_end", message, fix)


def _without_iterators(changes: Sequence[Change]) -> list[Change]:
    """Inside an epoch, the seek makes a stream's iterators anew, and its checksums show whether that was enough."""
    return [change for change in changes if change.saved != USED_ITERATOR]


@contextlib.contextmanager
def _without_restart_warning() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "You're resuming from a checkpoint that ended before")
        yield


class Restorer:
    """Made when the checkpoint is loaded. It restores nothing more unless `start_epoch` is called."""

    def __init__(
        self,
        trainer: "Trainer",
        events: Events,
        log: FindingLog,
        saved: SavedRun,
        inventories: Inventories,
        tracker: RunTracker | None,
    ) -> None:
        assert saved.position is not None
        self._trainer = trainer
        self._events = events
        self._log = log
        self._saved = saved
        self._position = saved.position
        self._own = saved.process(trainer.global_rank)
        if len(saved.processes) < trainer.world_size:  # then each process keeps the random state of its own seed
            self._own = dataclasses.replace(self._own, parts={})
        self._inventories = inventories
        self._tracker = tracker
        self._put_backs: list[PutBack] = []
        self._findings: list[Finding] = []
        self._watch = contextlib.ExitStack()
        self._report: Callable[[list[Finding]], None] | None = None
        epoch = saved.position.epoch + (not saved.inside_epoch)
        self._train = TrainRequests(trainer, events, self._own, inventories, epoch)
        self._validation = ValidationRequests(trainer, events, self._own, epoch)
        self._first_batches = events.after(Event.BATCHES_START, self._before_batches, _PLACE)
        if self._own.loaders.sampler_seed is not None:
            keep_sampler_seed(trainer, events, self._own.loaders.sampler_seed)
        if tracker is not None:
            tracker.sampler_seed = self._own.loaders.sampler_seed

    def start_epoch(self, start: Callable[[], None], report: Callable[[list[Finding]], None]) -> None:
        """Call this in place of `start`, with which Lightning begins the first epoch and runs its start hooks.

        `report` gets the findings just before the first batch.
        """
        self._report = report
        self._train.close()
        if self._tracker is not None:
            self._tracker.note_start()
        with self._log.warn_on_error(_ATTRIBUTES):
            self._put_back_model()
        if not self._train.is_reload:
            loops.set_reload_epoch(self._trainer, TRAIN, self._own.loaders.reload_epochs[TRAIN])
        if self._saved.inside_epoch:
            self._events.around_next(Event.BATCHES_RESET, _without_restart_warning, _PLACE)
            loops.reenter_epoch(self._trainer, start)
            return
        with self._log.warn_on_error(_PLACE):
            self._restore_loaders_between_passes()
        loops.forget_restart(self._trainer, new_iterator=True)
        self._restore_parts()
        start()

    def close(self) -> None:
        self._watch.close()

    def _put_back(self, inventory: Inventory, snapshots: list[list[Change]]) -> PutBack:
        put_back = PutBack(inventory, snapshots, self._trainer.strategy.root_device)
        self._put_backs.append(put_back)
        return put_back

    def _put_back_model(self) -> None:
        request = self._own.loaders.requests.get(TRAIN)
        changes = [change for change in self._own.attributes if change.key not in self._train.advanced]
        if self._trainer.global_rank >= len(self._saved.processes):
            changes = [change for change in changes if not self._is_the_saved_rank(change)]
        self._findings += copies_of_loaded_weights(self._inventories.model, self._own.attributes)
        self._put_back(self._inventories.model, [request.attributes if request else [], changes]).apply(changes)

    def _is_the_saved_rank(self, change: Change) -> bool:
        """A new process takes over another's attributes, but not a note of that one's rank."""
        rank = self._trainer.global_rank % len(self._saved.processes)
        return change.given[:1] in ([ABSENT], ["None"]) and change.saved == str(rank)

    def _restore_loaders_between_passes(self) -> None:
        """Leave the training loaders as their last pass left them."""
        trainer = self._trainer
        if self._train.is_reload:
            return
        found = loops.fit_loaders(trainer)[TRAIN]
        put_back = self._put_back(self._inventories.data, [self._own.data_attributes])
        running = [loader for loader, runs in zip(found, self._own.loaders.workers[TRAIN], strict=False) if runs]
        if running:
            # Workers that took the script's seed would repeat the augmentations of epoch 0 after every restart.
            all_generators(trainer).restore(self._own.parts.get(GENERATORS, {}))
            with self._watch_workers(WorkerDraws(running), persistent=True).watching():
                for loader in running:
                    loaders.reset_workers(loader, running=True)
        for loader in found if self._saved.inside_epoch else ():
            # Asked for its state at the epoch's end, an unread StatefulDataLoader would start the next pass early.
            if loaders.is_torchdata(loader) and not loaders.workers_running(loader):
                iter(loader)
        put_back.apply(self._own.data_attributes)
        self._load_loader_states(found)

    def _load_loader_states(self, found: list[Any]) -> None:
        trainer = self._trainer
        is_same_count = len(self._saved.processes) == trainer.world_size
        states = self._own.loaders.states if is_same_count else self._position.loader_states
        stateful = [loader for loader in found if loaders.is_stateful(loader)]
        if len(stateful) == len(states):
            for loader, state in zip(stateful, states, strict=True):
                if not loaders.is_torchdata(loader):
                    loader.load_state_dict(copy.deepcopy(state))

    def _watch_workers(self, draws: WorkerDraws, *, persistent: bool) -> WorkerDraws:
        """Warn when the first epoch ends, if workers turn out to draw numbers from a state that was not restored."""

        def warn_of_draws() -> None:
            draws.stop()
            if draws.from_any:
                self._log.add(workers_drew_finding(persistent=persistent))

        self._watch.callback(warn_of_draws)
        self._watch.enter_context(self._events.after(Event.BATCHES, self._watch.close, _PLACE))
        return draws

    def _restore_parts(self) -> None:
        trainer = self._trainer
        with self._log.warn_on_error("restoring the validation loaders"):
            self._validation.go_on()
        for part in PARTS:
            saved = [process.parts[part.name] for process in self._saved.processes if part.name in process.parts]
            if len(saved) < len(self._saved.processes):
                continue
            if part.name == GENERATORS:
                saved = [self._generators_to_go_on_with(states) for states in saved]
            with self._log.warn_on_error(f"restoring {part.description}"):
                finding = part.restore(Restoring(trainer, self._events, saved, self._own.place is not None))
                self._findings += [finding] if finding else []

    def _generators_to_go_on_with(self, saved: dict[str, Any]) -> dict[str, Any]:
        """Loaders that a hook has made anew keep the generators that it gave them."""
        states = saved | self._train.generators
        is_made_anew = self._validation.is_reload and hasattr(loops.loader_source(self._trainer, VAL), VAL)
        return {name: state for name, state in states.items() if not (is_made_anew and name.startswith(VAL))}

    def _restore_place(self) -> DataPlace | None:
        own = self._own
        if own.place is None:
            self._restore_loaders_between_passes()
            return None
        places = [process.place for process in self._saved.processes if process.place is not None]
        position = self._position
        saved = SavedEpoch(places, position.batches, self._saved.config.batches_per_epoch, position.loader_states)
        moments = [own.place.made.attributes, own.place.after_hooks or [], own.data_attributes]
        put_back = self._put_back(self._inventories.data, [_without_iterators(changes) for changes in moments])
        draws = WorkerDraws(loops.fit_loaders(self._trainer)[TRAIN])
        restored = DataRestorer(self._trainer, saved, put_back, draws).run(own.data_attributes)
        self._findings += restored.findings
        is_persistent = any(facts.reused_workers for facts in restored.place.loaders)
        if (restored.skipped or is_persistent) and all(one.kind == "data-replayed" for one in restored.findings):
            self._watch_workers(draws, persistent=is_persistent)
        else:
            draws.stop()
        return restored.place

    def _call_lightnings_start_hooks(self) -> None:
        """These two are written to be called again: one sets up its bar, the other brings back its scheduler."""
        trainer = self._trainer
        kinds = lightning_package(trainer).callbacks
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(callback, (kinds.ProgressBar, kinds.StochasticWeightAveraging)):
                callback.on_train_epoch_start(trainer, trainer.lightning_module)

    def _go_on_inside_epoch(self) -> None:
        trainer = self._trainer
        loops.forget_restart(trainer, new_iterator=True)
        self._call_lightnings_start_hooks()
        place = None
        with self._log.warn_on_error(_PLACE):
            place = self._restore_place()
        if place is None and not loops.after_last_batch(trainer):
            self._findings.append(starts_again(TRAIN, "its place in the epoch could not be restored"))
            fetching.restart_fetcher(self._trainer)
        self._restore_parts()
        if self._tracker is not None:
            self._tracker.data.follow(place)
        if self._own.changed_at_stop:
            self._findings.append(_ended_twice(self._own.changed_at_stop))

    def _before_batches(self) -> None:
        """Lightning has reset its loop for the epoch, and fetches next."""
        self._first_batches.close()
        if self._report is None:  # a tuner is running the loop, or has discarded the checkpoint
            self._train.close()
            if self._train.iterators_are_unread():
                fetching.restart_fetcher(self._trainer)
            return
        if self._saved.inside_epoch:
            self._go_on_inside_epoch()
        with self._log.warn_on_error(_ATTRIBUTES):
            self._describe_attributes()
        self._report(self._findings)
        self._finish_batch()

    def _finish_batch(self) -> None:
        """Run the validation that the save interrupted."""
        if not (self._own.validation_pending and self._trainer.enable_validation):
            return
        with self._events.through(Event.VALIDATION_DUE, lambda *args, **kwargs: True, "repeating the validation"):
            try:
                loops.finish_batch(self._trainer)
            except Exception as error:
                self._log.pass_on(error)
                raise

    def _describe_attributes(self) -> None:
        trains = [one for one in (self._train.put_back, self._train.data_put_back) if one is not None]
        paths = list(dict.fromkeys(path for one in (*trains, *self._put_backs) for path in one.restored()))
        if paths:
            self._findings.append(put_back_note(paths))
        # A loader with a state of its own answers for whatever it keeps.
        found = loops.fit_loaders(self._trainer)[TRAIN]
        restore_themselves = all(loaders.needs_own_state(one) and not loaders.is_torchdata(one) for one in found)
        for put_back in (*self._put_backs, *filter(None, [self._train.data_put_back])):
            if put_back.inventory is self._inventories.model or not restore_themselves:
                self._findings += put_back.findings()
