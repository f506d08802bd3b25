"""Replay the recorded samples of one dataloader in other batches than the recorded ones."""

import copy
import dataclasses
import itertools
import operator
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_devguard.parity.checks.score_gaps import batch_values
from lightning_devguard.parity.checks.score_names import is_diagnostic
from lightning_devguard.parity.protocol import Budget
from lightning_devguard.parity.record.eval_record import EvalRecord, StepRecord
from lightning_devguard.parity.record.intercept import OutputHook
from lightning_devguard.parity.record.rows import row_count
from lightning_devguard.parity.replay.checkpoint_target import CheckpointTarget
from lightning_devguard.parity.replay.cost import Cost, CostMeter
from lightning_devguard.parity.replay.end_hook import only_averages
from lightning_devguard.parity.replay.experiments import Replayed
from lightning_devguard.parity.replay.rows import NotStackedError, take_rows
from lightning_devguard.parity.replay.target import Override, Scope
from lightning_devguard.state.tree import is_ignored, stored_attributes

# The shares of the check's planned seconds for one of these replays, and for all of them. Its own pass has the rest.
_RUN_SHARE = 1 / 8
_TOTAL_SHARE = 1 / 2
_MEMORY_SHARE = 1 / 4
# More samples than the first are replayed only to have two batches, and more than the second never.
_ENOUGH_ROWS = 1024
_MOST_ROWS = 1 << 15
_MOST_BATCHES = 64


class Row(NamedTuple):
    """One sample: the index of its recorded batch, and its place there."""

    batch: int
    place: int


# The samples of each step.
Split = Sequence[Sequence[Row]]


class NoScoresError(Exception):
    """The step does not run on these batches, or there is no time left for it."""


@dataclass(frozen=True)
class Scores:
    """What one replay has logged.

    Attributes:
        final: The values at its end. Torchmetrics are among them.
        by_batch: For each name that is averaged over the batches, the value of each batch. Of an average that the end
            hook takes, only the result is known, and that stands for each batch.
    """

    final: dict[str, float]
    by_batch: dict[str, list[float]]
    steps: list[StepRecord]


def _join_arrays(parts: Sequence[Any]) -> Any:
    if len({tuple(part.shape[1:]) for part in parts}) > 1:
        raise NotStackedError  # each batch was padded to its own length
    return torch.cat(list(parts)) if isinstance(parts[0], Tensor) else np.concatenate(parts)


def _join_sequences(parts: Sequence[Any], sizes: list[int]) -> Any:
    first = parts[0]
    is_plain = all(isinstance(item, (str, int, float)) for item in first)
    if is_plain and list(map(len, parts)) == sizes:
        return type(first)(itertools.chain(*parts))
    if len(set(map(len, parts))) > 1:
        raise NotStackedError
    items = [join_batches(column, sizes) for column in zip(*parts, strict=True)]
    return type(first)(*items) if hasattr(first, "_fields") else type(first)(items)


def _join_records(parts: Sequence[Any], sizes: list[int]) -> Any:
    joined = copy.copy(parts[0])
    is_mapping = isinstance(joined, MutableMapping)
    fields = parts if is_mapping else [stored_attributes(part) for part in parts]
    if any(one.keys() != fields[0].keys() for one in fields):
        raise NotStackedError
    put: Any = operator.setitem if is_mapping else object.__setattr__  # a dataclass may be frozen
    for key in fields[0]:
        put(joined, key, join_batches([one[key] for one in fields], sizes))
    return joined


def join_batches(parts: Sequence[Any], sizes: list[int]) -> Any:
    """One batch of all the samples in `parts`, which `take_rows` has made. Raises NotStackedError."""
    first = parts[0]
    if len(set(map(type, parts))) > 1:
        raise NotStackedError
    if isinstance(first, (Tensor, np.ndarray)) and first.ndim:
        return _join_arrays(parts)
    if isinstance(first, (list, tuple)):
        return _join_sequences(parts, sizes)
    if isinstance(first, MutableMapping) or dataclasses.is_dataclass(first):
        return _join_records(parts, sizes)
    if any(part != first for part in parts):
        raise NotStackedError  # it describes its whole batch, as a count of tokens does
    return first


def in_batches_of(size: int, rows: Sequence[Row]) -> list[list[Row]]:
    return [list(rows[start : start + size]) for start in range(0, len(rows), size)]


def _seconds(cost: Cost) -> float:
    """Waiting counts for half, since it slows no training."""
    return max(cost.cpu_s, cost.wall_s / 2)


