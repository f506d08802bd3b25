"""What differs between the saved run and this one, and what that will do to training, with the numbers."""

import math
import os
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from lightning_devguard.checkpoint.filesystem import exists
from lightning_devguard.compat.lightning import lightning_package
from lightning_devguard.findings import Finding
from lightning_devguard.resume.run_config import RunConfig
from lightning_devguard.state.tree import walk

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_SCHEDULE_LENGTHS = ("T_max", "total_steps", "total_iters", "T_0")


def _differ(then: object, now: object) -> bool:
    return then is not None and now is not None and then != now


def hardware_changes(then: RunConfig, now: RunConfig) -> Iterator[Finding]:
    if _differ(then.device, now.device):
        message = (
            f"The device was {then.device} and is now {now.device}: it rounds and draws random numbers its own way."
        )
        yield Finding("note", "device-changed", "accelerator", message)
    if _differ(then.processes, now.processes):
        message = f"The run had {then.processes} process(es) and now has {now.processes}."
        if (now.processes or 0) > (then.processes or 0):
            message += " The file has random state for fewer, so each process keeps its present seed."
        yield Finding("note", "process-count-changed", "devices", message)
    if _differ(then.torch_version, now.torch_version):
        message = f"Torch was {then.torch_version} and is now {now.torch_version}, which may round differently."
        yield Finding("note", "torch-changed", "torch", message)


def precision_drift(then: RunConfig, now: RunConfig) -> Iterator[Finding]:
    # A stock file shows 16-mixed by its gradient scaler, and otherwise only the dtype of its weights.
    unlike_stock = then.precision is None and (_differ(then.dtype, now.dtype) or now.precision == "16-mixed")
    if _differ(then.precision, now.precision) or unlike_stock:
        message = f"Precision was {then.precision or then.dtype} and is now {now.precision}."
        if _differ(then.dtype, now.dtype):
            message += f" The weights and the optimizer's state are cast from {then.dtype} to {now.dtype}."
        flags = {"float64": "64-true", "float32": "32-true", "bfloat16": "bf16-true", "float16": "16-true"}
        before = then.precision or flags.get(then.dtype or "")
        fix = f'pass Trainer(precision="{before}") where this device supports it, or watch the loss for a while.'
        yield Finding("warning", "precision-changed", "precision", message, fix)


def _accumulation_fix(then: RunConfig, now: RunConfig) -> str:
    """The setting that brings back the saved length of an epoch, where there is one."""
    if then.steps_per_epoch and now.batches_per_epoch:
        accumulation = math.ceil(now.batches_per_epoch / then.steps_per_epoch)
        if math.ceil(now.batches_per_epoch / accumulation) == then.steps_per_epoch:
            return f"pass Trainer(accumulate_grad_batches={accumulation}), which keeps the schedule."
    return ""


def _epoch_length_varies(trainer: "Trainer", then: RunConfig, now: RunConfig) -> bool:
    """Whether the run changes its steps from epoch to epoch by design, so that a difference means nothing."""
    scheduler = lightning_package(trainer).callbacks.GradientAccumulationScheduler
    if any(isinstance(callback, scheduler) for callback in trainer.callbacks):  # type: ignore[attr-defined]
        return not _differ(then.batches_per_epoch, now.batches_per_epoch)
    reloads = trainer.reload_dataloaders_every_n_epochs  # type: ignore[attr-defined]
    return bool(reloads) and not _differ(then.processes, now.processes)


def batch_drift(trainer: "Trainer", then: RunConfig, now: RunConfig) -> Iterator[Finding]:
    if _epoch_length_varies(trainer, then, now):
        return
    samples = ""
    if _differ(then.samples_per_step, now.samples_per_step):
        samples = f"An optimizer step took {then.samples_per_step} samples and now takes {now.samples_per_step}."
    if then.steps_per_epoch and now.steps_per_epoch and then.steps_per_epoch != now.steps_per_epoch:
        message = f"An epoch had {then.steps_per_epoch} optimizer steps and now has {now.steps_per_epoch}. {samples}"
        stepped = [type(one.scheduler).__name__ for one in trainer.lr_scheduler_configs if one.interval == "step"]
        if stepped:
            pace = now.steps_per_epoch / then.steps_per_epoch
            message = f"{message.rstrip()} {' and '.join(stepped)} will advance {pace:.3g} times as far in each epoch."
        scale = (now.batches_per_epoch or 0) / then.steps_per_epoch
        fix = f"multiply the batch size by {scale:.3g}, with accumulate_grad_batches=1, to keep the schedule."
        fix = _accumulation_fix(then, now) or fix
        yield Finding("warning", "steps-per-epoch-changed", "accumulate_grad_batches", message.rstrip(), fix)
    elif samples:
        fix = f"make batch size x processes x accumulate_grad_batches come to {then.samples_per_step}."
        yield Finding("warning", "batch-size-changed", "batch_size", samples, fix)
    elif _differ(then.batches_per_epoch, now.batches_per_epoch):
        message = (
            f"An epoch had {then.batches_per_epoch} batches and now has {now.batches_per_epoch}, in the same "
            f"{now.steps_per_epoch} optimizer steps. The schedule holds; batch statistics and rounding differ."
        )
        yield Finding("note", "batches-regrouped", "batch_size", message)


