"""The verdict on ModelCheckpoint's best and last files."""

import os
import shutil
from pathlib import Path

import fsspec
import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint, ModelPruning
from lightning.pytorch.plugins.io import AsyncCheckpointIO
from torch import nn
from torch.nn.functional import cross_entropy

from lightning_devguard import DeviceGuard
from lightning_devguard.parity.worker_process import Worker
from lightning_devguard.tools import cli
from tests.files.samples import flip
from tests.toys import Classifier, loader, make_trainer, problems


class Scored(Classifier):
    """Its best epoch is the second."""

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", cross_entropy(self(batch[0]), batch[1]))
        self.log("rank", float(abs(self.current_epoch - 1)))


def fit(model, *callbacks, guard=None, max_epochs=4, **options):
    guard = guard or DeviceGuard("guard")
    trainer = make_trainer(*callbacks, guard, max_epochs=max_epochs, enable_checkpointing=True, **options)
    trainer.fit(model, loader(), loader())
    return guard


def errors(report):
    return [(finding.kind, finding.path) for finding in problems(report.findings)]


@pytest.fixture
def replays(monkeypatch):
    """The names of the files that the worker has replayed."""
    names, ask = [], Worker.ask

    def noting(worker, request, timeout_s):
        result = ask(worker, request, timeout_s)
        names.extend([os.path.basename(request.checkpoint)] * bool(result.batches))
        return result

    monkeypatch.setattr(Worker, "ask", noting)
    return names


@pytest.mark.parametrize("options", [{}, {"save_weights_only": True}, {"save_last": "link"}], ids=str)
def test_the_best_and_the_last_file_pass_without_a_second_replay(options, replays, capsys):
    best = ModelCheckpoint("mine", "best", monitor="rank", **{"save_last": True} | options)
    guard = fit(Scored(), best)
    report = guard.report_for("mine/best.ckpt")
    assert (report.verdict, report.epoch, os.path.abspath(report.checkpoint)) == ("pass", 1, best.best_model_path)
    assert report.metrics == guard.reports[1].metrics
    assert guard.report_for(Path("mine/last.ckpt")).verdict == "pass"
    assert [report.epoch for report in guard.reports] == [0, 1, 2, 3]
    assert len(replays) == 4
    assert f"ModelCheckpoint's best file: {best.best_model_path}: pass" in capsys.readouterr().err
    assert sorted(os.listdir("mine")) == ["best.ckpt", "last.ckpt"]
    assert guard.findings == []


def test_verify_repeats_the_check_of_a_best_file_whose_epoch_was_pruned(capsys):
    fit(Scored(), ModelCheckpoint("run/checkpoints", "best", monitor="rank"), guard=DeviceGuard("run/portable"))
    assert not Path("run/portable/epoch=1-step=8.ckpt").exists()
    assert cli.main(["verify", "run/checkpoints/best.ckpt"]) == 0
    assert "(epoch 1, step 8): pass" in capsys.readouterr().out
    Path("a/b/c").mkdir(parents=True)
    shutil.copy("run/checkpoints/best.ckpt", "a/b/c/shipped.ckpt")
    os.chdir("a/b/c")
    assert cli.main(["verify", "shipped.ckpt"]) == 2
    assert "--dir" in capsys.readouterr().err
    assert cli.main(["verify", "shipped.ckpt", "--dir", "../../../run/portable"]) == 0


def test_a_file_that_equals_a_kept_portable_one_shares_its_sidecar():
    best = ModelCheckpoint("mine")
    fit(Scored(), best, max_epochs=1)
    assert [path.name for path in Path("guard").glob("*.parity")] == ["epoch=0-step=4.ckpt.parity"]
    assert cli.main(["verify", best.best_model_path]) == 0


def test_a_file_between_two_portable_ones_is_replayed(replays):
    guard = fit(Scored(), ModelCheckpoint("mine", "best", monitor="rank"), guard=DeviceGuard(every_n_epochs=4))
    assert replays == ["epoch=3-step=16.ckpt", "best.ckpt"]
    assert guard.report_for("mine/best.ckpt").metrics["parity/val_loss/gap"] == 0


@pytest.mark.parametrize(("weights_only", "verdict"), [(True, "fail"), (False, "pass")])
def test_weight_averaging(weights_only, verdict):
    best = ModelCheckpoint("mine", "best", monitor="val_loss", save_weights_only=weights_only)
    guard = fit(Scored(), best, pl.callbacks.EMAWeightAveraging(decay=0.9))
    assert guard.reports[-1].verdict == "pass"
    assert guard.report_for("mine/best.ckpt").verdict == verdict
    if weights_only:
        (error,) = problems(guard.findings)
        assert error.kind == "validated-not-saved"
        assert best.best_model_path in error.message
        assert "drop save_weights_only=True" in error.fix


class Merging(nn.Linear):
    merged = False

    def __init__(self):
        super().__init__(16, 8)
        self.update = nn.Parameter(torch.zeros(8, 16))

    def train(self, mode=True):
        if mode == self.merged:
            self.weight.data += (-1 if mode else 1) * self.update.data
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + (0 if self.merged else x @ self.update.T)


