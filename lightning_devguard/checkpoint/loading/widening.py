"""Keep a model's dtypes from rounding the weights that it is about to load."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lightning_devguard.findings import say
from lightning_devguard.names import listed


def _holds(wide: torch.dtype, narrow: torch.dtype) -> bool:
    return torch.finfo(wide).eps <= torch.finfo(narrow).eps and torch.finfo(wide).max >= torch.finfo(narrow).max


def _lossless_dtype(saved: Tensor, own: torch.dtype) -> torch.dtype:
    if saved.dtype == own or saved.is_quantized:
        return own
    if saved.is_floating_point() and own.is_floating_point:
        if _holds(own, saved.dtype):
            return own
        return saved.dtype if _holds(saved.dtype, own) else torch.float32
    if saved.is_complex():
        return torch.promote_types(saved.dtype, own)
    return own if torch.equal(saved.to(own).to(saved.dtype), saved) else saved.dtype


def widen(model: nn.Module, own: Mapping[str, Tensor], state: Mapping[str, Any], path: str) -> None:
    """Give the model the file's dtype wherever its own would round the saved values."""
    needed = {key: _lossless_dtype(state[key], own[key].dtype) for key in own if isinstance(state.get(key), Tensor)}
    changed = {key: dtype for key, dtype in needed.items() if dtype != own[key].dtype}
    if not changed:
        return
    first, dtype = next(iter(changed.items()))
    names = listed(changed, most=1)
    say(f"load_model: made {names} {dtype}, since {own[first].dtype} would round the values in {path}.")
    cast_all = {torch.float64: model.double, torch.float32: model.float}.get(dtype)
    if cast_all and {needed[key] for key in needed if own[key].is_floating_point()} == {dtype}:
        # Unsaved buffers and Lightning's `dtype` have to follow, or the first forward pass fails.
        cast_all()
    for key, tensor in model.state_dict(keep_vars=True).items():
        if key in changed:
            tensor.data = tensor.data.to(changed[key])
