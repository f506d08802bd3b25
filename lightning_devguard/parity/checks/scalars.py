"""The numbers that get plotted: the user's own metrics, live and reloaded, on the same samples."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_devguard.parity.checks.gaps import DIRECT_FORWARD, ResultKey, output_errors
from lightning_devguard.parity.record.eval_record import EvalRecord, OutputKey
from lightning_devguard.parity.record.predictions import Predictions, agreeing
from lightning_devguard.state import tree

_WORST_LAYERS = 3

# Gives the replayed batch, from the index of its dataloader and its own.
ReadBatch = Callable[[int, int], Any]
PairedPredictions = dict[tuple[int, int], tuple[Predictions, Predictions]]


class _Pair(NamedTuple):
    live: float
    reloaded: float


def _paired_metrics(live: EvalRecord, replayed: EvalRecord) -> dict[str, _Pair]:
    """Live and reloaded values after each dataloader's last replayed step, where both are of the same samples."""
    pairs: dict[str, _Pair] = {}
    final = replayed.last_step.metrics
    for ours, theirs in zip(live.steps, replayed.steps, strict=False):
        if not theirs:
            continue
        for name, (value, count) in ours[len(theirs) - 1].metrics.items():
            if name in final and math.isclose(final[name].count, count, rel_tol=1e-2):
                pairs.setdefault(name, _Pair(value, final[name].value))
    return pairs


def _paired_predictions(live: EvalRecord, replayed: EvalRecord) -> PairedPredictions:
    pairs = {}
    live_steps = live.by_position()
    for position, step in replayed.by_position().items():
        ours = live_steps[position].predictions
        if ours and step.predictions and ours.values.shape == step.predictions.values.shape:
            pairs[position] = ours, step.predictions
    return pairs


def _labels(batch: Any, predicted: Predictions) -> Tensor | None:
    """The one tensor in the batch that could be these samples' classes."""

    def fits(tensor: Tensor) -> bool:
        is_one_a_sample = tensor.dim() == 1 and tensor.shape == predicted.values.shape
        if not is_one_a_sample or tensor.dtype != torch.int64:
            return False
        return bool(0 <= tensor.min() <= tensor.max() < predicted.classes)

    candidates = [tensor for _, tensor in tree.tensors(batch, "batch") if fits(tensor)]
    return candidates[0] if len(candidates) == 1 and predicted.classes > 1 else None


def _accuracy(predictions: PairedPredictions, read_batch: ReadBatch) -> _Pair | None:
    """The accuracy over these batches, if each has one clear tensor of labels."""
    samples = live_hits = reloaded_hits = 0
    for position, (live, reloaded) in predictions.items():
        labels = _labels(read_batch(*position), live)
        if labels is None:
            return None
        samples += len(labels)
        live_hits += int((live.values == labels).sum())
        reloaded_hits += int((reloaded.values == labels).sum())
    return _Pair(live_hits / samples, reloaded_hits / samples) if samples else None


def _added_accuracies(predictions: PairedPredictions, dataloaders: int, read_batch: ReadBatch) -> dict[str, _Pair]:
    pairs = {}
    for index in range(dataloaders):
        own = {position: pair for position, pair in predictions.items() if position[0] == index}
        if pair := _accuracy(own, read_batch):
            pairs[f"accuracy/dataloader_idx_{index}" if dataloaders > 1 else "accuracy"] = pair
    return pairs


def worst_layers(errors: Iterable[tuple[ResultKey, float]]) -> dict[str, float]:
    """The largest error of each of the few layers that differ most."""
    worst: dict[str, float] = {}
    for key, error in sorted(errors, key=lambda pair: -pair[1]):
        assert isinstance(key, OutputKey)
        worst.setdefault("forward" if key.layer in ("", DIRECT_FORWARD) else key.layer, error)
    return dict(list(worst.items())[:_WORST_LAYERS])


def _pairs(live: EvalRecord, replayed: EvalRecord, read_batch: ReadBatch) -> dict[str, _Pair]:
    pairs = _paired_metrics(live, replayed)
    if not any("acc" in name.lower() for name in pairs):
        pairs |= _added_accuracies(_paired_predictions(live, replayed), len(live.steps), read_batch)
    return pairs


def reloaded_scalars(live: EvalRecord, replayed: EvalRecord, read_batch: ReadBatch) -> dict[str, float]:
    """The reloaded model's own values by their tags, without the prefix. They need no live value to be drawn."""
    values = {name: metric.value for name, metric in replayed.last_step.metrics.items()}
    values |= {name: pair.reloaded for name, pair in _pairs(live, replayed, read_batch).items()}
    return {f"{name}/cpu_reload": value for name, value in values.items()}


def compared_scalars(live: EvalRecord, replayed: EvalRecord, read_batch: ReadBatch) -> dict[str, float]:
    """The live and reloaded values by their tags, without the prefix. Both runs must have had the same weights."""
    scalars: dict[str, float] = {}
    for name, pair in _pairs(live, replayed, read_batch).items():
        scalars[f"{name}/live"] = pair.live
        scalars[f"{name}/cpu_reload"] = pair.reloaded
        scalars[f"{name}/gap"] = pair.live - pair.reloaded
    if predictions := _paired_predictions(live, replayed):
        scalars["agreement"] = float(torch.cat([agreeing(*pair) for pair in predictions.values()]).float().mean())
    if errors := output_errors(live, replayed):
        scalars["output_error"] = max(errors.values())
    return scalars
