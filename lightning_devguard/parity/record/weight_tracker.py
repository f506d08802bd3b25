"""Follow the live weights through a validation and up to the save, to tell which of them were validated."""

import functools
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lightning_devguard.parity.record.reference import PASSED_IN_BYTES, LiveWeights
from lightning_devguard.state import modules, tree
from lightning_devguard.state.checksums import TensorChecksum, WeightSnapshot, swapped_keys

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
    """Those of `keys` whose tensors still have their first values."""
    before = first.checksums()
    after = now.checksums()
    known = [key for key in keys if key in before]
    same = {key for key in known if before[key] == after[key]}
    # The checksum of a tensor that has been cast says nothing, so its samples are compared.
    cast = [key for key in known if before[key].dtype != after[key].dtype]
    old = first.values(cast)
    new = now.values(cast)
    return frozenset(same | {key for key in old.keys() & new if torch.equal(old[key].to(new[key].dtype), new[key])})


@dataclass(frozen=True)
class _Validated:
    """The weights as a validation's first step found them, and those that its steps changed, as they left them."""

    at_start: WeightSnapshot
    changed: WeightSnapshot

    def checksums(self) -> dict[str, TensorChecksum]:
        return self.at_start.checksums() | self.changed.checksums()

    def before_changes(self) -> dict[str, Tensor | None]:
        """The first values of the changed tensors, or None for those that are too large to keep."""
        copies = self.at_start.values(self.changed.keys, whole=True)
        if sum(copy.nbytes for copy in copies.values()) > CHANGED_WEIGHT_BYTES:
            copies = {}
        return {key: copies.get(key) for key in self.changed.keys}


class WeightTracker:
    """Its methods are called in the order in which they stand. No process holds a `sharded` model's whole weights."""

    def __init__(self, model: nn.Module, *, sharded: bool) -> None:
        self._model = model
        self._sharded = sharded
        self._untrained: WeightSnapshot | None = None
        self._before_hooks: WeightSnapshot | None = None
        self._at_start: WeightSnapshot | None = None
        self._validated: _Validated | None = None
        self._swapped: dict[str, Tensor] = {}
        self._left_out: dict[str, Tensor] = {}
        self._steps_may_change_weights = True

    def _tensors(self) -> dict[str, Tensor]:
        return {} if self._sharded else modules.saved_tensors(self._model)

    def snapshot(self) -> WeightSnapshot:
        snapshot = WeightSnapshot(self._tensors(), exact=True)
        snapshot.wait()
        return snapshot

    def before_training(self) -> None:
        """Call this if the constructor is passed weights, which a checkpoint may leave out."""
        self._untrained = self.snapshot()

    def before_validation(self, *, may_swap: bool) -> None:
        self.forget_validation()
        self._before_hooks = WeightSnapshot(self._tensors()) if may_swap else None
        self._swapped = {}

    def at_first_step(self, *, may_be_saved: bool) -> WeightSnapshot:
        self._at_start = WeightSnapshot(self._tensors(), exact=may_be_saved)
        return self._at_start

    def after_last_step(self) -> None:
        """For a validation whose weights may be saved."""
        if self._at_start is None:
            return
        self._at_start.wait()
        tensors = self._tensors() if self._steps_may_change_weights else {}
        keys = self._at_start.changed_keys(WeightSnapshot(tensors)) if tensors else []
        changed = WeightSnapshot({key: tensors[key] for key in keys}, exact=True)
        changed.wait()
        self._validated = _Validated(self._at_start, changed)

    def after_validation(self) -> None:
        before = self._before_hooks
        during = self._at_start
        self._before_hooks = None
        if before is not None and during is not None and before.changed_keys(during):
            # In place, since a file that an end hook has saved refers to this dict already.
            self._swapped |= _samples(during, swapped_keys(before, during, WeightSnapshot(self._tensors())))

    def left_out_of(self, in_file: Collection[str]) -> dict[str, Tensor]:
        """On the host, the tensors that a checkpoint lacks and the constructor may have been passed, if they fit.

        They are copied once for a run, since only those that never change are used.
        """
        if self._untrained is None:
            return {}
        lacking = {key: tensor for key, tensor in self._tensors().items() if key not in in_file}
        if sum(tensor.nbytes for tensor in lacking.values()) > PASSED_IN_BYTES:
            return {}
        if lacking.keys() != self._left_out.keys():
            self._left_out = {key: tensor.detach().cpu() for key, tensor in lacking.items()}
        return self._left_out

    def _passed_in(self, saved: WeightSnapshot, in_file: Collection[str]) -> frozenset[str]:
        left_out = [key for key in saved.keys if key not in in_file]
        return _unchanged(left_out, self._untrained, saved) if left_out and self._untrained else frozenset()

    def at_save(self, checkpoint: Mapping[str, Any]) -> tuple[WeightSnapshot, Callable[[], LiveWeights]]:
        """The snapshot to wait for before training goes on, and a function that hashes on whichever thread calls it."""
        in_file = modules.state_dict_tensors(checkpoint["state_dict"])
        keys = set(in_file)
        live = in_file if self._sharded else self._tensors()
        saved = WeightSnapshot(live, exact=True)
        set_aside = _set_aside(checkpoint, live, in_file)
        validated = self._validated
        swapped = self._swapped
        if validated is not None:
            # Few validations change weights, so the look after their steps is dropped until one seems to have done so.
            self._steps_may_change_weights = bool(validated.at_start.changed_keys(saved))

        @functools.cache
        def hashed() -> LiveWeights:
            checksums = saved.checksums()
            passed_in = self._passed_in(saved, keys)
            if validated is None:
                return LiveWeights(checksums, None, swapped, {}, set_aside, passed_in)
            in_validation = checksums if self._sharded else validated.checksums()
            return LiveWeights(checksums, in_validation, swapped, validated.before_changes(), set_aside, passed_in)

        return saved, hashed

    def as_loaded(self, loaded: WeightSnapshot, in_file: Collection[str]) -> LiveWeights:
        """In place of `at_save`, for a model that had `loaded` a checkpoint before the evaluation."""
        during = self._at_start or loaded
        swapped = _samples(during, loaded.changed_keys(during))
        passed_in = self._passed_in(loaded, in_file)
        return LiveWeights(loaded.checksums(), during.checksums(), swapped, passed_in=passed_in, from_file=True)

    def forget_validation(self) -> None:
        self._at_start = None
        self._validated = None
