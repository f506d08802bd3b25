"""Find the installed libraries that loading a model will import, so that the server can import them while it waits."""

import contextlib
import inspect
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

from lightning_devguard.state.ownership import installed_package, is_framework_module


def _homes(values: Iterable[Any]) -> list[str]:
    return [name for value in values for name in _homes_of(value)]


def _homes_of(value: Any) -> list[str]:
    """The names of the modules that must be imported to get this module, function or class."""
    # `isinstance` would ask the value for its `__class__`, which wakes a lazy proxy.
    kind = type(value)
    if issubclass(kind, types.ModuleType):
        return [value.__name__]
    if issubclass(kind, type):
        return [str(base.__module__) for base in value.__mro__]
    return [str(value.__module__)] if kind is types.FunctionType else []


def _values_used(function: types.FunctionType) -> Iterator[Any]:
    yield from (function.__globals__[name] for name in function.__code__.co_names if name in function.__globals__)
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # the cell is empty
            yield cell.cell_contents


def libraries_in_use(code: Iterable[Any], by_value: Iterable[Any]) -> tuple[str, ...]:
    """The installed modules that `code` comes from, or that the user's modules import on the way to it.

    `by_value` are the functions and classes that are sent whole. Their script never runs again, so of its imports only
    those count that they use.
    """
    used = [value for one in by_value if inspect.isfunction(one) for value in _values_used(one)]
    waiting = _homes([*code, *used])
    seen = {"__main__"}
    libraries = []
    while waiting:
        name = waiting.pop()
        if name in seen or name not in sys.modules:
            continue
        seen.add(name)
        if installed_package(name):
            libraries.append(name)
        elif not is_framework_module(name):
            waiting += _homes(list(vars(sys.modules[name]).values()))
    return tuple(sorted(libraries))
