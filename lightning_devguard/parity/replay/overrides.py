"""Unsaved state that differs after a reload is a candidate. It is a cause if its live value changes a result."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from lightning_devguard.parity.record.device_names import is_device_switch, names_a_device
from lightning_devguard.parity.record.pickling import Pickled, Resolver, resolver
from lightning_devguard.parity.record.reference import Reference
from lightning_devguard.parity.record.state_copies import Uncopied, sketch_value, tensors_in
from lightning_devguard.parity.replay.target import Gap, Override, Place, Replay, Target, changes
from lightning_devguard.state import modules, tree
from lightning_devguard.state.equality import same
from lightning_devguard.state.rng import GENERATORS
from lightning_devguard.state.sketches import distance
from lightning_devguard.state.unsaved import MISSING, SHARED_PLACES, StateKey, unsaved_state

_MOST_RUNS = 80


@dataclass
class StateDiff:
    """How a copy of the live unsaved state differs from the reloaded model's.

    Attributes:
        rounded: Values that differ only by the live precision.
        unknown: Values that were too large to copy, and whose sketches are absent or do not fit the reloaded ones.
    """

    candidates: list[Override] = field(default_factory=list)
    rounded: list[Override] = field(default_factory=list)
    unknown: list[StateKey] = field(default_factory=list)


def _live_value(copy: Any, key: StateKey, resolve: Resolver, dtype: torch.dtype | None = None) -> Any:
    """A new instance of the copied value, with half-precision tensors cast to `dtype` if given."""
    if not isinstance(copy, Pickled):
        return copy
    value = copy.load(resolve, lambda t: t.to(dtype) if dtype and t.dtype in modules.HALF else t)
    if key.place == "layer" and modules.is_torchmetric(value):
        value.reset()
    return value


def _scrambled(target: Target, key: StateKey) -> Any:
    """The reloaded value with other numbers in it. Inside a run it is a copy, and may be written to."""
    value, generator = unsaved_state(target.module)[key], torch.Generator().manual_seed(0)
    for tensor in (tensors_in(value) or {}).values():
        mixed = tensor.detach().flatten().roll(1).view(tensor.shape)
        tensor.detach().copy_(
            mixed + torch.rand(mixed.shape, generator=generator) if mixed.is_floating_point() else mixed
        )
    return value


def _sketch_distance(copy: Uncopied, value: Any) -> float | None:
    """None if the sketches cannot tell."""
    live, reloaded = copy.sketches, copy.sketches and sketch_value(value)
    if not live or not reloaded or [s.shape for s in live.values()] != [s.shape for s in reloaded.values()]:
        return None
    return max(map(distance, live.values(), reloaded.values()))


def _kind_of(layer: Any) -> str:
    return next(cls.__name__ for cls in type(layer).__mro__ if not cls.__name__.startswith("FSDP"))


def _hook_names(hooks: Any) -> list[str]:
    return [] if hooks is MISSING else [getattr(hook, "__qualname__", type(hook).__name__) for hook in hooks]


def _differs(key: StateKey, copy: Any, live: Any, reloaded: Any) -> bool:
    if key.place == "layer":
        return _kind_of(live) != _kind_of(reloaded)
    if key.place == "hook":
        return _hook_names(live) != _hook_names(reloaded)
    if isinstance(copy, Pickled) and copy.lossy and reloaded is not MISSING and reloaded is not None:
        return False  # a copy that left a lock or a connection behind is of use only where the model has nothing
    return not (same(live, reloaded) or any(isinstance(leaf, GENERATORS) for _, leaf in tree.walk(live, "").leaves))


def _differs_by_device(name: str, live: Any, reloaded: Any, device: str) -> bool:
    """Whether all that differs in a value, or in a group of settings, is the device that the script has chosen."""
    if device == "cpu":
        return False
    if names_a_device(live, device) or is_device_switch(name, live):
        return str(reloaded) in ("cpu", "False")
    ours, theirs = (
        value if isinstance(value, dict) else getattr(value, "__dict__", None) for value in (live, reloaded)
    )
    if not ours or not theirs or ours.keys() != theirs.keys() or isinstance(live, torch.nn.Module):
        return False
    return all(same(ours[k], theirs[k]) or _differs_by_device(str(k), ours[k], theirs[k], device) for k in ours)


def find_differences(
    copies: Mapping[StateKey, Any], reference: Reference, target: Target, rebuilt: Mapping[StateKey, Any]
) -> StateDiff:
    """Compare `copies` with the reloaded model. `rebuilt` is its state after a replay, which has filled its caches."""
    model, diff = target.module, StateDiff()
    own, saved, resolve = unsaved_state(model), modules.saved_tensors(model), resolver(model, target.definitions)
    cast = torch.finfo(reference.dtype).eps  # what a cast of the whole model costs
    computed = max(cast, 3 * reference.precision.eps)
    for key in {**copies, **own}:
        copy, reloaded = copies.get(key, MISSING), own.get(key, MISSING)
        replaced = any(
            one.key.place == "layer" and modules.is_under(key.owner, one.key.path) for one in diff.candidates
        )
        if key.path in saved or (copy is MISSING and replaced):
            continue
        if key.place in SHARED_PLACES and (copy is MISSING or reloaded is MISSING):
            continue
        if isinstance(copy, Uncopied):
            error, once_rebuilt = (_sketch_distance(copy, value) for value in (reloaded, rebuilt.get(key)))
            if error is not None and error > max(cast, 1e-5):
                diff.candidates.append(Override(key, functools.partial(_scrambled, target, key), exact=False))
            elif error is None and key.place != "layer" and (once_rebuilt is None or once_rebuilt > computed):
                diff.unknown.append(key)
            continue
        try:
            live = _live_value(copy, key, resolve)
        except Exception:  # it cannot be rebuilt here; if it matters, the outputs will differ
            continue
        if _differs(key, copy, live, reloaded) and not _differs_by_device(key.name, live, reloaded, reference.device):
            override = Override(key, functools.partial(_live_value, copy, key, resolve, modules.float_dtype(model)))
            cache = rebuilt.get(key, reloaded)
            rounded = key.place not in ("layer", "hook") and (
                same(live, reloaded, cast) or (same(live, cache, computed) and not same(live, cache))
            )
            (diff.rounded if rounded else diff.candidates).append(override)
    return diff


@dataclass(frozen=True)
class Cause:
    """An override that is needed, the runs with and without it, and the results that differ unless that raises."""

    override: Override
    with_all: Replay
    without: Replay
    effect: dict[Place, Gap]


@dataclass(frozen=True)
class Experiment:
    """`with_all` is the run with the `fixed` and `applied` overrides: the live model, as nearly as possible."""

    fixed: list[Override]
    applied: list[Override]
    with_all: Replay
    causes: list[Cause]


def _harmless(target: Target, kept: list[Override], group: list[Override], batches: int) -> list[Override]:
    """The members of `group` that do not break a model that runs with `kept`."""
    if not group or target.run([*kept, *group], batches).error is None:
        return group
    if len(group) == 1:
        return []
    first = _harmless(target, kept, group[: len(group) // 2], batches)
    return [*first, *_harmless(target, [*kept, *first], group[len(group) // 2 :], batches)]


def _batches_that_show(base: Replay, with_all: Replay) -> int:
    """The fewest leading batches in which every result that differs does so, and an error comes."""
    first: dict[Any, int] = {}
    for place in changes(with_all, base):
        first.setdefault((place.dataloader_idx, place.key), place.batch + 1)
    failed_in = base.record.batches + 1 if base.error is not None else 0
    return max(failed_in, *first.values(), 0)


def _find_causes(target: Target, fixed: Sequence[Override], candidates: list[Override], batches: int) -> list[Cause]:
    """Take the candidates away in halves. All runs have one length, since steps may carry state to later ones."""
    with_all = target.run([*fixed, *candidates], batches)
    unsteady = {place.key for place in changes(with_all, target.run([*fixed, *candidates], batches))}
    kept, groups, causes, runs = list(candidates), [list(candidates)], list[Cause](), 0
    while groups:
        group = groups.pop()
        rest = [override for override in kept if override not in group]
        without, runs = target.run([*fixed, *rest], batches), runs + 1
        effect = {place: gap for place, gap in changes(with_all, without).items() if place.key not in unsteady}
        if not effect and without.error is None:
            kept = rest
        elif len(group) == 1 or runs > _MOST_RUNS:
            causes += [Cause(override, with_all, without, effect) for override in group]
        else:
            groups += [group[len(group) // 2 :], group[: len(group) // 2]]
    return causes


def bisect_overrides(
    target: Target, fixed: Sequence[Override], base: Replay, candidates: list[Override], batches: int
) -> Experiment:
    """Apply every candidate, and find those that matter. `base` is the run with the `fixed` overrides alone."""
    with_all = target.run([*fixed, *candidates], batches) if candidates else base
    if with_all.error is not None and base.error is None:
        candidates = _harmless(target, list(fixed), candidates, batches)
        with_all = target.run([*fixed, *candidates], batches)
    batches = 0 if with_all.error is not None else _batches_that_show(base, with_all)
    causes = _find_causes(target, fixed, candidates, batches) if batches else []
    return Experiment(list(fixed), candidates, with_all, causes)
