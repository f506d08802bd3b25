"""The best file so far: how each later file's manifest points to it, and how a resumed run finds it again."""

import contextlib
import posixpath
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from lightning_devguard.compat.lightning import SHARDED_REST
from lightning_devguard.files.filesystem import exists, list_folder
from lightning_devguard.files.integrity import require_intact
from lightning_devguard.files.latest import peek_manifest
from lightning_devguard.files.manifest import MANIFEST_KEY, CheckpointError
from lightning_devguard.save.folder import checkpoint_stem

_FIELDS = {"monitor": str, "mode": str, "score": float, "epoch": int, "step": int, "created_ns": int}


@dataclass(frozen=True)
class BestFile:
    """A portable file that had the best score when it was saved. `created_ns` is that of its manifest."""

    path: str
    monitor: str
    mode: str
    score: float
    epoch: int
    step: int
    created_ns: int

    @classmethod
    def at(cls, path: str, pointer: Mapping[str, Any]) -> "BestFile":
        """The file that a manifest's `best` entry describes, given where it lies."""
        return cls(path, **{name: pointer[name] for name in _FIELDS})

    def pointer(self, seen_from: str) -> dict[str, Any]:
        """The `best` entry for a file in the folder `seen_from`. Its path is relative, so that folders may move."""
        folder = posixpath.dirname(self.path.replace("\\", "/"))
        relative = posixpath.relpath(folder, seen_from.replace("\\", "/"))
        return {name: getattr(self, name) for name in _FIELDS} | {"folder": relative}


def pointer_in(checkpoint: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """The `best` entry of the checkpoint's manifest, if it has a whole one."""
    manifest = checkpoint.get(MANIFEST_KEY)
    pointer = manifest.get("best") if isinstance(manifest, Mapping) else None
    if not isinstance(pointer, Mapping):
        return None
    expected = _FIELDS | {"folder": str}
    return pointer if all(isinstance(pointer.get(name), kind) for name, kind in expected.items()) else None


def find_best(pointer: Mapping[str, Any], resumed: str, own_folder: str) -> BestFile | None:
    """The intact file that the manifest of the file `resumed` points to, if it is still there."""
    for path in _candidates(pointer, resumed, own_folder):
        with contextlib.suppress(CheckpointError):
            rest = f"{path}/{SHARDED_REST}"
            manifest = peek_manifest(rest if exists(rest) else path) or {}
            if manifest.get("created_ns") == pointer["created_ns"]:
                require_intact(path)
                return BestFile.at(path, pointer)
    return None


def _candidates(pointer: Mapping[str, Any], resumed: str, own_folder: str) -> Iterator[str]:
    """Files of the right name in the likely folders, and then the resumed file, which the user may have renamed."""
    stem = checkpoint_stem(pointer["epoch"], pointer["step"])
    folders = [_near(resumed, f"../{pointer['folder']}"), _near(resumed, ".."), own_folder]
    for folder in dict.fromkeys(folders):
        with contextlib.suppress(CheckpointError):
            names = list_folder(folder)
            yield from (f"{folder}/{name}" for name in names if name.startswith(stem) and name.endswith(".ckpt"))
    yield _near(resumed, ".")


def _near(location: str, relative: str) -> str:
    """Follow a relative path from a local path or a URL, staying on its filesystem."""
    fs, inner = fsspec.url_to_fs(location)
    path = posixpath.normpath(f"{inner}/{relative}")
    return path if isinstance(fs, LocalFileSystem) else fs.unstrip_protocol(path)
