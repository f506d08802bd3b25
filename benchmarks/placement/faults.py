"""Runs that fail on an accelerator, each with the name that an explanation must give."""

import copy

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence
from torchmetrics import Accuracy

from benchmarks.placement.harness import Case, Frozen, Sample, X, Y, classify, fields


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.randn(16, 4)

    def forward(self, x):
        return self.table[: len(x)]


class Masked(nn.Module):
    def forward(self, x):
        causal = torch.ones(len(x), 4).triu() == 0
        return x.masked_fill(causal, 0.0)


class ToDouble(nn.Module):
    def forward(self, x):
        widened = x.double()
        return widened * 2


def by_attribute(self, batch):
    return functional.cross_entropy(self.head(batch.image), batch.label)


def by_either(self, batch):
    return classify(self, batch) if isinstance(batch, dict) else by_attribute(self, batch)


def through_locals(self, batch):
    x = batch.views[1]
    x = (x - x.mean()) / x.std()
    x = x.view(len(x), -1)
    return self.head(x).sum()


def through_net(self, batch):
    return self.net(batch["image"]).sum()


def made_in_forward(self, batch):
    hidden = self.head(batch["image"])
    noise = torch.randn(hidden.shape)
    return (hidden + 0.1 * noise).sum()


def made_inline(self, batch):
    joined = torch.cat(
        [
            self.head(batch["image"]),
            torch.zeros(8, 1),
        ],
        dim=1,
    )
    return joined.sum()


def initial_state(self, batch):
    h0, c0 = torch.zeros(1, 4, device=self.device), torch.zeros(1, 4)
    return self.rnn(batch["image"], (h0, c0))[0].sum()


def thrown_away(self, batch):
    offset = torch.ones(4)
    offset.to(self.device)
    return (self.head(batch["image"]) + offset).sum()


def field_thrown_away(self, batch):
    x = batch.image
    x.to(self.device)
    return self.head(x).sum()


def counted_lengths(self, batch):
    counts = (batch["image"] != 0).sum(1)
    return pack_padded_sequence(self.head(batch["image"]), counts, batch_first=True).data.sum()


def moved_back(self, batch):
    scores = self.head(batch["image"]).cpu()
    return functional.cross_entropy(scores, batch["label"])


def in_comprehension(self, batch):
    return sum([layer(batch["image"]).sum() for layer in self.branches])


def layer_in_step(self, batch):
    squash = nn.Linear(4, 1)
    return squash(self.head(batch["image"])).sum()


def with_metric(self, batch):
    self.metrics["acc"](self.head(batch["image"]), batch["label"])
    return classify(self, batch)


def to_numpy(self, batch):
    predictions = self.head(batch["image"]).argmax(1)
    predictions.detach().numpy()


def into_numpy(self, batch):
    confidence = self.head(batch["image"]).detach()
    np.percentile(confidence, 50)


def packed(self, batch):
    sequences = pack_padded_sequence(batch["image"][..., None], batch["lengths"], True, enforce_sorted=False)
    return self.head(sequences.data[:4, 0]).sum()


def unpacked(self, batch):
    x, y = batch
    x = x.flatten(1) / 2
    return functional.cross_entropy(self.head(x), y)


def popped(self, batch):
    label = batch.pop("label")
    return functional.cross_entropy(self.head(batch["image"]), label)


def numpy_noise(self, batch):
    jitter = torch.from_numpy(np.ones(4)).to(self.device)
    return self.head(batch["image"] + jitter).sum()


def functional_call(self, batch):
    return functional.linear(batch["image"] * 2, weight=self.head.weight).sum()


def accuracy():
    return {"metrics": {"acc": Accuracy("multiclass", num_classes=4)}}


def sequence(*layers):
    return lambda: {"net": nn.Sequential(*copy.deepcopy(layers), nn.Linear(4, 4))}


def image(**changes):
    return {"batch": fields(**changes), "path": 'batch["image"]'}


def label(**changes):
    return {"batch": fields(**changes), "path": 'batch["label"]'}


