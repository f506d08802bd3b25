"""Small stand-ins for large outputs that keep their relative L2 distance."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_devguard.state import tree

_WIDTH = 1021


@dataclass(frozen=True)
class Sketch:
    """A tensor folded to at most `_WIDTH` numbers under fixed random signs, so every element counts.

    `broken` counts NaN and +inf. Minus infinity is a healthy way to mask a logit.
    """

    shape: tuple[int, ...]
    values: Tensor
    broken: int


@functools.lru_cache(maxsize=64)
def _signs(rows: int) -> Tensor:
    return torch.randint(2, (rows, 1), generator=torch.Generator().manual_seed(rows), device="cpu").float() * 2 - 1


def sketch(tensor: Tensor) -> Sketch:
    flat = (torch.view_as_real(tensor.detach().resolve_conj()) if tensor.is_complex() else tensor.detach()).reshape(-1)
    flat = flat if flat.dtype == torch.float64 else flat.float()
    broken = int((flat.isnan() | flat.isposinf()).sum())
    # Masks filled with the dtype's minimum would drown every other value, and overflow the sum.
    flat = torch.where(flat.abs() < 1e30, flat, 0)
    if len(flat) > _WIDTH:
        table = torch.nn.functional.pad(flat, (0, -len(flat) % _WIDTH)).view(-1, _WIDTH)
        flat = (table * _signs(len(table)).to(table.device)).sum(0)
    return Sketch(tuple(tensor.shape), flat.cpu().double(), broken)


def dense_tensors(value: Any, name: str = "") -> list[tuple[str, Tensor]]:
    found = tree.tensors(value, name, budget=500)
    return [(p, t) for p, t in found if t.layout == torch.strided and not (t.is_nested or t.is_quantized or t.is_meta)]


def sketches(value: Any, name: str = "", *, integers: bool = False) -> dict[str, Sketch]:
    """A sketch of each tensor in `value`. Indices are left out unless asked for: rounding may flip them."""
    found = dense_tensors(value, name)
    return {path: sketch(t) for path, t in found if integers or t.is_floating_point() or t.is_complex()}


def distance(a: Sketch, b: Sketch) -> float:
    """The relative L2 error between the two tensors; infinite if they are not of one shape."""
    if a.shape != b.shape or bool(a.broken) != bool(b.broken):
        return math.inf
    scale = max(float(a.values.norm()), float(b.values.norm()))
    return float((a.values - b.values).norm()) / scale if scale else 0.0
