"""The private names of Lightning's loops that a resume relies on.

`tests/test_compat_loops.py` pins those for an epoch's end. `tests/resume/test_inside_epoch.py` exercises the rest.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from lightning_devguard.compat.lightning import lightning_package

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


TRAIN = "train_dataloader"
VAL = "val_dataloader"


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
        epochs = loop["epoch_progress"]["current"]
        batches = loop["epoch_loop.batch_progress"]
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
    return stopped and not after_last_batch(trainer)


def forget_restart(trainer: "Trainer", *, new_iterator: bool) -> None:
    """Make the first resumed epoch an ordinary one, in which plateau schedulers step.

    Lightning makes that epoch's iterator ahead of `set_epoch` and of every hook. `new_iterator` has it made again,
    at the moment when other epochs make theirs.
    """
    fit_loop = trainer.fit_loop
    epoch_loop = fit_loop.epoch_loop
    for loop in (fit_loop, epoch_loop, epoch_loop.val_loop):
        loop._restarting = False
        if not hasattr(loop, "on_iteration_done"):  # Lightning 2.4 has only the flag, and always makes the iterator
            continue
        if loop is fit_loop and not new_iterator:
            loop.reset_restart_stage()
        else:
            loop.on_iteration_done()


def inside_epoch(trainer: "Trainer") -> bool:
    """Whether an epoch has started and its end hooks have not."""
    epochs: Any = trainer.fit_loop.epoch_progress.current
    return epochs.started > epochs.processed


def after_last_batch(trainer: "Trainer") -> bool:
    """Whether the epoch has no batch left, by the loader's end or by Lightning's count."""
    return trainer.fit_loop.epoch_loop._num_ready_batches_reached()


def gradients_pending(trainer: "Trainer") -> bool:
    """Whether Lightning is accumulating gradients for its next optimizer step."""
    return trainer.lightning_module.automatic_optimization and trainer.fit_loop.epoch_loop._should_accumulate()


def set_batches_done(trainer: "Trainer", batches: int) -> None:
    """Set the count by which Lightning finds the epoch's end, its validations and its optimizer steps."""
    current = trainer.fit_loop.epoch_loop.batch_progress.current
    current.load_state_dict(dict.fromkeys(current.state_dict(), batches))


def drop_loader_states(checkpoint: dict[str, Any]) -> None:
    """Keep Lightning from giving every rank the loaders' states of rank 0, which count a prefetched batch as used."""
    checkpoint["loops"]["fit_loop"]["state_dict"].pop("combined_loader", None)


def epoch_is_ending(trainer: "Trainer") -> bool:
    """Whether the batch that has just been trained is the epoch's last. `epoch_loop.done` would print."""
    return trainer.fit_loop.epoch_loop._is_training_done or (trainer.should_stop and trainer.fit_loop._can_stop_early)


def optimizer_wrappers(trainer: "Trainer") -> list[Any]:
    """What `LightningModule.optimizers()` hands out, but always as a list."""
    return trainer.strategy._lightning_optimizers


def validates_only_to_stop(trainer: "Trainer") -> bool:
    """Whether the validation that now starts is the extra one with which Lightning answers `should_stop`."""
    if not trainer.should_stop:
        return False
    trainer.should_stop = False
    try:
        return not trainer.fit_loop.epoch_loop._should_check_val_fx(trainer.fit_loop._data_fetcher)  # type: ignore[arg-type]
    finally:
        trainer.should_stop = True


def finish_batch(trainer: "Trainer") -> None:
    """Do what follows a training batch: validate if that is due, step plateau schedulers, and count the batch."""
    trainer.fit_loop.epoch_loop.on_advance_end(trainer.fit_loop._data_fetcher)  # type: ignore[arg-type]


def _loop_of(trainer: "Trainer", hook: str) -> Any:
    return trainer.fit_loop if hook == TRAIN else trainer.fit_loop.epoch_loop.val_loop


def fit_loaders(trainer: "Trainer") -> dict[str, list[Any]]:
    """The loaders of a fit as they stand, under their hook's name and flat. The public ones keep the user's nesting."""
    combined = {hook: _loop_of(trainer, hook)._combined_loader for hook in (TRAIN, VAL)}
    return {hook: loaders.flattened for hook, loaders in combined.items() if loaders is not None}


def loader_source(trainer: "Trainer", hook: str) -> Any:
    """The module or DataModule whose `hook` gives the loaders, or the loaders that were passed to `fit`."""
    return _loop_of(trainer, hook)._data_source.instance


def will_request_loaders(trainer: "Trainer", hook: str) -> bool:
    """Whether the next `setup_data` asks for the loaders. Most calls of it keep those that are there."""
    loop = _loop_of(trainer, hook)
    is_due = loop._should_reload_train_dl if hook == TRAIN else loop._should_reload_val_dl
    return loop._combined_loader is None or bool(is_due)


_RELOAD_EPOCHS = {TRAIN: "_last_train_dl_reload_epoch", VAL: "_last_val_dl_reload_epoch"}


def reload_epoch(trainer: "Trainer", hook: str) -> float:
    """The epoch from which `reload_dataloaders_every_n_epochs` counts. Checkpoints do not hold it."""
    return getattr(_loop_of(trainer, hook), _RELOAD_EPOCHS[hook])


def set_reload_epoch(trainer: "Trainer", hook: str, epoch: float) -> None:
    setattr(_loop_of(trainer, hook), _RELOAD_EPOCHS[hook], epoch)


def forget_val_loaders(trainer: "Trainer") -> None:
    """Make the next validation ask for its loaders."""
    _loop_of(trainer, VAL)._combined_loader = None


def reenter_epoch(trainer: "Trainer", start_epoch: Callable[[], None]) -> None:
    """Start an epoch that a resume enters halfway. In Lightning 2.4, `start_epoch` would run its start hooks again."""
    if hasattr(trainer.fit_loop, "restarted_mid_epoch"):
        start_epoch()
        return
    epochs: Any = trainer.fit_loop.epoch_progress.current
    for loader in fit_loaders(trainer)[TRAIN]:
        lightning_package(trainer).loops.fit_loop._set_sampler_epoch(loader, epochs.processed)
    epochs.ready = epochs.started = epochs.processed + 1
