"""`lightning-devguard demo`: one healthy classifier, and one that reloads wrong without any error."""

import importlib
import logging
import shlex
import shutil
import sys
import warnings
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch.utils.data import DataLoader, TensorDataset

from lightning_devguard.callback import DeviceGuard
from lightning_devguard.findings import echo
from lightning_devguard.parity.report import ParityReport

_MODELS = Path(__file__).with_name("demo_project") / "devguard_demo.py"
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


def _project(folder: str) -> ModuleType:
    """Import the models from a copy in `folder`, which makes them the user's own code. An edited copy is kept."""
    copy = Path(folder, _MODELS.name).absolute()
    if not copy.exists():
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(_MODELS, copy)
    sys.path.insert(0, str(copy.parent))
    sys.modules.pop(copy.stem, None)  # an earlier demo in this process may have had another folder
    importlib.invalidate_caches()
    return importlib.import_module(copy.stem)


def _loaders(classes: int, features: int) -> tuple[DataLoader[Any], DataLoader[Any]]:
    labels = torch.arange(2560) % classes
    points = torch.randn(classes, features)[labels] + 1.3 * torch.randn(len(labels), features)
    train = TensorDataset(points[:2048], labels[:2048])
    val = TensorDataset(points[2048:], labels[2048:])
    return DataLoader(train, 128, shuffle=True), DataLoader(val, 128)


def _train(class_name: str, folder: str, seed: int) -> ParityReport:
    project = _project(folder)
    name = class_name.lower()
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
    trainer.fit(getattr(project, class_name)(), *_loaders(project.CLASSES, project.FEATURES))
    return guard.reports[-1]


def run_demo(folder: str) -> DemoResult:
    for name in ("lightning.pytorch", "lightning.fabric", "lightning.pytorch.utilities.rank_zero"):
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="lightning[.]")  # advice on workers and logging intervals
        return DemoResult(_train("Healthy", folder, seed=0), _train("Faulty", folder, seed=1), folder)
