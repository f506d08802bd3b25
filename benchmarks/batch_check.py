"""What the guard adds to the smallest training step: one Linear(4, 4) and a dict of three tensors.

Two Trainers, one with the guard and one with an empty callback, take turns in short blocks, so that both meet the same
noise. "Raw" is the median, over neighbouring blocks, of the ratio of their median step times. The guard's Trainer needs
the main thread, where any callback measures about 1% slower. "Ratio" is the raw one over an empty callback's there.
"""

import argparse
import contextlib
import io
import itertools
import logging
import statistics
import tempfile
import threading
import time
import warnings

import lightning.pytorch as pl
import torch
from torch.utils.data import DataLoader

from lightning_devguard import DeviceGuard

BLOCK, SETTLING = 25, 5  # a block's first steps pay for the change of Trainer


class Smallest(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 4)

    def training_step(self, batch, batch_idx):
        return ((self.layer(batch["x"]) - batch["y"]) * batch["weight"]).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-3)


class TakeTurns(pl.Callback):
    def __init__(self, own, other):
        self.own, self.other, self.blocks, self.stamps = own, other, [], []

    def on_train_start(self, trainer, pl_module):
        self.own.acquire()

    def on_train_batch_end(self, *_):
        self.stamps.append(time.perf_counter())
        if len(self.stamps) == BLOCK:
            settled, self.stamps = self.stamps[SETTLING:], []
            self.blocks.append(1e6 * statistics.median(b - a for a, b in itertools.pairwise(settled)))
            self.other.release()
            self.own.acquire()

    def on_fit_end(self, *_):
        self.other.release()


def from_loader(batch, steps):
    return DataLoader(range(steps), collate_fn=lambda _: batch)


def from_generator(batch, steps):
    return (batch for _ in range(steps))


def measure(callback, source, batch, steps):
    def fit(callback, turns):
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = pl.Trainer(max_epochs=1, devices=1, callbacks=[callback, turns], enable_model_summary=False, **quiet)
        trainer.fit(Smallest(), source(batch, steps))
        return trainer.strategy.root_device

    first, second = threading.Semaphore(1), threading.Semaphore(0)
    own, empty = TakeTurns(first, second), TakeTurns(second, first)
    # The guard stays on the main thread, where it also watches for signals.
    thread = threading.Thread(target=fit, args=(pl.Callback(), empty), daemon=True)
    thread.start()
    with contextlib.redirect_stderr(io.StringIO()):  # the guard's summary
        device = fit(callback, own)
    thread.join()
    ratio = statistics.median(a / b for a, b in zip(own.blocks, empty.blocks, strict=True))
    return statistics.median(empty.blocks), ratio, device


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=8000, help="steps of each Trainer, for each row")
    steps = parser.parse_args().steps
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    batch = {"x": torch.randn(4, 4), "y": torch.randn(4, 4), "weight": torch.ones(4)}
    folder = tempfile.TemporaryDirectory()
    rows = [
        ("an empty callback (the baseline)", pl.Callback(), from_loader),
        ("DeviceGuard, DataLoader", DeviceGuard(folder.name), from_loader),
        ("DeviceGuard, generator", DeviceGuard(folder.name), from_generator),
        ("every_n_epochs=0, generator", DeviceGuard(every_n_epochs=0), from_generator),
        ("another empty callback (noise)", pl.Callback(), from_generator),
    ]
    print(f"{'callback':34}{'device':>8}{'empty step, us':>16}{'raw':>7}{'ratio':>7}")
    baseline = None
    for name, callback, source in rows:
        empty, raw, device = measure(callback, source, batch, steps)
        baseline = baseline or raw
        print(f"{name:34}{device!s:>8}{empty:16.0f}{raw:7.3f}{raw / baseline:7.3f}")


if __name__ == "__main__":
    main()
