"""Models that are good in validation and bad on one sample, and those that only look so."""

import collections
import dataclasses
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader

from lightning_devguard import DeviceGuard
from lightning_devguard.parity.replay.rows import NotStackedError, has_long_sequences, take_first_tokens, take_rows
from lightning_devguard.state.equality import same
from tests.toys import Classifier, X, Y, loader, make_trainer, problems


class Net(Classifier):
    """`features` maps a batch of 16 numbers each to another."""

    def __init__(self):
        super().__init__()
        self.embed, self.middle = nn.Linear(4, 16), self.make_middle()

    def make_middle(self):
        return nn.Linear(16, 16)

    def features(self, x):
        return self.middle(x)

    def forward(self, x):
        return self.head(self.features(x))


class Padded(Net):
    def kept(self, x):
        return nn.utils.rnn.pad_sequence([row[: 1 + int((row > 0).sum()) % 4] for row in x.view(-1, 4, 4)], True)

    def features(self, x):
        return self.embed(self.kept(x)).mean(1)


class Masked(Padded):
    def features(self, x):
        mask = (kept := self.kept(x)).ne(0).any(-1, keepdim=True)
        return (self.embed(kept) * mask).sum(1) / mask.sum(1)


class BatchStatistics(Net):
    def make_middle(self):
        return nn.BatchNorm1d(16, track_running_stats=False)


class RunningStatistics(Net):
    def make_middle(self):
        return nn.BatchNorm1d(16)


class SequenceFirst(Net):
    def make_middle(self):
        return nn.MultiheadAttention(16, 2)

    def features(self, x):
        return self.middle(*[self.embed(x.view(-1, 4, 4))] * 3)[0].mean(1)


class Transposed(SequenceFirst):
    def features(self, x):
        return self.middle(*[self.embed(x.view(-1, 4, 4)).transpose(0, 1)] * 3)[0].mean(0)


class SoftmaxOverSamples(Net):
    def make_middle(self):
        return nn.Softmax(0)


class ScaledInTheStep(Net):
    def validation_step(self, batch, batch_idx):
        super().validation_step([batch[0] / batch[0].abs().max(), batch[1]], batch_idx)


class Squeezed(Net):
    def forward(self, x):
        return super().forward(x).squeeze()


class Contrastive(Net):
    def features(self, x):
        return self.middle(x) * (x @ self.middle(x).T).log_softmax(1).diagonal()[:, None]


class Neighbours(Net):
    def features(self, x):
        return (torch.cdist(x, x) < 9).float() @ self.middle(x)


