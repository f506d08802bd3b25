"""Turn an attribute's value into data that `weights_only=True` accepts, and back, without losing its type."""

import abc
import datetime
import enum
import json
import pathlib
import random
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from types import MemberDescriptorType
from typing import Any, Generic

import numpy as np
import torch

from lightning_devguard.state.clocks import CLOCKS, clock_of
from lightning_devguard.state.objects import SCALARS
from lightning_devguard.state.ownership import installed_package, is_users
from lightning_devguard.state.tree import stored_attributes

# The kind of a value, and its data.
Encoded = tuple[str, Any]
CLOCK = "clock"

_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset, "Size": torch.Size}
_MAPPINGS: dict[str, Any] = {"dict": dict, "OrderedDict": OrderedDict, "Counter": Counter}
_FACTORIES: dict[str, Any] = {"list": list, "set": set, "dict": dict, "int": int, "float": float}
# Only the kind of a generator is kept here. Its state is restored with all other random state.
_GENERATORS: dict[type, Callable[[], Any]] = {
    torch.Generator: torch.Generator,
    random.Random: random.Random,
    np.random.RandomState: np.random.RandomState,
    np.random.Generator: np.random.default_rng,
}
# Each value takes time to write and to read, and a tensor also takes a record of its own in the file.
_BYTES_PER_VALUE = 100
_BYTES_PER_TENSOR = 2_000


class NotPlainError(ValueError):
    """A value is of a type that cannot be stored, or is too large."""


def _full_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__name__}"


def _find_class(module: str, name: str) -> Any:
    """Only among the modules that are imported already, so that a file cannot make any code run."""
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found


def _enum_member(module: str, name: str, value: Any) -> Any:
    cls = _find_class(module, name)
    if not isinstance(cls, enum.EnumMeta):
        raise NotPlainError(f"{module}.{name} is no enumeration")
    return cls(value)


def _is_simple_class(cls: Any) -> bool:
    """Whether an instance is all in its attributes, and can be made without running any code of the class."""
    if not isinstance(cls, type) or not is_users(cls) or installed_package(cls.__module__) or hasattr(cls, "__del__"):
        return False
    if issubclass(cls, tuple):
        return hasattr(cls, "_fields")
    return all(is_users(base) or base in (object, abc.ABC, Generic) for base in cls.__mro__)


def _instance(module: str, name: str, content: Any) -> Any:
    cls = _find_class(module, name)
    if not _is_simple_class(cls):
        raise NotPlainError(f"{module}.{name} is not a class of this project")
    if issubclass(cls, tuple):
        return tuple.__new__(cls, content)
    instance = object.__new__(cls)
    set_attributes(instance, content)
    return instance


def set_attributes(instance: Any, attributes: dict[str, Any]) -> None:
    """Also slots and the fields of a frozen dataclass. No property runs."""
    for name, value in attributes.items():
        slot = getattr(type(instance), name, None)
        if isinstance(slot, MemberDescriptorType):
            slot.__set__(instance, value)
        else:
            vars(instance)[name] = value


