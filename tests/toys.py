"""A small learnable task, shared by the tests. Chance is 0.125."""

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

_generator = torch.Generator().manual_seed(0)
Y = torch.arange(128) % 8
X = 2 * torch.randn(8, 16, generator=_generator)[Y] + torch.randn(128, 16, generator=_generator)


def loader(*tensors, batch_size=32, **options):
    return DataLoader(TensorDataset(*(tensors or (X, Y))), batch_size, **options)


def make_trainer(*callbacks, **options):
    """A quiet CPU Trainer for one epoch, unless `options` say otherwise."""
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    defaults = {"accelerator": "cpu", "max_epochs": 1, "enable_model_summary": False, **quiet}
    return pl.Trainer(callbacks=list(callbacks), **(defaults | options))


class Classifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(16, 8)

    def forward(self, x):
        return self.head(x)

    def training_step(self, batch, batch_idx):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("val_acc", (self(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.02)


def problems(findings):
    return [finding for finding in findings if finding.severity != "note"]
