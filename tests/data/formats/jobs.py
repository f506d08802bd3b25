"""The jobs whose files lie in `v1-resume`. Each was stopped by SIGTERM, and must resume to its unbroken weights.

`write_sample` made the files at release d95041b. Do not edit a job: its sample would no longer fit it.
"""

import os
import random
import signal
from pathlib import Path

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

from lightning_devguard import DeviceGuard, latest_checkpoint
from tests.toys import Classifier, X, Y, loader, make_trainer

EPOCHS = 3
TWO_PROCESSES = {"devices": 2, "strategy": "ddp_fork_find_unused_parameters_true"}


class Augmented(Dataset):
    def __len__(self):
        return 48

    def __getitem__(self, index):
        return X[index] + 0.1 * torch.randn(16), Y[index]


class Stream(IterableDataset):
    def __iter__(self):
        for index in random.sample(range(48), 48):
            yield X[index], Y[index]


class Annealing(Classifier):
    """It draws random numbers, anneals an attribute, and freezes a layer."""

    def __init__(self):
        super().__init__()
        self.temperature = 1.0

    def forward(self, x):
        return self.head(nn.functional.dropout(x, 0.1, self.training)) / self.temperature

    def on_train_epoch_start(self):
        self.temperature *= 0.8
        if self.current_epoch == 1:
            self.head.bias.requires_grad_(False)

    def on_train_end(self):
        if self.trainer.is_global_zero:
            torch.save(self.state_dict(), "weights.pt")


class Preempt(pl.Callback):
    def __init__(self, batches):
        self.batches = batches

    def on_train_batch_end(self, trainer, *args):
        if trainer.fit_loop.total_batch_idx + 1 == self.batches:
            signal.raise_signal(signal.SIGTERM)


# For each job: its training loader, and its Trainer's arguments.
JOBS = {
    "shuffled": (lambda: DataLoader(Augmented(), 4, shuffle=True), {"accumulate_grad_batches": 2}),
    "workers": (lambda: DataLoader(Augmented(), 4, shuffle=True, num_workers=1), {}),
    "stream": (lambda: DataLoader(Stream(), 4), {}),
    "two-processes": (lambda: DataLoader(Augmented(), 2, shuffle=True), TWO_PROCESSES),
}


def run(name, *callbacks, seed=0, ckpt_path=None):
    """Train the job, and leave its weights in weights.pt."""
    train_loader, options = JOBS[name]
    pl.seed_everything(seed, verbose=False)
    trainer = make_trainer(*callbacks, max_epochs=EPOCHS, **options)
    trainer.fit(Annealing(), train_loader(), loader(), ckpt_path=ckpt_path)


def write_sample(name, folder):
    """Stop the job after 16 batches, which is inside its second epoch."""
    run(name, Preempt(16), DeviceGuard(folder, keep_last=1, parity_batches=0))


def resume_sample(name):
    """Leave the unbroken job's weights in unbroken.pt, and those of the resumed sample in resumed.pt."""
    run(name)
    os.rename("weights.pt", "unbroken.pt")
    sample = latest_checkpoint(Path(__file__).parent / "v1-resume" / name)
    run(name, DeviceGuard(every_n_epochs=0), seed=1, ckpt_path=sample)
    os.rename("weights.pt", "resumed.pt")
