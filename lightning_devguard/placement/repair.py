"""What `on_mismatch="repair"` does to batches and to the model."""

import dataclasses
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from lightning_devguard.findings import Finding, FindingLog
from lightning_devguard.placement.advice import keep_tensor_advice
from lightning_devguard.placement.batch import BatchRules, is_frozen, move_advice, walk_batch
from lightning_devguard.placement.model import UnregisteredValue, holds_only_metrics, label, unregistered_values
from lightning_devguard.state.tree import is_ignored, replace

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


class BatchRepair:
    """Moves and casts a copy of each batch where Lightning does not. `report` takes the warnings about that."""

    def __init__(
        self, trainer: "Trainer", log: FindingLog, report: Callable[[Iterable[Finding], str], None], *, cast_all: bool
    ) -> None:
        """With `cast_all` every float is cast, as under a "-true" precision. Otherwise only float64 is."""
        self._trainer = trainer
        self._log = log
        self._report = report
        self._cast_all = cast_all

    def transfer(
        self, batch: Any, rules: BatchRules, hooks: dict[str, Any], by_lightning: Callable[[Any], Any], index: int
    ) -> Any:
        """Bring `batch` to the device. `hooks` are the user's transfer hooks, which `by_lightning` calls."""
        device = self._trainer.strategy.root_device
        if "transfer_batch_to_device" in hooks:
            # The user's hook gets to see all digits, except on MPS, where it could not move float64.
            given = self._repaired(batch, rules, move=False) if device.type == "mps" else batch
            return self._repaired(by_lightning(given), rules, move=False)
        is_refused = self._lightning_refuses(batch, rules)
        batch = self._repaired(batch, rules, move=False)
        after = hooks.get("on_after_batch_transfer")
        if not (is_refused or after):
            return self._repaired(by_lightning(batch), rules, move=True)
        # Take Lightning's two steps one by one, so that the user's hook gets a batch that has been moved in full.
        if not is_refused:
            batch = self._trainer.lightning_module.transfer_batch_to_device(batch, device, index)
        batch = self._repaired(batch, rules, move=True)
        return self._repaired(after(batch, index), rules, move=False) if after else batch

    def _lightning_refuses(self, batch: Any, rules: BatchRules) -> bool:
        with self._log.warn_on_error("repairing a batch"):
            for path, part in frozen_parts(batch):
                if not hasattr(part, "to"):
                    self._report([_frozen_warning(path, rules)], rules.dataloader_name)
                    return True
        return False

    def _repaired(self, batch: Any, rules: BatchRules, *, move: bool) -> Any:
        with self._log.warn_on_error("repairing a batch"):
            rules = dataclasses.replace(rules, user_moves=not move)
            if rules.fast_check(batch) != ():
                batch, findings = _repair_batch(batch, rules, self._cast_all)
                self._report(findings, rules.dataloader_name)
        return batch


def frozen_parts(batch: Any) -> list[tuple[str, Any]]:
    """The frozen dataclasses in `batch`, with their paths. Lightning raises where it has to assign to their fields."""
    return [(path, part) for path, part in walk_batch(batch).containers if is_frozen(part)]


def _frozen_warning(path: str, rules: BatchRules) -> Finding:
    message = f"{rules.subject(path)} is a frozen dataclass, which Lightning refuses; the guard moves a copy of it."
    return Finding("warning", "repaired-frozen", path, message, "remove frozen=True, or use a NamedTuple.")


def cast_floats(batch: Any, dtype: torch.dtype) -> Any:
    """Cast a batch as a "-true" precision does, for containers that Lightning refuses."""
    floats = [leaf for _, leaf in walk_batch(batch).leaves if isinstance(leaf, Tensor) and leaf.is_floating_point()]
    return replace(batch, [(tensor, tensor.to(dtype)) for tensor in floats])


def _repair_batch(batch: Any, rules: BatchRules, cast_all: bool) -> tuple[Any, list[Finding]]:
    """A copy of `batch` with its tensors moved and cast, and what was done."""
    placement = rules.placement
    contents = walk_batch(batch)
    changes = []
    findings = []
    for mismatch in rules.mismatches(contents):
        path = mismatch.path
        tensor = mismatch.tensor
        if mismatch.wrong_dtype and (cast_all or tensor.dtype == torch.float64):
            message = f"{rules.subject(path)} is {label(tensor.dtype)}; the guard casts it to {label(placement.dtype)}."
            fix = f"call .to({placement.dtype}) on it in the dataset. If it needs every digit, pass ignore=[{path!r}]."
            findings.append(Finding("warning", "repaired-dtype", path, message, fix))
            tensor = tensor.to(placement.dtype)
        if mismatch.wrong_device:
            message = f"{rules.subject(path)} is {label(tensor.device)}; the guard moves it to {placement.device}."
            findings.append(Finding("warning", "repaired-device", path, message, f"{move_advice(path, contents)}."))
            tensor = tensor.to(placement.device)
        if tensor is not mismatch.tensor:
            changes.append((mismatch.tensor, tensor))
    return (replace(batch, changes) if changes else batch), findings


def repair_model(model: nn.Module, device: torch.device, ignore: tuple[str, ...], undo: ExitStack) -> list[Finding]:
    """Move plain tensors and unregistered metrics to `device`, until `undo` closes.

    Unregistered layers and parameters stay: moving them would hide that they are never trained.
    """
    came_from = {}
    findings = []
    for item in unregistered_values(model):
        place = _movable_from(item.value)
        if device.type == "mps" and getattr(item.value, "dtype", None) == torch.float64:
            continue  # MPS cannot hold it
        if place not in (None, device) and not is_ignored(item.path, ignore):
            came_from[item.path] = place
            findings.append(_moved_warning(item, place, device))
    if came_from:
        undo.callback(_move, model, came_from)  # Lightning also moves the rest of the model back at the end of a call
        _move(model, dict.fromkeys(came_from, device))
    return findings


def _moved_warning(item: UnregisteredValue, place: object, device: torch.device) -> Finding:
    is_metric = holds_only_metrics(item.value)
    fix = "keep it in an nn.ModuleDict" if is_metric else keep_tensor_advice(item.path, item.owner, item.name)
    message = f"{item.path} is {label(place)}; the guard moves it to {device}."
    return Finding("warning", "repaired-device", item.path, message, f"{fix}.")


def _movable_from(value: Any) -> torch.device | None:
    if holds_only_metrics(value):
        return next(part.device for part in value.modules() if hasattr(part, "device"))
    return value.device if isinstance(value, Tensor) and not value.requires_grad else None


@torch.inference_mode(False)  # a tensor moved during validation must serve training too
def _move(model: nn.Module, devices: dict[str, Any]) -> None:
    """Move the unregistered value at each of these paths to its device."""
    items = [item for item in unregistered_values(model) if item.path in devices]
    moved = {id(item.value): (item.value, item.value.to(devices[item.path])) for item in items}
    for item in {item.attribute: item for item in items if isinstance(item.value, Tensor)}.values():
        state = vars(item.owner)
        state[item.name] = replace(state[item.name], moved.values())
