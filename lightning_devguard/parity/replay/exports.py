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
    """A plain function is not copied with the model, as a runtime's session could not be."""

    def call(*args: Any, **kwargs: Any) -> Any:
        output = export(*args, **kwargs)
        arrays = [leaf for _, leaf in tree.walk(output, "").leaves if isinstance(leaf, np.ndarray)]
        return tree.replace(output, [(array, torch.from_numpy(array)) for array in arrays]) if arrays else output

    return call


class _Export(nn.Module):
    """Stands in the model for an export, whose insides the check leaves alone. Many exports refuse even `eval()`."""

    def __init__(self, export: Any) -> None:
        super().__init__()
        self.forward, self._export = _returning_tensors(export), lambda: export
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

    A layer of another class that has the live model's keys is none: it can be compared tensor by tensor.
    """
    layers, own_keys = modules.layers(model), modules.saved_tensors(model)
    found: dict[str, Any] = {}
    for path, name in classes.items():
        owner, _, attribute = path.rpartition(".")
        if any(modules.is_under(path, other) for other in found):
            continue
        if (layer := layers.get(path)) is None:
            if owner in layers and callable(stand_in := vars(layers[owner]).get(attribute)):
                found[path] = stand_in
        elif path and type(layer).__name__ != name:
            is_program = isinstance(layer, (torch.jit.ScriptModule, torch.fx.GraphModule))
            keys = [{key for key in side if modules.is_under(key, path)} for side in (own_keys, live_keys or ())]
            if is_program or live_keys is None or keys[0] != keys[1]:
                found[path] = layer
        elif _has_foreign_forward(layer):
            found[path] = vars(layer)["forward"]
    return found


def _has_foreign_forward(layer: nn.Module) -> bool:
    """A method that is bound to the layer, or that wraps such a method, is the layer's own code."""
    if isinstance(layer, torch.jit.ScriptModule) or (forward := vars(layer).get("forward")) is None:
        return False
    return getattr(inspect.unwrap(forward), "__self__", None) is not layer
