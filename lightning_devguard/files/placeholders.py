"""Let torch's safe loader read past the classes that it would refuse.

Each such object is loaded as an inert placeholder. Harmless types are then rebuilt by constructors chosen here.
"""

import argparse
import contextlib
import datetime
import os
import pathlib
import re
import sys
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from lightning_devguard.files.pickle_scan import PickleScan
from lightning_devguard.findings import subscript
from lightning_devguard.state import tree

_FROM_ARGUMENTS: dict[str, Callable[..., Any]] = {
    "builtins.bytes": lambda: b"",
    "builtins.range": range,
    "builtins.slice": slice,
    "datetime.date": datetime.date,
    "datetime.datetime": datetime.datetime,
    "datetime.timedelta": datetime.timedelta,
    "pathlib.PosixPath": pathlib.Path if os.name == "posix" else pathlib.PurePosixPath,
    "pathlib.WindowsPath": pathlib.Path if os.name == "nt" else pathlib.PureWindowsPath,
    "pathlib.PurePosixPath": pathlib.PurePosixPath,
    "pathlib.PureWindowsPath": pathlib.PureWindowsPath,
    "torch.torch_version.TorchVersion": torch.torch_version.TorchVersion,
}
_NAMESPACES = {"argparse.Namespace": argparse.Namespace, "types.SimpleNamespace": types.SimpleNamespace}
_TYPES = {f"builtins.{cls.__name__}": cls for cls in (bool, dict, float, int, list, str, tuple)}
_ATTRIBUTE_DICT = re.compile(r"(pytorch_lightning|lightning|lightning_fabric)\..*\.AttributeDict")


@dataclass(eq=False, repr=False)
class Placeholder:
    """An object that was not built: the name of its class, and what the file would have built it from."""

    name: str
    # None for the class or function itself.
    args: tuple[Any, ...] | None = None
    state: Any = None
    # What a subclass of dict or list held.
    items: Any = None

    def __repr__(self) -> str:
        return f"<{self.name}>"

    def __setstate__(self, state: Any) -> None:
        self.state = state

    @property
    def fields(self) -> dict[str, Any]:
        """The object's attributes, from `__dict__` and `__slots__`."""
        parts = self.state if isinstance(self.state, tuple) and len(self.state) == 2 else (self.state,)
        return {key: value for part in parts if isinstance(part, dict) for key, value in part.items()}


class PlaceholderFactory:
    """Makes the stub classes that replace refused ones during one load. A stub only records its arguments."""

    def __init__(self, scan: PickleScan, names: list[str]) -> None:
        self._scan = scan
        self._by_name = {name: self._make_stub(name) for name in names}
        self._names = {id(stub): name for name, stub in self._by_name.items() if stub is not torch.Tensor}
        self._containers: dict[int, Placeholder] = {}
        self._rebuilt: dict[int, tuple[Any, Any]] = {}  # holds the old value too, so that its id is not reused

    def safe_globals(self) -> list[Any]:
        """What to allow during the load. The loader sets state only on instances of a class that is allowed."""
        return [Placeholder, *((stub, name) for name, stub in self._by_name.items())]

    def rebuild(self, value: Any) -> Any:
        """Replace each stub in `value` by the real thing if its type is harmless, and otherwise by a `Placeholder`."""
        if id(value) in self._rebuilt:
            return self._rebuilt[id(value)][1]
        if id(value) in self._names:
            result = Placeholder(self._names[id(value)])
        else:
            result = self._containers.get(id(value), value)
        self._rebuilt[id(value)] = (value, result)
        if isinstance(result, Placeholder):
            result.args, result.state = self.rebuild(result.args), self.rebuild(result.state)
            _visit_children(result.items, self.rebuild)
            # Arguments that do not fit the type leave a placeholder, like any other unknown object.
            with contextlib.suppress(ArithmeticError, AttributeError, LookupError, SyntaxError, TypeError, ValueError):
                result = _harmless_value(result)
        else:
            result = _visit_children(value, self.rebuild)
        self._rebuilt[id(value)] = (value, result)
        return result

    def _make_stub(self, name: str) -> Callable[..., Any]:
        if name in self._scan.tensor_classes:
            return torch.Tensor
        return type("Stub", (), {"__new__": lambda _, *args: self._record(name, args)})

    def _record(self, name: str, args: tuple[Any, ...]) -> Any:
        if name == "builtins.getattr" and len(args) == 2:
            # A nested class is pickled as an attribute of the outer one, and may be instantiated next.
            inner = f"{self._names.get(id(args[0]))}.{args[1]}"
            if inner in self._by_name:
                return self._by_name[inner]
        if name not in self._scan.dict_classes and name not in self._scan.list_classes:
            return Placeholder(name, args)
        # Torch's safe loader adds items only to built-in containers, not to their subclasses.
        items: Any = OrderedDict() if name in self._scan.dict_classes else []
        self._containers[id(items)] = Placeholder(name, args, getattr(items, "__dict__", None), items)
        return items


