"""What the guard adds to each tiny fit of a sweep, beside stock Lightning in the same process.

    python -m benchmarks.sweep

Both sides keep Lightning's ModelCheckpoint, so a guarded fit has two files checked. The first fit starts the server.
"""

import argparse
import contextlib
import io
import logging
import statistics
import tempfile
import time
import warnings

import lightning.pytorch as pl
import psutil
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_devguard import DeviceGuard

TARGET_S = 1.0


class Net(pl.LightningModule):
    def __init__(self, width):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(16, width), nn.ReLU(), nn.Linear(width, 4))

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("val_loss", self.training_step(batch))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def cpu_seconds():
    """Of this process, the server, and the checks that have ended."""
    own = psutil.Process()
    return sum(sum(process.cpu_times()[:4]) for process in (own, *own.children()))


def timed_fit(width, guarded):
    """The seconds of wall time and of CPU time."""
    inputs = torch.randn(128, 16)
    data = DataLoader(TensorDataset(inputs, inputs[:, :4].argmax(1)), 32)
    guards = [DeviceGuard()] if guarded else []
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        trainer = pl.Trainer(accelerator="cpu", max_epochs=1, default_root_dir=folder, callbacks=[*guards], **quiet)
        cpu_before = cpu_seconds()
        started = time.perf_counter()
        trainer.fit(Net(width), data, data)
        seconds = time.perf_counter() - started
    for guard in guards:
        assert [report.verdict for report in guard.reports] == ["pass"], guard.findings
    return seconds, cpu_seconds() - cpu_before


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fits", type=int, default=10, help="how many follow the first")
    fits = parser.parse_args().fits
    torch.set_num_threads(1)
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    times = {"stock": [], "guarded": []}
    for width in range(8, 9 + fits):
        for side, found in times.items():
            found.append(timed_fit(width, side == "guarded"))
    print(f"{'seconds':10}{'first fit':>12}{'later: median':>16}{'slowest':>10}{'median CPU':>13}")
    medians = {}
    for side, (first, *later) in times.items():
        walls, cpus = zip(*later, strict=True)
        medians[side] = statistics.median(walls)
        print(f"{side:10}{first[0]:12.2f}{medians[side]:16.2f}{max(walls):10.2f}{statistics.median(cpus):13.2f}")
    print(f"A later fit takes {medians['guarded'] - medians['stock']:.2f} s more. The target is {TARGET_S:g} s.")


if __name__ == "__main__":
    main()
