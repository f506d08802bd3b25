"""Turn the placeholders of harmless types back into the values themselves, by constructors chosen here."""

import argparse
import collections
import contextlib
import datetime
import os
import pathlib
import re
import sys
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from lightning_devguard.checkpoint.loading.placeholders import Placeholder, PlaceholderFactory

_FROM_ARGUMENTS: dict[str, Callable[..., Any]] = {
    "builtins.bytes": lambda: b"",
    "builtins.frozenset": frozenset,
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
_FROM_FIELDS = {"argparse.Namespace": argparse.Namespace, "types.SimpleNamespace": types.SimpleNamespace}
_TYPES = {f"builtins.{cls.__name__}": cls for cls in (bool, dict, float, int, list, str, tuple)}
_ATTRIBUTE_DICT = re.compile(r"(pytorch_lightning|lightning|lightning_fabric)\..*\.AttributeDict")


def rebuild_safe_types(root: Any, factory: PlaceholderFactory) -> Any:
    """Replace each stub in `root` by the real value if its type is harmless, and otherwise by a `Placeholder`."""
    done: dict[int, tuple[Any, Any]] = {}

    def visit(value: Any) -> Any:
        if id(value) in done:
            return done[id(value)][1]
        placeholder = factory.placeholder_for(value)
        done[id(value)] = (value, placeholder or value)
        if placeholder is None:
            result = _visit_children(value, visit)
        else:
            placeholder.args, placeholder.state = visit(placeholder.args), visit(placeholder.state)
            _visit_children(placeholder.items, visit)
            result = placeholder
            # Arguments that do not fit the type leave a placeholder, like any other unknown object.
            with contextlib.suppress(AttributeError, LookupError, TypeError, ValueError):
                result = _rebuild(placeholder)
        done[id(value)] = (value, result)
        return result

    return visit(root)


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
    if isinstance(value, (collections.OrderedDict, torch.Tensor)) and vars(value):
        visit(vars(value))
    return value


def _rebuild(value: Placeholder) -> Any:
    # NumPy 2 and Python 3.13 moved these classes.
    name = value.name.replace("numpy._core.", "numpy.core.").replace("pathlib._local.", "pathlib.")
    if value.args is None:
        return _TYPES.get(name, value)
    if name in _FROM_ARGUMENTS:
        return _FROM_ARGUMENTS[name](*value.args)
    if name in _FROM_FIELDS:
        return _FROM_FIELDS[name](**value.fields)
    if name == "collections.deque":
        return collections.deque(value.items or (), *value.args[1:])
    if name == "collections.defaultdict":
        return collections.defaultdict(value.args[0] if value.args else None, value.items or {})
    if _ATTRIBUTE_DICT.fullmatch(name):
        # Only a LightningModule needs the real class, and then Lightning has been imported.
        package = sys.modules.get("lightning.fabric.utilities") or sys.modules["lightning_fabric.utilities"]
        return package.AttributeDict(value.items or {})
    return _from_numpy(name, value)


def _from_numpy(name: str, value: Placeholder) -> Any:
    """NumPy's own constructors would take raw pointers from a file; `frombuffer` refuses to."""
    match name, value.args, value.state:
        case "numpy.dtype", (str(code), *_), (_, byte_order, None, None, None, _, _, _):
            return np.dtype(code).newbyteorder(byte_order)
        case "numpy.core.multiarray.scalar", (np.dtype() as dtype, bytes(data)), _:
            return np.frombuffer(data, dtype)[0]
        case "numpy.core.multiarray._reconstruct", _, (_, shape, np.dtype() as dtype, is_fortran, data):
            if dtype.hasobject:
                return np.fromiter(data, object).reshape(shape)
            return np.frombuffer(data, dtype).reshape(shape, order="F" if is_fortran else "C").copy(order="K")
    return value
