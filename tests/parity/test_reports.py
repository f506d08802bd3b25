"""What a user gets from a check: verdicts, metrics, notes and curves, across the ways to set up a fit."""

import csv
import os
import threading
from dataclasses import dataclass
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from lightning_devguard import DeviceGuard, load_model
from lightning_devguard.parity import queue, reloader
from tests.end_to_end.processes import wait_until
from tests.simulation.tf32 import tf32_rounding
from tests.toys import Classifier, X, Y, loader, make_trainer, problems


def fit(model, guard=None, *callbacks, val=None, **options):
    guard = guard or DeviceGuard()
    trainer = make_trainer(*callbacks, guard, **options)
    trainer.fit(model, loader(), loader() if val is None else val)
    return guard


def kinds(report):
    return {finding.kind for finding in report.findings}


class Mixed(Classifier):
    def __init__(self):
        super().__init__()
        self.mix = torch.randn(16, 16) / 4

    def forward(self, x):
        return self.head(x @ self.mix.to(x))


def test_every_logger_gets_the_curves_at_the_validations_step(tmp_path, accelerator):
    board, table = TensorBoardLogger(tmp_path), CSVLogger(tmp_path, name="csv")
    guard = DeviceGuard()
    trainer = make_trainer(guard, logger=[board, table], max_epochs=3, **accelerator)
    trainer.fit(Mixed(), loader(), loader())
    events = EventAccumulator(board.log_dir).Reload()

    def curve(tag):
        return [(event.step, event.value) for event in events.Scalars(tag)]

    assert curve("parity/val_acc/live") == curve("val_acc")
    assert curve("parity/passed") == [(3, 0), (7, 0), (11, 0)]
    assert curve("parity/val_acc/gap")[-1][1] > 0.3
    assert curve("parity/agreement")[-1][1] < 0.7 < curve("parity/output_error")[-1][1]
    texts = [events.Tensors(tag)[0].tensor_proto.string_val[0] for tag in events.Tags()["tensors"]]
    assert any(b"mix" in text and b"register_buffer" in text and b"error" in text for text in texts)
    assert any(b"parity/val_acc/live" in text and b"parity/val_acc/cpu_reload" in text for text in texts)
    with open(Path(table.log_dir) / "metrics.csv") as file:
        assert [row["step"] for row in csv.DictReader(file) if row["parity/passed"]] == ["3", "7", "11"]
    assert not [name for name in trainer.callback_metrics if "parity" in name]
    assert Path(guard.reports[-1].checkpoint).parent == Path(board.log_dir) / "portable"


def test_on_divergence_raise_stops_the_fit_and_keeps_the_file():
    guard = DeviceGuard(on_divergence="raise")
    with pytest.raises(RuntimeError, match=r"(?s)on_divergence.*mix.*register_buffer"):
        fit(Mixed(), guard)
    assert os.path.exists(guard.reports[0].checkpoint)


class BreaksLater(Classifier):
    def on_save_checkpoint(self, checkpoint):
        if self.current_epoch > 0:
            checkpoint["state_dict"]["head.bias"] = torch.zeros(8)


def test_the_newest_file_that_passed_outlives_keep_last(tmp_path, capsys):
    guard = fit(BreaksLater(), DeviceGuard(tmp_path / "p", keep_last=1), max_epochs=4)
    assert [report.verdict for report in guard.reports] == ["pass", "fail", "fail", "fail"]
    names = ["epoch=0-step=4.ckpt", "epoch=3-step=16.ckpt"]
    assert sorted(os.listdir(tmp_path / "p")) == [name + end for name in names for end in ("", ".json", ".parity")]
    assert f"Newest good file: {tmp_path / 'p' / names[0]}" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "epochs"),
    [({"max_epochs": 5}, [1, 3, 4]), ({"max_epochs": 9, "max_steps": 10}, [1, 2]), ({"fast_dev_run": True}, [])],
)
def test_every_n_epochs_also_saves_the_last(options, epochs):
    guard = fit(Classifier(), DeviceGuard(every_n_epochs=2), **options)
    assert [(report.epoch, report.verdict) for report in guard.reports] == [(epoch, "pass") for epoch in epochs]


def test_an_early_stop_is_saved_with_its_live_metrics():
    stop = EarlyStopping("val_acc", mode="max", stopping_threshold=0.0)
    (report,) = fit(Classifier(), DeviceGuard(every_n_epochs=5), stop, max_epochs=9).reports
    assert report.metrics["parity/val_acc/gap"] == 0


class Counted(Classifier):
    def __init__(self):
        super().__init__()
        self.shared = torchmetrics.MeanMetric()

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("samples", float(len(batch[0])), reduce_fx="sum")
        self.log("loss", nn.functional.cross_entropy(self(batch[0]), batch[1]))
        self.shared.update(batch[0].mean())

    def on_validation_epoch_end(self):
        self.shared.reset()


