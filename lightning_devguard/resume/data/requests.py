"""Lightning's first calls of `train_dataloader()` and `val_dataloader()` in a resume.

It makes them before training goes on, and so at another moment than an unbroken run. Each call either repeats the
saved run's latest one, or is the reload that the saved run would have made next.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from lightning_devguard.compat import fetching, loaders, loops
from lightning_devguard.compat.events import Event, Events
from lightning_devguard.compat.loops import TRAIN, VAL
from lightning_devguard.resume.data.facts import injected_samplers
from lightning_devguard.resume.data.place import Snapshot
from lightning_devguard.resume.owners import Inventories, all_generators, held_generators, hook_generators
from lightning_devguard.resume.parts import GENERATORS
from lightning_devguard.resume.process_state import ProcessState
from lightning_devguard.resume.put_back import PutBack
from lightning_devguard.state.inventory import Key
from lightning_devguard.state.objects import objects_under
from lightning_devguard.state.rng import Generators, States, moved

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_ACTIVITY = "asking for the saved run's dataloaders"


def _is_reload_due(trainer: "Trainer", saved: ProcessState, hook: str, epoch: int) -> bool:
    if hook not in saved.loaders.workers:  # the saved run had not called the hook yet
        return True
    every = trainer.reload_dataloaders_every_n_epochs  # type: ignore[attr-defined]
    return bool(every) and epoch - saved.loaders.reload_epochs[hook] >= every


@contextlib.contextmanager
def _drawing_from(generators: Generators, states: States) -> Iterator[None]:
    own = generators.states()
    generators.restore(states)
    try:
        yield
    finally:
        generators.restore({name: own[name] for name in states if name in own})


def keep_sampler_seed(trainer: "Trainer", events: Events, seed: int) -> None:
    """Give the saved run's seed to the samplers that Lightning injects, which it does again at every reload."""

    def set_seed() -> None:
        for sampler in injected_samplers(trainer):
            sampler.seed = seed

    events.before(Event.TRAIN_LOADERS_READY, set_seed, _ACTIVITY)
    events.after(Event.VALIDATION_LOADERS_SETUP, set_seed, _ACTIVITY)


