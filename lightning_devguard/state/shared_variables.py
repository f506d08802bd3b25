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

from lightning_devguard.state.ownership import is_project_code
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


def _is_user_function(value: Any, home: type) -> bool:
    return type(value) is types.FunctionType and is_project_code(value, home)


@functools.cache
def names_used(code: types.CodeType) -> tuple[str, ...]:
    """The globals and attributes that `code` uses, also in its comprehensions and inner functions."""
    inner = (name for const in code.co_consts if isinstance(const, types.CodeType) for name in names_used(const))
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


def _members(cls: type) -> dict[str, Any]:
    return {name: getattr(member, "__func__", member) for name, member in vars(cls).items()}


def _project_classes(objects: list[Any], home: type) -> list[type]:
    bases = dict.fromkeys(base for leaf in dict.fromkeys(map(type, objects)) for base in leaf.__mro__)
    return [cls for cls in bases if is_project_code(cls, home)]


def _class_variables(cls: type) -> list[Variable]:
    return [Variable("class", cls.__name__, name, cls) for name, value in _members(cls).items() if _is_data(value)]


def _variables_of_functions(functions: list[Any], home: type) -> list[Variable]:
    """The closures and globals of `functions`, and of the user's functions that these name in turn."""
    found = []
    functions = list(functions)
    for function in functions:  # the list grows on the way
        space = function.__globals__
        found += _closure_variables(function)
        for name in names_used(function.__code__):
            if name not in space:
                continue
            if _is_user_function(space[name], home) and space[name] not in functions:
                functions.append(space[name])
            elif _is_data(space[name]):
                found.append(Variable("global", space.get("__name__", ""), name, space))
    return found


def shared_variables(objects: Iterable[Any]) -> list[Variable]:
    """The data and random generators in the user's classes and functions, and in the variables that their code names.

    The first of `objects` is the root. Its package counts as the user's project, also if it is installed.
    """
    objects = list(objects)
    if not objects:
        return []
    home = type(objects[0])
    found: list[Variable] = []
    functions: list[Any] = []
    for cls in _project_classes(objects, home):
        members = _members(cls)
        if methods := [member for member in members.values() if _is_user_function(member, home)]:
            functions += methods
            found += _class_variables(cls)
    functions += [one for one in objects if _is_user_function(one, home)]
    found += _variables_of_functions(functions, home)
    return list({(id(one.holder), one.name): one for one in found if not one.name.startswith("__")}.values())
