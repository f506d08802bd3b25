"""The model and data behind every file in this folder."""

from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import MulticlassAccuracy

FOLDER = Path(__file__).parent


def make_net() -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(1, 8, 3, padding=1),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Dropout(0.1),
        nn.Linear(128, 10),
    )


def make_loaders() -> tuple[DataLoader, DataLoader]:
    digits = np.load(FOLDER / "digits.npz")
    images = torch.tensor(digits["images"], dtype=torch.float32).unsqueeze(1) / 16
    labels = torch.tensor(digits["labels"], dtype=torch.int64)
    train = TensorDataset(images[:1500], labels[:1500])
    val = TensorDataset(images[1500:], labels[1500:])
    return DataLoader(train, batch_size=50, shuffle=True), DataLoader(val, batch_size=99)


class DigitsModel(pl.LightningModule):
    def __init__(self, lr: float = 0.01, notes: Any = None) -> None:
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.net: nn.Module = make_net()
        self.accuracy = MulticlassAccuracy(10, average="micro")

    def forward(self, images: Tensor) -> Tensor:
        return self.net(images)

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch: list[Tensor], batch_idx: int) -> None:
        self.accuracy(self(batch[0]), batch[1])
        self.log("val_acc", self.accuracy)

    def make_optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=self.hparams["lr"])

    def configure_optimizers(self) -> Any:
        optimizer = self.make_optimizer()
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.8)]
