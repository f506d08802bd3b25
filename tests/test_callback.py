"""The guard's arguments, and its life among Lightning's other features."""

import copy
import csv
import io
import pickle
import sys
import time
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch import callbacks
from lightning.pytorch.demos import boring_classes, lstm, transformer
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

from lightning_devguard import DeviceGuard
from tests.toys import Classifier, X, Y, loader, make_trainer, problems


@pytest.mark.parametrize(
    ("name", "value", "error", "expected"),
    [
        ("dirpath", 3, TypeError, "a path"),
        ("dirpath", "", ValueError, "a path"),
        ("on_mismatch", "fix", ValueError, '"warn", "raise" or "repair"'),
        ("on_divergence", "repair", ValueError, '"warn" or "raise"'),
        ("every_n_epochs", -1, ValueError, "0 (save nothing) or more"),
        ("every_n_epochs", 1.5, TypeError, "a whole number"),
        ("keep_last", 0, ValueError, "-1 (keep all)"),
        ("keep_last", True, TypeError, "a whole number"),
        ("parity_batches", "some", ValueError, '"auto", "all"'),
        ("parity_batches", -1, ValueError, '"auto", "all"'),
        ("load_fn", "load", TypeError, "a function"),
        ("rebuild_data", "yes", TypeError, "True or False"),
        ("timeout_s", 0, ValueError, "above 0"),
        ("timeout_s", float("nan"), ValueError, "above 0"),
        ("ignore", "batch.meta", TypeError, "a list of globs"),
        ("ignore", (1,), ValueError, "a list of globs"),
    ],
)
def test_a_wrong_argument_fails_in_the_constructor(name, value, error, expected):
    with pytest.raises(error) as raised:
        DeviceGuard(**{name: value})
    for part in (f"`{name}`", expected, repr(value)):
        assert part in str(raised.value)


def test_two_guards_in_one_trainer_are_refused():
    with pytest.raises(ValueError, match="more than one DeviceGuard"):
        make_trainer(DeviceGuard(), DeviceGuard()).fit(Classifier(), loader())


def passes(guard, count):
    assert [report.verdict for report in guard.reports] == ["pass"] * count, "\n".join(map(str, guard.findings))
    assert problems(guard.findings) == []


def test_the_guard_can_be_copied_and_pickled_in_the_middle_of_a_fit():
    guard, copies = DeviceGuard(load_fn=lambda path: Classifier.load_from_checkpoint(path)), []

    def take(*args):
        copies.extend([copy.deepcopy(guard), pickle.loads(pickle.dumps(guard))])

    make_trainer(guard, callbacks.LambdaCallback(on_validation_batch_start=take)).fit(Classifier(), loader(), loader())
    passes(guard, 1)
    make_trainer(copies[-1]).fit(Classifier(), loader(), loader())
    passes(copies[-1], 1)
    assert len(guard.reports) == 1


class PicklesItsTrainer(Classifier):
    def on_train_epoch_start(self):
        """As a spawned loader worker does when its dataset leads to the Trainer."""
        self.size = len(pickle.dumps(self.trainer))


def test_the_trainer_can_be_pickled_in_the_middle_of_a_fit():
    model, guard = PicklesItsTrainer(), DeviceGuard(on_mismatch="repair")
    make_trainer(guard, num_sanity_val_steps=0).fit(model, loader(), loader())
    assert model.size > 0
    passes(guard, 1)


def test_a_second_fit_and_the_other_stages_with_the_same_guard():
    class Everything(Classifier):
        test_step = Classifier.validation_step

        def predict_step(self, batch):
            return self(batch[0])

    guard, model = DeviceGuard(), Everything()
    trainer = make_trainer(guard, logger=CSVLogger("logs"), enable_checkpointing=True)
    trainer.fit(model, loader(), loader())
    trainer.validate(dataloaders=loader(), ckpt_path="best", verbose=False)
    trainer.test(model, loader(), verbose=False)
    trainer.predict(model, loader())
    trainer.fit_loop.max_epochs = 2
    trainer.fit(model, loader(), loader())
    make_trainer(guard).fit(Classifier(), loader(), loader())
    passes(guard, 3)
    assert all(Path(report.checkpoint).exists() for report in guard.reports)


class Gan(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.generator = nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16))
        self.critic = nn.utils.spectral_norm(nn.Linear(16, 1))

    def fake(self, real):
        return self.generator(torch.randn(len(real), 4, device=self.device))

    def training_step(self, batch):
        for optimizer, sign in zip(self.optimizers(), (1, -1), strict=True):
            self.toggle_optimizer(optimizer)
            optimizer.zero_grad()
            self.manual_backward(sign * (self.critic(batch[0]) - self.critic(self.fake(batch[0]))).mean())
            optimizer.step()
            self.untoggle_optimizer(optimizer)

    def validation_step(self, batch):
        self.log("score", self.critic(self.fake(batch[0])).mean())

    def configure_optimizers(self):
        return [torch.optim.Adam(part.parameters()) for part in (self.generator, self.critic)]


def test_a_gan_is_plotted_at_lightnings_own_step(accelerator):
    guard, logger = DeviceGuard(), CSVLogger("logs")
    make_trainer(guard, max_epochs=2, logger=logger, **accelerator).fit(Gan(), loader(), loader())
    passes(guard, 2)
    rows = list(csv.DictReader(io.StringIO((Path(logger.log_dir) / "metrics.csv").read_text())))
    assert [row["step"] for row in rows if row["parity/passed"]] == [row["step"] for row in rows if row["score"]]


