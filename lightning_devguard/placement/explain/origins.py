"""Where a tensor came from, in the user's own names."""

import ast
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_devguard.placement.explain.frames import Frame, text
from lightning_devguard.placement.model import holds_only_metrics, rebuilt_weights, unregistered_values
from lightning_devguard.state.tree import tensors, walk

TensorProperty = Literal["device", "dtype"]
Source = Literal["batch", "parameter", "buffer", "attribute", "layer", "metric", "made", "converted", "variable"]
ARRAY = "a NumPy array"


@dataclass(frozen=True)
class Origin:
    """A value that an operand is, or was computed from.

    Attributes:
        source: What sort of thing `path` is. "layer" and "metric" are outside the module tree.
        path: Its name, or while `named` is false, the expression that made it.
        found: Its device or dtype, whichever is being traced.
        scalar: Whether it has no dimensions, and so may stay on the CPU.
        made_at: The line that made or converted it.
        discarded_at: A line that converted it and threw the result away.
        alias: The variable that holds it nearest to the failure.
    """

    source: Source
    path: str
    found: Any = None
    scalar: bool = False
    named: bool = True
    made_at: str = ""
    discarded_at: str = ""
    alias: str = ""


@dataclass(frozen=True)
class NamedObject:
    """An object of the batch or the model."""

    source: Source
    path: str
    value: Any


def property_of(value: Tensor | np.ndarray, prop: TensorProperty) -> Any:
    """The device or dtype of a tensor or an array."""
    if isinstance(value, Tensor):
        return getattr(value, prop)
    return ARRAY if prop == "device" else getattr(torch, value.dtype.name, None)


def index_objects(model: nn.Module, batch: Any, frames: list[Frame]) -> dict[int, NamedObject]:
    """Everything in the batch and the model by identity, and any unregistered modules that the frames were running."""
    objects: dict[int, NamedObject] = {}

    def add(source: Source, path: str, value: Any) -> None:
        objects.setdefault(id(value), NamedObject(source, path, value))

    def add_module(path: str, module: nn.Module, source: Source) -> None:
        for part in module.modules():
            add(source, path, part)
            for _, state in tensors(vars(part), ""):
                add(source, path, state)

    contents = walk(batch, "batch")
    for path, value in contents.containers + contents.leaves:
        if value is not None:
            add("batch", path, value)
    for path, parameter in model.named_parameters():
        add("parameter", path, parameter)
    for path, buffer in model.named_buffers():
        add("buffer", path, buffer)
    for path, module in model.named_modules():
        if isinstance(module, Metric):
            add_module(path, module, "buffer")
        add("parameter", path, module)
        for name, weight in rebuilt_weights(module).items():
            add("parameter", f"{path}.{name}".lstrip("."), weight)
    for item in unregistered_values(model):
        if isinstance(item.value, nn.Module):
            add_module(item.path, item.value, "metric" if holds_only_metrics(item.value) else "layer")
        else:
            add("layer" if isinstance(item.value, nn.Parameter) else "attribute", item.path, item.value)
    for frame in frames:
        running = frame.variables.get("self")
        if isinstance(running, nn.Module) and id(running) not in objects and isinstance(frame.call, ast.Call):
            name = text(frame.call.func).removesuffix(".update").removesuffix(".forward")
            add_module(name, running, "metric" if holds_only_metrics(running) else "layer")
    return objects
