"""Take a part out of a batch that a DataLoader has stacked: some of its samples, or the start of each."""

import copy
import dataclasses
from collections.abc import MutableMapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from lightning_devguard.state import tree

_PLAIN = (str, int, float)
_FIRST_TOKENS = 64


class NotStackedError(Exception):
    """A part of the batch does not have one row for each sample, as the edges of a graph do not."""


def _take_from_sequence(batch: Sequence[Any], size: int, rows: list[int]) -> Any:
    cls: Any = type(batch)
    if len(batch) == size and all(isinstance(item, _PLAIN) for item in batch):
        items = [batch[row] for row in rows]
    else:
        items = [take_rows(item, size, rows) for item in batch]
    return cls(*items) if hasattr(batch, "_fields") else cls(items)


def _take_from_record(batch: Any, size: int, rows: list[int]) -> Any:
    part = copy.copy(batch)
    if isinstance(batch, MutableMapping):
        part.update({key: take_rows(value, size, rows) for key, value in batch.items()})
    else:
        for name, value in tree.stored_attributes(batch).items():
            object.__setattr__(part, name, take_rows(value, size, rows))  # it may be frozen
    return part


def take_rows(batch: Any, size: int, rows: list[int]) -> Any:
    """A batch of these `rows` of one that has `size` samples. Raises NotStackedError."""
    if batch is None or isinstance(batch, _PLAIN) or getattr(batch, "ndim", None) == 0:
        return batch
    if isinstance(batch, (Tensor, np.ndarray)) and len(batch) == size:
        return batch[rows]
    if isinstance(batch, (list, tuple)):
        return _take_from_sequence(batch, size, rows)
    if isinstance(batch, MutableMapping) or dataclasses.is_dataclass(batch):
        return _take_from_record(batch, size, rows)
    raise NotStackedError("a part of the batch does not have one row for each sample")


def has_long_sequences(batch: Any) -> bool:
    return _sequence_length(batch) > 2 * _FIRST_TOKENS


def _sequence_length(batch: Any) -> int:
    """The length of the longest rows of integers, which are taken for token ids."""
    tensors = (tensor for _, tensor in tree.tensors(batch, ""))
    return max((one.shape[1] for one in tensors if one.dim() == 2 and not one.is_floating_point()), default=0)


def take_first_tokens(batch: Any) -> Any:
    """`batch` with its token ids cut short, and with them each mask or label that is as long."""
    length = _sequence_length(batch)
    as_long = [tensor for _, tensor in tree.tensors(batch, "") if tensor.dim() > 1 and tensor.shape[1] == length]
    return tree.replace(batch, [(tensor, tensor[:, :_FIRST_TOKENS].contiguous()) for tensor in as_long])
