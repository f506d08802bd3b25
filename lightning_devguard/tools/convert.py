"""Rewrite any checkpoint as a file that opens anywhere."""

import io
import posixpath
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import IO, Any

import fsspec
import safetensors.torch
import torch

from lightning_devguard.files import hub
from lightning_devguard.files.filesystem import exists
from lightning_devguard.files.find_weights import all_weights, best_candidates
from lightning_devguard.files.formats import Format
from lightning_devguard.files.keys import WRAPPERS, rename_state, strip_wrappers
from lightning_devguard.files.limits import limited_recursion
from lightning_devguard.files.manifest import CheckpointError
from lightning_devguard.files.pickle_scan import scan_opcodes
from lightning_devguard.files.placeholders import item_path
from lightning_devguard.files.read import FileContents, read
from lightning_devguard.findings import format_count, format_error, format_names, printable
from lightning_devguard.save.folder import open_folder
from lightning_devguard.save.snapshot import take_snapshot
from lightning_devguard.state import tree
from lightning_devguard.tools.sanitize import Change, sanitize


@dataclass(frozen=True)
class Conversion:
    source: str
    target: str
    changes: list[Change]

    def __str__(self) -> str:
        lines = [f"  {change.path}: {change.what}" for change in self.changes] or ["  Nothing had to change."]
        return "\n".join(map(printable, [f"Wrote {self.target} from {self.source}.", *lines]))


def convert(source: str, target: str, *, overwrite: bool = False, weights_only: bool = True) -> Conversion:
    """Write `source` as a file that plain `torch.load` opens, or as weights alone for a `.safetensors` target."""
    _require_free(target, overwrite)
    loaded = read(source, weights_only=weights_only)
    with limited_recursion(source):
        content, changes = sanitize(loaded.content)
        content = _strip_prefixes(content, changes)
        if target.endswith(".safetensors"):
            content, changes = _only_weights(content, changes, source)
    fs, inner = fsspec.url_to_fs(target)
    folder, name = posixpath.split(inner)
    try:
        open_folder(fs.unstrip_protocol(folder)).write(name, partial(_fill, content, target, overwrite))
    except CheckpointError:
        raise
    except Exception as error:
        raise CheckpointError(f"{target} could not be written: {format_error(error)}.") from error
    return Conversion(source, target, [*_changes_in_reading(loaded, source), *changes])


def _changes_in_reading(loaded: FileContents, source: str) -> list[Change]:
    changes = []
    if layout := loaded.layout:
        names = format_names((posixpath.basename(file) for file in layout.files), most=1)
        changes.append(Change("the file", f"{'joined' if layout.files[1:] else 'read'} from {names}"))
        if exists(f"{layout.folder}/{(settings := hub.ADAPTER_CONFIG if layout.is_adapter else hub.CONFIG)}"):
            changes.append(Change(settings, "not copied: keep it, since the model is built from it"))
    elif part := hub.part_of_whole(source):
        changes.append(Change("the file", f"only {part} of the weights; convert its folder to get them all"))
    if loaded.format is Format.SHARDED:
        changes.append(Change("the file", "joined from a sharded folder"))
    if loaded.format is Format.PRE_ZIP:
        changes.append(Change("the file", "rewritten from the pre-zip format"))
    if devices := [device for device in loaded.devices if device != "cpu"]:
        changes.append(Change("tensors", f"moved from {', '.join(devices)} to the CPU"))
    subclasses = {name for found in loaded.scans for name in found.tensor_classes if name in found.refused}
    return changes + [Change("tensors", f"each {name} became a plain tensor") for name in sorted(subclasses)]


