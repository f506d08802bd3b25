"""Where a model's parameters are, and which of its values `.to()` does not move."""

import logging
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils.data import DataLoader, Dataset, Sampler
from torchmetrics import Metric

from lightning_devguard.compat.lightning import HPARAMS_ATTRIBUTE, RUN_ATTRIBUTES
from lightning_devguard.compat.torch import MODULE_ATTRIBUTES, PARAMETERS
from lightning_devguard.findings import dtype_name
from lightning_devguard.state.modules import join, named_layers
from lightning_devguard.state.tree import walk

# Machinery and data that a model may refer to, but that are not its state.
NOT_STATE = (Dataset, DataLoader, Sampler, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, logging.Logger)
_LIGHTNING_MACHINERY = {"Trainer", "LightningDataModule", "Callback", "Logger", "Fabric"}
_BOOKKEEPING = {*MODULE_ATTRIBUTES, *RUN_ATTRIBUTES, HPARAMS_ATTRIBUTE}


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
    """Read the placement from metadata. `root_device` is where the model is meant to be, if that is known."""
    sizes = _sizes(model)
    devices: Counter[torch.device] = Counter()
    dtypes: Counter[torch.dtype] = Counter()
    for (device, dtype), size in sizes.items():
        devices[device] += size
        if dtype.is_floating_point:
            dtypes[dtype] += size
    device = _main_device(devices, root_device)
    # float64 is never the main dtype of a model that has another, however large its float64 layers are.
    dtype = max(dtypes, key=lambda one: (one != torch.float64, dtypes[one]), default=torch.get_default_dtype())
    return ModelPlacement(device, dtype, frozenset(devices or [device]), frozenset(dtypes or [dtype]))


def _sizes(model: nn.Module) -> dict[tuple[torch.device, torch.dtype], int]:
    """The number of weights for each device and dtype. A lazy parameter has no size yet, and counts as one."""
    sizes: dict[tuple[torch.device, torch.dtype], int] = defaultdict(int)
    for tensor in _parameters(model) or model.buffers():
        has_size = type(tensor) is nn.Parameter or not is_lazy(tensor)  # the first test is the faster one
        sizes[tensor.device, tensor.dtype] += tensor.numel() if has_size else 1
    return sizes


def _main_device(sizes: Counter[torch.device], root_device: torch.device | None) -> torch.device:
    if root_device is not None and (root_device in sizes or not sizes):
        return root_device
    return max(sizes, key=lambda device: (device.type != "cpu", sizes[device]), default=torch.device("cpu"))


def _parameters(model: nn.Module) -> Collection[Tensor]:
    """What `model.parameters()` yields, read from torch's private table because the public way is much slower."""
    if any(getattr(type(model), name) is not getattr(nn.Module, name) for name in ("parameters", "named_parameters")):
        return list(model.parameters())
    return {
        id(p): p for _, layer in named_layers(model) for p in getattr(layer, PARAMETERS).values() if p is not None
    }.values()


def unregistered_values(model: nn.Module) -> list[UnregisteredValue]:
    """The modules, tensors and arrays at any depth of `model` that are in no module's registry."""
    registered = {id(value) for value in (*model.modules(), *model.parameters(), *model.buffers())}
    found = []
    for prefix, module in model.named_modules():
        for name, value in _plain_attributes(module):
            attribute = join(prefix, name)
            contents = walk(value, attribute, budget=2_000, opaque=NOT_STATE)
            machinery = tuple(f"{path}." for path, node in contents.containers if _is_machinery(node))
            for path, leaf in contents.leaves:
                is_state = isinstance(leaf, (nn.Module, Tensor, np.ndarray)) and not path.startswith(machinery)
                if is_state and id(leaf) not in registered:
                    found.append(UnregisteredValue(path, leaf, module, name, attribute))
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
