"""Healthy controls: each looks like some fault, and must pass without a warning."""

import time
from typing import Any

import torch
import torchmetrics
from lightning.pytorch import callbacks
from lightning.pytorch.callbacks import ModelPruning
from torch import Tensor, nn

from benchmarks.parity.models import CLASSES, WIDTH, Base, Case, Scale, buffered


class Buffered(Base):
    def make_neck(self) -> nn.Module:
        return buffered(torch.randn(WIDTH), persistent=True)


class FixedTable(Base):
    def make_neck(self) -> nn.Module:
        return nn.Sequential(buffered(torch.arange(1.0, WIDTH + 1).sin(), False), Scale(torch.linspace(1, 2, WIDTH)))


class Cache(nn.Module):
    table: Tensor | None = None

    def forward(self, x: Tensor) -> Tensor:
        if self.table is None or self.table.device != x.device:
            self.table = torch.arange(WIDTH, device=x.device, dtype=x.dtype).cos()
        return x + self.table


class Cached(Base):
    def make_neck(self) -> nn.Module:
        return Cache()


class Bookkeeping(Base):
    def __init__(self, arch: str = "mlp") -> None:
        super().__init__(arch)
        self.outputs: list[Tensor] = []
        self.best, self.steps, self.unused = 0.0, 0, torch.randn(3)

    def on_fit_start(self) -> None:
        self.began = time.monotonic()

    def validation_step(self, batch: list[Tensor]) -> Any:
        logits = super().validation_step(batch)
        self.outputs.append(logits)
        self.steps += 1
        self.log_dict({"steps": float(self.steps), "best": self.best, "seconds": time.monotonic() - self.began})
        return logits

    def on_validation_epoch_end(self) -> None:
        self.best = max(self.best, float(torch.cat(self.outputs).max()))
        self.outputs.clear()


class AnnealedLoss(Base):
    beta = 0.0

    def on_train_epoch_start(self) -> None:
        self.beta += 0.5

    def validation_step(self, batch: list[Tensor]) -> Any:
        logits = self(batch[0])
        self.log("val_loss", nn.functional.cross_entropy(logits, batch[1]) + self.beta * logits.square().mean())
        return logits


class Noise(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x + 0.3 * torch.randn_like(x)


class Sampling(Base):
    def make_neck(self) -> nn.Module:
        return Noise()


class Carry(nn.Module):
    state: Tensor | float = 0.0

    def forward(self, x: Tensor) -> Tensor:
        output = x + 0.5 * self.state
        self.state = output.detach().mean(0)
        return output


class Carried(Base):
    def make_neck(self) -> nn.Module:
        return Carry()

    def on_validation_epoch_start(self) -> None:
        self.neck[0].state = 0.0


class Observer(nn.Module):
    """Rounds to eight bits within a range that every call widens, in eval mode too."""

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("peak", torch.ones(()))

    def forward(self, x: Tensor) -> Tensor:
        self.peak.copy_(0.9 * self.peak + 0.1 * x.detach().abs().max())
        return x + ((x / self.peak * 127).round() * self.peak / 127 - x).detach()


class Quantised(Base):
    def make_neck(self) -> nn.Module:
        return Observer()


class Metrics(Base):
    def __init__(self, arch: str = "mlp") -> None:
        super().__init__(arch)
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=CLASSES)
        scores = {"f1": torchmetrics.F1Score, "recall": torchmetrics.Recall}
        self.scores = torchmetrics.MetricCollection(
            {name: cls("multiclass", num_classes=CLASSES, average="macro") for name, cls in scores.items()}
        )

    def validation_step(self, batch: list[Tensor]) -> Any:
        logits = self.head(self.body(batch[0]))
        self.accuracy(logits, batch[1])
        self.scores.update(logits, batch[1])
        self.log("val_acc", self.accuracy)
        return logits

    def on_validation_epoch_end(self) -> None:
        self.log_dict(self.scores.compute())
        self.scores.reset()


class Tied(Base):
    def make_neck(self) -> nn.Module:
        first, second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        second.weight = first.weight
        return nn.Sequential(first, nn.Tanh(), second)


class Parametrized(Base):
    def make_neck(self) -> nn.Module:
        return nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH))


class SavedArgument(Base):
    def __init__(self, arch: str = "mlp", gain: float = 1.0, rate: float = 0.1) -> None:
        super().__init__(arch)
        self.save_hyperparameters("arch", "gain", logger=False)
        self.rate = rate
        self.neck.extend([Scale(gain), nn.Dropout(rate)])


class Kept(Scale):
    def get_extra_state(self) -> float:
        return self.factor

    def set_extra_state(self, state: float) -> None:
        self.factor = state


class ExtraState(Base):
    def make_neck(self) -> nn.Module:
        return Kept()

    def on_train_epoch_start(self) -> None:
        self.neck[0].factor *= 0.9


class RequiredArgument(Base):
    def __init__(self, arch: str, layer: nn.Module) -> None:
        super().__init__(arch)
        self.neck.append(layer)


class Clipped(Base):
    def on_train_epoch_end(self) -> None:
        self.head.weight.data.clamp_(-0.1, 0.1)


class EditsBatch(Base):
    def validation_step(self, batch: list[Tensor]) -> Any:
        batch[0].mul_(0.5)
        return self(batch.pop(0))


class Pruned(Base):
    def configure_callbacks(self) -> Any:
        return ModelPruning("l1_unstructured", [(self.head, "weight")], amount=0.2, use_lottery_ticket_hypothesis=False)


CONTROLS = {
    "plain": Case(Base),
    "random buffer": Case(Buffered),
    "fixed tables outside state_dict": Case(FixedTable),
    "cache filled by forward": Case(Cached),
    "counters, timers and output lists": Case(Bookkeeping),
    "annealed loss weight": Case(AnnealedLoss),
    "sampling in eval mode": Case(Sampling),
    "carried state, reset to validate": Case(Carried),
    "quantisation observer": Case(Quantised),
    "torchmetrics": Case(Metrics),
    "tied weights": Case(Tied),
    "spectral norm": Case(Parametrized),
    "saved and harmless arguments": Case(SavedArgument, arguments={"gain": 2.0, "rate": 0.3}),
    "extra state": Case(ExtraState),
    "required argument": Case(RequiredArgument, arguments={"layer": nn.Tanh()}),
    "clipped after validation": Case(Clipped),
    "step edits its batch": Case(EditsBatch),
    "validation inside the epoch": Case(Base, trainer={"val_check_interval": 0.4}),
    "pruning": Case(Pruned),
}
if hasattr(callbacks, "EMAWeightAveraging"):
    CONTROLS["Lightning's weight averaging"] = Case(Base, callbacks=lambda: [callbacks.EMAWeightAveraging(decay=0.9)])
