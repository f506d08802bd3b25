"""`lightning-devguard demo`: one healthy classifier, and one that reloads wrong without any error."""

import logging
import shlex
import warnings
from dataclasses import dataclass
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_devguard.callback import DeviceGuard
from lightning_devguard.findings import echo
from lightning_devguard.parity.report import ParityReport

_FEATURES, _CLASSES, _EPOCHS = 32, 10, 8


class Healthy(pl.LightningModule):
    """A random projection and a small head. The projection is a buffer, so checkpoints hold it."""

    projection: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("projection", torch.randn(_FEATURES, 64) / _FEATURES**0.5)
        self.head = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, _CLASSES))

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


@dataclass(frozen=True)
class DemoResult:
    healthy: ParityReport
    faulty: ParityReport
    folder: str

    @property
    def as_expected(self) -> bool:
        return (self.healthy.verdict, self.faulty.verdict) == ("pass", "fail")

    def __str__(self) -> str:
        return (
            f"\nhealthy: {self.healthy.headline()}\nfaulty:  {self.faulty.headline()}\n\n"
            "See live against reloaded accuracy under Custom Scalars:\n"
            f"  tensorboard --logdir {shlex.quote(self.folder)}"
        )


def _loaders() -> tuple[DataLoader[Any], DataLoader[Any]]:
    labels = torch.arange(2560) % _CLASSES
    points = torch.randn(_CLASSES, _FEATURES)[labels] + 1.3 * torch.randn(len(labels), _FEATURES)
    train, val = TensorDataset(points[:2048], labels[:2048]), TensorDataset(points[2048:], labels[2048:])
    return DataLoader(train, 128, shuffle=True), DataLoader(val, 128)


def _train(model_class: type[Healthy], folder: str, seed: int) -> ParityReport:
    name = model_class.__name__.lower()
    torch.manual_seed(seed)
    guard = DeviceGuard()
    trainer = pl.Trainer(
        callbacks=[guard],
        logger=TensorBoardLogger(folder, name=name, default_hp_metric=False),
        max_epochs=_EPOCHS,
        devices=1,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    echo(f"\nTraining the {name} classifier for {_EPOCHS} epochs on {trainer.strategy.root_device}.")
    trainer.fit(model_class(), *_loaders())
    return guard.reports[-1]


def run_demo(folder: str) -> DemoResult:
    for name in ("lightning.pytorch", "lightning.fabric", "lightning.pytorch.utilities.rank_zero"):
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="lightning[.]")  # advice on workers and logging intervals
        return DemoResult(_train(Healthy, folder, seed=0), _train(Faulty, folder, seed=1), folder)
