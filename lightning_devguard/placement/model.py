"""Where a model's parameters are, which of its values `.to()` does not move, and the findings about both."""

import logging
from collections import Counter, defaultdict, deque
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
from lightning_devguard.findings import Finding, dtype_name, format_names
from lightning_devguard.placement.advice import keep_tensor_advice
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
    devices: Counter[torch.device] = Counter()
    dtypes: Counter[torch.dtype] = Counter()
    sizes: dict[tuple[torch.device, torch.dtype], int] = defaultdict(int)
    for tensor in _parameters(model) or model.buffers():
        sizes[tensor.device, tensor.dtype] += (
            tensor.numel() if type(tensor) is nn.Parameter or not is_lazy(tensor) else 1
        )
    for (device, dtype), size in sizes.items():
        devices[device] += size
        if dtype.is_floating_point:
            dtypes[dtype] += size
    if root_device is None or (devices and root_device not in devices):
        candidates = devices or [torch.device("cpu")]
        root_device = max(candidates, key=lambda device: (device.type != "cpu", devices[device]))
    # float64 is never the main dtype of a model that has another, however large its float64 layers are.
    dtype = max(dtypes, key=lambda d: (d != torch.float64, dtypes[d]), default=torch.get_default_dtype())
    return ModelPlacement(root_device, dtype, frozenset(devices or [root_device]), frozenset(dtypes or [dtype]))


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


def audit_unregistered(model: nn.Module, values: list[UnregisteredValue], device: torch.device) -> Iterator[Finding]:
    """Report the values that `model.to()` does not move: one finding for each attribute and kind of value."""
    registered = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
    groups: dict[tuple[str, str], list[UnregisteredValue]] = defaultdict(list)
    for item in values:
        if kind := _kind(item.value, registered):
            groups[item.attribute, kind].append(item)
    for (attribute, kind), items in groups.items():
        if kind == "plain-tensor":
            yield _plain_tensor_note(attribute, items, device)
        else:
            yield _unregistered_finding(attribute, kind, items)


def _kind(value: object, registered: set[int]) -> str | None:
    if holds_only_metrics(value):
        return "unregistered-metric"
    if isinstance(value, nn.Module):
        own = [tensor for tensor in (*value.parameters(), *value.buffers()) if id(tensor) not in registered]
        if any(tensor.requires_grad for tensor in own):
            return "unregistered-layer"
        return "unregistered-frozen-layer" if own else None
    if isinstance(value, nn.Parameter) and value.requires_grad:
        return "unregistered-parameter"
    return "plain-tensor" if isinstance(value, Tensor) else None


def _plain_tensor_note(attribute: str, items: list[UnregisteredValue], model_device: torch.device) -> Finding:
    device, names = items[0].value.device, format_names(item.path for item in items)
    where = f"{label(device)} while the model is {label(model_device)}"
    if device == model_device:
        where = "behind when the model moves"
    path, what = attribute, "are plain tensors: they are not saved, and stay"
    if len(items) == 1:
        path, what = items[0].path, "is a plain tensor: it is not saved, and stays"
    fix = keep_tensor_advice(items[0].path, items[0].owner, items[0].name)
    return Finding("note", "plain-tensor", path, f"{names} {what} {where}.", f"{fix}.")


def _unregistered_finding(attribute: str, kind: str, items: list[UnregisteredValue]) -> Finding:
    container, names = vars(items[0].owner)[items[0].name], format_names(item.path for item in items)
    verb, them = ("is", "it is") if len(items) == 1 else ("are", "they are")
    outside = f"{names} {verb} outside the module tree, in a plain {type(container).__name__}, so {them}"
    holder = "Parameter" if kind == "unregistered-parameter" else "Module"
    fix = f"make {attribute} an nn.{holder}{'Dict' if isinstance(container, dict) else 'List'}"
    if not isinstance(container, (dict, list, tuple, set, deque)):
        fix = (
            f"make {type(container).__name__} an nn.Module, or also assign {items[0].path} to an attribute of the model"
        )
    if kind == "unregistered-frozen-layer":
        message = f"{outside} not moved to the device and not saved."
        return Finding("note", kind, attribute, message, f"unless that is meant, {fix}.")
    if kind == "unregistered-metric":
        message = f"{outside} not moved to the device, and self.log cannot find or reset such a metric."
        return Finding("warning", kind, attribute, message, f"{fix}.")
    message = f"{outside} not in parameters(), not moved to the device and not saved."
    return Finding("warning", kind, attribute, message, f"{fix}.")


def audit_split(model: nn.Module, placement: ModelPlacement, optimized: Collection[int] | None) -> Iterator[Finding]:
    """Report parameters whose device or dtype differs from the rest of the model.

    That is usually intended, so it is a note. A trainable parameter on another device and in no optimizer is a warning:
    it was created after the Trainer set the model up. `optimized` holds the ids of the optimizers' parameters, if any.
    """
    outliers: dict[tuple[str, object, bool], list[str]] = defaultdict(list)
    for path, parameter in model.named_parameters():
        if parameter.device != placement.device:
            late = optimized is not None and parameter.requires_grad and id(parameter) not in optimized
            outliers["split-devices", parameter.device, late].append(path)
        if parameter.is_floating_point() and parameter.dtype != placement.dtype:
            outliers["split-dtypes", parameter.dtype, False].append(path)
    for (kind, found, late), paths in outliers.items():
        rest = label(placement.device if kind == "split-devices" else placement.dtype)
        subject = f"{paths[0]} is" if len(paths) == 1 else f"{paths[0]} and {len(paths) - 1} more parameter(s) are"
        but = f"but the rest of the model is {rest}"
        if late:
            message = f"{subject} {label(found)} and in no optimizer, {but}."
            yield Finding("warning", kind, paths[0], message, "create the layer in __init__ or configure_model.")
        else:
            fix = "if that is meant, convert the layer's inputs and outputs in forward; otherwise remove the conversion"
            yield Finding("note", kind, paths[0], f"{subject} {label(found)}, {but}.", f"{fix}.")
