"""Does a sample get the same answer alone, as when the model is served, as it got in its validation batch?"""

import contextlib
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from lightning_devguard.compat.torch import EveryResult, holds_no_values
from lightning_devguard.findings import Finding
from lightning_devguard.parity.checks.layers import MARGIN, ROUNDING_NOISE
from lightning_devguard.parity.record.intercept import Arguments
from lightning_devguard.parity.record.reference import Reference
from lightning_devguard.parity.replay.checkpoint_target import CheckpointTarget
from lightning_devguard.parity.replay.noise import layer_noise
from lightning_devguard.parity.replay.rows import take_rows
from lightning_devguard.state import modules
from lightning_devguard.state.sketches import dense_tensors

# Relative errors. A quantiser that takes its scale from the batch stays below the first.
_ANSWER_LIMIT, _LAYER_LIMIT = 2e-2, 1e-3
_MOST_ELEMENTS = 1 << 27


class _Call(NamedTuple):
    layer: str
    run: int


class _Tensors(NamedTuple):
    inputs: list[Tensor]
    outputs: list[Tensor]


class _Gap(NamedTuple):
    """Relative errors of one call; None where no tensor has a row for each sample."""

    inputs: float | None
    outputs: float | None
    shapes: str


def _floats(value: Any) -> list[Tensor]:
    return [tensor.detach() for _, tensor in dense_tensors(value) if tensor.is_floating_point()]


def _row_error(batch: Tensor, part: Tensor, size: int, count: int) -> float | None:
    """How far the `count` samples of `part` are from the first ones of `batch`, against a typical sample's size."""
    for axis in (axis for axis, length in enumerate(batch.shape) if length == size):
        rows = batch.narrow(axis, 0, count)
        if rows.squeeze().shape == part.squeeze().shape and rows.numel():  # one sample may have been squeezed
            rows, alone = rows.flatten().double(), part.flatten().double()
            finite = rows.isfinite()
            scale = max(rows[finite].norm(), batch[batch.isfinite()].double().norm() * (count / size) ** 0.5)
            return float(((rows - alone)[finite].norm() / (scale + 1e-6)).nan_to_num(1.0))
    return None


class _Experiment:
    """Runs the first validation step on chosen rows of its batch of `size` samples."""

    def __init__(self, target: CheckpointTarget, size: int) -> None:
        self._target, self._size = target, size
        self._paths = modules.module_paths(target.module)

    def _run(self, rows: list[int], see: Callable[[_Call, _Tensors], None], *, disturbed: bool = False) -> bool:
        """Return whether the model ran through. The rest of the step, such as a metric, need not."""
        runs: Counter[str] = Counter()
        noise = layer_noise(ROUNDING_NOISE, 1)

        def hook(module: nn.Module, arguments: Arguments, output: Any, is_leaf: bool) -> Any:
            if (path := self._paths.get(id(module))) is not None and not holds_no_values():
                runs[path] += 1
                see(_Call(path, runs[path]), _Tensors(_floats(arguments), _floats(output)))
            return noise(module, arguments, output, is_leaf) if disturbed else None

        replay = self._target.run(
            seed=1 + disturbed, resample=True, hook=hook, only=lambda batch: take_rows(batch, self._size, rows)
        )
        return not replay.error_in_layer

    def outputs(self, rows: list[int], *, disturbed: bool = False) -> dict[_Call, _Tensors] | None:
        kept: dict[_Call, _Tensors] = {}
        room = _MOST_ELEMENTS

        def keep(call: _Call, tensors: _Tensors) -> None:
            nonlocal room
            if (room := room - sum(one.numel() for side in tensors for one in side)) > 0:
                kept[call] = _Tensors(*([one.clone() for one in side] for side in tensors))

        return kept if self._run(rows, keep, disturbed=disturbed) else None

    def gaps(self, first: int, alone: dict[_Call, _Tensors], count: int) -> dict[_Call, _Gap]:
        """Hold `alone` against the whole batch, which is rotated to begin at the same sample, `first`."""
        found: dict[_Call, _Gap] = {}

        def largest(ours: list[Tensor], theirs: list[Tensor]) -> float | None:
            errors = (_row_error(a, b, self._size, count) for a, b in zip(ours, theirs, strict=False))
            return max((error for error in errors if error is not None), default=None)

        def compare(call: _Call, tensors: _Tensors) -> None:
            if (part := alone.get(call)) is not None:
                shapes = [tuple(side.outputs[0].shape) for side in (tensors, part) if side.outputs]
                padded = len(shapes) == 2 and shapes[0][:1] == (self._size,) and shapes[0][1:] != shapes[1][1:]
                hint = f"{call.layer or 'forward'} returns {shapes[0]} for the batch and {shapes[1]}" if padded else ""
                found[call] = _Gap(largest(tensors.inputs, part.inputs), largest(tensors.outputs, part.outputs), hint)

        self._run([(first + row) % self._size for row in range(self._size)], compare)
        return found

    def noise(self, rows: list[int], alone: dict[_Call, _Tensors], call: _Call) -> float:
        """How far rounding and other random numbers move that call's output."""
        again = (self.outputs(rows, disturbed=True) or {}).get(call, _Tensors([], []))
        pairs = zip(alone[call].outputs, again.outputs, strict=False)
        return max((_row_error(a[None], b, 1, 1) or 0.0 for a, b in pairs), default=1.0)

    def _makes_a_square(self, size: int) -> bool:
        shapes = set()

        def note(tensor: Tensor) -> Tensor:
            shapes.add(tuple(tensor.shape))
            return tensor

        with EveryResult(note):
            self._run(list(range(size)), lambda call, tensors: None)
        return any((views * size, views * size) in shapes for views in (1, 2))

    def pairs_samples(self) -> bool:
        """Whether the step makes a matrix of every sample against every other, as contrastive and graph models do."""
        return self._makes_a_square(self._size) and self._makes_a_square(self._size - 1)


