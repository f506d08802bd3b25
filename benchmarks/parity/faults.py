"""Planted faults: each trains and saves without complaint, and reloads as another model or not at all."""

import random
from typing import Any

import lightning.pytorch as pl
import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.parity.models import CLASSES, WIDTH, Base, Case, Scale, X, buffered

NAMES = [f"feature_{index}" for index in range(WIDTH)]
SETTINGS = {"temperature": 1.0}


class DroppedKey(Base):
    def __init__(self, arch: str = "mlp") -> None:
        super().__init__(arch)
        self.strict_loading = False

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        del checkpoint["state_dict"]["head.bias"]


class FilteredStateDict(DroppedKey):
    on_save_checkpoint = Base.on_save_checkpoint

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return {key: value for key, value in super().state_dict(*args, **kwargs).items() if key != "head.bias"}


class ChangedOnSave(Base):
    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["state_dict"]["head.weight"] = (checkpoint["state_dict"]["head.weight"] * 32).round() / 32


class ResetOnLoad(Base):
    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        result = super().load_state_dict(*args, **kwargs)
        nn.init.zeros_(self.head.bias)
        return result


class BuiltInSetup(Base):
    def setup(self, stage: str) -> None:
        self.neck.append(nn.Linear(WIDTH, WIDTH))


class ListedLayers(Base):
    def __init__(self, arch: str = "mlp") -> None:
        super().__init__(arch)
        self.extra = [nn.Linear(WIDTH, WIDTH)]

    def forward(self, x: Tensor) -> Tensor:
        features = self.body(x)
        return self.head(self.extra[0].to(features)(features))


class RandomTensor(Base):
    def make_neck(self) -> nn.Module:
        return Scale(torch.randn(WIDTH))


class RandomArray(Base):
    def make_neck(self) -> nn.Module:
        return Scale(np.random.randn(WIDTH))


class RandomNumber(Base):
    def make_neck(self) -> nn.Module:
        return Scale(random.uniform(0.5, 2))


class RandomBuffer(Base):
    def make_neck(self) -> nn.Module:
        return buffered(torch.randn(WIDTH), persistent=False)


class FittedBuffer(Base):
    def make_neck(self) -> nn.Module:
        return buffered(torch.ones(WIDTH), persistent=False)

    def on_fit_start(self) -> None:
        self.neck[0].factor.copy_(X.std(0).flatten()[:WIDTH])


class AnnealedNumber(Base):
    def make_neck(self) -> nn.Module:
        return Scale()

    def on_train_epoch_start(self) -> None:
        self.neck[0].factor *= 0.9


class FittedDict(Base):
    def __init__(self, arch: str = "mlp") -> None:
        super().__init__(arch)
        self.statistics = {"mean": 0.0}

    def on_train_start(self) -> None:
        self.statistics["mean"] = 0.3

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x - self.statistics["mean"])


class LateAttribute(Base):
    def on_fit_start(self) -> None:
        self.mean = X.mean(0)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x - self.mean.to(x))


class TunedThreshold(Base):
    threshold: float

    def __init__(self, arch: str = "mlp") -> None:
        super().__init__(arch)
        self.threshold = 100.0

    def on_train_epoch_start(self) -> None:
        self.threshold = 0.0

    def validation_step(self, batch: list[Tensor]) -> Any:
        logits = self(batch[0])
        self.log("val_acc", ((logits[:, 0] > self.threshold) == (batch[1] == 0)).float().mean())
        return logits


class UnsavedNumber(Base):
    def __init__(self, arch: str = "mlp", gain: float = 1.0) -> None:
        super().__init__(arch)
        self.neck.append(Scale(gain))


class UnsavedChoice(Base):
    def __init__(self, arch: str = "mlp", smooth: bool = False) -> None:
        super().__init__(arch)
        self.neck.append(nn.Tanh() if smooth else nn.ReLU())


class UnsavedShape(Base):
    def __init__(self, arch: str = "mlp", classes: int = 10) -> None:
        super().__init__(arch)
        self.head = nn.Linear(WIDTH, classes)


class SetOrder(Base):
    def __init__(self, arch: str = "mlp") -> None:
        super().__init__(arch)
        self.ids = {name: index for index, name in enumerate(set(NAMES))}

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.body(x)[:, [self.ids[name] for name in NAMES]])


class MutatedGlobal(Base):
    def on_train_start(self) -> None:
        SETTINGS["temperature"] = 2.0

    def on_fit_end(self) -> None:
        SETTINGS["temperature"] = 1.0

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) / SETTINGS["temperature"]


