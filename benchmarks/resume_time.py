"""Time from the start of a resume to its first step, late in a shuffled epoch of a million samples.

Each contender trains to the same batch and saves there. The resumes then take turns, and the figure is the median time
from the call of `fit` to the first `training_step`. "Right batch" says if that step got the unbroken run's samples.
"""

import argparse
import contextlib
import io
import logging
import statistics
import tempfile
import time
import warnings
from pathlib import Path

import lightning.pytorch as pl
import torch
from torch.utils.data import DataLoader, Dataset
from torchdata.stateful_dataloader import StatefulDataLoader

from lightning_devguard import DeviceGuard, latest_checkpoint

# The loader's class, whether the guard is there, and whether the dataset draws random numbers.
CONTENDERS = {
    "stock Lightning": (DataLoader, False, False),
    "StatefulDataLoader": (StatefulDataLoader, False, False),
    "DeviceGuard": (DataLoader, True, False),
    "DeviceGuard, random augmentation": (DataLoader, True, True),
}


class Numbers(Dataset):
    """Loading costs next to nothing, so a replay of real data takes longer than it does here."""

    def __init__(self, samples, augment):
        self.samples, self.augment = samples, augment

    def __len__(self):
        return self.samples

    def __getitems__(self, indices):
        return torch.tensor(indices), torch.randn(()) if self.augment else 0


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)
        self.first_step_at = self.last_batch = None

    def training_step(self, batch, batch_idx):
        self.first_step_at, self.last_batch = self.first_step_at or time.perf_counter(), batch[0]
        return self.layer(batch[0][:1].sign().float() + batch[1]).square().sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-3)


def fit(contender, options, workers, folder, steps, ckpt_path=None):
    """The model, and the seconds until its first step. It leaves the file "last.ckpt" or a portable one in `folder`."""
    loader_class, guarded, augment = CONTENDERS[contender]
    torch.manual_seed(1 if ckpt_path else 0)
    data = Numbers(options.samples, augment)
    loader = loader_class(data, options.batch_size, shuffle=True, num_workers=workers, collate_fn=tuple)
    saver = pl.callbacks.ModelCheckpoint(folder, "last", every_n_train_steps=steps)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    callbacks = [DeviceGuard(folder, parity_batches=0) if guarded else saver]
    trainer = pl.Trainer(max_steps=steps, devices=1, callbacks=callbacks, enable_checkpointing=not guarded, **quiet)
    model, started = Model(), time.perf_counter()
    with contextlib.redirect_stderr(io.StringIO()):  # the guard's report
        trainer.fit(model, loader, ckpt_path=ckpt_path)
    return model, model.first_step_at - started


def measure(options, workers, root):
    steps, files, expected = int(options.samples / options.batch_size * 0.95), {}, {}
    for name, (_, guarded, _) in CONTENDERS.items():
        expected[name] = fit(name, options, workers, root / name / "unbroken", steps + 1)[0].last_batch
        fit(name, options, workers, folder := root / name / "stopped", steps)
        files[name] = latest_checkpoint(folder) if guarded else folder / "last.ckpt"
    times, right = {name: [] for name in CONTENDERS}, {}
    for turn in range(options.repeats):
        for name in CONTENDERS:
            model, seconds = fit(name, options, workers, root / name / str(turn), steps + 1, files[name])
            times[name].append(seconds)
            right[name] = right.get(name, True) and torch.equal(model.last_batch, expected[name])
    medians = {name: statistics.median(own) for name, own in times.items()}
    for name, seconds in medians.items():
        ratio = seconds / medians["StatefulDataLoader"]
        print(f"{name:34}{workers:8}{seconds:9.3f}{ratio:7.2f}{'yes' if right[name] else 'no':>13}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=1_000_000)
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--workers", type=int, nargs="+", default=[0, 2])
    parser.add_argument("--repeats", type=int, default=7)
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    print(f"{'':34}{'workers':>8}{'seconds':>9}{'ratio':>7}{'right batch':>13}")
    for workers in options.workers:
        with tempfile.TemporaryDirectory() as folder:
            measure(options, workers, Path(folder))


if __name__ == "__main__":
    main()
