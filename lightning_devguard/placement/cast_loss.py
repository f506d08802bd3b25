"""Detect values that overflow, underflow or merge when cast to half precision. Ordinary rounding is not reported."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lightning_devguard.findings import Finding
from lightning_devguard.placement.model import label
from lightning_devguard.state.tree import tensors

_SAMPLE = 65_536
_FEW = 8
_MOST_ROWS = _MOST_COLUMNS = 1024


def ruined_buffers(model: nn.Module, dtype: torch.dtype) -> Iterator[Finding]:
    """The warnings for the buffers that a cast of `model` to `dtype` would ruin."""
    for path, buffer in model.named_buffers():
        if path.endswith(("running_mean", "running_var")):
            continue  # BatchNorm statistics always lie close together, and training estimates them again
        if warning := cast_loss_warning(path, f"The buffer {path}", buffer, dtype, by_column=False):
            yield warning


def ruined_fields(before: Any, after: Any, dataloader_name: str) -> Iterator[Finding]:
    """The warnings for the fields that were ruined when the batch `before` was cast to `after`."""
    dtypes = {path: tensor.dtype for path, tensor in tensors(after, "batch")}
    for path, tensor in tensors(before, "batch"):
        dtype = dtypes.get(path, tensor.dtype)
        if not tensor.is_cpu or dtype == tensor.dtype:  # to read a device's values would wait for it
            continue
        if warning := cast_loss_warning(path, f"{path} from {dataloader_name}", tensor, dtype, by_column=True):
            yield warning


def cast_loss_warning(path: str, where: str, tensor: Tensor, dtype: torch.dtype, *, by_column: bool) -> Finding | None:
    """The warning for `tensor`, if casting it to `dtype` loses what it means.

    Args:
        path: The field or buffer.
        where: The words that name it in the message.
        tensor: Its values before the cast.
        dtype: float16 or bfloat16.
        by_column: Also look at each feature of a table, where one timestamp can hide among ordinary numbers.
    """
    if not _has_values_to_lose(tensor):
        return None
    flat = tensor.detach().flatten()
    loss = _loss(flat[:: 1 + len(flat) // _SAMPLE].cpu().double(), dtype)
    if loss is None and by_column:
        loss = _loss_in_a_column(tensor.detach(), dtype)
    if loss is None:
        return None
    message = f"{where} is cast from {label(tensor.dtype)} to {label(dtype)}, which ruins it: {loss}."
    fix = 'keep whole numbers in an integer tensor, centre and scale other values first, or use a "-mixed" precision.'
    return Finding("warning", "ruined-by-cast", path, message, fix)


def _has_values_to_lose(tensor: Tensor) -> bool:
    is_plain = type(tensor) is Tensor and tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_nested)
    return is_plain and tensor.dtype in (torch.float32, torch.float64) and tensor.numel() > 0


def _loss_in_a_column(tensor: Tensor, dtype: torch.dtype) -> str | None:
    if tensor.dim() < 2 or not 1 < tensor.shape[-1] <= _MOST_COLUMNS:
        return None
    table = tensor.flatten(end_dim=-2)[:_MOST_ROWS].cpu().double()
    # A column can lose more than the tensor as a whole only if all its values are far from zero.
    for column in (table.abs().amin(0) > 16).nonzero().flatten().tolist():
        if loss := _loss(table[:, column], dtype):
            return f"in column {column}, {loss}"
    return None


def _loss(values: Tensor, dtype: torch.dtype) -> str | None:
    values = values[values.isfinite()]
    cast = values.to(dtype).double()
    distinct = values.unique()
    if cast.isinf().any():
        is_additive_mask = len(distinct) <= 2 and distinct.max() <= 0
        return None if is_additive_mask else f"values up to {values.abs().max():.3g} become infinite"
    if values.any() and not cast.any():
        return f"values up to {values.abs().max():.3g} all become 0"
    left = len(cast.unique())
    if len(distinct) < _FEW or left > 0.75 * len(distinct):
        return None
    are_counters = bool((values == values.round()).all())
    if are_counters or (cast - values).square().mean().sqrt() > 0.1 * values.std():
        return f"{len(distinct)} distinct values become {left}"
    return None
