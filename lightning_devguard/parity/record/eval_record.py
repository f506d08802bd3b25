"""What the steps of one evaluation gave. The live run and every replay are recorded by the same code."""

import contextlib
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_devguard.compat.torch import flatten_together
from lightning_devguard.parity.record.intercept import Arguments, CallWatcher, is_small
from lightning_devguard.parity.record.metric_values import MetricCopy, MetricValue
from lightning_devguard.parity.record.predictions import Predictions, predictions
from lightning_devguard.parity.record.rows import leading_rows, row_count
from lightning_devguard.state.rng import RngState, get_rng_state
from lightning_devguard.state.sketches import Sketch, Sketcher, dense_tensors, pieces

# In place of a layer's path: what the step itself returned, and the arguments of its first call.
RETURNED, INPUTS = "<returned>", "<inputs>"
MOST_OUTPUTS = 2048
_SEPARATE_RUNS = 4
_MOST_LOOPS = 4
_HELD_ELEMENTS = 1 << 14
_RNG_BYTES = 24 << 10
# Of the leading rows, this many outputs are sketched. No check could replay rows with more elements than this.
_MOST_ROW_OUTPUTS = 64
_MOST_ROW_ELEMENTS = 1 << 28

Tensors = list[tuple[str, Tensor]]


class OutputKey(NamedTuple):
    """One tensor that a layer returns. Its first runs in a step each have a number, and later ones share a number."""

    layer: str
    run: int
    path: str


class OutputCollector:
    """Sketches what layers return, however many times they are called.

    Attributes:
        calls: How often each layer has been added.
        repeats: For layers that are called in a loop, a list to which a `CallWatcher` may add further outputs.
    """

    def __init__(self) -> None:
        self.calls: Counter[str] = Counter()
        self.repeats: dict[str, list[Tensor]] = {}
        self._sketcher: Sketcher[OutputKey] = Sketcher(MOST_OUTPUTS)

    def add(self, layer: str, output: Any) -> Tensors:
        """Return the tensors that were found in `output`."""
        self._add_repeats(layer)
        tensors = dense_tensors(output)
        self._add(layer, tensors)
        if self.calls[layer] > _SEPARATE_RUNS and len(self.repeats) < _MOST_LOOPS and is_small(output):
            self.repeats[layer] = []
        return tensors

    def _add(self, layer: str, tensors: Tensors, calls: int = 1) -> None:
        run = self.calls[layer]
        self.calls[layer] += calls
        if run >= _SEPARATE_RUNS:
            run = 1 << (run.bit_length() - 1)  # the power of two below it
        for path, tensor in tensors:
            self._sketcher.add(OutputKey(layer, run, path), tensor)

    def _add_repeats(self, layer: str) -> None:
        if held := self.repeats.pop(layer, None):
            with torch.no_grad():
                self._add(layer, [("<repeats>", flatten_together(held))], len(held))

    def sketches(self) -> dict[OutputKey, Sketch]:
        for layer in list(self.repeats):
            self._add_repeats(layer)
        return self._sketcher.sketches()

    @property
    def left_out(self) -> list[str]:
        """The layers whose outputs there was no room for."""
        return list(dict.fromkeys(key.layer for key in self._sketcher.left_out))


