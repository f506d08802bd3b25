"""The private names of Lightning's loops that a resume relies on. `tests/test_compat_loops.py` pins each one."""

import contextlib
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from lightning_devguard.compat.patching import ContextFactory, around_next_call

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


def around_restore(trainer: "Trainer", around: ContextFactory) -> contextlib.ExitStack:
    """Surround the loading of `ckpt_path` into module and callbacks. The tuner restores its own file another way."""
    return around_next_call(trainer._checkpoint_connector, "_restore_modules_and_callbacks", around)


def around_sanity_check(trainer: "Trainer", around: ContextFactory) -> contextlib.ExitStack:
    """Surround the sanity check with all of its hooks, wherever the guard stands among the callbacks."""
    return around_next_call(trainer, "_run_sanity_check", around)


def around_next_epoch_start(trainer: "Trainer", around: ContextFactory) -> contextlib.ExitStack:
    """Surround the reloading of loaders and every `on_train_epoch_start`, which follow every `on_train_start`."""
    return around_next_call(trainer.fit_loop, "on_advance_start", around)


@dataclass(frozen=True)
class Position:
    """Where in an epoch a checkpoint was taken. `steps` counts automatic optimization only."""

    epoch: int
    batches: int
    steps: int
    earlier_batches: int
    earlier_steps: int
    at_last_batch: bool
    epoch_ended: bool
    plateau_stepped: bool
    loader_states: list[Any]

    @property
    def between_epochs(self) -> bool:
        return self.epoch_ended and (self.at_last_batch or not self.batches)


def saved_position(checkpoint: dict[str, Any]) -> Position | None:
    """Read the loop counters of a checkpoint. A file of weights alone, or from an old Lightning, has none."""
    try:
        loop = checkpoint["loops"]["fit_loop"]
        epochs, batches = loop["epoch_progress"]["total"], loop["epoch_loop.batch_progress"]
        steps = loop["epoch_loop.automatic_optimization.optim_progress"]["optimizer"]["step"]
        return Position(
            epoch=epochs["started"] - 1,
            batches=batches["current"]["processed"],
            steps=steps["current"]["completed"],
            earlier_batches=batches["total"]["processed"] - batches["current"]["processed"],
            earlier_steps=steps["total"]["completed"] - steps["current"]["completed"],
            at_last_batch=batches["is_last_batch"],
            epoch_ended=epochs["processed"] >= epochs["ready"],
            plateau_stepped=epochs["completed"] >= epochs["ready"],
            loader_states=loop["state_dict"].get("combined_loader", []),
        )
    except KeyError:
        return None


def mark_epoch_finished(checkpoint: dict[str, Any]) -> None:
    """Make a checkpoint from an epoch's end resume with the next epoch. Under `max_steps` it re-enters the old one."""
    loop = checkpoint["loops"]["fit_loop"]
    for epochs in loop["epoch_progress"].values():
        epochs["completed"] = min(epochs["completed"] + 1, epochs["processed"])
    batches = loop["epoch_loop.batch_progress"]
    batches["is_last_batch"] = False
    for progress in (batches, *loop["epoch_loop.automatic_optimization.optim_progress"]["optimizer"].values()):
        progress["current"] = dict.fromkeys(progress["current"], 0)


def mark_epoch_unfinished(checkpoint: dict[str, Any]) -> None:
    """Make a checkpoint from the end of an epoch that was cut short resume with the rest of that epoch."""
    for epochs in checkpoint["loops"]["fit_loop"]["epoch_progress"].values():
        epochs["processed"] = epochs["completed"]


def epoch_was_cut_short(trainer: "Trainer") -> bool:
    """Whether `max_steps` or `should_stop` ended the present epoch before its last batch."""
    stopped = trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step
    return stopped and not trainer.fit_loop.epoch_loop._num_ready_batches_reached()


def forget_restart(trainer: "Trainer", *, new_iterator: bool) -> None:
    """Make the first resumed epoch an ordinary one, in which plateau schedulers step.

    Lightning makes that epoch's iterator ahead of `set_epoch` and of every hook. `new_iterator` has it made again,
    at the moment when other epochs make theirs.
    """
    trainer.fit_loop._restarting = False
    trainer.fit_loop.reset_restart_stage()
    trainer.fit_loop.epoch_loop.on_iteration_done()
    trainer.fit_loop.epoch_loop.val_loop.on_iteration_done()
    if new_iterator:
        trainer.fit_loop.on_iteration_done()


def fit_loaders(trainer: "Trainer") -> dict[str, list[Any]]:
    """The loaders of a fit as they stand, under their hook's name and flat. The public ones keep the user's nesting."""
    loops: dict[str, Any] = {
        "train_dataloader": trainer.fit_loop,
        "val_dataloader": trainer.fit_loop.epoch_loop.val_loop,
    }
    return {name: loop._combined_loader.flattened for name, loop in loops.items() if loop._combined_loader is not None}


def request_val_loaders(trainer: "Trainer") -> None:
    """Ask for the validation loaders now. Without a sanity check Lightning may wait until the first validation."""
    trainer.validating = True
    trainer.fit_loop.epoch_loop.val_loop.setup_data()
    trainer.training = True


def reload_epochs(trainer: "Trainer") -> tuple[float, float]:
    """The epochs from which `reload_dataloaders_every_n_epochs` counts, for training and validation."""
    return trainer.fit_loop._last_train_dl_reload_epoch, trainer.fit_loop.epoch_loop.val_loop._last_val_dl_reload_epoch


def set_reload_epochs(trainer: "Trainer", train: float, val: float) -> None:
    """Set what `reload_epochs` reads. Checkpoints do not hold it."""
    trainer.fit_loop._last_train_dl_reload_epoch = train
    trainer.fit_loop.epoch_loop.val_loop._last_val_dl_reload_epoch = val


def latest_metrics(trainer: "Trainer") -> dict[str, Any]:
    """The live dict behind `callback_metrics`. The public property computes and syncs metrics when it is read."""
    return trainer._logger_connector._callback_metrics
