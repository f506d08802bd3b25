"""Detect values that overflow, underflow or merge when cast to half precision. Ordinary rounding is not reported."""

import torch
from torch import Tensor

from lightning_devguard.findings import Finding
from lightning_devguard.placement.model import label

_SAMPLE = 65_536
_FEW = 8


def cast_loss_warning(path: str, where: str, tensor: Tensor, dtype: torch.dtype, *, by_column: bool) -> Finding | None:
    """The warning for `tensor`, if casting it to `dtype` loses what it means.

    Args:
        path: The field or buffer.
        where: The words that name it in the message.
        tensor: Its values before the cast.
        dtype: float16 or bfloat16.
        by_column: Also look at each feature of a table, where one timestamp can hide among ordinary numbers.
    """
    is_plain = type(tensor) is Tensor and tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_nested)
    if not (is_plain and tensor.dtype in (torch.float32, torch.float64) and tensor.numel()):
        return None
    flat = tensor.detach().flatten()
    loss = _loss(flat[:: 1 + len(flat) // _SAMPLE].cpu().double(), dtype)
    if loss is None and by_column and tensor.dim() > 1 and 1 < tensor.shape[-1] <= 1024:
        table = flat.view(-1, tensor.shape[-1])[:1024].cpu().double()
        # A column can lose more than the tensor as a whole only if all its values are far from zero.
        for column in (table.abs().amin(0) > 16).nonzero().flatten().tolist():
            if loss := _loss(table[:, column], dtype):
                loss = f"in column {column}, {loss}"
                break
    if loss is None:
        return None
    message = f"{where} is cast from {label(tensor.dtype)} to {label(dtype)}, which ruins it: {loss}."
    fix = 'keep whole numbers in an integer tensor, centre and scale other values first, or use a "-mixed" precision.'
    return Finding("warning", "ruined-by-cast", path, message, fix)


def _loss(values: Tensor, dtype: torch.dtype) -> str | None:
    values = values[values.isfinite()]
    cast, distinct = values.to(dtype).double(), values.unique()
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