class Merged(Scored):
    def __init__(self):
        super().__init__()
        self.head = Merging()

    def on_validation_model_train(self):
        self.train()


class UnmergedInTime(Merged):
    def on_validation_epoch_end(self):
        self.head.train()


def test_a_layer_that_is_saved_while_merged_stops_the_fit_and_the_fix_works():
    def run(model):
        best = ModelCheckpoint("mine", type(model).__name__, monitor="val_loss")
        return fit(model, best, guard=DeviceGuard(on_divergence="raise"), val_check_interval=0.5, max_epochs=2)

    with pytest.raises(RuntimeError, match=r"Merged.ckpt: head.weight was saved as eval"):
        run(Merged())
    assert run(UnmergedInTime()).report_for("mine/UnmergedInTime.ckpt").verdict == "pass"


def test_a_score_from_an_earlier_step_and_its_fix():
    stale = ModelCheckpoint("mine", "stale", monitor="val_loss", every_n_train_steps=3)
    fixed = ModelCheckpoint("mine", "fixed", monitor="val_loss", save_on_train_epoch_end=False)
    guard = fit(Scored(), stale, fixed, val_check_interval=2, max_steps=3)
    assert errors(guard.report_for("mine/stale.ckpt")) == [("stale-score", "val_loss")]
    assert "measured at step 2, and the file was saved at step 3" in str(guard.findings[-1])
    assert guard.report_for("mine/fixed.ckpt").verdict == "pass"
    assert cli.main(["verify", "mine/stale.ckpt"]) == 1


def test_a_score_from_before_pruning():
    best = ModelCheckpoint("mine", "best", monitor="val_loss")
    guard = fit(
        Scored(), best, ModelPruning("l1_unstructured", amount=0.5, use_lottery_ticket_hypothesis=False), max_epochs=1
    )
    assert errors(guard.report_for("mine/best.ckpt")) == [("stale-score", "val_loss")]


class LogsInTraining(Scored):
    def training_step(self, batch, batch_idx):
        self.log("loss", loss := super().training_step(batch, batch_idx))
        return loss


@pytest.mark.parametrize("monitor", ["loss", "step", None])
def test_saving_by_steps_without_a_validation_score_is_healthy(monitor):
    best = ModelCheckpoint("mine", monitor=monitor, every_n_train_steps=3, save_last=True)
    guard = fit(LogsInTraining(), best, max_epochs=2)
    assert [guard.report_for(path).verdict for path in (best.best_model_path, best.last_model_path)] == ["pass"] * 2
    assert guard.findings == []


def test_an_async_writer():
    guard = fit(Scored(), ModelCheckpoint("mine", "best", monitor="rank"), plugins=[AsyncCheckpointIO()])
    assert guard.report_for("mine/best.ckpt").verdict == "pass"


def test_remote_folders(tmp_path):
    root = f"memory://{tmp_path.name}"
    best = ModelCheckpoint(f"{root}/checkpoints", "best", monitor="rank")
    guard = fit(Scored(), best, guard=DeviceGuard(f"{root}/portable"))
    assert guard.report_for(best.best_model_path).verdict == "pass"
    assert DeviceGuard().report_for(best.best_model_path).verdict == "pass"
    assert len(fsspec.filesystem("memory").ls(f"{root}/checkpoints")) == 1


@pytest.mark.parametrize(("spoil", "cause"), [(os.remove, "does not exist"), (flip, "damaged")])
def test_a_file_that_is_gone_or_damaged_by_the_end_is_unverified(spoil, cause, capsys):
    class Spoiler(Callback):
        def on_train_end(self, trainer, module):
            spoil("mine/best.ckpt")

    guard = fit(Scored(), ModelCheckpoint("mine", "best", monitor="rank"), Spoiler())
    (warning,) = problems(guard.findings)
    assert (warning.kind, cause in warning.message) == ("unverified", True)
    assert "best.ckpt: unverified" in capsys.readouterr().err
    assert getattr(guard.report_for("mine/best.ckpt"), "verdict", None) != "pass"


def test_a_file_that_has_changed_or_was_never_checked_has_no_report():
    best = ModelCheckpoint("mine", monitor="rank", save_top_k=2)
    guard = fit(Scored(), best)
    assert guard.report_for(best.kth_best_model_path) is None
    assert guard.report_for("absent.ckpt") is None
    assert guard.report_for("mine") is None
    flip(best.best_model_path)
    assert guard.report_for(best.best_model_path) is None


def test_a_best_file_from_before_a_resume_keeps_its_verdict(capsys):
    fit(Scored(), ModelCheckpoint("mine", "best", monitor="rank"), max_epochs=3)
    capsys.readouterr()
    best, guard = ModelCheckpoint("mine", "best", monitor="rank"), DeviceGuard("guard", on_unverified="raise")
    trainer = make_trainer(best, guard, max_epochs=4, enable_checkpointing=True)
    trainer.fit(Scored(), loader(), loader(), ckpt_path="guard/epoch=2-step=12.ckpt")
    assert "best.ckpt: pass" in capsys.readouterr().err


def test_on_a_device(accelerator):
    guard = fit(Scored(), ModelCheckpoint("mine", "best", monitor="rank"), **accelerator)
    assert guard.report_for("mine/best.ckpt").verdict == "pass"
