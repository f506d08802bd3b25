"""The models and Trainer that the checkpoint benchmarks share."""

import logging
import warnings

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_devguard import rehearsal


class Stack(pl.LightningModule):
    """Square layers with about this many parameters, trained by Adam on one batch an epoch."""

    def __init__(self, parameters, width=1024):
        super().__init__()
        self.save_hyperparameters()
        self.width = width
        self.layers = nn.Sequential(*(nn.Linear(width, width) for _ in range(max(1, round(parameters / width**2)))))

    def training_step(self, batch, batch_idx):
        return self.layers(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-5)

    def train_dataloader(self):
        return DataLoader(torch.ones(2, self.width), batch_size=2)


class Validated(pl.LightningModule):
    """Trains on one batch of ones an epoch and validates on one random batch. Subclasses give the shapes."""

    train_shape = val_shape = (2, 64)

    def forward(self, batch):
        return self.layers(batch)

    def training_step(self, batch, batch_idx):
        return self(batch).square().mean()

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self(batch).square().mean(), batch_size=1)

    def on_validation_epoch_end(self):
        # It improves in every epoch, so that a callback which monitors it saves in every epoch.
        self.log("progress", float(self.current_epoch))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-5)

    def train_dataloader(self):
        return DataLoader([torch.ones(self.train_shape)], batch_size=None)

    def val_dataloader(self):
        return DataLoader([torch.randn(self.val_shape)], batch_size=None)


class LargeTensors(Validated):
    train_shape = val_shape = (2, 1024)

    def __init__(self, layers):
        super().__init__()
        self.save_hyperparameters()
        self.layers = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(layers)))


class ManyTensors(Validated):
    def __init__(self, thousands):
        super().__init__()
        self.save_hyperparameters()
        # In groups of 1,000 parameters, because `load_state_dict` is quadratic in the number of a module's children.
        self.layers = nn.Sequential(*(self.group() for _ in range(thousands)))

    @staticmethod
    def group():
        return nn.Sequential(*(layer for _ in range(250) for layer in (nn.Linear(64, 64), nn.LayerNorm(64))))


class Volume(Validated):
    train_shape = (1, 1, 8, 8, 8)

    def __init__(self, side):
        super().__init__()
        self.save_hyperparameters()
        self.val_shape = (1, 1, side, side, side)
        self.layers = nn.Sequential(nn.Conv3d(1, 2, 1), nn.Conv3d(2, 1, 1))


class TokenLoop(Validated):
    train_shape, val_shape = (2, 64), (1000, 4, 64)

    def __init__(self):
        super().__init__()
        self.layers = nn.GRUCell(64, 64)

    def validation_step(self, batch, batch_idx):
        hidden = None
        for token in batch:
            hidden = self.layers(token, hidden)
        self.log("val_loss", hidden.square().mean(), batch_size=1)


class Logits(Validated):
    """A language model's validation batch: 16 x 512 tokens over 32,000 words, which is 1 GB of logits."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Embedding(32_000, 16), nn.Linear(16, 32_000))

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", nn.functional.cross_entropy(self(batch).flatten(0, 1), batch.flatten()), batch_size=1)

    def train_dataloader(self):
        return DataLoader([torch.randint(32_000, (1, 8))], batch_size=None)

    def val_dataloader(self):
        return DataLoader([torch.randint(32_000, (16, 512))], batch_size=None)


def device_options(accelerator):
    """The Trainer arguments for one "cpu", "cuda" or "simulated" device."""
    return rehearsal() if accelerator == "simulated" else {"accelerator": accelerator, "devices": 1}


def fit(model, callbacks, epochs, accelerator="cpu", **options):
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    trainer = pl.Trainer(
        **device_options(accelerator),
        max_epochs=epochs,
        callbacks=callbacks,
        logger=False,
        enable_checkpointing=any(isinstance(callback, pl.callbacks.ModelCheckpoint) for callback in callbacks),
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )
    trainer.fit(model)
    return trainer
