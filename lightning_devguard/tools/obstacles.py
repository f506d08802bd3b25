"""What stands between a file and a plain load on another machine, as findings for `inspect`."""

import shlex
from pathlib import PurePath
from typing import Any

import torch

from lightning_devguard.files import embedded
from lightning_devguard.files.find_weights import is_lightning
from lightning_devguard.files.formats import Format
from lightning_devguard.findings import Finding, format_names
from lightning_devguard.tools.loading.hyperparameters import absent_paths, saved_hyperparameters


def of_format(path: str, format: Format, devices: list[str], classes: list[str]) -> list[Finding]:
    """What `torch.load` would stumble over. `load_model` and `convert` get past each of these."""
    fix = _convert_fix(path, format)
    found = []
    if format is Format.SHARDED:
        message = "It is a folder of shards, which torch.load and a single-process Trainer cannot open."
        found.append(Finding("error", "sharded-folder", path, message, fix))
    elif foreign := [device for device in devices if device not in ("cpu", "meta")]:
        here = "though this one has it" if all(map(_is_available, foreign)) else "such as this one"
        names = format_names(foreign, most=8)
        message = f"Its tensors are on {names}: plain torch.load fails on a machine without that, {here}."
        found.append(Finding("error", "device-tensors", foreign[0], message, f'pass map_location="cpu", {fix}'))
    if format is Format.PRE_ZIP:
        message = "It is in the format from before torch 1.6, which torch 2.16 no longer reads under weights_only=True."
        found.append(Finding("error" if torch.__version__ >= "2.16" else "note", "old-format", path, message, fix))
    if classes:
        message = f"It pickles {format_names(classes)}, which torch.load refuses under its default weights_only=True."
        found.append(Finding("error", "pickled-classes", classes[0], message, fix))
    return found


def of_shard(path: str, shard: str | None) -> list[Finding]:
    """`shard` is a phrase such as "part 2 of 3", if the file is one of several."""
    message = f"It is only {shard}: the other weights are in the other shards."
    return [Finding("error", "one-shard", path, message, "pass its folder, or the shard index in it.")] if shard else []


def of_keys(prefixes: list[str]) -> list[Finding]:
    if not prefixes:
        return []
    message = f"Keys start with {prefixes[0][:100]!r}, as under DataParallel or torch.compile; a plain model's do not."
    return [Finding("note", "wrapped-keys", prefixes[0], message, "load_model matches them to the model.")]


def of_rebuilding(path: str, content: Any) -> list[Finding]:
    """What may keep a LightningModule's own code from rebuilding the model, although the file opens."""
    if not is_lightning(content):
        return []
    found = []
    if absent := absent_paths(saved_hyperparameters(content)):
        listed = format_names(f"{each.name} is {each.path[:100]!r}" for each in absent)
        message = f"Its hyperparameters name paths that do not exist on this machine: {listed}."
        fix = "if the constructor reads such a path, build the model with another value and pass it to load_model."
        found.append(Finding("note", "absent-path", absent[0].name, message, fix))
    if replaced := embedded.replaced_objects(path):
        message = f"It was converted, and has plain data in place of {replaced}."
        fix = "if the model's code needs the objects, load the file that it was converted from."
        found.append(Finding("warning", "replaced-objects", path, message, fix))
    return found


def _convert_fix(path: str, format: Format) -> str:
    name = PurePath(path)
    suffix = name.suffix if name.suffix and format is not Format.HUB else ".ckpt"
    command = shlex.join(["lightning-devguard", "convert", path, f"{name.stem}-portable{suffix}"])
    return f"use load_model, or run `{command}`."


def _is_available(device: str) -> bool:
    kind, _, index = device.partition(":")
    if not torch.accelerator.is_available():
        return False
    indices = ["", *map(str, range(torch.accelerator.device_count()))]
    return index in indices and getattr(torch.accelerator.current_accelerator(), "type", None) == kind
