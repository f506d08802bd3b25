"""Where the curves are not what Lightning logged, the guard says why."""

import pytest
from torchmetrics import Accuracy, MeanMetric

from tests.parity.test_earned_pass import fit
from tests.toys import Classifier


class WithMetric(Classifier):
    def __init__(self):
        super().__init__()
        self.hits = Accuracy("multiclass", num_classes=8)

    def validation_step(self, batch, batch_idx):
        self.hits(self(batch[0]), batch[1])
        self.log("val_acc", self.hits)


class Shared(WithMetric):
    def training_step(self, batch, batch_idx):
        self.hits(self(batch[0]), batch[1])
        return super().training_step(batch, batch_idx)


class SharedForBatchValues(Shared):
    def validation_step(self, batch, batch_idx):
        self.log("val_acc", self.hits(self(batch[0]), batch[1]))


class NeverReset(WithMetric):
    def validation_step(self, batch, batch_idx):
        self.hits.update(self(batch[0]), batch[1])

    def on_validation_epoch_end(self):
        self.log("val_acc", self.hits.compute())


class ResetAtStart(NeverReset):
    def on_validation_epoch_start(self):
        self.hits.reset()


class ByEndHook(Classifier):
    def on_validation_epoch_end(self):
        self.log("norm", self.head.weight.norm())


class ChangedByEndHook(Classifier):
    def __init__(self):
        super().__init__()
        self.mean = MeanMetric()

    def validation_step(self, batch, batch_idx):
        self.mean.update(self(batch[0]).abs().mean())
        self.log("size", self.mean)

    def on_validation_epoch_end(self):
        self.log("size", 100.0)


@pytest.mark.parametrize(
    ("model", "found", "words"),
    [
        (WithMetric, [], ""),
        (SharedForBatchValues, [], ""),
        (ResetAtStart, [], ""),
        (Shared, [("warning", "metric-not-reset", "hits")], "shared with training_step. So val_acc"),
        (NeverReset, [("warning", "metric-not-reset", "hits")], "call self.hits.reset() in on_validation_epoch_start"),
        (ByEndHook, [("note", "metric-not-compared", "norm")], "on_validation_epoch_end computes it"),
        (ChangedByEndHook, [("note", "logged-differs", "size")], "A hook then changed the metric"),
    ],
)
def test_one_finding_says_why(model, found, words):
    guard = fit(model(), max_epochs=2)
    assert [(finding.severity, finding.kind, finding.path) for finding in guard.findings] == found
    assert all(words in str(finding) and finding.fix for finding in guard.findings)
    assert guard.reports[-1].verdict == "pass"


def test_lines_that_part_on_a_pass_get_a_note_with_the_metric():
    class Annealed(Classifier):
        weight = 0.0

        def on_train_start(self):
            self.weight = 2.0

        def validation_step(self, batch, batch_idx):
            self.log("val_loss", self.training_step(batch, 0) * (1 + self.weight))

    guard = fit(Annealed())
    (note,) = guard.findings
    assert (guard.reports[0].verdict, guard.reports[0].metrics["parity/val_loss/gap"] > 0) == ("pass", True)
    assert "the live and reloaded curves of val_loss differ" in note.message
