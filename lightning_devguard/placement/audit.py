"""The look at a model before its first step."""

from collections import defaultdict
from collections.abc import Collection, Iterator

from torch import Tensor, nn

from lightning_devguard.findings import Finding, format_names
from lightning_devguard.placement.explain.messages import register_advice
from lightning_devguard.placement.model import ModelPlacement, UnregisteredValue, holds_only_metrics, label


def audit_unregistered(
    model: nn.Module, unregistered: list[UnregisteredValue], placement: ModelPlacement
) -> Iterator[Finding]:
    """Report the values that `model.to()` does not move: one finding for each attribute and kind of value."""
    registered = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
    groups: dict[tuple[str, str], list[UnregisteredValue]] = defaultdict(list)
    for item in unregistered:
        if kind := _kind(item.value, registered):
            groups[item.attribute, kind].append(item)
    for (attribute, kind), items in groups.items():
        yield _describe(attribute, kind, items, placement)


def _kind(value: object, registered: set[int]) -> str | None:
    if holds_only_metrics(value):
        return "unregistered-metric"
    if isinstance(value, nn.Module):
        own = [tensor for tensor in (*value.parameters(), *value.buffers()) if id(tensor) not in registered]
        if any(tensor.requires_grad for tensor in own):
            return "unregistered-layer"
        return "unregistered-frozen-layer" if own else None
    if isinstance(value, nn.Parameter) and value.requires_grad:
        return "unregistered-parameter"
    return "plain-tensor" if isinstance(value, Tensor) else None


def _describe(attribute: str, kind: str, items: list[UnregisteredValue], placement: ModelPlacement) -> Finding:
    names = format_names(item.path for item in items)
    verb, them = ("is", "it is") if len(items) == 1 else ("are", "they are")
    outside = f"{names} {verb} outside the module tree, in a plain {type(vars(items[0].owner)[items[0].name]).__name__}"
    shape = "Dict" if isinstance(vars(items[0].owner)[items[0].name], dict) else "List"
    match kind:
        case "unregistered-layer" | "unregistered-parameter":
            holder = f"nn.{'Module' if kind == 'unregistered-layer' else 'Parameter'}{shape}"
            message = f"{outside}, so {them} not in parameters(), not moved to the device and not saved."
            return Finding("warning", kind, attribute, message, f"make {attribute} an {holder}.")
        case "unregistered-metric":
            message = f"{outside}, so {them} not moved to the device, and self.log cannot find or reset such a metric."
            return Finding(
                "warning", kind, attribute, message, f"make {attribute} an nn.Module{shape} or a MetricCollection."
            )
        case "unregistered-frozen-layer":
            message = f"{outside}, so {them} not moved to the device and not saved."
            return Finding(
                "note", kind, attribute, message, f"unless that is meant, make {attribute} an nn.Module{shape}."
            )
    place = items[0].value.device
    stays = (
        f"{label(place)} while the model is {label(placement.device)}"
        if place != placement.device
        else "behind when the model moves"
    )
    what = (
        "is a plain tensor: it is not saved, and stays"
        if len(items) == 1
        else "are plain tensors: they are not saved, and stay"
    )
    path = items[0].path if len(items) == 1 else attribute
    return Finding("note", kind, path, f"{names} {what} {stays}.", f"{register_advice(path)}.")


def audit_split(model: nn.Module, placement: ModelPlacement, optimized: Collection[int] | None) -> Iterator[Finding]:
    """Report parameters whose device or dtype differs from the rest of the model.

    That is usually intended, so it is a note. A trainable parameter on another device and in no optimizer is a warning:
    it was created after the Trainer set the model up. `optimized` holds the ids of the optimizers' parameters, if any.
    """
    outliers: dict[tuple[str, object, bool], list[str]] = defaultdict(list)
    for path, parameter in model.named_parameters():
        if parameter.device != placement.device:
            late = optimized is not None and parameter.requires_grad and id(parameter) not in optimized
            outliers["split-devices", parameter.device, late].append(path)
        if parameter.is_floating_point() and parameter.dtype != placement.dtype:
            outliers["split-dtypes", parameter.dtype, False].append(path)
    for (kind, found, late), paths in outliers.items():
        rest = label(placement.device if kind == "split-devices" else placement.dtype)
        subject = f"{paths[0]} is" if len(paths) == 1 else f"{paths[0]} and {len(paths) - 1} more parameter(s) are"
        message = (
            f"{subject} {label(found)}{' and in no optimizer' if late else ''}, but the rest of the model is {rest}."
        )
        fix = (
            "create the layer in __init__ or configure_model."
            if late
            else "if that is meant, convert the layer's inputs and outputs in forward; otherwise remove the conversion."
        )
        yield Finding("warning" if late else "note", kind, paths[0], message, fix)
