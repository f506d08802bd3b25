"""Send SIGTERM to a fit at random moments, resume it under other seeds, and compare its end with an unbroken one's.

The fit has dropout, shuffling, gradient accumulation and two validations in each epoch. With two processes the signal
goes to rank 0, to rank 1 or to both. Stock Lightning saves with OnExceptionCheckpoint. The time to exit runs until the
last rank is gone, without the interpreter's own shutdown. A row ends early after ten hangs.
"""

import argparse
import contextlib
import gc
import io
import logging
import os
import random
import signal
import statistics
import tempfile
import time
import warnings
import zlib
from dataclasses import dataclass, field
from pathlib import Path

import lightning.pytorch as pl
import torch
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchdata.stateful_dataloader import StatefulDataLoader

from benchmarks.forks import CONTEXT, start_ranks, wait_or_kill
from lightning_devguard import DeviceGuard, latest_checkpoint

STOCK, STATEFUL, GUARD, CHECKED = (
    "stock Lightning",
    "StatefulDataLoader",
    "DeviceGuard(parity_batches=0)",
    "DeviceGuard",
)
SIGNALS_PER_RUN, LATEST_SIGNAL_S, HANG_S, MOST_HANGS = 5, 0.08, 3.0, 10
EPOCHS, BATCHES = 4, 16
# Written by the ranks, and read by the process that signals them.
STARTED, STEP, DIGEST = CONTEXT.RawArray("b", 2), CONTEXT.RawValue("q"), CONTEXT.RawValue("q")


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(16, 32), nn.Dropout(0.2), nn.Linear(32, 4))

    def on_train_start(self):
        STARTED[self.global_rank] = 1

    def training_step(self, batch, batch_idx):
        time.sleep(0.002)
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def on_train_batch_end(self, *_):
        if self.global_rank == 0:
            STEP.value = self.global_step

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.training_step(batch, batch_idx), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


def newest(contender, folder):
    if contender in (GUARD, CHECKED):
        return latest_checkpoint(folder)
    return next(map(str, folder.glob("on_exception.ckpt")), None)


def job(contender, ranks, folder, seed, path):
    signal.signal(signal.SIGTERM, lambda *_: None)  # a signal that comes after the fit must not hide its result
    generator = torch.Generator().manual_seed(0)
    samples = 4 * BATCHES * ranks
    data = TensorDataset(torch.randn(samples, 16, generator=generator), torch.arange(samples) % 4)
    torch.manual_seed(seed)
    train = (StatefulDataLoader if contender == STATEFUL else DataLoader)(data, 4, shuffle=True)
    if contender in (GUARD, CHECKED):
        callback = DeviceGuard(folder, parity_batches="auto" if contender == CHECKED else 0)
    else:
        callback = OnExceptionCheckpoint(folder)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}
    loop = {"max_epochs": EPOCHS, "accumulate_grad_batches": 2, "val_check_interval": 0.5, "limit_val_batches": 2}
    devices = {"accelerator": "cpu", "devices": ranks, "strategy": "ddp" if ranks > 1 else "auto"}
    trainer = pl.Trainer(
        callbacks=[callback], enable_checkpointing=contender in (STOCK, STATEFUL), **quiet, **loop, **devices
    )
    trainer.fit(model := Model(), train, DataLoader(data, 4), ckpt_path=path)
    if trainer.is_global_zero:
        DIGEST.value = zlib.crc32(nn.utils.parameters_to_vector(model.parameters()).detach().numpy().tobytes())


def start(contender, ranks, folder, seed):
    STARTED[:], DIGEST.value, path = [0, 0], -1, newest(contender, folder)
    return start_ranks(lambda: job(contender, ranks, folder, seed, path), ranks, folder / "output.txt")


def finish(contender, ranks, folder, seed):
    """Run to the end, and return the checksum of the weights."""
    wait_or_kill(start(contender, ranks, folder, seed), 60)
    return DIGEST.value


@dataclass
class Row:
    runs: int = 0
    identical: int = 0
    lost: int = 0
    hangs: int = 0
    failures: int = 0
    exits: list[float] = field(default_factory=list)

    @property
    def signals(self):
        return self.hangs + len(self.exits)


