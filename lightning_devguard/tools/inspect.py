"""Describe a checkpoint, and what would stop it from loading, without reading its tensors into memory."""

import os
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from numbers import Integral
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
from lightning_devguard.files.placeholders import contents, is_plain_type
from lightning_devguard.files.read import FileContents, NeedsTrustError, manifest_of, read_metadata
from lightning_devguard.findings import Finding, dtype_name
from lightning_devguard.state import tree
from lightning_devguard.tools import obstacles
from lightning_devguard.tools.file_record import find_record
from lightning_devguard.tools.inspection import Inspection
from lightning_devguard.tools.loading.adapters import adapter_settings
from lightning_devguard.tools.sizes import divide_bytes


def inspect_file(path: str, folders: Sequence[str] = ()) -> Inspection:
    """Describe `path`, with the guard's record of it if that lies in the file, nearby or in one of `folders`.

    Raises:
        DamageError: The file is damaged.
        CheckpointError: It is not a checkpoint.
    """
    format = identify(path)
    checked = integrity.check(path, format)
    loaded, refusal = _read(path, format, checked)
    content = contents(loaded.content)
    with limited_recursion(path):
        chosen = [] if refusal else best_candidates(all_weights(content))
    tensors = _tensors(chosen)
    classes = _classes(loaded)
    prefixes = _prefixes(chosen)
    files = loaded.layout.files if loaded.layout else []
    size = _size_bytes(path, format, files)
    bytes_in, largest_other = divide_bytes(content, chosen, size)
    shard = None if loaded.layout else hub.part_of_whole(path)
    kind = _hub_kind(path, loaded.layout, chosen) or _kind(content, chosen, format, path)
    record = find_record(path, content, folders)
    return Inspection(
        path=path,
        kind=f"{shard} of a sharded {kind}" if shard else kind,
        format=format.value,
        size_bytes=size,
        epoch=_number(content, "epoch", "current_epoch", "epochs"),
        step=_number(content, "global_step", "step", "steps", "iteration", "iter"),
        devices=loaded.devices,
        weights_at=_labels(chosen),
        tensors=len(tensors),
        values=sum(map(torch.Tensor.numel, tensors)),
        dtypes=_count_dtypes(tensors),
        prefixes=prefixes,
        classes=classes,
        checksums_verified=checked.checksummed,
        findings=[
            *refusal,
            *obstacles.of_shard(path, shard),
            *obstacles.of_format(path, format, loaded.devices, [] if refusal else classes),
            *obstacles.of_keys(prefixes),
            *obstacles.of_rebuilding(path, content),
        ],
        bytes_in=bytes_in,
        largest_other=largest_other,
        files=list(map(os.path.basename, files)),
        report=record.stored.report if record.stored else None,
        recorded=record.parts(),
    )


def _read(path: str, format: Format, checked: integrity.Checked) -> tuple[FileContents, list[Finding]]:
    """The file without its tensor data. If the safe loader refuses it: its plain values alone, and why."""
    try:
        return read_metadata(path, format, checked), []
    except NeedsTrustError as error:
        if format in (Format.SHARDED, Format.HUB):
            raise
        scan = checked.scans[path]
        return FileContents(scan.literal, format, [scan]), [
            Finding("error", "needs-trust", path, error.cause, error.fix)
        ]


def _classes(loaded: FileContents) -> list[str]:
    """What plain `torch.load` would refuse. Built-in types come last, since they say least about the file."""
    names = {name for scan in loaded.scans for name in scan.refused}
    return sorted(names, key=lambda name: (is_plain_type(name), name))


def _tensors(chosen: list[Weights]) -> list[torch.Tensor]:
    return [leaf for weights in chosen for _, leaf in tree.tensors(weights.state, "", budget=sys.maxsize)]


def _labels(chosen: list[Weights]) -> list[str]:
    return [weights.label for weights in chosen]


def _count_dtypes(tensors: list[torch.Tensor]) -> dict[str, int]:
    return dict(Counter(dtype_name(tensor.dtype) for tensor in tensors).most_common())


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
        return _adapter_kind(adapter)
    if layout is None:
        return None
    settings = hub.read_settings(layout.folder, hub.CONFIG) or {}
    names = (settings.get(key) for key in ("architectures", "architecture", "_class_name", "model_type"))
    name = next((name[0] if isinstance(name, list) else name for name in names if name), None)
    return f"weights of {name}" if name else "state dict"


def _adapter_kind(settings: Mapping[str, Any]) -> str:
    rank = settings.get("r")
    details = ", ".join(str(detail) for detail in (settings.get("peft_type"), rank and f"rank {rank}") if detail)
    kind = f"PEFT adapter ({details})" if details else "PEFT adapter"
    return f"{kind}, to be added to {settings.get('base_model_name_or_path') or 'a base model'}"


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
