"""The numbers that get plotted: the user's own metrics, live and reloaded, on the same samples."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from lightning_devguard.parity.record.eval_record import RETURNED, EvalRecord, OutputKey
from lightning_devguard.parity.record.predictions import Predictions, agreeing
from lightning_devguard.parity.replay.target import Target, gaps
from lightning_devguard.state import tree

_AUTO_SECONDS = 10.0
_WORST_LAYERS = 3

Pairs = dict[str, tuple[float, float]]
PairedPredictions = dict[tuple[int, int], tuple[Predictions, Predictions]]


def affordable_batches(recorded: int, seconds_per_round: float) -> int:
    """All that were recorded if that is cheap, else a power of two: the live metrics were copied at those counts."""
    affordable = _AUTO_SECONDS / max(seconds_per_round, 1e-6)
    return recorded if affordable >= recorded else 2 ** int(math.log2(max(affordable, 1)))


def _paired_metrics(live: EvalRecord, replayed: EvalRecord) -> Pairs:
    """Live and reloaded values after each dataloader's last replayed step, where both are of the same samples."""
    pairs: Pairs = {}
    final = [steps[-1] for steps in replayed.steps if steps][-1].metrics
    for ours, theirs in zip(live.steps, replayed.steps, strict=False):
        for name, (value, count) in ours[len(theirs) - 1].metrics.items() if theirs else ():
            if name in final and math.isclose(final[name].count, count, rel_tol=1e-2):
                pairs.setdefault(name, (value, final[name].value))
    return pairs


def _paired_predictions(live: EvalRecord, replayed: EvalRecord) -> PairedPredictions:
    ours = live.by_position()
    pairs = {at: (ours[at].predictions, step.predictions) for at, step in replayed.by_position().items()}
    return {at: (a, b) for at, (a, b) in pairs.items() if a and b and a.values.shape == b.values.shape}


def _class_target(batch: Any, predicted: Predictions) -> Tensor | None:
    """The one tensor in the batch that could be these samples' classes."""
    candidates = [
        tensor
        for _, tensor in tree.tensors(batch, "batch")
        if tensor.dtype == torch.int64 and tensor.dim() == 1 and tensor.shape == predicted.values.shape
    ]
    candidates = [tensor for tensor in candidates if tensor.min() >= 0 and tensor.max() < predicted.classes]
    return candidates[0] if len(candidates) == 1 and predicted.classes > 1 else None


def _added_accuracy(predictions: PairedPredictions, dataloaders: int, target: Target) -> Pairs:
    """An accuracy for each dataloader whose every batch has one clear class target."""
    pairs = {}
    for index in range(dataloaders):
        both = {at: pair for at, pair in predictions.items() if at[0] == index}
        classes = [_class_target(target.batch(*at), live) for at, (live, _) in both.items()]
        if classes and all(one is not None for one in classes):
            truth = torch.cat(classes)  # type: ignore[arg-type]
            live, reloaded = (torch.cat([pair[side].values for pair in both.values()]) for side in (0, 1))
            name = f"accuracy/dataloader_idx_{index}" if dataloaders > 1 else "accuracy"
            pairs[name] = float((live == truth).float().mean()), float((reloaded == truth).float().mean())
    return pairs


def worst_layers(errors: Iterable[tuple[OutputKey, float]]) -> dict[str, float]:
    """The largest error of each of the few layers that differ most."""
    worst: dict[str, float] = {}
    for key, error in sorted(errors, key=lambda pair: -pair[1]):
        worst.setdefault("forward" if key.layer in ("", "<forward>") else key.layer, error)
    return dict(list(worst.items())[:_WORST_LAYERS])


def output_errors(live: EvalRecord, replayed: EvalRecord) -> list[tuple[OutputKey, float]]:
    steps = live.by_position()
    return [
        (key, gap.relative)
        for (*at, key), gap in gaps(live, replayed, same_calls=False).items()
        if isinstance(key, OutputKey) and key.layer != RETURNED and math.isfinite(gap.relative)
        if steps[tuple(at)].outputs[key].is_float  # type: ignore[index]
    ]


def compare_metrics(live: EvalRecord, replayed: EvalRecord, target: Target, validated: bool) -> dict[str, float]:
    """The scalars by their tags, without the prefix. Unless the weights were `validated`, there are no live ones."""
    if not replayed.batches:
        return {}
    pairs, predictions = _paired_metrics(live, replayed), _paired_predictions(live, replayed)
    if not any("acc" in name.lower() for name in pairs):
        pairs |= _added_accuracy(predictions, len(live.steps), target)
    if not validated:
        values = {name: metric.value for name, metric in replayed.steps[-1][-1].metrics.items()}
        values |= {name: reloaded for name, (_, reloaded) in pairs.items()}
        return {f"{name}/cpu_reload": value for name, value in values.items()}
    scalars: dict[str, float] = {}
    for name, (ours, reloaded) in pairs.items():
        scalars |= {f"{name}/live": ours, f"{name}/cpu_reload": reloaded, f"{name}/gap": ours - reloaded}
    if predictions:
        scalars["agreement"] = float(torch.cat([agreeing(*pair) for pair in predictions.values()]).float().mean())
    if errors := output_errors(live, replayed):
        scalars["output_error"] = max(error for _, error in errors)
    return scalars
