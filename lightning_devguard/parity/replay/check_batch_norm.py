"""Is the model good with the statistics of each batch, as in training, and poor with BatchNorm's running ones?"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from lightning_devguard.findings import Finding, format_count, printable
from lightning_devguard.parity.checks.scalars import reloaded_scalars
from lightning_devguard.parity.checks.score_names import direction
from lightning_devguard.parity.record.eval_record import EvalRecord
from lightning_devguard.parity.record.intercept import Arguments, OutputHook
from lightning_devguard.parity.record.reference import Reference
from lightning_devguard.parity.replay.splits import NoScoresError, Scores, Split, Splitter, in_batches_of
from lightning_devguard.parity.replay.target import Override, weight_override
from lightning_devguard.state import modules
from lightning_devguard.state.unsaved import StateKey

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
# "Much better" is by this part of a score such as accuracy, or by this part of a loss.
_MUCH_HIGHER = 0.15
_MUCH_LOWER = 1 / 3
# It is also this part of all that the model gains over one whose BatchNorm layers pass nothing on.
_PART_OF_SKILL = 0.25
# Running statistics may lag for this many updates divided by their momentum.
_LAG = 10
_DEFAULT_MOMENTUM = 0.1
# No common library has a smaller momentum by default. A smaller one is blamed once the default would have caught up.
_LEAST_USUAL_MOMENTUM = 0.01
_STEPS_TO_CATCH_UP = 30
# A larger momentum was probably copied from Keras, where it is the weight of the old statistics.
_MOST_USUAL_MOMENTUM = 0.5
# Batches of one sample are joined to this size, if they have no statistics of their own.
_JOINED_SIZE = 32


@dataclass(frozen=True)
class Gain:
    """One score with the running statistics, and with those of each batch. `sign` is 1 if higher is better."""

    name: str
    sign: int
    running: float
    batch: float

    def over(self, value: float) -> float:
        """By how much the batch statistics beat `value`."""
        return self.sign * (self.batch - value)

    def is_large(self, samples: int) -> bool:
        luck = 1.5 / math.sqrt(samples)
        if self.sign > 0:
            return self.over(self.running) > max(_MUCH_HIGHER, luck) * max(abs(self.batch), 1)
        return self.batch >= 0 and self.over(self.running) > max(_MUCH_LOWER, luck) * self.running


def gains(running: dict[str, float], batch: dict[str, float]) -> list[Gain]:
    """Of the scores that can judge. A loss does only if there is no other, since it may double and cost no accuracy."""
    every = [Gain(name, direction(name), running[name], batch[name]) for name in running if name in batch]
    return [gain for gain in every if gain.sign > 0] or [gain for gain in every if gain.sign < 0]


class _BatchStatistics:
    """The mean and the variance of what each of `layers` is given, in each call."""

    def __init__(self, layers: dict[str, nn.Module]) -> None:
        self.seen: dict[str, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        self._layers = layers
        self._paths = {id(layer): path for path, layer in layers.items()}

    def add(self, module: nn.Module, arguments: Arguments, output: object, is_leaf: bool) -> None:
        if id(module) in self._paths and arguments[0]:
            variance, mean = torch.var_mean(arguments[0][0].transpose(0, 1).flatten(1).float(), dim=1)
            self.seen[self._paths[id(module)]].append((mean, variance))

    def as_running_statistics(self) -> list[Override]:
        """What the running statistics would settle at on these batches."""
        overrides = []
        for path, calls in self.seen.items():
            for name, values in zip(("running_mean", "running_var"), zip(*calls, strict=True), strict=True):
                overrides.append(weight_override(modules.join(path, name), torch.stack(values).mean(0)))
        return overrides

    def _distance(self, path: str) -> float:
        """How far the layer's normalised values are from those with batch statistics, squared."""
        layer = self._layers[path]
        assert isinstance(layer, _BATCH_NORMS)
        assert layer.running_mean is not None
        assert layer.running_var is not None
        means, variances = map(torch.stack, zip(*self.seen[path], strict=True))
        scale = layer.running_var + layer.eps
        shift = (means - layer.running_mean).square() / scale
        stretch = (((variances + layer.eps) / scale).sqrt() - 1).square()
        return float((shift + stretch).mean())

    def furthest_layer(self) -> str:
        return max(self.seen, key=self._distance)


def _layers_with_running_statistics(splitter: Splitter) -> dict[str, nn.Module]:
    modes = splitter.target.live.modes
    return {
        path: layer
        for path, layer in modules.layers(splitter.target.module).items()
        if isinstance(layer, _BATCH_NORMS) and layer.running_var is not None and not modes.get(path)
    }


def _passing_nothing_on(layers: dict[str, nn.Module]) -> list[Override]:
    return [
        weight_override(modules.join(path, "running_var"), torch.full_like(layer.get_buffer("running_var"), math.inf))
        for path, layer in layers.items()
    ]


