"""One run of the reloaded model, as the diagnosis sees it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import nn

from lightning_devguard.parity.metric_values import MetricValue
from lightning_devguard.parity.predictions import MOST_CALLS, Predictions, predictions
from lightning_devguard.state import modules
from lightning_devguard.state.sketches import Sketch, distance, sketches
from lightning_devguard.state.unsaved import StateKey

_UNCHANGED = 1e-5


@dataclass(frozen=True)
class Override:
    """A value to put into the reloaded model for one run. `value` makes a new copy each time."""

    slot: StateKey
    value: Callable[[], Any]


@dataclass
class Observation:
    """Sketches are of the first step of each loader, keyed by loader and then by call and output."""

    outputs: dict[tuple[int, str], Sketch] = field(default_factory=dict)
    losses: set[tuple[int, str]] = field(default_factory=set)
    inputs: dict[tuple[int, str], Sketch] = field(default_factory=dict)
    metrics: dict[str, MetricValue] = field(default_factory=dict)
    first_metrics: dict[str, MetricValue] = field(default_factory=dict)
    predictions: dict[int, list[Predictions | None]] = field(default_factory=dict)
    modes: dict[str, bool] = field(default_factory=dict)
    slots_after: dict[StateKey, Any] = field(default_factory=dict)
    rewrites_saved_tensors: bool = False
    draws: bool = False
    seconds: float = 0.0
    error: Exception | None = None
    error_in_layer: bool = False


class Probe(Protocol):
    def __call__(self, transplants: Sequence[Override] = (), /) -> Observation:
        """Run with these transplants, always under one seed, and leave the model as it was."""


class StepWatcher:
    """Fills an Observation from the outermost calls of one step."""

    def __init__(self, observation: Observation, model: nn.Module, loader: int, first: bool) -> None:
        self.predictions: Predictions | None = None
        self.calls = 0
        self._seen, self._model, self._loader, self._first = observation, model, loader, first

    def __call__(self, layer: str, run: Callable[[], Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        seen, index = self._seen, self.calls
        self.calls += 1
        if self._first and index == 0:
            seen.modes = seen.modes or modules.modes(self._model)
            seen.inputs |= {(self._loader, k): v for k, v in sketches((args, kwargs), integers=True).items()}
        seen.error_in_layer = True
        output = run()
        seen.error_in_layer = False
        self.predictions = predictions(output) or self.predictions
        if index < MOST_CALLS:
            known = set(seen.outputs)
            self.add_output(output, f"{index}:{layer}")
            if self._first and type(modules.layers(self._model)[layer]).__name__.endswith("Loss"):
                seen.losses |= seen.outputs.keys() - known
        return output

    def add_output(self, output: Any, name: str) -> None:
        if self._first:
            self._seen.outputs |= {(self._loader, k): v for k, v in sketches(output, name, integers=True).items()}


@dataclass(frozen=True)
class Difference:
    """How one run differs from another: the errors of its outputs, the metrics that moved, or that it raised."""

    outputs: dict[tuple[int, str], float]
    metrics: list[str]
    error: Exception | None

    def __bool__(self) -> bool:
        return bool(self.outputs or self.metrics or self.error)


def differ(a: float, b: float, tolerance: float = _UNCHANGED) -> bool:
    return not (math.isclose(a, b, rel_tol=tolerance, abs_tol=1e-9) or (math.isnan(a) and math.isnan(b)))


def difference(run: Observation, reference: Observation, noise: Difference | None = None) -> Difference:
    """What tells `run` from `reference`, leaving out what `noise` shows to change from run to run by itself."""
    if run.error is not None:
        return Difference({}, [], run.error)
    errors = {
        key: distance(run.outputs[key], sketch) if key in run.outputs else math.inf
        for key, sketch in reference.outputs.items()
    }
    outputs = {key: error for key, error in errors.items() if error > _UNCHANGED}
    metrics = [
        name
        for name, reading in reference.metrics.items()
        if name in run.metrics and differ(run.metrics[name].value, reading.value)
    ]
    if noise is not None:
        outputs = {key: error for key, error in outputs.items() if key not in noise.outputs}
        metrics = [name for name in metrics if name not in noise.metrics]
    return Difference(outputs, metrics, None)
