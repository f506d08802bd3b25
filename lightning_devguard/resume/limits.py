"""Why a resume cannot equal the unbroken run, even where nothing has changed."""

import math
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from torch.utils.data import SequentialSampler

from lightning_devguard.compat.lightning import Position, fit_loaders
from lightning_devguard.findings import Finding
from lightning_devguard.resume.process_state import has_persistent_workers, is_stateful

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_USE_PORTABLE = "resume from a portable checkpoint of an epoch's end, such as latest_checkpoint(folder) gives."


def unfinished_epoch(trainer: "Trainer", position: Position) -> Iterator[Finding]:
    """Report a resume inside an epoch: Lightning restarts the dataloader but counts on from the saved batch."""
    done, total = position.batches, trainer.num_training_batches
    if position.at_last_batch or not 0 < done < total:
        return
    dataloaders = fit_loaders(trainer)["train_dataloader"]
    of_total = f" of {total}" if math.isfinite(total) else ""
    where = f"The file was saved inside epoch {position.epoch}, after {done}{of_total} batches."
    fix = "resume from an epoch's end, or give the loader state_dict() and load_state_dict()."
    if not trainer.fit_loop.restarting:
        skipped = f"The other {total - done}" if of_total else "The rest"
        message = f"{where} {skipped} are skipped."
        if any(config.interval == "epoch" for config in trainer.lr_scheduler_configs):
            message += " So is that epoch's scheduler step."
        yield Finding("warning", "mid-epoch-resume", "train_dataloader", message, "resume from an epoch's end.")
    elif all(map(is_stateful, dataloaders)):
        message = f"{where} The loader goes on from its own state, but a resume is exact only from an epoch's end."
        yield Finding("note", "mid-epoch-resume", "train_dataloader", message)
    else:
        in_order = all(
            isinstance(getattr(dataloader, "sampler", None), SequentialSampler) for dataloader in dataloaders
        )
        count = f"{'' if in_order else 'up to '}{min(done, total - done)} batches"
        missed = f" and {count} are never seen in this epoch" if of_total else ""
        message = f"{where} The loader starts again from its beginning, so {count} repeat{missed}."
        yield Finding("warning", "mid-epoch-resume", "train_dataloader", message, fix)


def no_random_state() -> Finding:
    """The note for a checkpoint that the guard did not write."""
    message = "The file holds no random state, so shuffling and dropout will not be those of an unbroken run."
    if seed := os.environ.get("PL_GLOBAL_SEED"):
        message += f" With seed_everything({seed}), every restart draws the same shuffles again."
    return Finding("note", "no-random-state", "ckpt_path", message, _USE_PORTABLE)


def lost_plateau_steps(trainer: "Trainer", position: Position) -> Iterator[Finding]:
    """Report the plateau scheduler step that is lost because ModelCheckpoint saves just before it."""
    if position.between_epochs and not position.plateau_stepped:
        for index, config in enumerate(trainer.lr_scheduler_configs):
            if config.reduce_on_plateau and config.interval == "epoch":
                name = type(config.scheduler).__name__
                message = f"The file was saved before {name} stepped for epoch {position.epoch}, so that step is lost."
                yield Finding("note", "plateau-step-lost", f"lr_schedulers[{index}]", message, _USE_PORTABLE)


def unsaved_state(trainer: "Trainer") -> Iterator[Finding]:
    """Report sources of randomness or rounding that no checkpoint can hold."""
    for hook, dataloaders in fit_loaders(trainer).items():
        if any(map(has_persistent_workers, dataloaders)):
            message = (
                f"{hook} has persistent workers, whose random state cannot be saved. The order of the samples is "
                "exact; random augmentation in the workers is not."
            )
            yield Finding("note", "persistent-workers", hook, message, "pass persistent_workers=False if that matters.")
    every = trainer.reload_dataloaders_every_n_epochs  # type: ignore[attr-defined]
    if every > 1 and trainer.current_epoch % every:
        message = (
            f"train_dataloader() is called at epoch {trainer.current_epoch}, between two of its reloads. The resume "
            "is exact only if it returns the same data as at the last reload."
        )
        fix = f"resume from an epoch that is a multiple of {every}."
        yield Finding("note", "loader-rebuilt", "reload_dataloaders_every_n_epochs", message, fix)
    if trainer.strategy.root_device.type == "cuda" and not torch.are_deterministic_algorithms_enabled():
        message = "Some CUDA kernels round differently from run to run, with or without a resume."
        fix = "pass Trainer(deterministic=True) to repeat a run bit for bit."
        yield Finding("note", "nondeterministic-kernels", "deterministic", message, fix)
    if trainer.world_size > 2:
        message = (
            f"With {trainer.world_size} processes, gradients may be summed in another order in the first step after "
            "a start, which changes their last bits."
        )
        yield Finding("note", "reduction-order", "devices", message)