SAMPLE = Sample(image=X, label=Y)
FAULTS = [
    Case("custom batch object", by_attribute, SAMPLE, path="batch.image", fix=".to(device)"),
    Case("custom batch in one loader", by_either, validation=(fields(), SAMPLE), path="batch.image", fix="repair"),
    Case("batch field through locals", through_locals, Sample(views=[X, X + 1]), path="batch.views[1]", fix="repair"),
    Case("frozen dataclass", by_attribute, Frozen(X, Y), path="batch", fix="frozen=True"),
    Case("NumPy array in the batch", **image(image=X.numpy()), fix="torch.as_tensor"),
    Case("tensor made in the step", made_in_forward, path="noise", fix="device=self.device"),
    Case("tensor made inline, over several lines", made_inline, path="torch.zeros(8, 1)", fix="device=self.device"),
    Case("mask made in a nested module", through_net, state=sequence(Masked()), path="causal", fix="device=x.device"),
    Case("initial LSTM state", initial_state, state=lambda: {"rnn": nn.LSTM(4, 4)}, path="c0", fix="device="),
    Case(".to(device) thrown away", thrown_away, path="offset", fix="offset = offset.to(self.device)"),
    Case(".to(device) of a field thrown away", field_thrown_away, SAMPLE, path="batch.image", fix="x.to(self.device)"),
    Case("lengths counted on the device", counted_lengths, path="counts", fix="counts.cpu()"),
    Case(
        "float64 input to BatchNorm",
        through_net,
        state=sequence(nn.BatchNorm1d(4)),
        **image(image=X.double()),
        fix=".float()",
    ),
    Case("output moved to the CPU", moved_back, path="scores", fix="drop that conversion"),
    Case(
        "plain tensor attribute",
        lambda self, batch: self.head(batch["image"] @ self.mix).sum(),
        state=lambda: {"mix": torch.eye(4)},
        path="mix",
        fix='register_buffer("mix"',
    ),
    Case(
        "attribute returned by a submodule",
        lambda self, batch: self.head(batch["image"] + self.positions(batch["image"])).sum(),
        state=lambda: {"positions": Positions()},
        path="positions.table",
        fix="register_buffer",
    ),
    Case(
        "distribution attribute",
        lambda self, batch: self.prior.log_prob(self.head(batch["image"])).sum(),
        state=lambda: {"prior": torch.distributions.Normal(torch.zeros(4), torch.ones(4))},
        path="prior.loc",
        fix="register_buffer",
    ),
    Case(
        "layers in a list",
        in_comprehension,
        state=lambda: {"branches": [nn.Linear(4, 4)]},
        path="branches[0]",
        fix="nn.ModuleList",
    ),
    Case("layer made in the step", layer_in_step, path="squash", fix="__init__"),
    Case(
        "layer left on the CPU",
        through_net,
        state=sequence(),
        hooks={"on_train_start": lambda self: self.net.cpu()},
        path="net.0.weight",
        fix="Trainer",
    ),
    Case("metric in a dict", with_metric, state=accuracy, path='metrics["acc"]', fix="nn.ModuleDict"),
    Case(".numpy() on the device", to_numpy, path="predictions", fix=".cpu()"),
    Case("NumPy function on the device", into_numpy, path="confidence", fix=".cpu()"),
    Case("lengths on the device", packed, fields(lengths=Y + 1), path='batch["lengths"]', fix=".cpu()"),
    Case("float64 input", **image(image=X.double()), fix=".float()"),
    Case("float64 input, unpacked and scaled", unpacked, (X.double(), Y), path="batch[0]", fix=".float()"),
    Case("float64 input to a function", functional_call, **image(image=X.double()), fix=".float()"),
    Case(
        "float64 input deep in a Sequential",
        through_net,
        state=sequence(nn.Flatten(), nn.Sequential(nn.ReLU())),
        **image(image=X.double()),
        fix=".float()",
    ),
    Case(
        "float64 input to an LSTM",
        lambda self, batch: self.net(batch["image"])[0].sum(),
        state=lambda: {"net": nn.LSTM(4, 4)},
        **image(image=X.double()),
        fix=".float()",
    ),
    Case("float64 from NumPy in the step", numpy_noise, path="jitter", fix=".float()"),
    Case("float64 from an earlier layer", through_net, state=sequence(ToDouble()), path="widened", fix=".float()"),
    Case(
        "uint8 input to a convolution",
        through_net,
        state=sequence(nn.Conv1d(8, 8, 1)),
        **image(image=X.abs().byte()),
        fix="255",
    ),
    Case(
        "model turned to double", state=lambda: {"head": nn.Linear(4, 4).double()}, path="head.weight", fix=".double()"
    ),
    Case(
        "one layer turned to double",
        through_net,
        state=sequence(nn.Linear(4, 4), nn.Linear(4, 64).double(), nn.Linear(64, 4)),
        path="net.1.weight",
        fix=".double()",
    ),
    Case("float labels", **label(label=Y.float()), fix=".long()"),
    Case("int32 labels, popped from the batch", popped, **label(label=Y.int()), fix=".long()"),
    Case(
        "integer targets for BCE",
        lambda self, batch: functional.binary_cross_entropy(self.head(batch["image"])[:, 0].sigmoid(), batch["label"]),
        **label(label=Y % 2),
        fix=".float()",
    ),
    Case("float token ids", through_net, state=sequence(nn.Embedding(4, 4)), **image(image=Y.float()), fix=".long()"),
    Case(
        "integer mask",
        lambda self, batch: self.head(batch["image"]).masked_fill(batch["label"], 0).sum(),
        **label(label=Y[:4] % 2),
        fix=".bool()",
    ),
]