class TrainRequests:
    """Serves `train_dataloader()` until training goes on with `epoch`.

    Attributes:
        is_reload: Whether the call is the reload that comes with `epoch`.
        generators: After such a reload, the states from which training goes on.
        advanced: The attributes that such a reload has changed, and that are not to be put back again.
        put_back: Of the model's attributes, if the call needed them.
        data_put_back: Of the attributes of those datasets and samplers that outlast a reload.
    """

    def __init__(
        self, trainer: "Trainer", events: Events, saved: ProcessState, inventories: Inventories, epoch: int
    ) -> None:
        self._trainer = trainer
        self._events = events
        self._saved = saved
        self._inventories = inventories
        self._request = saved.loaders.requests.get(TRAIN, Snapshot())
        self._unread: Callable[[], Any] = lambda: None
        self.is_reload = not saved.inside_epoch and _is_reload_due(trainer, saved, TRAIN, epoch)
        self.generators: States = {}
        self.advanced: set[Key] = set()
        self.put_back: PutBack | None = None
        self.data_put_back: PutBack | None = None
        self._subscription = events.through(Event.TRAIN_LOADERS_SETUP, self._through_setup, _ACTIVITY)

    def close(self) -> None:
        self._subscription.close()

    def iterators_are_unread(self) -> bool:
        """Whether Lightning still has the empty iterators that stood in for the real ones."""
        unread = self._unread()
        return unread is not None and unread is fetching.iterator_reference(self._trainer)()

    def _through_setup(self, set_up: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if not loops.will_request_loaders(self._trainer, TRAIN):
            return set_up(*args, **kwargs)
        with self._reloading() if self.is_reload else self._repeating():
            return set_up(*args, **kwargs)

    def _set_model_attributes(self, moment: Snapshot) -> None:
        """A hook that is called again and again may read what training has changed."""
        snapshots = [self._request.attributes, self._saved.attributes]
        self.put_back = self.put_back or PutBack(self._inventories.model, snapshots, self._trainer.strategy.root_device)
        self.put_back.apply(moment.attributes)

    @contextlib.contextmanager
    def _repeating(self) -> Iterator[None]:
        trainer = self._trainer
        if trainer.reload_dataloaders_every_n_epochs:  # type: ignore[attr-defined]
            self._set_model_attributes(self._request)
        with contextlib.ExitStack() as stack:

            def leave_unread() -> None:
                stack.enter_context(fetching.loaders_unread(trainer))

            stack.enter_context(_drawing_from(hook_generators(trainer, TRAIN), self._request.generators))
            stack.enter_context(self._events.after(Event.TRAIN_LOADERS_READY, leave_unread, _ACTIVITY))
            yield
        if TRAIN in loops.fit_loaders(trainer):
            self._unread = fetching.iterator_reference(trainer)

    @contextlib.contextmanager
    def _reloading(self) -> Iterator[None]:
        trainer = self._trainer
        states = self._saved.parts.get(GENERATORS, {})
        self._set_model_attributes(Snapshot(attributes=self._saved.attributes))
        all_generators(trainer).restore(states)
        restored = {id(generator) for name, generator in held_generators(trainer).items() if name in states}
        # Objects that the hook does not make anew go on from their saved state.
        lasting = objects_under({"source": loops.loader_source(trainer, TRAIN)}, [trainer])
        lasting_ids = {id(node) for node in lasting.values()}

        def restore_lasting_data() -> None:
            owners = self._inventories.data.owners()
            changes = self._saved.data_attributes
            changes = [one for one in changes if one.owner in owners and id(owners[one.owner].node) in lasting_ids]
            self.data_put_back = PutBack(self._inventories.data, [changes], trainer.strategy.root_device)
            self.data_put_back.apply(changes)
            held = {name: one for name, one in held_generators(trainer).items() if id(one) in lasting_ids - restored}
            Generators(held).restore({name: states[name] for name in held.keys() & states.keys()})

        with (
            self._events.after(Event.TRAIN_LOADERS_READY, restore_lasting_data, _ACTIVITY),
            self._inventories.model.watching(is_validation=False) as watch,
        ):
            yield
        self.advanced = watch.changed
        self.generators = all_generators(trainer).states()


class ValidationRequests:
    """Serves `val_dataloader()` until its first call after training has gone on with `epoch`."""

    def __init__(self, trainer: "Trainer", events: Events, saved: ProcessState, epoch: int) -> None:
        self._trainer = trainer
        self._saved = saved
        self._epoch = epoch
        self._is_training = False
        self._drew_too_early = False
        self._subscription = events.through(Event.VALIDATION_LOADERS_SETUP, self._through_setup, _ACTIVITY)

    @property
    def is_reload(self) -> bool:
        return _is_reload_due(self._trainer, self._saved, VAL, max(self._epoch, self._trainer.current_epoch))

    def go_on(self) -> None:
        """Call this when training goes on, and before the generators are restored."""
        trainer = self._trainer
        self._is_training = True
        if VAL not in loops.fit_loaders(trainer):
            return
        self._subscription.close()
        self._reset_workers()
        # The hook's random numbers have to come from their place in the run, which takes one more call.
        if self._drew_too_early and VAL in self._saved.loaders.workers:
            loops.set_reload_epoch(trainer, VAL, self._saved.loaders.reload_epochs[VAL])
        elif self._drew_too_early:
            loops.forget_val_loaders(trainer)

    def _reset_workers(self) -> None:
        """Starting persistent workers draws a seed, and going on with them does not."""
        running = [] if self.is_reload else self._saved.loaders.workers[VAL]
        for index, loader in enumerate(loops.fit_loaders(self._trainer).get(VAL, ())):
            should_run = any(running[index : index + 1])
            if loaders.workers_running(loader) != should_run:
                loaders.reset_workers(loader, running=should_run)

    def _through_setup(self, set_up: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if not loops.will_request_loaders(self._trainer, VAL):
            return set_up(*args, **kwargs)
        if self._is_training:
            self._subscription.close()
        with self._reloading() if self.is_reload else self._repeating():
            return set_up(*args, **kwargs)

    @contextlib.contextmanager
    def _reloading(self) -> Iterator[None]:
        generators = hook_generators(self._trainer, VAL)
        before = generators.states()
        yield
        self._drew_too_early = bool(moved(before, generators.states()))

    @contextlib.contextmanager
    def _repeating(self) -> Iterator[None]:
        trainer = self._trainer
        request = self._saved.loaders.requests.get(VAL, Snapshot())
        with _drawing_from(hook_generators(trainer, VAL), request.generators):
            yield
        loops.set_reload_epoch(trainer, VAL, self._saved.loaders.reload_epochs[VAL])
        if self._is_training:  # the other generators have gone on since the save
            saved = self._saved.parts.get(GENERATORS, {})
            states = all_generators(trainer).states() | {name: saved[name] for name in saved if name.startswith(VAL)}
            self._reset_workers()
            all_generators(trainer).restore(states)
