"""A sidecar keeps to 64 MB beside one batch, and a check that runs short says what it left out."""

import os
import re
import time

import lightning.pytorch as pl
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_devguard import DeviceGuard
from lightning_devguard.parity.record import eval_record
from lightning_devguard.parity.record import memory as room
from lightning_devguard.tools.verify import verify_file
from tests.toys import Classifier, X, Y, loader, make_trainer, problems

BUDGET = 64_000_000


def check(model, train=None, val=None, guard=None, **options):
    guard = guard or DeviceGuard()
    make_trainer(guard, **options).fit(model, train or loader(), val or loader())
    (report,) = guard.reports
    return report, os.path.getsize(f"{report.checkpoint}.parity")


class Language(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.loss = nn.Sequential(nn.Embedding(50, 4), nn.Linear(4, 20_000)), nn.CrossEntropyLoss()

    def training_step(self, tokens):
        return self.loss(self.net(tokens).flatten(0, 1), tokens.flatten())

    def validation_step(self, tokens):
        self.log("val_loss", self.training_step(tokens))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def test_logits_of_80_mb_leave_a_small_sidecar(accelerator):
    tokens = torch.randint(50, (8, 128))
    report, size = check(Language(), DataLoader(tokens[:1, :4]), DataLoader(tokens, 8), **accelerator)
    assert (report.verdict, problems(report.findings)) == ("pass", []), report
    assert size < 5_000_000


class Wide(Classifier):
    def validation_step(self, batch, batch_idx):
        super().validation_step(batch[:2], batch_idx)


def wide_batches(count):
    return DataLoader([(X, Y, torch.zeros(1, 2_500_000))] * count, None)  # 10 MB each


def test_auto_keeps_the_leading_batches_that_fit(capsys):
    report, size = check(Wide(), val=wide_batches(12))
    assert report.verdict == "pass"
    assert BUDGET / 2 < size < BUDGET + 10_100_000
    assert "on the first 5 validation batches" in capsys.readouterr().err


def test_all_keeps_every_batch_on_disk(capsys):
    report, size = check(Wide(), val=wide_batches(9), guard=DeviceGuard(parity_batches="all"))
    assert (report.verdict, report.metrics["parity/val_acc/gap"]) == ("pass", 0)
    assert size > 90_000_000
    assert "on the first" not in capsys.readouterr().err


def test_auto_replays_no_more_than_the_worker_has_time_for(capsys):
    class Slow(Classifier):
        def validation_step(self, batch, batch_idx):
            if "LIGHTNING_DEVGUARD_REPLAY" in os.environ:
                time.sleep(0.04)  # a third of the timeout is too short for 256 of these
            super().validation_step(batch, batch_idx)

    report, _ = check(Slow(), val=loader(X.repeat(2, 1), Y.repeat(2), batch_size=1), guard=DeviceGuard(timeout_s=15))
    assert (report.verdict, report.metrics["parity/val_acc/gap"]) == ("pass", 0)
    assert re.search(r"on the first (1|2|4|8|16|32|64|128) validation batch", capsys.readouterr().err)


class Table(Classifier):
    def __init__(self, kind):
        super().__init__()
        self.save_hyperparameters()
        rows = 320_000  # 20 MB
        self.table = torch.randn(rows, 16) if kind != "fixed" else torch.linspace(0, 1, rows * 16).view(rows, 16)

    def forward(self, x):
        return self.head(x + self.table[: len(x)] + 0.01 * torch.randn_like(x))


class Unused(Table):
    forward = Classifier.forward


@pytest.mark.parametrize(
    ("build", "verdict", "paths"),
    [
        (lambda: Table("random"), "fail", ["table"]),
        (lambda: Table("fixed"), "pass", []),
        (lambda: Unused(""), "pass", []),
    ],
    ids=["random", "fixed", "unused"],
)
def test_a_table_that_is_too_large_to_copy_is_still_compared(build, verdict, paths):
    report, size = check(build())
    assert (report.verdict, [finding.path for finding in problems(report.findings)]) == (verdict, paths), report
    assert size < 1_000_000


class Vocabulary(Classifier):
    def __init__(self):
        super().__init__()
        self.words = [f"{index:01000}" for index in range(12_000)]

    def predict_step(self, batch):
        return [self.words[index] for index in self(batch[0]).argmax(1)]


def test_state_that_can_be_neither_copied_nor_sketched_earns_no_pass_until_it_is_ignored():
    report, _ = check(Vocabulary())
    assert (report.verdict, [finding.path for finding in report.findings]) == ("unverified", ["words"])
    assert 'ignore=["words"]' in report.findings[0].fix
    assert check(Vocabulary(), guard=DeviceGuard(ignore=["words"]))[0].verdict == "pass"


def test_data_that_a_scripts_class_names_is_checked_but_not_stored():
    data = torch.zeros(20_000_000)

    class Script(Classifier):
        def forward(self, x):
            return self.head(x + data[0])

    report, size = check(Script())
    assert (report.verdict, size < 1_000_000) == ("pass", True)
    later = verify_file(report.checkpoint)
    assert later.verdict == "unverified"
    assert "too large for its .parity file" in str(later)


def test_outputs_that_do_not_fit_in_a_record_are_named(monkeypatch):
    class Many(Classifier):
        def __init__(self):
            super().__init__()
            self.parts = nn.ModuleList(nn.Identity() for _ in range(5))

        def validation_step(self, batch, batch_idx):
            for part in self.parts:
                part(batch[0])

    monkeypatch.setattr(eval_record, "MOST_OUTPUTS", 4)
    report, _ = check(Many())
    assert report.verdict == "unverified"
    assert "parts.3, parts.4 were left out" in str(report)


def test_a_device_without_room_for_a_copy_is_unverified(accelerator, monkeypatch):
    monkeypatch.setattr(room, "free_bytes", lambda device: 100)
    report, _ = check(Classifier(), **accelerator)
    assert (report.verdict, problems(report.findings)) == ("unverified", [])
    assert "the layers were not compared one by one, because a copy of the model needs" in str(report)
    assert report.metrics["parity/val_acc/gap"] == 0


def test_running_out_of_device_memory_is_not_tried_again(accelerator, tmp_path):
    class RunsOut(Classifier):
        def forward(self, x):
            if not x.is_cpu and not torch.backends.mha.get_fastpath_enabled():  # as in the layer comparison
                os.mkdir(tmp_path / "tried", dir_fd=os.open("/", os.O_RDONLY))  # a second try would raise here
                raise torch.OutOfMemoryError
            return self.head(x)

    report, _ = check(RunsOut(), **accelerator)
    assert report.verdict == "unverified"
    assert "ran out of memory" in str(report)


class Graph(Classifier):
    """Its edges lead past any cut of the rows, and its inputs are too large to keep whole."""

    def __init__(self):
        super().__init__()
        self.register_buffer("edges", torch.arange(128).flip(0))

    def forward(self, x):
        if x.dim() > 2 and len(x) < 128:
            assert x.is_cpu, "on a GPU, this index would have destroyed the context"
        return self.head((x.mean(1) if x.dim() > 2 else x)[self.edges])

    def validation_step(self, batch, batch_idx):
        super().validation_step([batch[0][:, None].repeat(1, 1000, 1), batch[1]], batch_idx)


def test_a_cut_that_does_not_run_on_the_cpu_never_reaches_the_device(accelerator):
    whole = loader(batch_size=128)
    report, _ = check(Graph(), whole, whole, **accelerator)
    assert report.verdict == "unverified"
    assert "the inputs or outputs of forward were too large" in str(report)