def _values(splitter: Splitter, split: Split, scores: Scores) -> dict[str, float]:
    """With the accuracy that the guard adds for a classifier that logs none."""
    record = EvalRecord([scores.steps])
    tags = reloaded_scalars(record, record, lambda _, index: splitter.batch(split[index]))
    if "accuracy" in scores.steps[-1].metrics or "accuracy/cpu_reload" not in tags:
        return scores.final
    return scores.final | {"accuracy": tags["accuracy/cpu_reload"]}


def _is_too_slow(momentum: float | None) -> bool:
    return momentum is not None and momentum < _LEAST_USUAL_MOMENTUM


def may_only_lag(momentum: float | None, steps: int) -> bool:
    """Whether a run of so many `steps` was too short for running statistics to catch up with the weights."""
    return steps < (_STEPS_TO_CATCH_UP if _is_too_slow(momentum) else _LAG / (momentum or _DEFAULT_MOMENTUM))


def _finding(gain: Gain, path: str, layer: nn.Module, steps: int, *, fresh_ones_help: bool) -> Finding:
    message = (
        f"The model does much worse in eval mode than in train mode: {printable(gain.name)} is {gain.running:.4g} with "
        f"BatchNorm's running statistics, and {gain.batch:.4g} with the statistics of each validation batch. They "
        f"differ most in {printable(path)} ({type(layer).__name__})."
    )
    if not fresh_ones_help:
        message += " The batches differ from each other there, so no running statistics suit them all."
        fix = (
            "if each batch comes from one source, such as a recording or a patient, normalise each source in the "
            "dataset and shuffle the training samples. Otherwise use GroupNorm or LayerNorm in place of BatchNorm."
        )
        return Finding("warning", "batch-norm-statistics", path, message, fix)
    momentum = getattr(layer, "momentum", None)
    if may_only_lag(momentum, steps):
        message += f" After only {format_count(steps, 'step')}, the running statistics may merely lag."
        fix = "none in a short trial. If the gap stays in a longer run, the guard warns and names the cause."
        return Finding("note", "batch-norm-statistics", path, message, fix)
    message += " The running statistics do not describe the validation data."
    fix = (
        "prepare the training and validation data alike. If they are, compute the statistics anew before you validate "
        "or save, with torch.optim.swa_utils.update_bn(train_loader, model)."
    )
    if _is_too_slow(momentum):
        fix = f"give the BatchNorm layers momentum=0.1. With {momentum}, they follow training too slowly."
    elif momentum is not None and momentum > _MOST_USUAL_MOMENTUM:
        fix = (
            f"give the BatchNorm layers momentum=0.1. In torch it is the weight of the newest batch, so with "
            f"{momentum} they remember little but the last one."
        )
    return Finding("warning", "batch-norm-statistics", path, message, fix)


def _check(splitter: Splitter, split: Split, layers: dict[str, nn.Module], steps: int) -> Finding | None:
    if len(split[-1]) == 1 < len(split[0]):  # a last batch of one sample may have no statistics
        split = split[:-1]

    def run(overrides: Sequence[Override], hook: OutputHook | None = None) -> dict[str, float]:
        return _values(splitter, split, splitter.run(split, overrides, hook=hook))

    statistics = _BatchStatistics(layers)
    in_train_mode = [Override(StateKey("mode", path, ""), lambda: True) for path in layers]
    with_batch = run(in_train_mode, statistics.add)
    with_running = _values(splitter, split, splitter.as_recorded()) if split == splitter.recorded else run(())
    large = [gain for gain in gains(with_running, with_batch) if gain.is_large(len(splitter.rows))]
    if not large or not statistics.seen:
        return None
    blind = run(_passing_nothing_on(layers))
    for gain in large:
        if 0 < _PART_OF_SKILL * gain.over(blind.get(gain.name, math.nan)) < gain.over(gain.running):
            fresh = run(statistics.as_running_statistics())[gain.name]
            helps = not Gain(gain.name, gain.sign, fresh, gain.batch).is_large(len(splitter.rows))
            path = statistics.furthest_layer()
            return _finding(gain, path, layers[path], steps, fresh_ones_help=helps)
    return None


def check_batch_norm(splitter: Splitter, reference: Reference) -> Finding | None:
    """Only a fit's last check tries this, since early statistics always lag. Raises NoScoresError.

    It takes only the first dataloader. A later one often holds shifted data on purpose, to test robustness.
    """
    assert reference.run is not None
    layers = _layers_with_running_statistics(splitter)
    if not reference.is_last or not layers or splitter.dataloader_idx > 0:
        return None
    try:
        return _check(splitter, splitter.recorded, layers, reference.run.step)
    except NoScoresError:
        if len(splitter.recorded[0]) > 1:
            raise
    joined = in_batches_of(min(_JOINED_SIZE, splitter.most_rows_in_a_batch()), splitter.rows)
    return _check(splitter, joined, layers, reference.run.step)
