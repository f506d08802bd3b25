"""A network that is passed to the constructor: it gets a true verdict, and is stored once at most."""

from pathlib import Path

import pytest
from torch import nn

from lightning_devguard import DeviceGuard
from lightning_devguard.parity.record import weight_tracker
from lightning_devguard.tools import cli
from tests.parity.test_model_checkpoints import errors
from tests.toys import Classifier, loader, make_trainer, problems

BACKBONE_BYTES = 4 * 1024 * 1024


def backbone(*more):
    return nn.Sequential(nn.Linear(16, 1024), nn.Linear(1024, 1024), nn.Linear(1024, 16), *more).requires_grad_(False)


class SavedWhole(Classifier):
    def __init__(self, backbone):
        super().__init__()
        self.backbone = backbone

    def forward(self, x):
        return self.head(self.backbone(x))


class SavedInPart(SavedWhole):
    def __init__(self, backbone):
        super().__init__(backbone)
        self.strict_loading = False

    def state_dict(self, **options):
        return {key: value for key, value in super().state_dict(**options).items() if key.startswith("head")}


class AsHyperparameter(SavedWhole):
    def __init__(self, backbone):
        super().__init__(backbone)
        self.save_hyperparameters(logger=False)


def fit(model, **options):
    make_trainer(guard := DeviceGuard("guard"), max_epochs=3, enable_checkpointing=True, **options).fit(
        model, loader(), loader()
    )
    return guard


def beside_the_checkpoints():
    return sum(path.stat().st_size for path in Path("guard").iterdir() if path.suffix != ".ckpt")


@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
def test_a_frozen_backbone_that_the_file_lacks_passes_and_is_stored_once(precision):
    guard = fit(SavedInPart(backbone()), precision=precision)
    assert ([report.verdict for report in guard.reports], problems(guard.findings)) == (["pass"] * 3, [])
    assert guard.reports[-1].metrics["parity/agreement"] > 0.95
    assert beside_the_checkpoints() < 1.2 * BACKBONE_BYTES
    assert cli.main(["verify", "checkpoints/epoch=2-step=12.ckpt"]) == 0


@pytest.mark.filterwarnings("ignore:Attribute 'backbone' is an instance")
@pytest.mark.parametrize("cls", [SavedWhole, AsHyperparameter])
def test_a_backbone_that_the_file_holds_is_not_stored_again(cls):
    assert fit(cls(backbone())).reports[-1].verdict == "pass"
    assert beside_the_checkpoints() < 0.2 * BACKBONE_BYTES
    assert len(list(Path("guard").glob("*.parity"))) == 2


def test_statistics_that_changed_in_a_frozen_backbone_fail_without_a_curve():
    report = fit(SavedInPart(backbone(nn.BatchNorm1d(16)))).reports[-1]
    assert errors(report) == [("key-missing", "backbone.3.running_mean")]
    assert report.metrics == {"parity/passed": 0}


def test_a_backbone_beyond_the_limit_is_unverified_without_a_curve(monkeypatch):
    monkeypatch.setattr(weight_tracker, "PASSED_IN_BYTES", 1000)
    report = fit(SavedInPart(backbone())).reports[-1]
    assert (report.verdict, report.metrics) == ("unverified", {})
    assert "load_fn=lambda path" in str(report)


def test_validate_checks_such_a_file(accelerator):
    frozen = backbone()
    make_trainer(enable_checkpointing=True).fit(SavedInPart(frozen), loader(), loader())
    trainer = make_trainer(guard := DeviceGuard(), **accelerator)
    trainer.validate(SavedInPart(frozen), loader(), ckpt_path="checkpoints/epoch=0-step=4.ckpt", verbose=False)
    assert guard.reports[0].verdict == "pass"
