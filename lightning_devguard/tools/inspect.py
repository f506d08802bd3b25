"""Describe a checkpoint, and what would stop it from loading, without reading its tensors into memory."""

import os
import shlex
import sys
from collections import Counter
from collections.abc import Mapping
from numbers import Integral
from pathlib import PurePath
from typing import Any

import fsspec
import torch

from lightning_devguard.files import hub, integrity
from lightning_devguard.files.filesystem import open_file
from lightning_devguard.files.find_weights import (
    Weights,
    all_weights,
    best_candidates,
    is_lightning,
    is_module,
)
from lightning_devguard.files.formats import Format, identify
from lightning_devguard.files.keys import WRAPPERS
from lightning_devguard.files.limits import limited_recursion
from lightning_devguard.files.placeholders import contents
from lightning_devguard.files.read import FileContents, NeedsTrustError, manifest_of, read_metadata
from lightning_devguard.findings import Finding, dtype_name, format_names
from lightning_devguard.state import tree
from lightning_devguard.tools.inspection import Inspection
from lightning_devguard.tools.loading.adapters import adapter_settings
from lightning_devguard.tools.sizes import divide_bytes


def inspect_file(path: str) -> Inspection:
    """Describe `path`. Raises `DamageError` if it is damaged, and `CheckpointError` if it is no checkpoint."""
    format = identify(path)
    checked = integrity.check(path, format)
    findings = []
    try:
        loaded = read_metadata(path, format, checked)
    except NeedsTrustError as error:
        if format in (Format.SHARDED, Format.HUB):
            raise
        findings.append(Finding("error", "needs-trust", path, error.cause, error.fix))
        scan = checked.scans[path]
        loaded = FileContents(scan.literal, format, [scan])
    content = contents(loaded.content)
    with limited_recursion(path):
        chosen = [] if findings else best_candidates(all_weights(content))
    tensors = [leaf for weights in chosen for _, leaf in tree.tensors(weights.state, "", budget=sys.maxsize)]
    devices = loaded.devices
    classes = sorted({name for scan in loaded.scans for name in scan.refused})
    prefixes = _prefixes(chosen)
    files = loaded.layout.files if loaded.layout else []
    size = _size_bytes(path, format, files)
    bytes_in, largest_other = divide_bytes(content, chosen, size) if chosen else ({}, None)
    kind = _hub_kind(path, loaded.layout, chosen) or _kind(content, chosen, format, path)
    if part := None if loaded.layout else hub.part_of_whole(path):
        kind, message = f"{part} of a sharded {kind}", f"It is only {part}: the other weights are in the other shards."
        findings.append(Finding("error", "one-shard", path, message, "pass its folder, or the shard index in it."))
    needs_trust = any(finding.kind == "needs-trust" for finding in findings)
    return Inspection(
        path=path,
        kind=kind,
        format=format.value,
        size_bytes=size,
        epoch=_number(content, "epoch", "current_epoch", "epochs"),
        step=_number(content, "global_step", "step", "steps", "iteration", "iter"),
        devices=devices,
        weights_at=[weights.label for weights in chosen],
        tensors=len(tensors),
        values=sum(tensor.numel() for tensor in tensors),
        dtypes=dict(Counter(dtype_name(tensor.dtype) for tensor in tensors).most_common()),
        prefixes=prefixes,
        classes=classes,
        checksums_verified=checked.checksummed,
        findings=findings + _obstacles(path, format, devices, [] if needs_trust else classes, prefixes),
        bytes_in=bytes_in,
        largest_other=largest_other,
        files=[os.path.basename(file) for file in files],
    )


def _size_bytes(path: str, format: Format, files: list[str]) -> int:
    if format is Format.SHARDED:
        fs, inner = fsspec.url_to_fs(path)
        return fs.du(inner)
    total = 0
    for file in files or [path]:  # the Hub's cache is made of links, whose own size is not the file's
        with open_file(file) as stream:
            total += stream.seek(0, 2)
    return total


