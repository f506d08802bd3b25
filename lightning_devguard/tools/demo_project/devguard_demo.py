"""The demo's models. The demo imports them from a copy of this file in its folder, which you can edit."""

from typing import Any

import lightning.pytorch as pl
import torch
from torch import Tensor, nn

FEATURES = 32
CLASSES = 10


class Healthy(pl.LightningModule):
    """A random projection and a small head. The projection is a buffer, so checkpoints hold it."""

    projection: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("projection", torch.randn(FEATURES, 64) / FEATURES**0.5)
        self.head = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, CLASSES))

    def forward(self, x: Tensor) -> Tensor:
        return self.head(x @ self.projection.to(x.device))

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch: list[Tensor]) -> None:
        self.log("accuracy", (self(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self) -> Any:
        return torch.optim.Adam(self.parameters(), lr=4e-4)


class Faulty(Healthy):
    """The planted fault: as a plain attribute, the projection is drawn anew by every load."""

    def __init__(self) -> None:
        super().__init__()
        projection = self.projection
        del self.projection  # otherwise the assignment would fill the buffer
        self.projection = projection
