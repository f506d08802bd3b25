"""What `on_mismatch="repair"` does to batches and to the model."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from lightning_devguard.findings import Finding
from lightning_devguard.placement.advice import keep_tensor_advice
from lightning_devguard.placement.batch import BatchRules, is_frozen, move_advice, walk_batch
from lightning_devguard.placement.model import holds_only_metrics, label, unregistered_values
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
    contents = walk_batch(batch)
    for path, original, wrong_device, wrong_dtype in rules.mismatches(contents):
        tensor = original
        subject = f"{path} from {dataloader_name}"
        if wrong_dtype and (cast_all or tensor.dtype == torch.float64):
            message = f"{subject} is {label(tensor.dtype)}; the guard casts it to {label(placement.dtype)}."
            fix = f"call .to({placement.dtype}) on it in the dataset, or keep its digits with ignore=[{path!r}]."
            findings.append(Finding("warning", "repaired-dtype", path, message, fix))
            tensor = tensor.to(placement.dtype)
        if wrong_device:
            message = f"{subject} is {label(tensor.device)}; the guard moves it to {placement.device}."
            findings.append(Finding("warning", "repaired-device", path, message, f"{move_advice(path, contents)}."))
            tensor = tensor.to(placement.device)
        if tensor is not original:
            changes.append((original, tensor))
    return (replace(batch, changes) if changes else batch), findings


def repair_model(model: nn.Module, device: torch.device, ignore: tuple[str, ...], undo: ExitStack) -> list[Finding]:
    """Move plain tensors and unregistered metrics to `device`, until `undo` closes.

    Unregistered layers and parameters stay: moving them would hide that they are never trained.
    """
    came_from, findings = {}, []
    for item in unregistered_values(model):
        place = _movable_from(item.value)
        if device.type == "mps" and getattr(item.value, "dtype", None) == torch.float64:
            continue  # MPS cannot hold it
        if place is not None and place != device and not is_ignored(item.path, ignore):
            came_from[item.path] = place
            fix = "keep it in an nn.ModuleDict"
            fix = fix if holds_only_metrics(item.value) else keep_tensor_advice(item.path, item.owner, item.name)
            message = f"{item.path} is {label(place)}; the guard moves it to {device}."
            findings.append(Finding("warning", "repaired-device", item.path, message, f"{fix}."))
    if came_from:
        undo.callback(_move, model, came_from)  # Lightning also moves the rest of the model back at the end of a call
        _move(model, dict.fromkeys(came_from, device))
    return findings


def _movable_from(value: Any) -> torch.device | None:
    if holds_only_metrics(value):
        return next(part.device for part in value.modules() if hasattr(part, "device"))
    return value.device if isinstance(value, Tensor) and not value.requires_grad else None


@torch.inference_mode(False)  # a tensor moved during validation must serve training too
def _move(model: nn.Module, devices: dict[str, torch.device]) -> None:
    """Move the unregistered value at each of these paths to its device."""
    items = [item for item in unregistered_values(model) if item.path in devices]
    moved = {id(item.value): (item.value, item.value.to(devices[item.path])) for item in items}
    for item in {item.attribute: item for item in items if isinstance(item.value, Tensor)}.values():
        state = vars(item.owner)
        state[item.name] = replace(state[item.name], moved.values())
