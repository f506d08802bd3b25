"""Put an export into a model, so that it answers the model's call in the user's own step."""

import contextlib
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from lightning_devguard.compat.torch import CHILDREN
from lightning_devguard.state import modules, tree


def _returning_tensors(export: Callable[..., Any]) -> Callable[..., Any]:
    """Turn the export's arrays into tensors. The result is a plain function, so a copy of the model shares it."""

    def call(*args: Any, **kwargs: Any) -> Any:
        output = export(*args, **kwargs)
        arrays = [leaf for _, leaf in tree.walk(output, "").leaves if isinstance(leaf, np.ndarray)]
        return tree.replace(output, [(array, torch.from_numpy(array)) for array in arrays]) if arrays else output

    return call


class _Export(nn.Module):
    """Stands in the model for an export, whose insides the check leaves alone. Many exports refuse even `eval()`."""

    def __init__(self, export: Any) -> None:
        super().__init__()
        self.forward = _returning_tensors(export)
        self._export = lambda: export  # as an attribute, an export that is a module would become a layer
        self.train(False)

    def train(self, mode: bool = True) -> "_Export":
        with contextlib.suppress(NotImplementedError, AttributeError):
            self._export().train(mode)
        return super().train(mode)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._export(), name)


def as_callable(loaded: Any) -> Any:
    return loaded.module() if isinstance(loaded, torch.export.ExportedProgram) else loaded


def put_export(model: nn.Module, path: str, export: Any) -> None:
    """Let `export` answer the calls of the layer at `path`, or with "", those of the model itself."""
    if not path:
        vars(model)["forward"] = _returning_tensors(export)
        return
    owner, _, name = path.rpartition(".")
    parent = modules.layers(model)[owner]
    vars(parent).pop(name, None)
    getattr(parent, CHILDREN)[name] = _Export(export)


def replaced_layers(
    model: nn.Module, classes: Mapping[str, str], live_keys: Collection[str] | None = None
) -> dict[str, Any]:
    """The exports that `load_fn` has put inside `model`, by their path. `classes` are the untrained model's.

    A layer of another class that has the live model's keys is no export, since it can be compared tensor by tensor.
    """
    layers = modules.layers(model)
    own_keys = modules.saved_tensors(model)
    found: dict[str, Any] = {}
    for path, class_name in classes.items():
        if any(modules.is_under(path, other) for other in found):
            continue
        layer = layers.get(path)
        if layer is None:
            export = _function_in_place_of(path, layers)
        elif path and type(layer).__name__ != class_name:
            export = None if _is_comparable(layer, path, own_keys, live_keys) else layer
        else:
            export = _foreign_forward(layer)
        if export is not None:
            found[path] = export
    return found


def _function_in_place_of(path: str, layers: Mapping[str, nn.Module]) -> Any:
    owner, _, attribute = path.rpartition(".")
    value = vars(layers[owner]).get(attribute) if owner in layers else None
    return value if callable(value) else None


def _is_comparable(layer: nn.Module, path: str, own_keys: Collection[str], live_keys: Collection[str] | None) -> bool:
    if live_keys is None or isinstance(layer, (torch.jit.ScriptModule, torch.fx.GraphModule)):
        return False
    return not any(modules.is_under(key, path) for key in set(own_keys) ^ set(live_keys))


def _foreign_forward(layer: nn.Module) -> Any:
    """What has replaced the layer's `forward`. A method of the layer, even a wrapped one, is its own code."""
    if isinstance(layer, torch.jit.ScriptModule) or (forward := vars(layer).get("forward")) is None:
        return None
    return None if getattr(inspect.unwrap(forward), "__self__", None) is layer else forward
