"""Will a logged score hold with another batch size or number of processes, and after `.eval()`?"""

import collections
import dataclasses
import json
import math
import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional
from torchmetrics import F1Score, MeanMetric
from torchmetrics.functional import f1_score

from lightning_devguard import DeviceGuard
from lightning_devguard.parity.checks.score_gaps import batch_values
from lightning_devguard.parity.checks.score_names import direction, is_diagnostic
from lightning_devguard.parity.process_shares import Share, findings_on_shares
from lightning_devguard.parity.protocol import Budget
from lightning_devguard.parity.record import live_run
from lightning_devguard.parity.record.metric_values import MetricValue
from lightning_devguard.parity.record.repeats import Repeats
from lightning_devguard.parity.replay.check_batch_average import Gap
from lightning_devguard.parity.replay.check_batch_norm import Gain, gains, may_only_lag
from lightning_devguard.parity.replay.end_hook import only_averages
from lightning_devguard.parity.replay.rows import NotStackedError
from lightning_devguard.parity.replay.splits import affordable_batches, join_batches
from tests.end_to_end.processes import run_python, run_two_ranks
from tests.parity.score_processes import fit_in_each_rank
from tests.toys import Classifier, X, Y, loader, make_trainer, problems

MACRO = {"task": "multiclass", "num_classes": 8, "average": "macro"}
RARE = (Y == 0).long()


def fit(model, val, train=None, guard=None, **options):
    """Return the warnings and the logged values. No finding on a score may cost the reload its pass."""
    guard = guard or DeviceGuard()
    trainer = make_trainer(guard, **options)
    trainer.fit(model, train or loader(), val)
    assert {report.verdict for report in guard.reports} == {"pass"}
    return problems(guard.findings), {name: float(value) for name, value in trainer.callback_metrics.items()}


class BatchF1(Classifier):
    def predicted(self, batch):
        return (self(batch[0]).argmax(1) == 0).long()

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("val_f1", f1_score(self.predicted(batch), batch[1], "binary"))


class WholeF1(BatchF1):
    def __init__(self):
        super().__init__()
        self.metric = F1Score("binary")

    def validation_step(self, batch, batch_idx):
        self.metric.update(self.predicted(batch), batch[1])
        self.log("val_f1", self.metric)


def test_a_batch_average_is_named_once_with_both_numbers_and_its_fix_gives_the_second():
    (finding,), logged = fit(
        BatchF1(), loader(X, RARE, batch_size=4), guard=DeviceGuard(every_n_epochs=3), max_epochs=3
    )
    assert (finding.severity, finding.kind, finding.path) == ("warning", "batch-average", "val_f1")
    assert 'self.log("val_f1", self.metric)' in finding.fix
    torch.manual_seed(0)
    findings, fixed = fit(WholeF1(), loader(X, RARE, batch_size=4), max_epochs=3)
    assert findings == []
    assert fixed["val_f1"] > logged["val_f1"] + 0.2
    expected = f"128 validation samples give {logged['val_f1']:.4g} in batches of 4, and {fixed['val_f1']:.4g} in one"
    assert expected in finding.message


def test_each_dataloader_is_tried_and_later_epochs_repeat_nothing():
    loaders = [loader(X, RARE, batch_size=128), loader(X, RARE, batch_size=4)]
    findings, _ = fit(BatchF1(), loaders, max_epochs=3)
    assert [finding.path for finding in findings] == ["val_f1/dataloader_idx_1"]


def test_an_ignored_name_is_left_alone():
    guard = DeviceGuard(ignore=["val_f1"])
    assert fit(BatchF1(), loader(X, RARE, batch_size=4), train=loader(batch_size=8), guard=guard)[0] == []


class Padded(BatchF1):
    def predicted(self, batch):
        return super().predicted([batch[0][:, :16]])


def test_batches_that_cannot_be_joined_are_halved():
    def collate(samples):
        x, y = torch.utils.data.default_collate(samples)
        return functional.pad(x, (0, int(x[0, 0].abs() * 4))), y

    val = loader(X, RARE, batch_size=8, collate_fn=collate)
    (finding,), _ = fit(Padded(), val, train=loader(batch_size=8))
    assert re.search(r"in batches of 4, and \S+ in batches of 8\.", finding.message)


class AveragesAtTheEnd(BatchF1):
    def on_validation_epoch_start(self):
        self.outputs = []

    def validation_step(self, batch, batch_idx):
        predicted = self.predicted(batch)
        self.outputs.append({"f1": f1_score(predicted, batch[1], "binary"), "share": batch[1].float().mean()})

    def on_validation_epoch_end(self):
        self.log("val_f1", torch.stack([output["f1"] for output in self.outputs]).mean())
        self.log("positives", sum(output["share"] for output in self.outputs) / len(self.outputs))


