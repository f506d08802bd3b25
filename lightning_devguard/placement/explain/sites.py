"""A place in the user's code where a fix is to be typed, and the names that are in scope there."""

import ast
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lightning_devguard.compat.lightning import lightning_home
from lightning_devguard.compat.torch import MODULE_ATTRIBUTES
from lightning_devguard.placement.explain.frames import Frame, text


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
    def can_be_assigned(self) -> bool:
        """To assign to a global or to an outer function's variable would make a new local one, which has no value."""
        match self.node:
            case ast.Name(id=name):
                code = self.frame.code
                return name in (*code.co_varnames, *code.co_cellvars) or code.co_name == "<module>"
            case ast.Subscript(value=inner):
                return isinstance(self.frame.value(inner), (dict, list))
            case ast.Attribute(value=inner, attr=name):
                owner = self.frame.value(inner)
                is_frozen = getattr(getattr(owner, "__dataclass_params__", None), "frozen", False)
                is_stored = name in getattr(owner, "__dict__", ()) or name in dict(_buffers(owner))
                return is_stored and not is_frozen and not isinstance(self.value, nn.Parameter)
        return False

    def converting_its_holder(self, call: str) -> str | None:
        """If this variable is a tensor that `self` keeps, a statement that applies `call` to it there.

        To convert only the variable would send an in-place update, such as a moving average's, to a copy.
        """
        attributes = (
            getattr(self.frame.variables.get("self"), "__dict__", {}) if isinstance(self.node, ast.Name) else {}
        )
        tensor = self.value
        for name, held in attributes.items():
            code = f"self.{name}"
            if held is tensor:
                return f"{code} = {code}{call}"
            if name in MODULE_ATTRIBUTES or type(held) not in (list, dict, OrderedDict):
                continue
            items = list(held.values()) if isinstance(held, dict) else held
            if any(item is tensor for item in items) and all(isinstance(item, Tensor) for item in items):
                as_dict = f"{{key: each{call} for key, each in {code}.items()}}"
                return f"{code} = {as_dict if isinstance(held, dict) else f'[each{call} for each in {code}]'}"
        return None

    def device_code(self, device: torch.device) -> str | None:
        """An expression that gives `device` at this place, without naming it. Only a LightningModule has `.device`."""
        variables = dict(self._in_scope())
        modules = [name for name, value in variables.items() if lightning_home(type(value)) and value.device == device]
        if modules:
            return f"{modules[0]}.device"
        named = variables.get("device", self.frame.value(ast.Name("device")) if self._is_global("device") else None)
        if isinstance(named, (torch.device, str)) and str(named) in (str(device), device.type):
            return "device"
        for name, value in variables.items():
            if isinstance(value, Tensor) and value.device == device:
                return f"{name}.device"
        for name, value in variables.items():
            if isinstance(value, nn.Module) and getattr(next(value.parameters(), None), "device", None) == device:
                return f"next({name}.parameters()).device"
            if name == "trainer" and getattr(getattr(value, "strategy", None), "root_device", None) == device:
                return "trainer.strategy.root_device"
        return None

    def _is_global(self, name: str) -> bool:
        return name not in (*self.frame.code.co_varnames, *self.frame.code.co_cellvars)

    def _in_scope(self) -> Iterator[tuple[str, Any]]:
        """The variables that had their present value before this place's line, parameters first."""
        frame, line = self.frame, getattr(self.node, "lineno", self.frame.line)
        later = {store.name for store in frame.listing.stores if store.line >= line} if line < frame.line else set()
        variables = {**_arguments(frame), **frame.variables}
        for name in sorted(variables, key=lambda name: name not in frame.parameters):
            if name.isidentifier() and name not in later:
                yield name, variables[name]


def _buffers(owner: Any) -> Iterator[tuple[str, Tensor]]:
    return owner.named_buffers(recurse=False) if isinstance(owner, nn.Module) else iter(())


def _arguments(frame: Frame) -> dict[str, Any]:
    """What a function that has already returned was called with, as far as its caller still has the values."""
    if frame.line or frame.caller is None or not isinstance(frame.call, ast.Call):
        return {}
    names = [name for name in frame.parameters if name not in frame.variables]
    return dict(zip(names, map(frame.caller.value, frame.call.args), strict=False))
