"""A Hydra project. The model is passed its network, partial optimizers and a piece of the config, and saves them all.

Run as a script, it takes its callbacks from the config too, and tests the best file after the fit.
"""

import sys

import hydra
import lightning.pytorch as pl
import torch
from hydra.utils import instantiate
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split
from torchmetrics import Accuracy, MaxMetric, MeanMetric

from tests.toys import X, Y, make_trainer


class Points(pl.LightningDataModule):
    def __init__(self, split, batch_size):
        super().__init__()
        self.save_hyperparameters(logger=False)

    def setup(self, stage):
        self.parts = random_split(TensorDataset(X, Y), self.hparams.split, torch.Generator().manual_seed(1))

    def train_dataloader(self):
        return DataLoader(self.parts[0], self.hparams.batch_size, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.parts[1], self.hparams.batch_size)

    test_dataloader = val_dataloader


class Network(nn.Module):
    def __init__(self, sizes):
        super().__init__()
        self.sizes, (before, width, classes) = sizes, sizes  # a ListConfig, with an interpolation
        hidden = nn.Linear(before, width), nn.BatchNorm1d(width), nn.ELU()
        self.layers = nn.Sequential(*hidden, nn.Linear(width, classes))

    def forward(self, x):
        return self.layers(x.view(-1, self.sizes[0]))


class Configured(pl.LightningModule):
    def __init__(self, net, optimizer, scheduler, loss):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.net, self.criterion = net, nn.CrossEntropyLoss(**loss)
        self.val_acc, self.test_acc = (Accuracy("multiclass", num_classes=8) for _ in range(2))
        self.val_loss, self.best = MeanMetric(), MaxMetric()

    def forward(self, x):
        return self.net(x)

    def on_train_start(self):
        self.best.reset()  # the sanity check has updated it

    def training_step(self, batch, batch_idx):
        return self.criterion(self(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        logits = self(batch[0])
        self.val_loss(self.criterion(logits, batch[1]))
        self.val_acc(logits.argmax(1), batch[1])
        self.log_dict({"val/loss": self.val_loss, "val/acc": self.val_acc})

    def on_validation_epoch_end(self):
        self.best(self.val_acc.compute())
        self.log("val/acc_best", self.best.compute())

    def test_step(self, batch, batch_idx):
        self.test_acc(self(batch[0]).argmax(1), batch[1])
        self.log("test/acc", self.test_acc)

    def configure_optimizers(self):
        optimizer = self.hparams.optimizer(self.parameters())
        scheduler = {"scheduler": self.hparams.scheduler(optimizer), "monitor": "val/loss"}
        return {"optimizer": optimizer, "lr_scheduler": scheduler}


def train(callbacks, epochs=2, resume_from=None, **options):
    with hydra.initialize("hydra_configs", version_base="1.3"):
        config = hydra.compose("train")
    model, trainer = instantiate(config.model), make_trainer(*callbacks, max_epochs=epochs, **options)
    trainer.fit(model, instantiate(config.data), ckpt_path=resume_from, weights_only=False)
    return model


def load(path):
    return Configured.load_from_checkpoint(path, weights_only=False)


@hydra.main("hydra_configs", "train", version_base="1.3")
def main(config):
    pl.seed_everything(0)
    model, data = instantiate(config.model), instantiate(config.data)
    trainer = instantiate(config.trainer, callbacks=[instantiate(one) for one in config.callbacks.values()])
    trainer.fit(model, data, ckpt_path=config.ckpt_path, weights_only=False)
    print("The fit has ended.", file=sys.stderr)
    trainer.test(model, data, ckpt_path="best", weights_only=False, verbose=False)


if __name__ == "__main__":
    main()
