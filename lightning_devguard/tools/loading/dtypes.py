"""Widen a model's dtypes where they would round the values in a file."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lightning_devguard.findings import echo, format_names, printable


def match_saved_dtypes(model: nn.Module, state: Mapping[str, Any], path: str) -> None:
    """Give the model the file's dtype wherever its own would round the saved values."""
    own = {key: value for key, value in model.state_dict(keep_vars=True).items() if isinstance(value, Tensor)}
    needed = {key: _lossless_dtype(state[key], own[key].dtype) for key in own if isinstance(state.get(key), Tensor)}
    changed = {key: dtype for key, dtype in needed.items() if dtype != own[key].dtype}
    if changed:
        first, dtype = next(iter(changed.items()))
        names = format_names(changed, most=1)
        echo(f"load_model: made {names} {dtype}, since {own[first].dtype} would round the values in {printable(path)}.")
        _cast(model, changed, {needed[key] for key in needed if own[key].is_floating_point()})


def _cast(model: nn.Module, changed: Mapping[str, torch.dtype], float_dtypes: set[torch.dtype]) -> None:
    # Where all the weights get one dtype, unsaved buffers and Lightning's `dtype` must follow, or `forward` fails.
    if float_dtypes == {torch.float64} <= set(changed.values()):
        model.double()
    elif float_dtypes == {torch.float32} <= set(changed.values()):
        model.float()
    tensors = model.state_dict(keep_vars=True)
    for key, dtype in changed.items():
        tensors[key].data = tensors[key].data.to(dtype)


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
