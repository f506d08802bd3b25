"""The model and Trainer that the checkpoint benchmarks share."""

import logging
import warnings

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader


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


def fit(model, callbacks, epochs, accelerator="cpu", **options):
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    trainer = pl.Trainer(
        accelerator=accelerator,
        devices=1,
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
