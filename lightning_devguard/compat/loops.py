"""The private names of Lightning's loops that a resume relies on.

`tests/test_compat_loops.py` pins those for an epoch's end. `tests/resume/test_inside_epoch.py` exercises the rest.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from lightning_devguard.compat.lightning import lightning_package
from lightning_devguard.compat.patching import ContextFactory, around_next_call, patched, wrap_method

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
        epochs, batches = loop["epoch_progress"]["current"], loop["epoch_loop.batch_progress"]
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
    fit_loop, epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
    for loop in (fit_loop, epoch_loop, epoch_loop.val_loop):
        loop._restarting = False
        if not hasattr(loop, "on_iteration_done"):  # Lightning 2.4 has only the flag, and always makes the iterator
            continue
        if loop is fit_loop and not new_iterator:
            loop.reset_restart_stage()
        else:
            loop.on_iteration_done()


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


def validates_only_to_stop(trainer: "Trainer") -> bool:
    """Whether the validation that now starts is the extra one with which Lightning answers `should_stop`."""
    if not trainer.should_stop:
        return False
    with patched(trainer, "should_stop", False):
        return not trainer.fit_loop.epoch_loop._should_check_val_fx(_fetcher(trainer))


def after_batches(trainer: "Trainer", action: Callable[[], None]) -> contextlib.AbstractContextManager[None]:
    """Run `action` after each epoch's last batch and its validation, ahead of every `on_train_epoch_end`."""

    def act_first(end_epoch: Callable[[], None]) -> None:
        action()
        end_epoch()

    return wrap_method(trainer.fit_loop, "on_advance_end", act_first)


def around_each_epoch_start(trainer: "Trainer", around: ContextFactory) -> contextlib.ExitStack:
    """Surround every `on_train_epoch_start` of each epoch, and neither the reloading of loaders nor `set_epoch`."""
    progress, entered = trainer.fit_loop.epoch_progress, contextlib.ExitStack()

    def enter(increment: Callable[[], None]) -> None:
        increment()
        entered.enter_context(around())

    def leave(increment: Callable[[], None]) -> None:
        entered.close()
        increment()

    patches = contextlib.ExitStack()
    patches.enter_context(wrap_method(progress, "increment_ready", enter))
    patches.enter_context(wrap_method(progress, "increment_started", leave))
    return patches


def request_loaders_through(
    trainer: "Trainer", through: Callable[[str, Any, Callable[[], Any]], Any]
) -> contextlib.ExitStack:
    """Send a fit's calls of `train_dataloader` and `val_dataloader` to `through(name, owner, call)`."""

    def request(source: Any, call: Callable[[], Any]) -> Any:
        return through(source.name, source.instance, call) if source.is_module() else call()

    patches = contextlib.ExitStack()
    for source in (trainer.fit_loop._data_source, trainer.fit_loop.epoch_loop.val_loop._data_source):
        patches.enter_context(wrap_method(source, "dataloader", functools.partial(request, source)))
    return patches


def _fetcher(trainer: "Trainer") -> Any:
    return trainer.fit_loop._data_fetcher


def _combined_loader(trainer: "Trainer") -> Any:
    return trainer.fit_loop._combined_loader


def iterate_train_loaders_through(
    trainer: "Trainer", stand_ins: Callable[[list[Any]], list[Any]], before_batches: Callable[[], None]
) -> contextlib.ExitStack:
    """Have each epoch iterate over `stand_ins(loaders)`. No hook sees an iterator being made, or a prefetched batch.

    Lightning makes one when it has asked for the loaders, and another ahead of each later epoch's batches. Only then
    are the loaders swapped. `before_batches` runs at the second point in every epoch.
    """
    fit_loop, swap, patches = trainer.fit_loop, contextlib.ExitStack(), contextlib.ExitStack()

    def swap_loaders() -> None:
        combined = _combined_loader(trainer)
        swap.enter_context(patched(combined, "_flattened", stand_ins(combined.flattened)))

    def set_up(setup_data: Callable[[], None]) -> None:
        with swap:
            setup_data()

    def after_request(load_states: Callable[[], None]) -> None:
        load_states()
        swap_loaders()

    def start(on_run_start: Callable[[Any], None], fetcher: Any) -> None:
        with swap:
            swap_loaders()
            on_run_start(fetcher)
        before_batches()

    patches.enter_context(wrap_method(fit_loop, "setup_data", set_up))
    patches.enter_context(wrap_method(fit_loop, "_load_combined_loader_states", after_request))
    patches.enter_context(wrap_method(fit_loop.epoch_loop, "on_run_start", start))
    return patches


