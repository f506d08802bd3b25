"""Name the hyperparameters that point at a file which loading reads. Other machines do not have that file."""

import os
import sys
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from lightning_devguard.findings import Finding, printable
from lightning_devguard.state import tree

# Native code reads these, so Python does not see them being opened.
_NATIVE_SUFFIXES = (".safetensors", ".onnx", ".h5", ".hdf5")
_CODE_SUFFIXES = (".py", ".pyc")


def _named_paths(hyperparameters: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    for name, value in hyperparameters.items():
        for path, leaf in tree.walk(value, str(name), opaque=(os.PathLike,)).leaves:
            if isinstance(leaf, (str, os.PathLike)) and os.path.exists(leaf):
                yield path, os.fsdecode(leaf)


def _is_read(named: Path, opened: Collection[Path]) -> bool:
    if named.is_file():
        return named in opened or named.suffix in _NATIVE_SUFFIXES
    # Much is read under a folder as wide as "." or the home folder, whatever the hyperparameter is for.
    if Path.cwd().is_relative_to(named) or Path(sys.prefix).is_relative_to(named):
        return False
    return any(path.is_relative_to(named) for path in opened)


def local_file_notes(hyperparameters: Any, opened: Collection[str]) -> list[Finding]:
    """`opened` are the absolute paths that the constructor has read. Call this in the project's folder."""
    if not isinstance(hyperparameters, Mapping):
        return []
    read = {Path(path) for path in opened if not path.endswith(_CODE_SUFFIXES)}
    notes = []
    for name, value in _named_paths(hyperparameters):
        if _is_read(Path(os.path.abspath(value)), read):
            message = (
                f"The hyperparameter {name} names {printable(value)}, which the constructor reads. "
                "The checkpoint will not load on a machine that lacks it."
            )
            fix = (
                "send it along with the checkpoint. If it only holds the weights that training starts from, "
                "load them outside __init__, or pass None for it to load_from_checkpoint."
            )
            notes.append(Finding("note", "needs-local-file", name, message, fix))
    return notes
