"""The pseudo-random numbers and the sketches of a test vector.

Stored vectors depend on every constant here, so a change needs a new `format.VERSION`. That is why this does not use
`state.sketches`, which is free to change, nor the generators of torch and NumPy, whose numbers may change too.
"""

import functools
import hashlib
import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

# How many numbers the sketch of a model's output has, and that of a layer's output or weights.
OUTPUT_WIDTH = 32
LAYER_WIDTH = 8
_COLUMNS = 257  # a prime, so that no column of a tensor always lands in the same column here
_ROWS = 4096
# A logit below this is a mask, whose size would drown all the other values.
_MASKED_BELOW = -9e3


def uniform(name: str, count: int) -> np.ndarray:
    """`count` numbers between 0 and 1 that depend on `name` alone, on any machine."""
    words = np.frombuffer(hashlib.shake_128(name.encode()).digest(2 * count), "<u2")
    return (words + 0.5) / 2**16


@functools.cache
def _row_weights(device: torch.device) -> Tensor:
    """Random signs, with slightly different sizes so that equal rows never cancel."""
    signs = np.sign(uniform("row signs", _ROWS) - 0.5)
    sizes = 0.85 + 0.3 * uniform("row sizes", _ROWS)
    with torch.inference_mode(False):
        return torch.tensor(signs * sizes, dtype=torch.float32, device=device)


@functools.cache
def _projection(width: int) -> np.ndarray:
    """A random matrix that keeps a row's length, on average."""
    centred = uniform("projection", _COLUMNS * width).reshape(_COLUMNS, width) - 0.5
    return centred * math.sqrt(12 / width)


@dataclass(frozen=True, eq=False)
class Sketch:
    """A few random sums over `count` values, from which the distance to other values can be estimated."""

    count: int
    norm: float
    sums: np.ndarray

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.norm)


def _fold(piece: Tensor) -> Tensor:
    """The weighted sum of the rows of `piece`, once it is cut into rows of `_COLUMNS` values."""
    rows, rest = divmod(len(piece), _COLUMNS)
    folded = _row_weights(piece.device)[:rows] @ piece[: rows * _COLUMNS].view(rows, _COLUMNS)
    folded[:rest] += piece[rows * _COLUMNS :]
    return folded


def sketch(tensors: Iterable[Tensor], width: int) -> Sketch:
    """One sketch of all these tensors, whatever their order. NaN or plus infinity makes its norm non-finite."""
    count = 0
    square = 0.0
    columns = np.zeros(_COLUMNS)
    for tensor in tensors:
        flat = tensor.detach().reshape(-1)
        flat = torch.view_as_real(flat.resolve_conj()).reshape(-1) if flat.is_complex() else flat
        count += len(flat)
        for index, piece in enumerate(flat.split(_ROWS * _COLUMNS)):
            piece = piece.float()
            piece_square = float(piece @ piece)
            if piece_square >= _MASKED_BELOW**2 and float(piece.min()) < _MASKED_BELOW:
                piece = piece.masked_fill(piece < _MASKED_BELOW, 0)
                piece_square = float(piece @ piece)
            square += piece_square
            folded = _fold(piece).cpu().numpy()
            columns += np.roll(folded, index) if index else folded
    if not math.isfinite(square):
        return Sketch(count, math.inf, np.zeros(width))
    return Sketch(count, math.sqrt(square), columns @ _projection(width))


def distance(a: Sketch, b: Sketch) -> float:
    """The estimated relative L2 error. It is infinite if the sizes differ, or if only one side is finite."""
    if a.count != b.count or a.is_finite != b.is_finite:
        return math.inf
    scale = max(a.norm, b.norm)
    return float(np.linalg.norm(a.sums - b.sums)) / scale if scale else 0.0
