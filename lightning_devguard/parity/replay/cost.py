"""Measure the time and the memory that replayed steps take."""

import contextlib
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass

import psutil

_POLL_S = 0.003


@dataclass(frozen=True)
class Cost:
    """`peak_bytes` is the most that one step added to the memory of the process."""

    cpu_s: float = 0.0
    wall_s: float = 0.0
    peak_bytes: int = 0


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

    @contextlib.contextmanager
    def watching_memory(self) -> Iterator[None]:
        """A thread samples the memory, since the peak that the system keeps dates from loading and cannot be reset."""
        process = psutil.Process()
        before = process.memory_info().rss
        done = threading.Event()

        def sample() -> None:
            while not done.wait(_POLL_S):
                self._peak_bytes = max(self._peak_bytes, process.memory_info().rss - before)

        thread = threading.Thread(target=sample, name="devguard-memory", daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
