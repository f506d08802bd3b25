"""One small model that every case bends to its own purpose."""

from collections.abc import Callable
from dataclasses import dataclass, field

import lightning.pytorch as pl
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

_generator = torch.Generator().manual_seed(0)
X = torch.randn(8, 4, generator=_generator)
Y = torch.arange(8) % 4


class Sample:
    """A batch class that Lightning cannot look into."""

    def __init__(self, **fields):
        vars(self).update(fields)


@dataclass(frozen=True)
class Frozen:
    image: torch.Tensor
    label: torch.Tensor


def classify(self, batch):
    return cross_entropy(self.head(batch["image"]), batch["label"])


def fields(**changes):
    return {"image": X, "label": Y, **changes}


@dataclass(frozen=True)
class Case:
    """A run. A fault also has the `path` that must be blamed and a part of the `fix` that must be advised."""

    name: str
    step: Callable = classify
    batch: object = field(default_factory=fields)
    state: Callable[[], dict] = dict
    hooks: dict = field(default_factory=dict)
    validation: tuple = ()
    precision: str = "32-true"
    path: str = ""
    fix: str = ""


class Model(pl.LightningModule):
    def __init__(self, state):
        super().__init__()
        self.head = nn.Linear(4, 4)
        for name, value in state.items():
            setattr(self, name, value)

    def training_step(self, batch, batch_idx):
        return self.step(batch)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.step(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def repeated(batch):
    return DataLoader(range(2), collate_fn=lambda _: batch)


def run(case, accelerator, *callbacks):
    """Fit the case for two steps. Returns the model, and the exception if there was one."""
    torch.manual_seed(0)
    model = type("Model", (Model,), {"step": case.step, **case.hooks})(case.state())
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    options = {"precision": case.precision, "limit_val_batches": 2 if case.validation else 0, **quiet, **accelerator}
    trainer = pl.Trainer(max_epochs=1, callbacks=list(callbacks), enable_model_summary=False, **options)
    try:
        trainer.fit(model, repeated(case.batch), [repeated(batch) for batch in case.validation] or None)
    except Exception as error:
        return model, error
    return model, None
