"""The Trainer that a replay runs under. It answers a step's questions about the run as far as a sidecar can."""

import contextlib
import importlib
import inspect
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch

from lightning_devguard.compat.lightning import set_progress
from lightning_devguard.compat.patching import patched
from lightning_devguard.parity.record.reference import RunInfo
from lightning_devguard.state.ownership import is_users_frame

# What has the live run's value in a replay, or has no part in a result.
_ANSWERED = frozenset(
    {
        "current_epoch",
        "datamodule",
        "global_rank",
        "global_step",
        "is_global_zero",
        "local_rank",
        "logger",
        "loggers",
        "max_epochs",
        "max_steps",
        "num_test_batches",
        "num_val_batches",
        "sanity_checking",
        "testing",
        "training",
        "validating",
    }
)


def stand_in_trainer(lightning: ModuleType, run: RunInfo, dtype: torch.dtype) -> Any:
    """A quiet CPU Trainer with the live run's epoch, step and learning rates."""
    environments = importlib.import_module(f"{lightning.__name__}.plugins.environments")
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=1,
        precision="64-true" if dtype == torch.float64 else "32-true",
        max_epochs=run.max_epochs,
        max_steps=run.max_steps,
        logger=lightning.loggers.logger.DummyLogger(),
        plugins=[environments.LightningEnvironment()],
        inference_mode=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.callbacks.clear()  # those that installed packages add to every Trainer
    trainer.enable_autolog_hparams = False  # older releases have no such argument
    set_progress(trainer, run.epoch, run.step)
    # A step may log the learning rate, from an optimizer or from its scheduler.
    trainer.optimizers = [_optimizer(rates) for rates in run.learning_rates]
    schedulers = (torch.optim.lr_scheduler.ConstantLR(trainer.optimizers[index], 1.0) for index in run.scheduled)
    trainer.strategy.lr_scheduler_configs = [lightning.utilities.types.LRSchedulerConfig(one) for one in schedulers]
    return trainer


def _optimizer(rates: list[float]) -> torch.optim.Optimizer:
    """A model without an optimizer gets one from Lightning that has no groups, which torch would refuse."""
    return torch.optim.SGD([{"params": [torch.zeros(1)], "lr": rate} for rate in rates or [0.0]])


@contextlib.contextmanager
def noting_questions(trainer_class: type) -> Iterator[list[str]]:
    """Collect the names that the user's code reads from a Trainer, and that a stand-in answers with other values."""
    names: list[str] = []

    def read(trainer: Any, name: str) -> Any:
        frame = inspect.currentframe()
        caller = frame and frame.f_back
        if name not in _ANSWERED and name not in names and caller and is_users_frame(caller):
            names.append(name)
        return object.__getattribute__(trainer, name)

    with patched(trainer_class, "__getattribute__", read):
        yield names
