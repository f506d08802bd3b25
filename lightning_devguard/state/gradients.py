"""Gradients that wait for an optimizer step. No `state_dict` holds them."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from torch import Tensor
from torch.optim import Optimizer

from lightning_devguard.compat import loops
from lightning_devguard.compat.events import Event, Events
from lightning_devguard.compat.lightning import is_sharded

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

# Each process has gradients of its own, and all of them travel to rank 0.
_MOST_GATHERED_BYTES = 256 * 2**20

# For each optimizer, those of its parameters in their order.
Gradients = list[list[Tensor | None]]


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _has_gradients(optimizer: Optimizer) -> bool:
    gradients = (parameter.grad for parameter in parameters_of(optimizer))
    return any(one is not None and (one.is_sparse or bool(one.any())) for one in gradients)


class PendingGradients:
    """Tells, between two batches, whether a later optimizer step will use gradients that exist now."""

    def __init__(self, trainer: "Trainer", events: Events) -> None:
        self._trainer = trainer
        self._step_before_batch = self._step = trainer.global_step
        if not trainer.lightning_module.automatic_optimization:
            events.before(Event.BATCHES_START, self._count_steps, "counting optimizer steps")
            events.before(Event.BATCH_END, self._count_steps, "counting optimizer steps")

    def _count_steps(self) -> None:
        self._step_before_batch = self._step
        self._step = self._trainer.global_step

    def await_a_step(self) -> bool:
        """Whether the last batch ended without an optimizer step, and a later one will take it."""
        trainer = self._trainer
        if trainer.lightning_module.automatic_optimization:
            return loops.inside_epoch(trainer) and loops.gradients_pending(trainer)
        # Lightning does not count the steps of a bare optimizer, so a count of 0 may stay for ever.
        return 0 < self._step == self._step_before_batch

    def exist(self) -> bool:
        trainer = self._trainer
        if trainer.lightning_module.automatic_optimization or is_sharded(trainer):
            return self.await_a_step()
        holding = [_has_gradients(optimizer) for optimizer in trainer.optimizers]
        # Code that clears gradients before each backward pass leaves used ones behind in every optimizer.
        are_used = all(holding) and self._step - self._step_before_batch >= len(holding)
        return any(holding) and not are_used

    def can_be_saved(self) -> bool:
        trainer = self._trainer
        if is_sharded(trainer):
            return False
        parameters = (parameter for optimizer in trainer.optimizers for parameter in parameters_of(optimizer))
        nbytes = sum(parameter.nbytes for parameter in parameters if parameter.grad is not None)
        return trainer.world_size == 1 or nbytes * trainer.world_size <= _MOST_GATHERED_BYTES

    def copy(self) -> Gradients:
        return [
            [None if one.grad is None else one.grad.detach().to("cpu", copy=True) for one in parameters_of(optimizer)]
            for optimizer in self._trainer.optimizers
        ]


def restore_gradients(optimizers: Sequence[Optimizer], saved: Sequence[Gradients]) -> None:
    """Give each parameter the mean of the `saved` processes' gradients, as their next step would."""
    for optimizer, *of_processes in zip(optimizers, *saved, strict=False):
        for parameter, *gradients in zip(parameters_of(optimizer), *of_processes, strict=False):
            found = [one for one in gradients if one is not None and one.shape == parameter.shape]
            if found:
                parameter.grad = (sum(found[1:], found[0]) / len(saved)).to(parameter)
