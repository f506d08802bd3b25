"""Lightning averages what each step logs. Is that the score of the samples, whatever the batch size?"""

import contextlib
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from lightning_devguard.findings import Finding, format_names, printable
from lightning_devguard.parity.checks.score_gaps import SMALL_GAP, relative_gap, variance
from lightning_devguard.parity.checks.score_names import direction, is_batch_term, is_loss
from lightning_devguard.parity.record.eval_record import INPUTS, RETURNED
from lightning_devguard.parity.record.reference import Reference
from lightning_devguard.parity.replay.probe import probe
from lightning_devguard.parity.replay.splits import NoScoresError, Scores, Split, Splitter, in_batches_of

# A gap of this part of the score counts even if the batches differ more among themselves.
_LARGE_GAP = 0.1
# The same for a score that can be negative. It may lie near zero, where every gap is a large part of it.
_LARGE_SIGNED_GAP = 0.5
# The gap must be this many times what other random numbers, or another order of the samples, do to a batch's value.
_OVER_NOISE = 10


@dataclass(frozen=True)
class Gap:
    """One score of the same samples, in small batches and in large ones."""

    name: str
    small: float
    large: float
    small_batches: Sequence[float]
    large_batches: Sequence[float]

    def _is_a_sum(self) -> bool:
        """A count or a summed loss grows with the batch, and its total stays. F1 can do that only by chance."""
        return direction(self.name) <= 0 and math.isclose(
            sum(self.small_batches), sum(self.large_batches), rel_tol=1e-2
        )

    def _is_a_loss_of_the_batch(self) -> bool:
        """A loss that sets samples against each other is no kind of mean: a large batch outdoes each of its parts."""
        is_between = min(self.small_batches) <= self.large <= max(self.small_batches)
        return is_batch_term(self.name) or (is_loss(self.name) and not is_between)

    def _may_be_a_score(self) -> bool:
        """Under a name that tells nothing, a value beyond 1 is taken for a count or a statistic of the batch."""
        return bool(direction(self.name)) or max(abs(self.small), abs(self.large)) <= 1

    def counts(self) -> bool:
        """Whether it is more than a small part of the score, and more than the score's own standard error."""
        relative = relative_gap(self.small, self.large, self.small_batches)
        if relative <= SMALL_GAP or len(self.small_batches) < 2:
            return False
        if not self._may_be_a_score() or self._is_a_sum() or self._is_a_loss_of_the_batch():
            return False
        standard_error = math.sqrt(variance(self.small_batches) / len(self.small_batches))
        large_gap = _LARGE_GAP if min(self.small_batches) >= 0 else _LARGE_SIGNED_GAP
        return abs(self.small - self.large) > standard_error or relative > large_gap


def _gaps(small: Scores, large: Scores) -> list[Gap]:
    names = [name for name in small.final if name in large.final and name in small.by_batch and name in large.by_batch]
    return [Gap(one, small.final[one], large.final[one], small.by_batch[one], large.by_batch[one]) for one in names]


def _backwards(splitter: Splitter, split: Split) -> Scores:
    return splitter.run([rows[::-1] for rows in split[::-1]], seed=2)


def _noise(batches: Sequence[float], backwards: Sequence[float]) -> float:
    """How far a batch's value moves in the replay that ran backwards.

    It is large for what samples, what is timed, and what depends on earlier steps. It is infinite for a torchmetric,
    of which that replay has only the last value.
    """
    if len(batches) != len(backwards):
        return math.inf
    return statistics.fmean(abs(a - b) for a, b in zip(batches, backwards[::-1], strict=True))


def _steady(gaps: list[Gap], splitter: Splitter, small: Split, large: Split) -> list[Gap]:
    """The gaps that are owed to the batch size alone."""
    small_again = _backwards(splitter, small).by_batch
    large_again = _backwards(splitter, large).by_batch
    steady = []
    for gap in gaps:
        noise = _noise(gap.small_batches, small_again.get(gap.name, ()))
        noise += _noise(gap.large_batches, large_again.get(gap.name, ()))
        if abs(gap.small - gap.large) > _OVER_NOISE * noise and len(small_again[gap.name]) > 1:
            steady.append(gap)
    return steady


def _halves(split: Split) -> Split:
    return [half for rows in split for half in in_batches_of(math.ceil(len(rows) / 2), rows)]


def _other_split(splitter: Splitter, bytes_per_row: float) -> tuple[Split, Scores]:
    """Batches as large as the memory allows. Batches that are each padded to their own length are halved instead."""
    size = len(splitter.recorded[0])
    joined = in_batches_of(splitter.most_rows_in_a_batch(bytes_per_row) // size * size, splitter.rows)
    if len(joined) < len(splitter.recorded):
        with contextlib.suppress(NoScoresError):
            return joined, splitter.run(joined)
    halves = _halves(splitter.recorded)
    return halves, splitter.run(halves)


def _finding(gaps: list[Gap], small: Split, large: Split, stage: str) -> Finding:
    gap = gaps[0]
    in_large = "in one batch" if len(large) == 1 else f"in batches of {len(large[0]):,}"
    message = (
        f"{printable(gap.name)} depends on the batch size. What is logged is the mean over the batches, but this score "
        f"cannot be averaged: the same {sum(map(len, small)):,} {stage} samples give {gap.small:.4g} in batches of "
        f"{len(small[0]):,}, and {gap.large:.4g} {in_large}."
    )
    if gaps[1:]:
        message += f" The same holds for {format_names(one.name for one in gaps[1:])}."
    fix = (
        f"use a torchmetric, and log the metric itself in place of its value: call self.metric.update(...), then "
        f'self.log("{printable(gap.name.partition("/dataloader_idx_")[0])}", self.metric). For a mean over tokens, '
        "pass their number to self.log as batch_size."
    )
    return Finding("warning", "batch-average", gap.name, message, fix)


def _has_batches_to_average(splitter: Splitter, reference: Reference) -> bool:
    """Whether several batches were averaged, each of which a DataLoader has stacked."""
    assert reference.run is not None
    batches = reference.lengths[splitter.dataloader_idx] * reference.run.world_size
    rows = len(splitter.recorded[0])
    is_stacked = splitter.dataloader_idx > 0 or rows == reference.batch_size or reference.lengths[0] == 1
    return bool(reference.batch_size) and batches > 1 and is_stacked


def _scores_each_image(splitter: Splitter, recorded: Scores) -> bool:
    """Whether each batch is one image or sequence. Its Dice or PSNR is then meant to be averaged over the samples."""
    outputs = [sketch for key, sketch in recorded.steps[0].outputs.items() if key.layer not in (INPUTS, RETURNED)]
    return len(splitter.recorded[0]) == 1 and bool(outputs) and len(outputs[-1].shape) > 2


def check_batch_average(splitter: Splitter, reference: Reference) -> Finding | None:
    """Compare the recorded batches with others of the same samples. Raises NoScoresError."""
    if not _has_batches_to_average(splitter, reference):
        return None
    recorded = splitter.as_recorded()
    if not recorded.by_batch or _scores_each_image(splitter, recorded):
        return None
    probed = probe(splitter)
    if probed.is_contrastive:  # such a score is meant to depend on the batch
        return None
    other, scores = _other_split(splitter, probed.bytes_per_row)
    sides = [(splitter.recorded, recorded), (other, scores)]
    (large, in_large), (small, in_small) = sorted(sides, key=lambda side: len(side[0]))
    gaps = [gap for gap in _gaps(in_small, in_large) if gap.counts()]
    if gaps and (steady := _steady(gaps, splitter, small, large)):
        return _finding(steady, small, large, reference.stage)
    return None
