"""Unsaved state that differs after a reload is a candidate. It is a cause if its live value changes a result."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lightning_devguard.parity.checks.gaps import Gap, Place, ResultKey
from lightning_devguard.parity.replay.target import Override, Replay, Scope, Target, changes

_MOST_RUNS = 80


@dataclass(frozen=True)
class Cause:
    """An override that is needed, the runs with and without it, and the results that differ unless that raises."""

    override: Override
    with_all: Replay
    without: Replay
    effect: dict[Place, Gap]


@dataclass(frozen=True)
class Experiment:
    """The `fixed` and `applied` overrides together give the live model, as nearly as possible."""

    fixed: list[Override]
    applied: list[Override]
    causes: list[Cause]

    @property
    def overrides(self) -> list[Override]:
        return [*self.fixed, *self.applied]


def _halves(group: list[Override]) -> tuple[list[Override], list[Override]]:
    middle = (len(group) + 1) // 2
    return group[:middle], group[middle:]


def _harmless(target: Target, kept: list[Override], group: list[Override], scope: Scope) -> list[Override]:
    """The members of `group` that do not break a model that runs with `kept`."""
    if not group or target.plain([*kept, *group], scope).error is None:
        return group
    if len(group) == 1:
        return []
    first, second = _halves(group)
    first = _harmless(target, kept, first, scope)
    return [*first, *_harmless(target, [*kept, *first], second, scope)]


def _batches_that_show(base: Replay, with_all: Replay) -> int:
    """The fewest leading batches in which every result that differs does so, and an error comes."""
    first: dict[Any, int] = {}
    for place in changes(with_all, base):
        first.setdefault((place.dataloader_idx, place.key), place.batch + 1)
    failed_in = base.record.batches + 1 if base.error is not None else 0
    return max(failed_in, *first.values(), 0)


def _unsteady(target: Target, fixed: Sequence[Override], candidates: list[Override], scope: Scope) -> set[ResultKey]:
    """The results that differ between two equal runs.

    The search needs a run without the first half of the candidates anyway. If that changes nothing, all are steady.
    """
    with_all = target.plain([*fixed, *candidates], scope)
    if second_half := _halves(candidates)[1]:
        with_half = target.plain([*fixed, *second_half], scope)
        if with_half.error is None and not changes(with_all, with_half):
            return set()
    again = target.run([*fixed, *candidates], scope)
    return {place.key for place in changes(with_all, again)}


def _find_causes(target: Target, fixed: Sequence[Override], candidates: list[Override], scope: Scope) -> list[Cause]:
    """Take the candidates away in halves. All runs have one length, since steps may carry state to later ones."""
    with_all = target.plain([*fixed, *candidates], scope)
    unsteady = _unsteady(target, fixed, candidates, scope)
    kept = candidates
    groups = [candidates]
    causes: list[Cause] = []
    runs = 0
    while groups:
        group = groups.pop()
        rest = [override for override in kept if override not in group]
        without = target.plain([*fixed, *rest], scope)
        runs += 1
        effect = {place: gap for place, gap in changes(with_all, without).items() if place.key not in unsteady}
        if not effect and without.error is None:
            kept = rest
        elif len(group) == 1 or runs > _MOST_RUNS:
            causes += [Cause(override, with_all, without, effect) for override in group]
        else:
            groups += reversed(_halves(group))
    return causes


def bisect_overrides(target: Target, fixed: Sequence[Override], candidates: list[Override], scope: Scope) -> Experiment:
    """Apply every candidate beside the `fixed` overrides, and find those that matter."""
    if not candidates:
        return Experiment(list(fixed), [], [])
    base = target.plain(fixed, scope)
    if base.error is None:
        candidates = _harmless(target, list(fixed), candidates, scope)
    with_all = target.plain([*fixed, *candidates], scope)
    batches = _batches_that_show(base, with_all) if with_all.error is None else 0
    causes = _find_causes(target, fixed, candidates, scope.at_most(batches)) if batches else []
    return Experiment(list(fixed), candidates, causes)
