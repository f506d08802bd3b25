"""Four small architectures on one task, as the base of every planted fault and healthy control."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import lightning.pytorch as pl
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

WIDTH, CLASSES = 16, 4
_generator = torch.Generator().manual_seed(0)
Y = torch.arange(384) % CLASSES
X = torch.randn(CLASSES, 8, 8, generator=_generator)[Y] + 1.5 * torch.randn(384, 8, 8, generator=_generator)


def loaders() -> tuple[DataLoader, DataLoader]:
    return DataLoader(TensorDataset(X[:256], Y[:256]), 32), DataLoader(TensorDataset(X[256:], Y[256:]), 64)


class Lstm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm = nn.LSTM(8, WIDTH, batch_first=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.lstm(x)[0].mean(1)


def _cnn() -> nn.Module:
    convolution = nn.Unflatten(1, (1, 8)), nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU()
    return nn.Sequential(*convolution, nn.Flatten(), nn.Linear(144, WIDTH))


def _transformer() -> nn.Module:
    layer = nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", batch_first=True)
    return nn.Sequential(nn.TransformerEncoder(layer, 2), nn.Flatten(), nn.Linear(64, WIDTH))


BODIES: dict[str, Callable[[], nn.Module]] = {
    "mlp": lambda: nn.Sequential(nn.Flatten(), nn.Linear(64, WIDTH), nn.ReLU(), nn.Dropout(0.1)),
    "cnn": _cnn,
    "lstm": Lstm,
    "transformer": _transformer,
}


class Base(pl.LightningModule):
    """`neck.0`, two levels down, is where most cases put their own layer."""

    def __init__(self, arch: str = "mlp") -> None:
        super().__init__()
        self.save_hyperparameters("arch", logger=False)
        self.body = BODIES[arch]()
        self.neck = nn.Sequential(self.make_neck())
        self.head = nn.Linear(WIDTH, CLASSES)

    def make_neck(self) -> nn.Module:
        return nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.neck(self.body(x)))

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch: list[Tensor]) -> Any:
        logits = self(batch[0])
        self.log("val_acc", (logits.argmax(1) == batch[1]).float().mean())
        return logits

    def configure_optimizers(self) -> Any:
        return torch.optim.Adam(self.parameters(), 0.01)


class Scale(nn.Module):
    """Multiplies by `factor`: a number, an array or a tensor kept as a plain attribute."""

    def __init__(self, factor: Any = 1.0) -> None:
        super().__init__()
        self.factor = factor

    def forward(self, x: Tensor) -> Tensor:
        return x * torch.as_tensor(self.factor).to(x)


def buffered(values: Tensor, persistent: bool) -> Scale:
    layer = Scale()
    del layer.factor
    layer.register_buffer("factor", values, persistent=persistent)
    return layer


@dataclass(frozen=True)
class Case:
    """A fault has the `kind` and `path` that must be named; a healthy control has neither."""

    model: type[Base]
    kind: str = ""
    path: str = ""
    arguments: dict[str, Any] = field(default_factory=dict)
    callbacks: Callable[[], list[pl.Callback]] = list
    trainer: dict[str, Any] = field(default_factory=dict)
    needs_device: bool = False
