"""Start, ask and stop the process that reloads checkpoints."""

import contextlib
import os
import queue
import secrets
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import IO

import psutil

from lightning_devguard.parity.protocol import REPLAY_VARIABLE, CheckRequest, CheckResult, decode_result, encode
from lightning_devguard.state.memory import available_bytes

_START_S = 600.0
_LAST_BYTES = 256 << 20
# A launcher's variables would make the worker wait for the other ranks, or seed it as training was seeded.
_NOT_INHERITED = (
    *("RANK", "LOCAL_RANK", "NODE_RANK", "GROUP_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_", "TORCHELASTIC_"),
    *("SLURM_", "OMPI_", "PMI_", "LSB_", "JSM_", "PL_GLOBAL_SEED", "PL_SEED_WORKERS"),
)


class WorkerError(Exception):
    """The worker gave no answer. The message says why."""


def _environment(scratch: Path) -> dict[str, str]:
    threads = str(min(4, max(1, (os.cpu_count() or 1) // 4)))
    return {name: value for name, value in os.environ.items() if not name.startswith(_NOT_INHERITED)} | {
        REPLAY_VARIABLE: "1",
        "PYTHONHASHSEED": str(1000 + secrets.randbelow(2**31)),
        "PYTHONPATH": os.pathsep.join(os.path.abspath(entry) for entry in sys.path),
        "PYTHONWARNINGS": "ignore",
        "WANDB_MODE": "disabled",
        **dict.fromkeys(("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"), "-1"),  # on Windows, empty means unset
        **dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), threads),
        **dict.fromkeys(("TMPDIR", "TEMP", "TMP"), str(scratch)),
    }


def _forward_lines(pipe: IO[str], lines: "queue.SimpleQueue[str]") -> None:
    with pipe:
        for line in pipe:
            lines.put(line)


class Worker:
    """One new interpreter without GPUs, under another hash seed. It starts at once and imports in the background.

    It works in a folder under `parent_scratch`, and removes all of that if this process dies first.
    """

    def __init__(self, parent_scratch: Path) -> None:
        self._scratch = Path(tempfile.mkdtemp(prefix="worker-", dir=parent_scratch))
        self._log = self._scratch / "worker.log"
        self._lines: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._ready = False
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "lightning_devguard.parity.replay", str(os.getpid()), str(parent_scratch)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                cwd=self._scratch,
                env=_environment(self._scratch),
            )
        threading.Thread(target=_forward_lines, args=(self._process.stdout, self._lines), daemon=True).start()

    def ask(self, request: CheckRequest, timeout_s: float) -> CheckResult:
        """Raises WorkerError, after which this worker is of no more use. Start-up does not count towards the time."""
        if not self._ready:
            self._next_line(_START_S, f"the checking process did not start within {_START_S:g} s")
            self._ready = True
        assert self._process.stdin is not None
        with contextlib.suppress(OSError, ValueError):  # a dead worker is reported below
            self._process.stdin.write(encode(request))
            self._process.stdin.flush()
        return decode_result(self._next_line(timeout_s, f"the check timed out after {timeout_s:g} s (timeout_s)"))

    def _next_line(self, seconds: float, too_late: str) -> str:
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            with contextlib.suppress(queue.Empty):
                return self._lines.get(timeout=min(left, 0.2))
            if (code := self._process.poll()) is not None:
                how = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
                raise WorkerError(f"the checking process {how}{self._last_words()}")
            if available_bytes() < _LAST_BYTES:
                raise WorkerError("the host ran short of memory, so the check was stopped")
        raise WorkerError(too_late)

    def _last_words(self) -> str:
        with contextlib.suppress(OSError, IndexError):
            lines = self._log.read_text(errors="replace").splitlines()
            return f" ({[line for line in lines[-5:] if 'Error' in line or 'Fatal' in line][-1].strip()[:200]})"
        return ""

    def stop(self) -> None:
        """End the process and its children. Safe to call twice, and from any thread."""
        if self._process.poll() is None:
            with contextlib.suppress(psutil.Error):
                for child in psutil.Process(self._process.pid).children(recursive=True):
                    child.kill()
            self._process.kill()
        self._process.wait()
        with contextlib.suppress(OSError):
            assert self._process.stdin is not None
            self._process.stdin.close()
        shutil.rmtree(self._scratch, ignore_errors=True)
