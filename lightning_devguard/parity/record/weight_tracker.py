"""Follow the live weights through a validation and up to the save, to tell which of them were validated."""

import functools
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lightning_devguard.parity.record.reference import LiveWeights
from lightning_devguard.state import modules, tree
from lightning_devguard.state.checksums import WeightSnapshot, swapped_keys

CHANGED_WEIGHT_BYTES = 2_000_000
_SWAP_SAMPLE = 256


def _set_aside(checkpoint: Mapping[str, Any], live: Mapping[str, Tensor], in_file: Mapping[str, Tensor]) -> bool:
    """Whether `state_dict` holds other weights on purpose, such as an average, and the live ones lie elsewhere."""

    def addresses(tensors: Iterable[Tensor]) -> set[int]:
        return {tensor.data_ptr() for tensor in tensors if tensor.layout is torch.strided}

    parameters = addresses(tensor for tensor in live.values() if type(tensor) is nn.Parameter)
    if parameters <= addresses(in_file.values()):
        return False
    others = (value for key, value in checkpoint.items() if key not in ("state_dict", "optimizer_states"))
    held = (tree.tensors(value, "", budget=tree.BUDGET + 2 * len(live)) for value in others)
    return any(parameters <= addresses(tensor for _, tensor in tensors) for tensors in held)


def _samples(snapshot: WeightSnapshot, keys: Collection[str]) -> dict[str, Tensor]:
    return {key: values[:_SWAP_SAMPLE].clone() for key, values in snapshot.values(keys).items()}


def _unchanged(keys: Iterable[str], first: WeightSnapshot, now: WeightSnapshot) -> frozenset[str]:
    """Those tensors that have their first values. Of one that has been cast since, only a sample can tell."""
    before, after = first.checksums(), now.checksums()
    known = [key for key in keys if key in before]
    cast = [key for key in known if before[key].dtype != after[key].dtype]
    old, new = first.values(cast), now.values(cast)
    alike = {key for key in old if key in new and torch.equal(old[key].to(new[key].dtype), new[key])}
    return frozenset(key for key in known if before[key] == after[key] or key in alike)


class WeightTracker:
    """Its methods are called in the order in which they stand. No process holds a `sharded` model's whole weights."""

    def __init__(self, model: nn.Module, *, sharded: bool) -> None:
        self._model, self._sharded = model, sharded
        self._untrained: WeightSnapshot | None = None
        self._before: WeightSnapshot | None = None
        self._at_start: WeightSnapshot | None = None
        self._changed: WeightSnapshot | None = None  # the tensors that the steps changed, once they have all run
        self._swapped: dict[str, Tensor] = {}
        self._look_after_steps = True

    def _tensors(self) -> dict[str, Tensor]:
        return {} if self._sharded else modules.saved_tensors(self._model)

    def snapshot(self) -> WeightSnapshot:
        (snapshot := WeightSnapshot(self._tensors(), exact=True)).wait()
        return snapshot

    def before_training(self) -> None:
        """Call this if the constructor is passed weights, which a checkpoint may leave out."""
        self._untrained = self.snapshot()

    def before_validation(self, *, may_swap: bool) -> None:
        self.forget_validation()
        self._before, self._swapped = WeightSnapshot(self._tensors()) if may_swap else None, {}

    def at_first_step(self, *, may_be_saved: bool) -> int:
        """Return the number of tensors."""
        self._at_start = WeightSnapshot(self._tensors(), exact=may_be_saved)
        return len(self._at_start.keys)

    def after_last_step(self, *, may_be_saved: bool) -> None:
        if self._at_start is None or not may_be_saved:
            return
        self._at_start.wait()
        tensors = self._tensors() if self._look_after_steps else {}
        keys = self._at_start.changed_keys(WeightSnapshot(tensors)) if tensors else []
        self._changed = WeightSnapshot({key: tensors[key] for key in keys}, exact=True)
        self._changed.wait()

    def after_validation(self) -> None:
        """`_swapped` is filled in place, since a file that an end hook has saved refers to it already."""
        before, during, self._before = self._before, self._at_start, None
        if before is not None and during is not None and before.changed_keys(during):
            self._swapped |= _samples(during, swapped_keys(before, during, WeightSnapshot(self._tensors())))

    def left_out_of(self, keys: Collection[str]) -> dict[str, Tensor]:
        """The tensors that may have been passed to the constructor, and that are not among a checkpoint's `keys`."""
        tensors = {} if self._untrained is None else self._tensors()
        return {key: tensor.detach() for key, tensor in tensors.items() if key not in keys}

    def _passed_in(self, saved: WeightSnapshot, in_file: Collection[str]) -> frozenset[str]:
        left_out = [key for key in saved.keys if key not in in_file]
        return _unchanged(left_out, self._untrained, saved) if left_out and self._untrained else frozenset()

    def at_save(self, checkpoint: Mapping[str, Any]) -> tuple[WeightSnapshot, Callable[[], LiveWeights]]:
        """The snapshot to wait for before training goes on, and a function that hashes on whichever thread calls it."""
        in_file = modules.state_dict_tensors(checkpoint["state_dict"])
        live, keys = in_file if self._sharded else self._tensors(), set(in_file)
        saved, set_aside = WeightSnapshot(live, exact=True), _set_aside(checkpoint, live, in_file)
        at_start, changed, swapped, sharded = self._at_start, self._changed, self._swapped, self._sharded
        if at_start is not None and changed is not None:
            # Few validations change weights. One that starts to counts as "not validated" once, and is then followed.
            self._look_after_steps = bool(at_start.changed_keys(saved))

        @functools.cache
        def hashed() -> LiveWeights:
            checksums, passed_in = saved.checksums(), self._passed_in(saved, keys)
            if at_start is None or changed is None:
                return LiveWeights(checksums, None, swapped, {}, set_aside, passed_in)
            copies = at_start.values(changed.keys, whole=True)
            fit = sum(copy.nbytes for copy in copies.values()) <= CHANGED_WEIGHT_BYTES
            first = {key: copies.get(key) if fit else None for key in changed.keys}
            validated = checksums if sharded else at_start.checksums() | changed.checksums()
            return LiveWeights(checksums, validated, swapped, first, set_aside, passed_in)

        return saved, hashed

    def as_loaded(self, loaded: WeightSnapshot, in_file: Collection[str]) -> LiveWeights:
        """In place of `at_save`, for a model that had `loaded` a checkpoint before the evaluation."""
        during = self._at_start or loaded
        swapped, passed_in = _samples(during, loaded.changed_keys(during)), self._passed_in(loaded, in_file)
        return LiveWeights(loaded.checksums(), during.checksums(), swapped, passed_in=passed_in, from_file=True)

    def forget_validation(self) -> None:
        self._at_start = self._changed = None
