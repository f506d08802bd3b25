"""A script as people write them: no main guard, its own classes, a global writer, and side effects."""

import json
from dataclasses import dataclass

import torch
from torch.utils.tensorboard import SummaryWriter

from lightning_devguard import DeviceGuard
from tests.toys import Classifier, loader, make_trainer

WRITER = SummaryWriter("own-board")


def note(what):
    with open("side-effects.txt", "a") as file:
        file.write(what + "\n")


@dataclass
class Config:
    gain: float


class Net(Classifier):
    def __init__(self, config):
        super().__init__()
        self.save_hyperparameters()

    def forward(self, x):
        return self.head(x) * self.hparams.config.gain

    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        WRITER.add_scalar("mean", torch.mean(batch[0]), self.global_step)

    def on_validation_epoch_end(self):
        note("end hook")


note("script")
guard = DeviceGuard()
trainer = make_trainer(guard, max_epochs=2, num_sanity_val_steps=0)
trainer.fit(Net(Config(2.0)), loader(), loader())
print(json.dumps([[report.verdict, report.checkpoint] for report in guard.reports]))
