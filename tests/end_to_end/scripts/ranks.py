"""Two CPU processes under the strategy that is named on the command line."""

import dataclasses
import json
import os
import sys
from pathlib import Path

import torch
import torchmetrics
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard

from lightning_devguard import DeviceGuard
from tests.toys import Classifier, loader, make_trainer


class Net(Classifier):
    def __init__(self, faulty=False):
        super().__init__()
        self.save_hyperparameters()
        self.scale = torch.rand(16) if faulty else 1.0
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=8)

    def configure_model(self):
        if self.device_mesh is not None:
            fully_shard(self.head, mesh=self.device_mesh["data_parallel"])

    def forward(self, x):
        return self.head(x * self.scale)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return [*batch, torch.zeros(2, dtype=torch.float64)] if self.global_rank == 1 else batch

    def validation_step(self, batch, batch_idx):
        logits = self(batch[0])
        self.accuracy(logits, batch[1])
        self.log("val_acc", self.accuracy)
        self.log("val_loss", torch.nn.functional.cross_entropy(logits, batch[1]), sync_dist=True)


def fit(name, faulty):
    guard = DeviceGuard(f"portable-{faulty}", on_divergence="raise")
    strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1) if name == "sharded" else name
    trainer, error = make_trainer(guard, devices=2, strategy=strategy, max_epochs=2), None
    try:
        trainer.fit(Net(faulty), loader(), loader())
    except RuntimeError as stop:
        error = str(stop)
    result = {
        "error": error,
        "reports": [dataclasses.asdict(report) for report in guard.reports],
        "findings": [dataclasses.asdict(finding) for finding in guard.findings],
    }
    Path(f"rank{os.environ.get('LOCAL_RANK', 0)}-{faulty}.json").write_text(json.dumps(result))


if __name__ == "__main__":
    fit(sys.argv[1], faulty=False)
    if sys.argv[1] == "ddp":
        fit("ddp", faulty=True)
