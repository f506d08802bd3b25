"""A target is what gets loaded and held against a reference: a checkpoint, or a plain module."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn

from lightning_devguard.parity.record.clone import restore_module_on_exit
from lightning_devguard.parity.record.constructor import Constructor
from lightning_devguard.parity.record.eval_record import INPUTS, EvalRecord, OutputKey, StepRecord
from lightning_devguard.parity.record.intercept import OutputHook
from lightning_devguard.state import modules
from lightning_devguard.state.checksums import WeightSnapshot
from lightning_devguard.state.sketches import distance
from lightning_devguard.state.unsaved import StateKey, set_unsaved

# Two runs in one process that are closer than this gave the same result.
UNCHANGED = 1e-5


@dataclass(frozen=True, eq=False)
class Override:
    """A value to put into the reloaded model for one run.

    Attributes:
        key: A place of unsaved state, a layer's "mode", or a "weight" with its whole key as the name.
        value: Makes a new copy each time.
        after_hooks: Whether it is set again once the start hooks have run. Modes and weights are set only then.
        exact: False for a scrambled value in place of a live one that was too large to copy.
    """

    key: StateKey
    value: Callable[[], Any]
    after_hooks: bool = False
    exact: bool = True


@dataclass
class Replay:
    """One run of a target. `state` is the unsaved state that it left, and `weights` are those that its steps found."""

    record: EvalRecord = field(default_factory=EvalRecord)
    state: dict[StateKey, Any] = field(default_factory=dict)
    weights: WeightSnapshot | None = None
    asks_for_eps: float = 0.0  # the rounding error of the coarsest autocast region that the code asked for
    seconds: float = 0.0
    error: Exception | None = None
    error_in_layer: bool = False


class Target(Protocol):
    """A loaded model, and ways to run it that leave it as it was.

    Attributes:
        saved: The tensors in the file.
        scrambled: The tensors that were made up, if the model is a copy and was not built by its constructor.
        definitions: The classes and functions that the reference's pickles refer to.
    """

    module: nn.Module
    saved: dict[str, Tensor]
    scrambled: list[Tensor]
    constructor: Constructor
    definitions: Sequence[Any]

    def run(
        self,
        overrides: Sequence[Override] = (),
        batches: int = 1,
        *,
        seed: int = 1,
        resample: bool = False,
        hook: OutputHook | None = None,
    ) -> Replay:
        """Replay up to `batches` of each dataloader; with 0, stop after the start hooks and fill `Replay.weights`.

        Each step gets the global RNG state that the live one had, unless `resample` is set. All other random numbers
        come from `seed`. `hook` sees every module's output.
        """

    def batch(self, dataloader_idx: int, index: int) -> Any:
        """A new copy of a recorded batch."""

    def reloaded_again(self) -> nn.Module | None:
        """A second load, under another seed."""

    def untrained(self) -> nn.Module | None:
        """The model as it was before training, without its saved tensors."""


@contextlib.contextmanager
def overridden(model: nn.Module, overrides: Sequence[Override], seed: int = 1) -> Iterator[Callable[[], None]]:
    """Let `model` run with these values, then restore it. Yields the function to call once the start hooks have run."""
    late = [override for override in overrides if override.key.place in ("mode", "weight")]
    early = [override for override in overrides if override not in late]

    def after_hooks() -> None:
        for override in (override for override in early if override.after_hooks):
            set_unsaved(model, override.key, override.value())
        modules.set_modes(model, {one.key.owner: one.value() for one in late if one.key.place == "mode"})
        weights = {one.key.name: one for one in late if one.key.place == "weight"}
        for key, tensor in modules.stored_tensors(model).items() if weights else ():
            if key in weights:
                tensor.data = weights[key].value().to(tensor.dtype, copy=True)

    with restore_module_on_exit(model, seed):
        for override in early:
            set_unsaved(model, override.key, override.value())
        yield after_hooks


class Place(NamedTuple):
    """One result of one step: an output, or a metric by its name."""

    dataloader_idx: int
    batch: int
    key: OutputKey | str


class Gap(NamedTuple):
    """How far a result is from the same one in another run. Only `size` can be compared across batches."""

    relative: float
    size: float


def _metric_gap(a: float, b: float, batches: int) -> Gap:
    if a == b or (math.isnan(a) and math.isnan(b)):
        return Gap(0.0, 0.0)
    if not math.isfinite(a - b):
        return Gap(math.inf, math.inf)
    # A running mean dilutes a batch's part in it by the number of batches. Below 0.01, the error counts as absolute.
    return Gap(abs(a - b) / max(abs(a), abs(b), 1e-2), abs(a - b) * batches)


def _step_gaps(a: StepRecord, b: StepRecord, batches: int, same_calls: bool) -> Iterator[tuple[OutputKey | str, Gap]]:
    for key, sketch in a.outputs.items():
        if key.layer == INPUTS:
            continue
        if key in b.outputs and a.calls[key.layer] == b.calls[key.layer]:
            yield key, Gap(error := distance(sketch, b.outputs[key]), error)
        elif same_calls:
            yield key, Gap(math.inf, math.inf)
    for name, (value, count) in a.metrics.items():
        if name in b.metrics and math.isclose(count, b.metrics[name].count, rel_tol=1e-2):
            yield name, _metric_gap(value, b.metrics[name].value, batches)


def gaps(a: EvalRecord, b: EvalRecord, *, same_calls: bool = True) -> dict[Place, Gap]:
    """The gap of each result of `a`, in the steps that both have.

    An output that `b` lacks is infinitely far, unless `same_calls` is off: a live step may make calls that a replayed
    one does not, such as to draw a picture for its logger.
    """
    theirs = b.by_position()
    return {
        Place(*position, key): gap
        for position, step in a.by_position().items()
        if position in theirs
        for key, gap in _step_gaps(step, theirs[position], position[1] + 1, same_calls)
    }


def changes(a: Replay, b: Replay, tolerance: float = UNCHANGED) -> dict[Place, Gap]:
    """The results of `a` that are others in `b`."""
    return {place: gap for place, gap in gaps(a.record, b.record).items() if gap.relative > tolerance}
