"""Sketches: small summaries of large tensors, from which their relative L2 distance can be estimated."""

import functools
import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from lightning_devguard.compat.torch import flatten_together
from lightning_devguard.state import tree

WIDTH = 1021  # a prime, so that no column of a tensor always lands in the same place of its sketch
# Large tensors are worked on in pieces of this many elements, which bounds the temporary memory on their device.
PIECE = 1 << 20
_SMALL = 1 << 14
_ROWS = PIECE // WIDTH + 1
_FLOAT16_MIN = torch.finfo(torch.float16).min
_MASKS_BELOW = -5e3

Key = TypeVar("Key", bound=Hashable)


@dataclass(frozen=True, eq=False)
class Sketch:
    """One or more tensors, cut into rows of `WIDTH` numbers and summed under fixed random weights.

    Attributes:
        shape: Of the first tensor; `count` is the number of elements in all of them.
        non_finite: Whether there was NaN or +inf. Minus infinity is a healthy way to mask a logit.
    """

    shape: tuple[int, ...]
    count: int
    is_float: bool
    values: np.ndarray
    norm: float
    non_finite: bool


def distance(a: Sketch, b: Sketch) -> float:
    """The relative L2 error between the two tensors; infinite if they differ in shape, or only one holds NaN."""
    if (a.shape, a.count, a.non_finite) != (b.shape, b.count, b.non_finite):
        return math.inf
    scale = max(a.norm, b.norm)
    return float(np.linalg.norm(a.values.astype(np.float64) - b.values)) / scale if scale else 0.0


def pieces(tensor: Tensor) -> Iterator[Tensor]:
    """The elements in order, as flat tensors of at most `PIECE`. The cuts depend on the shape alone."""
    if tensor.numel() <= PIECE:
        yield tensor.reshape(-1)
    elif len(tensor) == 1:
        yield from pieces(tensor[0])
    else:
        for part in tensor.split(max(1, PIECE // (tensor.numel() // len(tensor)))):
            yield from pieces(part)


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta)


def dense_tensors(value: Any) -> list[tuple[str, Tensor]]:
    """The tensors in `value` whose elements can be read directly, with their paths."""
    if type(value) is Tensor:
        found = [("", value)]
    elif type(value) is tuple and all(type(item) is Tensor for item in value):
        found = [(f"[{index}]", item) for index, item in enumerate(value)]
    else:
        found = [
            (path, tensor.as_subclass(Tensor))
            for path, tensor in tree.tensors(value, "", budget=2_000)
            if type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__ and tensor.layout is torch.strided
        ]
    return [(path, tensor) for path, tensor in found if _is_dense(tensor)]


@functools.cache
def _row_weights(device: torch.device) -> Tensor:
    generator = np.random.RandomState(0)  # its numbers are the same in every version of NumPy
    weights = generator.choice([-1, 1], 2 * _ROWS) * generator.uniform(0.85, 1.15, 2 * _ROWS)  # so that none cancel
    return torch.from_numpy(weights.astype(np.float32)).to(device)


def _without_masks(piece: Tensor) -> Tensor:
    """Zero the values that mask a logit, which would drown all else: near -1e4, -1e5 or -1e6, or below -1e7.

    Their neighbours fade out, so that rounding never moves an ordinary value from whole to nothing.
    """
    exponent = piece.neg().clamp(-_MASKS_BELOW, 1e7).log10()
    return piece * ((exponent - exponent.round()).abs() * 20 - 0.1).clamp(0, 1)


@dataclass
class _Sum:
    """A sketch in the making. Small tensors wait in `pending`, so that a loop's many outputs are folded at once."""

    shape: tuple[int, ...]
    is_float: bool
    count: int = 0
    rows: int = 0
    square: float = 0.0
    non_finite: bool = False
    values: Tensor | None = None
    pending: list[Tensor] = field(default_factory=list)

    @torch.inference_mode()  # a step may leave that mode, and `values` could then not be written
    def fold(self, piece: Tensor) -> None:
        piece = torch.view_as_real(piece.resolve_conj()).flatten().float() if piece.is_complex() else piece.float()
        # The `out` argument keeps the user's autocast away from these products.
        square = float(torch.dot(piece, piece, out=piece.new_empty(())))
        if not square < _MASKS_BELOW**2 and not (square < math.inf and float(piece.min()) > _MASKS_BELOW):
            self.non_finite |= not bool(piece.max() < math.inf)
            piece = _without_masks(torch.where((piece.abs() < 1e30) & (piece != _FLOAT16_MIN), piece, 0))
            scale = float(piece.abs().max()) or 1.0
            square = (scale * float(torch.linalg.vector_norm(piece / scale))) ** 2
        self.square += square
        if self.values is None:
            self.values = piece.new_zeros(WIDTH)
        values = self.values = self.values.to(piece.device)
        for part in piece.split(PIECE) if len(piece) > PIECE else (piece,):
            rows, rest = divmod(len(part), WIDTH)
            weights = _row_weights(part.device)[self.rows % _ROWS :][:rows]
            if rows:
                values.addmv_(part[: rows * WIDTH].view(rows, WIDTH).T, weights)
            values[:rest] += part[rows * WIDTH :]
            self.rows += rows + 1

    def flush(self) -> None:
        if self.pending:
            # One copy to the host costs less than a dozen small operators on a device, and two waits for it.
            self.fold(flatten_together(self.pending).cpu())
            self.pending.clear()


class Sketcher(Generic[Key]):
    """Makes one sketch of all the tensors that are added under one key. Keys beyond `most` are left out."""

    def __init__(self, most: int) -> None:
        self.left_out: dict[Key, None] = {}
        self._most = most
        self._pending = 0
        self._sums: dict[Key, _Sum] = {}

    def add(self, key: Key, tensor: Tensor) -> None:
        if (total := self._sums.get(key)) is None:
            if len(self._sums) >= self._most:
                self.left_out[key] = None
                return
            total = self._sums[key] = _Sum(tuple(tensor.shape), tensor.is_floating_point() or tensor.is_complex())
        tensor = tensor.detach() if tensor.requires_grad else tensor
        total.count += (count := tensor.numel())
        if count > _SMALL:
            for piece in pieces(tensor):
                total.fold(piece)
        elif count:
            total.pending.append(tensor.clone())
            self._pending += count
            if self._pending > PIECE - _SMALL:
                self._flush()

    def _flush(self) -> None:
        self._pending = 0
        for total in self._sums.values():
            total.flush()

    def sketches(self) -> dict[Key, Sketch]:
        """The finished sketches on the host, in the order in which their keys first came."""
        self._flush()
        found = {}
        for key, total in self._sums.items():
            used = WIDTH if total.count > WIDTH // 2 else 2 * total.count  # a complex number takes two places
            values = np.zeros(0) if total.values is None else total.values[:used].cpu().numpy().copy()
            found[key] = Sketch(total.shape, total.count, total.is_float, values, total.square**0.5, total.non_finite)
        return found


def sketch_of(tensor: Tensor) -> Sketch:
    sketcher: Sketcher[None] = Sketcher(1)
    sketcher.add(None, tensor)
    return sketcher.sketches()[None]
