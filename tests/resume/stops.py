"""Stop a run inside an epoch, resume it under other seeds, and compare it with the unbroken run of stock Lightning."""

import itertools
import signal

import lightning.pytorch as pl
import torch
import torchmetrics
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lightning_devguard import DeviceGuard, latest_checkpoint
from lightning_devguard.state.tree import walk
from tests.resume.runs import LOGS, Noisy, same_weights, seed
from tests.toys import make_trainer


class Logging(Noisy):
    """Trains on any nesting of batches, and logs in every way that carries a value from step to step."""

    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.accuracy, self.losses = torchmetrics.Accuracy("multiclass", num_classes=8), torchmetrics.CatMetric()
        self.epochs, self.validations = [], []

    def training_step(self, batch, batch_idx):
        leaves = [leaf for _, leaf in walk(batch, "").leaves if leaf is not None]
        x, y, index = (torch.cat(leaves[start::3]) for start in range(3))
        loss = super().training_step((x, y, index), batch_idx)
        self.accuracy(self.head(x), y)
        self.losses.update(loss.detach())
        self.log("accuracy", self.accuracy, on_step=False, on_epoch=True)
        self.log("loss", loss, on_epoch=True, batch_size=len(x), sync_dist=True)
        if batch_idx == 0:
            self.log("first", loss, on_step=False, on_epoch=True, reduce_fx="max")
        return loss

    def on_validation_end(self):
        if not self.trainer.sanity_checking:
            self.validations.append((self.global_step, self.trainer.callback_metrics["val_loss"].item()))

    def on_train_epoch_end(self):
        metrics = {name: value.item() for name, value in self.trainer.callback_metrics.items()}
        self.epochs.append((self.current_epoch, metrics, self.losses.compute().tolist()))
        self.losses.reset()


class Kill(pl.Callback):
    """Sends SIGTERM once the run has trained `batches` in all, or with `validating` in the validation after that."""

    def __init__(self, batches, validating=False):
        self.batches, self.validating = batches, validating

    def on_train_batch_end(self, trainer, *args):
        if not self.validating:
            self.send(trainer)

    def on_validation_batch_end(self, trainer, *args):
        if self.validating and trainer.validating:
            self.send(trainer)

    def send(self, trainer):
        if trainer.fit_loop.total_batch_idx + 1 >= self.batches:
            signal.raise_signal(signal.SIGTERM)


def unbroken(build, callbacks=tuple, **options):
    seed(0)
    model = build()
    make_trainer(*callbacks(), **options).fit(model)
    return model


def run_part(model, *callbacks, folder="run", **options):
    """Resume from the newest file in `folder`, if there is one, and return the guard."""
    guard = DeviceGuard(folder, parity_batches=0, ignore=LOGS)
    try:
        make_trainer(guard, *callbacks, **options).fit(model, ckpt_path=latest_checkpoint(folder))
    except SIGTERMException:
        torch.load(latest_checkpoint(folder), weights_only=True)
    return guard


def in_parts(build, stops, callbacks=tuple, **options):
    """The models of a run that is killed at each of `stops`, and the findings of all its guards."""
    models, findings = [], []
    for number, stop in enumerate([*stops, None]):
        seed(number)
        models.append(build())
        kill = [] if stop is None else [Kill(stop) if isinstance(stop, int) else stop]
        findings += run_part(models[-1], *callbacks(), *kill, **options).findings
    return models, findings


def joined(models, name):
    return list(itertools.chain(*(getattr(model, name) for model in models)))


def assert_same_run(whole, parts):
    assert joined(parts, "seen") == whole.seen
    assert same_weights(whole, parts[-1])
    assert joined(parts, "validations") == whole.validations
    assert joined(parts, "epochs") == whole.epochs
