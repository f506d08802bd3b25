"""The server: it imports the libraries once, and then starts and watches one process for each check.

It loads no model and runs no operator, so every check starts from the same clean state.
"""

import contextlib
import faulthandler
import multiprocessing
import os
import shutil
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import psutil

from lightning_devguard.parity.crashes import describe_crash
from lightning_devguard.parity.protocol import (
    CALLERS_FOLDER,
    MEMORY_EXIT_CODE,
    Answer,
    Ending,
    Job,
    Order,
    decode_order,
    encode,
)
from lightning_devguard.parity.replay import kernel
from lightning_devguard.parity.replay.check_process import LOG_NAME, run_check
from lightning_devguard.parity.replay.cost import own_bytes
from lightning_devguard.parity.replay.warm_up import warm_up
from lightning_devguard.state.memory import available_bytes

IDLE_S = 300.0
_START_S = 600.0
_POLL_S = 0.02
# A check is stopped when the host or the container has less than this left, whoever has taken the rest.
_LAST_BYTES = 256 << 20
_OWN_THREADS = 2


class _Lifetime:
    """Ends the server when its parent is gone, however that ended, or when no caller has needed it for a while."""

    def __init__(self, parent_pid: int, folder: Path) -> None:
        self._parent_pid = parent_pid
        self._folder = folder
        self._idle_s = IDLE_S
        self.parent_has_left = threading.Event()
        self.exiting = threading.Lock()  # taken for good by the thread that ends the process

    def leave_when_idle(self, *signal_arguments: Any) -> None:
        """A scheduler signals every process of a job, and the training process may still need its folder then."""
        self._idle_s = 0.0

    def watch(self) -> None:
        last_needed = time.monotonic()
        with contextlib.suppress(psutil.Error, FileNotFoundError):
            parent = psutil.Process(self._parent_pid)
            while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
                if os.listdir(self._folder / CALLERS_FOLDER):
                    last_needed = time.monotonic()
                elif time.monotonic() - last_needed > self._idle_s and self._close_to_callers():
                    break
                if self.parent_has_left.wait(0.2):
                    break
        self._leave()

    def _close_to_callers(self) -> bool:
        try:
            os.rmdir(self._folder / CALLERS_FOLDER)
        except OSError:  # a caller has just come
            return False
        return True

    def _leave(self) -> NoReturn:
        self.exiting.acquire()
        try:
            _kill(_descendants())
            os.chdir(self._folder.parent)  # Windows cannot remove a process's working folder
            shutil.rmtree(self._folder, ignore_errors=True)
        finally:
            os._exit(0)  # the libraries may have registered exit handlers


def _descendants(pid: int | None = None) -> list[psutil.Process]:
    try:
        return psutil.Process(pid).children(recursive=True)
    except psutil.Error:
        return []


def _kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()
    psutil.wait_procs(processes, timeout=1)


def _give_way() -> None:
    """Training comes first: for Ctrl-C, for the processor, and when the kernel must choose whom to kill."""
    if sys.platform != "win32":
        os.setpgrp()  # not a new session: Linux shares the processor evenly among sessions, however nice they are
    psutil.Process().nice(getattr(psutil, "BELOW_NORMAL_PRIORITY_CLASS", None) or max(10, psutil.Process().nice()))
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def can_fork() -> bool:
    """macOS's own libraries do not survive a fork. Nor does a thread that a library started when it was imported."""
    return sys.platform == "linux" and threading.active_count() <= _OWN_THREADS


