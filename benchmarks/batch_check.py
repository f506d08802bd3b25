"""What the batch check adds to the smallest training step: one Linear(4, 4) and a dict of three tensors.

One Trainer alternates between the guard and an empty callback in short blocks, so that both meet the same noise. The
figure is the median, over neighbouring blocks, of the ratio of their median step times.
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
import torch
from torch.utils.data import DataLoader

from lightning_devguard import DeviceGuard

BLOCK = 20


class Smallest(pl.LightningModule):
    def __init__(self, contenders):
        super().__init__()
        self.layer = torch.nn.Linear(4, 4)
        self.contenders, self.times, self.last = contenders, [[] for _ in contenders], None

    def training_step(self, batch, batch_idx):
        return ((self.layer(batch["x"]) - batch["y"]) * batch["weight"]).square().mean()

    def on_train_batch_end(self, outputs, batch, batch_idx):
        now = time.perf_counter()
        if batch_idx % BLOCK:  # a block's first step pays for the change of callback
            self.times[batch_idx // BLOCK % 2].append(now - self.last)
        self.trainer.callbacks[0] = self.contenders[(batch_idx + 1) // BLOCK % 2]
        self.last = time.perf_counter()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-3)


def measure(callback, batch, steps):
    model = Smallest([callback, pl.Callback()])
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = pl.Trainer(max_epochs=1, devices=1, callbacks=[callback], enable_model_summary=False, **quiet)
    with contextlib.redirect_stderr(io.StringIO()):  # the guard's summary
        trainer.fit(model, DataLoader(range(steps), collate_fn=lambda _: batch))
    size = BLOCK - 1
    own, empty = ([statistics.median(t[i : i + size]) * 1e6 for i in range(0, len(t), size)] for t in model.times)
    ratio = statistics.median(a / b for a, b in zip(own, empty, strict=True))
    return statistics.median(empty), ratio, trainer.strategy.root_device


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=8000, help="steps for each row; a multiple of 40")
    steps = parser.parse_args().steps
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    batch = {"x": torch.randn(4, 4), "y": torch.randn(4, 4), "weight": torch.ones(4)}
    folder = tempfile.TemporaryDirectory()
    rows = [
        ("another empty callback (noise)", pl.Callback(), batch),
        ("DeviceGuard", DeviceGuard(folder.name), batch),
        ("DeviceGuard(every_n_epochs=0)", DeviceGuard(every_n_epochs=0), batch),
        ("the same, with float64 weights", DeviceGuard(every_n_epochs=0), batch | {"weight": torch.ones(4).double()}),
    ]
    print(f"{'callback':34}{'device':>8}{'empty step, us':>16}{'ratio':>7}")
    for name, callback, data in rows:
        empty, ratio, device = measure(callback, data, steps)
        print(f"{name:34}{device!s:>8}{empty:16.0f}{ratio:7.3f}")


if __name__ == "__main__":
    main()
