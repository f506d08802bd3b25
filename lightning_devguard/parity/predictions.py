"""What one validation step's outermost calls returned, seen the same way in both processes."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from lightning_devguard.state.sketches import dense_tensors

MOST_CALLS = 16
_MOST_PREDICTIONS = 1 << 16


@dataclass(frozen=True)
class Predictions:
    """The class that each sample scores highest, or with one score a sample (`classes` is 1), that score."""

    values: Tensor
    classes: int


def predictions(output: Any) -> Predictions | None:
    """Read the first batched floating tensor of a call's output as scores."""
    scores = next(
        (t.detach() for _, t in dense_tensors(output) if t.is_floating_point() and t.dim() and t.numel()), None
    )
    if scores is None:
        return None
    axis = 1 if scores.dim() > 3 else -1
    classes = scores.shape[axis] if scores.dim() > 1 else 1
    values = scores.argmax(axis) if classes > 1 else scores.float()
    if values.numel() > _MOST_PREDICTIONS:
        values = values.reshape(-1)[:: values.numel() // _MOST_PREDICTIONS + 1]
    return Predictions(values.to("cpu", copy=True), classes)
