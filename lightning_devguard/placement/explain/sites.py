"""A place in the user's code where a fix is to be typed, and the names that are in scope there."""

import ast
import contextlib
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lightning_devguard.compat.lightning import lightning_home
from lightning_devguard.compat.torch import MODULE_ATTRIBUTES
from lightning_devguard.placement.explain.frames import Frame
from lightning_devguard.placement.explain.source import text


@dataclass(frozen=True, eq=False)
class Site:
    """The expression `node` in `frame`."""

    frame: Frame
    node: ast.expr

    @property
    def code(self) -> str:
        return text(self.node)

    @property
    def value(self) -> Any:
        return self.frame.value(self.node)

    @property
    def line(self) -> int:
        return getattr(self.node, "lineno", self.frame.line)

    @property
    def can_be_assigned(self) -> bool:
        """To assign to a global or to an outer function's variable would make a new local one, which has no value."""
        match self.node:
            case ast.Name(id=name):
                return self.frame.is_local(name) or self.frame.code.co_name == "<module>"
            case ast.Subscript(value=inner):
                return isinstance(self.frame.value(inner), (dict, list))
            case ast.Attribute(value=inner, attr=name):
                return _takes_a_new_tensor(self.frame.value(inner), name)
        return False

    def converting_its_holder(self, call: str) -> str | None:
        """If this variable is a tensor that `self` keeps, a statement that applies `call` to it there.

        To convert only the variable would send an in-place update, such as a moving average's, to a copy.
        """
        if not isinstance(self.node, ast.Name):
            return None
        attributes = getattr(self.frame.variables.get("self"), "__dict__", {})
        for name, held in attributes.items():
            if name not in MODULE_ATTRIBUTES and (converted := _converted(f"self.{name}", held, self.value, call)):
                return f"self.{name} = {converted}"
        return None

    def device_code(self, device: torch.device) -> str | None:
        """An expression that gives `device` at this place without naming it, if there is one."""
        variables = self._variables()
        for spelling, gives_device in _SPELLINGS_OF_A_DEVICE:
            for name, value in variables.items():
                if gives_device(name, value, device):
                    return spelling.format(name)
        return None

    def _variables(self) -> dict[str, Any]:
        """The variables that had their present value before this place's line, parameters first."""
        frame = self.frame
        variables = {**_arguments(frame), **frame.variables}
        for name, value in _globals_in_use(frame).items():
            variables.setdefault(name, value)
        names = sorted(filter(str.isidentifier, variables), key=lambda name: name not in frame.parameters)
        until = frame.position if frame.entry else (self.line, 0)
        return {name: variables[name] for name in names if not frame.body.assigns(name, (self.line, 0), until)}


def _is_lightning_module_on(name: str, value: Any, device: torch.device) -> bool:
    return bool(lightning_home(type(value))) and value.device == device


def _is_device_variable(name: str, value: Any, device: torch.device) -> bool:
    if name != "device" or not isinstance(value, (torch.device, str)):
        return False
    with contextlib.suppress(RuntimeError):  # a string such as "auto"
        return torch.device(value) in (device, torch.device(device.type))
    return False


def _is_tensor_on(name: str, value: Any, device: torch.device) -> bool:
    return isinstance(value, Tensor) and value.device == device


def _is_module_on(name: str, value: Any, device: torch.device) -> bool:
    return isinstance(value, nn.Module) and _is_tensor_on(name, next(value.parameters(), None), device)


def _is_trainer_on(name: str, value: Any, device: torch.device) -> bool:
    return name == "trainer" and getattr(getattr(value, "strategy", None), "root_device", None) == device


# From the most readable to the least.
_SPELLINGS_OF_A_DEVICE = (
    ("{}.device", _is_lightning_module_on),
    ("{}", _is_device_variable),
    ("{}.device", _is_tensor_on),
    ("next({}.parameters()).device", _is_module_on),
    ("{}.strategy.root_device", _is_trainer_on),
)


def _takes_a_new_tensor(owner: Any, name: str) -> bool:
    """A parameter, a property or a field of a frozen dataclass would refuse the assignment."""
    if getattr(getattr(owner, "__dataclass_params__", None), "frozen", False):
        return False
    if isinstance(owner, nn.Module) and name in dict(owner.named_buffers(recurse=False)):
        return True
    attributes = getattr(owner, "__dict__", {})
    return name in attributes and not isinstance(attributes[name], nn.Parameter)


def _converted(code: str, held: Any, tensor: Tensor, call: str) -> str | None:
    """The code that applies `call` to all of `held`, if that is `tensor` or a list or dict of tensors with it."""
    if held is tensor:
        return f"{code}{call}"
    if type(held) not in (list, dict, OrderedDict):
        return None
    items = list(held.values()) if isinstance(held, dict) else held
    if id(tensor) not in map(id, items) or not all(isinstance(item, Tensor) for item in items):
        return None
    if isinstance(held, dict):
        return f"{{key: each{call} for key, each in {code}.items()}}"
    return f"[each{call} for each in {code}]"


def _globals_in_use(frame: Frame) -> dict[str, Any]:
    """The global variables that the function reads, and one that is called `device`."""
    names = ["device", *(node.id for node in frame.body.nodes if isinstance(node, ast.Name))]
    return {name: frame.globals[name] for name in names if name in frame.globals and not frame.is_local(name)}


def _arguments(frame: Frame) -> dict[str, Any]:
    """What a function that has already returned was called with, as far as its caller still has the values."""
    if frame.caller is None or not isinstance(frame.finished_call, ast.Call):
        return {}
    names = [name for name in frame.parameters if name not in frame.variables]
    return dict(zip(names, map(frame.caller.value, frame.finished_call.args), strict=False))
