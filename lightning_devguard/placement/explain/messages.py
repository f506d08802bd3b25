"""Words the cause of a placement error: what is wrong, the user's line, and the fix."""

import torch

from lightning_devguard.findings import Finding
from lightning_devguard.placement.explain.dataflow import Origin
from lightning_devguard.placement.explain.diagnose import PlacementCause
from lightning_devguard.placement.explain.frames import Frame
from lightning_devguard.placement.explain.torch_ops import CASTS
from lightning_devguard.placement.model import label, register_advice

OR_REPAIR = 'or pass DeviceGuard(on_mismatch="repair")'
MOVE_BATCH = (
    "make the batch a dict, a tuple or a dataclass, give its class a .to(device) method that moves every tensor"
)
_REGISTER_LAYER = (
    "assign it to the model in __init__, alone or in an nn.ModuleList or nn.ModuleDict, so that it is moved and trained"
)


def finding_for(cause: PlacementCause, frame: Frame | None, dataloader_name: str | None) -> Finding:
    """The finding for `cause`, quoting the user's `frame`. `dataloader_name` is None outside a Trainer."""
    culprit = cause.culprit
    clash, fix = _clash_and_fix(cause, dataloader_name)
    lines = [f"{_subject(culprit, dataloader_name)} is {label(culprit.found)}, but {clash}."]
    if frame is not None:
        lines.append(f"  at {frame.quote(frame.line, frame.operation)}")
    if culprit.made_at and culprit.made_at not in lines[-1]:
        lines.append(f"  {'converted' if culprit.source == 'converted' else 'made'} at {culprit.made_at}")
    if culprit.discarded_at:
        lines.append(f"  result thrown away at {culprit.discarded_at}")
    return Finding("error", cause.kind, culprit.path, "\n".join(lines), fix)


def _subject(origin: Origin, dataloader_name: str | None) -> str:
    name = origin.path
    if origin.source == "batch" and dataloader_name:
        name += f" from {dataloader_name}"
    if origin.alias and origin.alias != origin.path and origin.source in ("batch", "attribute", "made", "variable"):
        name += f" (used as {origin.alias})"
    return name


def _clash_and_fix(cause: PlacementCause, dataloader_name: str | None) -> tuple[str, str]:
    """Why the culprit cannot be as it is, in words that follow "but", and what to do about it."""
    culprit, name = cause.culprit, cause.culprit.alias or cause.culprit.path
    if cause.kind == "frozen-batch":
        fix = f"remove frozen=True, use a NamedTuple, {OR_REPAIR}."
        return "Lightning moves and casts a batch by assigning to its fields", fix
    if cause.kind == "not-a-tensor":
        fix = f"use torch.as_tensor({name}, device=...), and register_buffer if the model keeps it."
        if culprit.source == "batch":
            fix = "return torch.as_tensor(...) of it from the dataset or collate_fn, so that it is moved with the rest."
        return "this operation needs a tensor", fix
    if cause.kind == "needs-cpu":
        fix = f"use {name}.detach().cpu() here." if cause.role == "NumPy" else f"pass {name}.cpu() to {cause.role}."
        return f"{cause.role} needs it on the CPU", fix
    other = _subject(cause.other, dataloader_name) if cause.other and cause.other.named else "the model"
    clash = f"{cause.role} must be {label(cause.expected)}" if cause.role else f"{other} is {label(cause.expected)}"
    if culprit.discarded_at:
        call = ".to(device)" if cause.kind == "wrong-device" else _cast(cause.expected)
        return clash, f"a tensor is not converted in place, so assign the result: {name} = {name}{call}."
    in_trainer = dataloader_name is not None
    fix = _device_fix(culprit, in_trainer) if cause.kind == "wrong-device" else _dtype_fix(cause, in_trainer)
    return clash, fix


def _cast(dtype: torch.dtype) -> str:
    return next((f".{name}()" for name, result in CASTS.items() if result == dtype), f".to({dtype})")


def _device_fix(culprit: Origin, in_trainer: bool) -> str:
    path, repair = culprit.path, f", {OR_REPAIR}" if in_trainer else ""
    device = "self.device" if in_trainer else "device"
    move_layer = "call model.to(device) once every layer exists, or move the layer's input to it."
    if in_trainer:
        move_layer = "create the layer in __init__ and leave moving it to the Trainer, or move its input to it."
    return {
        "batch": f"{MOVE_BATCH}{repair}. If you have a transfer_batch_to_device hook, move it there.",
        "attribute": f"{register_advice(path)}{repair}.",
        "layer": f"{_REGISTER_LAYER}. If it has nothing to train, calling .to({device}) on it will do.",
        "metric": f"assign it to the model, alone or in an nn.ModuleDict, or call .to({device}) on it.",
        "parameter": move_layer,
        "buffer": move_layer,
        "converted": f"drop that conversion, or move the result back with .to({device}).",
        "made": f"create it with device={device} (or the device of the tensor that it meets), or add .to({device}).",
        "variable": f"move it first: {path} = {path}.to({device}).",
    }[culprit.source]


def _dtype_fix(cause: PlacementCause, in_trainer: bool) -> str:
    culprit, cast = cause.culprit, _cast(cause.expected)
    match culprit.source:
        case "layer" if culprit.found == torch.float32:  # the cast of the model did not reach it
            return f"{_REGISTER_LAYER}."
        case "parameter" | "layer" if not cause.role:
            choice = 'use Trainer(precision="64-true")' if in_trainer else "call .double() on the inputs"
            alternative = f"; to compute in float64, {choice}" if culprit.found == torch.float64 else ""
            return f"remove the {_cast(culprit.found)} on the model or this layer, or call {cast} on it{alternative}."
        case "batch":
            scale = " (and scale it, such as by / 255)" if culprit.found == torch.uint8 and not cause.role else ""
            repair = f", {OR_REPAIR}" if culprit.found == torch.float64 and not cause.role else ""
            return f"call {cast} on it{scale} in the dataset{repair}."
        case "converted":
            return f"convert it with {cast} instead."
        case "made" | "attribute" | "buffer":
            return f"create it with dtype={cause.expected}, or call {cast} on it."
    return f"convert it first: {culprit.path} = {culprit.path}{cast}."