def preempt(row, contender, ranks, folder, rng, seed):
    """Start or resume the job, and signal it. Return False if it came to its end instead."""
    processes = start(contender, ranks, folder, seed)
    while not all(STARTED[:ranks]) and all(process.is_alive() for process in processes):
        time.sleep(0.001)
    if not all(STARTED[:ranks]):  # the last signal came at the run's very end
        wait_or_kill(processes, 60)
        return False
    time.sleep(rng.uniform(0, LATEST_SIGNAL_S))
    sent = time.monotonic()
    for process in rng.choice([processes, processes[:1], processes[-1:]]):
        if process.is_alive():
            os.kill(process.pid, signal.SIGTERM)
    ended = wait_or_kill(processes, HANG_S)
    seconds = time.monotonic() - sent
    if DIGEST.value != -1:
        return False
    if ended:
        row.exits.append(seconds)
        row.failures += any(process.exitcode for process in processes)
    else:
        row.hangs += 1
    path = newest(contender, folder)
    row.lost += STEP.value - (torch.load(path, weights_only=True)["global_step"] if path else 0)
    return True


def measure(contender, ranks, signals, root):
    row, rng = Row(), random.Random(0)
    unbroken = finish(STATEFUL if contender == STATEFUL else STOCK, ranks, Path(tempfile.mkdtemp(dir=root)), 0)
    assert unbroken != -1, "the unbroken run failed"
    while row.signals < signals and row.hangs < MOST_HANGS:
        folder, seed, STEP.value = Path(tempfile.mkdtemp(dir=root)), 0, 0
        for _ in range(min(SIGNALS_PER_RUN, signals - row.signals)):
            if row.hangs == MOST_HANGS or not preempt(row, contender, ranks, folder, rng, seed):
                break
            seed = rng.randrange(1, 1000) if newest(contender, folder) else 0
        row.runs += 1
        # Waiting for the last checks would take most of the time, and they do not touch the weights.
        last = GUARD if contender == CHECKED else contender
        row.identical += (finish(last, ranks, folder, seed) if DIGEST.value == -1 else DIGEST.value) == unbroken
    return row


def warm_up(folder):
    """Import here, once, all that a fit, a save and a resume import when they are first used."""
    handler = signal.getsignal(signal.SIGTERM)
    with contextlib.redirect_stderr(io.StringIO()):
        for contender in (STATEFUL, GUARD, GUARD):
            job(contender, 1, folder, 0, newest(contender, folder))
        trainer = pl.Trainer(accelerator="cpu", logger=False)
        trainer.strategy.connect(Model())
        trainer.save_checkpoint(folder / "stock.ckpt")
    signal.signal(signal.SIGTERM, handler)
    gc.freeze()  # a fork's collector would otherwise copy every page


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "signals", nargs="?", type=int, default=200, help="for the guard without its checks; with them it gets a tenth"
    )
    parser.add_argument("--processes", type=int, nargs="+", default=[1, 2], choices=[1, 2])
    parser.add_argument("--only-guard", action="store_true", help="leave out stock Lightning and StatefulDataLoader")
    parser.add_argument("--baseline-signals", type=int, help="for each of those two; by default a quarter as many")
    arguments = parser.parse_args()
    baseline = arguments.baseline_signals or arguments.signals // 4
    counts = {STOCK: baseline, STATEFUL: baseline, GUARD: arguments.signals, CHECKED: arguments.signals // 10}
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    columns = ("processes", "signals", "identical runs", "steps lost", "hangs", "crashes", "exit ms: median", "longest")
    print(f"{'':30}" + "  ".join(columns))
    with tempfile.TemporaryDirectory() as root:
        os.chdir(root)
        warm_up(Path(root))
        for ranks in arguments.processes:
            for contender in (GUARD, CHECKED) if arguments.only_guard else (STOCK, STATEFUL, GUARD, CHECKED):
                row = measure(contender, ranks, max(1, counts[contender]), root)
                times = [f"{1000 * pick(row.exits):.0f}" if row.exits else "-" for pick in (statistics.median, max)]
                cells = (
                    ranks,
                    row.signals,
                    f"{row.identical} of {row.runs}",
                    row.lost,
                    row.hangs,
                    row.failures,
                    *times,
                )
                print(f"{contender:30}" + "  ".join(f"{c:>{len(n)}}" for c, n in zip(cells, columns, strict=True)))


if __name__ == "__main__":
    main()
