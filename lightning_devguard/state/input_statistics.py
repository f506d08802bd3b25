"""Summary statistics of what a model is fed in validation, gathered for the checkpoint's manifest."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_devguard.findings import dtype_name
from lightning_devguard.state import tree

# The columns that `measure` gives for each sample. UNIT_RANGE is the sample's range if it lies within 0 to 1, and TINT
# the first channel's mean less the third's. From CHANNELS on, there is a column for the mean of each channel.
LOW, HIGH, MEAN, SPREAD, UNIT_RANGE, TINT, CHANNELS = range(7)
# Statistics of fewer distinct samples than this would reveal those samples.
MIN_SAMPLES = 16
_MAX_FIELDS = 64
_MAX_FIELDS_PER_SOURCE = 16
_MAX_CHANNELS = 256
# Correlations are stored for tables of at most this many columns.
_MAX_CORRELATED = 64
# The usual ranges come from the measures of at most this many samples.
_KEPT_ROWS = 2048
# A batch is read in pieces of this many values, so that each float32 temporary takes at most 4 MB.
_PIECE_SIZE = 2**20


@dataclass(frozen=True)
class Field:
    """One tensor of the validation batches, or one argument of the step's first module call."""

    loader: int  # the dataloader_idx
    layer: str | None  # None for a batch field, "" for an argument of the model's own forward
    path: str
    dtype: str
    shape: list[int | None]  # with the batch axis first; None where the size is free
    batch_axis: int
    channel_axis: int | None  # an index into `shape`
    independent: bool  # whether rows are separate samples, unlike the nodes of a graph
    batches: int
    samples: int
    finite: bool
    low: float
    high: float
    unit_range: float  # the widest range of a sample that lay wholly within 0 to 1
    # These hold a (low, high) pair for each measure, or nothing when there were too few samples.
    extremes: list[list[float]] = dataclasses.field(default_factory=list)
    usual: list[list[float]] = dataclasses.field(default_factory=list)
    # For tables: nearly all rows have `norm((row - centre) @ whitening) <= radius`.
    centre: list[float] = dataclasses.field(default_factory=list)
    whitening: list[list[float]] = dataclasses.field(default_factory=list)
    radius: float = 0.0
    farthest: float = 0.0  # the greatest such norm, or zero when only a subset of the rows was kept


