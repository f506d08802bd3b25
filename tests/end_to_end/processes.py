import os
import subprocess
import sys
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
SCRIPTS = Path(__file__).parent / "scripts"


def start_python(*arguments):
    """Start an interpreter on the CPU that imports from `tests` and ./site-packages, with temporary files in ./tmp."""
    scratch = Path("tmp").absolute()
    scratch.mkdir(exist_ok=True)
    path = os.pathsep.join([str(ROOT), str(Path("site-packages").absolute())])
    env = {**os.environ, "PYTHONPATH": path, "TMPDIR": str(scratch), "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def run_python(*arguments):
    """Return stdout and stderr of a run that must succeed."""
    with start_python(*arguments) as process:
        try:
            out, err = process.communicate(timeout=400)
        finally:
            process.kill()
    assert process.returncode == 0, err
    return out, err


def wait_until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