@dataclass(frozen=True)
class FetchCounts:
    """What Lightning has taken from the training loaders in this epoch. Stored in checkpoints under these names.

    `used_up` says which loaders have ended once and now cycle. `prefetched` is true if a batch is fetched and waiting.
    """

    batches: int
    used_up: list[bool]
    prefetched: bool


def fetch_counts(trainer: "Trainer") -> FetchCounts:
    fetcher, used_up = _fetcher(trainer), getattr(_combined_loader(trainer)._iterator, "_consumed", ())
    return FetchCounts(fetcher.fetched, list(used_up), bool(getattr(fetcher, "batches", ())))


def restart_fetching(trainer: "Trainer", stand_ins: list[Any], counts: FetchCounts) -> None:
    """Make the epoch's iterators anew, from `stand_ins` for the training loaders, and count on from `counts`."""
    combined = _combined_loader(trainer)
    with patched(combined, "_flattened", stand_ins):
        fetcher = iter(_fetcher(trainer))
    fetcher.fetched = combined._iterator._idx = counts.batches
    if len(counts.used_up) == len(getattr(combined._iterator, "_consumed", ())):
        combined._iterator._consumed = list(counts.used_up)


def ends_with_shortest_loader(trainer: "Trainer") -> bool:
    return _combined_loader(trainer)._mode == "min_size"


def set_batches_done(trainer: "Trainer", batches: int) -> None:
    """Set the count by which Lightning finds the epoch's end, its validations and its optimizer steps."""
    current = trainer.fit_loop.epoch_loop.batch_progress.current
    current.load_state_dict(dict.fromkeys(current.state_dict(), batches))


def drop_loader_states(checkpoint: dict[str, Any]) -> None:
    """Keep Lightning from giving every rank the loaders' states of rank 0, which count a prefetched batch as used."""
    checkpoint["loops"]["fit_loop"]["state_dict"].pop("combined_loader", None)


def without_restart_warning(trainer: "Trainer") -> contextlib.AbstractContextManager[None]:
    """Hold back Lightning's warning that the loader of a resume inside an epoch cannot go on where it was."""

    def reset_quietly(reset: Callable[[], None]) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "You're resuming from a checkpoint that ended before")
            reset()

    return wrap_method(trainer.fit_loop.epoch_loop, "reset", reset_quietly)


@contextlib.contextmanager
def reentering_epoch(trainer: "Trainer") -> Iterator[None]:
    """Surround the start of an epoch that a resume enters halfway. Lightning 2.4 would run its start hooks again."""
    if hasattr(trainer.fit_loop, "restarted_mid_epoch"):
        yield
        return
    progress: Any = trainer.fit_loop.epoch_progress
    hooks = lightning_package(trainer).trainer.call

    def unless_start(call: Callable[..., Any], trainer: "Trainer", hook: str, *args: Any, **kwargs: Any) -> Any:
        return None if hook == "on_train_epoch_start" else call(trainer, hook, *args, **kwargs)

    with (
        patched(progress, "increment_ready", lambda: None),
        patched(progress, "increment_started", lambda: None),
        wrap_method(hooks, "_call_callback_hooks", unless_start),
        wrap_method(hooks, "_call_lightning_module_hook", unless_start),
    ):
        yield
    progress.current.ready = progress.current.started = progress.current.processed + 1


def forget_val_loaders(trainer: "Trainer") -> None:
    """Undo `request_val_loaders`, so that the next validation asks for them."""
    trainer.fit_loop.epoch_loop.val_loop._combined_loader = None


def validate_and_finish_batch(trainer: "Trainer") -> None:
    """Do what follows a training batch after which validation is due: validate, step plateau schedulers, and count."""
    epoch_loop = trainer.fit_loop.epoch_loop
    with patched(epoch_loop, "_should_check_val_fx", lambda _: True):
        epoch_loop.on_advance_end(_fetcher(trainer))
