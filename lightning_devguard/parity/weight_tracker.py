"""Follow the live weights through a validation and up to the save, to tell which of them were validated."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lightning_devguard.parity.reference import LiveWeights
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


class WeightTracker:
    """Its methods are called in the order in which they stand. No process holds a `sharded` model's whole weights."""

    def __init__(self, model: nn.Module, *, sharded: bool) -> None:
        self._model, self._sharded = model, sharded
        self._before: WeightSnapshot | None = None
        self._at_start: WeightSnapshot | None = None
        self._changed: WeightSnapshot | None = None  # the tensors that the steps changed, once they have all run
        self._swapped: dict[str, Tensor] = {}
        self._look_after_steps = True

    def _tensors(self) -> dict[str, Tensor]:
        return {} if self._sharded else modules.saved_tensors(self._model)

    def before_validation(self, *, may_swap: bool) -> None:
        self.forget_validation()
        self._before = WeightSnapshot(self._tensors()) if may_swap else None

    def at_first_step(self, *, will_be_saved: bool) -> int:
        """Return the number of tensors."""
        self._at_start = WeightSnapshot(self._tensors(), exact=will_be_saved)
        return len(self._at_start.keys)

    def after_last_step(self, *, will_be_saved: bool) -> None:
        if self._at_start is None or not will_be_saved:
            return
        self._at_start.wait()
        tensors = self._tensors() if self._look_after_steps else {}
        keys = self._at_start.changed_keys(WeightSnapshot(tensors)) if tensors else []
        self._changed = WeightSnapshot({key: tensors[key] for key in keys}, exact=True)
        self._changed.wait()

    def after_validation(self) -> None:
        before, during, self._before, self._swapped = self._before, self._at_start, None, {}
        if before is not None and during is not None and before.changed_keys(during):
            keys = swapped_keys(before, during, WeightSnapshot(self._tensors()))
            self._swapped = {key: values[:_SWAP_SAMPLE].clone() for key, values in during.values(keys).items()}

    def at_save(self, checkpoint: Mapping[str, Any]) -> tuple[WeightSnapshot, Callable[[], LiveWeights]]:
        """The snapshot to wait for before training goes on, and a function that hashes on whichever thread calls it."""
        in_file = modules.state_dict_tensors(checkpoint["state_dict"])
        live = in_file if self._sharded else self._tensors()
        saved, set_aside = WeightSnapshot(live, exact=True), _set_aside(checkpoint, live, in_file)
        at_start, changed, swapped, sharded = self._at_start, self._changed, self._swapped, self._sharded
        if at_start is not None and changed is not None:
            # Few validations change weights. One that starts to counts as "not validated" once, and is then followed.
            self._look_after_steps = bool(at_start.changed_keys(saved))

        def hashed() -> LiveWeights:
            checksums = saved.checksums()
            if at_start is None or changed is None:
                return LiveWeights(checksums, None, swapped, {}, set_aside)
            copies = at_start.values(changed.keys, whole=True)
            fit = sum(copy.nbytes for copy in copies.values()) <= CHANGED_WEIGHT_BYTES
            first = {key: copies.get(key) if fit else None for key in changed.keys}
            validated = checksums if sharded else at_start.checksums() | changed.checksums()
            return LiveWeights(checksums, validated, swapped, first, set_aside)

        return saved, hashed

    def forget_validation(self) -> None:
        self._at_start = self._changed = None
