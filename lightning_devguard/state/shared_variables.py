"""What a model shares with every copy of it: class variables, and the globals and closures that its methods use."""

import contextlib
import functools
import types
from argparse import Namespace
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from torch import Tensor, nn

from lightning_devguard.state.modules import is_user_code
from lightning_devguard.state.rng import GENERATORS

_DATA = (int, float, str, dict, list, tuple, set, frozenset, Tensor, np.ndarray, np.generic, nn.Module, Namespace)


@dataclass(frozen=True)
class Variable:
    """`holder` is the class, the dict of globals or the cell; `owner` names that class, Python module or function."""

    place: Literal["global", "class", "closure"]
    owner: str
    name: str
    holder: Any

    def get(self) -> Any:
        if self.place == "global":
            return self.holder[self.name]
        return getattr(self.holder, self.name if self.place == "class" else "cell_contents")

    def set(self, value: Any) -> None:
        if self.place == "global":
            self.holder[self.name] = value
        else:
            setattr(self.holder, self.name if self.place == "class" else "cell_contents", value)


def _is_user_function(value: Any) -> bool:
    return isinstance(value, types.FunctionType) and is_user_code(value.__code__)


@functools.cache
def _names(code: types.CodeType) -> tuple[str, ...]:
    inner = (name for const in code.co_consts if isinstance(const, types.CodeType) for name in _names(const))
    return (*code.co_names, *inner)


def _is_data(value: Any) -> bool:
    is_record = not callable(value) and (hasattr(value, "__dataclass_fields__") or type(value) is types.SimpleNamespace)
    return value is None or isinstance(value, (*_DATA, *GENERATORS)) or is_record


def _closure_variables(function: types.FunctionType) -> list[Variable]:
    found = []
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # the cell is empty
            if _is_data(cell.cell_contents):
                found.append(Variable("closure", function.__qualname__, name, cell))
    return found


def shared_variables(modules: Iterable[nn.Module]) -> list[Variable]:
    """The data and random generators in the user's classes, and in the variables that their methods name."""
    found: list[Variable] = []
    functions: list[Any] = []
    for cls in dict.fromkeys(base for leaf in dict.fromkeys(map(type, modules)) for base in leaf.__mro__):
        if cls.__module__.startswith(("torch.", "builtins")):
            continue
        members = {name: getattr(member, "__func__", member) for name, member in vars(cls).items()}
        if methods := [member for member in members.values() if _is_user_function(member)]:
            functions += methods
            found += [Variable("class", cls.__name__, name, cls) for name, one in members.items() if _is_data(one)]
    for function in functions:  # the list grows with the functions that these name
        space = function.__globals__
        found += _closure_variables(function)
        for name in (name for name in _names(function.__code__) if name in space):
            if _is_user_function(space[name]) and space[name] not in functions:
                functions.append(space[name])
            elif _is_data(space[name]):
                found.append(Variable("global", space.get("__name__", ""), name, space))
    return list({(id(one.holder), one.name): one for one in found if not one.name.startswith("__")}.values())
