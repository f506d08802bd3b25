"""A task that draws on every random number generator, and the means to stop and resume it."""

import random
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from lightning_devguard import DeviceGuard
from lightning_devguard.compat.lightning import loads_weights_only
from tests.toys import Classifier, X, Y, make_trainer

# What the models note for the tests. A resume would put it back, and a test could not tell the parts of a run apart.
LOGS = ("seen", "ended", "epochs", "validations", "shifts", "*.calls")


def seed(value):
    """Unlike `seed_everything`, this leaves nothing in the environment for later tests."""
    random.seed(value)
    np.random.seed(value)
    torch.manual_seed(value)


def noise():
    return 0.1 * (random.gauss(0, 1) + np.random.randn() + torch.randn(()).item())


class Samples(Dataset):
    def __init__(self, augment=None):
        self.augment = augment

    def __len__(self):
        return 32

    def __getitem__(self, index):
        return X[index] + (self.augment() if self.augment else 0), Y[index], index


def batches(augment=None, **options):
    return DataLoader(Samples(augment), **({"batch_size": 8, "shuffle": "sampler" not in options} | options))


class Noisy(Classifier):
    def __init__(self, train=batches, val=batches, schedule=None, **optimizer):
        super().__init__()
        self.dropout = nn.Dropout(0.3)
        self.train_dataloader, self.val_dataloader = train, val
        self.schedule, self.optimizer_options = schedule, {"lr": 0.02} | optimizer
        self.seen, self.ended = [], []

    def forward(self, x):
        return self.head(self.dropout(x) + noise())

    def on_train_start(self):
        noise()

    def training_step(self, batch, batch_idx):
        self.seen.append(batch[2].tolist())
        return super().training_step(batch, batch_idx)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", super().training_step(batch, batch_idx))

    def on_train_epoch_end(self):
        self.ended.append(self.current_epoch)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), **self.optimizer_options)
        return {"optimizer": optimizer} | ({"lr_scheduler": self.schedule(optimizer, self)} if self.schedule else {})


def plateau(optimizer, model):
    """Halves the rate at every step but the first, since no loss is ever 99% better."""
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.99)
    return {"scheduler": scheduler, "monitor": "val_loss"}


def cosine(optimizer, model):
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, model.trainer.estimated_stepping_batches)
    return {"scheduler": scheduler, "interval": "step"}


def fit(model, folder="run", ckpt_path=None, callbacks=(), weights_only=None, **options):
    """Fit with the guard in the middle of `callbacks`, and return the guard."""
    guard = DeviceGuard(folder, keep_last=-1, parity_batches=0, ignore=LOGS)
    trainer = make_trainer(*callbacks[:1], guard, *callbacks[1:], **options)
    trust = {"weights_only": weights_only} if loads_weights_only(trainer) else {}
    trainer.fit(model, ckpt_path=ckpt_path, **trust)
    return guard


def portable(epoch, folder="run"):
    """The epoch's last file."""
    paths = Path(folder).rglob(f"*epoch={epoch}-*.ckpt")
    return str(max(paths, key=lambda path: int(path.stem.partition("step=")[2].partition("-")[0])))


def stock(model, path="stock.ckpt", **options):
    """Fit without the guard, and return the file that ModelCheckpoint wrote at the end of the last epoch."""
    saver = pl.callbacks.ModelCheckpoint(Path(path).parent, Path(path).stem, enable_version_counter=False)
    make_trainer(saver, enable_checkpointing=True, **options).fit(model)
    return path


def same_weights(a, b):
    pairs = zip(a.state_dict().values(), b.state_dict().values(), strict=True)
    return all(x.dtype == y.dtype and torch.equal(x.cpu(), y.cpu()) for x, y in pairs)


def found(guard, kind):
    return [finding for finding in guard.findings if finding.kind == kind]
