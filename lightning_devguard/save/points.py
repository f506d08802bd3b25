"""The points of a fit at which a checkpoint can be taken, and the ranks' agreement on whether one is taken there."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import Tensor

from lightning_devguard.compat import lightning as internals
from lightning_devguard.compat import loops, stopping
from lightning_devguard.compat.ranks import max_over_ranks
from lightning_devguard.save.schedule import Schedule
from lightning_devguard.save.signals import HeldSignals
from lightning_devguard.save.validation import ValidationPolls

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

# How long to wait for the first optimizer step of manual optimization. Lightning cannot count a bare optimizer's steps.
_FIRST_STEP_S = 10.0
# How long a signal waits for an optimizer step. After that the file is saved with the gradients accumulated so far.
_ACCUMULATION_S = 2.0
# Each rank has gradients of its own, and all of them travel to every rank.
_GATHERED_GRADIENT_BYTES = 256 * 2**20


@dataclass(frozen=True)
class SavePoint:
    """What every rank is to do now. `signals` are those that have reached any of them."""

    save: bool
    signals: Sequence[int]
    ends_epoch: bool
    training_is_over: bool


def _validates_by_steps(trainer: "Trainer") -> bool:
    if trainer.check_val_every_n_epoch is None:
        return True
    try:
        for loader in loops.fit_loaders(trainer)["train_dataloader"]:
            len(loader)
    except (TypeError, NotImplementedError):
        return True
    return False


class SavePoints:
    """Calls `act` on every rank: at each epoch's end, and between two optimizer steps if a save or a signal is due."""

    def __init__(
        self, trainer: "Trainer", schedule: Schedule, signals: HeldSignals, act: Callable[[SavePoint], None]
    ) -> None:
        self._trainer, self._schedule, self._signals, self._act = trainer, schedule, signals, act
        self._polls, self._alone = ValidationPolls(trainer, signals), trainer.world_size == 1
        self._callbacks: list[Any] = []
        self._step, self._started, self._counts_steps = 0, 0.0, True

    def watching_epochs(self) -> contextlib.AbstractContextManager[None]:
        return internals.after_each_epoch(self._trainer, self._after_epoch)

    @contextlib.contextmanager
    def watching_batches(self) -> Iterator[None]:
        trainer = self._trainer
        with (
            stopping.without_sigterm_broadcast(trainer),  # `_agree` takes its place, so a step has no more collectives
            stopping.after_each_batch(trainer, self._after_batch),
            internals.around_evaluation(trainer, self._around_validation),
            stopping.after_each_validation_batch(trainer, self._after_validation_batch),
            stopping.before_each_loader_end(trainer, self._polls.before_loader_end),
        ):
            yield

    def on_train_start(self) -> None:
        self._callbacks = list(self._trainer.callbacks)  # type: ignore[attr-defined]
        self._step, self._started = self._trainer.global_step, time.monotonic()
        self._schedule.restart(self._step, self._started)
        is_manual = not self._trainer.lightning_module.automatic_optimization
        self._counts_steps = is_manual or bool(self._schedule.every_n_train_steps)

    def after_training(self) -> None:
        """For the signals that came after the last epoch's save."""
        if signals := self._agree(due=False)[1]:
            self._reach(False, signals)

    def _after_batch(self) -> None:
        step = self._trainer.global_step if self._counts_steps else 0  # reading it shows in the time of a tiny step
        due = self._schedule.due(step, time.monotonic())
        if due or self._signals.pending or not self._alone:
            due, signals = self._agree(due)
            if (due or signals) and not self._must_wait():
                self._reach(True, signals)
        self._step = step

    def _must_wait(self) -> bool:
        waited = time.monotonic() - (self._signals.since() or math.inf)
        # The next optimizer step would leave a validation's weights behind.
        is_urgent = self._any_rank(self._schedule.validation_is_unsaved or waited >= _ACCUMULATION_S)
        needs_step = self._would_lose_gradients() if is_urgent else self._holds_gradients()
        # An epoch's last batch is followed by its end hooks, and by the save that includes them.
        return self._any_rank(needs_step or stopping.epoch_is_ending(self._trainer))

    def _after_epoch(self) -> None:
        trainer, is_last = self._trainer, internals.is_last_epoch(self._trainer)
        due = is_last or trainer.should_stop or self._schedule.due_after_epoch(trainer.current_epoch + 1)
        due, signals = self._agree(due or self._schedule.due(trainer.global_step, time.monotonic()))
        self._reach(due or bool(signals), signals, ends_epoch=True, is_last=is_last)

    @contextlib.contextmanager
    def _around_validation(self) -> Iterator[None]:
        with self._polls.validation():
            yield
        if not self._trainer.sanity_checking:
            self._schedule.after_validation(counted_in_steps=_validates_by_steps(self._trainer))

    def _after_validation_batch(self) -> None:
        if not (signals := self._polls.after_batch()):
            return
        if self._trainer.sanity_checking:
            if signals == self._signals.numbers[-1:]:  # SIGTERM alone. Nothing has been trained, so nothing is lost.
                self._reach(False, signals)
        elif not self._any_rank(self._would_lose_gradients() or self._polls.must_finish()):
            self._reach(True, signals)

    def _reach(self, save: bool, signals: Sequence[int], *, ends_epoch: bool = False, is_last: bool = False) -> None:
        # A tuner sets the callbacks aside to run steps of its own, which it then undoes.
        is_tuning = not any(callback in self._callbacks for callback in self._trainer.callbacks)  # type: ignore[attr-defined]
        self._signals.learn_of(signals)
        if signals or not is_tuning:
            self._act(SavePoint(save and not is_tuning, signals, ends_epoch, is_last and not signals))
        if save and not is_tuning:
            self._schedule.restart(self._trainer.global_step, time.monotonic())

    def _agree(self, due: bool) -> tuple[bool, list[int]]:
        """Whether a save is due by any rank's clock, and the signals that any rank has."""
        numbers, pending = self._signals.numbers, self._signals.pending
        anywhere, *flags = max_over_ranks(self._trainer, [due, *(number in pending for number in numbers)])
        return bool(anywhere), [number for number, flag in zip(numbers, flags, strict=True) if flag]

    def _any_rank(self, flag: bool) -> bool:
        return bool(max_over_ranks(self._trainer, [flag])[0])

    def _would_lose_gradients(self) -> bool:
        """Whether gradients are being accumulated that a portable checkpoint cannot hold."""
        trainer = self._trainer
        if not self._holds_gradients():
            return False
        if not trainer.lightning_module.automatic_optimization or internals.is_sharded(trainer):
            return True
        nbytes = sum(p.grad.nbytes for p in self._parameters() if p.grad is not None and not p.grad.is_sparse)
        return not self._alone and nbytes * trainer.world_size > _GATHERED_GRADIENT_BYTES

    def _parameters(self) -> Iterator[Tensor]:
        return (
            p for optimizer in self._trainer.optimizers for group in optimizer.param_groups for p in group["params"]
        )

    def _holds_gradients(self) -> bool:
        """Whether gradients are being accumulated. They enlarge a file, and stock Lightning resumes without them."""
        trainer = self._trainer
        if trainer.lightning_module.automatic_optimization:
            return stopping.is_accumulating(trainer)
        if trainer.global_step != self._step or (not self._step and time.monotonic() > self._started + _FIRST_STEP_S):
            return False
        return any(p.grad is not None and bool(p.grad.any()) for p in self._parameters())