def test_an_average_in_the_end_hook_is_named_but_not_a_true_mean_with_a_short_last_batch():
    (finding,), _ = fit(AveragesAtTheEnd(), loader(X[:41], RARE[:41], batch_size=4), train=loader(batch_size=8))
    assert (finding.kind, finding.path) == ("batch-average", "val_f1")
    assert "positives" not in finding.message


class SavesAtTheEnd(AveragesAtTheEnd):
    def on_validation_epoch_end(self):
        torch.save(torch.stack(self.outputs).mean(), "mean.pt")


class DelegatesAtTheEnd(AveragesAtTheEnd):
    def on_validation_epoch_end(self):
        self.predicted(torch.stack(self.outputs).mean())


def test_an_end_hook_that_could_do_anything_else_is_not_run():
    models = (AveragesAtTheEnd, SavesAtTheEnd, DelegatesAtTheEnd, BatchF1)
    assert [only_averages(model(), "validation") for model in models] == [True, False, False, False]


class Restoring(Classifier):
    def forward(self, x):
        return super().forward(x).view(-1, 2, 4)

    def training_step(self, batch, batch_idx):
        return self(batch[0]).square().mean()

    def validation_step(self, batch, batch_idx):
        error = self(batch[0]) * batch[0][:, :1, None].exp()
        self.log("val_psnr", -10 * error.square().mean().log10())


def test_a_score_of_each_image_is_meant_to_be_averaged():
    assert fit(Restoring(), loader(X[:16], Y[:16], batch_size=1))[0] == []
    (finding,), _ = fit(Restoring(), loader(X[:16], Y[:16], batch_size=2))
    assert finding.path == "val_psnr"


class Healthy(Classifier):
    def __init__(self):
        super().__init__()
        self.mean = MeanMetric()

    def validation_step(self, batch, batch_idx):
        x, y = batch
        logits = self(x)
        super().validation_step(batch, batch_idx)
        self.mean(f1_score(logits, y, **MACRO))
        self.log("torchmetric", self.mean)
        self.log("hits", (logits.argmax(1) == y).float().sum())
        self.log("total", functional.cross_entropy(logits, y), reduce_fx="sum")
        self.log("token_loss", functional.cross_entropy(logits, y.masked_fill(x[:, 0] > 3, -100)))
        self.log("sampled", (logits * torch.rand(())).square().mean())
        self.log("logit_max", logits.max())
        self.log("position", float(batch_idx))
        self.log("first", logits[0].exp().sum())


class Contrastive(Classifier):
    def validation_step(self, batch, batch_idx):
        similarity = self(batch[0]) @ self(batch[0] + 0.1).T
        self.log("val_nce", functional.cross_entropy(similarity, torch.arange(len(similarity))))


class WithHardNegatives(Classifier):
    def validation_step(self, batch, batch_idx):
        similarity = self(batch[0]) @ self(torch.cat([batch[0] + 0.1, batch[0].flip(1), -batch[0]])).T
        self.log("val_acc", (similarity.argmax(1) == torch.arange(len(similarity))).float().mean())


class Decorrelating(Classifier):
    def validation_step(self, batch, batch_idx):
        features = functional.normalize(self(batch[0]), dim=0)
        self.log("redundancy", (features.T @ features).square().sum())


@pytest.mark.parametrize("model", [Healthy, Contrastive, WithHardNegatives, Decorrelating])
def test_healthy_scores_stay_quiet_even_with_a_repeated_sample(model, monkeypatch):
    monkeypatch.setattr(live_run, "repeated_samples", lambda *_: (Repeats(0, 255, 1, frozenset()),))
    assert fit(model(), loader(batch_size=6))[0] == []


