"""The private names of Lightning and torch behind a stop on a signal.

`tests/test_compat_stopping.py` pins each one.
"""

import contextlib
import functools
import signal
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch.utils.data

from lightning_devguard.compat.lightning import lightning_package
from lightning_devguard.compat.patching import patched, wrap_method

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

# The signals with which schedulers announce a stop. Windows has only the first.
_STOP_SIGNALS = {
    getattr(signal, name, signal.SIGTERM) for name in ("SIGTERM", "SIGUSR1", "SIGUSR2", "SIGHUP", "SIGXCPU")
}


def requeue_signal(trainer: "Trainer") -> int | None:
    """The signal with which SLURM announces the end of the job's time. None outside SLURM."""
    return getattr(trainer._accelerator_connector.cluster_environment, "requeue_signal", None)


def is_spawned(trainer: "Trainer") -> bool:
    """Whether a main process waits for this rank, as under `ddp_spawn`. No `on_exception` hook runs in such a rank."""
    return hasattr(trainer.strategy.launcher, "get_extra_results")


def is_lightnings_handler(handler: object) -> bool:
    return type(handler).__name__ == "_HandlersCompose"


def broadcasts_sigterm(trainer: "Trainer") -> bool:
    """Whether rank 0 broadcasts its SIGTERM flag before each batch. Older releases do not."""
    return hasattr(trainer.fit_loop.epoch_loop, "_broadcast_sigterm_tensor")


def note_sigterm(trainer: "Trainer", number: int) -> None:
    """What Lightning's handler does, but for a broadcast that would be out of turn with the step's own collectives."""
    if not trainer.received_sigterm and trainer.strategy.launcher is not None:
        trainer.strategy.launcher.kill(number)
    trainer._signal_connector.received_sigterm = True


def sigterm_exception(trainer: "Trainer") -> type[SystemExit]:
    return lightning_package(trainer).utilities.exceptions.SIGTERMException


def _after_handlers(action: Callable[[], None]) -> contextlib.AbstractContextManager[object]:
    def act_last(set_handlers: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        set_handlers(*args, **kwargs)
        action()

    return wrap_method(torch.utils.data._utils.signal_handling, "_set_worker_signal_handlers", act_last)


def _run_new_worker(action: Callable[[], None], *args: Any, **kwargs: Any) -> None:
    with _after_handlers(action):
        torch.utils.data._utils.worker._worker_loop(*args, **kwargs)


class _WorkerLoop:
    """Torch's function for a DataLoader worker. A worker that is not forked gets it pickled, and inherits no patch."""

    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action
        self._loop = torch.utils.data._utils.worker._worker_loop

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        self._loop(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (_run_new_worker, self._action)


@contextlib.contextmanager
def after_loader_workers_set_handlers(action: Callable[[], None]) -> Iterator[None]:
    """Run `action`, which must be picklable, in each new DataLoader worker once torch has set its signal handlers."""
    worker = torch.utils.data._utils.worker
    with contextlib.ExitStack() as patches:
        patches.enter_context(_after_handlers(action))
        if getattr(worker._worker_loop, "__module__", None) == worker.__name__:  # no library has replaced it
            patches.enter_context(patched(worker, "_worker_loop", _WorkerLoop(action)))
        yield


@contextlib.contextmanager
def handlers_deferred() -> Iterator[None]:
    """Run signal handlers after the block, if their signal comes inside it. A handler may write a checkpoint."""
    handlers: dict[int, Any] = {}
    if threading.current_thread() is threading.main_thread():
        found = {number: signal.getsignal(number) for number in signal.valid_signals() & _STOP_SIGNALS}
        handlers = {number: handler for number, handler in found.items() if callable(handler)}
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
