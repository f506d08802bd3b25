"""The private names of Lightning and torch behind a save inside an epoch and a stop on a signal.

`tests/test_compat_stopping.py` pins each one.
"""

import contextlib
import functools
import signal
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch.utils.data

from lightning_devguard.compat.patching import ContextFactory, around_next_call, patched, wrap_method

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

Patch = contextlib.AbstractContextManager[None]


def _after(owner: Any, name: str, action: Callable[[], None]) -> Patch:
    def act_last(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        action()
        return result

    return wrap_method(owner, name, act_last)


def after_each_batch(trainer: "Trainer", action: Callable[[], None]) -> Patch:
    """Run `action` after a training batch, its validation and its plateau schedulers. No hook is that late."""
    return _after(trainer.fit_loop.epoch_loop, "on_advance_end", action)


def before_first_batches(trainer: "Trainer", action: Callable[[], None]) -> Patch:
    """Run `action` after each epoch's start hooks. Unlike those, it also runs when a resume enters an epoch halfway."""
    return _after(trainer.fit_loop.epoch_loop, "reset", action)


def after_each_validation_batch(trainer: "Trainer", action: Callable[[], None]) -> Patch:
    """Run `action` once every hook has seen the batch end, and Lightning has counted it."""
    return _after(trainer.fit_loop.epoch_loop.val_loop, "_evaluation_step", action)


def before_each_loader_end(trainer: "Trainer", action: Callable[[], None]) -> Patch:
    """Run `action` when a validation loader is used up, before the ranks reduce its metrics."""

    def act_first(store: Callable[[], None]) -> None:
        action()
        store()

    return wrap_method(trainer.fit_loop.epoch_loop.val_loop, "_store_dataloader_outputs", act_first)


def after_training(trainer: "Trainer", action: Callable[[], None]) -> Patch:
    """Run `action` after every `on_train_end`, while Lightning's signal handlers are still in place."""
    return _after(trainer.fit_loop, "on_run_end", action)


def is_accumulating(trainer: "Trainer") -> bool:
    """Whether the gradients of the last batch still wait for their optimizer step."""
    return trainer.fit_loop.epoch_loop._should_accumulate()


def epoch_is_ending(trainer: "Trainer") -> bool:
    """Whether the batch that has just been trained is the epoch's last. `epoch_loop.done` would print."""
    return trainer.fit_loop.epoch_loop._is_training_done or (trainer.should_stop and trainer.fit_loop._can_stop_early)


def modes_before_validation(trainer: "Trainer") -> dict[str, bool]:
    """Each module's `training` flag by name, as Lightning will put it back after the validation that is under way."""
    return trainer.fit_loop.epoch_loop.val_loop._module_mode.mode


def around_training_state_restore(trainer: "Trainer", around: ContextFactory) -> contextlib.ExitStack:
    """Surround the loading of optimizers and loops. It follows every `on_fit_start`, also without a `ckpt_path`."""
    return around_next_call(trainer._checkpoint_connector, "restore_training_state", around)


def optimizer_wrappers(trainer: "Trainer") -> list[Any]:
    """What `LightningModule.optimizers()` hands out, but always as a list."""
    return trainer.strategy._lightning_optimizers


def after_signal_handlers_are_set(trainer: "Trainer", action: Callable[[], None]) -> Patch:
    """Run `action` once Lightning has set its handlers, and have its SIGTERM handler only take note of the signal.

    That handler would also signal the other ranks and start a broadcast, out of turn with the step's own collectives.
    """
    connector = trainer._signal_connector

    def register(method: Callable[[], None]) -> None:
        with patched(connector, "_sigterm_notifier_fn", lambda *_: setattr(connector, "received_sigterm", True)):
            method()
        action()

    return wrap_method(connector, "register_signal_handlers", register)


def without_sigterm_broadcast(trainer: "Trainer") -> Patch:
    """Drop the broadcast of rank 0's SIGTERM flag before each batch, so that another collective can take its place."""
    if not hasattr(loop := trainer.fit_loop.epoch_loop, "_broadcast_sigterm_tensor"):  # older releases have none
        return contextlib.nullcontext()
    return wrap_method(loop, "_broadcast_sigterm_tensor", lambda _: None)


def requeue_signal(trainer: "Trainer") -> int | None:
    """The signal with which SLURM announces the end of the job's time. None outside SLURM."""
    return getattr(trainer._accelerator_connector.cluster_environment, "requeue_signal", None)


def is_spawned(trainer: "Trainer") -> bool:
    """Whether a main process waits for this rank, as under `ddp_spawn`. No `on_exception` hook runs in such a rank."""
    return hasattr(trainer.strategy.launcher, "get_extra_results")


def editing_checkpoints(trainer: "Trainer", edit: Callable[[dict[str, Any]], None]) -> Patch:
    """Pass each checkpoint that Lightning saves through `edit`, after every `on_save_checkpoint`."""

    def dump(method: Callable[..., dict[str, Any]], *args: Any, **kwargs: Any) -> dict[str, Any]:
        checkpoint = method(*args, **kwargs)
        edit(checkpoint)
        return checkpoint

    return wrap_method(trainer._checkpoint_connector, "dump_checkpoint", dump)


def _run_new_worker(action: Callable[[], None], *args: Any) -> None:
    with _after(torch.utils.data._utils.signal_handling, "_set_worker_signal_handlers", action):
        torch.utils.data._utils.worker._worker_loop(*args)


class _WorkerLoop:
    """Torch's function for a DataLoader worker. A worker that is not forked gets it pickled, and inherits no patch."""

    def __init__(self, action: Callable[[], None]) -> None:
        self._action, self._loop = action, torch.utils.data._utils.worker._worker_loop

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        self._loop(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (_run_new_worker, self._action)


@contextlib.contextmanager
def after_loader_workers_set_handlers(action: Callable[[], None]) -> Iterator[None]:
    """Run `action`, which must be picklable, in each new DataLoader worker once torch has set its signal handlers."""
    worker = torch.utils.data._utils.worker
    is_torchs_own = getattr(worker._worker_loop, "__module__", None) == worker.__name__
    with (
        _after(torch.utils.data._utils.signal_handling, "_set_worker_signal_handlers", action),
        patched(worker, "_worker_loop", _WorkerLoop(action)) if is_torchs_own else contextlib.nullcontext(),
    ):
        yield


@contextlib.contextmanager
def requeue_deferred() -> Iterator[None]:
    """Run Lightning's requeue handler after the block, if its signal comes inside. The handler writes a checkpoint."""
    handlers: dict[int, Any] = {}
    if threading.current_thread() is threading.main_thread():
        found = {number: signal.getsignal(number) for number in signal.valid_signals() - {signal.SIGTERM}}
        handlers = {
            number: handler for number, handler in found.items() if type(handler).__name__ == "_HandlersCompose"
        }
    arrived: set[int] = set()
    for number in handlers:
        signal.signal(number, lambda number, _: arrived.add(number))
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number in arrived:
            signal.raise_signal(number)