def _finding(model: nn.Module, gaps: dict[_Call, _Gap], error: float, size: int, count: int) -> Finding:
    call, gap = next((call, gap) for call, gap in gaps.items() if (gap.outputs or 0) > _LAYER_LIMIT)
    layer, path = modules.layers(model)[call.layer], call.layer or "forward"
    alone = "alone" if count == 1 else "in a batch of two (alone, it raises)"
    message = (
        f"A sample's answer depends on the rest of its batch: {alone} it differs by {error:.2g} (relative) from its "
        f"answer in a batch of {size}. The first layer that differs is {path} ({type(layer).__name__})"
    )
    fix = "look there for a mean, a norm or a softmax over axis 0, and for padding that is not masked."
    if (gap.inputs or 0) > _LAYER_LIMIT:
        message += ", and so does its input"
        fix = fix.replace("there", "in the code before that call")
        earlier = list(gaps)[: list(gaps).index(call)]
        if shapes := next((gaps[one].shapes for one in earlier if gaps[one].shapes), ""):
            message += f"; before it, {shapes} {alone}"
            fix = "mask the padding before you pool, or pad every sample to one fixed length."
    elif getattr(layer, "track_running_stats", True) is False:
        fix = "pass it track_running_stats=True, or use GroupNorm or LayerNorm."
    elif getattr(layer, "batch_first", True) is False:
        fix = "pass it batch_first=True: it takes axis 0 for the sequence."
    return Finding("warning", "batch-dependent", path, f"{message}.", fix)


def _stacked_size(reference: Reference, target: CheckpointTarget) -> int:
    """The number of samples in the first batch, if the DataLoader has stacked that many. Otherwise 0."""
    batch = target.batch(0, 0)
    size = next((len(tensor) for _, tensor in dense_tensors(batch) if tensor.dim()), 0)
    if size == reference.batch_size or (size < reference.batch_size and reference.lengths[0] == 1):
        with contextlib.suppress(Exception):  # also a container of the user's that cannot be built from its items
            take_rows(batch, size, [])
            return size
    return 0


def check_single_sample(reference: Reference, target: CheckpointTarget) -> list[Finding]:
    """Two samples are tried, since the longest one in a batch has no padding."""
    if not (target.live.steps and target.live.steps[0]) or (size := _stacked_size(reference, target)) < 2:
        return []
    layers, experiment = modules.layers(target.module), _Experiment(target, size)
    outermost = {path for path in target.live.steps[0][0].calls if path in layers and list(layers[path].parameters())}
    for first in (0, size // 2):
        rows = [first]
        if (alone := experiment.outputs(rows)) is None and size > 2:  # BatchNorm refuses a single sample
            alone = experiment.outputs(rows := [first, first + 1])
        if not alone:
            return []
        gaps = experiment.gaps(first, alone, len(rows))
        answers = {call: gap.outputs or 0.0 for call, gap in gaps.items() if call.layer in outermost}
        if (error := max(answers.values(), default=0.0)) > _ANSWER_LIMIT:
            worst = max(answers, key=answers.__getitem__)
            if error <= MARGIN * experiment.noise(rows, alone, worst) or experiment.pairs_samples():
                return []
            return [_finding(target.module, gaps, error, size, len(rows))]
    return []