def _hub_kind(path: str, layout: hub.Layout | None, chosen: list[Weights]) -> str | None:
    """What the settings beside the weights call them."""
    if chosen and (adapter := adapter_settings(path, layout, chosen[0].state)) is not None:
        method, rank, base = (adapter.get(key) for key in ("peft_type", "r", "base_model_name_or_path"))
        details = [method, rank and f"rank {rank}"]
        kind = "PEFT adapter" + (f" ({', '.join(str(one) for one in details if one)})" if any(details) else "")
        return f"{kind}, to be added to {base or 'a base model'}"
    if layout is None:
        return None
    settings = hub.read_settings(layout.folder, hub.CONFIG) or {}
    names = (settings.get(key) for key in ("architectures", "architecture", "_class_name", "model_type"))
    name = next((name[0] if isinstance(name, list) else name for name in names if name), None)
    return f"weights of {name}" if name else "state dict"


def _number(content: Any, *names: str) -> int | None:
    values: list[Any] = [content.get(name) for name in names] if isinstance(content, Mapping) else []
    # Skip tensors: only their metadata was read.
    return next((int(number) for number in values if isinstance(number, Integral)), None)


def _kind(content: Any, chosen: list[Weights], format: Format, path: str) -> str:
    if format is Format.TORCHSCRIPT:
        return "TorchScript model"
    if is_lightning(content):
        version = content.get("pytorch-lightning_version")
        kind = f"Lightning {version} checkpoint" if version else "Lightning checkpoint"
        kind += ", with optimizer state" if "optimizer_states" in content else ", weights only"
        if manifest := manifest_of(content, path):
            kind += f"; portable, of {manifest.model_class} trained on {manifest.device} in {manifest.precision}"
        return kind
    if is_module(content):
        return f"whole pickled model ({getattr(content, 'name', type(content).__name__)})"
    if not chosen:
        return "PyTorch file with no readable weights"
    return "training dict" if chosen[0].location else "state dict"


def _prefixes(chosen: list[Weights]) -> list[str]:
    """The start of each key, up to its last wrapper."""
    found = set()
    for key in (key for weights in chosen for key in weights.state):
        parts = key.split(".")[:-1]
        if ends := [index + 1 for index, part in enumerate(parts) if part in WRAPPERS]:
            found.add(".".join(parts[: ends[-1]]) + ".")
    return sorted(found)


def _obstacles(path: str, format: Format, devices: list[str], classes: list[str], prefixes: list[str]) -> list[Finding]:
    name = PurePath(path)
    target = shlex.quote(f"{name.stem}-portable{name.suffix if name.suffix and format is not Format.HUB else '.ckpt'}")
    convert = f"use load_model, or run `lightning-devguard convert {shlex.quote(path)} {target}`."
    found = []
    if format is Format.SHARDED:
        message = "It is a folder of shards, which torch.load and a single-process Trainer cannot open."
        found.append(Finding("error", "sharded-folder", path, message, convert))
    elif foreign := [device for device in devices if device not in ("cpu", "meta")]:
        here = "such as this one" if not all(map(_is_available, foreign)) else "though this one has it"
        names = format_names(foreign, most=8)
        message = f"Its tensors are on {names}: plain torch.load fails on a machine without that, {here}."
        found.append(Finding("error", "device-tensors", foreign[0], message, f'pass map_location="cpu", {convert}'))
    if format is Format.PRE_ZIP:
        message = "It is in the format from before torch 1.6, which torch 2.16 no longer reads under weights_only=True."
        found.append(Finding("error" if torch.__version__ >= "2.16" else "note", "old-format", path, message, convert))
    if classes:
        message = f"It pickles {format_names(classes)}, which torch.load refuses under its default weights_only=True."
        found.append(Finding("error", "pickled-classes", classes[0], message, convert))
    if prefixes:
        message = (
            f"Keys start with {prefixes[0][:100]!r}, as under DataParallel or torch.compile; a plain model's do not."
        )
        found.append(Finding("note", "wrapped-keys", prefixes[0], message, "load_model matches them to the model."))
    return found


def _is_available(device: str) -> bool:
    kind, _, index = device.partition(":")
    if not torch.accelerator.is_available():
        return False
    indices = ["", *map(str, range(torch.accelerator.device_count()))]
    return index in indices and getattr(torch.accelerator.current_accelerator(), "type", None) == kind
