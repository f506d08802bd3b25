"""Let a fit reach a save between SIGTERM, or SLURM's requeue signal, and the exit that follows it.

Every handler of the user's runs at once. Only three things wait for the save, and only until a deadline: an exception
that a handler raises, Lightning's own `SIGTERMException`, and Lightning's requeue handler, which writes a checkpoint.
"""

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
from lightning_devguard.compat.events import Event, Events
from lightning_devguard.compat.patching import ContextFactory
from lightning_devguard.findings import FindingLog
from lightning_devguard.save.loader_workers import LoaderWorkers

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_ACTIVITY = "preparing for a signal"
# How long the fit has to reach a point where it can be saved. The write has a limit of its own.
_DEADLINE_S = 15.0
# Launchers pass a signal on to processes that the scheduler has signalled too. A repeat this soon is such a duplicate.
_DUPLICATE_S = 1.0
# What a real second SIGTERM leaves for the save.
_LAST_CHANCE_S = 2.0
# How long a dying parent may still show as the parent.
_PARENT_EXIT_S = 0.3


class _Handler:
    """Stands in for the handler that was set before it."""

    def __init__(self, receive: Callable[["_Handler", int, FrameType | None], None], previous: Any) -> None:
        self._receive = receive
        self.previous = previous

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self._receive(self, number, frame)


