"""Make the worker a machine without a GPU: for torch, and for the variables that came with the user's script."""

import re
import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from lightning_devguard.findings import Finding, format_names
from lightning_devguard.parity.record.device_names import is_device_switch, names_a_device

_DEEPEST = 3


class _NoMps(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.device.type == "mps":
            raise RuntimeError("PyTorch is not linked with support for mps devices")
        return result


def hide_mps() -> None:
    """For good, on this thread. Unlike CUDA, Apple's GPU cannot be hidden by an environment variable."""
    if torch.backends.mps.is_available():
        torch.backends.mps.is_available = torch.mps.is_available = lambda: False  # type: ignore[assignment]
        _NoMps().__enter__()


def _members(holder: Any) -> dict[Any, Any]:
    """What a dict, a class, or a plain object such as parsed arguments holds."""
    if isinstance(holder, dict):
        return holder
    # `@torch.autocast("cuda")` does nothing on a machine without a GPU. Moved to the CPU, it would round there.
    is_plain = not isinstance(holder, (types.ModuleType, types.FunctionType, nn.Module, torch.Tensor, torch.autocast))
    return dict(getattr(holder, "__dict__", {})) if is_plain else {}


def _assign(holder: Any, name: str, value: Any) -> None:
    if isinstance(holder, dict):
        holder[name] = value
    elif isinstance(holder, type):
        setattr(holder, name, value)
    else:
        object.__setattr__(holder, name, value)  # it may be a frozen dataclass


def _set_to_cpu(holder: Any, device: str, prefix: str = "", depth: int = 1) -> Iterator[str]:
    """Change the members of `holder` that choose the device, and yield their paths."""
    for name, value in list(_members(holder).items()):
        if not isinstance(name, str) or re.fullmatch("__.*__", name):
            continue
        if names_a_device(value, device) or is_device_switch(name, value):
            _assign(holder, name, False if value is True else "cpu")
            yield prefix + name
        elif depth < _DEEPEST and not isinstance(value, type):
            yield from _set_to_cpu(value, device, f"{prefix}{name}.", depth + 1)


def _set_closure_to_cpu(function: types.FunctionType, device: str) -> Iterator[str]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            holder = {name: cell.cell_contents}
        except ValueError:  # the cell is empty
            continue
        yield from _set_to_cpu(holder, device)
        cell.cell_contents = holder[name]


def _set_defaults_to_cpu(function: types.FunctionType, device: str) -> bool:
    """Return whether a default argument named the device."""
    changed = list(_set_to_cpu(function.__kwdefaults__ or {}, device, depth=_DEEPEST))
    defaults = function.__defaults__ or ()
    if not any(names_a_device(value, device) for value in defaults):
        return bool(changed)
    function.__defaults__ = tuple("cpu" if names_a_device(value, device) else value for value in defaults)
    return True


def _set_function_to_cpu(function: types.FunctionType, device: str, script_variables: list[str]) -> Iterator[str]:
    yield from _set_to_cpu(function.__globals__, device)
    yield from _set_closure_to_cpu(function, device)
    if script_variables and _set_defaults_to_cpu(function, device):
        yield script_variables[0]
    # A variable that held a `torch.device` was moved to the CPU when it was pickled.
    yield from (name for name in script_variables if name in function.__globals__)


def move_variables_to_cpu(definitions: Iterable[Any], device: str, script_variables: list[str]) -> list[str]:
    """Give the code that was sent by value what its script would compute here. Return the variables that changed.

    A default argument changes only if some of `script_variables` name the device; otherwise it was hard-coded.
    """
    if device == "cpu":
        return []
    changed: list[str] = []
    for one in definitions:
        if isinstance(one, type):
            changed += _set_to_cpu(one, device, f"{one.__name__}.")
        else:
            changed += _set_function_to_cpu(one, device, script_variables)
    return list(dict.fromkeys(changed))


def device_note(variables: list[str]) -> Finding:
    message = (
        f"Your script chooses its device through {format_names(variables)}, and the check set that to the CPU. "
        "The model loads without a GPU only if the script does so too."
    )
    return Finding("note", "device-variable", variables[0], message)
