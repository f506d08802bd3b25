"""What a replay has and a user's own load has not, and the other way round."""

import os

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from lightning_devguard import DeviceGuard
from tests.toys import Classifier, X, loader, make_trainer, problems


def in_worker():
    return "LIGHTNING_DEVGUARD_REPLAY" in os.environ


def check(model):
    make_trainer(guard := DeviceGuard()).fit(model, loader(), loader())
    return guard.reports[-1]


class Normalised(Classifier):
    mean = 0.0

    def on_validation_start(self):
        self.mean = 3.0

    def forward(self, x):
        return self.head(x - self.mean)


class Prototypes(Classifier):
    def on_validation_epoch_start(self):
        self.prototypes = self.head(X[:8])

    def training_step(self, batch, batch_idx):
        return cross_entropy(self.head(batch[0]), batch[1])

    def forward(self, x):
        return self.head(x) @ self.prototypes.T


class AlsoToPredict(Normalised):
    def on_predict_start(self):
        self.mean = 3.0


class OnlyWhileValidating(Normalised):
    def on_validation_end(self):
        self.mean = 0.0


class WarmsACache(Classifier):
    table = None

    def on_validation_start(self):
        self.table = torch.arange(16).sin()

    def forward(self, x):
        return self.head(x + (torch.arange(16).sin() if self.table is None else self.table))


class SetByEval(Classifier):
    scale = 1.0

    def train(self, mode=True):
        self.scale = 1.0 if mode else 2.0
        return super().train(mode)

    def forward(self, x):
        return self.head(x) * self.scale


class NoOptimizer(Classifier):
    def configure_optimizers(self):
        return None


class Upgraded(Classifier):
    """The worker has newer code, which keeps a new attribute and reads an old one in other units."""

    def __init__(self):
        super().__init__()
        self.gain = 200 if in_worker() else 2
        if in_worker():
            self.unit = 0.01

    def forward(self, x):
        return self.head(x) * (self.gain * getattr(self, "unit", 1))


class Projects(nn.Linear):
    def __init__(self):
        super().__init__(16, 8)
        self.table = torch.randn(16, 16)

    def forward(self, x):
        return super().forward(x @ self.table)


class TableOfSines(nn.Linear):
    def __init__(self):
        super().__init__(16, 8)
        self.shift = nn.Parameter(torch.randn(16))
        self.table = torch.arange(256.0).view(16, 16).sin()
        self.unused = torch.randn(16)

    def forward(self, x):
        return super().forward(x @ self.table + self.shift)


class Template(Classifier):
    def __init__(self, net):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.head = net


class AnnealsItsNetwork(Template):
    def on_train_epoch_start(self):
        self.head[1].negative_slope = 0.5


@pytest.mark.filterwarnings("ignore:Attribute 'net'", "ignore:.*configure_optimizers")
@pytest.mark.parametrize(
    ("build", "found"),
    [
        (Normalised, [("warning", "set-by-start-hook", "mean")]),
        (Prototypes, [("warning", "set-by-start-hook", "prototypes")]),
        (AlsoToPredict, [("note", "set-by-start-hook", "mean")]),
        (OnlyWhileValidating, []),
        (WarmsACache, []),
        (SetByEval, []),
        (NoOptimizer, []),
        (Upgraded, []),
        (lambda: Template(Projects()), [("warning", "only-in-hyperparameters", "head.table")]),
        (lambda: Template(TableOfSines()), []),
        (
            lambda: AnnealsItsNetwork(nn.Sequential(nn.Linear(16, 8), nn.LeakyReLU())),
            [("warning", "only-in-hyperparameters", "head.1.negative_slope")],
        ),
    ],
)
def test_a_faithful_reload_passes_and_says_what_another_way_of_loading_would_lack(build, found):
    report = check(build())
    assert (report.verdict, [(one.severity, one.kind, one.path) for one in report.findings]) == ("pass", found), report


class GapToTraining(Classifier):
    def training_step(self, batch, batch_idx):
        self.log("train_loss", loss := super().training_step(batch, batch_idx))
        return loss

    def offset(self):
        return self.trainer.callback_metrics.get("train_loss", 0.0)

    def validation_step(self, batch, batch_idx):
        self.log("gap", cross_entropy(self(batch[0]), batch[1]) - self.offset())


class ByLength(GapToTraining):
    def offset(self):
        return min(self.trainer.num_training_batches, 9)


class FromOutside(GapToTraining):
    def offset(self):
        return self.trainer.current_epoch + in_worker()


@pytest.mark.parametrize(("model_class", "name"), [(GapToTraining, "callback_metrics"), (ByLength, "num_training")])
def test_a_metric_that_needs_the_live_trainer_is_no_fault(model_class, name):
    report = check(model_class())
    assert (report.verdict, problems(report.findings)) == ("unverified", [])
    assert f"The step reads trainer.{name}" in str(report)


def test_a_metric_that_differs_for_another_reason_fails_with_advice_on_code_and_versions():
    (error,) = problems(check(FromOutside()).findings)
    assert (error.kind, error.path) == ("unexplained", "gap")
    assert "code or a library's version has changed" in error.fix