class Encoder:
    """Encodes values until they add up to `budget` bytes. A value that is refused uses up nothing."""

    def __init__(self, budget: int) -> None:
        self._left = budget

    def encode(self, value: Any) -> Encoded:
        left = self._left
        try:
            return self._encode(value)
        except (NotPlainError, RecursionError) as error:  # a container may hold itself
            self._left = left
            raise NotPlainError(str(error)) from None

    def _encode(self, value: Any) -> Encoded:
        cls = type(value)
        self._spend(_BYTES_PER_VALUE)
        if (clock := clock_of(value)) is not None:
            return CLOCK, clock
        if cls in SCALARS or (cls is list and len(value) < self._left and SCALARS.issuperset(map(type, value))):
            text = json.dumps(value)
            self._spend(len(text))
            return "json", text
        if cls is torch.Tensor or issubclass(cls, (np.ndarray, np.generic)):
            return self._encode_array(value)
        if cls in _GENERATORS:
            return "generator", _full_name(cls)
        if cls is datetime.timedelta:
            return "timedelta", (value.days, value.seconds, value.microseconds)
        if issubclass(cls, pathlib.Path):
            return "path", str(value)
        if issubclass(cls, enum.Enum) and _find_class(cls.__module__, cls.__qualname__) is cls:
            return "enum", (cls.__module__, cls.__qualname__, self._encode(value.value))
        return self._encode_container(value)

    def _encode_array(self, value: Any) -> Encoded:
        if isinstance(value, torch.Tensor):
            if value.layout != torch.strided or value.is_meta or value.is_quantized or value.is_nested:
                raise NotPlainError("the tensor is not dense")
            self._spend(_BYTES_PER_TENSOR + value.nbytes)
            return "tensor" if value.is_cpu else "device", value.detach().to("cpu", copy=True)
        if value.dtype.kind not in "biuf" or not value.dtype.isnative:
            raise NotPlainError(f"an array of {value.dtype} is not plain data")
        self._spend(_BYTES_PER_TENSOR + value.nbytes)
        return "array" if isinstance(value, np.ndarray) else "scalar", torch.from_numpy(np.array(value))

    def _encode_container(self, value: Any) -> Encoded:
        cls = type(value)
        if cls in _SEQUENCES.values():
            return cls.__name__, [self._encode(item) for item in value]
        if cls in _MAPPINGS.values():
            return cls.__name__, [self._encode(pair) for pair in value.items()]
        if cls is deque:
            return "deque", (value.maxlen, self._encode(list(value)))
        if cls is defaultdict and value.default_factory in _FACTORIES.values():
            return "defaultdict", (value.default_factory.__name__, self._encode(dict(value)))
        return self._encode_object(value)

    def _encode_object(self, value: Any) -> Encoded:
        """An instance of one of the user's own simple classes, such as a meter or a named tuple."""
        cls = type(value)
        if not _is_simple_class(cls) or _find_class(cls.__module__, cls.__qualname__) is not cls:
            raise NotPlainError(f"{cls.__name__} is not plain data")
        content = list(value) if issubclass(cls, tuple) else stored_attributes(value)
        return "object", (cls.__module__, cls.__qualname__, self._encode(content))

    def _spend(self, nbytes: int) -> None:
        if nbytes > self._left:
            raise NotPlainError("the values are too large")
        self._left -= nbytes


def decode(encoded: Encoded, device: torch.device) -> Any:
    """A new value, which shares no memory with `encoded`. A tensor that was not on the CPU goes to `device`."""
    kind, data = encoded
    if kind in _SEQUENCES:
        return _SEQUENCES[kind]([decode(item, device) for item in data])
    if kind in _MAPPINGS:
        return _MAPPINGS[kind](dict(decode(pair, device) for pair in data))
    decoders: dict[str, Callable[[], Any]] = {
        "json": lambda: json.loads(data),
        "enum": lambda: _enum_member(data[0], data[1], decode(data[2], device)),
        "object": lambda: _instance(data[0], data[1], decode(data[2], device)),
        # A timer starts again, as it does in any new process.
        CLOCK: lambda: CLOCKS[data](),
        "timedelta": lambda: datetime.timedelta(*data),
        "path": lambda: pathlib.Path(data),
        "deque": lambda: deque(decode(data[1], device), data[0]),
        "defaultdict": lambda: defaultdict(_FACTORIES[data[0]], decode(data[1], device)),
        "generator": lambda: next(make() for cls, make in _GENERATORS.items() if _full_name(cls) == data),
        "array": lambda: data.numpy().copy(),
        "scalar": lambda: data.numpy()[()],
        "tensor": lambda: data.clone(),
        "device": lambda: data.to(device, copy=True),
    }
    return decoders[kind]()
