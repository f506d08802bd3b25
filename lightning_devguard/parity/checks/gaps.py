"""How far the results of two runs are apart, place by place."""

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

from lightning_devguard.parity.record.eval_record import INPUTS, RETURNED, EvalRecord, OutputKey, StepRecord
from lightning_devguard.state.sketches import Sketch, distance

# One tensor that a step shows, or a metric by its name.
ResultKey = OutputKey | str
# In place of a layer's path: what a replayed step got from a direct call of `forward`, which no hook sees.
DIRECT_FORWARD = "<forward>"


class Place(NamedTuple):
    """One result of one step."""

    dataloader_idx: int
    batch: int
    key: ResultKey


class Gap(NamedTuple):
    """How far a result is from the same one in another run. Only `size` can be compared across batches."""

    relative: float
    size: float


def is_layer_output(key: ResultKey) -> bool:
    return isinstance(key, OutputKey) and key.layer not in (INPUTS, RETURNED)


def step_at(record: EvalRecord, place: Place) -> StepRecord:
    return record.steps[place.dataloader_idx][place.batch]


def sketch_at(record: EvalRecord, place: Place) -> Sketch:
    assert isinstance(place.key, OutputKey)
    return step_at(record, place).outputs[place.key]


def _metric_gap(a: float, b: float, batches: int) -> Gap:
    if a == b or (math.isnan(a) and math.isnan(b)):
        return Gap(0.0, 0.0)
    if not math.isfinite(a - b):
        return Gap(math.inf, math.inf)
    # A running mean dilutes a batch's part in it by the number of batches. Below 0.01, the error counts as absolute.
    return Gap(abs(a - b) / max(abs(a), abs(b), 1e-2), abs(a - b) * batches)


def _step_gaps(a: StepRecord, b: StepRecord, batches: int, same_calls: bool) -> Iterator[tuple[ResultKey, Gap]]:
    for key, sketch in a.outputs.items():
        if key.layer == INPUTS:
            continue
        if key in b.outputs and a.calls[key.layer] == b.calls[key.layer]:
            error = distance(sketch, b.outputs[key])
            yield key, Gap(error, error)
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


def input_error(a: StepRecord, b: StepRecord) -> float:
    """How far apart the inputs were that two steps gave the model."""
    shared = (key for key in a.outputs if key.layer == INPUTS and key in b.outputs)
    return max((distance(a.outputs[key], b.outputs[key]) for key in shared), default=0.0)


def output_errors(live: EvalRecord, replayed: EvalRecord) -> dict[Place, float]:
    """The relative error of each floating-point output of a layer. Between labels or indices it would mean nothing."""
    return {
        place: gap.relative
        for place, gap in gaps(live, replayed, same_calls=False).items()
        if is_layer_output(place.key) and sketch_at(live, place).is_float and math.isfinite(gap.relative)
    }


def _step_on_rows(whole: StepRecord, rows: int, part: StepRecord) -> StepRecord:
    if whole.size <= rows:
        return whole
    leading = whole.leading.get(rows, StepRecord({}, {}, [], None, None))
    outputs = {
        key: sketch
        for key, sketch in leading.outputs.items()
        if key in part.outputs and part.outputs[key].shape == sketch.shape
    }
    return dataclasses.replace(leading, outputs=outputs, calls=part.calls, rng=whole.rng)


def on_rows(whole: EvalRecord, rows: int | None, part: EvalRecord) -> EvalRecord:
    """What `whole` holds of the leading `rows` that `part` ran on. With None, `part` ran on whole batches.

    Metrics and outputs that are not split by sample, such as a loss, are of the whole batch, and so are left out.
    """
    if rows is None:
        return whole
    steps = [
        [_step_on_rows(ours[0], rows, theirs[0])] if ours and theirs else []
        for ours, theirs in zip(whole.steps, part.steps, strict=False)
    ]
    return dataclasses.replace(whole, steps=steps)
