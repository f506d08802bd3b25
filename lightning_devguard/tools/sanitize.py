"""Reduce a checkpoint's content to what `weights_only=True` accepts, and record each change."""

import argparse
import collections
import datetime
import enum
import pathlib
import re
import sys
import types
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any, NamedTuple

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
    (Mapping, dict, "a dict"),
    (tuple, tuple, "a tuple"),
    ((bytes, bytearray), bytearray, "a bytearray"),
    (collections.UserString, str, "a string"),
    (Sequence, list, "a list"),
    (Set, set, "a set"),
    (int, int, "an int"),
    (float, float, "a float"),
]
_DEEPEST = 100
# An OmegaConf interpolation that calls a function, such as ${oc.env:TOKEN}.
_RESOLVER_CALL = re.compile(r"\$\{[^}]*:")


@dataclass(frozen=True)
class Change:
    """One thing that differs in the converted file: where, and what became of it.

    `lost_class` names the class of a value that code can no longer use as before, such as an object that is now a dict.
    """

    path: str
    what: str
    lost_class: str | None = None


class _Step(NamedTuple):
    """A value that is one step nearer to plain data, and the words for what became of the original."""

    value: Any
    outcome: str
    loses_class: bool = False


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
            if type(result) is not type(value):
                self._note(path, f"{_name(value)} became {type(result).__name__}")
            return result
        self._open.add(id(value))
        result = self._convert(value, path)
        self._open.remove(id(value))
        self._done[id(value)] = (value, result)
        return result

    def _note(self, path: str, what: str, lost_class: str | None = None) -> None:
        self.changes.append(Change(path or "the file", what, lost_class))

    def _convert(self, value: Any, path: str) -> Any:
        if isinstance(value, torch.Tensor):
            return self._tensor(value, path)
        if type(value) in _DICTS:
            return self._dict(value, path)
        if type(value) in (list, tuple):
            return type(value)(self.visit(item, item_path(path, index)) for index, item in enumerate(value))
        if type(value) is set:
            return {self._key(item, path) for item in value}
        step = _simpler(value)
        self._note(path, f"{_name(value)} {step.outcome}", _name(value) if step.loses_class else None)
        return self.visit(step.value, path)

    def _dict(self, value: dict[Any, Any], path: str) -> dict[Any, Any]:
        result = type(value)()
        for key, item in value.items():
            plain_key = self._key(key, path)
            result[plain_key] = self.visit(item, item_path(path, plain_key))
        if (versions := layer_versions(value)) is not None:
            set_layer_versions(result, self.visit(versions, f"{path}._metadata"))
        return result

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


def _simpler(value: Any) -> _Step:
    if is_module(value):
        if state := module_state(value):
            return _Step(state, "became its state dict", loses_class=True)
        return _Step(_name(value), "became its name; its settings are dropped", loses_class=True)
    if isinstance(value, Placeholder):
        return _from_placeholder(value)
    if isinstance(value, (np.ndarray, np.generic)):
        return _from_numpy(value)
    if isinstance(value, enum.Enum):
        return _Step(value.value, f"became its value, {value.value!r}", loses_class=True)
    if (omegaconf := sys.modules.get("omegaconf")) and omegaconf.OmegaConf.is_config(value):
        return _from_omegaconf(value, omegaconf.OmegaConf.to_container(value))
    return _from_object(value)


def _from_object(value: Any) -> _Step:
    if isinstance(value, (argparse.Namespace, types.SimpleNamespace)):
        return _Step(vars(value), "became a dict", loses_class=True)
    for kinds, convert, result in _CONVERSIONS:
        if isinstance(value, kinds):
            return _Step(convert(value), f"became {result}", loses_class=hasattr(value, "_fields"))
    if not callable(value) and (attributes := tree.children(value)):
        fields = {suffix.removeprefix("."): item for suffix, item in attributes}
        return _Step(fields, "became a dict of its attributes", loses_class=True)
    # Keep at least the name. If the entry were dropped, a constructor would silently use its default.
    return _Step(_name(value), "became its name", loses_class=True)


def _from_omegaconf(config: Any, written: Any) -> _Step:
    """`written` is the configuration as plain data, with its interpolations as text."""
    if isinstance(written, dict):
        values = {key: _resolved(config, key, item) for key, item in written.items()}
        return _Step(values, "became a dict", loses_class=True)
    if isinstance(written, list):
        return _Step([_resolved(config, index, item) for index, item in enumerate(written)], "became a list")
    return _Step(written, "became its value")


def _resolved(config: Any, key: Any, written: Any) -> Any:
    """What code would read under `key`. A call stays text, so that this machine's secrets stay out of the file."""
    if isinstance(written, str) and _RESOLVER_CALL.search(written):
        return written
    try:
        return config[key]
    except Exception:  # it is marked as missing, or refers to something that was not saved
        return written


def _from_placeholder(value: Placeholder) -> _Step:
    if value.args is None:
        return _Step(value.name, "became its name", loses_class=True)
    if isinstance(value.items, list):
        return _Step(value.items, "became a list")
    if value.items is not None:
        return _Step(dict(value.items), "became a dict")
    if value.name.startswith("omegaconf.") and (step := _from_omegaconf_node(value)):
        return step
    if value.fields or not (value.args or value.state is not None):
        return _Step(value.fields, "became a dict of its attributes", loses_class=True)
    return _from_call(value.name, value.args, value.state)


def _from_call(name: str, args: tuple[Any, ...], state: Any) -> _Step:
    if state is not None:
        return _Step((*args, state) if args else state, "became the data that it was saved as", loses_class=True)
    # An Enum or a named tuple is pickled as a call of its class. Only the capital letter tells that from a function.
    is_class = name.rpartition(".")[2][:1].isupper()
    return _Step(args[0] if len(args) == 1 else args, "became its arguments; it was not called", loses_class=is_class)


def _from_omegaconf_node(node: Placeholder) -> _Step | None:
    """OmegaConf pickles each value in a node that points back at its parent. Only the values are wanted."""
    content = node.fields.get("_content")
    if isinstance(content, dict):
        return _Step({key: _unwrapped(item) for key, item in content.items()}, "became a dict", loses_class=True)
    if isinstance(content, list):
        return _Step(list(map(_unwrapped, content)), "became a list")
    if "_content" in node.fields:
        return _Step(content, "became its value")
    if "_val" in node.fields:
        return _Step(node.fields["_val"], "stays as it was written; --trust fills in references", loses_class=True)
    return None


def _unwrapped(node: Any) -> Any:
    """The value in an OmegaConf node. An interpolation keeps its node, so that it is listed as a change."""
    value = node.fields.get("_val", node) if isinstance(node, Placeholder) else node
    return node if isinstance(value, str) and "${" in value else value


def _from_numpy(value: "np.ndarray[Any, Any] | np.generic") -> _Step:
    if value.dtype.char in "gG":
        return _Step(value.astype(float if value.dtype.char == "g" else complex), "was rounded to double precision")
    if isinstance(value, np.generic):
        return _Step(value.item(), f"became a Python {type(value.item()).__name__}")
    if value.dtype.kind in "biufc":
        return _Step(torch.from_numpy(np.array(value, dtype=value.dtype.newbyteorder("="))), "became a tensor")
    return _Step(value.tolist(), "became a list")
