"""An interpreter that imports Lightning once, and then runs each command in a fork of itself.

A fork saves the seconds that the import takes. It has run no operator and none of the package's code, and it ends as
any interpreter does, with its exit handlers. Each line of the standard input is a list of jobs that run side by side.
The answer is a line with their exit statuses. Linux only.
"""

import contextlib
import ctypes
import gc
import json
import os
import runpy
import sys
import tempfile

_PR_SET_CHILD_SUBREAPER = 36


def wait_for_all_descendants():
    """Their exit statuses, by process id."""
    statuses = {}
    with contextlib.suppress(ChildProcessError):
        while True:
            pid, status = os.wait()
            statuses[pid] = os.waitstatus_to_exitcode(status)
    return statuses


def serve():
    """Returns a job in each fork, and exits in the interpreter itself."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # a rank may outlive the one that started it
    for line in sys.stdin:
        pids = []
        for job in json.loads(line):
            if not (pid := os.fork()):
                return job
            pids.append(pid)
        statuses = wait_for_all_descendants()
        print(json.dumps([statuses[pid] for pid in pids]), flush=True)
    os._exit(0)


def take_on(job):
    """Give this fork what a new interpreter would have."""
    import numpy as np
    import torch

    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(os.open(job["stdout"], os.O_WRONLY | os.O_APPEND), 1)
    os.dup2(os.open(job["stderr"], os.O_WRONLY | os.O_APPEND), 2)
    os.chdir(job["folder"])
    os.environ.clear()
    os.environ.update(job["environment"])
    tempfile.tempdir = None
    np.random.seed()
    torch.seed()


def run(first, *rest):
    """Do what `python first *rest` does."""
    sys.path[0] = os.getcwd()
    if first == "-c":
        sys.argv = [first, *rest[1:]]
        exec(rest[0], {"__name__": "__main__"})
    elif first == "-m":
        sys.argv = list(rest)
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv = [first, *rest]
        sys.path[0] = os.path.dirname(first)
        runpy.run_path(first, run_name="__main__")


if __name__ == "__main__":
    gc.disable()
    import lightning.pytorch  # noqa: F401

    gc.freeze()
    gc.enable()
    own_job = serve()
    take_on(own_job)
    run(*own_job["arguments"])
