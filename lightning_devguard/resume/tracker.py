"""Follow a fit that saves, so that each checkpoint holds what a resume needs. This only reads."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from lightning_devguard.compat import loaders, loops
from lightning_devguard.compat.events import Event, Events
from lightning_devguard.compat.ranks import gather_on_first_rank
from lightning_devguard.findings import FindingLog
from lightning_devguard.resume.data.datasets import Datasets, describe_datasets
from lightning_devguard.resume.data.facts import injected_samplers
from lightning_devguard.resume.data.place import Snapshot
from lightning_devguard.resume.data.tracker import DataTracker
from lightning_devguard.resume.owners import Inventories, hook_generators
from lightning_devguard.resume.parts import GENERATORS, PARTS, Capturing, Part
from lightning_devguard.resume.process_state import LoaderHistory, ProcessState
from lightning_devguard.resume.run_config import current_config
from lightning_devguard.resume.saved_run import STATES
from lightning_devguard.resume.stop import BeforeEndHooks
from lightning_devguard.state.gradients import PendingGradients
from lightning_devguard.state.inventory import Change
from lightning_devguard.state.rng import moved

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_ACTIVITY = "recording the state for a resume"


@dataclass(frozen=True)
class _BeforeValidation:
    """A resume repeats an interrupted validation, and so goes on from here."""

    parts: dict[str, Any]
    attributes: list[Change]
    loaders: LoaderHistory
    only_to_stop: bool


def _injected_seed(trainer: "Trainer") -> int | None:
    return next((int(sampler.seed) for sampler in injected_samplers(trainer)), None)


class RunTracker:
    """Call `data.after_batch` after each batch. For a save call `state` on every rank, and then `prepare`."""

    def __init__(
        self, trainer: "Trainer", events: Events, log: FindingLog, inventories: Inventories, gradients: PendingGradients
    ) -> None:
        self._trainer = trainer
        self._log = log
        self.inventories = inventories
        self._capturing = Capturing(trainer, gradients)
        self.data = DataTracker(trainer, events, log, inventories.data)
        self.sampler_seed: int | None = None  # of the saved run, once a resume has put it back
        self._requests: dict[str, Snapshot] = {}
        self._first_datasets: Datasets = {}
        self._validation: _BeforeValidation | None = None
        self._stop: tuple[ProcessState, BeforeEndHooks] | None = None
        for hook, event in ((loops.TRAIN, Event.TRAIN_LOADERS_SETUP), (loops.VAL, Event.VALIDATION_LOADERS_SETUP)):
            events.through(event, functools.partial(self._through_request, hook), _ACTIVITY)
        events.before(Event.EPOCH_START, self._before_epoch, _ACTIVITY)
        events.around(Event.VALIDATION, self._around_validation, _ACTIVITY)
        events.after(Event.BATCHES, self._after_batches, _ACTIVITY)

    def state(self) -> dict[str, Any]:
        """What `Manifest.resume` holds. It is empty on all ranks but the first."""
        own = None
        shared = {}
        with self._log.warn_on_error(_ACTIVITY):
            datasets = [self._first_datasets, describe_datasets(self._trainer)]
            shared = {"conditions": vars(current_config(self._trainer)), "datasets": datasets}
            own = self._process_state().to_dict()
        states = gather_on_first_rank(self._trainer, own)
        if not states or None in states:
            return {}
        # Release 0.1 reads "processes", and says that the file has no random state if it is empty.
        return shared | {STATES: states, "processes": []}

    def prepare(self, checkpoint: dict[str, Any]) -> None:
        """Set the loop counters of `checkpoint` to where training goes on, and undo a stop's end hooks in it."""
        if loops.inside_epoch(self._trainer):
            return
        if not loops.epoch_was_cut_short(self._trainer):
            loops.mark_epoch_finished(checkpoint)
            return
        loops.mark_epoch_unfinished(checkpoint)
        if self._stop is not None:
            self._stop[1].undo_hooks_in(checkpoint)

    def _process_state(self) -> ProcessState:
        if self._stop is not None:
            state, before_hooks = self._stop
            return dataclasses.replace(state, changed_at_stop=before_hooks.changed_weights())
        trainer = self._trainer
        validation = self._validation
        is_inside = loops.inside_epoch(trainer)
        has_batches_left = is_inside and not loops.after_last_batch(trainer)
        place = self.data.place() if has_batches_left else None
        if validation is None:
            parts = self._capture(PARTS)
        else:
            parts = self._capture([part for part in PARTS if not part.validation_changes_it]) | validation.parts
            place = place and dataclasses.replace(place, generators=parts.get(GENERATORS, {}))
        history = validation.loaders if validation else self._loader_history()
        return ProcessState(
            parts=parts,
            loaders=history if has_batches_left else dataclasses.replace(history, states=self._loader_states()),
            attributes=validation.attributes if validation else self.inventories.model.changes(),
            data_attributes=self.inventories.data.changes(),
            inside_epoch=is_inside,
            place=place,
            validation_pending=validation is not None and not validation.only_to_stop,
        )

    def _capture(self, parts: Iterable[Part]) -> dict[str, Any]:
        captured = {}
        for part in parts:
            with self._log.warn_on_error(f"recording {part.description}"):
                captured[part.name] = part.capture(self._capturing)
        return captured

    def _loader_history(self) -> LoaderHistory:
        trainer = self._trainer
        by_hook = loops.fit_loaders(trainer)
        return LoaderHistory(
            workers={hook: [loaders.workers_running(one) for one in found] for hook, found in by_hook.items()},
            reload_epochs={hook: loops.reload_epoch(trainer, hook) for hook in (loops.TRAIN, loops.VAL)},
            requests=dict(self._requests),
            sampler_seed=self.sampler_seed if self.sampler_seed is not None else _injected_seed(trainer),
        )

    def _loader_states(self) -> list[Any]:
        """Lightning saves those of rank 0 alone. Torchdata's state is that of one pass, and ends with it."""
        found = loops.fit_loaders(self._trainer)[loops.TRAIN]
        stateful = [loader for loader in found if loaders.is_stateful(loader)]
        return [None if loaders.is_torchdata(one) else copy.deepcopy(one.state_dict()) for one in stateful]

    def _through_request(self, hook: str, set_up: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """A hook may draw random numbers, as when it splits the data, and may count its own calls."""
        trainer = self._trainer
        if not loops.will_request_loaders(trainer, hook) or not hasattr(loops.loader_source(trainer, hook), hook):
            return set_up(*args, **kwargs)
        inventory = self.inventories.model
        generators = hook_generators(trainer, hook)
        before = generators.states()
        attributes = inventory.changes() if hook == loops.TRAIN else []
        with contextlib.nullcontext() if inventory.has_started else inventory.watching(is_validation=False):
            set_up(*args, **kwargs)
        drawn = {name: before[name] for name in moved(before, generators.states())}
        self._requests[hook] = Snapshot(drawn, attributes)
        return None

    def _before_epoch(self) -> None:
        self._stop = None
        self._validation = None
        self.note_start()

    def note_start(self) -> None:
        """This follows `on_train_start`. A resumed run repeats that hook, so what it sets is the code's."""
        if not self.inventories.model.has_started:
            self.inventories.model.note_start()
            self._first_datasets = describe_datasets(self._trainer)

    @contextlib.contextmanager
    def _around_validation(self) -> Iterator[None]:
        trainer = self._trainer
        self._validation = None
        # Training and validation may share a dataset, and with it a cache of samples.
        with (
            self.inventories.model.watching(is_validation=True) as watch,
            self.inventories.data.watching(is_validation=True),
        ):
            if not trainer.sanity_checking:
                self._validation = _BeforeValidation(
                    parts=self._capture([part for part in PARTS if part.validation_changes_it]),
                    attributes=self.inventories.model.changes(watch.before),
                    loaders=self._loader_history(),
                    only_to_stop=loops.validates_only_to_stop(trainer),
                )
            yield
            # A longer run would not have had the validation that comes with a stop, so a resume goes on from before it.
            if not (self._validation and self._validation.only_to_stop and loops.epoch_was_cut_short(trainer)):
                self._validation = None

    def _after_batches(self) -> None:
        """A run that stops inside an epoch now calls the epoch's end hooks, which a longer one does not."""
        if loops.epoch_was_cut_short(self._trainer) and loops.inside_epoch(self._trainer):
            self._stop = self._process_state(), BeforeEndHooks(self._trainer)
        self.inventories.data.note_fetching(has_ended=True)
