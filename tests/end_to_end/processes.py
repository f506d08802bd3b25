"""Run Python in other processes: on the CPU, able to import from `tests`, and with temporary files in ./tmp."""

import contextlib
import functools
import json
import os
import select
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest
from lightning.fabric.plugins.environments.lightning import find_free_network_port

ROOT = Path(__file__).parents[2]
SCRIPTS = Path(__file__).parent / "scripts"
IMPORT_PATH = os.pathsep.join([str(ROOT), str(ROOT / "tests" / "site")])
TIMEOUT_S = 600


def _environment():
    scratch = Path("tmp").absolute()
    scratch.mkdir(exist_ok=True)
    return os.environ | {
        "PYTHONPATH": os.pathsep.join([IMPORT_PATH, str(Path("site-packages").absolute())]),
        "PYTHONHASHSEED": "2" if os.environ.get("PYTHONHASHSEED") == "1" else "1",
        "TMPDIR": str(scratch),
        "CUDA_VISIBLE_DEVICES": "",
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
    }


def run_new_python(*arguments):
    """Return stdout and stderr of a new interpreter that must succeed. It also imports from ./site-packages."""
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, env=_environment(), capture_output=True, text=True, timeout=TIMEOUT_S)
    assert done.returncode == 0, done.stderr
    return done.stdout, done.stderr


@functools.cache
def _warm_python():
    command = [sys.executable, "-m", "tests.end_to_end.warm_python"]
    environment = _environment() | {"PYTHONPATH": IMPORT_PATH}
    return subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def _statuses(jobs):
    warm = _warm_python()
    try:
        print(json.dumps(jobs), file=warm.stdin, flush=True)
        assert select.select([warm.stdout], [], [], TIMEOUT_S)[0], "it timed out"
        return json.loads(warm.stdout.readline())
    except BaseException:
        _warm_python.cache_clear()
        for process in [*psutil.Process(warm.pid).children(recursive=True), warm]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        raise


def _variables_of_ranks(count):
    """What a cluster's launcher sets in each process."""
    if count == 1:
        return [{}]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(find_free_network_port())}
    return [shared | {"LOCAL_RANK": str(rank)} for rank in range(count)]


def run_python(*arguments, ranks=1, may_fail=False):
    """As `run_new_python`, but sooner: each rank starts with Lightning imported. Its hash seed is not this one's."""
    if sys.platform != "linux":
        pytest.skip("forks an interpreter that has imported torch")
    with tempfile.NamedTemporaryFile("r") as out, tempfile.NamedTemporaryFile("r") as err:
        job = {"arguments": list(map(str, arguments)), "folder": os.getcwd(), "stdout": out.name, "stderr": err.name}
        statuses = _statuses([job | {"environment": _environment() | own} for own in _variables_of_ranks(ranks)])
        assert may_fail or not any(statuses), err.read()
        return out.read(), err.read()


def run_two_ranks(function):
    """Call a module's function in two processes, which find each other as they do under a cluster's launcher."""
    code = f"from {function.__module__} import {function.__name__} as function; function()"
    run_python("-c", code, ranks=2)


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
