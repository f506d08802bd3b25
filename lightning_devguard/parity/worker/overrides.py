"""State outside `state_dict` that differs is a suspect. It is a culprit if its live value changes the result."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from lightning_devguard.parity.clone import GENERATORS, restore_module_on_exit
from lightning_devguard.parity.intercept import is_metric
from lightning_devguard.parity.serialization import Pickled
from lightning_devguard.parity.state_copies import ModelState, Resolver
from lightning_devguard.parity.worker.target import Difference, Observation, Override, Probe, difference
from lightning_devguard.state import modules, tree
from lightning_devguard.state.equality import same
from lightning_devguard.state.unsaved import Missing, StateKey, put, slots

_MOST_RUNS = 80


@contextlib.contextmanager
def overridden(model: nn.Module, transplants: Sequence[Override], seed: int = 1) -> Iterator[dict[str, bool]]:
    """Run `model` with these values, then restore it. Yields the modes to set once the user's hooks have set theirs."""
    outside = [t.slot for t in transplants if t.slot.place in ("global", "class")]
    before = slots(model) if outside else {}
    try:
        with restore_module_on_exit(model, seed):
            for transplant in transplants:
                if transplant.slot.place != "mode":
                    put(model, transplant.slot, transplant.value())
            yield {t.slot.owner: t.value() for t in transplants if t.slot.place == "mode"}
    finally:
        for slot in outside:
            put(model, slot, before.get(slot, Missing))


def _opened(
    recorded: Mapping[StateKey, Any], slot: StateKey, resolve: Resolver, dtype: torch.dtype | None = None
) -> Any:
    """The slot's live value, with half-precision tensors cast to `dtype` if given."""
    value = recorded.get(slot, Missing)
    if not isinstance(value, Pickled):
        return value
    value = value.open(resolve, lambda t: t.to(dtype) if dtype and t.dtype in modules.HALF else t)
    if slot.place == "layer" and is_metric(value):
        value.reset()
    return value


def _holds_generator(value: Any) -> bool:
    return any(isinstance(leaf, GENERATORS) for _, leaf in tree.walk(value, "").leaves)


def _is_poorer(recorded: Any, reloaded: Any) -> bool:
    """A copy that left a lock or a connection behind is of use only where the reloaded model has nothing."""
    return isinstance(recorded, Pickled) and recorded.lossy and reloaded is not Missing and reloaded is not None


def _hook_names(hooks: Any) -> list[str]:
    return [] if hooks is Missing else [getattr(hook, "__qualname__", type(hook).__name__) for hook in hooks]


def _kind_of(layer: Any) -> str:
    return next(cls.__name__ for cls in type(layer).__mro__ if not cls.__name__.startswith("FSDP"))


@dataclass(frozen=True)
class Differences:
    """`suspects` differ in substance. `minor` ones differ by rounding, or by what validation itself did to them."""

    suspects: list[Override]
    minor: list[Override]


def find_differences(model: nn.Module, state: ModelState, resolve: Resolver, base: Observation) -> Differences:
    own, saved = slots(model), modules.saved_tensors(model)
    dtype = modules.float_dtype(model)
    suspects, minor = [], []
    replaced: list[str] = []
    for slot in {**state.slots, **own}:
        if slot in state.uncopied or slot.path in saved or any(f"{slot.owner}.".startswith(p) for p in replaced):
            continue
        if slot.place in ("global", "class") and not (slot in own and slot in state.slots):
            continue
        try:
            live, reloaded = _opened(state.slots, slot, resolve), own.get(slot, Missing)
        except Exception:  # it cannot be rebuilt here; if it matters, the layers will differ
            continue
        transplant = Override(slot, functools.partial(_opened, state.slots, slot, resolve, dtype))
        if slot.place == "layer":
            if _kind_of(live) != _kind_of(reloaded):
                suspects.append(transplant)
                replaced.append(f"{slot.path}.")
        elif slot.place == "hook":
            if _hook_names(live) != _hook_names(reloaded):
                suspects.append(transplant)
        elif same(live, reloaded) or _holds_generator(live) or _is_poorer(state.slots.get(slot), reloaded):
            continue
        elif any(same(live, value, state.dtype) for value in (reloaded, base.slots_after.get(slot, reloaded))) or (
            slot in state.at_start and same(_opened(state.at_start, slot, resolve), reloaded, state.dtype)
        ):
            minor.append(transplant)
        else:
            suspects.append(transplant)
    for path, training in state.modes.items():
        if base.modes.get(path, False) != training:
            suspects.append(Override(StateKey("mode", path, "training"), functools.partial(bool, training)))
    return Differences(suspects, minor)


@dataclass(frozen=True)
class Culprit:
    """A transplant that is needed, and the run without it."""

    transplant: Override
    without: Observation
    effect: Difference


def _harmless(probe: Probe, kept: list[Override], group: list[Override]) -> list[Override]:
    """The members of `group` that do not break a model that runs with `kept`."""
    if not group or probe([*kept, *group]).error is None:
        return group
    if len(group) == 1:
        return []
    first = _harmless(probe, kept, group[: len(group) // 2])
    return [*first, *_harmless(probe, [*kept, *first], group[len(group) // 2 :])]


@dataclass(frozen=True)
class Investigation:
    """`restored` is the run with every `applied` transplant: the live model, as nearly as it can be had here."""

    applied: list[Override]
    restored: Observation
    culprits: list[Culprit]
    noise: Difference


def investigate(probe: Probe, base: Observation, suspects: list[Override]) -> Investigation:
    """Transplant every suspect, then take them away in halves to find those that matter."""
    quiet = Difference({}, [], None)
    restored = probe(suspects) if suspects else base
    if restored.error is not None and base.error is None:
        suspects = _harmless(probe, [], suspects)
        restored = probe(suspects)
    if restored.error is not None or not difference(base, restored):
        return Investigation(suspects, restored, [], quiet)
    noise = difference(probe(suspects), restored)
    kept, culprits = list(suspects), []
    groups = [list(suspects)]
    for _ in range(_MOST_RUNS):
        if not groups:
            break
        group = groups.pop()
        rest = [transplant for transplant in kept if transplant not in group]
        without = probe(rest) if rest else base
        if not (effect := difference(without, restored, noise)):
            kept = rest
        elif len(group) == 1:
            culprits.append(Culprit(group[0], without, effect))
        else:
            groups += [group[len(group) // 2 :], group[: len(group) // 2]]
    return Investigation(suspects, restored, culprits, noise)
