"""Start the ranks of a job by forking this process, which saves each one the seconds of importing torch."""

import multiprocessing
import os
import signal
import socket
import sys
import time
import traceback
from pathlib import Path

CONTEXT = multiprocessing.get_context("fork")


def _run_rank(job, rank, ranks, port, log):
    os.setpgid(0, 0)  # so that a rank can be signalled together with its loaders' workers
    output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    if ranks > 1:
        os.environ.update(LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    try:
        job()
    except Exception:
        traceback.print_exc()
        sys.exit(1)


def start_ranks(job, ranks, log):
    """Run `job()` in that many processes, as a cluster's launcher would. Their output is appended to `log`."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    sys.stdout.flush()
    processes = [CONTEXT.Process(target=_run_rank, args=(job, rank, ranks, port, Path(log))) for rank in range(ranks)]
    for process in processes:
        process.start()
    return processes


def wait_or_kill(processes, seconds):
    """Return whether all ended within that time. Those that did not are killed."""
    deadline = time.monotonic() + seconds
    while any(process.is_alive() for process in processes) and time.monotonic() < deadline:
        time.sleep(0.001)
    hung = [process for process in processes if process.is_alive()]
    for process in hung:
        os.killpg(process.pid, signal.SIGKILL)
        process.join()
    return not hung
