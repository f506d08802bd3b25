import math
import os
import shutil
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

from lightning_devguard import DeviceGuard, latest_checkpoint
from lightning_devguard.findings import FindingError
from tests.save.savers import epochs, fail_for, listing, of_kind
from tests.toys import Classifier, loader, make_trainer, problems


class Scripted(Classifier):
    """Each validation logs the score that is given for its step. An epoch has four steps."""

    def __init__(self, scores):
        super().__init__()
        self.save_hyperparameters()

    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        # The sanity check gets a score that nothing could beat.
        score = -100.0 if self.trainer.sanity_checking else self.hparams.scores[self.global_step]
        if score is not None:
            self.log("score", float(score))


def each_epoch(*scores):
    return {4 * (epoch + 1): score for epoch, score in enumerate(scores)}


def fit(model, *callbacks, guard=None, ckpt_path=None, **options):
    if not isinstance(guard, DeviceGuard):
        guard = DeviceGuard(
            **{"dirpath": "out", "monitor": "score", "keep_last": 1, "parity_batches": 0} | (guard or {})
        )
    options = {"max_epochs": max(model.hparams.scores) // 4, "limit_val_batches": 1} | options
    make_trainer(guard, *callbacks, **options).fit(model, loader(), loader(), ckpt_path=ckpt_path)
    return guard


def step_of(path):
    return torch.load(path)["global_step"]


@pytest.mark.parametrize(
    ("scores", "mode", "kept"),
    [
        ((3, 1, 2, 4), "min", [1, 3]),
        ((3, 1, 5, 4), "max", [2, 3]),
        ((2, 1, 1, 1), "min", [1, 3]),
        ((math.nan, 2, math.nan, 3), "min", [1, 3]),
        ((math.inf, 2, 1), "min", [2]),
        ((2, None, None, 3), "min", [0, 3]),
    ],
    ids=["min", "max", "tie", "nan", "last", "logged-now-and-then"],
)
def test_the_best_file_stays_beside_the_last(scores, mode, kept):
    guard = fit(Scripted(each_epoch(*scores)), guard={"mode": mode})
    assert epochs(listing()) == kept
    assert guard.best_model_path == os.path.abspath(f"out/{listing()[0]}")
    assert not problems(guard.findings)


@pytest.mark.parametrize(
    ("scores", "every_n_epochs", "options"),
    [
        ({2: 3, 4: 2, 6: 1, 8: 4}, 1, {"val_check_interval": 0.5}),
        ({3: 3, 6: 1, 9: 2, 12: 4}, 1, {"val_check_interval": 3, "check_val_every_n_epoch": None}),
        ({8: 1, 16: 2, 20: 0}, 1, {"check_val_every_n_epoch": 2}),
        (each_epoch(0, 2, 1, 3), 2, {}),
        ({6: 1, 8: 2, 2: 0, 4: 0}, 2, {"val_check_interval": 2}),
        ({3: 2, 6: 1, 9: 3, 12: 4}, 1, {"val_check_interval": 3, "check_val_every_n_epoch": None, "max_steps": 11}),
    ],
    ids=["inside", "by-steps", "every-other", "saves-every-other", "both", "max-steps"],
)
def test_it_is_the_file_that_model_checkpoint_chooses(scores, every_n_epochs, options):
    stock = ModelCheckpoint("stock", monitor="score", every_n_epochs=every_n_epochs)
    guard = fit(Scripted(scores), stock, guard={"every_n_epochs": every_n_epochs}, enable_checkpointing=True, **options)
    ours, theirs = torch.load(guard.best_model_path), torch.load(stock.best_model_path)
    assert ours["global_step"] == theirs["global_step"]
    torch.testing.assert_close(ours["state_dict"], theirs["state_dict"], rtol=0, atol=0)
    assert not problems(guard.findings)


def test_a_save_between_validations_does_not_inherit_the_score():
    guard = fit(Scripted(each_epoch(2, 1, 3)), guard={"every_n_epochs": 0, "every_n_train_steps": 3})
    assert step_of(guard.best_model_path) == 8


class ScoredInTraining(Scripted):
    def training_step(self, batch, batch_idx):
        self.log("train", float(self.hparams.scores[4 * self.current_epoch + 4]), on_step=True, on_epoch=True)
        return super().training_step(batch, batch_idx)

    def validation_step(self, batch, batch_idx):
        pass


@pytest.mark.parametrize("options", [{"limit_val_batches": 0}, {}, {"val_check_interval": 2}])
def test_a_value_that_training_logs_serves_too(options):
    guard = fit(ScoredInTraining(each_epoch(2, 1, 3)), guard={"monitor": "train_epoch"}, **options)
    assert step_of(guard.best_model_path) == 8


@pytest.mark.parametrize(("options", "step"), [({}, 4), ({"val_check_interval": 2}, 2)])
def test_a_name_that_nothing_logs_stops_the_fit_early_and_loses_nothing(options, step):
    with pytest.raises(FindingError, match=r"monitor='scroe'.*The logged names are 'score', 'val_acc'"):
        fit(Scripted({2: 1, 4: 1, 8: 1}), guard={"monitor": "scroe"}, **options)
    assert step_of(latest_checkpoint("out")) == step


@pytest.mark.parametrize(
    ("scores", "options", "cause"),
    [(each_epoch(math.nan), {}, "score was NaN"), ({4: 1}, {"check_val_every_n_epoch": 2}, "ended before anything")],
)
def test_a_fit_without_a_best_file_says_why(scores, options, cause):
    guard = fit(Scripted(scores), **options)
    assert guard.best_model_path == ""
    assert cause in str(*of_kind(guard, "no-best-file"))


def test_a_hook_reads_a_path_that_exists():
    guard, seen = DeviceGuard("out", monitor="score", parity_batches=0), []

    def look(*_):
        seen.append(guard.best_model_path and step_of(guard.best_model_path))

    fit(Scripted(each_epoch(2, 3, 1)), LambdaCallback(on_train_epoch_start=look, on_train_end=look), guard=guard)
    assert seen == ["", 4, 4, 12]


def test_a_better_file_that_cannot_be_written_does_not_cost_the_best(monkeypatch):
    fail_for(monkeypatch, 1, 28)
    guard = fit(Scripted(each_epoch(2, 1, 3)))
    assert step_of(guard.best_model_path) == 4


def test_weights_that_an_end_hook_changes_are_named():
    def shrink(trainer, model):
        model.head.weight.data.mul_(0.5)

    guard = fit(Scripted(each_epoch(1)), LambdaCallback(on_train_epoch_end=shrink))
    assert "a hook changed head.weight between" in str(*of_kind(guard, "stale-score"))


def test_a_guard_that_serves_a_new_run_starts_afresh_and_one_that_goes_on_does_not():
    guard = fit(Scripted(each_epoch(1, 2)))
    model = Scripted(each_epoch(6, 5, 7))
    fit(model, guard=guard, max_epochs=2)
    assert step_of(guard.best_model_path) == 8
    model.trainer.fit_loop.max_epochs = 3
    model.trainer.fit(model, loader(), loader())
    model.trainer.validate(model, loader(), verbose=False)
    assert step_of(guard.best_model_path) == 8


SCORES = each_epoch(3, 1, 4, 2, 5)


@pytest.mark.parametrize("second", ["out", "moved"])
def test_the_best_file_outlasts_resumes(second):
    fit(Scripted(SCORES), max_epochs=3)
    os.rename("out", second)
    for max_epochs in (4, 5, 5):
        resumed = latest_checkpoint(second)
        guard = fit(Scripted(SCORES), guard={"dirpath": second}, ckpt_path=resumed, max_epochs=max_epochs)
        assert guard.best_model_path == os.path.abspath(f"{second}/epoch=1-step=8.ckpt")
        assert not problems(guard.findings)


def test_it_is_found_in_an_earlier_jobs_version_folder():
    for max_epochs in (3, 4, 5):
        options = {"logger": CSVLogger("logs"), "ckpt_path": latest_checkpoint("logs"), "max_epochs": max_epochs}
        guard = fit(Scripted(SCORES), guard={"dirpath": None}, **options)
    assert guard.best_model_path == os.path.abspath("logs/lightning_logs/version_0/portable/epoch=1-step=8.ckpt")


def test_it_is_found_behind_a_url(tmp_path):
    folder = f"memory://{tmp_path}/out"
    first = fit(Scripted(SCORES), guard={"dirpath": folder}, max_epochs=3)
    second = fit(Scripted(SCORES), guard={"dirpath": folder}, ckpt_path=latest_checkpoint(folder))
    assert second.best_model_path == first.best_model_path == f"{folder}/epoch=1-step=8.ckpt"


def test_a_resumed_run_may_do_better_and_deletes_nothing_of_the_first():
    scores = each_epoch(2, 3, 1, 4)
    fit(Scripted(scores), max_epochs=2)
    assert step_of(fit(Scripted(scores), ckpt_path=latest_checkpoint("out")).best_model_path) == 12
    assert epochs(listing()) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    "lose",
    [
        os.remove,
        lambda path: Path(path).write_bytes(b"cut"),
        lambda path: shutil.copy("out/epoch=2-step=12.ckpt", path),
    ],
    ids=["deleted", "damaged", "replaced"],
)
def test_a_best_file_that_is_gone_is_named_and_the_search_begins_again(lose):
    lose(fit(Scripted(SCORES), max_epochs=3).best_model_path)
    guard = fit(Scripted(SCORES), ckpt_path="out/epoch=2-step=12.ckpt")
    assert "in epoch 1, at step 8 (score 1)" in str(*of_kind(guard, "best-file-missing"))
    assert step_of(guard.best_model_path) == 16


