"""Puts a fault into words: what is wrong, the user's line, and the fix."""

import torch

from lightning_devguard.findings import Finding
from lightning_devguard.placement.explain.diagnose import PlacementCause
from lightning_devguard.placement.explain.frames import Frame
from lightning_devguard.placement.explain.origins import Origin
from lightning_devguard.placement.explain.torch_ops import CASTS
from lightning_devguard.placement.model import label

OR_REPAIR = 'or pass DeviceGuard(on_mismatch="repair")'
MOVE_BATCH = (
    "make the batch a dict, a tuple or a dataclass, give its class a .to(device) method that moves every tensor"
)
_REGISTER_LAYER = (
    "assign it to the model in __init__, alone or in an nn.ModuleList or nn.ModuleDict, so that it is moved and trained"
)


def finding_for(fault: PlacementCause, scope: Frame | None, loader: str | None) -> Finding:
    """The finding for `fault` in the user's frame `scope`. `loader` is None outside a Trainer."""
    culprit = fault.culprit
    lines = [f"{_subject(culprit, loader)} is {_claim(fault, loader)}."]
    if scope is not None:
        lines.append(f"  at {scope.quote(scope.line, scope.operation)}")
    if culprit.made_at and culprit.made_at not in lines[-1]:
        lines.append(f"  {'converted' if culprit.source == 'converted' else 'made'} at {culprit.made_at}")
    if culprit.discarded_at:
        lines.append(f"  result thrown away at {culprit.discarded_at}")
    return Finding("error", fault.kind, culprit.path, "\n".join(lines), _fix(fault, loader is not None))


def _subject(origin: Origin, loader: str | None) -> str:
    name = origin.path
    if origin.source == "batch" and loader:
        name += f" from {loader}"
    if origin.alias and origin.alias != origin.path and origin.source in ("batch", "attribute", "made", "variable"):
        name += f" (used as {origin.alias})"
    return name


def _claim(fault: PlacementCause, loader: str | None) -> str:
    found = label(fault.culprit.found)
    if fault.kind == "frozen-batch":
        return f"a frozen dataclass ({found}), but Lightning moves and casts a batch by assigning to its fields"
    if fault.kind == "not-a-tensor":
        return f"{found}, but this operation needs a tensor"
    if fault.kind == "needs-cpu":
        return f"{found}, but {fault.role} needs it on the CPU"
    if fault.role:
        return f"{found}, but {fault.role} must be {label(fault.expected)}"
    other = _subject(fault.other, loader) if fault.other and fault.other.named else "the model"
    return f"{found}, but {other} is {label(fault.expected)}"


def _fix(fault: PlacementCause, in_trainer: bool) -> str:
    culprit, name = fault.culprit, fault.culprit.alias or fault.culprit.path
    if fault.kind == "frozen-batch":
        return f"remove frozen=True, use a NamedTuple, {OR_REPAIR}."
    if fault.kind == "not-a-tensor":
        if culprit.source == "batch":
            return (
                "return torch.as_tensor(...) of it from the dataset or collate_fn, so that it is moved with the rest."
            )
        return f"use torch.as_tensor({name}, device=...), and register_buffer if the model keeps it."
    if fault.kind == "needs-cpu":
        return f"use {name}.detach().cpu() here." if fault.role == "NumPy" else f"pass {name}.cpu() to {fault.role}."
    if culprit.discarded_at:
        call = ".to(device)" if fault.kind == "wrong-device" else _cast(fault.expected)
        return f"a tensor is not converted in place, so assign the result: {name} = {name}{call}."
    return _device_fix(culprit, in_trainer) if fault.kind == "wrong-device" else _dtype_fix(fault, in_trainer)


def _cast(dtype: torch.dtype) -> str:
    return next((f".{name}()" for name, result in CASTS.items() if result == dtype), f".to({dtype})")


def _device_fix(culprit: Origin, in_trainer: bool) -> str:
    path, repair = culprit.path, f", {OR_REPAIR}" if in_trainer else ""
    device = "self.device" if in_trainer else "device"
    match culprit.source:
        case "batch":
            return f"{MOVE_BATCH}{repair}. If you have a transfer_batch_to_device hook, move it there."
        case "attribute":
            return f"{register_advice(path)}{repair}."
        case "layer":
            return f"{_REGISTER_LAYER}. If it has nothing to train, calling .to({device}) on it will do."
        case "metric":
            return f"assign it to the model, alone or in an nn.ModuleDict, or call .to({device}) on it."
        case "parameter" | "buffer" if in_trainer:
            return "create the layer in __init__ and leave moving it to the Trainer, or move its input to it."
        case "parameter" | "buffer":
            return "call model.to(device) once every layer exists, or move the layer's input to it."
        case "converted":
            return f"drop that conversion, or move the result back with .to({device})."
        case "made":
            return f"create it with device={device} (or the device of the tensor that it meets), or add .to({device})."
    return f"move it first: {path} = {path}.to({device})."


def register_advice(path: str) -> str:
    """How to make the plain attribute at `path` follow its model."""
    name = path.rpartition(".")[2]
    name = name if name.isidentifier() else "name"
    return f'keep the tensor with self.register_buffer("{name}", ...), so that it moves with the model'


def _dtype_fix(fault: PlacementCause, in_trainer: bool) -> str:
    culprit, cast = fault.culprit, _cast(fault.expected)
    match culprit.source:
        case "layer" if culprit.found == torch.float32:  # the cast of the model did not reach it
            return f"{_REGISTER_LAYER}."
        case "parameter" | "layer" if not fault.role:
            choice = 'use Trainer(precision="64-true")' if in_trainer else "call .double() on the inputs"
            alternative = f"; to compute in float64, {choice}" if culprit.found == torch.float64 else ""
            return f"remove the {_cast(culprit.found)} on the model or this layer, or call {cast} on it{alternative}."
        case "batch":
            scale = " (and scale it, such as by / 255)" if culprit.found == torch.uint8 and not fault.role else ""
            repair = f", {OR_REPAIR}" if culprit.found == torch.float64 and not fault.role else ""
            return f"call {cast} on it{scale} in the dataset{repair}."
        case "converted":
            return f"convert it with {cast} instead."
        case "made" | "attribute" | "buffer":
            return f"create it with dtype={fault.expected}, or call {cast} on it."
    return f"convert it first: {culprit.path} = {culprit.path}{cast}."
