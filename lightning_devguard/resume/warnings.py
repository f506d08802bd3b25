"""Findings on why a resumed run will differ from an unbroken one: changed settings, and state that is not saved."""

import math
import os
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import SequentialSampler

from lightning_devguard.compat.lightning import lightning_package
from lightning_devguard.compat.loaders import has_persistent_workers, is_stateful, reads_by_index
from lightning_devguard.compat.loops import TRAIN, Position, fit_loaders
from lightning_devguard.files.filesystem import exists
from lightning_devguard.findings import Finding
from lightning_devguard.resume.run_config import RunConfig
from lightning_devguard.state.objects import attributes_of
from lightning_devguard.state.tree import walk

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_SCHEDULE_LENGTHS = ("T_max", "total_steps", "total_iters", "T_0")
_USE_PORTABLE = "resume from a portable checkpoint, such as latest_checkpoint(folder) gives."


def _differ(saved: object, current: object) -> bool:
    return saved is not None and current is not None and saved != current


def hardware_changes(saved: RunConfig, current: RunConfig) -> Iterator[Finding]:
    if _differ(saved.device, current.device):
        message = f"The device was {saved.device} and is now {current.device}"
        message += ": it rounds and draws random numbers its own way."
        yield Finding("note", "device-changed", "accelerator", message)
    if _differ(saved.processes, current.processes):
        message = f"The run had {saved.processes} process(es) and now has {current.processes}."
        if (current.processes or 0) > (saved.processes or 0):
            message += " The file has no random state for the added processes, so each keeps its present seed."
        yield Finding("note", "process-count-changed", "devices", message)
    if _differ(saved.torch_version, current.torch_version):
        message = f"Torch was {saved.torch_version} and is now {current.torch_version}, which may round differently."
        yield Finding("note", "torch-changed", "torch", message)


def precision_drift(saved: RunConfig, current: RunConfig) -> Iterator[Finding]:
    # A file without a manifest reveals only the dtype of its weights, and 16-mixed by its gradient scaler.
    seems_changed = saved.precision is None and (_differ(saved.dtype, current.dtype) or current.precision == "16-mixed")
    if _differ(saved.precision, current.precision) or seems_changed:
        message = f"Precision was {saved.precision or saved.dtype} and is now {current.precision}."
        if _differ(saved.dtype, current.dtype):
            message += f" The weights and the optimizer's state are cast from {saved.dtype} to {current.dtype}."
        flags = {"float64": "64-true", "float32": "32-true", "bfloat16": "bf16-true", "float16": "16-true"}
        before = saved.precision or flags.get(saved.dtype or "")
        fix = f'pass Trainer(precision="{before}") where this device supports it, or watch the loss for a while.'
        yield Finding("warning", "precision-changed", "precision", message, fix)


def _accumulation_fix(saved: RunConfig, current: RunConfig) -> str:
    """The setting that brings back the saved length of an epoch, where there is one."""
    if saved.steps_per_epoch and current.batches_per_epoch:
        accumulation = math.ceil(current.batches_per_epoch / saved.steps_per_epoch)
        if math.ceil(current.batches_per_epoch / accumulation) == saved.steps_per_epoch:
            return f"pass Trainer(accumulate_grad_batches={accumulation}), which keeps the schedule."
    return ""


def _epoch_length_varies(trainer: "Trainer", saved: RunConfig, current: RunConfig) -> bool:
    """Whether the run changes its steps from epoch to epoch by design, so that a difference means nothing."""
    scheduler = lightning_package(trainer).callbacks.GradientAccumulationScheduler
    if any(isinstance(callback, scheduler) for callback in trainer.callbacks):  # type: ignore[attr-defined]
        return not _differ(saved.batches_per_epoch, current.batches_per_epoch)
    reloads = trainer.reload_dataloaders_every_n_epochs  # type: ignore[attr-defined]
    return bool(reloads) and not _differ(saved.processes, current.processes)


