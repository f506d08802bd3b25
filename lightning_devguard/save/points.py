"""The points of a fit at which a checkpoint can be taken, and the ranks' agreement on whether one is taken there."""

import contextlib
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from lightning_devguard.compat import lightning as internals
from lightning_devguard.compat import loops, stopping
from lightning_devguard.compat.events import Event, Events
from lightning_devguard.compat.ranks import max_over_ranks
from lightning_devguard.save.monitor import Monitor
from lightning_devguard.save.schedule import Schedule
from lightning_devguard.save.signals import HeldSignals
from lightning_devguard.save.validation import ValidationPolls
from lightning_devguard.state.gradients import PendingGradients

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_ACTIVITY = "saving a portable checkpoint"
# How long a signal waits for the optimizer step, if the gradients accumulated so far cannot be saved.
_ACCUMULATION_S = 10.0


@dataclass(frozen=True)
class SavePoint:
    """What every rank is to do now. `signals` are those that have reached any of them."""

    save: bool
    signals: Sequence[int] = ()
    training_is_over: bool = False


@dataclass(frozen=True)
class _Agreement:
    """What holds on any rank. An exit is held if it would have happened by now, and wanted once SIGTERM is noted."""

    is_due: bool
    is_urgent: bool
    exit_is_held: bool
    exit_is_wanted: bool
    signals: list[int]


def _validates_by_steps(trainer: "Trainer") -> bool:
    if trainer.check_val_every_n_epoch is None:
        return True
    try:
        for loader in loops.fit_loaders(trainer)[loops.TRAIN]:
            len(loader)
    except (TypeError, NotImplementedError):
        return True
    return False