def _strip_prefixes(content: Any, changes: list[Change]) -> Any:
    for weights in reversed(all_weights(content)):
        mapping = strip_wrappers(weights.state)
        renamed = {old: new for old, new in mapping.items() if old != new}
        if renamed:
            lost = [n for n in WRAPPERS if any(a.count(n) > b.count(n) for a, b in renamed.items())]
            old, new = next(iter(renamed.items()))
            keys = format_count(len(renamed), "key")
            what = f"stripped {' and '.join(f'{name}.' for name in lost)} from {keys} ({old} is now {new})"
            changes.append(Change(_path(weights.location) or "keys", what))
            content = _replaced(content, weights.location, rename_state(weights.state, mapping))
    return content


def _path(location: tuple[Any, ...]) -> str:
    return item_path(_path(location[:-1]), location[-1]) if location else ""


def _replaced(node: Any, location: tuple[Any, ...], value: Any) -> Any:
    if not location:
        return value
    items = list(node) if isinstance(node, tuple) else node
    items[location[0]] = _replaced(items[location[0]], location[1:], value)
    return tuple(items) if isinstance(node, tuple) else items


def _only_weights(content: Any, changes: list[Change], source: str) -> tuple[dict[str, torch.Tensor], list[Change]]:
    chosen = best_candidates(all_weights(content))
    if not chosen:
        raise CheckpointError(f"{source} holds no named weights for a safetensors file.", "convert it to a .pt.")
    locations = [weights.location for weights in chosen]
    kept = ("the file", "keys", *map(_path, locations))
    changes = [change for change in changes if change.path in kept or change.path.startswith(kept[2:])]
    changes += [Change(path, "dropped: only weights are kept") for path in _dropped_paths(content, locations, ())]
    tensors, seen = {}, set()
    for weights in chosen:
        prefix = f"{weights.label}." if len(chosen) > 1 else ""
        if prefix:
            changes.append(Change(_path(weights.location), f"its keys now start with {prefix}"))
        for key, value in weights.state.items():
            where = item_path(_path(weights.location), key)
            if not isinstance(value, torch.Tensor):
                if tree.tensors(value, where) and not key.endswith("_extra_state"):
                    raise CheckpointError(
                        f"{where} in {source} holds packed weights, which safetensors cannot store.",
                        "convert it to a .pt.",
                    )
                changes.append(Change(where, "dropped: it is no tensor"))
                continue
            if value.layout is not torch.strided:
                changes.append(Change(where, "a sparse tensor became dense"))
            value = value.detach().to_dense().contiguous()
            if value.numel() and value.untyped_storage().data_ptr() in seen:
                changes.append(Change(where, "copied: safetensors shares no memory"))
                value = value.clone()
            seen.add(value.untyped_storage().data_ptr())
            tensors[prefix + key] = value
    return tensors, changes


def _dropped_paths(node: Any, locations: list[tuple[Any, ...]], here: tuple[Any, ...]) -> list[str]:
    if here in locations:
        return []
    if not any(location[: len(here)] == here for location in locations):
        return [_path(here)]
    items = node.items() if isinstance(node, Mapping) else enumerate(node)
    return [path for key, item in items for path in _dropped_paths(item, locations, (*here, key))]


def _fill(content: Any, target: str, overwrite: bool, file: IO[bytes]) -> None:
    """Write the temporary file that becomes `target`, unless this raises."""
    if target.endswith(".safetensors"):
        file.write(safetensors.torch.save(content, metadata={"format": "pt"}))
    elif refused := scan_opcodes(io.BytesIO(take_snapshot(content).pickled())).refused:
        raise ValueError(f"plain torch.load would still refuse {', '.join(refused)}")
    else:
        torch.save(content, file)
    # Another process may have taken the name during a long conversion.
    _require_free(target, overwrite)


def _require_free(target: str, overwrite: bool) -> None:
    fs, inner = fsspec.url_to_fs(target)
    if fs.isdir(inner):
        raise CheckpointError(f"{target} is a folder.", "give the name of the file to write.")
    if not overwrite and fs.exists(inner):
        raise CheckpointError(f"{target} already exists.", "choose another name, or pass --force to overwrite it.")