def is_plain_type(name: str) -> bool:
    """Whether a name in a pickle is only that of a built-in container, scalar or type hint."""
    return name in _TYPES or name.startswith(("collections.", "typing."))


def contents(value: Any) -> Any:
    """What a dict or list subclass held; any other value as it is."""
    return value.items if isinstance(value, Placeholder) and value.items is not None else value


@dataclass(frozen=True)
class RefusedEntry:
    """The `key` of a mapping under which an object was not built, with that object's path and class."""

    key: Any
    path: str
    class_name: str


def item_path(path: str, key: Any) -> str:
    """The path of an item in a message. A string key at the top level stands alone."""
    return key if not path and isinstance(key, str) else path + subscript(key)


def refused_entries(mapping: Mapping[Any, Any], name: str = "") -> list[RefusedEntry]:
    """The entries of `mapping` that have a placeholder at any depth of their key or value."""
    return [
        RefusedEntry(key, *found)
        for key, value in mapping.items()
        if (found := _first_placeholder(value, item_path(name, key)) or _first_placeholder(key, name))
    ]


def _first_placeholder(root: Any, name: str) -> tuple[str, str] | None:
    """Its path and class. Unlike `tree.walk`, this has no budget and also searches keys and tensors' attributes."""
    pending = [(name, root)]
    seen = {}
    while pending:
        path, value = pending.pop()
        if isinstance(value, Placeholder):
            return path, value.name
        if id(value) not in seen:
            seen[id(value)] = value
            pending += _pickled_parts(value, path)
    return None


def _pickled_parts(value: Any, path: str) -> list[tuple[str, Any]]:
    parts = [(path + suffix, child) for suffix, child in tree.children(value) or ()]
    if isinstance(value, Mapping):
        parts += [(path, key) for key in value]
    if isinstance(value, (OrderedDict, torch.Tensor)):
        parts += [(f"{path}.{key}", child) for key, child in vars(value).items()]
    return parts


def _visit_children(value: Any, visit: Callable[[Any], Any]) -> Any:
    """Visit what `value` holds, in place where possible, so that shared and cyclic references survive."""
    if isinstance(value, dict):
        items = [(visit(key), visit(item)) for key, item in value.items()]
        value.clear()
        for key, item in items:
            value[key] = item
    elif type(value) is list:
        value[:] = map(visit, value)
    elif type(value) in (tuple, set):
        return type(value)(map(visit, value))
    if isinstance(value, (OrderedDict, torch.Tensor)) and vars(value):
        visit(vars(value))
    return value


def _harmless_value(value: Placeholder) -> Any:
    """What `value` stands for if its type is one of the few built here, else `value` itself."""
    # NumPy 2 and Python 3.13 moved these classes.
    name = value.name.replace("numpy._core.", "numpy.core.").replace("pathlib._local.", "pathlib.")
    if value.args is None:
        return _TYPES.get(name, value)
    if name in _FROM_ARGUMENTS:
        return _FROM_ARGUMENTS[name](*value.args)
    if _ATTRIBUTE_DICT.fullmatch(name):
        # Only a LightningModule needs the real class, and then Lightning has been imported.
        package = sys.modules.get("lightning.fabric.utilities") or sys.modules["lightning_fabric.utilities"]
        return package.AttributeDict(value.items or {})
    if name in _NAMESPACES:
        return _NAMESPACES[name](**value.fields)
    return _numpy_value(name, value) if name.startswith("numpy.") else _collection(name, value)


def _collection(name: str, value: Placeholder) -> Any:
    match name, value.args:
        case "builtins.frozenset", (list(items),):
            return frozenset(items)
        case "collections.deque", tuple(args):
            return deque(value.items or (), *args[1:])
        case "collections.defaultdict", tuple(args):
            return defaultdict(args[0] if args else None, value.items or ())
    return value


def _numpy_value(name: str, value: Placeholder) -> Any:
    """NumPy's own constructors would take raw pointers from a file. `frombuffer` refuses to."""
    match name, value.args, value.state:
        case "numpy.dtype", (str(code), *_), (_, byte_order, None, None, None, _, _, _):
            return np.dtype(code).newbyteorder(byte_order)
        case "numpy.core.multiarray.scalar", (np.dtype() as dtype, bytes(data)), _:
            return np.frombuffer(data, dtype)[0]
        case "numpy.core.multiarray._reconstruct", _, (_, shape, np.dtype() as dtype, is_fortran, data):
            if dtype.hasobject and isinstance(data, list):
                return np.fromiter(data, object).reshape(shape)
            return np.frombuffer(data, dtype).reshape(shape, order="F" if is_fortran else "C").copy(order="K")
    return value
