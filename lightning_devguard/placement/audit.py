"""The findings about a model before its first step: values outside the module tree, and parameters that stand apart."""

from collections import defaultdict, deque
from collections.abc import Collection, Iterator

import torch
from torch import Tensor, nn

from lightning_devguard.findings import Finding, format_count, format_names
from lightning_devguard.placement.advice import keep_tensor_advice
from lightning_devguard.placement.model import ModelPlacement, UnregisteredValue, holds_only_metrics, label

_CONSEQUENCES = {
    "unregistered-layer": "not in parameters(), not moved to the device and not saved",
    "unregistered-parameter": "not in parameters(), not moved to the device and not saved",
    "unregistered-frozen-layer": "not moved to the device and not saved",
    "unregistered-metric": "not moved to the device, and self.log cannot find or reset such a metric",
}
_IF_MEANT = "if that is meant, convert the layer's inputs and outputs in forward; otherwise remove the conversion."


def audit_unregistered(model: nn.Module, values: list[UnregisteredValue], device: torch.device) -> Iterator[Finding]:
    """Report the values that `model.to()` does not move: one finding for each attribute and kind of value."""
    registered = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
    groups: dict[tuple[str, str], list[UnregisteredValue]] = defaultdict(list)
    for item in values:
        if kind := _kind(item.value, registered):
            groups[item.attribute, kind].append(item)
    for (_, kind), items in groups.items():
        yield _plain_tensor_note(items, device) if kind == "plain-tensor" else _unregistered_finding(kind, items)


def _kind(value: object, registered: set[int]) -> str | None:
    if isinstance(value, nn.Module):
        return _kind_of_module(value, registered)
    if isinstance(value, nn.Parameter) and value.requires_grad:
        return "unregistered-parameter"
    return "plain-tensor" if isinstance(value, Tensor) else None


def _kind_of_module(module: nn.Module, registered: set[int]) -> str | None:
    if holds_only_metrics(module):
        return "unregistered-metric"
    own = [tensor for tensor in (*module.parameters(), *module.buffers()) if id(tensor) not in registered]
    if any(tensor.requires_grad for tensor in own):
        return "unregistered-layer"
    return "unregistered-frozen-layer" if own else None


def _plain_tensor_note(items: list[UnregisteredValue], model_device: torch.device) -> Finding:
    first = items[0]
    where = f"{label(first.value.device)} while the model is {label(model_device)}"
    if first.value.device == model_device:
        where = "behind when the model moves"
    fix = f"{keep_tensor_advice(first.path, first.owner, first.name)}."
    if len(items) == 1:
        message = f"{first.path} is a plain tensor: it is not saved, and stays {where}."
        return Finding("note", "plain-tensor", first.path, message, fix)
    message = f"{format_names(item.path for item in items)} are plain tensors: they are not saved, and stay {where}."
    return Finding("note", "plain-tensor", first.attribute, message, fix)


def _unregistered_finding(kind: str, items: list[UnregisteredValue]) -> Finding:
    first = items[0]
    container = vars(first.owner)[first.name]
    kept = f"outside the module tree, in a plain {type(container).__name__}"
    where = f"is {kept}, so it is" if len(items) == 1 else f"are {kept}, so they are"
    message = f"{format_names(item.path for item in items)} {where} {_CONSEQUENCES[kind]}."
    fix = _register_advice(first, container)
    if kind == "unregistered-frozen-layer":
        return Finding("note", kind, first.attribute, message, f"unless that is meant, {fix}.")
    return Finding("warning", kind, first.attribute, message, f"{fix}.")


def _register_advice(item: UnregisteredValue, container: object) -> str:
    if not isinstance(container, (dict, list, tuple, set, deque)):
        return f"make {type(container).__name__} an nn.Module, or also assign {item.path} to an attribute of the model"
    contents = "Module" if isinstance(item.value, nn.Module) else "Parameter"
    return f"make {item.attribute} an nn.{contents}{'Dict' if isinstance(container, dict) else 'List'}"


def audit_devices(model: nn.Module, placement: ModelPlacement, optimized: Collection[int]) -> Iterator[Finding]:
    """Report parameters on another device than the rest. `optimized` holds the ids of the optimizers' parameters.

    That is usually intended, so it is a note. It is a warning if they are trainable and no optimizer has them, because
    then they were created after the Trainer had set the model up.
    """
    outliers: dict[tuple[torch.device, bool], list[str]] = defaultdict(list)
    for path, parameter in model.named_parameters():
        if parameter.device != placement.device:
            is_late = bool(optimized) and parameter.requires_grad and id(parameter) not in optimized
            outliers[parameter.device, is_late].append(path)
    for (device, is_late), paths in outliers.items():
        if is_late:
            message = _stand_apart(paths, f"{label(device)} and in no optimizer", placement.device)
            fix = "create the layer in __init__ or configure_model."
            yield Finding("warning", "split-devices", paths[0], message, fix)
        else:
            message = _stand_apart(paths, label(device), placement.device)
            yield Finding("note", "split-devices", paths[0], message, _IF_MEANT)


def audit_dtypes(model: nn.Module, placement: ModelPlacement) -> Iterator[Finding]:
    """Report parameters of another floating-point dtype than the rest."""
    outliers: dict[torch.dtype, list[str]] = defaultdict(list)
    for path, parameter in model.named_parameters():
        if parameter.is_floating_point() and parameter.dtype != placement.dtype:
            outliers[parameter.dtype].append(path)
    for dtype, paths in outliers.items():
        yield Finding("note", "split-dtypes", paths[0], _stand_apart(paths, label(dtype), placement.dtype), _IF_MEANT)


def _stand_apart(paths: list[str], found: str, rest: object) -> str:
    others = f" and {format_count(len(paths) - 1, 'more parameter')} are" if paths[1:] else " is"
    return f"{paths[0]}{others} {found}, but the rest of the model is {label(rest)}."