def test_another_mode_begins_the_search_again():
    fit(Scripted(each_epoch(1, 9)))
    guard = fit(Scripted(each_epoch(1, 9, 0)), guard={"mode": "max"}, ckpt_path=latest_checkpoint("out"))
    assert step_of(guard.best_model_path) == 12
    assert "mode='min', and this one has monitor='score', mode='max'" in str(*of_kind(guard, "monitor-changed"))


def test_the_best_file_is_checked():
    guard = fit(Scripted(each_epoch(2, 1, 3, 4)), guard={"monitor": "val_acc", "mode": "min", "parity_batches": 1})
    assert step_of(guard.best_model_path) == 4
    assert guard.report_for(guard.best_model_path).verdict == "pass"


class DiffersByRank(Scripted):
    def validation_step(self, batch, batch_idx):
        score = float(self.hparams.scores.get(self.global_step, 0))
        self.log("score", -score if self.global_rank else score)

    def teardown(self, stage):
        Path(f"rank-{self.global_rank}").write_text(self.trainer.callbacks[0].best_model_path)


def test_every_process_learns_rank_zeros_best_file():
    model = DiffersByRank({1: 3, 2: 2, 3: 1, 4: 4})
    guard = fit(model, max_epochs=2, val_check_interval=1, strategy="ddp_fork", devices=2)
    assert step_of(guard.best_model_path) == 3
    assert Path("rank-0").read_text() == Path("rank-1").read_text() == guard.best_model_path
