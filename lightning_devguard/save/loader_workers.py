"""Keep DataLoader workers alive when a scheduler signals every process of the job."""

import contextlib
import functools
import multiprocessing
import multiprocessing.util
import os
import signal
from collections.abc import Iterator
from typing import Any

from lightning_devguard.compat import stopping


@functools.cache
def _protection_flag(pid: int) -> Any:
    """One byte that process `pid` shares with its workers."""
    flag = multiprocessing.RawValue("b", 0)
    # An exiting process terminates its workers and waits for them. A spawned rank that raises runs no hook first.
    multiprocessing.util.Finalize(None, setattr, (flag, "value", 0), exitpriority=0)
    return flag


def _set_handler(protected: Any) -> None:
    parent = os.getppid()

    def on_sigterm(*_: object) -> None:
        if not protected.value or os.getppid() != parent:
            os._exit(0)

    signal.signal(signal.SIGTERM, on_sigterm)


@contextlib.contextmanager
def workers_outlive_sigterm() -> Iterator[None]:
    """A worker that died would make torch raise in the middle of a step, before anything could be saved.

    Afterwards, or once this process is gone, SIGTERM ends them again.
    """
    protected = _protection_flag(os.getpid())
    protected.value = 1
    try:
        with stopping.after_loader_workers_set_handlers(functools.partial(_set_handler, protected)):
            yield
    finally:
        protected.value = 0
