"""Find the weights and the settings in a folder laid out as on the Hugging Face Hub, or through its shard index."""

import contextlib
import os
import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import PureWindowsPath
from typing import Any

import fsspec

from lightning_devguard.files.filesystem import exists, list_folder, open_file
from lightning_devguard.files.formats import DamageError
from lightning_devguard.files.limits import MAX_INDEX_BYTES
from lightning_devguard.files.manifest import CheckpointError
from lightning_devguard.files.safetensors_header import parse_json
from lightning_devguard.findings import format_names

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_STEM = "adapter_model"
_STEMS = ("model", "pytorch_model", "diffusion_pytorch_model", "open_clip_model", "open_clip_pytorch_model")
_SUFFIXES = (".safetensors", ".bin")
_NUMBERED = re.compile(r"-(?P<number>\d{1,6})-of-(?P<count>\d{1,6})(?=\.)")
# A variant's index is called, for instance, model.safetensors.index.fp16.json.
_INDEX = re.compile(r"(?P<stem>.+)(?P<suffix>\.safetensors|\.bin)\.index(?P<variant>\.\w+)?\.json")


@dataclass(frozen=True)
class Layout:
    """The files that hold one set of weights. `promised` has the keys that an index expects in each of them."""

    folder: str
    files: list[str]
    promised: dict[str, list[str]] = field(default_factory=dict)

    @property
    def is_adapter(self) -> bool:
        return os.path.basename(self.files[0]).startswith(ADAPTER_STEM)


def folder_of(path: str) -> str:
    return os.path.dirname(path) or "."


def read_settings(folder: str, name: str) -> dict[str, Any] | None:
    """The content of the JSON file `name` in `folder`, or None if there is no such file."""
    return _read_json(path, "text") if exists(path := f"{folder}/{name}") else None


def _read_json(path: str, what: str) -> dict[str, Any]:
    with open_file(path) as stream:
        return parse_json(stream.read(MAX_INDEX_BYTES + 1), what, path)


def find_layout(path: str) -> Layout:
    """The layout of a folder or of a shard index. Raises if a shard is missing."""
    fs, inner = fsspec.url_to_fs(path)
    layout = _of_folder(path.rstrip("/")) if fs.isdir(inner) else _of_index(path)
    missing = [os.path.basename(file) for file in layout.files if not exists(file)]
    if len(missing) > 1:
        raise DamageError(path, f"is incomplete: the shards {format_names(missing)} are missing")
    if missing:
        noun = "shard" if len(layout.files) > 1 else "file"
        raise DamageError(path, f"is incomplete: the {noun} {missing[0]} is missing")
    return layout


def _of_index(path: str) -> Layout:
    places = _read_json(path, "shard index").get("weight_map")
    if not (isinstance(places, dict) and places and all(isinstance(name, str) for name in places.values())):
        raise DamageError(path, "is damaged: it has no weight_map from keys to file names")
    promised = defaultdict(list)
    for key, name in places.items():
        promised[name].append(key)
    for name in promised:
        if not _stays_inside(name):
            raise DamageError(path, f"is damaged: it names the shard {name!r}, which is not in its folder")
    by_path = {f"{folder_of(path)}/{name}": promised[name] for name in sorted(promised)}
    return Layout(folder_of(path), list(by_path), by_path)


def _stays_inside(name: str) -> bool:
    # A Windows path splits at both kinds of slash. "::" would chain another file system.
    path = PureWindowsPath(name)
    return bool(name) and not (path.anchor or ".." in path.parts or "::" in name)


def _whole_name(name: str) -> str:
    """What the weights that this shard, index or file belongs to would be called as a single file."""
    if index := _INDEX.fullmatch(name):
        return index["stem"] + (index["variant"] or "") + index["suffix"]
    return _NUMBERED.sub("", name)


def _sets_of_weights(folder: str) -> dict[str, list[str]]:
    """The folder's files of weights and their indexes, grouped by the name that each set would have as one file."""
    groups = defaultdict(list)
    for name in list_folder(folder):
        if not name.startswith(".") and (whole := _whole_name(name)).endswith(_SUFFIXES):
            groups[whole].append(name)
    return groups


def _of_folder(folder: str) -> Layout:
    groups = _sets_of_weights(folder)
    # A download often has every JSON file, and so the index of a format whose shards were not wanted.
    groups_with_data = [whole for whole, names in groups.items() if any(_has_data(folder, name) for name in names)]
    whole = _choose(groups_with_data, folder) or _choose(list(groups), folder)
    if not whole:
        raise CheckpointError(f"{folder} is a folder, and holds no model's weights.", "pass a file in it.")
    names = groups[whole]
    if whole in names:
        return Layout(folder, [f"{folder}/{whole}"])
    if index := next(filter(_INDEX.fullmatch, names), None):
        return _of_index(f"{folder}/{index}")
    return Layout(folder, [f"{folder}/{name}" for name in _all_shards(names, folder)])


def _has_data(folder: str, name: str) -> bool:
    """Whether `name` holds weights, or is the index of a shard that is there."""
    try:
        return not _INDEX.fullmatch(name) or any(map(exists, _of_index(f"{folder}/{name}").files))
    except CheckpointError:
        return False


def _choose(wholes: list[str], folder: str) -> str:
    """The usual name wins, and safetensors before pickle. Nothing decides between a model and an adapter."""
    usual = _first_named(wholes, _STEMS) + _first_named(wholes, (ADAPTER_STEM,))
    # Other .bin files are seldom weights: training_args.bin, optimizer.bin.
    others = [name for name in wholes if name.endswith(".safetensors")]
    candidates = usual or others or [name for name in wholes if name.startswith(_STEMS)]
    if len(candidates) > 1:
        raise CheckpointError(
            f"{folder} holds several sets of weights: {format_names(candidates)}.",
            "pass the file, or the shard index, of the one that you want.",
        )
    return candidates[0] if candidates else ""


def _first_named(wholes: list[str], stems: tuple[str, ...]) -> list[str]:
    return [stem + suffix for suffix in _SUFFIXES for stem in stems if stem + suffix in wholes][:1]


def _all_shards(names: list[str], folder: str) -> list[str]:
    """Without an index, the numbers in the shards' names say which there must be."""
    numbers = [found for name in names if (found := _NUMBERED.search(name))]
    if len(counts := {int(found["count"]) for found in numbers}) > 1:
        raise CheckpointError(f"{folder} holds shards of several saves, and no index.", "remove the old shards.")
    first = min(int(numbers[0]["number"]), 1)
    width = len(numbers[0]["number"])
    # Some writers count from 0, and then end either at the count or one before it.
    last = max(counts.pop() - 1 + first, int(numbers[-1]["number"]))
    return [_NUMBERED.sub(rf"-{n:0{width}}-of-\g<count>", names[0]) for n in range(first, last + 1)]


def part_of_whole(path: str) -> str | None:
    """Words such as "part 2 of 3", if the file at `path` is one of several shards."""
    name = os.path.basename(path)
    if found := _NUMBERED.search(name):
        return f"part {int(found['number'])} of {int(found['count'])}" if int(found["count"]) > 1 else None
    # The user did not name the other files, so one that cannot be read is no fault.
    with contextlib.suppress(CheckpointError):
        for index in filter(_INDEX.fullmatch, list_folder(folder_of(path)) if name.endswith(_SUFFIXES) else ()):
            shards = [os.path.basename(file) for file in _of_index(f"{folder_of(path)}/{index}").files]
            if name in shards and len(shards) > 1:
                return f"part {shards.index(name) + 1} of {len(shards)}"
    return None
