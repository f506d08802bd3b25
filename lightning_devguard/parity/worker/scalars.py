"""Question 3: what would the user see? Their own metrics, live and reloaded, on the same samples."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_devguard.parity.predictions import Predictions
from lightning_devguard.parity.reference import LoaderRecord
from lightning_devguard.parity.worker.target import Observation
from lightning_devguard.state import tree
from lightning_devguard.state.sketches import distance

_AUTO_SECONDS = 10.0


def affordable_batches(loaders: Sequence[LoaderRecord], seconds_per_round: float) -> int:
    """All that were kept if that is cheap, else a power of two, since the live metrics were read at those counts."""
    kept = max(record.batches for record in loaders)
    affordable = _AUTO_SECONDS / max(seconds_per_round, 1e-6)
    return kept if affordable >= kept else 2 ** int(math.log2(max(affordable, 1)))


def paired_metrics(loaders: Sequence[LoaderRecord], batches: int, seen: Observation) -> dict[str, tuple[float, float]]:
    """Live and reloaded values, of the metrics that both sides took over the same samples."""
    pairs: dict[str, tuple[float, float]] = {}
    for record in loaders:
        for name, live in record.readings.get(min(batches, record.batches), {}).items():
            reloaded = seen.metrics.get(name)
            if reloaded is not None and math.isclose(reloaded.weight, live.weight, rel_tol=1e-2):
                pairs.setdefault(name, (live.value, reloaded.value))
    return pairs


def _class_target(batch: Any, predicted: Predictions) -> Tensor | None:
    """The one tensor in the batch that could be these samples' classes."""
    candidates = [
        tensor
        for _, tensor in tree.tensors(batch, "batch")
        if tensor.dtype == torch.int64 and tensor.dim() == 1 and tensor.shape == predicted.values.shape
    ]
    candidates = [tensor for tensor in candidates if tensor.min() >= 0 and tensor.max() < predicted.classes]
    return candidates[0] if len(candidates) == 1 and predicted.classes > 1 else None


def _both(record: LoaderRecord, reloaded: Sequence[Predictions | None]) -> list[tuple[int, Predictions, Predictions]]:
    pairs = enumerate(zip(record.predictions, reloaded, strict=False))
    return [(i, a, b) for i, (a, b) in pairs if a and b and a.values.shape == b.values.shape]


def added_accuracy(
    loaders: Sequence[LoaderRecord], seen: Observation, batch: Callable[[int, int], Any]
) -> dict[str, tuple[float, float]]:
    """An accuracy for each loader whose every batch has one clear class target."""
    pairs = {}
    for loader, record in enumerate(loaders):
        both = _both(record, seen.predictions.get(loader, []))
        targets = [_class_target(batch(loader, index), live) for index, live, _ in both]
        if targets and all(target is not None for target in targets):
            truth = torch.cat(targets)  # type: ignore[arg-type]
            live = torch.cat([predicted.values for _, predicted, _ in both])
            reloaded = torch.cat([predicted.values for _, _, predicted in both])
            name = f"accuracy/dataloader_idx_{loader}" if len(loaders) > 1 else "accuracy"
            pairs[name] = float((live == truth).float().mean()), float((reloaded == truth).float().mean())
    return pairs


def agreeing(live: Predictions, reloaded: Predictions) -> Tensor:
    """Per prediction: the same class, or for a single score, the same within 1%."""
    if live.classes > 1:
        return (live.values == reloaded.values).flatten()
    scale = float(live.values.nan_to_num().abs().mean())
    return torch.isclose(reloaded.values.float(), live.values, rtol=1e-2, atol=1e-2 * scale).flatten()


def agreement(loaders: Sequence[LoaderRecord], seen: Observation) -> float | None:
    hits = [
        agreeing(live, reloaded)
        for loader, record in enumerate(loaders)
        for _, live, reloaded in _both(record, seen.predictions.get(loader, []))
    ]
    return float(torch.cat(hits).float().mean()) if hits else None


def output_error(loaders: Sequence[LoaderRecord], seen: Observation) -> float | None:
    """The largest relative error among the first steps' outputs, as they were computed in the live precision."""
    errors = [
        distance(sketch, seen.outputs[loader, key])
        for loader, record in enumerate(loaders)
        for key, sketch in record.outputs.items()
        if (loader, key) in seen.outputs
    ]
    return max((error for error in errors if math.isfinite(error)), default=None)
