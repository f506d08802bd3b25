"""Time and memory of a fit with `parity_batches="all"`, at ten times the model and ten times the validation set.

    python -m benchmarks.parity_scale

Each size runs in a new process. The trainer's memory is its peak above what it held before the model was built.
A check's is the peak of its whole process, sampled every 10 ms.
"""

import argparse
import contextlib
import json
import resource
import subprocess
import sys
import tempfile
import threading
import time

import lightning.pytorch as pl
import psutil
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_devguard import DeviceGuard
from lightning_devguard.parity import worker_process

SIZES = {"base": (2, 20, 3), "10x model": (20, 20, 3), "10x validation": (2, 200, 3), "100 epochs": (2, 20, 100)}


class Net(pl.LightningModule):
    def __init__(self, depth):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(depth)))

    def training_step(self, batch):
        return self.net(batch).square().mean()

    def validation_step(self, batch):
        self.log("loss", self.training_step(batch))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-5)


def own_peak_mb():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def sample_checks(megabytes):
    """The checks are the server's children, so this process's own accounts do not cover them."""
    while True:
        with contextlib.suppress(psutil.Error):
            megabytes += [one.memory_info().rss / 2**20 for one in psutil.Process().children(recursive=True)]
        time.sleep(0.01)


def measure(depth, batches, epochs):
    seconds = []
    checks_mb = []
    ask = worker_process.Worker.ask

    def timed_ask(*args):
        start = time.perf_counter()
        answer = ask(*args)
        seconds.append(time.perf_counter() - start)
        return answer

    worker_process.Worker.ask = timed_ask
    threading.Thread(target=sample_checks, args=(checks_mb,), daemon=True).start()
    batch = torch.randn(64, 1024)
    before = own_peak_mb()
    with tempfile.TemporaryDirectory() as folder:
        guard = DeviceGuard(folder, parity_batches="all")
        quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
        trainer = pl.Trainer(accelerator="cpu", max_epochs=epochs, callbacks=[guard], **quiet)
        trainer.fit(Net(depth), DataLoader([batch] * 2, None), DataLoader([batch] * batches, None))
    assert guard.reports[-1].verdict == "pass", guard.reports[-1]
    return seconds[-1], own_peak_mb() - before, max(checks_mb)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SIZES, help=argparse.SUPPRESS)
    if size := parser.parse_args().size:
        print(json.dumps(measure(*SIZES[size])))
        return
    print(f"{'':16}{'last check (s)':>16}{'trainer (MB)':>14}{'check, in all (MB)':>21}")
    for size in SIZES:
        command = [sys.executable, "-m", "benchmarks.parity_scale", "--size", size]
        seconds, trainer, checker = json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL))
        print(f"{size:16}{seconds:16.2f}{trainer:14.0f}{checker:21.0f}", flush=True)


if __name__ == "__main__":
    main()
