import lightning.pytorch as pl
import pytest
import torch
from torch.utils.data import DataLoader

from lightning_devguard import DeviceGuard
from tests.toys import Classifier, X, Y, loader, make_trainer, problems

NAMES = ["ash", "beech", "cedar", "elm", "fir", "oak", "pine", "yew"]


class Trees(pl.LightningDataModule):
    def __init__(self, x, flaw=""):
        super().__init__()
        self.x, self.flaw, self.classes = x, flaw, len(NAMES)

    def setup(self, stage):
        ids = {name: index for index, name in enumerate(set(NAMES) if self.flaw == "set" else sorted(NAMES))}
        order = torch.randperm(len(Y)) if self.flaw == "split" else torch.arange(len(Y))
        self.samples = [{"x": self.x[i], "label": ids[NAMES[Y[i]]]} for i in order]

    def train_dataloader(self):
        return DataLoader(self.samples, 32)

    def val_dataloader(self):
        return DataLoader(self.samples, 32, shuffle=self.flaw == "shuffle")

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return {**batch, "x": batch["x"] / 2}


class Model(Classifier):
    def training_step(self, batch, batch_idx):
        return super().training_step([batch["x"], batch["label"]], batch_idx)

    def validation_step(self, batch, batch_idx):
        assert self.trainer.datamodule.classes == 8
        super().validation_step([batch["x"], batch["label"]], batch_idx)


@pytest.mark.parametrize(
    ("flaw", "verdict", "paths", "advice"),
    [
        ("", "pass", [], ""),
        ("set", "fail", ['batch["label"]'], "sorted("),
        ("split", "fail", ['batch["x"]'], "fixed generator"),
        ("shuffle", "unverified", ['batch["x"]'], "deterministic"),
    ],
)
def test_a_rebuilt_datamodule_names_the_field_that_differs(flaw, verdict, paths, advice, accelerator):
    guard = DeviceGuard(rebuild_data=True)
    make_trainer(guard, **accelerator).fit(Model(), datamodule=Trees(X, flaw))
    (report,) = guard.reports
    assert (report.verdict, [finding.path for finding in problems(report.findings)]) == (verdict, paths), report
    assert advice in str(report)


def test_replaying_batches_alone_cannot_see_the_data():
    guard = DeviceGuard()
    make_trainer(guard).fit(Model(), datamodule=Trees(X, "set"))
    assert guard.reports[0].verdict == "pass"


def test_without_a_datamodule_it_does_not_claim_to_have_checked():
    guard = DeviceGuard(rebuild_data=True)
    make_trainer(guard).fit(Classifier(), loader(), loader())
    assert guard.reports[0].verdict == "unverified"
    assert "needs a LightningDataModule" in str(guard.reports[0])


class Scaled(Trees):
    """Its statistics are fitted by the training script, so a rebuilt one lacks them."""

    mean = 0.0

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return {**batch, "x": batch["x"] - self.mean}


class SavedScaled(Scaled):
    def state_dict(self):
        return {"mean": self.mean}

    def load_state_dict(self, state):
        self.mean = state["mean"]


def test_the_fix_for_fitted_statistics_works():
    def check(data):
        data.mean = 0.5
        make_trainer(guard := DeviceGuard(rebuild_data=True)).fit(Model(), datamodule=data)
        return guard.reports[0]

    assert "from the DataModule's state_dict and apply them in its load_state_dict" in str(check(Scaled(X)))
    assert check(SavedScaled(X)).verdict == "pass"
