"""The user's names for the objects that an operand may turn out to be: those of the batch and of the model."""

import ast
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

from torch import Tensor, nn
from torch.optim import Optimizer
from torchmetrics import Metric

from lightning_devguard.placement.explain.frames import Frame
from lightning_devguard.placement.explain.source import text
from lightning_devguard.placement.model import (
    UnregisteredValue,
    holds_only_metrics,
    rebuilt_weights,
    unregistered_values,
)
from lightning_devguard.state.tree import tensors, walk

# "layer" and "metric" lie outside the module tree. The last three are tensors that only the running code knows.
Source = Literal[
    "batch", "parameter", "buffer", "attribute", "layer", "metric", "optimizer", "made", "converted", "variable"
]


@dataclass(frozen=True)
class NamedObject:
    """An object of the batch or the model. `held` says where the model keeps one that is not registered."""

    source: Source
    path: str
    value: Any
    held: UnregisteredValue | None = None


def index_objects(model: nn.Module, batch: Any, frames: list[Frame]) -> dict[int, NamedObject]:
    """Everything in the batch and the model by `id`, and the other modules and optimizers that were running."""
    objects: dict[int, NamedObject] = {}

    def add(found: Iterable[NamedObject]) -> None:
        for named in found:
            objects.setdefault(id(named.value), named)

    contents = walk(batch, "batch")
    add(NamedObject("batch", path, value) for path, value in contents.containers + contents.leaves if value is not None)
    add(_registered_objects(model))
    add(_unregistered_objects(model))
    for frame in frames:
        if id(frame.variables.get("self")) not in objects:
            add(_running_module(frame))
    add(_optimizer_state(frames, objects))
    return objects


def _registered_objects(model: nn.Module) -> Iterator[NamedObject]:
    yield from (NamedObject("parameter", *item) for item in model.named_parameters())
    yield from (NamedObject("buffer", *item) for item in model.named_buffers())
    for path, module in model.named_modules():
        if isinstance(module, Metric):
            yield from _module_objects("buffer", path, module)
        yield NamedObject("parameter", path, module)
        for name, weight in rebuilt_weights(module).items():
            yield NamedObject("parameter", f"{path}.{name}".lstrip("."), weight)


def _unregistered_objects(model: nn.Module) -> Iterator[NamedObject]:
    for item in unregistered_values(model):
        if not isinstance(item.value, nn.Module):
            source: Source = "layer" if isinstance(item.value, nn.Parameter) else "attribute"
            yield NamedObject(source, item.path, item.value, item)
            continue
        # Moving or registering the layer would still leave its plain tensors behind, so they get their own names.
        for inner in unregistered_values(item.value):
            if type(inner.value) is Tensor:
                path = f"{item.path}.{inner.path}"
                yield NamedObject("attribute", path, inner.value, replace(inner, path=path))
        yield from _outside_module(item.path, item.value)


def _running_module(frame: Frame) -> Iterator[NamedObject]:
    """The module whose method runs in `frame`, under the name that its caller uses."""
    module = frame.variables.get("self")
    if isinstance(module, nn.Module) and isinstance(frame.call, ast.Call):
        yield from _outside_module(text(frame.call.func).removesuffix(".update").removesuffix(".forward"), module)


def _outside_module(path: str, module: nn.Module) -> Iterator[NamedObject]:
    return _module_objects("metric" if holds_only_metrics(module) else "layer", path, module)


def _module_objects(source: Source, path: str, module: nn.Module) -> Iterator[NamedObject]:
    """A module, its submodules and their tensors, all under one path."""
    for part in module.modules():
        yield NamedObject(source, path, part)
        yield from (NamedObject(source, path, tensor) for _, tensor in tensors(vars(part), ""))


def _optimizer_state(frames: list[Frame], objects: dict[int, NamedObject]) -> Iterator[NamedObject]:
    """The state of a running optimizer from a library. The user's own makes its state in code that can be traced."""
    steps = [frame for frame in frames if isinstance(frame.variables.get("self"), Optimizer)]
    if not steps or not all(frame.is_installed for frame in steps):
        return
    optimizer = steps[-1].variables["self"]
    name = _users_name_for(optimizer, frames) or "optimizer"
    for parameter, state in optimizer.state.items():
        owner = objects[id(parameter)].path if id(parameter) in objects else "..."
        yield from (NamedObject("optimizer", *item) for item in tensors(state, f"{name}.state[{owner}]"))


def _users_name_for(wanted: Any, frames: list[Frame]) -> str | None:
    variables = (item for frame in frames if not frame.is_installed for item in frame.variables.items())
    return next((name for name, value in variables if value is wanted), None)
