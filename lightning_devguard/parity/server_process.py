"""Start, reach and stop the server that forks each check. A process has one, which serves all of its fits."""

import atexit
import contextlib
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable
from concurrent.futures import Future
from pathlib import Path

import psutil

from lightning_devguard.parity.crashes import describe_crash
from lightning_devguard.parity.environment import check_environment, import_path, scratch_variables
from lightning_devguard.parity.protocol import CALLERS_FOLDER, Answer, Order, decode_answer, encode
from lightning_devguard.state.ownership import is_framework_module


class _Running:
    """One interpreter that runs `lightning_devguard.parity.replay`."""

    def __init__(self, folder: Path) -> None:
        self.started = time.time()
        self._log = folder / "server.log"
        # Under another hash seed, a model that depends on the order of a set shows its fault.
        own = {"PYTHONHASHSEED": str(1000 + secrets.randbelow(2**31)), "PYTHONPATH": os.pathsep.join(import_path())}
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "lightning_devguard.parity.replay", str(os.getpid()), str(folder)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                cwd=folder,
                env=check_environment() | scratch_variables(str(folder)) | own,
            )

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def exchange(self, order: Order) -> Answer:
        assert self._process.stdin is not None
        assert self._process.stdout is not None
        with contextlib.suppress(OSError, ValueError):  # the server has died or was stopped
            self._process.stdin.write(encode(order))
            self._process.stdin.flush()
            if line := self._process.stdout.readline():
                return decode_answer(line)
        self.stop()
        return Answer("crash", describe_crash(self._process.returncode, self._log))

    def stop(self) -> None:
        if self.is_alive():
            with contextlib.suppress(psutil.Error):
                for child in psutil.Process(self._process.pid).children(recursive=True):
                    with contextlib.suppress(psutil.Error):
                        child.kill()
            self._process.kill()
        self._process.wait()
        for pipe in (self._process.stdin, self._process.stdout):
            assert pipe is not None
            with contextlib.suppress(OSError):
                pipe.close()


def _changed_since(moment: float, libraries: Iterable[str]) -> bool:
    """Whether a file of these libraries, among those that this process has imported, was edited or installed later.

    Torch, Lightning and the like are left out. A process cannot reload them, so it still trains with the old files.
    """
    packages = {name.partition(".")[0] for name in libraries if not is_framework_module(name)}
    for name, module in sys.modules.copy().items():
        if name.partition(".")[0] in packages:
            with contextlib.suppress(OSError, KeyError, TypeError):  # not every module has a file
                status = os.stat(vars(module)["__file__"])
                if max(status.st_mtime, status.st_ctime) > moment:
                    return True
    return False


class Server:
    """Starts the server whenever an order needs it: at first, and after it has idled out or died.

    Any thread may call this. Orders are carried out one at a time.
    """

    def __init__(self) -> None:
        self._folder: Path | None = None
        self._running: _Running | None = None
        self._state = threading.RLock()
        self._turn = threading.Lock()

    def new_caller(self) -> Path:
        """Make a scratch folder for a caller. The server stays for as long as one exists.

        Raises:
            OSError: There is no room for temporary files.
        """
        with self._state:
            if self._folder is not None:
                # An idle server leaves only once it has removed the empty parent, so this cannot race with it.
                with contextlib.suppress(FileNotFoundError):
                    return Path(tempfile.mkdtemp(dir=self._folder / CALLERS_FOLDER))
                self.stop()
            self._folder = Path(tempfile.mkdtemp(prefix="devguard-"))
            (self._folder / CALLERS_FOLDER).mkdir()
            return Path(tempfile.mkdtemp(dir=self._folder / CALLERS_FOLDER))

    def send(self, order: Order) -> "Future[Answer]":
        """Start the server if need be, and return at once. The caller must hold a folder from `new_caller`."""
        answer: Future[Answer] = Future()
        running = self._start(order)

        def exchange() -> None:
            with self._turn:
                answer.set_result(running.exchange(order))

        threading.Thread(target=exchange, name="devguard-server", daemon=True).start()
        return answer

    def _start(self, order: Order) -> _Running:
        with self._state:
            if self._folder is None:
                raise FileNotFoundError("the server's folder has been removed")
            running = self._running
            if running is not None:
                # A fit begins with an order that has no job. Its checks then keep the libraries that it trains with.
                is_stale = order.job is None and _changed_since(running.started, order.libraries)
                if running.is_alive() and not is_stale:
                    return running
                running.stop()
            self._running = _Running(self._folder)
            return self._running

    def stop(self) -> None:
        """End the server and its checks, and remove its folder."""
        with self._state:
            if self._running is not None:
                self._running.stop()
            if self._folder is not None:
                shutil.rmtree(self._folder, ignore_errors=True)
            self._running = None
            self._folder = None


# By process id, since a forked training process must not share its parent's server.
_SERVERS: dict[int, Server] = {}


def own_server() -> Server:
    return _SERVERS.setdefault(os.getpid(), Server())


@atexit.register
def _stop_own_server() -> None:
    own_server().stop()