def affordable_batches(replayed: int, size: int, seconds_per_row: float, budget: Budget) -> int:
    """How many of the `replayed` batches of this `size` one further replay may take."""
    rows = min(_RUN_SHARE * budget.seconds / max(seconds_per_row, 1e-9), _MOST_ROWS)
    batches = min(int(rows) // size, max(_ENOUGH_ROWS // size, 2), _MOST_BATCHES)
    if batches >= replayed:
        return replayed
    return (1 << batches.bit_length()) // 2  # the pass has the torchmetrics only after 1, 2, 4... steps, and the last


class Splitter:
    """Replays one dataloader's leading batches, as many as the time allows. `meter` adds up the time of all replays.

    Attributes:
        recorded: Those batches, as the live run had them. Empty if not even one is affordable.
    """

    def __init__(
        self, replayed: Replayed, dataloader_idx: int, budget: Budget, meter: CostMeter, ignore: Sequence[str]
    ) -> None:
        assert isinstance(replayed.target, CheckpointTarget)
        self.dataloader_idx = dataloader_idx
        self.target = replayed.target
        self._budget = budget
        self._meter = meter
        self._ignore = ignore
        stage = replayed.reference.stage
        has_one_loader = len(replayed.reference.lengths) == 1  # a replay runs one, and the hook may expect all
        runs_end_hook = has_one_loader and only_averages(self.target.module, stage)
        self._end_hooks = [f"on_{stage}_epoch_end"] if runs_end_hook else []
        done = replayed.state.as_loaded
        steps = done.record.steps[dataloader_idx]
        size = max(steps[0].size, 1)
        self._bytes_per_row = done.cost.peak_bytes / size
        self._seconds_per_row = _seconds(done.cost) / len(done.record.by_position()) / size
        self._pass = steps[: affordable_batches(len(steps), size, self._seconds_per_row, budget)]
        sizes = [row_count(self.target.batch(dataloader_idx, batch)) for batch in range(len(self._pass))]
        if runs_end_hook and sizes and sizes[-1] < sizes[0]:
            sizes.pop()  # see `run`
        self.recorded = [[Row(batch, index) for index in range(rows)] for batch, rows in enumerate(sizes)]
        earlier = [steps[-1].metrics for steps in done.record.steps[:dataloader_idx] if steps]
        self._of_earlier_loaders = {name for metrics in earlier for name in metrics}

    @property
    def rows(self) -> list[Row]:
        return list(itertools.chain(*self.recorded))

    def _is_a_score(self, name: str) -> bool:
        return not (name in self._of_earlier_loaders or is_diagnostic(name) or is_ignored(name, self._ignore))

    def _scores(self, steps: list[StepRecord], at_the_end: Mapping[str, Tensor]) -> Scores:
        final = {name: metric.value for name, metric in steps[-1].metrics.items()}
        by_batch = batch_values(step.metrics for step in steps)
        for name, value in at_the_end.items():
            if name not in final:
                final[name] = float(value)
                by_batch[name] = [float(value)] * len(steps)
        return Scores({name: value for name, value in final.items() if self._is_a_score(name)}, by_batch, steps)

    def most_rows_in_a_batch(self, bytes_per_row: float = 0.0) -> int:
        """How many the memory allows, if each takes at least `bytes_per_row`. It is never less than were recorded."""
        affordable = _MEMORY_SHARE * self._budget.memory_bytes / max(bytes_per_row, self._bytes_per_row, 1)
        return max(int(affordable), len(self.recorded[0]))

    def as_recorded(self) -> Scores:
        """What is logged for the `recorded` batches. The check's own pass has that, unless an end hook has to run."""
        return self.run(self.recorded) if self._end_hooks else self._scores(self._pass, {})

    def batch(self, rows: Sequence[Row]) -> Any:
        """A new batch of these samples. Raises NotStackedError."""
        if rows == self.recorded[rows[0].batch]:  # this works for a batch that cannot be taken apart, too
            return self.target.batch(self.dataloader_idx, rows[0].batch)
        parts = []
        sizes = []
        for batch, group in itertools.groupby(rows, key=lambda row: row.batch):
            indices = [row.place for row in group]
            parts.append(take_rows(self.target.batch(self.dataloader_idx, batch), len(self.recorded[batch]), indices))
            sizes.append(len(indices))
        return parts[0] if len(parts) == 1 else join_batches(parts, sizes)

    def _with_steps(self, count: int) -> CheckpointTarget:
        """A target runs one step for each in its live record, and computes the torchmetrics where that has them."""
        plain = StepRecord({}, {}, [], None, None)
        steps: list[list[StepRecord]] = [[] for _ in self.target.live.steps]
        steps[self.dataloader_idx] = [*[plain] * (count - 1), dataclasses.replace(plain, torchmetrics=[])]
        target = self.target.with_hooks(*self._end_hooks)
        target.live = EvalRecord(steps)
        return target

    def run(
        self, split: Split, overrides: Sequence[Override] = (), *, seed: int = 1, hook: OutputHook | None = None
    ) -> Scores:
        """Raises NoScoresError."""
        seconds = self._seconds_per_row * sum(map(len, split))
        if _seconds(self._meter.cost) + seconds > _TOTAL_SHARE * self._budget.seconds:
            raise NoScoresError
        target = self._with_steps(len(split))
        with self._meter.timing():
            replay = target.run(
                overrides, Scope(len(split)), seed=seed, hook=hook, read=lambda _, index: self.batch(split[index])
            )
        if replay.record.batches != len(split):
            raise NoScoresError
        # The hook gives every batch the same weight, so unequal batches would move even a true mean.
        are_equal = len(set(map(len, split))) == 1
        return self._scores(replay.record.steps[self.dataloader_idx], replay.logged_at_end if are_equal else {})


def splitters(replayed: Replayed, budget: Budget, ignore: Sequence[str]) -> list[Splitter]:
    """One for each dataloader of which whole batches can be replayed again. They share one allowance of time."""
    if replayed.plan.scope.rows is not None or replayed.reference.is_example:
        return []
    meter = CostMeter()
    loaders = [index for index, steps in enumerate(replayed.state.as_loaded.record.steps) if steps]
    found = [Splitter(replayed, index, budget, meter, ignore) for index in loaders]
    return [splitter for splitter in found if splitter.recorded and all(splitter.recorded)]
