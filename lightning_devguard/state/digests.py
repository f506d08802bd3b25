"""A short text for any value, which is the same in any process unless the value differs. No user code runs for it."""

import ast
import datetime
import enum
import functools
import io
import itertools
import marshal
import math
import pathlib
import zlib
from collections import deque
from types import FunctionType, MethodType
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from lightning_devguard.state.modules import is_freed
from lightning_devguard.state.objects import SCALARS
from lightning_devguard.state.ownership import installed_package, is_users
from lightning_devguard.state.tree import stored_attributes

_NUMBERS = frozenset({bool, int, float})
ITERATOR = "<iterator>"
_SHORT_TEXT = 200
# Up to these sizes every element counts. Of a larger value, an evenly spread sample does.
_WHOLE_BYTES = 2**20
_WHOLE_NUMBERS = 2**17
_SAMPLED_ELEMENTS = 1_024
_SAMPLED_ITEMS = 256


def _checksum(text: str) -> int:
    return zlib.crc32(text.encode("utf-8", "surrogatepass"))


def _sample_positions(size: int) -> range:
    # An odd stride does not stay in one column of an array whose width is a power of two.
    return range(0, size, size // _SAMPLED_ELEMENTS | 1)


def _tensor_digest(tensor: torch.Tensor) -> str:
    if type(tensor) is not torch.Tensor:  # a parameter is saved with the weights, and reading a shard may need others
        return f"<{type(tensor).__name__}>"
    if tensor.layout != torch.strided or tensor.is_meta or tensor.is_quantized or tensor.is_nested:
        return "<Tensor>"
    if is_freed(tensor):
        return "<Tensor>"
    values = tensor.detach()
    if tensor.nbytes > _WHOLE_BYTES:
        positions = torch.tensor(_sample_positions(tensor.numel()), device=tensor.device)
        values = values[torch.unravel_index(positions, tensor.shape)]
    flat = torch.empty(values.numel(), dtype=values.dtype, device="cpu").copy_(values.reshape(-1))
    return f"<Tensor {tuple(tensor.shape)} {zlib.crc32(flat.view(torch.uint8).numpy().data)}>"


def _array_digest(array: np.ndarray) -> str:
    if isinstance(array, np.memmap) or array.dtype.hasobject:  # reading a mapped file would wait for the disk
        return f"<ndarray {array.shape}>"
    values = array if array.nbytes <= _WHOLE_BYTES else array.flat[_sample_positions(array.size)]
    return f"<ndarray {array.shape} {zlib.crc32(values.tobytes())}>"


def _some_items(container: Any, most: int) -> list[Any]:
    if isinstance(container, (set, frozenset)):  # its order differs from process to process
        return sorted(digest(item, 1) for item in container) if len(container) <= _WHOLE_NUMBERS else []
    stride = math.ceil(len(container) / most)
    if isinstance(container, (list, tuple)):
        return list(container[::stride])
    if isinstance(container, dict):
        return [part for pair in itertools.islice(dict.items(container), 0, None, stride) for part in pair]
    return list(itertools.islice(container, 0, None, stride))


def _container_digest(container: Any, budget: int) -> str:
    name = type(container).__name__
    if not len(container):
        return f"<empty {name}>"
    if type(container) is list and len(container) <= _WHOLE_NUMBERS and _NUMBERS.issuperset(map(type, container)):
        # Version 2 of the format does not depend on reference counts.
        return f"<{name} {len(container)} {zlib.crc32(marshal.dumps(container, 2))}>"
    items = _some_items(container, budget) if budget else []
    share = min(budget // 2, 4 * budget // max(1, len(items)))
    return f"<{name} {len(container)} {_checksum(' '.join(digest(item, share) for item in items))}>"


def _is_container(cls: type) -> bool:
    """A class with methods of its own for its items could load data in them."""
    if not issubclass(cls, (list, tuple, dict, set, frozenset, deque)):
        return False
    methods = (getattr(cls, name, None) for name in ("__len__", "__iter__", "__getitem__"))
    return not any(isinstance(method, FunctionType) for method in methods)


@functools.lru_cache(maxsize=1024)
def _hides_its_place(cls: type) -> bool:
    """Whether this is a library's iterator. One of the user's keeps its place in attributes, as a dataset does."""
    if not hasattr(cls, "__next__") or issubclass(cls, (io.IOBase, Dataset)) or cls.__name__ == "CombinedLoader":
        return False
    return not is_users(cls) or installed_package(cls.__module__) is not None


def digest(value: Any, budget: int = _SAMPLED_ITEMS) -> str:
    """A scalar gives its `repr`. An object that is not plain data gives the name of its class.

    `budget` is how many items of a container are read. Containers within it share a smaller one.
    """
    cls: Any = type(value)
    if cls in SCALARS:
        return f"<str {_checksum(value)}>" if cls is str and len(value) > _SHORT_TEXT else repr(value)
    if issubclass(cls, torch.Tensor):
        return _tensor_digest(value)
    if issubclass(cls, (np.ndarray, np.generic)):
        return _array_digest(np.asanyarray(value))
    if _is_container(cls):
        return _container_digest(value, budget)
    if issubclass(cls, (pathlib.PurePath, enum.Enum, datetime.datetime, datetime.timedelta)):
        return f"<{value!s}>"
    if hasattr(cls, "__slots__") and not cls.__dictoffset__ and is_users(cls):
        return f"<{cls.__name__} {_container_digest(stored_attributes(value), budget)}>"
    # A method has the digest of its function, since DDP leaves a module's own `forward` behind as an attribute.
    if cls in (FunctionType, MethodType, type):
        return f"<{getattr(value, '__qualname__', cls.__name__)}>"
    return ITERATOR if _hides_its_place(cls) else f"<{cls.__name__}>"


def scalar_of(text: str) -> tuple[Any, ...]:
    """The scalar whose digest this is, in a tuple. The tuple is empty for any other digest."""
    try:
        return (ast.literal_eval(text),)
    except (SyntaxError, ValueError):
        return ()
