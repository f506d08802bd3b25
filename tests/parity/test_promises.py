"""The guard never changes a run, and its worker never touches the user's files."""

import contextlib
import gc
import os
import random
import sys
import tempfile
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.testing import assert_close

from benchmarks.parity import controls
from benchmarks.parity.models import Base, loaders
from lightning_devguard import DeviceGuard
from lightning_devguard.parity.record.dropped_writes import redirect_writes
from tests.toys import Classifier, loader, make_trainer, problems


class NeverReset(controls.Carried):
    on_validation_epoch_start = Base.on_validation_epoch_start


class Observed(Base):
    def make_neck(self):
        return torch.ao.quantization.FakeQuantize()


class EveryStream(nn.Module):
    def __init__(self):
        super().__init__()
        self.own = torch.Generator().manual_seed(1)
        self.calls = []
        self.count = lambda: self.calls.append(1)

    def forward(self, x):
        self.count()
        noise = random.random() + np.random.rand() + torch.rand(1).item() + torch.rand(1, generator=self.own).item()
        return x + 0.1 * torch.randn_like(x) * noise + 1e-3 * len(self.calls)


class Streams(Base):
    def make_neck(self):
        return EveryStream()


class Renorms(Base):
    def forward(self, x):
        self.head.weight.data.mul_(0.999)
        return super().forward(x)


def seeded_run(model_class, arch, callbacks, **options):
    pl.seed_everything(0, verbose=False)
    model, trainer = model_class(arch), make_trainer(*callbacks, max_epochs=3, **options)
    trainer.fit(model, *loaders())
    streams = torch.rand(1).item(), random.random(), np.random.rand()
    return model.state_dict(), dict(trainer.callback_metrics), streams


@pytest.mark.parametrize(
    ("model_class", "arch"),
    [
        (NeverReset, "lstm"),
        (controls.Quantised, "cnn"),
        (Streams, "mlp"),
        (Renorms, "mlp"),
        (controls.Metrics, "transformer"),
    ],
)
def test_a_seeded_run_is_bit_identical(model_class, arch, accelerator):
    guard = DeviceGuard()
    guarded, stock = (
        seeded_run(model_class, arch, [guard], **accelerator),
        seeded_run(model_class, arch, [], **accelerator),
    )
    assert_close(guarded, stock, atol=0, rtol=0)
    assert len(guard.reports) == 3
    assert "unverified" not in [report.verdict for report in guard.reports], guard.reports[-1]


@pytest.mark.parametrize(("model_class", "precision"), [(Observed, "32-true"), (Base, "bf16-mixed")])
def test_torchs_own_observer_and_the_fused_transformer_path_are_left_alone(model_class, precision):
    guard = DeviceGuard()
    guarded = seeded_run(model_class, "transformer", [guard], precision=precision)
    assert_close(guarded, seeded_run(model_class, "transformer", [], precision=precision), atol=0, rtol=0)
    assert [report.verdict for report in guard.reports] == ["pass"] * 3, guard.reports[-1]


class Writer(Classifier):
    def __init__(self, folder):
        super().__init__()
        self.save_hyperparameters()
        self.folder = Path(folder)
        self.note("constructor")
        self.head.register_forward_hook(lambda *args: self.note("layer hook"))

    def note(self, what):
        (self.folder / "sub").mkdir(parents=True, exist_ok=True)
        with open(self.folder / "sub" / "log.txt", "a") as file:
            file.write(what + "\n")

    def forward(self, x):
        self.note("forward")
        return super().forward(x)

    def on_validation_start(self):
        self.note("start")

    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        count = len((self.folder / "sub" / "log.txt").read_text())
        torch.save(count, self.folder / "step.pt")
        np.save(self.folder / "step.npy", count)
        (self.folder / "draft").write_text(str(count))
        (self.folder / "draft").replace(self.folder / "final")

    def on_validation_epoch_end(self):
        self.note("end")


@pytest.mark.parametrize("absolute", [False, True])
def test_files_that_hooks_write_are_as_without_the_guard(absolute, tmp_path):
    def files(name, *callbacks):
        folder = tmp_path / name if absolute else Path(name)
        make_trainer(*callbacks, max_epochs=2).fit(Writer(str(folder)), loader(), loader())
        return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}

    guard = DeviceGuard()
    assert files("guarded", guard) == files("stock")
    assert [report.verdict for report in guard.reports] == ["pass", "pass"], guard.reports[-1]


