"""What in a checkpoint would stop a loader elsewhere: mended where nothing is lost, and named otherwise."""

import io
import itertools
import pickle
import sys
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from lightning_devguard.compat.lightning import HYPERPARAMETER_KEYS
from lightning_devguard.findings import Finding
from lightning_devguard.save.snapshot import take_snapshot, write_archive
from lightning_devguard.state import tree

_CONTAINERS = (dict, OrderedDict, list, tuple)
_ALWAYS_ACCEPTED = {str, int, float, bool, type(None), torch.Tensor}
_MOST_NOTES = 100


def with_plain_numbers(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Replace the NumPy scalars that a schedule such as `np.cos` leaves in schedulers and optimizers."""
    keys = ("lr_schedulers", "optimizer_states")
    parts = {key: checkpoint[key] for key in keys if key in checkpoint}
    return checkpoint | tree.map_plain(_plain_number, parts, unchanged=_ALWAYS_ACCEPTED)


def _plain_number(value: Any) -> Any:
    # Narrower floats stay: as Python numbers they would round differently from here on.
    if type(value) is np.float64 or isinstance(value, (np.integer, np.bool_)):
        return value.item()
    return value


def portability_notes(checkpoint: dict[str, Any]) -> list[Finding]:
    """A note for each value that `weights_only=True` will refuse, and each device argument that becomes the CPU."""
    notes = (note for path, value in _values(checkpoint) if (note := _note(path, value)))
    found = list(itertools.islice(notes, _MOST_NOTES + 1))
    if len(found) > _MOST_NOTES:
        message = f"From {found[-1].path} on, values that weights_only=True refuses are no longer listed."
        found[-1] = replace(found[-1], message=message)
    return found


def unpicklable_path(checkpoint: dict[str, Any]) -> str | None:
    """The first value that keeps `checkpoint` from being saved."""
    for path, value in _values(checkpoint):
        try:
            take_snapshot(value)
        except Exception:
            return path
    return None


def _contents(value: Any) -> Iterator[tuple[str, Any]] | None:
    """What a plain container holds, with its keys. An object counts as one value, as it does to the user."""
    if type(value) not in _CONTAINERS:
        return None
    is_dict = isinstance(value, dict)
    keys = ((".keys()", key) for key in value if type(key) is not str) if is_dict else ()
    if _ALWAYS_ACCEPTED.issuperset(map(type, value.values() if is_dict else value)):
        return iter(keys)  # this spares making a path for each weight
    return itertools.chain(tree.children(value) or (), keys)


def _values(checkpoint: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Each value in the checkpoint that is not plain, with its path."""
    for key, part in checkpoint.items():
        leaves = tree.walk(part, str(key), budget=sys.maxsize, children_of=_contents).leaves
        yield from ((path, leaf) for path, leaf in leaves if type(leaf) not in _ALWAYS_ACCEPTED)


def _note(path: str, value: Any) -> Finding | None:
    if isinstance(value, torch.device):
        if value.type in ("cpu", "meta") or not path.startswith(HYPERPARAMETER_KEYS):
            return None
        message = f"{path} is the device {value}. The portable checkpoint says cpu instead, so that it loads anywhere."
        fix = "use self.device in the model, or pass that argument again to load_from_checkpoint."
        return Finding("note", "device-argument", path, message, fix)
    if not _is_refused(value):
        return None
    kind = value if isinstance(value, type) else type(value)
    name = f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
    message = (
        f"{path} is {'the class' if kind is value else 'of type'} {name}, which weights_only=True, the default of "
        "torch.load and load_from_checkpoint, refuses. It accepts tensors, numbers, strings and plain containers."
    )
    remedy = "store a plain value instead"
    if path.startswith(HYPERPARAMETER_KEYS):
        remedy = "pass a plain value or leave it out with save_hyperparameters(ignore=...)"
    fix = f"{remedy}; or load with weights_only=False; or run `lightning-devguard convert` on the file."
    return Finding("note", "refused-by-weights-only", path, message, fix)


def _is_refused(value: Any) -> bool:
    archive = io.BytesIO()
    write_archive(replace(take_snapshot(value), storages=[]), archive)
    archive.seek(0)
    try:
        return bool(torch.serialization.get_unsafe_globals_in_checkpoint(archive))
    except pickle.UnpicklingError:
        return True
