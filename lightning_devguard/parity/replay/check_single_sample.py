"""Does a sample get the same answer alone, as when the model is served, as it gets among other samples?"""

import contextlib
import math
from collections import Counter
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from torch import Tensor, nn

from lightning_devguard.compat.torch import EveryResult, holds_no_values
from lightning_devguard.findings import Finding
from lightning_devguard.parity.checks.limits import MARGIN
from lightning_devguard.parity.record.intercept import Arguments
from lightning_devguard.parity.record.noise import ROUNDING_NOISE, OtherDraws, layer_noise
from lightning_devguard.parity.replay.checkpoint_target import CheckpointTarget
from lightning_devguard.parity.replay.experiments import Replayed
from lightning_devguard.parity.replay.rows import take_rows
from lightning_devguard.state import modules
from lightning_devguard.state.sketches import Sketch, dense_tensors, distance, sketch_of

# Relative errors. A quantiser that takes its scale from the batch stays below the first.
_ANSWER_LIMIT = 2e-2
_LAYER_LIMIT = 1e-3
# The size of the batch that a sample is tried in. Few other axes have this length, so the batch's is easy to tell.
_MOST_SAMPLES = 7
_MOST_RUNS_OF_A_LAYER = 16


class _Call(NamedTuple):
    layer: str
    run: int


class _Alone(NamedTuple):
    """The inputs and outputs of one call, without their axes of length one, and the shape of its first output."""

    inputs: list[Sketch]
    outputs: list[Sketch]
    shape: tuple[int, ...]


class _Gap(NamedTuple):
    """Relative errors of one call; 0 where no tensor has a row for each sample. `shapes` tells of padding."""

    inputs: float
    outputs: float
    shapes: str


def _floats(value: Any) -> list[Tensor]:
    return [tensor.detach() for _, tensor in dense_tensors(value) if tensor.is_floating_point()]


def _row_error(batch: Tensor, alone: Sketch, size: int, count: int) -> float:
    """How far `count` samples alone are from the first ones of `batch`, against a typical sample's size."""
    errors = []
    for axis in (axis for axis, length in enumerate(batch.shape) if length == size):
        rows = batch.narrow(axis, 0, count).squeeze()
        if rows.shape == alone.shape:
            among_others = sketch_of(rows)
            difference = distance(among_others, alone) * max(among_others.norm, alone.norm)
            typical = max(among_others.norm, sketch_of(batch).norm * (count / size) ** 0.5)
            errors.append(difference / (typical + 1e-6) if math.isfinite(difference) else 1.0)
    return min(errors, default=0.0)


class _Experiment:
    """Runs the first validation step on a small batch, which begins with the `count` samples that also run alone."""

    def __init__(self, target: CheckpointTarget, batch_size: int, rows: list[int], count: int) -> None:
        self.size = len(rows)
        self.count = count
        self._target = target
        self._batch_size = batch_size
        self._rows = rows
        self._paths = modules.module_paths(target.module)

    def _run(
        self,
        samples: int,
        layers: Collection[str],
        see: Callable[[_Call, list[Tensor], list[Tensor]], None],
        *,
        disturbed: bool = False,
    ) -> bool:
        """Return whether the model ran through. The rest of the step, such as a metric, need not."""
        runs: Counter[str] = Counter()
        noise = layer_noise(ROUNDING_NOISE, 1)

        def hook(module: nn.Module, arguments: Arguments, output: Any, is_leaf: bool) -> Any:
            path = self._paths.get(id(module))
            if path is not None and path in layers and runs[path] < _MOST_RUNS_OF_A_LAYER and not holds_no_values():
                runs[path] += 1
                see(_Call(path, runs[path]), _floats(arguments), _floats(output))
            return noise(module, arguments, output, is_leaf) if disturbed else None

        def read(dataloader_idx: int, index: int) -> Any:
            return take_rows(self._target.batch(dataloader_idx, index), self._batch_size, self._rows[:samples])

        with OtherDraws(seed=1) if disturbed else contextlib.nullcontext():
            replay = self._target.run(seed=1 + disturbed, resample=True, hook=hook, read=read, dataloaders=1)
        return not replay.error_in_layer

    def alone(self, layers: Collection[str], *, disturbed: bool = False) -> dict[_Call, _Alone]:
        """What these layers get and give for the samples alone. Nothing if the model raises."""
        kept = {}

        def keep(call: _Call, inputs: list[Tensor], outputs: list[Tensor]) -> None:
            sketches = ([sketch_of(tensor.squeeze()) for tensor in side] for side in (inputs, outputs))
            kept[call] = _Alone(next(sketches), next(sketches), tuple(outputs[0].shape) if outputs else ())

        return kept if self._run(self.count, layers, keep, disturbed=disturbed) else {}

    def _largest_error(self, tensors: list[Tensor], alone: list[Sketch]) -> float:
        pairs = zip(tensors, alone, strict=False)
        return max((_row_error(tensor, sketch, self.size, self.count) for tensor, sketch in pairs), default=0.0)

    def gaps(self, alone: dict[_Call, _Alone]) -> dict[_Call, _Gap]:
        """Hold `alone` against the same samples at the head of the batch."""
        found = {}

        def compare(call: _Call, inputs: list[Tensor], outputs: list[Tensor]) -> None:
            if call not in alone:
                return
            part = alone[call]
            shape = tuple(outputs[0].shape) if outputs else ()
            is_padded = shape[:1] == (self.size,) and shape[1:] != part.shape[1:]
            shapes = f"{call.layer or 'forward'} returns {shape} for the batch and {part.shape}" if is_padded else ""
            found[call] = _Gap(
                self._largest_error(inputs, part.inputs), self._largest_error(outputs, part.outputs), shapes
            )

        self._run(self.size, {call.layer for call in alone}, compare)
        return found

    def noise(self, alone: dict[_Call, _Alone], call: _Call) -> float:
        """How far rounding and other random numbers move that call's output."""
        again = self.alone({call.layer}, disturbed=True).get(call)
        return max(map(distance, alone[call].outputs, again.outputs), default=1.0) if again else 1.0

    def _makes_a_square(self, size: int) -> bool:
        shapes = set()

        def note(tensor: Tensor) -> Tensor:
            shapes.add(tuple(tensor.shape))
            return tensor

        with EveryResult(note):
            self._run(size, (), lambda *call: None)
        return any((views * size, views * size) in shapes for views in (1, 2))

    def pairs_samples(self) -> bool:
        """Whether the step makes a matrix of every sample against every other, as contrastive and graph models do."""
        return self._makes_a_square(self.size) and self._makes_a_square(self.size - 1)