class Normalised(Base):
    def make_neck(self) -> nn.Module:
        return nn.BatchNorm1d(WIDTH)


class NeverEval(Normalised):
    def on_validation_model_eval(self) -> None:
        pass


class Diverged(Base):
    def on_train_batch_end(self, *args: Any) -> None:
        self.head.bias.data[0] = float("nan")


class Root(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x if self.training else (x - 100).sqrt()


class NanInEval(Base):
    def make_neck(self) -> nn.Module:
        return Root()


class Branch(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.gelu(x) if x.is_cpu else x * torch.sigmoid(1.702 * x)


class DeviceBranch(Base):
    def make_neck(self) -> nn.Module:
        return Branch()


class SwappedAverage(pl.Callback):
    average: list[Tensor] | None = None

    def on_train_batch_end(self, trainer: pl.Trainer, model: pl.LightningModule, *args: Any) -> None:
        now = [parameter.detach().clone() for parameter in model.parameters()]
        self.average = [old.lerp(new, 0.1) for old, new in zip(self.average or now, now, strict=True)]

    def on_validation_start(self, trainer: pl.Trainer, model: pl.LightningModule) -> None:
        for average, parameter in zip(self.average or (), model.parameters(), strict=False):
            held = parameter.detach().clone()
            parameter.data.copy_(average)
            average.copy_(held)

    on_validation_end = on_validation_start


class KeepsTraining(pl.Callback):
    def on_validation_start(self, trainer: pl.Trainer, model: Any) -> None:
        model.neck.train()


class Clamps(pl.Callback):
    def on_fit_start(self, trainer: pl.Trainer, model: Any) -> None:
        model.body.register_forward_hook(lambda layer, args, output: output.clamp(-0.1, 0.1))


FAULTS = {
    "key dropped on save": Case(DroppedKey, "key-missing", "head.bias"),
    "key filtered from state_dict": Case(FilteredStateDict, "key-missing", "head.bias"),
    "key changed on save": Case(ChangedOnSave, "key-changed", "head.weight"),
    "key reset on load": Case(ResetOnLoad, "key-ignored", "head.bias"),
    "layer built in setup": Case(BuiltInSetup, "key-ignored", "neck.1.weight"),
    "layers in a list": Case(ListedLayers, "unregistered-layer", "extra"),
    "random tensor": Case(RandomTensor, "random-state", "neck.0.factor"),
    "random array": Case(RandomArray, "random-state", "neck.0.factor"),
    "random number": Case(RandomNumber, "random-state", "neck.0.factor"),
    "random non-persistent buffer": Case(RandomBuffer, "non-persistent-buffer", "neck.0.factor"),
    "fitted non-persistent buffer": Case(FittedBuffer, "non-persistent-buffer", "neck.0.factor"),
    "annealed number": Case(AnnealedNumber, "changed-by-training", "neck.0.factor"),
    "fitted dict": Case(FittedDict, "changed-by-training", "statistics"),
    "attribute made in a hook": Case(LateAttribute, "changed-by-training", "mean"),
    "tuned threshold": Case(TunedThreshold, "changed-by-training", "threshold"),
    "unsaved number": Case(UnsavedNumber, "unsaved-argument", "gain", {"gain": 2.0}),
    "unsaved choice of layer": Case(UnsavedChoice, "unsaved-argument", "smooth", {"smooth": True}),
    "unsaved shape": Case(UnsavedShape, "unsaved-argument", "classes", {"classes": CLASSES}),
    "ids in set order": Case(SetOrder, "set-order", "ids"),
    "global changed by training": Case(MutatedGlobal, "global-state", "SETTINGS"),
    "hook added by a callback": Case(Base, "forward-hook", "body", callbacks=lambda: [Clamps()]),
    "average swapped in to validate": Case(Base, "validated-not-saved", "body.", callbacks=lambda: [SwappedAverage()]),
    "train mode set by a callback": Case(Normalised, "mode-differs", "neck.0", callbacks=lambda: [KeepsTraining()]),
    "never put in eval mode": Case(NeverEval, "mode-differs", ""),
    "NaN weight": Case(Diverged, "non-finite", ""),
    "NaN in eval mode": Case(NanInEval, "non-finite", "neck.0"),
    "branch on the device": Case(DeviceBranch, "device-divergence", "neck.0", needs_device=True),
}
