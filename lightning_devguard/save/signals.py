"""Hold SIGTERM and SLURM's requeue signal back from their handlers until a checkpoint is on disk."""

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import TYPE_CHECKING, Any

from lightning_devguard.compat import stopping
from lightning_devguard.compat.lightning import lightning_package
from lightning_devguard.save.loader_workers import workers_outlive_sigterm
from lightning_devguard.save.watchdog import Watchdog

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

# Launchers pass a signal on to processes that the scheduler has signalled too. A repeat this soon is such a duplicate.
_DUPLICATE_S = 1.0
# What a real second SIGTERM leaves for the save.
_LAST_CHANCE_S = 2.0
# And for the exit that follows, before the process ends without any cleanup.
_EXIT_S = 3.0
# How long a dying parent may still show as the parent.
_PARENT_EXIT_S = 0.3


class _Handler:
    """Stands in for the handler that was set before it."""

    def __init__(
        self, receive: Callable[["_Handler", int, FrameType | None], None], previous: Callable[..., Any]
    ) -> None:
        self._receive, self.previous = receive, previous

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self._receive(self, number, frame)


class HeldSignals:
    """Notes the signals that arrive in one fit. Their own handlers, the user's and Lightning's, run in `deliver`."""

    def __init__(self, trainer: "Trainer", requeue: int | None) -> None:
        self._trainer, self._pid, self._parent = trainer, os.getpid(), os.getppid()
        self.numbers = list(dict.fromkeys([requeue or signal.SIGTERM, signal.SIGTERM]))  # in the order of delivery
        self.pending: dict[int, float] = {}  # when each arrived
        self.gave_up = False
        self._elsewhere: dict[int, float] = {}
        self._handlers: dict[int, _Handler] = {}
        self._duplicates_until: dict[int, float] = {}
        self._delivering: int | None = None
        self._last_chance: threading.Timer | None = None
        self._give_up_at, self._closed = 0.0, False
        self._watchdog = Watchdog(self._holds_sigterm, _DUPLICATE_S, _LAST_CHANCE_S + _EXIT_S)

    @contextlib.contextmanager
    def holding(self) -> Iterator[None]:
        """Afterwards signals pass through, until Lightning's teardown puts back the handlers from before the fit."""
        with contextlib.ExitStack() as patches:
            if threading.current_thread() is threading.main_thread():  # Python runs handlers nowhere else
                patches.enter_context(stopping.after_signal_handlers_are_set(self._trainer, self._intercept))
                # The user's start hooks may set handlers of their own.
                patches.enter_context(stopping.before_first_batches(self._trainer, self._intercept))
                patches.enter_context(workers_outlive_sigterm())
                patches.enter_context(self._watchdog.watching())
            yield
        self._closed = True
        self._cancel_last_chance()
        # Not the requeue signal: its handler saves a checkpoint, which a fit that has failed may be unable to do.
        if signal.SIGTERM in self.pending:
            self.deliver([signal.SIGTERM])

    def since(self) -> float | None:
        """When the oldest undelivered signal arrived, or this rank learned that another one has it."""
        return min([*self.pending.values(), *self._elsewhere.values()], default=None)

    def learn_of(self, numbers: Iterable[int]) -> None:
        """Note signals that some rank has. If this one gets the same later, that is still its first."""
        for number in numbers:
            self._elsewhere.setdefault(number, time.monotonic())

    def deliver(self, numbers: Iterable[int]) -> None:
        """Run these signals' handlers, also on a rank that did not get the signal itself."""
        for number in numbers:
            self.pending.setdefault(number, time.monotonic())
            self._delivering = number
            try:
                if number in self._handlers:
                    self._handlers[number].previous(number, sys._getframe())
            finally:
                self._delivering = None
                if self._trainer.world_size > 1 or self._trainer.received_sigterm:
                    self._duplicates_until[number] = time.monotonic() + _DUPLICATE_S
                self.pending.pop(number, None)
                self._elsewhere.pop(number, None)
                if number == signal.SIGTERM:
                    self._cancel_last_chance()

    def exit_exception(self) -> SystemExit:
        """Lightning's exit on SIGTERM. A spawned rank needs a status, or its main process waits for it for ever."""
        exception = lightning_package(self._trainer).utilities.exceptions.SIGTERMException
        return exception(128 + signal.SIGTERM) if stopping.is_spawned(self._trainer) else exception()

    def _holds_sigterm(self) -> bool:
        is_intercepted = signal.getsignal(signal.SIGTERM) is self._handlers.get(signal.SIGTERM)
        return is_intercepted and time.monotonic() >= self._duplicates_until.get(signal.SIGTERM, 0.0)

    def _intercept(self) -> None:
        for number in self.numbers:
            current = signal.getsignal(number)
            if callable(current) and current is not self._handlers.get(number):
                self._handlers[number] = _Handler(self._receive, current)
                signal.signal(number, self._handlers[number])
        interrupt = signal.getsignal(signal.SIGINT)
        if stopping.is_spawned(self._trainer) and callable(interrupt) and not isinstance(interrupt, _Handler):
            signal.signal(signal.SIGINT, _Handler(self._receive_interrupt, interrupt))

    def _receive(self, handler: _Handler, number: int, frame: FrameType | None) -> None:
        now = time.monotonic()
        if os.getpid() != self._pid:  # a forked process has inherited the handler, and must not save or requeue
            if number == signal.SIGTERM:
                handler.previous(number, frame)
        elif number == self._delivering and handler is not self._handlers[number]:
            handler.previous(number, frame)  # the user's handler passes the signal on to the one that it replaced
        elif now < self._duplicates_until.get(number, 0.0):
            pass
        elif self._closed:
            handler.previous(number, frame)
        elif number not in self.pending:
            self.pending[number] = now
        elif number == signal.SIGTERM and now >= self.pending[number] + _DUPLICATE_S:
            self._receive_repeat(now)

    def _receive_repeat(self, now: float) -> None:
        """Whatever the fit is waiting for, leave soon. The timer's own signal interrupts that wait."""
        if self._last_chance is None:
            self._give_up_at = now + _LAST_CHANCE_S
            self._last_chance = threading.Timer(_LAST_CHANCE_S, os.kill, (self._pid, signal.SIGTERM))
            self._last_chance.daemon = True
            self._last_chance.start()
        elif now >= self._give_up_at:
            self.gave_up = True
            raise self.exit_exception()

    def _receive_interrupt(self, handler: _Handler, number: int, frame: FrameType | None) -> None:
        """SIGTERM kills the main process of spawned ranks at once, and torch tells them so with SIGINT."""
        until = time.monotonic() + _PARENT_EXIT_S
        while os.getppid() == self._parent and time.monotonic() < until:
            time.sleep(0.01)
        if os.getpid() != self._pid or os.getppid() == self._parent:
            handler.previous(number, frame)
        elif not self._closed:
            self.pending.setdefault(signal.SIGTERM, time.monotonic())

    def _cancel_last_chance(self) -> None:
        self._watchdog.reset()
        if self._last_chance is not None:
            self._last_chance.cancel()
            self._last_chance = None
