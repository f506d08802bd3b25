"""What the steps of one evaluation gave. The live run and every replay are recorded by the same code."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_devguard.compat.torch import flatten_together
from lightning_devguard.parity.record.intercept import Arguments, is_small
from lightning_devguard.parity.record.metric_values import MetricCopy, MetricValue
from lightning_devguard.parity.record.predictions import Predictions, predictions
from lightning_devguard.state.rng import RngState, get_rng_state
from lightning_devguard.state.sketches import Sketch, Sketcher, dense_tensors, pieces

# In place of a layer's path: what the step itself returned, and the arguments of its first call.
RETURNED, INPUTS = "<returned>", "<inputs>"
MOST_OUTPUTS = 2048
_SEPARATE_RUNS = 4
_MOST_LOOPS = 4
_HELD_ELEMENTS = 1 << 14
_RNG_BYTES = 24 << 10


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

    def add(self, layer: str, output: Any) -> list[tuple[str, Tensor]]:
        """Return the tensors that were found in `output`."""
        self._add_repeats(layer)
        tensors = dense_tensors(output)
        self._add(layer, tensors)
        if self.calls[layer] > _SEPARATE_RUNS and len(self.repeats) < _MOST_LOOPS and is_small(output):
            self.repeats[layer] = []
        return tensors

    def _add(self, layer: str, tensors: list[tuple[str, Tensor]], calls: int = 1) -> None:
        run = self.calls[layer]
        self.calls[layer] += calls
        for path, tensor in tensors:
            self._sketcher.add(
                OutputKey(layer, run if run < _SEPARATE_RUNS else 1 << run.bit_length() - 1, path), tensor
            )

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
    """

    outputs: dict[OutputKey, Sketch]
    calls: dict[str, int]
    left_out: list[str]
    predictions: Predictions | None
    rng: tuple[RngState, RngState] | None
    metrics: dict[str, MetricValue] = field(default_factory=dict)
    torchmetrics: list[MetricCopy] | None = None

    @property
    def nbytes(self) -> int:
        """About what it takes in a file, without the torchmetrics."""
        outputs = sum(300 + 3 * sketch.values.nbytes // 2 for sketch in self.outputs.values())
        predicted = self.predictions.values.nbytes if self.predictions else 0
        return 1024 + outputs + predicted + 100 * len(self.metrics) + _RNG_BYTES * bool(self.rng)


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

    def by_position(self) -> dict[tuple[int, int], StepRecord]:
        """Each step under the index of its dataloader and of its batch."""
        return {(loader, index): step for loader, steps in enumerate(self.steps) for index, step in enumerate(steps)}

    def add(self, dataloader_idx: int, step: StepRecord) -> None:
        self.steps += [[] for _ in range(dataloader_idx + 1 - len(self.steps))]
        self.steps[dataloader_idx].append(step)


class StepCollector:
    """Makes the record of one step from its outermost calls. Make it just before the step."""

    def __init__(self) -> None:
        self.outputs = OutputCollector()
        self._rng = get_rng_state()
        self._scores: Tensor | Predictions | None = None

    def add_call(self, layer: str, arguments: Arguments, output: Any) -> None:
        if INPUTS not in self.outputs.calls:  # they only help to name a fault, so a part of each will do
            self.outputs.add(INPUTS, tuple(next(pieces(tensor)) for _, tensor in dense_tensors(arguments)))
        for _, tensor in self.outputs.add(layer, output):
            if tensor.is_floating_point() and tensor.dim() and (count := tensor.numel()):
                # Only the last call's scores count, so small ones wait. Holding large ones would cost device memory.
                self._scores = tensor if count <= _HELD_ELEMENTS else predictions(tensor)
                break

    def finish(self, returned: Any) -> StepRecord:
        self.outputs.add(RETURNED, returned)
        rng = get_rng_state()
        return StepRecord(
            outputs=self.outputs.sketches(),
            calls=dict(self.outputs.calls),
            left_out=self.outputs.left_out,
            predictions=predictions(self._scores) if isinstance(self._scores, Tensor) else self._scores,
            rng=None if rng == self._rng else (self._rng, rng),
        )
