"""A fit without a validation loader is checked on `example_input_array`."""

import os

import pytest
import torch
from torch import nn

from benchmarks.parity.faults import Branch
from lightning_devguard import DeviceGuard
from tests.parity.test_model_checkpoints import errors
from tests.toys import Classifier, X, loader, make_trainer, problems

pytestmark = [
    pytest.mark.filterwarnings("ignore:You defined a `validation_step`"),
]


class Generator(Classifier):
    def __init__(self):
        super().__init__()
        self.head = nn.Sequential(nn.Linear(16, 8), nn.BatchNorm1d(8), nn.Dropout())
        self.example_input_array = X[:4]


class RandomStyle(Generator):
    def __init__(self):
        super().__init__()
        self.style = torch.randn(16)

    def forward(self, x):
        return self.head(x * self.style)


class ReadsTheEnvironment(Generator):
    def forward(self, x):
        return self.head(x) * (1 + ("LIGHTNING_DEVGUARD_REPLAY" in os.environ))


def fit(model, **options):
    make_trainer(guard := DeviceGuard(), max_epochs=2, **options).fit(model, loader())
    return guard


@pytest.mark.parametrize("example", [X[:4], (X[:4],), {"x": X[:4]}], ids=["tensor", "tuple", "dict"])
def test_a_healthy_model_passes(example, capsys):
    (model := Generator()).example_input_array = example
    guard = fit(model, enable_checkpointing=True)
    assert ([report.verdict for report in guard.reports], problems(guard.findings)) == (["pass", "pass"], [])
    assert guard.reports[-1].metrics["parity/output_error"] < 1e-6
    assert guard.report_for("checkpoints/epoch=1-step=8.ckpt").verdict == "pass"
    assert "pass, on example_input_array" in capsys.readouterr().err


def test_lost_state_fails_every_file():
    assert [errors(report) for report in fit(RandomStyle()).reports] == [[("random-state", "style")]] * 2


def test_an_output_that_differs_fails_the_last_file():
    assert errors(fit(ReadsTheEnvironment()).reports[-1]) == [("unexplained", "forward")]


def test_on_a_device(accelerator):
    class Branches(Generator):
        def __init__(self):
            super().__init__()
            self.head.append(Branch())

    assert fit(Generator(), **accelerator).reports[-1].verdict == "pass"
    assert errors(fit(Branches(), **accelerator).reports[-1]) == [("device-divergence", "head.3")]


def test_an_example_that_forward_refuses_is_unverified():
    (model := Generator()).example_input_array = torch.zeros(4, 3)
    assert fit(model).reports[-1].verdict == "unverified"


def test_without_an_example_the_guard_says_how_to_get_a_verdict(capsys):
    assert fit(Classifier()).reports[-1].verdict == "unverified"
    assert "To get a verdict: set self.example_input_array" in capsys.readouterr().err
