"""What a model holds: where its parameters are, and the state that `.to()` never reaches."""

import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, Sampler
from torchmetrics import Metric

from lightning_devguard.compat.lightning import HPARAMS_ATTRIBUTE, RUN_ATTRIBUTES
from lightning_devguard.findings import dtype_name
from lightning_devguard.state.tree import walk

# Machinery and data that a model may refer to, but that are not its state.
NOT_STATE = (Dataset, DataLoader, Sampler, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, logging.Logger)
_LIGHTNING_MACHINERY = {"Trainer", "LightningDataModule", "Callback", "Logger", "Fabric"}
_BOOKKEEPING = {*vars(nn.Module()), *RUN_ATTRIBUTES, HPARAMS_ATTRIBUTE}


@dataclass(frozen=True)
class ModelPlacement:
    """Where a model computes: its main device and dtype, and all that its parameters use."""

    device: torch.device
    dtype: torch.dtype
    devices: frozenset[torch.device]
    dtypes: frozenset[torch.dtype]


@dataclass(frozen=True)
class UnregisteredValue:
    """A module, tensor or array at `path`, held in the plain attribute `owner.<name>`, whose path is `attribute`."""

    path: str
    value: Any
    owner: nn.Module
    name: str
    attribute: str


def placement_of(model: nn.Module, root_device: torch.device | None = None) -> ModelPlacement:
    """Read the layout from metadata. `root_device` is the device that the model is meant to be on, if that is known."""
    devices: Counter[torch.device] = Counter()
    dtypes: Counter[torch.dtype] = Counter()
    for tensor in list(model.parameters()) or model.buffers():
        size = 1 if nn.parameter.is_lazy(tensor) else tensor.numel()
        devices[tensor.device] += size
        if tensor.is_floating_point():
            dtypes[tensor.dtype] += size
    if root_device is None or (devices and root_device not in devices):
        root_device = max(
            devices, key=lambda device: (device.type != "cpu", devices[device]), default=torch.device("cpu")
        )
    # float64 beside another dtype is the exception, however large that layer is.
    dtype = max(dtypes, key=lambda d: (d != torch.float64, dtypes[d]), default=torch.get_default_dtype())
    return ModelPlacement(root_device, dtype, frozenset(devices or [root_device]), frozenset(dtypes or [dtype]))


def unregistered_values(model: nn.Module) -> list[UnregisteredValue]:
    """The modules, tensors and arrays at any depth of `model` that are in no module's registry."""
    registered = {id(value) for value in (*model.modules(), *model.parameters(), *model.buffers())}
    found = []
    for prefix, module in model.named_modules():
        for name, value in _plain_attributes(module):
            attribute = f"{prefix}.{name}" if prefix else name
            contents = walk(value, attribute, budget=2_000, opaque=NOT_STATE)
            machinery = tuple(f"{path}." for path, node in contents.containers if _is_machinery(node))
            found += [
                UnregisteredValue(path, leaf, module, name, attribute)
                for path, leaf in contents.leaves
                if isinstance(leaf, (nn.Module, Tensor, np.ndarray))
                and id(leaf) not in registered
                and not path.startswith(machinery)
            ]
    return found


def rebuilt_weights(module: nn.Module) -> dict[str, Tensor]:
    """The plain attributes that pruning or weight norm computes from parameters before each call."""
    tensors = {name: value for name, value in vars(module).items() if isinstance(value, Tensor)}
    return {name: t for name, t in tensors.items() if any(hasattr(module, name + end) for end in ("_orig", "_g"))}


def _is_machinery(value: Any) -> bool:
    """Whether `value` is a Trainer, callback or the like. Comparing class names avoids importing Lightning."""
    return any(cls.__name__ in _LIGHTNING_MACHINERY and "lightning" in cls.__module__ for cls in type(value).__mro__)


def _plain_attributes(module: nn.Module) -> Iterator[tuple[str, Any]]:
    if isinstance(module, Metric):  # it moves its own states
        return
    is_torchs = type(module).__module__.startswith(("torch.", "torchmetrics."))
    skipped = _BOOKKEEPING | rebuilt_weights(module).keys()
    for name, value in vars(module).items():
        if not (name in skipped or (is_torchs and name.startswith("_")) or _is_machinery(value)):
            yield name, value


def holds_only_metrics(value: Any) -> bool:
    """Whether `value` is a torchmetric or a collection of them."""
    if isinstance(value, (nn.ModuleDict, nn.ModuleList)) and len(value):
        return all(map(holds_only_metrics, value.children()))
    return isinstance(value, Metric)


def label(place: object) -> str:
    """Format a device or dtype to follow "is" in a message: "on cuda:0" or "float32"."""
    return f"on {place}" if isinstance(place, torch.device) else dtype_name(place)
