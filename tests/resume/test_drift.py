import os
from collections import Counter

import lightning.pytorch as pl
import pytest
import torch
from torch.optim.lr_scheduler import OneCycleLR

from tests.resume.runs import Noisy, batches, cosine, fit, found, portable, stock
from tests.toys import make_trainer, problems


@pytest.fixture(params=["portable", "stock"])
def train(request):
    """Train for one epoch and return the file, which is ours or stock."""

    def first_epoch(model, **options):
        if request.param == "stock":
            return stock(model, **options)
        fit(model, "first", **options)
        return portable(0, "first")

    return first_epoch


def small_batches():
    return batches(batch_size=4)


def test_another_batch_size_gets_the_accumulation_that_keeps_the_schedule(train, capsys):
    path = train(Noisy())
    (finding,) = problems(fit(Noisy(small_batches), ckpt_path=path, max_epochs=2).findings)
    assert finding.kind == "steps-per-epoch-changed"
    assert "An epoch had 4 optimizer steps and now has 8." in finding.message
    assert "accumulate_grad_batches=2" in finding.fix
    printed = capsys.readouterr().err
    assert printed.count("DeviceGuard: resuming") == printed.count(finding.message) == 1
    mended = fit(Noisy(small_batches), "mended", path, max_epochs=2, accumulate_grad_batches=2)
    assert problems(mended.findings) == []
    assert found(mended, "batches-regrouped")


def test_another_batch_size_in_epochs_of_fixed_length():
    fit(Noisy(), limit_train_batches=2)
    guard = fit(Noisy(small_batches), "again", portable(0), max_epochs=2, limit_train_batches=2)
    assert [f.message for f in problems(guard.findings)] == ["An optimizer step took 8 samples and now takes 4."]


def test_a_schedule_that_will_run_out_is_announced_before_it_raises(train, capsys):
    def one_cycle(optimizer, model):
        return {"scheduler": OneCycleLR(optimizer, 0.1, model.trainer.estimated_stepping_batches), "interval": "step"}

    path = train(Noisy(schedule=one_cycle))
    with pytest.raises(ValueError, match="Tried to step"):
        fit(Noisy(schedule=one_cycle), ckpt_path=path, max_epochs=2)
    assert "OneCycleLR keeps the file's total_steps=4, not the 8" in capsys.readouterr().err


def test_a_new_learning_rate_that_the_file_overrides(train):
    path = train(Noisy(schedule=cosine), max_steps=4)
    guard = fit(Noisy(schedule=cosine, lr=0.01), ckpt_path=path, max_epochs=2)
    findings = {finding.path: finding.message for finding in guard.findings}
    assert findings["optimizers[0].lr"] == "Adam keeps the file's initial rate 0.02, not your 0.01."


@pytest.mark.parametrize(("then", "now"), [("32-true", "bf16-true"), ("64-true", "32-true"), ("bf16-true", "64-true")])
def test_another_precision(train, then, now):
    guard = fit(Noisy(), ckpt_path=train(Noisy(), precision=then), max_epochs=2, precision=now)
    (finding,) = problems(guard.findings)
    assert f"is now {now}. The weights and the optimizer's state are cast from" in finding.message
    assert f'precision="{then}"' in finding.fix


def test_a_gradient_scaler_that_only_the_file_has(train):
    def scaled():
        return [pl.plugins.MixedPrecision("16-mixed", "cpu", scaler=torch.amp.GradScaler("cpu"))]

    path = train(Noisy(), plugins=scaled())
    assert problems(fit(Noisy(), "same", path, max_epochs=2, plugins=scaled()).findings) == []
    (finding,) = problems(fit(Noisy(), "plain", path, max_epochs=2).findings)
    assert finding.message == "Precision was 16-mixed and is now 32-true."


def test_a_gradient_scaler_that_the_file_lacks(train):
    plugin = pl.plugins.MixedPrecision("16-mixed", "cpu", scaler=torch.amp.GradScaler("cpu"))
    (finding,) = problems(fit(Noisy(), ckpt_path=train(Noisy()), max_epochs=2, plugins=[plugin]).findings)
    assert "is now 16-mixed" in finding.message


def in_order():
    return batches(shuffle=False, batch_size=4)


@pytest.mark.parametrize("done", [2, 4, 7])
@pytest.mark.needs("lightning", "2.5")
def test_a_stock_file_from_inside_an_epoch_says_how_many_batches_repeat(done):
    before, after = Noisy(in_order), Noisy(in_order)
    saver = pl.callbacks.ModelCheckpoint(".", "inside", every_n_train_steps=done)
    make_trainer(saver, max_steps=done, enable_checkpointing=True).fit(before)
    guard = fit(after, "again", "inside.ckpt")
    seen = Counter(map(tuple, before.seen + after.seen))
    twice, never = sum(count == 2 for count in seen.values()), 8 - len(seen)
    (finding,) = problems(guard.findings)
    assert f"inside epoch 0, after {done} of 8 batches" in finding.message
    assert f"so {twice} batches repeat and {never} batches are never seen" in finding.message


def test_the_rest_of_an_epoch_that_lightning_skips():
    model = Noisy(in_order)
    guard = fit(model, ckpt_path=stock(Noisy(in_order), max_steps=3), max_epochs=2)
    assert len(model.seen) == 8
    assert "The other 5 are skipped" in found(guard, "mid-epoch-resume")[0].message


class Scored(Noisy):
    def on_train_epoch_end(self):
        self.log("score", [0.5, 0.9, 0.6][self.current_epoch])


def scored_job(folder, epochs, ckpt_path=None, callbacks=()):
    best = pl.callbacks.ModelCheckpoint(folder, "best", "score", mode="max", enable_version_counter=False)
    return fit(Scored(), "run", ckpt_path, (best, *callbacks), max_epochs=epochs, enable_checkpointing=True)


@pytest.mark.filterwarnings("ignore:The dirpath has changed", "ignore:Checkpoint directory")
def test_a_moved_folder_names_the_forgotten_score_before_the_file_is_replaced(capsys):
    class Witness(pl.Callback):
        printed = ""

        def on_train_batch_start(self, *_):
            self.printed += capsys.readouterr().err
            self.epoch = torch.load("moved/best.ckpt")["epoch"]

    scored_job("home", 2)
    assert problems(scored_job("home", 3, "home/best.ckpt").findings) == []
    (note,) = found(scored_job("next-version", 3, "home/best.ckpt"), "best-score-forgotten")
    assert note.severity == "note"
    os.rename("home", "moved")
    capsys.readouterr()
    (finding,) = problems(scored_job("moved", 3, "moved/best.ckpt", [witness := Witness()]).findings)
    assert finding.path == "score"
    assert "forgets its best score of 0.9" in witness.printed
    assert f"can replace {os.path.abspath('moved/best.ckpt')}" in witness.printed
    assert witness.epoch == 1
