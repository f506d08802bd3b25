"""Rewrite any checkpoint as a file that opens anywhere."""

import io
import posixpath
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import IO, Any

import fsspec
import torch

from lightning_devguard.files import embedded, hub
from lightning_devguard.files.filesystem import exists
from lightning_devguard.files.find_weights import Weights, all_weights, best_candidates, is_lightning
from lightning_devguard.files.formats import Format
from lightning_devguard.files.keys import WRAPPERS, rename_state, strip_wrappers
from lightning_devguard.files.limits import limited_recursion
from lightning_devguard.files.manifest import CheckpointError
from lightning_devguard.files.pickle_scan import scan_opcodes
from lightning_devguard.files.placeholders import item_path
from lightning_devguard.files.read import FileContents, read
from lightning_devguard.findings import Finding, format_count, format_error, format_names, printable
from lightning_devguard.save.folder import open_folder
from lightning_devguard.save.snapshot import take_snapshot
from lightning_devguard.state import tree
from lightning_devguard.tools import replaced_objects
from lightning_devguard.tools.file_record import FileRecord, find_record
from lightning_devguard.tools.sanitize import Change, sanitize

_NO_WEIGHT = "dropped: only weights are kept"
_MOST_NAMES = 20


@dataclass(frozen=True)
class Conversion:
    """`carries` says what the target holds of the guard's record. An error among `findings` limits its use."""

    source: str
    target: str
    changes: list[Change]
    carries: list[str]
    findings: list[Finding]

    @property
    def is_faithful(self) -> bool:
        return not any(finding.severity == "error" for finding in self.findings)

    def __str__(self) -> str:
        lines = [f"Wrote {self.target} from {self.source}."]
        lines += [f"  {change.path}: {change.what}" for change in self.changes if change.what != _NO_WEIGHT]
        if left_out := [change.path for change in self.changes if change.what == _NO_WEIGHT]:
            lines.append(f"  Only the weights are kept, so these are dropped: {format_names(left_out, _MOST_NAMES)}")
        if not self.changes:
            lines.append("  Nothing had to change.")
        if self.carries:
            lines.append(f"It carries: {', '.join(self.carries)}.")
        for finding in self.findings:
            lines += [f"{finding.severity}: {finding.message}", f"  Fix: {finding.fix}"]
        return "\n".join(map(printable, lines))


def convert(
    source: str, target: str, *, overwrite: bool = False, weights_only: bool = True, folders: Sequence[str] = ()
) -> Conversion:
    """Write `source` as a file that plain `torch.load` opens, or with its weights alone as `.safetensors`.

    Either gets the guard's record of `source`, which is looked for nearby and in `folders`.
    """
    _require_free(target, overwrite)
    loaded = read(source, weights_only=weights_only)
    record = find_record(source, loaded.content, folders)
    texts = record.texts()
    findings = _findings_on_record(record, source, is_lightning(loaded.content))
    with limited_recursion(source):
        content, changes = sanitize(loaded.content)
        content = _strip_prefixes(content, changes)
        if target.endswith(".safetensors"):
            content, changes = _only_weights(content, changes, source)
        else:
            arguments, entries = replaced_objects.replaced_objects(loaded.content)
            findings += replaced_objects.findings_on(arguments, entries, source)
            if replaced := replaced_objects.describe([*entries, *arguments]):
                texts[embedded.REPLACED] = replaced.encode()
    _write(content, texts, target, overwrite)
    return Conversion(source, target, [*_changes_in_reading(loaded, source), *changes], record.parts(), findings)


def _findings_on_record(record: FileRecord, source: str, could_have_one: bool) -> list[Finding]:
    """What the user should know before shipping the file."""
    if record.stored is None:
        message = f"No report on {source} was found, so the new file has no verdict and no test vector."
        fix = "if a DeviceGuard has checked it, pass the guard's folder as --dir."
        return [Finding("note", "no-report", source, message, fix)] if could_have_one else []
    verdict = record.stored.report.verdict
    if verdict == "pass":
        return []
    message = f'The verdict on {source} is "{verdict}", and converting it does not change that.'
    fix = f"read why with `lightning-devguard inspect {shlex.quote(source)}`."
    return [Finding("warning", "not-passed", source, message, fix)]


def _changes_in_reading(loaded: FileContents, source: str) -> list[Change]:
    changes = _changes_of_layout(loaded, source)
    if devices := [device for device in loaded.devices if device != "cpu"]:
        changes.append(Change("tensors", f"moved from {', '.join(devices)} to the CPU"))
    subclasses = {name for scan in loaded.scans for name in scan.tensor_classes.intersection(scan.refused)}
    return changes + [Change("tensors", f"each {name} became a plain tensor") for name in sorted(subclasses)]


