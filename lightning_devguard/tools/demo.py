"""`lightning-devguard demo`: one healthy classifier, and one that reloads wrong without any error."""

import importlib
import logging
import shlex
import sys
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch.utils.data import DataLoader, TensorDataset

from lightning_devguard.callback import DeviceGuard
from lightning_devguard.findings import echo
from lightning_devguard.parity.report import ParityReport

# The guard never blames its own package, so the models must be imported from outside it.
sys.path.append(str(Path(__file__).with_name("demo_project")))
_project = importlib.import_module("devguard_demo")
Healthy = _project.Healthy
Faulty = _project.Faulty
_EPOCHS = 8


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
    labels = torch.arange(2560) % _project.CLASSES
    points = torch.randn(_project.CLASSES, _project.FEATURES)[labels] + 1.3 * torch.randn(
        len(labels), _project.FEATURES
    )
    train = TensorDataset(points[:2048], labels[:2048])
    val = TensorDataset(points[2048:], labels[2048:])
    return DataLoader(train, 128, shuffle=True), DataLoader(val, 128)


def _train(model_class: type[pl.LightningModule], folder: str, seed: int) -> ParityReport:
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
