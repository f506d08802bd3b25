"""Find the part of a tensor that belongs to a batch's first samples."""

from typing import Any

from torch import Tensor

from lightning_devguard.state.sketches import dense_tensors


def row_count(batch: Any) -> int:
    """The length of the batch's first tensor, which is its number of samples if they were stacked."""
    return next((len(tensor) for _, tensor in dense_tensors(batch) if tensor.dim()), 0)


def leading_rows(tensor: Tensor, size: int, count: int) -> Tensor | None:
    """What the first `count` of `size` samples have in `tensor`, going by its shape. None if no axis fits.

    This is a guess. A replay of those samples gives another shape or other values where it was wrong.
    """
    if not tensor.dim() or not tensor.numel():
        return None
    if len(tensor) == size:
        return tensor[:count]
    if tensor.dim() > 2 and tensor.shape[1] == size:  # the sequence comes first
        return tensor[:, :count]
    if len(tensor) % size == 0:  # samples and positions were flattened into one axis
        return tensor[: len(tensor) // size * count]
    return None
