"""The code that makes a checkpoint hold a value, written for a class that the user can edit."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations

from lightning_devguard.state import modules
from lightning_devguard.state.attribute_usage import assignments
from lightning_devguard.state.ownership import installed_package, is_users
from lightning_devguard.state.unsaved import MISSING, SHARED_PLACES, StateKey

_SCALARS = (bool, int, float, complex, str, bytes, type(None))


def _class_of(layer: nn.Module) -> type:
    return type_before_parametrizations(layer)


def _is_editable(cls: type) -> bool:
    return is_users(cls) and installed_package(cls.__module__) is None


def _maker(layer: nn.Module, name: str) -> type:
    """The class whose constructor makes this attribute, or else the layer's own."""
    return next((one.cls for one in assignments(_class_of(layer), name)), _class_of(layer))


def _expression(holder: nn.Module, path: str) -> str:
    """How a method of `holder` refers to its layer at `path`."""
    code = "self"
    layer = holder
    for name in filter(None, path.split(".")):
        parent = layer
        layer = parent.get_submodule(name)
        if name.isidentifier():
            code += f".{name}"
        elif isinstance(parent, (nn.Sequential, nn.ModuleList)) and name.isdigit():
            code += f"[{list(parent).index(layer)}]"
        else:
            code += f'.get_submodule("{name}")'
    return code


def _nearest_editable(model: nn.Module, path: str) -> tuple[type, str]:
    """The innermost class of the user's around the layer at `path`, else the model's, and its name for that layer."""
    layers = modules.layers(model)
    parts = path.split(".") if path else []
    depths = (n for n in range(len(parts), 0, -1) if _is_editable(_class_of(layers[".".join(parts[:n])])))
    depth = next(depths, 0)
    holder = layers[".".join(parts[:depth])]
    return _class_of(holder), _expression(holder, ".".join(parts[depth:]))


def _editable_name(cls: type) -> str:
    return cls.__name__ if _is_editable(cls) else f"a subclass of {cls.__name__}"


def _is_plain(value: Any) -> bool:
    """Whether `torch.load` accepts it with `weights_only=True`."""
    if type(value) is dict:
        return all(map(_is_plain, value.items()))
    if type(value) in (list, tuple, set):
        return all(map(_is_plain, value))
    return type(value) in _SCALARS or type(value) is Tensor


def _save_and_restore_array(code: str, live: np.ndarray | np.generic) -> tuple[str, str] | None:
    if isinstance(live, np.ndarray) and live.dtype.kind in "biufc":
        return f"torch.tensor({code})", f"{code} = state.cpu().numpy()"
    if not _is_plain(live.tolist()):
        return None
    # The constructor may start a NumPy scalar as a Python number, which has no `tolist`.
    restored = "np.array(state)" if isinstance(live, np.ndarray) else f"np.{type(live).__name__}(state)"
    return f"np.asarray({code}).tolist()", f"{code} = {restored}"


def _save_and_restore(code: str, live: Any, reloaded: Any) -> tuple[str, str] | None:
    """An expression for the value at `code` as plain data, and a statement that restores it from `state`."""
    if _is_plain(live):
        return code, f"{code} = state"
    if isinstance(live, (np.ndarray, np.generic)):
        return _save_and_restore_array(code, live)
    if type(live) is not type(reloaded):
        return None
    if hasattr(live, "state_dict") and hasattr(live, "load_state_dict"):
        return f"{code}.state_dict()", f"{code}.load_state_dict(state)"
    if not isinstance(live, (dict, list)) and getattr(live, "__dict__", None) and _is_plain(vars(live)):
        return f"dict(vars({code}))", f"vars({code}).update(state)"
    return None


