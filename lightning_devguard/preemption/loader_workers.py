"""Keep DataLoader workers alive when a scheduler signals every process of the job."""

import contextlib
import mmap
import os
from collections.abc import Iterator

from lightning_devguard.compat import stopping


@contextlib.contextmanager
def workers_outlive_sigterm() -> Iterator[None]:
    """A worker that died would make torch raise in the middle of a step, before anything could be saved.

    Afterwards, or once this process is gone, SIGTERM ends them again. Python relies on that when it exits.
    """
    protected, parent = mmap.mmap(-1, 1), os.getpid()  # one byte, shared with forked processes

    def on_sigterm(*_: object) -> None:
        if not protected[0] or os.getppid() != parent:
            os._exit(0)

    protected[0] = 1
    try:
        with stopping.sigterm_handler_in_loader_workers(on_sigterm):
            yield
    finally:
        protected[0] = 0
