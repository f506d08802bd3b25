"""Ways of writing a model that a reload check can easily take for a fault, or behind which a fault can hide."""

import random

import numpy as np
import pytest
import torch
import torchmetrics
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss

from benchmarks.parity.faults import SwappedAverage
from lightning_devguard import DeviceGuard
from lightning_devguard.parity.record.pickling import dumps
from tests.toys import Classifier, X, Y, loader, make_trainer, problems


def check(model, *callbacks, val=None, **options):
    guard = DeviceGuard()
    make_trainer(*callbacks, guard, **options).fit(model, loader(), val or loader())
    return guard


class Lazy(Classifier):
    def __init__(self):
        super().__init__()
        self.head = nn.LazyLinear(8)


class MetricFromSetup(Classifier):
    def setup(self, stage):
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=8)

    def validation_step(self, batch, batch_idx):
        self.accuracy(self(batch[0]), batch[1])
        self.log("val_acc", self.accuracy)


class LogsTheRate(Classifier):
    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        self.log("lr", self.trainer.optimizers[0].param_groups[0]["lr"])


class Tap:
    features = None

    def hook(self, layer, args, output):
        self.features = output


class Tapped(Classifier):
    def __init__(self):
        super().__init__()
        self.body, self.tap, self.seen = nn.Sequential(nn.Linear(16, 16), nn.ReLU()), Tap(), (seen := {})
        self.body[0].register_forward_hook(self.tap.hook)
        self.body[1].register_forward_hook(lambda layer, args, output: seen.update(relu=output))

    def forward(self, x):
        return self.head(self.body(x) + self.tap.features + self.seen["relu"])


class ResetsAfterwards(Classifier):
    def __init__(self):
        super().__init__()
        self.rnn, self.hidden = nn.GRU(16, 16), None

    def forward(self, x):
        output, hidden = self.rnn(x[None], self.hidden)
        self.hidden = hidden.detach()
        return self.head(output[0])

    def on_train_batch_end(self, *args):
        self.hidden = None

    def on_validation_epoch_end(self):
        self.hidden = None


class MasksAClass(Classifier):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(16, 9)
        self.mask = nn.Parameter(torch.tensor([0.0] * 8 + [-torch.inf]), requires_grad=False)

    def forward(self, x):
        return self.head(x) + self.mask


class SmoothsItsLoss(Classifier):
    def __init__(self, smoothing=0.0):
        super().__init__()
        self.loss = nn.CrossEntropyLoss(reduction="none", label_smoothing=smoothing)

    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        self.log("val_loss", self.loss(self(batch[0]), batch[1]).mean())


@pytest.mark.parametrize(
    "build",
    [Lazy, MetricFromSetup, LogsTheRate, Tapped, ResetsAfterwards, MasksAClass, lambda: SmoothsItsLoss(0.1)],
    ids=lambda build: build.__name__,
)
def test_healthy(build):
    guard = check(build())
    assert (guard.reports[0].verdict, problems(guard.findings)) == ("pass", []), guard.reports[0]
    assert guard.reports[0].metrics["parity/val_acc/gap"] == 0


def test_an_empty_last_loader_keeps_the_curves():
    (report,) = check(Classifier(), val=[loader(), loader(X[:0], Y[:0])]).reports
    assert report.metrics["parity/val_acc/dataloader_idx_0/gap"] == 0


class ReadsItsLoader(Classifier):
    def validation_step(self, batch, batch_idx):
        self.log("loss", cross_entropy(self(batch[0]), batch[1]) / len(self.trainer.val_dataloaders.dataset))


def test_a_step_that_needs_the_live_run_is_unverified_without_a_warning():
    guard = check(ReadsItsLoader())
    assert (guard.reports[0].verdict, problems(guard.findings)) == ("unverified", [])


class CallsForward(Classifier):
    mean = None

    def on_fit_start(self):
        self.mean = 100.0

    def forward(self, x):
        return self.head(x) + (self.mean or 0)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", mse_loss(self.forward(batch[0])[:, 0], batch[1] + 100.0))


class Keywords(Classifier):
    def __init__(self, **options):
        super().__init__()
        self.scale = options.get("scale", 1.0)

    def forward(self, x):
        return self.head(x * self.scale)


class Saved(Keywords):
    def __init__(self, scale=1.0):
        super().__init__(scale=scale)
        self.save_hyperparameters()


def edited():
    model = Saved()
    model.hparams.scale = 3.0
    return model


@pytest.mark.parametrize(
    ("build", "kind", "path"),
    [
        (CallsForward, "changed-by-training", "mean"),
        (lambda: Keywords(scale=3.0), "unsaved-argument", "options"),
        (edited, "edited-argument", "hparams.scale"),
    ],
)
def test_faulty(build, kind, path):
    assert [(f.kind, f.path) for f in problems(check(build()).findings)] == [(kind, path)]


class Clamps(Classifier):
    def on_train_batch_end(self, *args):
        for parameter in self.parameters():
            parameter.data.clamp_(-0.1, 0.1)


@pytest.mark.parametrize(("model_class", "options"), [(Clamps, {}), (Classifier, {"val_check_interval": 3})])
def test_a_swap_is_seen_whatever_else_changes_the_weights(model_class, options):
    guard = check(model_class(), SwappedAverage(), num_sanity_val_steps=0, **options)
    assert [finding.kind for finding in problems(guard.findings)] == ["validated-not-saved"]


class Selects(Classifier):
    def __init__(self, draw):
        super().__init__()
        self.choice = draw()

    def forward(self, x):
        return self.head(x[:, self.choice] if isinstance(self.choice, list) else x * self.choice)


@pytest.mark.parametrize("draw", [lambda: random.sample(range(16), 16), lambda: torch.rand(16).round()])
def test_a_copy_does_not_vouch_for_a_permutation_or_a_mask(draw):
    (report,) = check(Selects(draw)).reports
    assert (report.verdict, report.findings[-1].path) == ("unverified", "choice")


GENERATOR = np.random.default_rng()


class DrawsFromAGlobal(Classifier):
    def forward(self, x):
        return self.head(x + torch.from_numpy(GENERATOR.normal(size=x.shape)).float())


def test_a_global_generator_keeps_its_place():
    def last_draw(*callbacks):
        GENERATOR.bit_generator.state = np.random.PCG64(0).state
        make_trainer(*callbacks, max_epochs=2).fit(DrawsFromAGlobal(), loader(), loader())
        return GENERATOR.random()

    guard = DeviceGuard()
    assert last_draw(guard) == last_draw()
    assert [report.verdict for report in guard.reports] == ["pass", "pass"], guard.findings


def test_only_the_resource_is_left_behind_and_not_the_code_that_names_it(tmp_path):
    with open(tmp_path / "log", "w") as file:

        class Holder:
            def count(self, dataset):
                print("counting", file=file)
                return int(torch.tensor(len(dataset.classes)))

        copy = dumps(Holder()).load()
    copy.classes = "abc"
    assert copy.count(copy) == 3
