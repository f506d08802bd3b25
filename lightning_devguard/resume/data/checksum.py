"""A checksum that tells one batch from another, and is fast enough for every step."""

import itertools
import zlib
from collections import UserDict
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

_MOST_VALUES = 24
_MOST_ELEMENTS = 256


def _some_bytes(array: np.ndarray) -> bytes:
    if array.size <= _MOST_ELEMENTS:
        return array.tobytes()
    # An odd stride does not stay in one column of a batch whose width is a power of two.
    return array.flat[:: array.size // _MOST_ELEMENTS | 1].tobytes()


def _contents(value: Any) -> Iterable[Any]:
    """Other objects stay closed: they may hold counters or addresses that say nothing about the samples."""
    if isinstance(value, (dict, UserDict)):
        return value.values()
    if hasattr(type(value), "__dataclass_fields__"):
        return getattr(value, "__dict__", {}).values()
    return value if isinstance(value, (list, tuple)) else ()


def batch_checksum(batch: Any) -> int:
    """Covers a sample of the numbers in `batch`. Strings are left out, since a path may differ on another machine."""
    checksum, values = 0, [batch]
    for value in values:  # the list grows as containers are opened
        if type(value) is torch.Tensor:
            try:
                checksum = zlib.crc32(_some_bytes(value.numpy()), checksum)
            except (TypeError, RuntimeError):  # on a device, sparse, in a graph, or of a dtype that NumPy lacks
                continue
        elif isinstance(value, (np.ndarray, np.number)):
            checksum = checksum if value.dtype.hasobject else zlib.crc32(_some_bytes(np.asarray(value)), checksum)
        elif isinstance(value, (int, float)):
            checksum = zlib.crc32(repr(value).encode(), checksum)
        else:
            values += itertools.islice(_contents(value), _MOST_VALUES - len(values))
    return checksum
