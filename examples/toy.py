"""The model and data that the examples and the manual share: eight overlapping clusters of points."""

from typing import Any

import lightning.pytorch as pl
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset


def loaders(batch_size: int = 32) -> tuple[DataLoader, DataLoader]:
    generator = torch.Generator().manual_seed(0)
    labels = torch.arange(640) % 8
    centres = 0.8 * torch.randn(8, 16, generator=generator)
    points = centres[labels] + torch.randn(640, 16, generator=generator)
    train = TensorDataset(points[:512], labels[:512])
    val = TensorDataset(points[512:], labels[512:])
    return DataLoader(train, batch_size, shuffle=True), DataLoader(val, batch_size)


class Clusters(pl.LightningDataModule):
    def __init__(self, batch_size: int = 32) -> None:
        super().__init__()
        self.save_hyperparameters()

    def train_dataloader(self) -> DataLoader:
        return loaders(self.hparams["batch_size"])[0]

    def val_dataloader(self) -> DataLoader:
        return loaders(self.hparams["batch_size"])[1]


class Classifier(pl.LightningModule):
    def __init__(self, lr: float = 0.01) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 8))

    def forward(self, x: Tensor) -> Tensor:
        return self.net(x)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        points, labels = batch
        return nn.functional.cross_entropy(self(points), labels)

    def validation_step(self, batch: list[Tensor]) -> None:
        points, labels = batch
        logits = self(points)
        self.log("val_loss", nn.functional.cross_entropy(logits, labels), sync_dist=True)
        self.log("val_acc", (logits.argmax(1) == labels).float().mean(), sync_dist=True)

    def configure_optimizers(self) -> Any:
        return torch.optim.Adam(self.parameters(), self.hparams["lr"])
