"""Choose how much to replay, from what one row costs: whole batches, a few rows, or nothing.

The choices form a ladder: 1, 2, 4... rows of each dataloader's first batch, then 1, 2, 4... batches, then all that were
recorded. The live run kept its results for just these. A check stands on the highest rung that fits its budget.
"""

import contextlib
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from lightning_devguard.findings import Finding, format_count, format_error
from lightning_devguard.parity.protocol import Budget
from lightning_devguard.parity.record.eval_record import EvalRecord, StepRecord
from lightning_devguard.parity.record.intercept import every_output
from lightning_devguard.parity.record.memory import copy_bytes, is_out_of_memory
from lightning_devguard.parity.replay.cost import Cost, exiting_above
from lightning_devguard.parity.replay.target import Override, Replay, Scope, Target

# The shares of the budget for one pass. The rest is for the trials, and for runs that follow a difference.
# Naming a lost value takes three passes or more.
_CPU_SHARE = 0.3
_MEMORY_SHARE = 0.7
# Memory that a step reuses from the heap is not measured, so a trial vouches only for this many times its rows.
_MOST_GROWTH = 64
# A further trial is at most this many times the last one, and at most this part of the pass that it is to confirm.
_TRIAL_GROWTH = 8
_TRIAL_PART = 1 / 4
# The first trial is given up after this many times the budget's seconds.
_PATIENCE = 2
# A whole batch that no smaller trial vouches for is given up at this many times the budget's memory.
_MEMORY_PATIENCE = 1.5
_MOST_FEW_ROWS = 8
_REPLAY_ANYWAY = "pass parity_batches=1 to replay a batch however long it takes, with up to half of the free memory."


@dataclass(frozen=True)
class Plan:
    """What a check replays.

    Attributes:
        scope: That of its one pass.
        few_rows: How many rows a side experiment can afford to run four times. 0 if the steps do not run on a few.
    """

    scope: Scope
    few_rows: int = 0

    @property
    def small_scope(self) -> Scope:
        """For an experiment that any sample can decide."""
        return Scope(rows=self.few_rows) if self.few_rows else self.scope.at_most(1)


@dataclass(frozen=True)
class StateAlone:
    """Nothing is replayed."""

    reason: str
    fix: str = ""


@dataclass(frozen=True)
class Rung:
    """One choice. `rows` counts those of a dataloader's largest step, and `total_rows` those of all its steps."""

    scope: Scope
    rows: int
    total_rows: int


@dataclass(frozen=True)
class Trial:
    rung: Rung
    cost: Cost


class _OutOfTime(Exception):
    pass


def _powers_of_two(below: int) -> list[int]:
    return [1 << power for power in range(max(below - 1, 0).bit_length())]


def _first_steps(live: EvalRecord) -> list[StepRecord]:
    return [steps[0] for steps in live.steps if steps]


def batch_rows(live: EvalRecord) -> int:
    """The number of rows in the largest of the dataloaders' first batches."""
    return max((step.size for step in _first_steps(live)), default=0)


def ladder(live: EvalRecord, budget: Budget, *, by_time: bool) -> list[Rung]:
    """The choices, the cheapest first. Unless `by_time`, the user has chosen the number of batches."""
    size = max(batch_rows(live), 1)
    rungs = [
        Rung(Scope(rows=rows), rows, rows)
        for rows in _powers_of_two(size)
        if all(rows in step.leading or step.size <= rows for step in _first_steps(live))
    ]
    if budget.depth == "rows":
        return rungs if size > 1 else [Rung(Scope(), size, size)]
    counts = [*_powers_of_two(live.batches), live.batches] if by_time else sorted({1, live.batches})
    return rungs + [Rung(Scope(batches), size, size * batches) for batches in counts]


def _seconds(cost: Cost) -> float:
    """What a run counts against the budget. Waiting counts for less than computing, since it slows no training."""
    return max(cost.cpu_s / _CPU_SHARE, cost.wall_s)


def highest_rung(rungs: Sequence[Rung], trial: Trial, budget: Budget) -> Rung:
    """The highest that fits, if costs grow in proportion to the rows. The trial's own has been paid for."""

    def fits(rung: Rung) -> bool:
        growth = rung.rows / trial.rung.rows
        seconds = _seconds(trial.cost) * rung.total_rows / trial.rung.total_rows
        has_memory = growth <= 1 or trial.cost.peak_bytes * growth <= _MEMORY_SHARE * budget.memory_bytes
        return has_memory and growth <= _MOST_GROWTH and seconds <= budget.seconds

    higher = [rung for rung in rungs if rung.total_rows > trial.rung.total_rows and fits(rung)]
    return higher[-1] if higher else trial.rung


def _is_quick(trial: Trial, budget: Budget) -> bool:
    """Whether fixed costs may make up most of it, so that a larger run is cheaper than it predicts."""
    return _seconds(trial.cost) < _TRIAL_PART * budget.seconds


def next_trial(rungs: Sequence[Rung], trial: Trial, budget: Budget) -> Rung | None:
    """A small run that may show that more fits than `trial` predicts. None if there is no need or no time."""
    chosen = highest_rung(rungs, trial, budget)
    if chosen == rungs[-1] or not _is_quick(trial, budget):
        return None
    most = min(_TRIAL_GROWTH * trial.rung.total_rows, _TRIAL_PART * chosen.total_rows)
    between = [rung for rung in rungs if trial.rung.total_rows < rung.total_rows <= most]
    return between[-1] if between else None


def few_rows(rungs: Sequence[Rung], trial: Trial, budget: Budget) -> int:
    """The most rows, up to eight, of which four runs cost no more than one pass may."""
    affordable = min(_MOST_FEW_ROWS, trial.rung.rows)
    seconds_per_row = _seconds(trial.cost) / trial.rung.total_rows
    while affordable > 1 and 4 * affordable * seconds_per_row > budget.seconds:
        affordable //= 2
    return affordable if rungs[0].scope.rows else 0