def _fix_in(layer: nn.Module) -> str:
    if getattr(layer, "track_running_stats", True) is False:
        return "pass it track_running_stats=True, or use GroupNorm or LayerNorm."
    if getattr(layer, "batch_first", True) is False:
        return "pass it batch_first=True: it takes axis 0 for the sequence."
    return "look there for a mean, a norm or a softmax over axis 0, and for padding that is not masked."


def _finding(model: nn.Module, experiment: _Experiment, error: float) -> list[Finding]:
    """Run again with every layer watched, to name the first that differs."""
    layers = modules.layers(model)
    alone = "alone" if experiment.count == 1 else "in a batch of two (alone, it raises)"
    padding = ""
    for call, gap in experiment.gaps(experiment.alone(layers)).items():
        if gap.outputs <= _LAYER_LIMIT:
            padding = padding or gap.shapes
            continue
        path = call.layer or "forward"
        message = (
            f"A sample's answer depends on the rest of its batch: {alone} it differs by {error:.2g} (relative) from "
            f"its answer in a batch of {experiment.size}. The first layer that differs is {path} "
            f"({type(layers[call.layer]).__name__})"
        )
        if gap.inputs <= _LAYER_LIMIT:
            fix = _fix_in(layers[call.layer])
        elif padding:
            message += f", and so does its input; before it, {padding} {alone}"
            fix = "mask the padding before you pool, or pad every sample to one fixed length."
        else:
            message += ", and so does its input"
            fix = "look in the code before that call for a mean, a norm or a softmax over axis 0, or unmasked padding."
        return [Finding("warning", "batch-dependent", path, f"{message}.", fix)]
    return []


def _stacked_size(replayed: Replayed) -> int:
    """The number of samples in the first batch, if the DataLoader has stacked that many. Otherwise 0."""
    reference = replayed.reference
    size = replayed.live.steps[0][0].size if replayed.live.steps[0] else 0
    is_only_batch = size < reference.batch_size and reference.lengths[0] == 1
    return size if size == reference.batch_size or is_only_batch else 0


def _try(target: CheckpointTarget, batch_size: int, rows: list[int], answers: Collection[str]) -> list[Finding] | None:
    """Try the first of `rows` alone. None if its answer is the same."""
    experiment = _Experiment(target, batch_size, rows, 1)
    alone = experiment.alone(answers)
    if not alone and len(rows) > 2:  # BatchNorm refuses a single sample
        experiment = _Experiment(target, batch_size, rows, 2)
        alone = experiment.alone(answers)
    if not alone:
        return []
    errors = {call: gap.outputs for call, gap in experiment.gaps(alone).items()}
    if max(errors.values(), default=0.0) <= _ANSWER_LIMIT:
        return None
    worst = max(errors, key=errors.__getitem__)
    if errors[worst] <= MARGIN * experiment.noise(alone, worst) or experiment.pairs_samples():
        return []
    return _finding(target.module, experiment, errors[worst])


def check_single_sample(replayed: Replayed) -> list[Finding]:
    """The samples are spread over the first batch. Two are tried, since the longest one in a batch has no padding."""
    target = replayed.target
    assert isinstance(target, CheckpointTarget)
    batch_size = _stacked_size(replayed)
    samples = min(batch_size, replayed.plan.few_rows, _MOST_SAMPLES)
    if samples < 2:
        return []
    rows = [index * batch_size // samples for index in range(samples)]
    layers = modules.layers(target.module)
    answers = {path for path in replayed.live.steps[0][0].calls if path in layers and list(layers[path].parameters())}
    for first in (0, samples // 2):
        findings = _try(target, batch_size, rows[first:] + rows[:first], answers)
        if findings is not None:
            return findings
    return []
