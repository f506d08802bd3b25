"""Run jobs in processes of their own, so that a crash, a hang or a lost CUDA context costs only that job."""

import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil

from benchmarks.gpu.job import read_results

ROOT = Path(__file__).parents[2]
DONE = "done"
FAILED = "FAILED"
OUT_OF_TIME = "OUT OF TIME"


class Launch:
    """The job `python -m module` with its own `arguments`. Until it has run, its `outcome` is OUT_OF_TIME."""

    def __init__(self, module, rows, *arguments):
        self.module = module
        self.rows = rows
        self.arguments = [str(argument) for argument in arguments]
        self.name = " ".join([module.rpartition(".")[2], *self.arguments])
        self.outcome = OUT_OF_TIME
        self.seconds = 0.0
        self.results = []
        self.output = ""

    def start(self, folder, accelerator, deadline):
        folder.mkdir()
        self._results = folder / "results"
        self._log = folder / "log"
        self._began = time.time()
        paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        environment = {"PYTHONPATH": paths, "PYTHONUNBUFFERED": "1", "OMP_NUM_THREADS": "1", "TMPDIR": str(folder)}
        environment["OMP_WAIT_POLICY"] = "PASSIVE"  # the threads of many guards' workers must not spin on shared cores
        if accelerator == "simulated":
            environment["CUDA_VISIBLE_DEVICES"] = "-1"
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-m", self.module, self._results, accelerator, str(deadline), *self.arguments],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=folder,
                env=os.environ | environment,
            )

    def has_ended(self):
        return self._process.poll() is not None

    def finish(self):
        """Kill it with its children if it still runs, and collect what it has reported."""
        if self.has_ended():
            self.outcome = FAILED if self._process.returncode else DONE
        else:
            with contextlib.suppress(psutil.NoSuchProcess):
                for child in psutil.Process(self._process.pid).children(recursive=True):
                    with contextlib.suppress(psutil.NoSuchProcess):
                        child.kill()
            self._process.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):  # one that is stuck in the driver does not die
                self._process.wait(2)
        self.seconds = time.time() - self._began
        self.results = read_results(self._results)
        self.output = self._log.read_text(errors="replace")


def run_jobs(jobs, scratch, accelerator, deadline, at_once):
    """Run up to `at_once` jobs side by side. At the deadline those that run are killed, and the rest never start."""
    waiting = list(jobs)
    running = []

    def finish(job):
        running.remove(job)
        job.finish()
        print(f"{job.name}: {job.outcome} after {job.seconds:.0f} s", flush=True)

    try:
        while (waiting or running) and time.time() < deadline:
            while waiting and len(running) < at_once:
                job = waiting.pop(0)
                job.start(scratch / str(len(list(scratch.iterdir()))), accelerator, deadline)
                running.append(job)
            time.sleep(0.1)
            for job in [job for job in running if job.has_ended()]:
                finish(job)
    finally:
        for job in list(running):
            finish(job)