def measure(samples: Tensor, channel_axis: int | None) -> Tensor:
    """One row of measures for each sample along the first axis. NaN and infinity count as zero."""
    width = CHANNELS + (0 if channel_axis is None else samples.shape[channel_axis])
    rows = torch.zeros(len(samples), width, dtype=torch.float32, device=samples.device)
    step = max(1, _PIECE_SIZE // (samples[0].numel() + CHANNELS))
    for group, out in zip(samples.split(step), rows.split(step), strict=True):
        parts = (_moments(piece, channel_axis) for piece in _pieces(group, channel_axis))
        _, low, high, mean, spread, channels = functools.reduce(_combined, parts)
        out[:, :TINT] = torch.stack([low, high, mean, spread, (high - low) * ((low >= 0) & (high <= 1))], 1)
        out[:, CHANNELS:] = channels
        if channels.shape[1] == 3:
            out[:, TINT] = channels[:, 0] - channels[:, 2]
    return rows


class _Moments(NamedTuple):
    """The statistics of `size` values from each sample."""

    size: int
    low: Tensor
    high: Tensor
    mean: Tensor
    spread: Tensor
    channels: Tensor


def _pieces(tensor: Tensor, whole_axis: int | None = None) -> list[Tensor]:
    """Views of at most `_PIECE_SIZE` values that together cover `tensor`. `whole_axis` is never split."""
    axes = [axis for axis, size in enumerate(tensor.shape) if size > 1 and axis != whole_axis]
    if tensor.numel() <= _PIECE_SIZE or not axes:
        return [tensor]
    step = max(1, _PIECE_SIZE * tensor.shape[axes[0]] // tensor.numel())
    return [piece for part in tensor.split(step, axes[0]) for piece in _pieces(part, whole_axis)]


def _moments(piece: Tensor, channel_axis: int | None) -> _Moments:
    values = piece.float().nan_to_num(0.0, 0.0, 0.0)
    flat = values.reshape(len(values), -1)
    channels = flat.new_empty(len(flat), 0)
    if channel_axis is not None:
        others = [axis for axis in range(1, values.ndim) if axis != channel_axis]
        channels = values.mean(others) if others else values.clone()
    low = flat.amin(1)
    high = flat.amax(1)
    mean = (channels if channels.shape[1] else flat).mean(1)
    # In place, as `nan_to_num` made a copy.
    spread = torch.linalg.vector_norm(flat.sub_(mean[:, None]), dim=1) / math.sqrt(flat.shape[1])
    return _Moments(flat.shape[1], low, high, mean, spread, channels)


def _combined(a: _Moments, b: _Moments) -> _Moments:
    """The moments of two pieces of the same samples taken together, by Chan's formula for the variance."""
    size = a.size + b.size
    share = b.size / size
    variance = a.spread.square().lerp(b.spread.square(), share) + share * (1 - share) * (a.mean - b.mean).square()
    mean = a.mean.lerp(b.mean, share)
    channels = a.channels.lerp(b.channels, share)
    return _Moments(size, a.low.minimum(b.low), a.high.maximum(b.high), mean, variance.sqrt(), channels)


def is_measurable(tensor: Tensor) -> bool:
    exotic = tensor.is_nested or tensor.is_meta or tensor.is_quantized or tensor.is_complex()
    return tensor.layout == torch.strided and not exotic and tensor.numel() > 0


def fields_of(summary: Mapping[str, Any]) -> list[Field]:
    """The fields of an `InputStatistics.summary()`. Keys that a later release added are passed over."""
    names = {field.name for field in dataclasses.fields(Field)}
    return [Field(**{name: data[name] for name in names & data.keys()}) for data in summary.get("fields", ())]


class InputStatistics:
    """Watches one validation. It changes no tensor, draws no random number and waits for no device until `summary`."""

    def __init__(self) -> None:
        self._accumulators: dict[tuple[int, str | None], dict[tuple[str, int, torch.dtype], _Accumulator]] = {}
        self._dataloader_idx = 0
        self._batch_sizes: set[int] = set()
        self._independent = True

    def add_batch(self, batch: Any, dataloader_idx: int) -> None:
        """Take in a batch as the validation step is about to get it."""
        tensors = _tensors(batch, "batch")
        self._dataloader_idx = dataloader_idx
        self._batch_sizes = {len(tensor) for _, tensor in tensors if tensor.ndim == 1}
        self._independent = len({tensor.shape[self._batch_axis(tensor)] for _, tensor in tensors}) == 1
        self._add(None, tensors)

    def add_call(self, layer: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Take in the arguments of that step's first outermost module call; `layer` is "" for the model itself."""
        self._add(layer, _tensors(args, "args") + _tensors(kwargs, "kwargs"))

    def summary(self) -> dict[str, Any]:
        """Plain data for `Manifest.inputs`; empty if no tensor was seen."""
        fields = [
            vars(accumulator.field(dataloader_idx, layer, path))
            for (dataloader_idx, layer), accumulators in self._accumulators.items()
            for (path, _, _), accumulator in accumulators.items()
        ]
        return {"fields": fields} if fields else {}

    def _batch_axis(self, tensor: Tensor) -> int:
        """1 for a time-first sequence, whose second axis is as long as the batch's labels; otherwise 0."""
        sequence = tensor.ndim == 3 or (tensor.ndim == 2 and not tensor.is_floating_point())
        return int(sequence and len(tensor) not in self._batch_sizes and tensor.shape[1] in self._batch_sizes)

    def _add(self, layer: str | None, tensors: list[tuple[str, Tensor]]) -> None:
        accumulators = self._accumulators.setdefault((self._dataloader_idx, layer), {})
        for path, tensor in tensors:
            key = (path, tensor.ndim, tensor.dtype)
            if key not in accumulators:
                total = sum(map(len, self._accumulators.values()))
                if len(accumulators) >= _MAX_FIELDS_PER_SOURCE or total >= _MAX_FIELDS:
                    continue
                accumulators[key] = _Accumulator(tensor, self._batch_axis(tensor))
            accumulators[key].add(tensor.detach(), self._independent)


def _tensors(value: Any, name: str) -> list[tuple[str, Tensor]]:
    return [(path, tensor) for path, tensor in tree.tensors(value, name) if is_measurable(tensor) and tensor.ndim]


class _Accumulator:
    """The exact extremes of one field's measures, and the measures of an evenly spread subset of its samples."""

    def __init__(self, first: Tensor, batch_axis: int) -> None:
        self._dtype = dtype_name(first.dtype)
        self._batch_axis = batch_axis
        self._shape: list[int | None] = [None, *first.movedim(batch_axis, 0).shape[1:]]
        self._channel_axis = _channel_axis(first.movedim(batch_axis, 0))
        self._independent = True
        self._batches = self._samples = self._folded = 0
        self._pending: list[Tensor] = []
        self._finite = torch.ones((), dtype=torch.bool, device=first.device)
        self._ranks = torch.empty(0, dtype=torch.int64, device=first.device)
        width = CHANNELS + (0 if self._channel_axis is None else self._shape[self._channel_axis] or 0)
        self._kept = self._extremes = torch.empty(0, width, dtype=torch.float32, device=first.device)

    def add(self, tensor: Tensor, independent: bool) -> None:
        samples = tensor.movedim(self._batch_axis, 0)
        self._shape = [old if old == new else None for old, new in zip(self._shape, samples.shape, strict=True)]
        if self._channel_axis is not None and self._shape[self._channel_axis] is None:
            self._fold()
            self._channel_axis = None
            self._kept = self._kept[:, :CHANNELS]
            self._extremes = self._extremes[:, :CHANNELS]
        self._pending.append(measure(samples, self._channel_axis))
        if tensor.is_floating_point():
            for piece in _pieces(tensor):  # on the CPU, `sum` first copies its input to float32
                self._finite = self._finite & piece.sum(dtype=torch.float32).isfinite().to(self._finite.device)
        self._independent &= independent
        self._batches += 1
        self._samples += len(samples)
        if self._samples - self._folded >= _KEPT_ROWS:
            self._fold()

    def _fold(self) -> None:
        """Merge the pending rows into the extremes and the kept subset."""
        if not self._pending:
            return
        device = self._kept.device
        rows = torch.cat([part.to(device) for part in self._pending])
        bounds = torch.cat([self._extremes, rows])
        self._extremes = torch.stack([bounds.amin(0), bounds.amax(0)])
        # Golden-ratio hashing spreads the kept rows evenly, and unlike a stride it never locks onto one class.
        ranks = torch.cat([self._ranks, torch.arange(self._folded, self._samples, device=device) * 2654435769 % 2**32])
        self._ranks, chosen = ranks.topk(min(len(ranks), _KEPT_ROWS))
        self._kept = torch.cat([self._kept, rows]).index_select(0, chosen)
        self._pending = []
        self._folded = self._samples

    def field(self, dataloader_idx: int, layer: str | None, path: str) -> Field:
        self._fold()
        rows, extremes = (np.nan_to_num(t.cpu().numpy()).astype(np.float64) for t in (self._kept, self._extremes))
        lowest = extremes[0, LOW]
        field = Field(
            loader=dataloader_idx,
            layer=layer,
            path=path,
            dtype=self._dtype,
            shape=list(self._shape),
            batch_axis=self._batch_axis,
            channel_axis=self._channel_axis,
            independent=self._independent,
            batches=self._batches,
            samples=self._samples,
            finite=bool(self._finite),
            low=-_power_of_two(-lowest) if lowest < 0 else 0.0,
            high=_power_of_two(extremes[1, HIGH]),
            unit_range=math.ceil(extremes[1, UNIT_RANGE] * 16) / 16,
        )
        if not holds_quantities(self._dtype) or len(np.unique(rows, axis=0)) < MIN_SAMPLES:
            return field
        return _with_distribution(field, rows, extremes)


def _with_distribution(field: Field, rows: np.ndarray, extremes: np.ndarray) -> Field:
    """Add the bounds of each measure. `rows` has the measures of some samples, and `extremes` their bounds over all."""
    # The user's float32 sample has to fit bounds taken from its half-precision copy.
    rounding = {"bfloat16": 2**-7, "float16": 2**-10}.get(field.dtype, 2**-18)
    slack = rounding * np.abs(extremes).max(0)
    slack[:CHANNELS] = rounding * max(-extremes[0, LOW], extremes[1, HIGH])
    usual = np.sort(rows, 0)[[_rare(len(rows)), -1 - _rare(len(rows))]]
    # One outlier can hold the extreme of every column, so store a rounded range around the middle instead.
    middle = usual.mean(0)
    reach = np.array([_power_of_two(distance) for distance in np.abs(extremes - middle).max(0)])
    extremes[:, CHANNELS:] = np.stack([middle - reach, middle + reach])[:, CHANNELS:]
    bounds = _round_outwards(extremes, slack)
    field = dataclasses.replace(
        field,
        low=max(bounds[LOW][0], field.low),
        high=min(bounds[HIGH][1], field.high),
        extremes=bounds,
        usual=_round_outwards(usual, slack),
    )
    return _with_correlations(field, rows[:, CHANNELS:], slack[CHANNELS:]) if len(field.shape) == 2 else field


def holds_quantities(dtype: str) -> bool:
    """Whether this dtype holds measurements. Integers other than uint8 are ids, labels or counts."""
    return "float" in dtype or dtype == "uint8"


def _channel_axis(samples: Tensor) -> int | None:
    if samples.ndim < 2 or not holds_quantities(dtype_name(samples.dtype)):
        return None
    axis = min((samples.ndim - 1, 1), key=lambda axis: samples.shape[axis])
    axis = 1 if samples.ndim > 3 and samples.shape[1] <= 4 else axis
    return axis if samples.shape[axis] <= _MAX_CHANNELS else None


def _power_of_two(value: float) -> float:
    """Round up to a power of two; zero for a value that is not positive."""
    return 2.0 ** math.ceil(math.log2(value)) if value > 0 else 0.0


def _round_outwards(bounds: np.ndarray, slack: np.ndarray) -> list[list[float]]:
    """Round each pair outwards on a coarse grid, so that a bound is not the value of the sample that set it."""
    pairs = []
    for low, high in zip(bounds[0] - slack, bounds[1] + slack, strict=True):
        step = _power_of_two((high - low) / 32) or 1.0
        pairs.append([math.floor(low / step) * step, math.ceil(high / step) * step])
    return pairs


def _with_correlations(field: Field, table: np.ndarray, slack: np.ndarray) -> Field:
    count, columns = table.shape
    if not 2 <= columns <= _MAX_CORRELATED or len(np.unique(table, axis=0)) < max(64, 4 * columns):
        return field
    centre = table.mean(0)
    deviation = table.std(0)
    scale = np.divide(1, deviation + slack, out=np.zeros(columns), where=deviation > 0)
    standard = (table - centre) * scale
    # The ridge keeps columns that repeat each other from magnifying rounding errors.
    values, vectors = np.linalg.eigh(standard.T @ standard / count + 0.01 * np.eye(columns))
    whitening = scale[:, None] * vectors / np.sqrt(values)
    squares = (((table - centre) @ whitening) ** 2).sum(1)
    # A row lies closer to a fit that it took part in; this is its distance from a fit without it.
    leave_one_out = squares / np.maximum(1 - (squares + 1) / count, 0.01)
    distances = np.sqrt(np.sort(leave_one_out))
    return dataclasses.replace(
        field,
        centre=centre.tolist(),
        whitening=whitening.tolist(),
        radius=float(distances[-1 - _rare(count)]),
        farthest=float(distances[-1]) if count == field.samples else 0.0,
    )


def _rare(count: int) -> int:
    """How many of `count` samples count as unusual: too few to make up half of a batch."""
    return min(max(1, count // 100), MIN_SAMPLES // 2 - 1)
