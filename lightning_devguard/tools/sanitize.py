"""Reduce a checkpoint's content to what `weights_only=True` accepts, and record each change."""

import argparse
import collections
import datetime
import enum
import pathlib
import types
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from lightning_devguard.compat.serialization import layer_versions, set_layer_versions
from lightning_devguard.files.find_weights import is_module, module_state
from lightning_devguard.files.placeholders import Placeholder, item_path
from lightning_devguard.state import tree

_ACCEPTED = (
    *(type(None), bool, int, float, complex, str, bytearray),
    *(torch.Size, torch.device, torch.dtype, torch.layout, torch.qscheme, torch.TypedStorage, torch.UntypedStorage),
)
_DICTS = (dict, collections.OrderedDict, collections.Counter)
# For each refused type, the function that converts it and the words for the result. The first match wins.
_CONVERSIONS: list[tuple[Any, Callable[[Any], Any], str]] = [
    ((pathlib.PurePath, datetime.date, np.dtype, str), str, "a string"),
    (datetime.timedelta, lambda value: value.total_seconds(), "seconds"),
    ((range, slice), lambda value: (value.start, value.stop, value.step), "(start, stop, step)"),
    ((argparse.Namespace, types.SimpleNamespace), vars, "a dict"),
    (Mapping, dict, "a dict"),
    (tuple, tuple, "a tuple"),
    ((list, collections.deque), list, "a list"),
    ((set, frozenset), set, "a set"),
    (bytes, bytearray, "a bytearray"),
    (int, int, "an int"),
    (float, float, "a float"),
]
_DEEPEST = 100


@dataclass(frozen=True)
class Change:
    """One thing that differs in the converted file: where, and what became of it."""

    path: str
    what: str


def sanitize(root: Any) -> tuple[Any, list[Change]]:
    """A copy of `root` that `weights_only=True` accepts and that shares its tensors, and what had to change."""
    sanitizer = _Sanitizer()
    return sanitizer.visit(root, ""), sanitizer.changes


class _Sanitizer:
    def __init__(self) -> None:
        self.changes: list[Change] = []
        self._open: set[int] = set()
        self._done: dict[int, tuple[Any, Any]] = {}

    def visit(self, value: Any, path: str) -> Any:
        if type(value) in _ACCEPTED or (type(value) is bytes and value):
            return value
        if id(value) in self._open or len(self._open) > _DEEPEST:
            self._note(path, "dropped: it refers back to what holds it, or lies too deep")
            return None
        if id(value) in self._done and (result := self._done[id(value)][1]) is not None:
            if result is not value and type(result) is not type(value):
                self._note(path, f"{_name(value)} became {type(result).__name__}")
            return result
        self._open.add(id(value))
        result = self._convert(value, path)
        self._open.remove(id(value))
        self._done[id(value)] = (value, result)
        return result

    def _note(self, path: str, what: str) -> None:
        self.changes.append(Change(path or "the file", what))

    def _convert(self, value: Any, path: str) -> Any:
        if isinstance(value, torch.Tensor):
            return self._tensor(value, path)
        if type(value) in _DICTS:
            result = type(value)()
            for key, item in value.items():
                key = self._key(key, path)
                result[key] = self.visit(item, item_path(path, key))
            if (versions := layer_versions(value)) is not None:
                set_layer_versions(result, self.visit(versions, f"{path}._metadata"))
            return result
        if type(value) in (list, tuple):
            return type(value)(self.visit(item, item_path(path, index)) for index, item in enumerate(value))
        if type(value) is set:
            return {self._key(item, path) for item in value}
        simpler, outcome = _simpler(value)
        self._note(path, f"{_name(value)} {outcome}")
        return self.visit(simpler, path)

    def _key(self, key: Any, path: str) -> Any:
        plain = self.visit(key, f"a key of {path or 'the file'}")
        try:
            hash(plain)
        except TypeError:
            return repr(plain)
        return plain

    def _tensor(self, tensor: torch.Tensor, path: str) -> torch.Tensor:
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
            self._note(path, f"{_name(tensor)} became a plain tensor")
            tensor = tensor.as_subclass(torch.Tensor)
        for name, value in list(vars(tensor).items()):
            vars(tensor)[name] = self.visit(value, f"{path}.{name}")
        return tensor


def _name(value: Any) -> str:
    if isinstance(value, Placeholder):
        return value.name
    named = value if isinstance(value, (type, types.FunctionType, types.BuiltinFunctionType)) else type(value)
    return f"{named.__module__}.{named.__qualname__}"


def _simpler(value: Any) -> tuple[Any, str]:
    """Convert `value` one step towards plain data, and say what became of it."""
    if is_module(value):
        if state := module_state(value):
            return state, "became its state dict"
        return _name(value), "became its name; its settings are dropped"
    if isinstance(value, Placeholder):
        return _from_placeholder(value)
    if isinstance(value, (np.ndarray, np.generic)):
        return _from_numpy(value)
    if isinstance(value, enum.Enum):
        return value.value, f"became its value, {value.value!r}"
    for kinds, convert, result in _CONVERSIONS:
        if isinstance(value, kinds):
            return convert(value), f"became {result}"
    if not callable(value) and (attributes := tree.children(value)):
        return {suffix.removeprefix("."): item for suffix, item in attributes}, "became a dict of its attributes"
    # Keep at least the name. If the entry were dropped, a constructor would silently use its default.
    return _name(value), "became its name"


def _from_placeholder(value: Placeholder) -> tuple[Any, str]:
    if value.args is None:
        return value.name, "became its name"
    if value.items is not None:
        return (value.items, "became a list") if isinstance(value.items, list) else (dict(value.items), "became a dict")
    # Hydra configurations wrap every value in a node that points back at its parent.
    for field in ("_content", "_val") if value.name.startswith("omegaconf.") else ():
        if field in value.fields:
            return value.fields[field], "became its value"
    if value.fields or not (value.args or value.state is not None):
        return value.fields, "became a dict of its attributes"
    if value.state is not None:
        return (*value.args, value.state) if value.args else value.state, "became the data that it was saved as"
    return value.args[0] if len(value.args) == 1 else value.args, "became its arguments; it was not called"


def _from_numpy(value: "np.ndarray[Any, Any] | np.generic") -> tuple[Any, str]:
    if value.dtype.char in "gG":
        return value.astype(float if value.dtype.char == "g" else complex), "was rounded to double precision"
    if isinstance(value, np.generic):
        return value.item(), f"became a Python {type(value.item()).__name__}"
    if value.dtype.kind in "biufc":
        return torch.from_numpy(np.array(value, dtype=value.dtype.newbyteorder("="))), "became a tensor"
    return value.tolist(), "became a list"
