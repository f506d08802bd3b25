"""`validate` and `test` check the file that they are given, whoever wrote it."""

import os

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch import nn

from benchmarks.parity.faults import Branch
from lightning_devguard import DeviceGuard
from lightning_devguard.parity.worker_process import Worker
from lightning_devguard.tools import cli
from tests.files.samples import flip
from tests.parity.test_model_checkpoints import Merged, errors
from tests.toys import Classifier, loader, make_trainer, problems


class Healthy(Classifier):
    def test_step(self, batch, batch_idx):
        self.log("test_acc", (self(batch[0]).argmax(1) == batch[1]).float().mean())

    def on_test_epoch_end(self):
        self.finished = True


class Projects(Healthy):
    def __init__(self):
        super().__init__()
        self.projection = torch.randn(16, 16)

    def forward(self, x):
        return self.head(x @ self.projection)


class Fitted(Healthy):
    sign = 1.0

    def on_train_start(self):
        self.sign = -1.0

    def forward(self, x):
        return self.head(self.sign * x)


def stock_file(model, **options):
    best = ModelCheckpoint(".", "stock", **options)
    make_trainer(best, enable_checkpointing=True, max_epochs=2).fit(model, loader(), loader())
    return best.best_model_path


def evaluate(model, path, call="validate", guard=None, **options):
    guard = guard or DeviceGuard()
    getattr(make_trainer(guard, **options), call)(model, loader(), ckpt_path=path, verbose=False)
    return guard


@pytest.mark.parametrize("weights_only", [False, True])
@pytest.mark.parametrize(("call", "metric"), [("validate", "val_acc"), ("test", "test_acc")])
def test_a_stock_file_gets_a_report_and_curves(call, metric, weights_only, capsys):
    path, logger = stock_file(Healthy(), save_weights_only=weights_only), CSVLogger("logs")
    guard = evaluate(Healthy(), path, call, logger=logger)
    (report,) = guard.reports
    assert (report.verdict, report.epoch, report.step, guard.findings) == ("pass", 1, 8, [])
    assert guard.report_for(path) == report
    assert report.metrics[f"parity/{metric}/live"] == report.metrics[f"parity/{metric}/cpu_reload"] > 0.5
    with open(f"{logger.log_dir}/metrics.csv") as rows:
        assert f"parity/{metric}/cpu_reload" in rows.readline()
    said = [line for line in capsys.readouterr().err.splitlines() if "DeviceGuard" in line]
    assert said == [f"DeviceGuard: the CPU reload of {path}: {report.headline()}."]
    assert cli.main(["verify", path]) == 0


@pytest.mark.parametrize("call", ["validate", "test"])
def test_the_cause_of_a_collapse_is_named_and_raises(call):
    path = stock_file(Projects())
    assert errors(evaluate(Projects(), path, call).report_for(path)) == [("random-state", "projection")]
    with pytest.raises(RuntimeError, match="projection"):
        evaluate(Projects(), path, call, DeviceGuard(on_divergence="raise"))


def test_state_that_both_sides_have_lost_shows_in_the_recorded_score(capsys):
    path = stock_file(trained := Fitted(), monitor="val_acc", mode="max")
    assert [finding.kind for finding in evaluate(Fitted(), path).findings] == ["worse-than-recorded"]
    assert "and the file records" in capsys.readouterr().err
    assert errors(evaluate(trained, path).report_for(path)) == [("unsaved-state", "sign")]


def test_a_file_that_this_guard_has_checked_costs_nothing_more(monkeypatch, capsys):
    guard, model = DeviceGuard(), Healthy()
    (trainer := make_trainer(guard, enable_checkpointing=True)).fit(model, loader(), loader())
    monkeypatch.setattr(Worker, "ask", None)
    capsys.readouterr()
    trainer.test(dataloaders=loader(), ckpt_path="best", verbose=False)
    trainer.validate(model, loader(), ckpt_path=guard.reports[0].checkpoint, verbose=False)
    assert capsys.readouterr().err.count(": pass") == 2
    assert (len(guard.reports), guard.findings) == (1, [])


def test_without_a_file_nothing_is_checked_or_written():
    guard = evaluate(Healthy(), None, guard=DeviceGuard(on_unverified="raise"))
    assert (guard.reports, os.listdir()) == ([], [])


def test_another_runs_portable_file():
    make_trainer(first := DeviceGuard()).fit(Healthy(), loader(), loader())
    assert evaluate(Healthy(), first.reports[0].checkpoint).reports[0].verdict == "pass"


@pytest.mark.parametrize("precision", ["bf16-true", "bf16-mixed", "64-true"])
def test_another_precision_than_the_files(precision):
    guard = evaluate(Healthy(), stock_file(Healthy()), precision=precision)
    assert (guard.reports[0].verdict, problems(guard.findings)) == ("pass", [])


def test_layers_that_merge_for_the_evaluation():
    assert evaluate(Merged(), stock_file(Merged(), save_on_train_epoch_end=True)).reports[0].verdict == "pass"


def test_missing_damaged_and_foreign_files_never_pass():
    with pytest.raises(FileNotFoundError):
        evaluate(Healthy(), "absent.ckpt")

    class Lenient(Healthy):
        def __init__(self):
            super().__init__()
            self.strict_loading, self.head = False, nn.Sequential(nn.Linear(16, 8))

    path = stock_file(Healthy(), save_weights_only=True)
    assert errors(evaluate(Lenient(), path).reports[0]) == [("key-missing", "head.0.weight")]
    guard = evaluate(Healthy(), path)
    flip(path)
    with pytest.raises(Exception, match="ckpt is damaged"):
        evaluate(Healthy(), path, guard=guard)
    assert guard.report_for(path) is None


def test_a_folder_that_cannot_be_written_costs_only_the_stored_report():
    guard = evaluate(Healthy(), path := stock_file(Healthy()), guard=DeviceGuard(f"{path}/below"))
    assert ([finding.kind for finding in guard.findings], guard.reports[0].verdict) == (["report-not-stored"], "pass")


class Branches(Healthy):
    def __init__(self):
        super().__init__()
        self.head = nn.Sequential(nn.Linear(16, 8), Branch())


@pytest.mark.parametrize(("model", "found"), [(Healthy, []), (Branches, [("device-divergence", "head.1")])])
def test_layers_are_compared_on_the_device(model, found, accelerator):
    (report,) = evaluate(model(), stock_file(model()), "test", **accelerator).reports
    assert (errors(report), report.verdict) == (found, "fail" if found else "pass")
