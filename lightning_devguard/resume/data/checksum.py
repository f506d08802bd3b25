"""A checksum that tells one batch from another. It reads a bounded sample of the batch, and only on the CPU."""

import itertools
import zlib
from collections import UserDict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from lightning_devguard.state.objects import attributes_of

_MOST_VALUES = 24
_MOST_ELEMENTS = 256

# One checksum of a batch's numbers and one of its text. Files of release 0.1 have only the first.
Checksum = list[int]


def _some_bytes(array: np.ndarray) -> bytes:
    if array.size <= _MOST_ELEMENTS:
        return array.tobytes()
    # An odd stride does not stay in one column of a batch whose width is a power of two.
    return array.flat[:: array.size // _MOST_ELEMENTS | 1].tobytes()


def _number_bytes(value: Any) -> bytes:
    if type(value) is torch.Tensor:
        try:
            return _some_bytes(value.numpy())
        except (TypeError, RuntimeError):  # on a device, sparse, in a graph, or of a dtype that NumPy lacks
            return b""
    if isinstance(value, (np.ndarray, np.number)):
        return b"" if value.dtype.hasobject else _some_bytes(np.asarray(value))
    return repr(value).encode() if isinstance(value, (int, float)) else b""


def _other_bytes(value: Any) -> bytes:
    """Text, and the tensors of an object such as a graph. A path counts by its last part, since data may be moved."""
    if isinstance(value, bytes):
        return value[:_MOST_ELEMENTS]
    if isinstance(value, str):
        is_path = value.startswith(("/", "~")) or "://" in value or ":\\" in value
        text = value.replace("\\", "/").rpartition("/")[2] if is_path else value
        return text[:_MOST_ELEMENTS].encode("utf-8", "surrogatepass")
    if isinstance(value, torch.Tensor) and value.is_cpu and value.dtype == torch.bfloat16:
        return _number_bytes(value.detach().float())
    return b"".join(_number_bytes(tensor) for tensor in _held_tensors(value, depth=3))


def _held_tensors(value: Any, depth: int) -> list[Any]:
    """An object's other attributes may be counters or addresses, which say nothing about the samples."""
    parts = list((value if type(value) is dict and depth < 3 else attributes_of(value)).values())[:_MOST_VALUES]
    tensors = [part for part in parts if isinstance(part, (torch.Tensor, np.ndarray))]
    return tensors + [tensor for part in parts if depth > 1 for tensor in _held_tensors(part, depth - 1)]


def _contents(value: Any) -> Iterable[Any]:
    if isinstance(value, (dict, UserDict)):
        return value.values()
    if hasattr(type(value), "__dataclass_fields__"):
        return getattr(value, "__dict__", {}).values()
    return value if isinstance(value, (list, tuple)) else ()


def batch_checksum(batch: Any) -> Checksum:
    numbers = 0
    others = 0
    values = [batch]
    for value in values:  # the list grows as containers are opened
        numbers = zlib.crc32(_number_bytes(value), numbers)
        others = zlib.crc32(_other_bytes(value), others)
        values += itertools.islice(_contents(value), _MOST_VALUES - len(values))
    return [numbers, others]


def fetch_checksums(batches: Iterable[Any]) -> list[Checksum]:
    return [batch_checksum(batch) for batch in batches]


def matches(batches: Iterable[Any], saved: Sequence[Checksum]) -> bool:
    """Whether each loader's batch has its saved checksum, as far as one was saved."""
    return all(found[: len(one)] == list(one) for found, one in zip(fetch_checksums(batches), saved, strict=False))
