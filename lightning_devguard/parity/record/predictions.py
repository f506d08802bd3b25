"""The predictions that a call's output stands for, for the curves of agreement and accuracy."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_devguard.state.sketches import PIECE

_MOST_PREDICTIONS = 1 << 14


@dataclass(frozen=True, eq=False)
class Predictions:
    """The class that each sample scores highest, or with one score a sample (`classes` is 1), that score."""

    values: Tensor
    classes: int


def predictions(scores: Tensor) -> Predictions:
    """Of the positions in a large sequence, image or volume, an evenly spread part is read."""
    scores = scores.detach()
    scores = scores[:, None] if scores.dim() == 1 else scores.movedim(1 if scores.dim() > 3 else -1, -1)
    classes = scores.shape[-1]
    most = _MOST_PREDICTIONS if scores.dim() == 2 else max(1, min(_MOST_PREDICTIONS, PIECE // classes))
    while scores.numel() > most * classes:
        longest = max(range(scores.dim() - 1), key=scores.size)
        scores = scores[(slice(None),) * longest + (slice(None, None, 2),)]
    values = scores.argmax(-1) if classes > 1 else scores[..., 0].float()
    return Predictions(values.to("cpu", copy=True), classes)


def agreeing(live: Predictions, reloaded: Predictions) -> Tensor:
    """Per prediction: the same class, or for a single score, the same within 1%."""
    if live.classes > 1:
        return (live.values == reloaded.values).flatten()
    scale = float(live.values.nan_to_num().abs().mean())
    return torch.isclose(reloaded.values, live.values, rtol=1e-2, atol=1e-2 * scale).flatten()