class Normalised(Classifier):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16))

    def forward(self, x):
        return self.head(self.backbone(x))

    def configure_optimizers(self):
        return torch.optim.SGD([p for p in self.parameters() if p.requires_grad], 0.1)


@pytest.mark.parametrize(
    "companion",
    [
        lambda: callbacks.StochasticWeightAveraging(0.05, swa_epoch_start=2, annealing_epochs=1),
        lambda: callbacks.EMAWeightAveraging(decay=0.9),
        lambda: callbacks.ModelPruning("l1_unstructured", amount=0.2),
        lambda: callbacks.ModelPruning("l1_unstructured", amount=0.2, prune_on_train_epoch_end=False),
        lambda: callbacks.BackboneFinetuning(1),
        lambda: callbacks.EarlyStopping("val_acc", patience=1),
        pytest.param(callbacks.RichProgressBar, marks=pytest.mark.needs("lightning", "2.6")),  # for today's rich
        callbacks.TQDMProgressBar,
    ],
    ids=["swa", "ema", "pruning", "pruning after validation", "finetuning", "early stopping", "rich", "tqdm"],
)
@pytest.mark.parametrize("guard_first", [True, False], ids=["before", "after"])
def test_lightnings_own_callbacks_give_no_warning_and_the_same_weights(companion, guard_first):
    def weights(*guards):
        torch.manual_seed(0)
        other, model = companion(), Normalised()
        order = [*guards, other] if guard_first else [other, *guards]
        trainer = make_trainer(*order, max_epochs=3, enable_progress_bar=isinstance(other, callbacks.ProgressBar))
        trainer.fit(model, loader(), loader())
        return model.state_dict(), trainer.current_epoch

    guard = DeviceGuard()
    state, epochs = weights(guard)
    assert_close((state, epochs), weights(), atol=0, rtol=0)
    passes(guard, epochs)


def test_the_last_wait_reports_in_whole_lines_because_a_rich_bar_would_print_every_redraw(capsys, monkeypatch):
    def slow_load(path):
        time.sleep(1.5)
        return Classifier.load_from_checkpoint(path)

    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setattr("lightning_devguard.parity.checker._SHORT_WAIT_S", 0.5)
    make_trainer(DeviceGuard(load_fn=slow_load), max_epochs=1).fit(Classifier(), loader(), loader())
    printed = capsys.readouterr().err
    assert "DeviceGuard: waiting for the CPU reload of 1 file" in printed
    assert "\r" not in printed


class Tunable(Classifier):
    def __init__(self, lr=0.01, batch_size=32):
        super().__init__()
        self.save_hyperparameters()

    def train_dataloader(self):
        return loader(batch_size=self.hparams.batch_size)

    val_dataloader = train_dataloader

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.hparams.lr)


def test_the_tuner_saves_nothing_and_the_fit_after_it_saves_once_an_epoch():
    guard, model = DeviceGuard("portable", keep_last=-1), Tunable()
    trainer = make_trainer(guard, max_epochs=2)
    Tuner(trainer).lr_find(model, num_training=20)
    Tuner(trainer).scale_batch_size(model, max_trials=2)
    assert not Path("portable").exists()
    trainer.fit(model)
    passes(guard, 2)
    assert len(list(Path("portable").glob("*.ckpt"))) == 2


@pytest.mark.parametrize("name", ["BoringModel", "ManualOptimBoringModel", "DemoModel"])
def test_lightnings_boring_models(name):
    guard = DeviceGuard()
    make_trainer(guard, limit_train_batches=4).fit(getattr(boring_classes, name)(), boring_classes.BoringDataModule())
    assert [report.verdict for report in guard.reports] == ["unverified" if name == "DemoModel" else "pass"]
    assert problems(guard.findings) == []


@pytest.mark.parametrize("demo", [transformer.LightningTransformer, lstm.LightningLSTM])
def test_lightnings_language_models_on_made_up_text(demo):
    class Offline(demo):
        def prepare_data(self):
            pass

    def check(**arguments):
        guard, data = DeviceGuard(), DataLoader([tuple(pair) for pair in torch.randint(50, (2, 2, 6))], 2)
        make_trainer(guard).fit(Offline(**arguments), data)
        return guard.reports[0].verdict, [finding.path for finding in problems(guard.findings)]

    assert check() == ("unverified", []), "they have no validation"
    assert check(vocab_size=50) == ("fail", ["vocab_size"]), "they do not save their arguments"


def test_the_other_namespace_takes_the_guard_bare():
    import pytorch_lightning

    class Old(pytorch_lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.head, self.scale = nn.Linear(16, 8), torch.rand(16)

        def training_step(self, batch):
            return nn.functional.cross_entropy(self.head(batch[0] * self.scale), batch[1])

        def validation_step(self, batch):
            self.log("loss", self.training_step(batch))

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    guard = DeviceGuard()
    pytorch_lightning.Trainer(callbacks=guard, max_epochs=1, accelerator="cpu").fit(Old(), loader(X, Y), loader())
    assert [finding.path for finding in problems(guard.findings)] == ["scale"]
    assert guard.reports[0].metrics["parity/loss/gap"] != 0