class _Deadline:
    """Interrupts the main thread with a signal, also while it sleeps or waits for data."""

    def __init__(self) -> None:
        self._timer: threading.Timer | None = None
        self.is_interrupting = False

    def set(self, seconds: float, number: int, handler: _Handler) -> None:
        self.cancel()
        self._timer = threading.Timer(seconds, self._interrupt, (number, handler))
        self._timer.daemon = True
        self._timer.start()

    def cancel(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _interrupt(self, number: int, handler: _Handler) -> None:
        if signal.getsignal(number) is handler:
            self.is_interrupting = True
            signal.pthread_kill(threading.main_thread().ident or 0, number)


class HeldSignals:
    """The signals of one fit.

    Attributes:
        numbers: The signals that call for a save.
        pending: When each arrived, or this rank learned that another has it.
        held_exit: The exception that waits for the save.
        is_leaving: Whether the exit is under way, and nothing is held any more.
        gave_up: Whether the deadline ended the wait for a save.
    """

    def __init__(self, trainer: "Trainer", log: FindingLog, around_handler: ContextFactory) -> None:
        self._trainer = trainer
        self._around_handler = around_handler
        self._log = log
        self._pid = os.getpid()
        self._parent = os.getppid()
        self.numbers: list[int] = [signal.SIGTERM]
        self.pending: dict[int, float] = {}
        self.held_exit: BaseException | None = None
        self.is_leaving = False
        self.gave_up = False
        self._handlers: dict[int, _Handler] = {}
        self._deadline = _Deadline()
        self._workers = LoaderWorkers()
        self._is_overdue = False
        self._is_last_chance = False
        self._requeued_at = -_DUPLICATE_S

    @contextlib.contextmanager
    def holding(self, events: Events) -> Iterator[None]:
        """Afterwards signals pass through, until Lightning's teardown puts back the handlers from before the fit."""
        with contextlib.ExitStack() as stack:
            stack.callback(self._close)
            if (requeue := stopping.requeue_signal(self._trainer)) not in (None, signal.SIGTERM):
                self.numbers.insert(0, requeue)
            if self._trainer.world_size > 1:
                events.through(Event.SIGTERM_NOTIFIER, self._note_sigterm, _ACTIVITY)
            if threading.current_thread() is threading.main_thread():  # Python runs handlers nowhere else
                # Until then nothing has been trained, and the user's start hooks may set handlers of their own.
                events.before(Event.BATCHES_START, self._intercept, _ACTIVITY)
                stack.enter_context(self._workers.protected())
            yield

    def since(self) -> float | None:
        """When the oldest pending signal arrived."""
        return min(self.pending.values(), default=None)

    def learn_of(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            self._note(number)

    def hold(self, exception: BaseException) -> None:
        """Keep `exception` until the fit has been saved, or raise it if it is too late for that."""
        if self.is_leaving:
            raise self._log.pass_on(exception)
        self.held_exit = self.held_exit or exception
        self._note(signal.SIGTERM if not self.pending else next(iter(self.pending)))

    def start_saving(self) -> None:
        if not self._is_last_chance:
            self._deadline.cancel()

    def release(self, *, must_exit: bool) -> None:
        """Run what waited for the save. With `must_exit`, raise also if only another rank has an exit to make."""
        self._deadline.cancel()
        self._requeue()
        self.pending.clear()
        self._is_overdue = False
        self._is_last_chance = False
        if must_exit or self.held_exit is not None:
            raise self.leave()
        self._workers.keep_alive(False)

    def leave(self) -> BaseException:
        """The exception with which the fit ends."""
        self.is_leaving = True
        self._deadline.cancel()
        self._workers.keep_alive(False)
        lightnings = stopping.sigterm_exception(self._trainer)
        exception = self.held_exit or lightnings()
        # A spawned rank needs a status, or its main process waits for its results for ever.
        if isinstance(exception, lightnings) and stopping.is_spawned(self._trainer):
            exception.code = 128 + signal.SIGTERM
        return self._log.pass_on(exception)

    def _close(self) -> None:
        self.is_leaving = True
        self._deadline.cancel()

    def _note_sigterm(self, notify: Callable[..., None], number: int, *args: Any, **kwargs: Any) -> None:
        stopping.note_sigterm(self._trainer, number)

    def _note(self, number: int) -> None:
        if not self.pending and number in self._handlers:
            self._deadline.set(_DEADLINE_S, number, self._handlers[number])
        self.pending.setdefault(number, time.monotonic())
        self._workers.keep_alive(True)

    def _intercept(self) -> None:
        for number in self.numbers:
            current = signal.getsignal(number)
            if callable(current) and current is not self._handlers.get(number):
                self._handlers[number] = _Handler(self._receive, current)
                signal.signal(number, self._handlers[number])
        interrupt = signal.getsignal(signal.SIGINT)
        if stopping.is_spawned(self._trainer) and callable(interrupt) and not isinstance(interrupt, _Handler):
            signal.signal(signal.SIGINT, _Handler(self._receive_interrupt, interrupt))

    def _is_lightnings_requeue(self, number: int) -> bool:
        handler = self._handlers.get(number)
        return number != signal.SIGTERM and handler is not None and stopping.is_lightnings_handler(handler.previous)

    def _requeue(self) -> None:
        """Every rank runs the handler, since it saves a checkpoint."""
        for number in filter(self._is_lightnings_requeue, list(self.pending)):
            self._handlers[number].previous(number, sys._getframe())
            self._requeued_at = time.monotonic()
            del self.pending[number]

    def _receive(self, handler: _Handler, number: int, frame: FrameType | None) -> None:
        if self._deadline.is_interrupting:
            self._deadline.is_interrupting = False
            self._at_deadline()
        # A forked process has inherited the handler, or a newer handler of the user's passes the signal on.
        elif os.getpid() != self._pid or handler is not self._handlers[number] or self.is_leaving:
            handler.previous(number, frame)
        elif self._is_lightnings_requeue(number):
            if time.monotonic() >= self._requeued_at + _DUPLICATE_S:
                self._note(number)
        else:
            self._run_at_once(handler, number, frame)

    def _run_at_once(self, handler: _Handler, number: int, frame: FrameType | None) -> None:
        now = time.monotonic()
        is_second = number == signal.SIGTERM and now >= self.pending.get(number, now) + _DUPLICATE_S
        self._note(number)
        if is_second and not self._is_last_chance:
            self._is_last_chance = True
            self._deadline.set(_LAST_CHANCE_S, number, handler)
        with contextlib.ExitStack() as stack:
            with self._log.warn_on_error(_ACTIVITY):
                stack.enter_context(self._around_handler())
            try:
                handler.previous(number, frame)
            except BaseException as exception:
                self.is_leaving |= self._is_overdue
                self.hold(exception)

    def _at_deadline(self) -> None:
        """Hold nothing any longer. If Lightning is only waiting for a long step, that step may still be saved."""
        if self.is_leaving or not self.pending:
            return
        self._is_overdue = True
        if self._trainer.world_size == 1:  # a rank that saved alone would wait for the others for ever
            self._requeue()
        if self.held_exit is not None or (self._is_last_chance and self._trainer.received_sigterm):
            self.gave_up = True
            raise self.leave()

    def _receive_interrupt(self, handler: _Handler, number: int, frame: FrameType | None) -> None:
        """SIGTERM kills the main process of spawned ranks at once, and torch tells them so with SIGINT."""
        until = time.monotonic() + _PARENT_EXIT_S
        while os.getppid() == self._parent and time.monotonic() < until:
            time.sleep(0.01)
        if os.getpid() != self._pid or os.getppid() == self._parent:
            handler.previous(number, frame)
        elif not self.is_leaving:
            self.hold(stopping.sigterm_exception(self._trainer)())