def batch_drift(trainer: "Trainer", saved: RunConfig, current: RunConfig) -> Iterator[Finding]:
    if _epoch_length_varies(trainer, saved, current):
        return
    samples = ""
    if _differ(saved.samples_per_step, current.samples_per_step):
        samples = f"An optimizer step took {saved.samples_per_step} samples and now takes {current.samples_per_step}."
    if saved.steps_per_epoch and current.steps_per_epoch and saved.steps_per_epoch != current.steps_per_epoch:
        steps = f"{saved.steps_per_epoch} optimizer steps and now has {current.steps_per_epoch}"
        message = f"An epoch had {steps}. {samples}".rstrip()
        stepped = [type(one.scheduler).__name__ for one in trainer.lr_scheduler_configs if one.interval == "step"]
        if stepped:
            pace = current.steps_per_epoch / saved.steps_per_epoch
            message = f"{message} {' and '.join(stepped)} will advance {pace:.3g} times as far in each epoch."
        scale = (current.batches_per_epoch or 0) / saved.steps_per_epoch
        fix = f"multiply the batch size by {scale:.3g}, with accumulate_grad_batches=1, to keep the schedule."
        fix = _accumulation_fix(saved, current) or fix
        yield Finding("warning", "steps-per-epoch-changed", "accumulate_grad_batches", message, fix)
    elif samples:
        fix = f"make batch size x processes x accumulate_grad_batches come to {saved.samples_per_step}."
        yield Finding("warning", "batch-size-changed", "batch_size", samples, fix)
    elif _differ(saved.batches_per_epoch, current.batches_per_epoch):
        message = (
            f"An epoch had {saved.batches_per_epoch} batches and now has {current.batches_per_epoch}, in the same "
            f"{current.steps_per_epoch} optimizer steps. The schedule holds; batch statistics and rounding differ."
        )
        yield Finding("note", "batches-regrouped", "batch_size", message)


def _overridden_length(name: str, setting: str, saved: Any, own: Any, steps: int) -> str:
    message = (
        f"{name} keeps the file's {setting}={saved}, not the {own} that your code now gives it. "
        f"It has taken {steps} steps."
    )
    if setting == "T_max" and own > saved:
        return f"{message} The rate reaches its minimum at {saved} and then climbs again."
    if setting == "total_steps" and own > saved:
        return f"{message} Going past {saved} raises an error."
    return message


def schedule_drift(trainer: "Trainer", checkpoint: Mapping[str, Any]) -> Iterator[Finding]:
    """Schedule lengths that the file is about to override. Call it before Lightning restores the schedulers."""
    fix = (
        "keep the first run's max_epochs and steps per epoch; for a new schedule, start a new fit from "
        "load_model(model, path)."
    )
    saved_schedulers = checkpoint.get("lr_schedulers", ())
    for index, (config, saved) in enumerate(zip(trainer.lr_scheduler_configs, saved_schedulers, strict=False)):
        own = dict(walk(config.scheduler.state_dict(), "").leaves)
        name = type(config.scheduler).__name__
        for path, length in walk(saved, "").leaves:
            setting = next((key for key in _SCHEDULE_LENGTHS if path.endswith(f'["{key}"]')), None)
            if setting and _differ(length, own.get(path)):
                message = _overridden_length(name, setting, length, own[path], saved.get("last_epoch", 0))
                yield Finding("warning", "schedule-overridden", f"lr_schedulers[{index}].{setting}", message, fix)


def rate_drift(trainer: "Trainer", checkpoint: Mapping[str, Any]) -> Iterator[Finding]:
    """Learning rates that the file is about to override. Call it before Lightning restores the optimizers."""
    saved_optimizers = checkpoint.get("optimizer_states", ())
    for index, (optimizer, state) in enumerate(zip(trainer.optimizers, saved_optimizers, strict=False)):
        for group, saved in zip(optimizer.param_groups, state.get("param_groups", ()), strict=False):
            # Without `initial_lr`, a different rate may be the work of a plateau scheduler or of the user's own hook.
            old = saved.get("initial_lr")
            new = group.get("initial_lr")
            if old is not None and new is not None and not math.isclose(old, new, rel_tol=1e-6):
                message = f"{type(optimizer).__name__} keeps the file's initial rate {old:.3g}, not your {new:.3g}."
                fix = "to train at the new rate, start a new fit from load_model(model, path)."
                yield Finding("note", "rate-overridden", f"optimizers[{index}].lr", message, fix)


def forgotten_best_scores(trainer: "Trainer", checkpoint: Mapping[str, Any]) -> Iterator[Finding]:
    """A ModelCheckpoint whose folder has moved drops its scores, so the next model counts as the best."""
    for callback in trainer.checkpoint_callbacks:
        saved = (checkpoint.get("callbacks") or {}).get(callback.state_key, {})
        folder = getattr(callback, "dirpath", None)
        score = saved.get("best_model_score")
        if score is None or not _differ(saved.get("dirpath"), folder):
            continue
        best = saved["best_model_path"]
        monitor = saved["monitor"]
        moved = os.path.join(str(folder), best.replace("\\", "/").rpartition("/")[2])
        message = (
            f"ModelCheckpoint forgets its best {monitor} of {float(score):.4g}, because its folder was "
            f"{saved['dirpath']} and is now {folder}. The next model counts as the best, even a worse one"
        )
        fix = f"pass ModelCheckpoint(dirpath={str(saved['dirpath'])!r}), with the run's files there"
        if exists(moved):
            message = f"{message}, and can replace {moved}."
            fix = f"copy that file aside now, or {fix}."
            yield Finding("warning", "best-score-forgotten", monitor, message, fix)
        elif "://" not in best and exists(best):
            # Each run gets a new folder by default, and the old best file is safe in the old one.
            yield Finding("note", "best-score-forgotten", monitor, f"{message}. {best} stays.", f"{fix}.")
        else:
            yield Finding("warning", "best-score-forgotten", monitor, f"{message}.", f"{fix}.")


