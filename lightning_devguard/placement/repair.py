"""What `on_mismatch="repair"` does to batches and to the model."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lightning_devguard.findings import Finding
from lightning_devguard.placement.batch import BatchRules, walk_batch
from lightning_devguard.placement.explain.diagnose import is_frozen
from lightning_devguard.placement.explain.messages import MOVE_BATCH
from lightning_devguard.placement.model import (
    UnregisteredValue,
    holds_only_metrics,
    label,
    register_advice,
    unregistered_values,
)
from lightning_devguard.state.tree import is_ignored, replace


def frozen_parts(batch: Any, *, moving: bool) -> list[str]:
    """The paths of frozen dataclasses, on which Lightning raises. When `moving`, one with its own `.to` is fine."""
    frozen = [(path, node) for path, node in walk_batch(batch).containers if is_frozen(node)]
    return [path for path, node in frozen if not (moving and hasattr(node, "to"))]


def frozen_warning(path: str, dataloader_name: str) -> Finding:
    """The warning that the guard, not Lightning, moves this batch."""
    what = "a frozen dataclass, which Lightning refuses; the guard moves a copy of it"
    message = f"{path} from {dataloader_name} is {what}."
    return Finding("warning", "repaired-frozen", path, message, "remove frozen=True, or use a NamedTuple.")


def cast_floats(batch: Any, dtype: torch.dtype) -> Any:
    """Cast a batch as a "-true" precision does, for containers that Lightning refuses."""
    floats = [leaf for _, leaf in walk_batch(batch).leaves if isinstance(leaf, Tensor) and leaf.is_floating_point()]
    return replace(batch, [(tensor, tensor.to(dtype)) for tensor in floats])


def repair_batch(batch: Any, rules: BatchRules, dataloader_name: str, *, cast_all: bool) -> tuple[Any, list[Finding]]:
    """A copy of `batch` with its tensors on the model's device and float64 cast, and what was done.

    With `cast_all`, other floats are cast too, as a "-true" precision does wherever Lightning reaches.
    """
    placement, changes, findings = rules.placement, [], []
    for path, original, wrong_device, wrong_dtype in rules.mismatches(walk_batch(batch)):
        tensor = original
        subject = f"{path} from {dataloader_name}"
        if wrong_dtype and (cast_all or tensor.dtype == torch.float64):
            message = f"{subject} is {label(tensor.dtype)}; the guard casts it to {label(placement.dtype)}."
            fix = f"call .to({placement.dtype}) on it in the dataset, or keep its digits with ignore=[{path!r}]."
            findings.append(Finding("warning", "repaired-dtype", path, message, fix))
            tensor = tensor.to(placement.dtype)
        if wrong_device:
            message = f"{subject} is {label(tensor.device)}; the guard moves it to {placement.device}."
            findings.append(Finding("warning", "repaired-device", path, message, f"{MOVE_BATCH}."))
            tensor = tensor.to(placement.device)
        if tensor is not original:
            changes.append((original, tensor))
    return (replace(batch, changes) if changes else batch), findings


class ModelRepair:
    """Moves plain tensors and unregistered metrics to the model's device, and back when the Trainer is done."""

    def __init__(self, model: nn.Module, ignore: tuple[str, ...]) -> None:
        self._model, self._ignore = model, ignore
        self._came_from: dict[str, torch.device] = {}

    def move(self, device: torch.device) -> Iterator[Finding]:
        """Move them. Unregistered layers and parameters stay: moving them would hide that they are never trained."""
        moves = []
        for item in unregistered_values(self._model):
            place = _movable_from(item.value)
            if place is not None and place != device and not is_ignored(item.path, self._ignore):
                self._came_from.setdefault(item.path, place)
                moves.append((item, device))
                fix = "keep it in an nn.ModuleDict" if holds_only_metrics(item.value) else register_advice(item.path)
                message = f"{item.path} is {label(place)}; the guard moves it to {device}."
                yield Finding("warning", "repaired-device", item.path, message, f"{fix}.")
        _apply(moves)

    def undo(self) -> None:
        """Move everything back, as Lightning does with the rest of the model at the end of a call."""
        came_from, self._came_from = self._came_from, {}
        if came_from:
            moved = [item for item in unregistered_values(self._model) if item.path in came_from]
            _apply([(item, came_from[item.path]) for item in moved])


def _movable_from(value: Any) -> torch.device | None:
    if holds_only_metrics(value):
        return next(part.device for part in value.modules() if hasattr(part, "device"))
    return value.device if isinstance(value, Tensor) and not value.requires_grad else None


@torch.inference_mode(False)  # a tensor moved during validation must serve training too
def _apply(moves: list[tuple[UnregisteredValue, torch.device]]) -> None:
    moved = {id(item.value): (item.value, item.value.to(device)) for item, device in moves}
    for item in {item.attribute: item for item, _ in moves if isinstance(item.value, Tensor)}.values():
        state = vars(item.owner)
        state[item.name] = replace(state[item.name], moved.values())
