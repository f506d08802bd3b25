"""Take some of the samples out of a batch that a DataLoader has stacked."""

import copy
import dataclasses
from collections.abc import MutableMapping
from typing import Any

import numpy as np
from torch import Tensor

from lightning_devguard.state.tree import stored_attributes


class NotStackedError(Exception):
    """A part of the batch does not have one row for each sample, as the edges of a graph do not."""


def take_rows(batch: Any, size: int, rows: list[int]) -> Any:
    """A batch of these `rows` of one that has `size` samples. Raises NotStackedError."""
    if batch is None or isinstance(batch, (int, float, str)) or getattr(batch, "ndim", None) == 0:
        return batch
    if isinstance(batch, (Tensor, np.ndarray)) and len(batch) == size:
        return batch[rows]
    if isinstance(batch, (list, tuple)):
        if len(batch) == size and all(isinstance(item, (str, int, float)) for item in batch):
            items = [batch[row] for row in rows]
        else:
            items = [take_rows(item, size, rows) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    if isinstance(batch, MutableMapping):
        (part := copy.copy(batch)).update({key: take_rows(value, size, rows) for key, value in batch.items()})
        return part
    if dataclasses.is_dataclass(batch):
        boxed = copy.copy(batch)
        for name, value in stored_attributes(batch).items():
            object.__setattr__(boxed, name, take_rows(value, size, rows))  # it may be frozen
        return boxed
    raise NotStackedError