def _changes_of_layout(loaded: FileContents, source: str) -> list[Change]:
    changes = []
    if layout := loaded.layout:
        names = format_names(map(posixpath.basename, layout.files), most=1)
        changes.append(Change("the file", f"{'joined' if layout.files[1:] else 'read'} from {names}"))
        settings = hub.ADAPTER_CONFIG if layout.is_adapter else hub.CONFIG
        if exists(f"{layout.folder}/{settings}"):
            changes.append(Change(settings, "not copied. Keep that file too, since the model is built from it"))
    elif part := hub.part_of_whole(source):
        changes.append(Change("the file", f"only {part} of the weights; convert its folder to get them all"))
    if loaded.format is Format.SHARDED:
        changes.append(Change("the file", "joined from a sharded folder"))
    if loaded.format is Format.PRE_ZIP:
        changes.append(Change("the file", "rewritten from the format that torch used before 1.6"))
    return changes


def _strip_prefixes(content: Any, changes: list[Change]) -> Any:
    for weights in reversed(all_weights(content)):
        mapping = strip_wrappers(weights.state)
        renamed = {old: new for old, new in mapping.items() if old != new}
        if renamed:
            changes.append(Change(_path(weights.location) or "keys", _describe_renaming(renamed)))
            content = _replaced(content, weights.location, rename_state(weights.state, mapping))
    return content


def _describe_renaming(renamed: Mapping[str, str]) -> str:
    stripped = [f"{name}." for name in WRAPPERS if any(a.count(name) > b.count(name) for a, b in renamed.items())]
    old, new = next(iter(renamed.items()))
    return f"stripped {' and '.join(stripped)} from {format_count(len(renamed), 'key')} ({old} is now {new})"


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
    changes += [Change(path, _NO_WEIGHT) for path in _dropped_paths(content, locations, ())]
    tensors: dict[str, torch.Tensor] = {}
    addresses: set[int] = set()
    for weights in chosen:
        prefix = f"{weights.label}." if len(chosen) > 1 else ""
        if prefix:
            changes.append(Change(_path(weights.location), f"its keys now start with {prefix}"))
        for key, tensor in _tensors_of(weights, changes, source).items():
            tensors[prefix + key] = _storable(tensor, item_path(_path(weights.location), key), addresses, changes)
    return tensors, changes


def _tensors_of(weights: Weights, changes: list[Change], source: str) -> dict[str, torch.Tensor]:
    tensors = {}
    for key, value in weights.state.items():
        where = item_path(_path(weights.location), key)
        if isinstance(value, torch.Tensor):
            tensors[key] = value
        elif tree.tensors(value, where) and not key.endswith("_extra_state"):
            cause = f"{where} in {source} holds packed weights, which safetensors cannot store."
            raise CheckpointError(cause, "convert it to a .pt.")
        else:
            changes.append(Change(where, "dropped: it is not a tensor"))
    return tensors


def _storable(tensor: torch.Tensor, where: str, addresses: set[int], changes: list[Change]) -> torch.Tensor:
    """A dense tensor whose memory is at none of the `addresses`, to which its own is added."""
    if tensor.layout is not torch.strided:
        changes.append(Change(where, "a sparse tensor became dense"))
    tensor = tensor.detach().to_dense().contiguous()
    if tensor.numel() and tensor.untyped_storage().data_ptr() in addresses:
        changes.append(Change(where, "copied, since tensors in a safetensors file cannot share memory"))
        tensor = tensor.clone()
    addresses.add(tensor.untyped_storage().data_ptr())
    return tensor


def _dropped_paths(node: Any, locations: list[tuple[Any, ...]], here: tuple[Any, ...]) -> list[str]:
    if here in locations:
        return []
    if not any(location[: len(here)] == here for location in locations):
        return [_path(here)]
    items = node.items() if isinstance(node, Mapping) else enumerate(node)
    return [path for key, item in items for path in _dropped_paths(item, locations, (*here, key))]


def _write(content: Any, texts: Mapping[str, bytes], target: str, overwrite: bool) -> None:
    fs, inner = fsspec.url_to_fs(target)
    folder, name = posixpath.split(inner)
    try:
        open_folder(fs.unstrip_protocol(folder)).write(name, partial(_fill, content, texts, target, overwrite))
    except CheckpointError:
        raise
    except Exception as error:
        raise CheckpointError(f"{target} could not be written: {format_error(error)}.") from error


def _fill(content: Any, texts: Mapping[str, bytes], target: str, overwrite: bool, file: IO[bytes]) -> None:
    """Write the temporary file that becomes `target`, unless this raises."""
    if target.endswith(".safetensors"):
        embedded.save_safetensors(content, texts, file)
    elif refused := scan_opcodes(io.BytesIO(take_snapshot(content).pickled())).refused:
        raise ValueError(f"plain torch.load would still refuse {', '.join(refused)}")
    else:
        embedded.save_archive(content, texts, file)
    # Another process may have taken the name during a long conversion.
    _require_free(target, overwrite)


def _require_free(target: str, overwrite: bool) -> None:
    fs, inner = fsspec.url_to_fs(target)
    if fs.isdir(inner):
        raise CheckpointError(f"{target} is a folder.", "give the name of the file to write.")
    if not overwrite and fs.exists(inner):
        raise CheckpointError(f"{target} already exists.", "choose another name, or pass --force to overwrite it.")