class _Planner:
    """`fixed` is in every run. `live_state` gives the values without which the reloaded model may not run at all."""

    def __init__(
        self, target: Target, budget: Budget, fixed: Sequence[Override], live_state: Callable[[], Sequence[Override]]
    ) -> None:
        self._target = target
        self._budget = budget
        self._overrides = list(fixed)
        self._live_state = live_state

    def _run_with_deadline(self, overrides: Sequence[Override], rung: Rung) -> Replay:
        deadline = time.process_time() + _PATIENCE * self._budget.seconds

        def stop_if_late(*call: Any) -> None:
            if time.process_time() > deadline:
                raise _OutOfTime

        memory_limit: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
        if rung.scope.rows is None and rung.rows > 1:  # the check is then repeated without whole batches
            most_bytes = copy_bytes(self._target.module) + _MEMORY_PATIENCE * self._budget.memory_bytes
            memory_limit = exiting_above(most_bytes)
        with every_output(stop_if_late), memory_limit:
            return self._target.plain(overrides, rung.scope)

    def _try(self, rung: Rung) -> Replay:
        replay = self._run_with_deadline(self._overrides, rung)
        if replay.error is None or _is_over_budget(replay.error) or not self._live_state():
            return replay
        with_live_state = [*self._overrides, *self._live_state()]
        replay = self._run_with_deadline(with_live_state, rung)
        if replay.error is None:
            self._overrides = with_live_state
        return replay

    def _first_trial(self, rungs: Sequence[Rung]) -> Trial | StateAlone | None:
        """One row, or two, which BatchNorm may need, or else a whole batch. None if the steps raise on each."""
        whole = [rung for rung in rungs if rung.scope.rows is None]
        error: Exception | None = None
        for rung in dict.fromkeys([*(rung for rung in rungs[:2] if rung.scope.rows), *whole[:1]]):
            replay = self._try(rung)
            if replay.error is None:
                return Trial(rung, replay.cost)
            error = replay.error
            if _is_over_budget(error):
                return _too_much(rung, error, self._budget)
        if whole or error is None:
            return None
        reason = f"a whole batch is too large, and a few of its samples do not run ({format_error(error)})"
        return StateAlone(reason, _REPLAY_ANYWAY)

    def _refined(self, rungs: Sequence[Rung], trial: Trial) -> Trial:
        if highest_rung(rungs, trial, self._budget) != rungs[-1] and _is_quick(trial, self._budget):
            # The very first step also imports modules and prepares kernels.
            trial = Trial(trial.rung, self._target.run(self._overrides, trial.rung.scope).cost)
        while (rung := next_trial(rungs, trial, self._budget)) is not None:
            replay = self._target.plain(self._overrides, rung.scope)
            if replay.error is not None:
                break
            trial = Trial(rung, replay.cost)
        return trial

    def plan(self, rungs: Sequence[Rung]) -> Plan | StateAlone:
        first = self._first_trial(rungs)
        if not isinstance(first, Trial):
            return first or Plan(Scope())
        trial = self._refined(rungs, first)
        chosen = highest_rung(rungs, trial, self._budget)
        replay = self._target.plain(self._overrides, chosen.scope)  # this is the check's pass
        if replay.error is None:
            trial = Trial(chosen, replay.cost)
        elif chosen.scope.rows or is_out_of_memory(replay.error):
            chosen = trial.rung
        return Plan(chosen.scope, few_rows(rungs[rungs.index(first.rung) :], trial, self._budget))


def _is_over_budget(error: Exception) -> bool:
    return isinstance(error, _OutOfTime) or is_out_of_memory(error)


def _too_much(rung: Rung, error: Exception, budget: Budget) -> StateAlone:
    subject = format_count(rung.scope.rows, "sample") if rung.scope.rows else "one batch"
    if isinstance(error, _OutOfTime):
        reason = f"replaying {subject} takes the CPU over {_PATIENCE * budget.seconds:.2g} s"
        return StateAlone(reason, _REPLAY_ANYWAY)
    return StateAlone(f"there is not enough memory to replay {subject}")


def make_plan(
    live: EvalRecord,
    target: Target,
    budget: Budget,
    *,
    by_time: bool,
    fixed: Sequence[Override],
    live_state: Callable[[], Sequence[Override]],
) -> Plan | StateAlone:
    """Measure, choose, and make the chosen pass, which `target.plain` then remembers.

    Args:
        live: The recorded steps.
        target: The reloaded model.
        budget: The time and memory to aim at.
        by_time: False if the user has chosen the number of batches. Then only memory can cut the replay.
        fixed: The overrides of the check's pass.
        live_state: Gives the unsaved values that differ, in case the reloaded model raises without them.
    """
    rungs = ladder(live, budget, by_time=by_time)
    if budget.depth == "state" or not rungs:
        return StateAlone("an earlier replay ran out of time or memory")
    if not by_time and budget.depth == "batches":
        budget = Budget(math.inf, budget.memory_bytes)
    return _Planner(target, budget, fixed, live_state).plan(rungs)


def coverage_note(live: EvalRecord, scope: Scope, stage: str) -> list[Finding]:
    """Say so if not even one batch was replayed whole."""
    if scope.rows is None:
        return []
    message = (
        f"Only the first {scope.rows:,} of the {batch_rows(live):,} samples in the first {stage} batch "
        "were replayed, to save time and memory. The curves are of those samples. Your own metrics have no live "
        "value on them, since the live step computed them over the whole batch."
    )
    return [Finding("note", "coverage", f"{stage}_step", message)]