class Graph(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("edges", torch.arange(32).roll(1))

    def features(self, x):
        return self.middle(x + x[self.edges])


class Sets(Net):
    def features(self, x):
        return self.middle(x - x.mean(0))


class Samples(Net):
    def features(self, x):
        return self.middle(x + torch.randn_like(x))


class Functional(Net):
    def features(self, x):
        return functional.dropout(x, 0.3)


class Attention(Net):
    def features(self, x):
        return functional.scaled_dot_product_attention(*[x.view(-1, 4, 4)] * 3, dropout_p=0.3).flatten(1)


class MadeInForward(Net):
    def features(self, x):
        return nn.Dropout(0.3)(x)


class MonteCarlo(Net):
    def features(self, x):
        return functional.dropout(x, 0.3, training=True)


class FollowsTheMode(Samples):
    def features(self, x):
        return functional.dropout(super().features(x), 0.3, training=self.training)


def fit(model, val=None, **options):
    make_trainer(guard := DeviceGuard(), **options).fit(model, loader(), val or loader())
    assert guard.reports[-1].verdict == "pass"
    return guard


class TestThroughATrainer:
    @pytest.mark.parametrize(
        ("model", "path", "words"),
        [
            (Padded, "head", "mask the padding"),
            (BatchStatistics, "middle", "track_running_stats=True"),
            (SequenceFirst, "middle", "batch_first=True"),
            (SoftmaxOverSamples, "middle", "softmax over axis 0"),
            (ScaledInTheStep, "middle", "the code before that call"),
        ],
    )
    def test_the_first_layer_that_depends_on_the_batch_is_named(self, model, path, words):
        (warning,) = problems(fit(model()).findings)
        assert (warning.kind, warning.path) == ("batch-dependent", path)
        assert words in warning.fix

    @pytest.mark.parametrize(
        "model", [Masked, RunningStatistics, Transposed, Squeezed, Contrastive, Neighbours, Graph, FollowsTheMode]
    )
    def test_healthy_models_get_no_warning(self, model):
        assert problems(fit(model()).findings) == []

    def test_rows_are_samples_only_if_the_dataloader_stacked_them(self):
        bags = DataLoader(list(zip(X.split(32), Y.split(32), strict=True)), batch_size=None)
        assert fit(Sets(), bags).findings == []
        assert [finding.kind for finding in fit(Sets(), [loader(batch_size=500), bags]).findings] == ["batch-dependent"]

    def test_a_file_that_you_have_on_a_device(self, accelerator):
        make_trainer(enable_checkpointing=True).fit(SoftmaxOverSamples(), loader(), loader())
        trainer = make_trainer(guard := DeviceGuard(), **accelerator)
        trainer.validate(SoftmaxOverSamples(), loader(), ckpt_path="checkpoints/epoch=0-step=4.ckpt", verbose=False)
        assert [finding.kind for finding in problems(guard.findings)] == ["batch-dependent"]

    @pytest.mark.parametrize(
        ("model", "severity", "words"),
        [
            (Functional, "warning", "training=self.training"),
            (Attention, "warning", "dropout_p=p if self.training"),
            (MadeInForward, "warning", "create that layer in __init__"),
            (MonteCarlo, "note", "Monte Carlo"),
        ],
    )
    def test_dropout_that_stays_on_is_named_with_its_line(self, model, severity, words):
        (finding,) = fit(model()).findings
        assert (finding.severity, finding.kind) == (severity, "dropout-in-eval")
        assert f"test_serving.py, line {model.features.__code__.co_firstlineno + 1}" in finding.message
        assert words in (finding.fix if severity == "warning" else finding.message)


def test_rows_are_taken_from_an_attribute_that_is_no_field_of_a_dataclass():
    batch = dataclasses.make_dataclass("boxed", ["x"])(torch.arange(3))
    batch.mask = batch.x > 1
    assert take_rows(batch, 3, [2]).mask.tolist() == [True]


def test_rows_are_taken_from_every_kind_of_batch():
    pair = collections.namedtuple("pair", "x names")
    boxed = dataclasses.make_dataclass("boxed", ["x"], frozen=True, slots=True)
    batch = {"a": pair(torch.arange(3), ["a", "b", "c"]), "b": [boxed(torch.arange(3).numpy()), "train", None]}
    assert take_rows(batch, 3, [2]) == {"a": pair(2, ["c"]), "b": [boxed(2), "train", None]}
    assert len(batch["a"].x) == 3
    with pytest.raises(NotStackedError):
        take_rows({"x": torch.ones(3, 4), "edges": torch.ones(2, 5)}, 3, [0])


def test_long_sequences_are_cut_with_their_masks_and_nothing_else_is():
    ids = torch.arange(600).view(2, 300)
    batch = {"ids": ids, "mask": ids > 9, "weights": torch.ones(2, 300, 3), "image": torch.ones(2, 200), "y": ids[:, 0]}
    assert has_long_sequences(batch)
    short = take_first_tokens(batch)
    shapes = {"ids": (2, 64), "mask": (2, 64), "weights": (2, 64, 3), "image": (2, 200), "y": (2,)}
    assert {name: tensor.shape for name, tensor in short.items()} == shapes
    assert torch.equal(short["ids"], ids[:, :64])
    assert batch["ids"] is ids
    assert not has_long_sequences([ids[:, :100], ids.float()])


def test_the_hash_that_a_generation_config_keeps_is_no_difference():
    def config(hashed, beams):
        return SimpleNamespace(_original_object_hash=hashed, beams=beams)

    assert same(config(1, beams=4), config(2, beams=4))
    assert not same(config(1, beams=4), config(1, beams=5))