@pytest.mark.parametrize(
    ("gap", "counts"),
    [
        (Gap("auroc", 0.0, 0.95, [0.0, 0.0], [0.95]), True),
        (Gap("f1", 0.5, 1.0, [1.0, 0.0], [1.0]), True),
        (Gap("rmse", 1.55, 2.12, [0.1, 3.0], [2.12]), True),
        (Gap("val_loss", 1.55, 2.12, [0.1, 3.0], [2.12]), True),
        (Gap("r2", -2.0, 0.9, [0.8, 0.8, -7.6], [0.9]), True),
        (Gap("f1", 0.9, 0.93, [0.9, 0.9], [0.93]), False),  # small
        (Gap("f1", 0.7, 0.75, [0.5, 0.9], [0.75]), False),  # within the standard error
        (Gap("corr", 0.01, 0.04, [-0.2, 0.22], [0.04]), False),  # near zero
        (Gap("hits", 4.0, 8.0, [3.0, 5.0], [8.0]), False),  # a sum
        (Gap("swav_loss", 2.0, 3.0, [1.9, 2.1], [3.0]), False),
        (Gap("cox_nll", 2.0, 4.0, [1.9, 2.1], [4.0]), False),
        (Gap("val_aux_loss", 1.6, 1.3, [1.2, 2.0], [1.3]), False),
        (Gap("classes_seen", 3.3, 4.0, [2.6, 4.0], [4.0]), False),  # an unknown name, and no score's range
        (Gap("val_score", 0.33, 0.4, [0.26, 0.4], [0.4]), True),
        (Gap("corr", math.nan, 0.5, [math.nan, 0.5], [0.5]), False),
    ],
)
def test_which_gaps_count(gap, counts):
    assert gap.counts() == counts


def test_the_value_of_each_batch_follows_from_the_running_means():
    running = [{"a": MetricValue(1.0, 4)}, {"a": MetricValue(1.0, 4)}, {"a": MetricValue(2.0, 6)}]
    assert batch_values(running) == {"a": [1.0, 4.0]}


def test_names():
    assert [direction(name) for name in ("val/BinaryAUROC", "dice_loss", "score")] == [1, -1, 0]
    assert [is_diagnostic(name) for name in ("step_time", "z/std", "rank_corr", "f1_max")] == [True, True, False, False]


Pair = collections.namedtuple("Pair", "x names")


@dataclasses.dataclass(frozen=True)
class Record:
    pair: Pair
    task: str


def test_batches_are_joined_in_their_own_containers():
    parts = [{"r": Record(Pair(X[:2], ["a", "b"]), "t")}, {"r": Record(Pair(X[2:3], ["c"]), "t")}]
    joined = join_batches(parts, [2, 1])["r"]
    assert torch.equal(joined.pair.x, X[:3])
    assert (joined.pair.names, joined.task) == (["a", "b", "c"], "t")


@pytest.mark.parametrize("parts", [[X[:1], X[:1, :4]], [{"tokens": 3}, {"tokens": 4}], [{"a": X[:1]}, {"b": X[:1]}]])
def test_unlike_batches_are_not_joined(parts):
    with pytest.raises(NotStackedError):
        join_batches(parts, [1, 1])


@pytest.mark.parametrize(("seconds_per_row", "batches"), [(1e-5, 20), (0.006, 4), (0.03, 1), (0.1, 0)])
def test_a_slow_model_gets_fewer_batches(seconds_per_row, batches):
    assert affordable_batches(20, 32, seconds_per_row, Budget(seconds=10)) == batches


@pytest.mark.parametrize(
    ("shares", "expected"),
    [
        (
            [Share(1.0, "mean", 32), Share(0.2, "mean", 32)],
            "Rank 0 logged 1, but the mean over all 2 processes is 0.6.",
        ),
        ([Share(30.0, "sum", 32), Share(31.0, "sum", 32)], "the sum over all 2 processes is 61."),
        ([Share(1.0, "torchmetric", 32), Share(0.2, "torchmetric", 32)], "sync_on_compute=True"),
        ([Share(0.8, "mean", 32), Share(0.6, "mean", 32)], None),  # few samples
        ([Share(0.0, "mean", 21), Share(1 / 21, "mean", 21)], None),  # one wrong sample
        ([Share(0.1, "mean", 999), Share(0.5, "mean", 999, variance=0.16)], None),  # one hard batch
        ([Share(0.8, "mean", 10**6), Share(0.78, "mean", 10**6)], None),
        ([Share(61.0, "sum", 32), Share(61.0, "sum", 32)], None),
        ([Share(math.nan, "mean", 32), Share(0.5, "mean", 32)], None),
    ],
)
def test_when_a_share_stands_apart(shares, expected):
    findings = findings_on_shares([{"score": share} for share in shares])
    assert [expected in str(finding) for finding in findings] == ([True] if expected else [])