def unfinished_epoch(trainer: "Trainer", position: Position) -> Iterator[Finding]:
    """Report a resume inside an epoch from a file without the data's place.

    Lightning restarts the dataloader but counts on from the saved batch.
    """
    done = position.batches
    total = trainer.num_training_batches
    if position.at_last_batch or not 0 < done < total:
        return
    dataloaders = fit_loaders(trainer)["train_dataloader"]
    of_total = f" of {total}" if math.isfinite(total) else ""
    where = f"The file was saved inside epoch {position.epoch}, after {done}{of_total} batches."
    if not trainer.fit_loop.restarting:
        skipped = f"The other {total - done}" if of_total else "The rest"
        message = f"{where} {skipped} are skipped."
        if any(config.interval == "epoch" for config in trainer.lr_scheduler_configs):
            message += " So is that epoch's scheduler step."
        yield Finding("warning", "mid-epoch-resume", "train_dataloader", message, _USE_PORTABLE)
    elif all(map(is_stateful, dataloaders)):
        message = f"{where} The loader goes on from its own state, but the resume is not exact."
        yield Finding("note", "mid-epoch-resume", "train_dataloader", message, _USE_PORTABLE)
    else:
        samplers = (getattr(dataloader, "sampler", None) for dataloader in dataloaders)
        in_order = all(isinstance(sampler, SequentialSampler) for sampler in samplers)
        count = f"{'' if in_order else 'up to '}{min(done, total - done)} batches"
        missed = f" and {count} are never seen in this epoch" if of_total else ""
        message = f"{where} The loader starts again from its beginning, so {count} repeat{missed}."
        yield Finding("warning", "mid-epoch-resume", "train_dataloader", message, _USE_PORTABLE)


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


def resume_discarded(trainer: "Trainer", saved_step: int) -> Finding:
    message = (
        f"The file is from step {saved_step}, but training starts at step {trainer.global_step}, with a new optimizer. "
        "A tuner, such as the LearningRateFinder or BatchSizeFinder callback, has discarded the file's progress."
    )
    fix = "leave that callback out when you pass a ckpt_path."
    return Finding("warning", "resume-discarded", "ckpt_path", message, fix)


def unsaved_loader_state(trainer: "Trainer", *, place_is_checked: bool) -> Iterator[Finding]:
    """`place_is_checked` says that the resume finds out for itself whether the training batches are the saved ones."""
    for hook, dataloaders in fit_loaders(trainer).items():
        # Whether the workers of an indexed training loader draw numbers shows in the first epoch.
        unwatched = [one for one in dataloaders if hook != TRAIN or not (place_is_checked or reads_by_index(one))]
        if any(map(has_persistent_workers, unwatched)):
            message = (
                f"{hook} has persistent workers, whose state cannot be saved. The resume is exact only if they draw no "
                "random numbers and keep nothing from one epoch to the next."
            )
            yield Finding("note", "persistent-workers", hook, message, "pass persistent_workers=False if that matters.")
    for dataloader in () if place_is_checked else fit_loaders(trainer)[TRAIN]:
        if isinstance(dataloader, Iterator) and not (attributes_of(dataloader) or is_stateful(dataloader)):
            message = f"{TRAIN} is an iterator that runs on from epoch to epoch, and it now starts again."
            fix = "use torchdata's StatefulDataLoader from the start of a run."
            yield Finding("warning", "dataset-state-lost", TRAIN, message, fix)


def unsaved_state(trainer: "Trainer") -> Iterator[Finding]:
    """Report sources of randomness or rounding that no checkpoint can hold."""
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


def prefetched_wrong_epoch(trainer: "Trainer") -> bool:
    """Whether workers have already fetched batches in the order of epoch 0, since `set_epoch` comes after them."""
    for dataloader in fit_loaders(trainer)[TRAIN]:
        owners = (dataloader, getattr(dataloader, "batch_sampler", None))
        samplers = (getattr(owner, "sampler", None) for owner in owners)
        if getattr(dataloader, "num_workers", 0) and any(hasattr(sampler, "set_epoch") for sampler in samplers):
            return True
    return False
