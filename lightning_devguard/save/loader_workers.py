"""Keep DataLoader workers alive for the last batch when a scheduler signals every process of the job.

Torch's own handler kills a worker at once, and the training process then raises in the middle of a step. Here SIGTERM
still ends a worker, but not while the training process has the same signal and is on its way to a save.
"""

import contextlib
import functools
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any

from lightning_devguard.compat import stopping

# How long a worker waits to learn that the training process was signalled too, and how long it then stays at most.
_NOTICE_S = 0.2
_STAY_S = 60.0


@functools.cache
def _shared_flag(pid: int) -> Any:
    """One byte that process `pid` shares with its workers, which may outlive a fit."""
    return multiprocessing.RawValue("b", 0)


def _exit_on_sigterm(pipe: int, handler: Any, is_needed: Any) -> None:
    parent = os.getppid()
    while signal.SIGTERM not in os.read(pipe, 64) or signal.getsignal(signal.SIGTERM) is not handler:
        pass
    time.sleep(_NOTICE_S)
    deadline = time.monotonic() + _STAY_S
    while is_needed.value and os.getppid() == parent and time.monotonic() < deadline:
        time.sleep(0.02)
    os._exit(0)  # with any other status, torch raises in the training process at once


def _set_handler(is_needed: Any) -> None:
    """A thread does the work, since Python runs no handler while the worker waits in native code."""
    reader, writer = os.pipe()
    os.set_blocking(writer, False)

    def handler(number: int, _: object) -> None:
        os.write(writer, bytes([number]))  # in case an event loop has taken over the wakeup descriptor

    signal.signal(signal.SIGTERM, handler)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    threading.Thread(target=_exit_on_sigterm, args=(reader, handler, is_needed), daemon=True).start()


class LoaderWorkers:
    """The workers that are started while `protected` is entered."""

    def __init__(self) -> None:
        self._flag: Any = None

    @contextlib.contextmanager
    def protected(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if os.name == "posix":
                self._flag = _shared_flag(os.getpid())
                stack.callback(self.keep_alive, False)
                set_handler = functools.partial(_set_handler, self._flag)
                stack.enter_context(stopping.after_loader_workers_set_handlers(set_handler))
            yield

    def keep_alive(self, is_needed: bool) -> None:
        if self._flag is not None:
            self._flag.value = is_needed
