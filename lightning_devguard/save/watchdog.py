"""End a process that gets SIGTERM twice while it is stuck in native code, where Python runs no signal handler."""

import contextlib
import math
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator

_WAKEUP_FDS: set[int] = set()


def _release(fd: int) -> None:
    """Stop Python from writing signals to `fd`, and leave alone a descriptor that other code has set since."""
    _WAKEUP_FDS.discard(fd)
    if (current := signal.set_wakeup_fd(-1)) != fd:
        signal.set_wakeup_fd(current)


def _release_in_child() -> None:
    """A forked process would report its own signals as its parent's."""
    for fd in list(_WAKEUP_FDS):
        _release(fd)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_release_in_child)


class Watchdog:
    """Exits `patience_s` after a repeated SIGTERM, unless `reset` is called first.

    Args:
        applies: Whether a SIGTERM that arrives now is being held back.
        duplicate_s: A repeat this soon after the first signal does not count.
        patience_s: How long the main thread has to leave in good order.
    """

    def __init__(self, applies: Callable[[], bool], duplicate_s: float, patience_s: float) -> None:
        self._applies, self._duplicate_s, self._patience_s = applies, duplicate_s, patience_s
        self._first = self._deadline = math.inf

    def reset(self) -> None:
        """Forget the signals so far."""
        self._first = self._deadline = math.inf

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """For the main thread. Python's native handler writes each signal's number to the wakeup descriptor at once."""
        reader, writer = socket.socketpair()
        with reader, writer:
            writer.setblocking(False)
            if (taken := signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)) != -1:
                signal.set_wakeup_fd(taken)  # there is only one, and an event loop needs it
                yield
                return
            _WAKEUP_FDS.add(writer.fileno())
            thread = threading.Thread(target=self._listen, args=(reader,), name="devguard-watchdog", daemon=True)
            thread.start()
            try:
                yield
            finally:
                _release(writer.fileno())
                writer.shutdown(socket.SHUT_WR)  # closing would not do, since forked processes hold it open
                thread.join()

    def _listen(self, reader: socket.socket) -> None:
        while (left := self._deadline - time.monotonic()) > 0:
            reader.settimeout(None if left == math.inf else left)
            with contextlib.suppress(TimeoutError):
                if not (numbers := reader.recv(64)):
                    return
                if signal.SIGTERM in numbers and self._applies():
                    self._note(time.monotonic())
        os._exit(128 + signal.SIGTERM)

    def _note(self, now: float) -> None:
        if now >= self._first + self._duplicate_s:
            self._deadline = min(self._deadline, now + self._patience_s)
        self._first = min(self._first, now)