def test_shares_and_repeats_of_two_processes_and_their_fixes():
    run_python("-m", "tests.parity.score_processes")
    run_two_ranks(fit_in_each_rank)
    runs = json.loads(Path("forked.json").read_text()) | json.loads(Path("launched.json").read_text())
    alone = runs["one process"]["logged"]

    ((kind, path, message),) = runs["unsynced"]["warnings"]
    assert (kind, path) == ("score-of-one-process", "val_mae")
    assert f"logged {runs['unsynced']['logged']:.4g}, but the mean over all 2 processes is {alone:.4g}." in message
    assert "The same holds for at_the_end." in message
    assert runs["unsynced, in validate"]["warnings"] == runs["unsynced"]["warnings"]
    assert runs["synced"] == {"logged": pytest.approx(alone), "warnings": []}

    ((kind, path, message),) = runs["repeated"]["warnings"]
    assert (kind, path) == ("repeated-samples", "val_mae")
    assert "11 samples do not divide among 2 processes" in message
    assert f"is {runs['repeated']['logged']:.4g} with the first sample counted twice, and 2 with each" in message
    assert runs["not dealt"] == {"logged": pytest.approx(2), "warnings": []}
    assert runs["ordinary"]["warnings"] == []


class Normalised(Classifier):
    def __init__(self, momentum=0.1):
        super().__init__()
        self.save_hyperparameters()
        self.norm = nn.BatchNorm1d(16, momentum=momentum)
        self.later = nn.BatchNorm1d(8, momentum=momentum)

    def forward(self, x):
        return self.later(self.head(self.norm(x)))


def fit_normalised(model, x, epochs, val=None):
    data = loader(x, Y, batch_size=16)
    guard = DeviceGuard(every_n_epochs=100)
    return fit(model, val or data, train=data, guard=guard, max_epochs=epochs, check_val_every_n_epoch=epochs)


def test_batches_with_their_own_offsets_name_the_layer_and_the_fix_restores_the_score():
    recordings = X.view(8, 16, 16) + 12 * torch.randn(8, 1, 16)
    (finding,), logged = fit_normalised(Normalised(), recordings.flatten(0, 1), 3)
    assert (finding.kind, finding.path) == ("batch-norm-statistics", "norm")
    assert f"val_acc is {logged['val_acc']:.4g} with BatchNorm's running statistics" in finding.message
    assert "normalise each source" in finding.fix
    findings, fixed = fit_normalised(Normalised(), (recordings - recordings.mean(1, keepdim=True)).flatten(0, 1), 3)
    assert findings == []
    assert fixed["val_acc"] > 0.9 > 0.6 > logged["val_acc"]


def test_a_tiny_momentum_is_named_and_the_default_mends_it():
    (finding,), _ = fit_normalised(Normalised(0.001), X + 20, 8)
    assert "momentum=0.1" in finding.fix
    findings, fixed = fit_normalised(Normalised(0.1), X + 20, 8)
    assert findings == []
    assert fixed["val_acc"] > 0.9


def test_validation_data_that_is_prepared_otherwise_is_named_after_a_long_run():
    (finding,), _ = fit_normalised(Normalised(), X, 13, val=loader(X[:97] + 20, Y[:97]))
    assert finding.path == "norm"
    assert "prepare the training and validation data alike" in finding.fix


def test_single_samples_are_joined_and_a_momentum_from_keras_is_named():
    (finding,), _ = fit_normalised(Normalised(0.99), X, 3, val=loader(X[:32] + 20, Y[:32], batch_size=1))
    assert "weight of the newest batch" in finding.fix


def test_a_later_dataloader_may_hold_shifted_data():
    class Robustness(Normalised):
        def validation_step(self, batch, batch_idx, dataloader_idx):
            super().validation_step(batch, batch_idx)

    findings, logged = fit_normalised(Robustness(), X, 13, val=[loader(), loader(X + 20, Y)])
    assert logged["val_acc/dataloader_idx_1"] < 0.5
    assert findings == []


def test_statistics_that_lag_in_a_short_run_get_no_warning():
    findings, logged = fit_normalised(Normalised(), X / 20 + 5, 2)
    assert logged["val_acc"] < 0.5
    assert findings == []


def test_how_long_statistics_may_lag():
    assert [may_only_lag(momentum, 50) for momentum in (0.1, None, 0.01, 0.001, 0.0)] == [True] * 3 + [False] * 2
    assert [may_only_lag(momentum, 200) for momentum in (0.1, None, 0.01)] == [False, False, True]


def test_a_loss_judges_only_where_no_other_score_does():
    assert gains({"loss": 0.02, "acc": 1.0}, {"loss": 0.001, "acc": 1.0}) == [Gain("acc", 1, 1.0, 1.0)]
    assert gains({"loss": 2.0, "x": 1.0}, {"loss": 0.5, "x": 9.0}) == [Gain("loss", -1, 2.0, 0.5)]
    assert [Gain("acc", 1, 0.6, 0.8).is_large(samples) for samples in (16, 256)] == [False, True]
