"""Runs that are right, but that a naive comparison of tensors with parameters would flag."""

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils import prune
from torch.nn.utils.rnn import pack_padded_sequence, pack_sequence
from torchmetrics import Accuracy

from benchmarks.placement.harness import Case, Sample, X, Y, classify, fields


class Movable(Sample):
    def to(self, device):
        return Movable(image=self.image.to(device), lengths=self.lengths)


def scaled(self, batch):
    return self.head(batch["image"] / 255).sum()


def weighted(self, batch):
    return (cross_entropy(self.head(batch["image"]), batch["label"], reduction="none") * batch["weight"]).mean()


def packed(self, batch):
    image, lengths = batch.values() if isinstance(batch, dict) else (batch.image, batch.lengths)
    return self.head(pack_padded_sequence(image[..., None], lengths, True, False).data[:4, 0]).sum()


def keep_lengths(self, batch, device, dataloader_idx):
    return {"image": batch["image"].to(device), "lengths": batch["lengths"]}


def return_lengths(self, batch, dataloader_idx):
    return {**batch, "lengths": batch["lengths"].cpu()}


def across_devices(self, batch):
    return self.head(self.table(batch["label"].cpu()).to(self.head.weight.device)).sum()


def with_teacher(self, batch):
    return (self.head(batch["image"]) - self.teacher[0](batch["image"].cpu()).to(self.device)).sum()


def with_metrics(self, batch):
    self.metrics["acc"](self.head(batch["image"]), batch["label"])
    return classify(self, batch)


def under_autocast(self, batch):
    with torch.autocast("cpu", torch.bfloat16):
        return nn.functional.linear(batch["image"].cpu(), self.head.weight.cpu()).float().sum()


def aliases():
    head = nn.Linear(4, 4)
    return {"head": head, "stages": [head, nn.ReLU()], "decayed": [head.weight], "rnn": nn.LSTM(4, 4)}


LENGTHS = {"image": X, "lengths": Y + 1}
HEALTHY = [
    Case("plain batch", validation=(fields(), fields())),
    Case("uint8 images scaled in the step", scaled, fields(image=X.abs().byte())),
    Case("float64 sample weights", weighted, fields(weight=torch.ones(8).double())),
    Case("strings, masks and arrays beside the tensors", batch=fields(id=["a"] * 8, mask=Y > 1, raw=X.numpy())),
    Case(
        "0-dim tensor on the CPU",
        lambda self, batch: classify(self, batch) * self.scale * batch["extra"].gain,
        fields(extra=Sample(gain=torch.tensor(2.0))),
        lambda: {"scale": torch.tensor(0.5)},
    ),
    Case(
        "index tensor on the CPU",
        lambda self, batch: self.head(batch["image"])[:, self.order].sum(),
        state=lambda: {"order": torch.tensor([1, 0])},
    ),
    Case(
        "attribute moved where it is used",
        lambda self, batch: self.head(batch["image"] @ self.mix.to(self.device)).sum(),
        state=lambda: {"mix": torch.eye(4)},
    ),
    Case("lengths kept by the transfer hook", packed, LENGTHS, hooks={"transfer_batch_to_device": keep_lengths}),
    Case("lengths sent back after the transfer", packed, LENGTHS, hooks={"on_after_batch_transfer": return_lengths}),
    Case("batch class with its own .to", packed, Movable(**LENGTHS)),
    Case("packed sequence", lambda self, batch: self.head(batch.data).sum(), pack_sequence([X, X[:3]])),
    Case("bf16 input under autocast", under_autocast, fields(image=X.bfloat16())),
    Case(
        "bf16-true",
        batch=fields(image=torch.randn(512, 4), label=Y.repeat(64)),
        state=lambda: {"norm": nn.BatchNorm1d(4)},
        precision="bf16-true",
    ),
    Case("64-true", precision="64-true"),
    Case(
        "embedding kept on the CPU on purpose",
        across_devices,
        state=lambda: {"table": nn.Embedding(4, 4)},
        hooks={"on_fit_start": lambda self: self.table.cpu()},
    ),
    Case(
        "frozen teacher kept out of the tree",
        with_teacher,
        state=lambda: {"teacher": [nn.Linear(4, 4).requires_grad_(False)]},
    ),
    Case("lists that alias registered layers", state=aliases),
    Case("pruned layer", state=lambda: {"head": prune.l1_unstructured(nn.Linear(4, 4), "weight", 0.5)}),
    Case(
        "metrics in a ModuleDict",
        with_metrics,
        state=lambda: {"metrics": nn.ModuleDict({"acc": Accuracy("multiclass", num_classes=4)})},
    ),
]
