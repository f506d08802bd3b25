"""How a Trainer gets batches to its model, and where it keeps the parameters."""

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from lightning_devguard.lightning_internals import namespace_of

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer

_STEPS = {"train": "training_step", "val": "validation_step", "test": "test_step", "predict": "predict_step"}


def users_transfer_hooks(trainer: "Trainer") -> dict[str, Callable[..., Any]]:
    """The overridden hooks that can choose a batch's devices. As in Lightning, the DataModule's come first."""
    is_overridden = namespace_of(trainer).utilities.model_helpers.is_overridden
    return {
        hook: getattr(owner, hook)
        for owner in (trainer.lightning_module, getattr(trainer, "datamodule", None))
        for hook in ("transfer_batch_to_device", "on_after_batch_transfer")
        if is_overridden(hook, owner)
    }


def step_that_fetches(model: "LightningModule", stage: str) -> str | None:
    """The name of the stage's step if it takes `dataloader_iter`. Lightning then neither moves nor shows its batch."""
    step = _STEPS[stage]
    return step if "dataloader_iter" in inspect.signature(getattr(model, step)).parameters else None


def is_sharded(trainer: "Trainer") -> bool:
    """Whether the strategy splits parameters over processes."""
    strategies = namespace_of(trainer).strategies
    sharding = (strategies.FSDPStrategy, strategies.ModelParallelStrategy, strategies.DeepSpeedStrategy)
    return isinstance(trainer.strategy, sharding)