@pytest.mark.parametrize(("batches", "samples"), [("auto", 128), ("all", 128), (3, 96), (1, 32)])
def test_live_and_reloaded_are_of_the_same_samples_in_each_loader(batches, samples):
    val = [loader(), loader(X.flip(0) + 1, Y.flip(0))]
    (report,) = fit(model := Counted(), DeviceGuard(parity_batches=batches), val=val).reports
    hits = [(model(x).argmax(1) == y).float() for x, y in (data.dataset.tensors for data in val)]
    assert report.verdict == "pass", report
    for index in (0, 1):
        assert report.metrics[f"parity/samples/dataloader_idx_{index}/live"] == samples
        assert report.metrics[f"parity/accuracy/dataloader_idx_{index}/live"] == hits[index][:samples].mean()
    assert ("parity/shared/live" in report.metrics) == (samples == 128)
    assert {value for tag, value in report.metrics.items() if tag.endswith("/gap")} == {0}


def test_parity_batches_zero_saves_without_a_check(tmp_path, capsys):
    assert fit(Classifier(), DeviceGuard(tmp_path / "p", parity_batches=0)).reports == []
    assert os.listdir(tmp_path / "p") == ["epoch=0-step=4.ckpt"]
    assert "saved without a reload check" in capsys.readouterr().err


def test_without_validation_only_the_state_is_asked():
    guard = DeviceGuard()
    make_trainer(guard, max_epochs=2).fit(BreaksLater(), loader())
    assert [report.verdict for report in guard.reports] == ["unverified", "fail"]
    assert [(f.severity, f.kind) for f in guard.findings] == [("note", "unverified"), ("error", "key-changed")]


def test_the_summary_says_once_why_nothing_was_verified(capsys):
    make_trainer(DeviceGuard(), max_epochs=1).fit(Classifier(), loader())
    assert capsys.readouterr().err.count("the fit has no validation loader") == 1


@pytest.mark.parametrize(
    "callbacks", [list, lambda: [pl.callbacks.EMAWeightAveraging(decay=0.9)]], ids=["plain", "averaged"]
)
def test_an_epoch_without_validation_borrows_earlier_batches(callbacks):
    guard = fit(Classifier(), None, *callbacks(), max_epochs=3, check_val_every_n_epoch=2)
    assert [report.verdict for report in guard.reports] == ["pass"] * 3, guard.findings
    assert ["not-validated" in kinds(report) for report in guard.reports] == [True, False, True]
    assert ["parity/val_acc/live" in report.metrics for report in guard.reports] == [False, True, False]


class Stream(IterableDataset):
    def __iter__(self):
        return iter(zip(X, Y, strict=True))


def test_an_unsized_loader_under_weight_averaging():
    (report,) = fit(
        Classifier(), None, pl.callbacks.EMAWeightAveraging(decay=0.9), val=DataLoader(Stream(), 32)
    ).reports
    assert (report.verdict, report.metrics["parity/val_acc/gap"]) == ("pass", 0)


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "64-true"])
def test_precision_is_a_note_and_never_hides_a_fault(precision):
    (healthy,) = fit(Classifier(), precision=precision).reports
    assert (healthy.verdict, kinds(healthy)) == ("pass", {"precision"}), healthy
    (faulty,) = fit(Mixed(), precision=precision).reports
    assert [finding.path for finding in problems(faulty.findings)] == ["mix"]


def test_tf32_is_only_precision(accelerator):
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        with tf32_rounding():
            (report,) = fit(Classifier(), **accelerator).reports
        assert torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision(before)
    assert report.verdict == "pass", report
    assert "That is no fault: TF32" in str(report)


class Needs(Classifier):
    def __init__(self, first):
        super().__init__()
        self.first = first

    def forward(self, x):
        return self.head(self.first(x))


