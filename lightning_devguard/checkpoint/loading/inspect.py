"""Describe a checkpoint, and what would stop it from loading, without reading its tensors into memory."""

import shlex
import sys
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

import fsspec
import torch
from tqdm import tqdm

from lightning_devguard.checkpoint.loading import integrity
from lightning_devguard.checkpoint.loading.find_weights import (
    Weights,
    all_weights,
    best_candidates,
    is_lightning,
    is_module,
)
from lightning_devguard.checkpoint.loading.formats import Format, identify
from lightning_devguard.checkpoint.loading.keys import WRAPPERS
from lightning_devguard.checkpoint.loading.limits import limited_recursion
from lightning_devguard.checkpoint.loading.placeholders import contents
from lightning_devguard.checkpoint.loading.read import TRUST, FileContents, NeedsTrustError, manifest_of, read_metadata
from lightning_devguard.findings import Finding, dtype_name, format_names, printable
from lightning_devguard.state import tree


@dataclass(frozen=True)
class Inspection:
    """`tensors`, `values` and `dtypes` count the weights. A finding of severity "error" stops plain `torch.load`.

    `report` is the stored report on the file's reload check, if one was found.
    """

    path: str
    kind: str
    format: str
    size_bytes: int
    epoch: int | None
    step: int | None
    devices: list[str]
    weights_at: list[str]
    tensors: int
    values: int
    dtypes: dict[str, int]
    prefixes: list[str]
    classes: list[str]
    checksums_verified: bool
    findings: list[Finding]
    report: Any = None

    @property
    def loads_anywhere(self) -> bool:
        return not any(finding.severity == "error" for finding in self.findings)

    def __str__(self) -> str:
        weights = f"{self.tensors:,} tensors, {self.values:,} values, in {', '.join(self.weights_at)}"
        rows = {
            "Kind": self.kind,
            "Format": f"{self.format}, {tqdm.format_sizeof(self.size_bytes, 'B')}",
            "Epoch": self.epoch,
            "Step": self.step,
            "Devices": ", ".join(self.devices) or None,
            "Weights": weights if self.weights_at else None,
            "Dtypes": ", ".join(f"{dtype} ({count})" for dtype, count in self.dtypes.items()) or None,
            "Prefixes": ", ".join(self.prefixes) or "none",
            "Classes": f"\n{'':12}".join(map(printable, self.classes)) or "none",
            "Damage": "none: all checksums match" if self.checksums_verified else "none seen, but it has no checksums",
            "Verdict": self.report and f"{self.report.headline()}, as stored when the file was checked",
        }
        stored = [
            one for one in getattr(self.report, "findings", ()) if one.severity != "note" or one.kind == "unverified"
        ]
        rows = {
            label: value if label == "Classes" else value and printable(str(value)) for label, value in rows.items()
        }
        lines = [
            printable(self.path),
            *(f"  {label:<10}{value}" for label, value in rows.items() if value is not None),
            "",
        ]
        lines += [f"{finding.severity}: {finding}" for finding in (*self.findings, *stored)]
        if self.loads_anywhere:
            function = "safetensors.torch.load_file" if self.format == Format.SAFETENSORS.value else "Plain torch.load"
            lines.append(f"{function} opens it on any machine.")
        return "\n".join(lines)


def inspect_file(path: str) -> Inspection:
    """Describe `path`. Raises `DamageError` if it is damaged, and `CheckpointError` if it is no checkpoint."""
    format = identify(path)
    checked = integrity.check(path, format)
    findings = []
    try:
        loaded = read_metadata(path, format, checked)
    except NeedsTrustError as error:
        if format is Format.SHARDED:
            raise
        findings.append(Finding("error", "needs-trust", path, error.args[0], TRUST))
        scan = checked.scans[path]
        loaded = FileContents(scan.literal, format, [scan])
    content = contents(loaded.content)
    with limited_recursion(path):
        chosen = [] if findings else best_candidates(all_weights(content))
    tensors = [leaf for weights in chosen for _, leaf in tree.tensors(weights.state, "", budget=sys.maxsize)]
    devices = loaded.devices
    classes = sorted({name for scan in loaded.scans for name in scan.refused})
    prefixes = _prefixes(chosen)
    fs, inner = fsspec.url_to_fs(path)
    return Inspection(
        path=path,
        kind=_kind(content, chosen, format, path),
        format=format.value,
        size_bytes=fs.du(inner) if format is Format.SHARDED else fs.size(inner),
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
        findings=findings + _obstacles(path, format, devices, [] if findings else classes, prefixes),
    )


def _number(content: Any, *names: str) -> int | None:
    values: list[Any] = [content.get(name) for name in names] if isinstance(content, Mapping) else []
    # Skip tensors: only their metadata was read.
    numbers = [value for value in values if hasattr(value, "__index__") and not hasattr(value, "__len__")]
    return int(numbers[0]) if numbers else None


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
    target = shlex.quote(f"{name.stem}-portable{name.suffix or '.ckpt'}")
    convert = f"use load_model, or run `lightning-devguard convert {shlex.quote(path)} {target}`."
    found = []
    if format is Format.SHARDED:
        message = "It is a folder of shards, which torch.load and a single-process Trainer cannot open."
        found.append(Finding("error", "sharded-folder", path, message, convert))
    elif foreign := [device for device in devices if device not in ("cpu", "meta")]:
        here = "such as this one" if not all(map(_is_available, foreign)) else "though this one has it"
        message = f"Its tensors are on {', '.join(foreign)}: plain torch.load fails on a machine without that, {here}."
        found.append(Finding("error", "device-tensors", foreign[0], message, f'pass map_location="cpu", {convert}'))
    if classes:
        message = f"It pickles {format_names(classes)}, which torch.load refuses under its default weights_only=True."
        found.append(Finding("error", "pickled-classes", classes[0], message, convert))
    if prefixes:
        message = f"Keys start with {prefixes[0]!r}, as under DataParallel or torch.compile; a plain model's do not."
        found.append(Finding("note", "wrapped-keys", prefixes[0], message, "load_model matches them to the model."))
    return found


def _is_available(device: str) -> bool:
    kind, _, index = device.partition(":")
    accelerator = torch.accelerator.current_accelerator()
    return accelerator is not None and accelerator.type == kind and int(index or 0) < torch.accelerator.device_count()