@dataclass
class StepRecord:
    """One step.

    Attributes:
        left_out: The layers whose outputs did not fit in the record.
        rng: The global RNG state before and after the step, if that changed.
        metrics: The running values after this step. `torchmetrics` are added to them by the worker.
        size: For the first step of a dataloader, the number of rows in its batch. Otherwise 0.
        leading: For that step, the outputs and predictions of its first 1, 2, 4... rows, by their number.
    """

    outputs: dict[OutputKey, Sketch]
    calls: dict[str, int]
    left_out: list[str]
    predictions: Predictions | None
    rng: tuple[RngState, RngState] | None
    metrics: dict[str, MetricValue] = field(default_factory=dict)
    torchmetrics: list[MetricCopy] | None = None
    size: int = 0
    leading: dict[int, "StepRecord"] = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        """About what it takes in a file, without the torchmetrics."""
        outputs = sum(300 + 3 * sketch.values.nbytes // 2 for sketch in self.outputs.values())
        predicted = self.predictions.values.nbytes if self.predictions else 0
        leading = sum(part.nbytes for part in self.leading.values())
        return 1024 + outputs + predicted + leading + 100 * len(self.metrics) + _RNG_BYTES * bool(self.rng)


@dataclass
class EvalRecord:
    """The leading steps of each dataloader, and each layer's mode when the first step began.

    Attributes:
        set_by_callbacks: The unsaved state that changed between two steps, if a callback's hook runs there.
    """

    steps: list[list[StepRecord]] = field(default_factory=list)
    modes: dict[str, bool] = field(default_factory=dict)
    set_by_callbacks: list[str] = field(default_factory=list)

    @property
    def batches(self) -> int:
        """The number of steps of the dataloader that has the most."""
        return max(map(len, self.steps), default=0)

    @property
    def last_step(self) -> StepRecord:
        """Its metrics are the running values at the end of the record."""
        return [steps[-1] for steps in self.steps if steps][-1]

    def by_position(self) -> dict[tuple[int, int], StepRecord]:
        """Each step under the index of its dataloader and of its batch."""
        return {(loader, index): step for loader, steps in enumerate(self.steps) for index, step in enumerate(steps)}

    def add(self, dataloader_idx: int, step: StepRecord) -> None:
        self.steps += [[] for _ in range(dataloader_idx + 1 - len(self.steps))]
        self.steps[dataloader_idx].append(step)


def _scores_in(tensors: Tensors) -> Tensor | Predictions | None:
    """A call's first floating-point tensor. Holding a large one would cost device memory, so it is read at once."""
    for _, tensor in tensors:
        if tensor.is_floating_point() and tensor.dim() and tensor.numel():
            return tensor if tensor.numel() <= _HELD_ELEMENTS else predictions(tensor)
    return None


def _as_predictions(scores: Tensor | Predictions | None) -> Predictions | None:
    return predictions(scores) if isinstance(scores, Tensor) else scores


def _first_pieces(tensors: Tensors) -> tuple[Tensor, ...]:
    """Inputs only help to name a fault, so a part of each will do."""
    return tuple(next(pieces(tensor)) for _, tensor in tensors)


class _LeadingRows:
    """Sketches what belongs to the first `count` of a batch's `size` rows, as a step on those rows would record it."""

    def __init__(self, size: int, count: int) -> None:
        self.count = count
        self.is_too_large = False
        self._size = size
        self._sketcher: Sketcher[OutputKey] = Sketcher(_MOST_ROW_OUTPUTS)
        self._scores: Tensor | Predictions | None = None

    def _cut(self, tensors: Tensors) -> Tensors:
        parts = [(path, leading_rows(tensor, self._size, self.count)) for path, tensor in tensors]
        return [(path, part) for path, part in parts if part is not None]

    def add_inputs(self, tensors: Tensors) -> None:
        inputs = dict(tensors) | dict(self._cut(tensors))
        for path, piece in dense_tensors(_first_pieces(list(inputs.items()))):
            self._sketcher.add(OutputKey(INPUTS, 0, path), piece)

    def add(self, layer: str, run: int, tensors: Tensors, *, are_scores: bool) -> None:
        parts = self._cut(tensors)
        self.is_too_large |= self.count > 1 and any(part.numel() > _MOST_ROW_ELEMENTS for _, part in parts)
        if self.is_too_large:
            return
        for path, part in parts:
            self._sketcher.add(OutputKey(layer, run, path), part)
        if are_scores and (scores := _scores_in(parts)) is not None:
            self._scores = scores

    def record(self) -> StepRecord:
        return StepRecord(self._sketcher.sketches(), {}, [], _as_predictions(self._scores), None)


class StepCollector:
    """Makes the record of one step from its outermost calls. Make it just before the step.

    Give it the batch if that is its dataloader's first. The record then lets a check replay only a few of its rows.
    """

    def __init__(self, first_batch: Any = None) -> None:
        self.outputs = OutputCollector()
        self._rng = get_rng_state()
        self._scores: Tensor | Predictions | None = None
        self._last_inner: tuple[str, Tensor] | None = None
        self._size = 0 if first_batch is None else row_count(first_batch)
        counts = (1 << power for power in range(max(self._size - 1, 0).bit_length()))
        self._leading = [_LeadingRows(self._size, count) for count in counts]

    def _add(self, layer: str, output: Any, *, are_scores: bool = False) -> Tensors:
        tensors = self.outputs.add(layer, output)
        run = self.outputs.calls[layer] - 1
        if run < _SEPARATE_RUNS:
            for rows in self._leading:
                rows.add(layer, run, tensors, are_scores=are_scores)
        if are_scores and (scores := _scores_in(tensors)) is not None:
            self._scores = scores
        return tensors

    def watching(self, watcher: CallWatcher) -> contextlib.AbstractContextManager[None]:
        """Collect the calls that are made inside this context."""
        return watcher.watching(self.add_call, repeats=self.outputs.repeats, on_inner=self.add_inner)

    def add_inner(self, layer: str, output: Any) -> None:
        """Note the last output inside the next outermost call. If that returns only a loss, this stands in for it."""
        if self._size:
            self._last_inner = layer, output

    def add_call(self, layer: str, arguments: Arguments, output: Any) -> None:
        if INPUTS not in self.outputs.calls:
            inputs = dense_tensors(arguments)
            self.outputs.add(INPUTS, _first_pieces(inputs))
            for rows in self._leading:
                rows.add_inputs(inputs)
        tensors = self._add(layer, output, are_scores=True)
        if self._last_inner is not None and not any(tensor.dim() for _, tensor in tensors):
            self._add(*self._last_inner)
        self._last_inner = None

    def finish(self, returned: Any) -> StepRecord:
        self._add(RETURNED, returned)
        rng = get_rng_state()
        return StepRecord(
            outputs=self.outputs.sketches(),
            calls=dict(self.outputs.calls),
            left_out=self.outputs.left_out,
            predictions=_as_predictions(self._scores),
            rng=None if rng == self._rng else (self._rng, rng),
            size=self._size,
            leading={rows.count: rows.record() for rows in self._leading if not rows.is_too_large},
        )
