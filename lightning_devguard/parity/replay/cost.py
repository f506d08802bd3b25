"""Measure the time and the memory that replayed steps take."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import psutil

from lightning_devguard.parity.protocol import MEMORY_EXIT_CODE

_POLL_S = 0.003


@dataclass(frozen=True)
class Cost:
    """`peak_bytes` is the most that one step added to the memory of the process."""

    cpu_s: float = 0.0
    wall_s: float = 0.0
    peak_bytes: int = 0


def own_bytes(process: psutil.Process) -> int:
    """What a process holds in memory, without mapped files where the system tells them apart."""
    memory = process.memory_info()
    return memory.rss - getattr(memory, "shared", 0)


@contextlib.contextmanager
def _sampling_growth(on_sample: Callable[[int], None]) -> Iterator[None]:
    """A thread samples the memory, since the peak that the system keeps dates from loading and cannot be reset."""
    process = psutil.Process()
    before = own_bytes(process)
    done = threading.Event()

    def sample() -> None:
        while not done.wait(_POLL_S):
            on_sample(own_bytes(process) - before)

    thread = threading.Thread(target=sample, name="devguard-memory", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def exiting_above(most_bytes: float) -> contextlib.AbstractContextManager[None]:
    """End this process if the block adds more to its memory. Nothing less stops an operator that is running."""

    def exit_if_over(nbytes: int) -> None:
        if nbytes > most_bytes:
            os._exit(MEMORY_EXIT_CODE)

    return _sampling_growth(exit_if_over)


class CostMeter:
    """Adds up the cost of the blocks that it measures."""

    def __init__(self) -> None:
        self._cpu_s = 0.0
        self._wall_s = 0.0
        self._peak_bytes = 0

    @property
    def cost(self) -> Cost:
        return Cost(self._cpu_s, self._wall_s, self._peak_bytes)

    @contextlib.contextmanager
    def timing(self) -> Iterator[None]:
        cpu = time.process_time()
        wall = time.monotonic()
        try:
            yield
        finally:
            self._cpu_s += time.process_time() - cpu
            self._wall_s += time.monotonic() - wall

    def watching_memory(self) -> contextlib.AbstractContextManager[None]:
        def note(nbytes: int) -> None:
            self._peak_bytes = max(self._peak_bytes, nbytes)

        return _sampling_growth(note)