def schedule_drift(trainer: "Trainer", checkpoint: Mapping[str, Any]) -> Iterator[Finding]:
    """Settings of the code that the file is about to override. Call it before Lightning restores the optimizers."""
    saved_schedulers = checkpoint.get("lr_schedulers", ())
    for index, (config, saved) in enumerate(zip(trainer.lr_scheduler_configs, saved_schedulers, strict=False)):
        own, name = dict(walk(config.scheduler.state_dict(), "").leaves), type(config.scheduler).__name__
        for path, length in walk(saved, "").leaves:
            setting = next((key for key in _SCHEDULE_LENGTHS if path.endswith(f'["{key}"]')), None)
            if setting and _differ(length, own.get(path)):
                message = (
                    f"{name} keeps the file's {setting}={length}, not the {own[path]} that your code now gives it. "
                    f"It has taken {saved.get('last_epoch', 0)} steps."
                )
                if setting == "T_max" and own[path] > length:
                    message += f" The rate reaches its minimum at {length} and then climbs again."
                elif setting == "total_steps" and own[path] > length:
                    message += f" Going past {length} raises an error."
                fix = (
                    "keep the first run's max_epochs and steps per epoch; for a new schedule, start a new fit from "
                    "load_model(model, path)."
                )
                yield Finding("warning", "schedule-overridden", f"lr_schedulers[{index}].{setting}", message, fix)
    saved_optimizers = checkpoint.get("optimizer_states", ())
    for index, (optimizer, state) in enumerate(zip(trainer.optimizers, saved_optimizers, strict=False)):
        for group, saved in zip(optimizer.param_groups, state.get("param_groups", ()), strict=False):
            # Without `initial_lr`, a different rate may be the work of a plateau scheduler or of the user's own hook.
            then, now = saved.get("initial_lr"), group.get("initial_lr")
            if then is not None and now is not None and not math.isclose(then, now, rel_tol=1e-6):
                message = f"{type(optimizer).__name__} keeps the file's initial rate {then:.3g}, not your {now:.3g}."
                fix = "to train at the new rate, start a new fit from load_model(model, path)."
                yield Finding("note", "rate-overridden", f"optimizers[{index}].lr", message, fix)


def forgotten_best_scores(trainer: "Trainer", checkpoint: Mapping[str, Any]) -> Iterator[Finding]:
    """A ModelCheckpoint whose folder has moved drops its scores, so the next model counts as the best."""
    for callback in trainer.checkpoint_callbacks:
        saved = (checkpoint.get("callbacks") or {}).get(callback.state_key, {})
        folder, score = getattr(callback, "dirpath", None), saved.get("best_model_score")
        if score is None or not _differ(saved.get("dirpath"), folder):
            continue
        best, monitor = saved["best_model_path"], saved["monitor"]
        moved = os.path.join(str(folder), best.replace("\\", "/").rpartition("/")[2])
        message = (
            f"ModelCheckpoint forgets its best {monitor} of {float(score):.4g}, because its folder was "
            f"{saved['dirpath']} and is now {folder}. The next model counts as the best, even a worse one"
        )
        fix = f"pass ModelCheckpoint(dirpath={str(saved['dirpath'])!r}), with the run's files there"
        if exists(moved):
            message, fix = f"{message}, and can replace {moved}.", f"copy that file aside now, or {fix}."
            yield Finding("warning", "best-score-forgotten", monitor, message, fix)
        elif "://" not in best and exists(best):
            # Each run gets a new folder by default, and the old best file is safe in the old one.
            yield Finding("note", "best-score-forgotten", monitor, f"{message}. {best} stays.", f"{fix}.")
        else:
            yield Finding("warning", "best-score-forgotten", monitor, f"{message}.", f"{fix}.")
