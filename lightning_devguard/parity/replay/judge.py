"""Decide which gaps between the live steps and a replay are explained by rounding or by random numbers."""

import contextlib
import functools
import math
import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from lightning_devguard.parity.checks.gaps import Gap, Place, ResultKey, gaps, is_layer_output, sketch_at
from lightning_devguard.parity.checks.limits import (
    MARGIN,
    METRIC_LIMIT,
    OUTPUT_LIMIT,
    UNCHANGED,
)
from lightning_devguard.parity.record.eval_record import EvalRecord, OutputKey
from lightning_devguard.parity.record.noise import ROUNDING_NOISE, OtherDraws
from lightning_devguard.parity.record.precision import Precision
from lightning_devguard.parity.replay.noise import (
    results_of_the_model,
    run_rounded,
    run_unfused,
    run_with_noise,
    unsteady_results,
)
from lightning_devguard.parity.replay.target import Override, Replay, Scope, Target

# Multiples of the precision's rounding error, and seeds. Each noise is followed by its mirror image, and the later ones
# are stronger, so that a prediction which the live rounding flipped is all but sure to flip in one of them.
_NOISE_RUNS = [(sign * scale, seed) for seed, scale in enumerate((1, 2, 2, 2, 2)) for sign in (1, -1)]
_SAMPLING_SEEDS = range(2, 10)
# The position in a list of records, as in `[3]["boxes"]`.
_LIST_INDEX = re.compile(r'\[\d+\](?=\["|\.)')

# By dataloader and result: the largest change in any batch counts for each batch.
_Allowances = dict[tuple[int, ResultKey], float]


@dataclass(frozen=True)
class Comparison:
    """Two runs of the same samples with the same weights.

    Attributes:
        live: What the live steps gave on the samples in `scope`.
        precision: How coarsely they were computed, and `device` where.
        replay: What is held against them.
        target: The model on which further runs are made, and `overrides` what gives it the live state.
    """

    live: EvalRecord
    precision: Precision
    device: str
    replay: Replay
    target: Target
    overrides: Sequence[Override]
    scope: Scope


def _noise_margin(scale: float, place: Place) -> float:
    """A layer's output changes in proportion to the noise. A count of right answers does not."""
    return MARGIN / abs(scale) if is_layer_output(place.key) else MARGIN