class SavePoints:
    """Calls `act` on every rank: at each epoch's end, and between two batches if a save or a signal is due.

    `act` returns a context in which the signals take effect.
    """

    def __init__(
        self,
        trainer: "Trainer",
        schedule: Schedule,
        signals: HeldSignals,
        gradients: PendingGradients | None,
        monitor: Monitor | None,
        act: Callable[[SavePoint], contextlib.AbstractContextManager[None]],
    ) -> None:
        self._trainer = trainer
        self._schedule = schedule
        self._signals = signals
        self._gradients = gradients
        self._monitor = monitor
        self._act = act
        self._polls = ValidationPolls(trainer, signals)
        self._is_alone = trainer.world_size == 1
        self._track_batch: Callable[[], None] = lambda: None
        self._callbacks: list[Any] = []

    def watch_epochs(self, events: Events) -> None:
        events.through(Event.EPOCH_COUNT, self._through_epoch_count, _ACTIVITY)
        events.around(Event.VALIDATION, self._around_validation, _ACTIVITY)

    def watch_batches(self, events: Events, after_batch: Callable[[], None]) -> None:
        """`after_batch` runs after each training batch. A subscription of its own would show in a tiny step's time."""
        self._track_batch = after_batch
        # Lightning raises its exit last of all, so the batch is complete by then.
        exit_type = (stopping.sigterm_exception(self._trainer),)
        events.after_catching(Event.BATCH_END, exit_type, self._after_batch, _ACTIVITY)
        events.after_catching(Event.VALIDATION_BATCH, exit_type, self._after_validation_batch, _ACTIVITY)
        events.around(Event.VALIDATION, self._polls.validation, _ACTIVITY)
        events.around(Event.BATCHES, self._exit_despite_errors, _ACTIVITY)
        if self._is_alone:
            return
        events.before(Event.VALIDATION_LOADER_END, self._polls.before_loader_end, _ACTIVITY)
        # The agreement after each batch takes its place, so a step has no more collectives than without the guard.
        if stopping.broadcasts_sigterm(self._trainer):
            events.through(Event.SIGTERM_BROADCAST, lambda *args, **kwargs: None, _ACTIVITY)

    def on_train_start(self) -> None:
        self._callbacks = list(self._trainer.callbacks)  # type: ignore[attr-defined]
        self._schedule.restart(self._trainer.global_step, time.monotonic())

    def after_training(self) -> None:
        """For the signals that came after the last epoch's save. Lightning makes no exit for them."""
        agreed = self._agree(is_due=False)
        if agreed.signals:
            self._reach(SavePoint(False, agreed.signals), must_exit=agreed.exit_is_held)

    @property
    def _is_tuning(self) -> bool:
        """A tuner sets the callbacks aside to run steps of its own, which it then undoes."""
        return not any(callback in self._callbacks for callback in self._trainer.callbacks)  # type: ignore[attr-defined]

    @contextlib.contextmanager
    def _exit_despite_errors(self) -> Iterator[None]:
        """A handler may have closed what the step needs, before it asked for the exit."""
        try:
            yield
        except Exception as error:
            if self._signals.held_exit is None or self._signals.is_leaving:
                raise
            raise self._signals.leave() from error

    def _after_batch(self, lightnings_exit: BaseException | None) -> None:
        if lightnings_exit is not None:
            self._signals.hold(lightnings_exit)
        self._track_batch()
        # Reading the step shows in the time of a tiny one.
        step = self._trainer.global_step if self._schedule.every_n_train_steps else 0
        is_due = self._schedule.due(step, time.monotonic()) or (self._monitor is not None and self._monitor.wants_save)
        if self._is_alone and not (is_due or self._signals.pending):
            return
        agreed = self._agree(is_due)
        if (agreed.is_due or agreed.signals) and not self._must_wait(agreed):
            self._reach(SavePoint(True, agreed.signals), must_exit=agreed.exit_is_wanted)

    def _must_wait(self, agreed: _Agreement) -> bool:
        # An epoch's last batch is followed by its end hooks, and by the save that includes them.
        is_ending = loops.epoch_is_ending(self._trainer) and not agreed.exit_is_held
        # Accumulated gradients enlarge a file, and stock Lightning resumes without them.
        is_urgent = agreed.is_urgent or bool(agreed.signals)
        needs_step = self._would_lose_gradients() if is_urgent else self._awaits_step()
        return self._any_rank(is_ending or needs_step)

    def _awaits_step(self) -> bool:
        return self._gradients is not None and self._gradients.await_a_step()

    def _would_lose_gradients(self) -> bool:
        since = self._signals.since()
        if since is not None and time.monotonic() > since + _ACCUMULATION_S:
            return False
        return self._gradients is not None and self._gradients.await_a_step() and not self._gradients.can_be_saved()

    def _through_epoch_count(self, count_epoch: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Every hook and scheduler has seen the epoch end, and `current_epoch` is still that epoch."""
        trainer = self._trainer
        if not self._callbacks:  # Lightning counts an epoch when it resumes from the end of one
            return count_epoch(*args, **kwargs)
        if self._monitor is not None and not self._is_tuning:
            self._monitor.after_epoch()
        is_last = internals.is_last_epoch(trainer)
        is_due = is_last or trainer.should_stop or self._schedule.due_after_epoch(trainer.current_epoch + 1)
        agreed = self._agree(is_due or self._schedule.due(trainer.global_step, time.monotonic()))
        is_saved = not agreed.signals and (agreed.is_due or agreed.is_urgent)
        if not agreed.signals:
            self._reach(SavePoint(is_saved, training_is_over=is_last), must_exit=False)
            # After a signal during that save, Lightning would end the fit on the signalled rank alone.
            agreed = self._agree(is_due=False)
        if not agreed.signals:
            return count_epoch(*args, **kwargs)
        with self._acting(SavePoint(not is_saved, agreed.signals)):
            count_epoch(*args, **kwargs)
            self._signals.release(must_exit=agreed.exit_is_wanted)
        return None

    @contextlib.contextmanager
    def _around_validation(self) -> Iterator[None]:
        is_monitored = self._monitor is not None and not self._is_tuning
        with self._monitor.around_validation() if self._monitor and is_monitored else contextlib.nullcontext():
            yield
        if not self._trainer.sanity_checking:
            self._schedule.after_validation(counted_in_steps=_validates_by_steps(self._trainer))

    def _after_validation_batch(self, lightnings_exit: BaseException | None) -> None:
        if self._trainer.sanity_checking:  # nothing has been trained, so nothing can be lost
            if lightnings_exit is not None:
                raise lightnings_exit
            return
        if lightnings_exit is not None:
            self._signals.hold(lightnings_exit)
        if self._polls.after_batch() and not self._any_rank(self._would_lose_gradients() or self._polls.must_finish()):
            agreed = self._agree(is_due=False)
            self._reach(SavePoint(True, agreed.signals), must_exit=agreed.exit_is_wanted)

    @contextlib.contextmanager
    def _acting(self, point: SavePoint) -> Iterator[None]:
        if point.signals:
            self._signals.start_saving()
        if self._is_tuning:
            yield
            return
        with self._act(point):
            if point.save:
                self._schedule.restart(self._trainer.global_step, time.monotonic())
            yield

    def _reach(self, point: SavePoint, *, must_exit: bool) -> None:
        with self._acting(point):
            if point.signals:
                self._signals.release(must_exit=must_exit)

    def _agree(self, is_due: bool) -> _Agreement:
        """One collective, since a save may be due by one rank's clock, and a signal may reach one rank alone."""
        signals = self._signals
        if self._trainer.received_sigterm:  # it may have come before training began
            signals.learn_of([signal.SIGTERM])
        # The next optimizer step would leave behind the weights that a validation has seen.
        is_urgent = self._schedule.validation_is_unsaved or (self._monitor is not None and self._monitor.wants_save)
        is_held = signals.held_exit is not None
        own = [is_due, is_urgent, is_held, is_held or self._trainer.received_sigterm]
        arrived = [number in signals.pending for number in signals.numbers]
        flags = [bool(flag) for flag in max_over_ranks(self._trainer, own + arrived)]
        numbers = [number for number, flag in zip(signals.numbers, flags[len(own) :], strict=True) if flag]
        signals.learn_of(numbers)
        return _Agreement(flags[0], flags[1], flags[2], flags[3], numbers)

    def _any_rank(self, flag: bool) -> bool:
        return bool(max_over_ranks(self._trainer, [flag])[0])