@pytest.mark.parametrize("inner", [contextlib.nullcontext, redirect_writes], ids=["alone", "nested"])
def test_a_folder_for_dropped_writes_exists_only_from_the_first_write_to_the_end(inner, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with redirect_writes(), inner():
        assert not list(tmp_path.iterdir())
        Path("note.txt").write_text("dropped")
        assert Path("note.txt").read_text() == "dropped"
        (folder,) = tmp_path.iterdir()
        assert folder.stat().st_mode & 0o777 == 0o700
    assert not list(tmp_path.iterdir())


def test_the_users_own_checkpoints_are_unchanged(tmp_path):
    def saved(*callbacks):
        torch.manual_seed(0)
        stock = ModelCheckpoint(tmp_path / "stock", monitor="val_acc", mode="max", enable_version_counter=False)
        trainer = make_trainer(stock, *callbacks, max_epochs=2, enable_checkpointing=True)
        trainer.fit(Classifier(), loader(shuffle=True), loader())
        assert trainer.checkpoint_callbacks == [stock]
        return stock.best_model_path, Path(stock.best_model_path).read_bytes()

    assert saved(DeviceGuard()) == saved()


class Fails(Classifier):
    def validation_step(self, batch, batch_idx):
        self(batch[0])
        if self.current_epoch == 1:
            raise KeyError("the user's own")


def test_every_patch_is_undone_after_an_exception_in_a_recorded_step():
    def patches():
        owners = trainer.fit_loop.epoch_progress, trainer.fit_loop.epoch_loop.val_loop, trainer.strategy
        wrapped = [name for owner in owners for name, value in vars(owner).items() if hasattr(type(owner), name)]
        global_hooks = [v for k, v in vars(nn.modules.module).items() if k.startswith("_global_") and "_hooks" in k]
        return {name for name in wrapped if not name.startswith("_")}, any(global_hooks)

    guard, model = DeviceGuard(), Fails()
    trainer = make_trainer(guard, max_epochs=2)
    before, during = patches(), []
    model.head.register_forward_hook(lambda *args: during.append(patches()))
    with pytest.raises(KeyError, match="the user's own"):
        trainer.fit(model, loader(), loader())
    assert during[-1][0] - before[0] >= {"run", "validation_step", "save_checkpoint"}
    assert during[-1][1]
    assert patches() == before
    assert problems(guard.findings) == []


class InACycle(Classifier):
    def __init__(self):
        super().__init__()
        self.predict = self.forward
        self.scores = torchmetrics.CatMetric()

    def validation_step(self, batch, batch_idx):
        self.scores.update(self(batch[0]).float().flatten())
        super().validation_step(batch, batch_idx)


@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
def test_copies_of_the_model_do_not_wait_for_the_garbage_collector(precision):
    def count():
        kinds = (torch.Tensor, nn.Parameter)
        return sum(type(each) in kinds and each.shape in ((8, 16), (256,)) for each in gc.get_objects())

    class Counter(pl.Callback):
        def on_train_epoch_start(self, trainer, module):
            module.scores.reset()
            counts.append(count())

    counts, guard = [], DeviceGuard()
    gc.disable()
    try:
        make_trainer(Counter(), guard, max_epochs=4, precision=precision).fit(InACycle(), loader(), loader())
    finally:
        gc.enable()
    assert [report.verdict for report in guard.reports] == ["pass"] * 4
    assert counts[1:] == [counts[1]] * 3


def test_no_check_holds_a_model_of_an_earlier_one():
    def load(path):
        if vars(sys).setdefault("loaded_by_a_test", path) != path:
            raise MemoryError("an earlier check's state is still there")
        return InACycle.load_from_checkpoint(path)

    guard = DeviceGuard(load_fn=load)
    make_trainer(guard, max_epochs=2).fit(InACycle(), loader(), loader())
    assert [report.verdict for report in guard.reports] == ["pass"] * 2, guard.findings


@pytest.mark.skipif(os.name != "posix", reason="needs sessions and process groups")
def test_the_worker_gives_way_to_training_and_is_out_of_reach_of_ctrl_c():
    session, group = os.getsid(0), os.getpgrp()

    def load(path):
        assert os.nice(0) >= 10, "it runs at full priority"
        assert os.getsid(0) == session, "niceness counts only within a session"
        assert os.getpgrp() != group, "Ctrl-C would reach it"
        return Classifier.load_from_checkpoint(path)

    guard = DeviceGuard(load_fn=load)
    make_trainer(guard, max_epochs=1).fit(Classifier(), loader(), loader())
    assert [report.verdict for report in guard.reports] == ["pass"], guard.findings