class Judge:
    """Raises each result's limit by what replays with noise or other random numbers show, as far as that is needed.

    Attributes:
        gaps: The gap of each result that the model has a part in.
        open: Those that are beyond their limit, in the order of the live run.
        sampled: The results that change with the random numbers.
        unsteady: The metrics that are not compared, because they differ even between two equal replays.
    """

    def __init__(self, comparison: Comparison) -> None:
        self._comparison = comparison
        self._target = comparison.target
        self._overrides = comparison.overrides
        self.precision = comparison.precision
        if comparison.replay.asks_for_eps > self.precision.eps:
            self.precision = Precision("autocast", comparison.replay.asks_for_eps)
        self.gaps = gaps(comparison.live, comparison.replay.record, same_calls=False)
        self.open = {place: gap for place, gap in self.gaps.items() if not self._is_below_floor(place)}
        self.sampled: set[ResultKey] = set()
        self.unsteady: set[str] = set()
        self._for_sampling: _Allowances = defaultdict(float)
        self._for_rounding: _Allowances = defaultdict(float)

    @property
    def rounding(self) -> str:
        """The precision's name for a sentence."""
        return self.precision.name if self.precision.eps else "rounding"

    def floor(self, place: Place) -> float:
        least = OUTPUT_LIMIT if isinstance(place.key, OutputKey) else METRIC_LIMIT
        return max(least, MARGIN * self.precision.eps)

    def _is_below_floor(self, place: Place) -> bool:
        """A small loss is the difference of two numbers near 1, so rounding costs it an absolute error."""
        gap = self.gaps[place]
        if gap.relative <= self.floor(place):
            return True
        if isinstance(place.key, str):
            return gap.size / (place.batch + 1) <= self.precision.eps
        sketch = sketch_at(self._comparison.live, place)
        reloaded = sketch_at(self._comparison.replay.record, place)
        return not sketch.shape and gap.relative * max(sketch.norm, reloaded.norm) <= self.precision.eps

    def limit(self, place: Place) -> float:
        key = place.dataloader_idx, place.key
        return self._for_sampling[key] + self._for_rounding[key]

    def scope_up_to(self, place: Place) -> Scope:
        """Twice the batches that it takes to reach `place`, so that an early fault is cheap to find."""
        return self._comparison.scope.at_most(2 * (place.batch + 1))

    def _allow(
        self, allowances: _Allowances, plain: Replay, other: Replay, margin: Callable[[Place], float]
    ) -> dict[Place, Gap]:
        found = gaps(plain.record, other.record)
        for place, gap in found.items():
            key = place.dataloader_idx, place.key
            if gap.size < math.inf:
                allowances[key] = max(allowances[key], margin(place) * gap.size)
            elif other.error is None:  # another shape, which says nothing of other batches
                self.open.pop(place, None)
        self.open = {place: gap for place, gap in self.open.items() if gap.size > self.limit(place)}
        return found

    def _open_within(self, scope: Scope) -> list[Place]:
        return [place for place in self.open if place.batch < scope.batches]

    def _drew_the_live_numbers(self) -> bool:
        """A replay on the CPU starts each step from the live generators' states, and must then leave them alike."""
        comparison = self._comparison
        live = comparison.live.by_position()
        same_states = all(live[at].rng == step.rng for at, step in comparison.replay.record.by_position().items())
        return comparison.device == "cpu" and comparison.scope.rows is None and same_states

    def _allow_sampling(self, scope: Scope) -> None:
        plain = self._target.plain(self._overrides, scope)
        resample = not self._drew_the_live_numbers()
        for seed in _SAMPLING_SEEDS:
            with OtherDraws(seed) if resample else contextlib.nullcontext():
                other = self._target.run(self._overrides, scope, seed=seed, resample=resample)
            found = self._allow(self._for_sampling, plain, other, lambda place: MARGIN)
            self.sampled |= {place.key for place, gap in found.items() if gap.relative > UNCHANGED}
            if not self.sampled or not self._open_within(scope):
                return

    def _allow_rounding(self, scope: Scope) -> None:
        plain = run_unfused(self._target, self._overrides, scope)
        for scale, seed in _NOISE_RUNS:
            eps = scale * (self.precision.eps or ROUNDING_NOISE)
            other = run_with_noise(self._target, self._overrides, scope, eps, seed)
            self._allow(self._for_rounding, plain, other, functools.partial(_noise_margin, scale))
            if not self._open_within(scope):
                return

    def _drop(self, keys: Collection[ResultKey]) -> None:
        self.open = {place: gap for place, gap in self.open.items() if place.key not in keys}
        self.gaps = {place: gap for place, gap in self.gaps.items() if place.key not in keys}

    def _drop_unsteady_metrics(self, scope: Scope) -> None:
        """A logged time never agrees. One run shows that, and spares all the runs that would try to explain it."""
        if any(isinstance(place.key, str) for place in self._open_within(scope)):
            found = unsteady_results(self._target, self._overrides, scope)
            self.unsteady |= {key for key in found if isinstance(key, str)}
            self._drop(self.unsteady)

    def _drop_what_the_model_has_no_part_in(self, scope: Scope) -> None:
        doubtful = {place.key for place in self._open_within(scope)}
        if any(map(is_layer_output, doubtful)):
            return
        self._drop(doubtful - results_of_the_model(self._target, self._overrides, scope))

    def first_unexplained(self) -> Place | None:
        """Steps may carry state to later ones, so each experiment is held against a plain run of its own length."""
        explanations = (
            self._drop_unsteady_metrics,
            self._allow_sampling,
            self._allow_rounding,
            self._drop_what_the_model_has_no_part_in,
        )
        while self.open:
            scope = self.scope_up_to(min(self.open, key=lambda place: place.batch))
            for explain in explanations:
                if self._open_within(scope):
                    explain(scope)
            if left := self._open_within(scope):
                return min(left, key=lambda place: not is_layer_output(place.key))
        return None

    def rounding_may_explain(self, place: Place) -> bool:
        """Whether the live precision, applied to every operation, moves this result about as far."""
        if not self.precision.eps:
            return False
        scope = self.scope_up_to(place)
        plain = run_unfused(self._target, self._overrides, scope)
        other = run_rounded(self._target, self._overrides, scope, self.precision.eps)
        sizes = [gap.size for at, gap in gaps(plain.record, other.record).items() if at.key == place.key]
        return other.error is None and MARGIN * max(sizes, default=0.0) >= self.open[place].size

    def _error(self, place: Place, is_in_list: bool) -> float:
        """Only the norms can agree where the random numbers differ, or rounding swaps two boxes with one score."""
        if not is_in_list and place.key not in self.sampled:
            return self.gaps[place].relative
        live = sketch_at(self._comparison.live, place).norm
        replayed = sketch_at(self._comparison.replay.record, place).norm
        return abs(live - replayed) / max(live, replayed, 1e-30)

    def typical_errors(self, *, sampled: bool) -> dict[OutputKey, float]:
        """For each floating-point output of a layer's first call in a step, the median of its errors.

        Rounding may flip a choice in some samples, such as a token and all that follow it. Another function differs in
        most samples, and from the first call on. `sampled` chooses the outputs that are, or the others.
        """
        groups: dict[OutputKey, list[float]] = defaultdict(list)
        for place in (place for place in self.gaps if (place.key in self.sampled) == sampled):
            key = place.key
            if isinstance(key, OutputKey) and is_layer_output(key) and key.run == 0:
                sketch = sketch_at(self._comparison.live, place)
                path = _LIST_INDEX.sub("[0]", key.path)
                if sketch.is_float and sketch.shape:
                    groups[key._replace(path=path)].append(self._error(place, bool(_LIST_INDEX.search(path))))
        return {key: statistics.median_low(errors) for key, errors in groups.items()}