def _as_extra_state(cls: type, code: str, live: Any, reloaded: Any) -> str:
    owner = _editable_name(cls)
    lines = _save_and_restore(code, live, reloaded)
    if lines is None:
        return (
            f"give {owner} a get_extra_state that returns the contents of {code} as tensors, numbers, lists and dicts, "
            "and a set_extra_state that rebuilds it from them."
        )
    if getattr(cls, "get_extra_state", None) is not nn.Module.get_extra_state:
        return f"in {owner}, add `{lines[0]}` to what get_extra_state returns, and restore it in set_extra_state."
    return (
        f"give {owner} the methods `def get_extra_state(self): return {lines[0]}` and "
        f"`def set_extra_state(self, state): {lines[1]}`."
    )


def _zeros(like: Tensor) -> str:
    dtype = "" if like.dtype in (torch.float32, *modules.HALF) else f", dtype={like.dtype}"
    return f"torch.zeros({tuple(like.shape)}{dtype})"


def _as_persistent(key: StateKey, maker: type, model: nn.Module) -> str:
    register = f'register_buffer("{key.name}"'
    if _is_editable(maker):
        return f"drop persistent=False from {register}, ...)."
    cls, code = _nearest_editable(model, key.owner)
    where = f"at the end of __init__ of {_editable_name(cls)}"
    return f"{where}, make the buffer persistent: `{code}.{register}, {code}.{key.name})`."


def _as_buffer(key: StateKey, live: Tensor, reloaded: Any, model: nn.Module) -> str | None:
    """None where a buffer would not load: the constructor must give it the shape and dtype that the file has."""
    layer = modules.layers(model)[key.owner]
    maker = _maker(layer, key.name)
    register = f'register_buffer("{key.name}"'
    fits = isinstance(reloaded, Tensor) and (reloaded.shape, reloaded.dtype) == (live.shape, live.dtype)
    if key.place == "buffer":
        return _as_persistent(key, maker, model) if fits else None
    # `register_buffer` refuses a name that the class or an earlier assignment has taken.
    if not _is_editable(maker) or hasattr(type(layer), key.name):
        return None
    if fits:
        return f"in {maker.__name__}.__init__, replace the assignment to self.{key.name} by `self.{register}, ...)`."
    if reloaded is MISSING:
        return f"in {maker.__name__}.__init__, add `self.{register}, {_zeros(live)})`. Later assignments can stay."
    return None


def how_to_save(key: StateKey, live: Any, reloaded: Any, model: nn.Module) -> str:
    """The fix for a value that is `live` in the trained model, and `reloaded` in `model`, which was loaded."""
    if key.place == "layer":
        return "build it in __init__, from arguments that are saved."
    if key.place in SHARED_PLACES:
        name = key.name.lower()
        move = f"use an attribute self.{name} in place of the {key.place} variable"
        if isinstance(live, Tensor) and isinstance(reloaded, Tensor) and live.shape == reloaded.shape:
            return f'{move}, and make it in __init__ with `self.register_buffer("{name}", ...)`.'
        return f"{move}, and {_as_extra_state(_class_of(model), f'self.{name}', live, reloaded)}"
    if key.owner not in modules.layers(model):
        return f"build {key.owner} in __init__, from arguments that are saved."
    if isinstance(live, Tensor) and (fix := _as_buffer(key, live, reloaded, model)):
        return fix
    cls, code = _nearest_editable(model, key.owner)
    return _as_extra_state(cls, f"{code}.{key.path.rpartition('.')[2]}", live, reloaded)


def _are_layers(items: Iterable[Any]) -> bool:
    return all(isinstance(item, nn.Module) for item in items)


def _can_name_a_layer(name: Any) -> bool:
    return isinstance(name, str) and bool(name) and "." not in name


def how_to_register(key: StateKey, value: Any) -> str:
    """The fix for a `value` that holds layers outside the module tree. Torch's containers take nothing but layers."""
    if key.place not in SHARED_PLACES:
        if isinstance(value, (list, tuple)) and _are_layers(value):
            return "make it an nn.ModuleList."
        if isinstance(value, dict) and _are_layers(value.values()) and all(map(_can_name_a_layer, value)):
            return "make it an nn.ModuleDict."
    return "in __init__, also assign each of those layers to an attribute of the model, which registers it."
