"""Runs of two processes. Their scores and warnings are left in forked.json and launched.json."""

import json
import os
from pathlib import Path

import lightning.pytorch as pl
import torch
from torch import nn

from lightning_devguard import DeviceGuard
from tests.toys import loader, make_trainer, problems


class Zero(pl.LightningModule):
    """It predicts 0 for ever, so that a sample's error is its target."""

    def __init__(self, sync_dist):
        super().__init__()
        self.save_hyperparameters()
        self.layer = nn.Linear(1, 1, bias=False)

    def training_step(self, batch, batch_idx):
        return self.layer(batch[0]).mean()

    def on_validation_epoch_start(self):
        self.errors = []

    def validation_step(self, batch, batch_idx):
        self.errors.append((self.layer(batch[0])[:, 0] - batch[1]).abs())
        self.log("val_mae", self.errors[-1].mean(), sync_dist=self.hparams.sync_dist)

    def on_validation_epoch_end(self):
        self.log("at_the_end", torch.cat(self.errors).mean(), sync_dist=self.hparams.sync_dist)
        self.log("step_time", 9.0 * self.global_rank)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def run(targets, *, sync_dist=True, fits=True, **options):
    guard = DeviceGuard()
    trainer = make_trainer(guard, **{"devices": 2, "strategy": "ddp_fork"} | options)
    data = loader(torch.zeros(len(targets), 1), targets, batch_size=4)
    if fits:
        trainer.fit(Zero(sync_dist), data, data)
    else:
        trainer.validate(Zero(sync_dist), data, verbose=False)
    warnings = [(finding.kind, finding.path, finding.message) for finding in problems(guard.findings)]
    return {"logged": float(trainer.callback_metrics["val_mae"]), "warnings": warnings}


ALTERNATING = torch.tensor([1.0, 5.0]).repeat(16)
FIRST_IS_HARD = torch.tensor([12.0] + [1.0] * 10)


def fit_in_each_rank():
    """The ranks last through both fits, so one server checks them."""
    runs = {
        "repeated": run(FIRST_IS_HARD, strategy="ddp"),
        "not dealt": run(FIRST_IS_HARD, use_distributed_sampler=False, strategy="ddp"),
    }
    if os.environ["LOCAL_RANK"] == "0":
        Path("launched.json").write_text(json.dumps(runs))


if __name__ == "__main__":
    torch.manual_seed(0)
    runs = {
        "one process": run(ALTERNATING, fits=False, devices=1, strategy="auto"),
        "unsynced": run(ALTERNATING, sync_dist=False),
        "unsynced, in validate": run(ALTERNATING, sync_dist=False, fits=False),
        "synced": run(ALTERNATING, fits=False),
        "ordinary": run(torch.randn(51), sync_dist=False, fits=False),
    }
    Path("forked.json").write_text(json.dumps(runs))