class Hidden(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = torch.randn(16, 16)

    def forward(self, x):
        return x @ self.mix


def test_a_copy_stands_in_for_a_missing_argument_but_vouches_for_no_unsaved_tensor():
    (sound,) = fit(Needs(nn.Linear(16, 16))).reports
    assert (sound.verdict, [(f.kind, f.path) for f in sound.findings]) == ("pass", [("loaded-into-copy", "first")])
    (doubtful,) = fit(Needs(Hidden())).reports
    assert doubtful.verdict == "unverified"
    assert doubtful.findings[-1].path == "first.mix"


def test_load_fn_is_how_the_model_is_loaded():
    def verdict(load_fn, first):
        (report,) = fit(Needs(first), DeviceGuard(load_fn=load_fn)).reports
        return report.verdict, [finding.path for finding in problems(report.findings)][:1]

    assert verdict(lambda path: load_model(Needs(nn.Linear(16, 16)), path), nn.Linear(16, 16)) == ("pass", [])
    assert verdict(lambda path: Needs(nn.Identity()), nn.Identity()) == ("fail", ["head.weight"])
    assert verdict(lambda path: Needs.load_from_checkpoint(path, first=Hidden()), Hidden()) == ("fail", ["first.mix"])
    assert verdict(lambda path: Needs.load_from_checkpoint(path), nn.Identity()) == ("fail", ["load_fn"])
    assert verdict(torch.load, nn.Identity()) == ("unverified", ["load_fn"])


def test_a_load_fn_that_reuses_the_live_model_cannot_bring_its_weights():
    model = Classifier()
    (report,) = fit(model, DeviceGuard(load_fn=lambda path: model)).reports
    assert (report.verdict, report.findings[0].kind) == ("fail", "key-ignored")


class Elsewhere(Classifier):
    def forward(self, x):
        return self.head(x) * (2 if os.environ.get("LIGHTNING_DEVGUARD_REPLAY") else 1)


class Preprocesses(Classifier):
    def validation_step(self, batch, batch_idx):
        super().validation_step([batch[0] + ("LIGHTNING_DEVGUARD_REPLAY" in os.environ), batch[1]], batch_idx)


class Postprocesses(Classifier):
    def validation_step(self, batch, batch_idx):
        pick = torch.argmin if "LIGHTNING_DEVGUARD_REPLAY" in os.environ else torch.argmax
        self.log("val_acc", (pick(self(batch[0]), 1) == batch[1]).float().mean())


@pytest.mark.parametrize(
    ("model_class", "path"), [(Elsewhere, "forward"), (Preprocesses, "validation_step"), (Postprocesses, "val_acc")]
)
def test_a_difference_without_a_cause_is_called_unexplained(model_class, path):
    (report,) = fit(model_class()).reports
    assert (report.verdict, [(f.kind, f.path) for f in report.findings]) == ("fail", [("unexplained", path)])


@dataclass
class Pair:
    x: torch.Tensor
    y: torch.Tensor


class UsesTheRun(Classifier):
    def __init__(self, vocabulary="words.txt"):
        super().__init__()
        self.words, self.lock = Path(vocabulary).read_text().split(), threading.Lock()

    def validation_step(self, batch):
        with self.lock:
            logits = self(batch.x) * (self.current_epoch + self.global_step + self.trainer.max_epochs)
        self.logger.experiment.add_histogram("logits", logits, self.global_step)
        self.log("loss", nn.functional.cross_entropy(logits, batch.y))


def test_a_step_finds_its_files_its_epoch_and_a_logger(tmp_path):
    Path("words.txt").write_text("a b")
    guard = fit(UsesTheRun(), val=DataLoader([Pair(X, Y)], None), max_epochs=2, logger=TensorBoardLogger(tmp_path))
    assert [(report.verdict, report.metrics["parity/loss/gap"]) for report in guard.reports] == [("pass", 0)] * 2


class Compiled(Classifier):
    def __init__(self):
        super().__init__()
        self.head = torch.compile(self.head, backend="eager")


# Torch 2.6 cannot compile a step that logs, with or without the guard.
WHOLE = pytest.param(lambda: torch.compile(Classifier(), backend="eager"), marks=pytest.mark.needs("torch", "2.7"))


@pytest.mark.parametrize("build", [Compiled, WHOLE], ids=["part", "whole"])
def test_a_compiled_model_passes_without_a_recompile(build):
    def frames(*callbacks):
        torch.compiler.reset()
        torch._dynamo.utils.counters.clear()
        make_trainer(*callbacks, max_epochs=2).fit(build(), loader(), loader())
        return torch._dynamo.utils.counters["frames"]["total"]

    guard = DeviceGuard()
    assert frames(guard) == frames()
    assert [report.verdict for report in guard.reports] == ["pass"] * 2, guard.findings
    assert problems(guard.findings) == []


def test_a_backlog_drops_the_oldest_waiting_checks_but_never_the_last(monkeypatch, tmp_path):
    def slow_load(path):
        import time

        while not (tmp_path / "go").exists():
            time.sleep(0.01)
        return Classifier.load_from_checkpoint(path)

    class Releases(Classifier):
        def on_train_end(self):
            try:  # the file that is being checked, and the two that wait
                wait_until(
                    lambda: sorted(path.name[6] for path in (tmp_path / "p").glob("*.ckpt")) == ["0", "6", "7"], 60
                )
            finally:
                (tmp_path / "go").touch()

    monkeypatch.setattr(queue, "MOST_WAITING", 2)
    guard = fit(Releases(), DeviceGuard(tmp_path / "p", load_fn=slow_load, keep_last=1), max_epochs=8)
    assert [report.verdict for report in guard.reports] == ["pass", *["unverified"] * 5, "pass", "pass"]
    assert problems(guard.findings) == []


def test_a_model_that_the_host_cannot_hold_is_unverified(monkeypatch):
    monkeypatch.setattr(reloader, "available_bytes", lambda: 100 << 20)
    (report,) = fit(Classifier()).reports
    assert report.verdict == "unverified"
    assert "0.1 GB are free" in str(report)


def test_an_ignored_attribute_is_lent_to_the_reloaded_model():
    guard = fit(Mixed(), DeviceGuard(ignore=["mix"]))
    assert (guard.reports[0].verdict, guard.reports[0].metrics["parity/val_acc/gap"], guard.findings) == ("pass", 0, [])
