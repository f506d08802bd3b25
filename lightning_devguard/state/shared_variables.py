"""What a model shares with every copy of it: class variables, and the globals and closures that its methods use."""

import contextlib
import functools
import sysconfig
import types
from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from torch import Tensor, nn

from lightning_devguard.parity.clone import GENERATORS

_DATA = (int, float, str, dict, list, tuple, set, frozenset, Tensor, np.ndarray, np.generic, nn.Module, Namespace)
_LIBRARY_FOLDERS = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})


@dataclass(frozen=True)
class Variable:
    """`holder` is the class or the dict of globals, and `owner` the name of that class or Python module."""

    place: Literal["global", "class"]
    owner: str
    name: str
    holder: Any

    def get(self) -> Any:
        return self.holder[self.name] if self.place == "global" else getattr(self.holder, self.name)

    def set(self, value: Any) -> None:
        if self.place == "global":
            self.holder[self.name] = value
        else:
            setattr(self.holder, self.name, value)


def _is_users(function: Any) -> bool:
    return isinstance(function, types.FunctionType) and not function.__code__.co_filename.startswith(_LIBRARY_FOLDERS)


@functools.cache
def _names(code: types.CodeType) -> tuple[str, ...]:
    inner = (name for const in code.co_consts if isinstance(const, types.CodeType) for name in _names(const))
    return (*code.co_names, *inner)


def _is_data(value: Any) -> bool:
    is_users_record = not callable(value) and (
        hasattr(value, "__dataclass_fields__") or type(value) is types.SimpleNamespace
    )
    return value is None or isinstance(value, _DATA) or is_users_record


def _classes(model: nn.Module) -> list[type]:
    return list(dict.fromkeys(cls for module in model.modules() for cls in type(module).__mro__))


def shared_variables(model: nn.Module, wanted: Callable[[Any], bool] = _is_data) -> list[Variable]:
    """The class variables of the user's layers and the globals that their methods name. One may come twice."""
    found: list[Variable] = []
    functions: list[Any] = []
    for cls in _classes(model):
        members = {name: getattr(member, "__func__", member) for name, member in vars(cls).items()}
        if methods := [member for member in members.values() if _is_users(member)]:
            functions += methods
            found += [Variable("class", cls.__name__, name, cls) for name, member in members.items() if wanted(member)]
    for function in functions:
        space = function.__globals__
        for name in (name for name in _names(function.__code__) if name in space):
            if _is_users(space[name]) and space[name] not in functions:
                functions.append(space[name])
            elif wanted(space[name]):
                found.append(Variable("global", space.get("__name__", ""), name, space))
    return [variable for variable in found if not variable.name.startswith("__")]


def shared_generators(model: nn.Module) -> list[Any]:
    """The random generators that a copy of `model` would draw from too."""
    found = [variable.get() for variable in shared_variables(model, lambda value: isinstance(value, GENERATORS))]
    for cls in _classes(model):
        for cell in (cell for method in vars(cls).values() if _is_users(method) for cell in method.__closure__ or ()):
            with contextlib.suppress(ValueError):
                found += [cell.cell_contents] if isinstance(cell.cell_contents, GENERATORS) else []
    return list({id(generator): generator for generator in found}.values())
