"""Check whether samples of the right shape follow the distribution of the validation samples."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from torch import Tensor

from lightning_devguard.findings import Severity
from lightning_devguard.state.input_statistics import (
    CHANNELS,
    HIGH,
    LOW,
    MEAN,
    MIN_SAMPLES,
    SPREAD,
    TINT,
    Field,
    measure,
)

SAME_STATISTICS = (
    "preprocess it as in validation, with the mean and deviation fitted on the training data and not refitted on new "
    "data (keep them in the DataModule's state_dict, or in buffers). Check the units and the order of the columns too."
)


class Difference(NamedTuple):
    kind: str
    found: str
    expected: str
    fix: str
    severity: Severity = "warning"


def distribution_differences(samples: Tensor, field: Field) -> Iterator[Difference]:
    """The differences that the recorded distribution shows, the most specific first."""
    rows = measure(samples, field.channel_axis).double().numpy()
    yield from _channel_differences(rows, samples, field)
    yield from _bound_differences(rows, field)
    yield from _correlation_differences(rows[:, CHANNELS:], field)


def unseen_margin(field: Field) -> float:
    """How far past the recorded extremes a new sample may lie, as a fraction of their range."""
    return 0.25 + 24 / field.samples


def _excess(values: np.ndarray, low: float, high: float) -> float:
    """How far the farthest of `values` lies outside `low` to `high`, in widths of that range; zero inside."""
    return max(low - values.min(), values.max() - high, 0) / max(high - low, 1e-30)


def _is_batch(rows: np.ndarray, field: Field) -> bool:
    """Whether there are enough independent samples, now and in validation, to compare what is usual in each."""
    return len(rows) >= MIN_SAMPLES and field.independent and field.samples >= 4 * MIN_SAMPLES


def _channel_differences(rows: np.ndarray, samples: Tensor, field: Field) -> Iterator[Difference]:
    if samples.ndim < 4 or rows.shape[1] - CHANNELS != 3:
        return
    if _excess(np.median(rows[:, [LOW, HIGH]], 0), field.low, field.high) > 0.25:
        return  # a swap leaves the range as it was
    tint = np.median(rows[:, TINT])
    batch = _is_batch(rows, field)
    low, high = (field.usual if batch else field.extremes)[TINT]
    margin = unseen_margin(field)
    if _excess(tint, low, high) > (0 if batch else margin / 2) and _excess(-tint, low, high) <= margin:
        found = f"has a first channel whose mean is {abs(tint):.3g} {'above' if tint > 0 else 'below'} the third's"
        expected = f"had a difference of {low:.3g} to {high:.3g} between those channels, so they look swapped"
        fix = "reverse the channels before normalising: OpenCV reads BGR, where PIL and torchvision read RGB."
        yield Difference("input-channels", found, expected, fix)


def _bound_differences(rows: np.ndarray, field: Field) -> Iterator[Difference]:
    part = "column {} a value" if len(field.shape) == 2 else "channel {} a mean"
    names = {MEAN: "a mean", SPREAD: "a standard deviation", LOW: "a minimum", HIGH: "a maximum"}
    names |= {index: "in " + part.format(index - CHANNELS) for index in range(CHANNELS, rows.shape[1])}
    # The median keeps one odd sample from condemning a batch.
    typical = np.median(rows, 0)
    batch = _is_batch(rows, field)
    for index, name in names.items():
        (low, high), margin = _allowance(field, index, batch)
        if not low - margin <= typical[index] <= high + margin:
            found = f"has {name} of {typical[index]:.3g}" + (" in its median sample" if len(rows) > 1 else "")
            expected = f"had {low:.3g} to {high:.3g} in nearly all of {field.samples} samples"
            yield Difference("input-shift", found, expected, SAME_STATISTICS)


def _allowance(field: Field, index: int, batch: bool) -> tuple[list[float], float]:
    """The recorded bounds of one measure, and how far past them is still ordinary."""
    extremes = field.extremes[index]
    usual = field.usual[index]
    width = extremes[1] - extremes[0]
    usual_width = usual[1] - usual[0]
    whole = field.high - field.low
    # What hardly varied in validation, such as a rare category or the border of a digit, says little about new data.
    steady = usual_width <= max(width / 16, 1e-4 * abs(usual[0])) or usual == [0, 0]
    if index in (LOW, HIGH) or (index >= CHANNELS and steady):
        return extremes, (1 + 2 * unseen_margin(field)) * whole
    if batch and not steady:
        return usual, unseen_margin(field) / 2 * (usual_width if index >= CHANNELS else max(usual_width, whole / 50))
    if index >= CHANNELS:
        return extremes, (1 + 2 * unseen_margin(field)) * width
    return extremes, 2 * unseen_margin(field) * max(width, whole / 50)


def _correlation_differences(table: np.ndarray, field: Field) -> Iterator[Difference]:
    """Compare the columns jointly. A scaler refitted on new rows shifts them, yet each column alone looks right."""
    if not field.whitening:
        return
    distances = np.sort(np.linalg.norm((table - field.centre) @ np.array(field.whitening), axis=1))
    if _is_batch(table, field):
        distance = distances[-max(MIN_SAMPLES // 2, len(table) // 4)]
        limit = field.radius
        if _is_scaled_on_itself(table) and _correlations_differ(table, field):
            found = f"has shifted statistics: it was scaled by a fit to these {len(table)} rows alone"
            yield Difference("input-shift", found, "had other correlations between its columns", SAME_STATISTICS)
    else:
        distance = np.median(distances)
        limit = 2.5 * field.farthest
    if distance > limit > 0:
        found = f"has shifted statistics: its columns taken together lie at a Mahalanobis distance of {distance:.3g}"
        yield Difference("input-shift", found, f"had nearly every row within {field.radius:.3g}", SAME_STATISTICS)


def _is_scaled_on_itself(table: np.ndarray) -> bool:
    """Whether the columns are standardised, or stretched over 0 to 1, more exactly than chance allows."""
    table = table[:, table.std(0) > 0]
    standard = np.allclose(table.mean(0), 0, atol=1e-3) and np.allclose(table.std(0), 1, atol=1 / len(table))
    stretched = np.allclose([table.min(0), 1 - table.max(0)], 0, atol=1e-6)
    return bool(table.size and (standard or (stretched and len(np.unique(table)) > table.size / 2)))


def _correlations_differ(table: np.ndarray, field: Field) -> bool:
    """Whether they differ by more than sampling explains. If not, the scaler came out much like the first one."""
    whitening = np.array(field.whitening)
    varied = whitening.any(1) & (table.std(0) > 0)
    if varied.sum() < 2:
        return False
    weights = np.linalg.norm(whitening[varied], axis=1, keepdims=True)
    covariance = np.linalg.inv((whitening[varied] / weights) @ (whitening[varied] / weights).T)
    recorded = covariance / np.sqrt(np.outer(covariance.diagonal(), covariance.diagonal()))
    gaps = (np.corrcoef(table[:, varied].T) - recorded)[np.triu_indices(len(recorded), 1)]
    noise = np.sqrt(1 / len(table) + 1 / field.samples + 0.02**2)
    return bool(np.sqrt(np.mean(gaps**2)) > (1.5 + 3 / np.sqrt(len(gaps))) * noise)
