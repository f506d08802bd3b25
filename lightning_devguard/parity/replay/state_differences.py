"""Compare the copies of the live model's unsaved state with the reloaded model's own. This runs no model."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from lightning_devguard.parity.checks.limits import MARGIN, UNCHANGED
from lightning_devguard.parity.record.device_names import is_device_switch, names_a_device
from lightning_devguard.parity.record.pickling import Pickled, Resolver, resolver
from lightning_devguard.parity.record.reference import Reference
from lightning_devguard.parity.record.state_copies import Uncopied, sketch_value, tensors_in
from lightning_devguard.parity.replay.target import Override, Target
from lightning_devguard.state import modules, tree
from lightning_devguard.state.equality import same
from lightning_devguard.state.rng import GENERATORS
from lightning_devguard.state.scramble import scramble
from lightning_devguard.state.sketches import distance
from lightning_devguard.state.unsaved import MISSING, SHARED_PLACES, StateKey, unsaved_state

# The places that hold code and no value.
_CODE_PLACES = ("layer", "hook")


@dataclass(frozen=True)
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
    value = copy.load(resolve, lambda tensor: tensor.to(dtype) if dtype and tensor.dtype in modules.HALF else tensor)
    if key.place == "layer" and modules.is_torchmetric(value):
        value.reset()
    return value


def _scrambled(model: nn.Module, key: StateKey) -> Any:
    """The reloaded value with other numbers in it. Inside a run it is a copy, and may be written to."""
    value = unsaved_state(model)[key]
    for tensor in (tensors_in(value) or {}).values():
        scramble(tensor)
    return value


def _sketch_distance(copy: Uncopied, value: Any) -> float | None:
    """None if the sketches cannot tell."""
    reloaded = copy.sketches and sketch_value(value)
    if not copy.sketches or not reloaded:
        return None
    if [sketch.shape for sketch in copy.sketches.values()] != [sketch.shape for sketch in reloaded.values()]:
        return None
    return max(map(distance, copy.sketches.values(), reloaded.values()))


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


def _settings(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, dict):
        return value
    return {} if isinstance(value, nn.Module) else getattr(value, "__dict__", {})


def _differs_by_device(name: str, live: Any, reloaded: Any, device: str) -> bool:
    """Whether all that differs in a value, or in a group of settings, is the device that the script has chosen."""
    if device == "cpu":
        return False
    if names_a_device(live, device) or is_device_switch(name, live):
        return str(reloaded) in ("cpu", "False")
    ours = _settings(live)
    theirs = _settings(reloaded)
    if not ours or ours.keys() != theirs.keys():
        return False
    return all(same(ours[k], theirs[k]) or _differs_by_device(str(k), ours[k], theirs[k], device) for k in ours)


class _Comparison:
    def __init__(self, reference: Reference, target: Target, after_replay: Mapping[StateKey, Any]) -> None:
        self.diff = StateDiff()
        self.own = unsaved_state(target.module)
        self._model = target.module
        self._saved = modules.saved_tensors(target.module)
        self._resolve = resolver(target.module, target.definitions)
        self._after_replay = after_replay
        self._device = reference.device
        # What a cast of the whole model costs a value, and what computing it in the live precision does.
        self._cast_error = torch.finfo(reference.dtype).eps
        self._computed_error = max(self._cast_error, MARGIN * reference.precision.eps)

    def _is_beside_the_point(self, key: StateKey, copy: Any) -> bool:
        if key.path in self._saved:
            return True
        if copy is not MISSING:
            return key.place in SHARED_PLACES and key not in self.own
        # Nothing was lost where only the reloaded model has a value, as after a library's upgrade.
        replaced = (one.key.path for one in self.diff.candidates if one.key.place == "layer")
        return key.place not in _CODE_PLACES or any(modules.is_under(key.owner, path) for path in replaced)

    def _add_uncopied(self, key: StateKey, copy: Uncopied) -> None:
        error = _sketch_distance(copy, self.own.get(key))
        if error is not None:
            if error > max(self._cast_error, UNCHANGED):
                self.diff.candidates.append(Override(key, functools.partial(_scrambled, self._model, key), exact=False))
        elif key.place != "layer":
            error = _sketch_distance(copy, self._after_replay.get(key))
            if error is None or error > self._computed_error:
                self.diff.unknown.append(key)

    def _is_only_rounded(self, key: StateKey, live: Any, reloaded: Any) -> bool:
        if key.place in _CODE_PLACES:
            return False
        cache = self._after_replay.get(key, reloaded)
        is_rounded_cache = same(live, cache, self._computed_error) and not same(live, cache)
        return is_rounded_cache or same(live, reloaded, self._cast_error)

    def _add_copied(self, key: StateKey, copy: Any) -> None:
        try:
            live = _live_value(copy, key, self._resolve)
        except Exception:  # it cannot be rebuilt here; if it matters, the outputs will differ
            return
        reloaded = self.own.get(key, MISSING)
        if not _differs(key, copy, live, reloaded) or _differs_by_device(key.name, live, reloaded, self._device):
            return
        value = functools.partial(_live_value, copy, key, self._resolve, modules.float_dtype(self._model))
        found = self.diff.rounded if self._is_only_rounded(key, live, reloaded) else self.diff.candidates
        found.append(Override(key, value))

    def add(self, key: StateKey, copy: Any) -> None:
        if self._is_beside_the_point(key, copy):
            return
        if isinstance(copy, Uncopied):
            self._add_uncopied(key, copy)
        else:
            self._add_copied(key, copy)


def find_differences(
    copies: Mapping[StateKey, Any], reference: Reference, target: Target, after_replay: Mapping[StateKey, Any]
) -> StateDiff:
    """Compare `copies` with the reloaded model. `after_replay` is its state once a replay has filled its caches."""
    comparison = _Comparison(reference, target, after_replay)
    for key in {**copies, **comparison.own}:
        comparison.add(key, copies.get(key, MISSING))
    return comparison.diff