class _Check:
    """The process of one check. It warms up at once, and then waits for its job."""

    def __init__(self, order: Order, folder: Path, pipes: Sequence[int]) -> None:
        self._scratch = Path(tempfile.mkdtemp(prefix="check-", dir=folder))
        context: Any = multiprocessing.get_context("fork" if can_fork() else "spawn")
        self._connection, theirs = context.Pipe()
        inherited = pipes if can_fork() else ()
        self._process = context.Process(target=run_check, args=(theirs, order, str(self._scratch), inherited))
        self._process.start()
        theirs.close()

    def run(self, order: Order) -> Answer:
        """The process is gone when this returns. Until then its files are mapped, and Windows cannot delete them."""
        try:
            answer = self._answer(order)
        except (EOFError, OSError, psutil.Error):
            self._process.join(1)
            ending: Ending = "memory" if self._process.exitcode == MEMORY_EXIT_CODE else "crash"
            answer = Answer(ending, describe_crash(self._process.exitcode, self._scratch / LOG_NAME))
        started = _descendants(self._process.pid)
        self._process.kill()
        self._process.join()
        _kill(started)
        self._process.close()
        self._connection.close()
        shutil.rmtree(self._scratch, ignore_errors=True)
        return answer

    def _answer(self, order: Order) -> Answer:
        assert order.job is not None
        if not self._connection.poll(_START_S):
            return Answer("crash", f"the checking process did not start within {_START_S:g} s")
        self._connection.recv_bytes()
        self._connection.send(order)
        if (ending := self._watch(order.job)) != "done":
            return Answer(ending)
        # Only text comes back. Unpickling it would let the user's code out of its confinement.
        return Answer("done", self._connection.recv_bytes().decode())

    def _watch(self, job: Job) -> Ending:
        process = psutil.Process(self._process.pid)
        most_bytes = own_bytes(process) + job.memory_limit
        deadline = time.monotonic() + job.timeout_s
        while not self._connection.poll(_POLL_S):
            if not self._process.is_alive():  # a child of its own may still hold the connection open
                raise EOFError
            if not os.path.isdir(job.caller):
                return "cancelled"
            if own_bytes(process) > most_bytes or available_bytes() < _LAST_BYTES:
                return "memory"
            if time.monotonic() > deadline:
                return "timeout"
        return "done"


class _Checks:
    """Carries out the orders. Without a safe fork, the next check's process starts ahead of its order."""

    def __init__(self, folder: Path, pipes: Sequence[int]) -> None:
        self._folder = folder
        self._pipes = pipes
        self._spare: _Check | None = None

    def carry_out(self, order: Order) -> Answer:
        if can_fork():
            faulthandler.dump_traceback_later(_START_S, exit=True)  # an import that hangs must not hold up the fit
            warm_up(order, str(self._folder))
            faulthandler.cancel_dump_traceback_later()
        answer = Answer("done") if order.job is None else self._run(order)
        if self._spare is None and not can_fork():
            self._spare = _Check(order, self._folder, self._pipes)
        return answer

    def _run(self, order: Order) -> Answer:
        check = self._spare or _Check(order, self._folder, self._pipes)
        self._spare = None
        answer = check.run(order)
        if can_fork():
            _kill(_descendants())  # what the check left running has become this process's child
        return answer


def serve(parent_pid: int, folder: Path) -> None:
    """Answer each line of the standard input with one line on the standard output."""
    lifetime = _Lifetime(parent_pid, folder)
    watcher = threading.Thread(target=lifetime.watch)
    watcher.start()
    for name in ("SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1", "SIGUSR2"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), lifetime.leave_when_idle)
    _give_way()
    # No other code gets these pipes: what it prints goes to the log, and `input()` finds nothing.
    orders = os.fdopen(os.dup(0))
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    kernel.adopt_orphans()
    # Importing a library must not change the user's files either. The watcher's thread stays free to clean up.
    kernel.restrict_files(str(folder))
    checks = _Checks(folder, (orders.fileno(), answers.fileno()))
    try:
        for line in orders:
            answers.write(encode(checks.carry_out(decode_order(line))))
    except BrokenPipeError:
        pass
    except BaseException:
        lifetime.exiting.acquire()  # the watcher's cleaning up causes errors here, and must not be cut short
        # The parent reads the log, and starts a new server in this folder.
        traceback.print_exc()
        _kill(_descendants())
        os._exit(1)
    lifetime.parent_has_left.set()
    watcher.join()
