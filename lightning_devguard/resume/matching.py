"""Find the portable checkpoint from the same point of a run as one of Lightning's own files."""

import contextlib
import os
import posixpath
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from lightning_devguard.compat.loops import saved_position
from lightning_devguard.files.filesystem import find_files
from lightning_devguard.files.manifest import DEFAULT_FOLDER, CheckpointError, Manifest
from lightning_devguard.files.placeholders import refused_entries
from lightning_devguard.files.read import read
from lightning_devguard.resume.saved_run import has_place_in_epoch
from lightning_devguard.state.memory import available_bytes

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


@dataclass(frozen=True)
class Match:
    """A portable file from the same point of a run as one of Lightning's own, and its loop counters."""

    path: str
    manifest: Manifest
    loops: dict[str, Any]
    validated_since: bool


def _same_point(content: dict[str, Any], checkpoint: dict[str, Any], manifest: Manifest) -> bool:
    """One step has several: an epoch's last validation comes before its end, and a step may take several batches."""
    ours = saved_position(content)
    theirs = saved_position(checkpoint)
    if manifest.step != checkpoint["global_step"] or ours is None or theirs is None:
        return False
    if theirs.between_epochs:
        return ours.between_epochs
    same_batch = (ours.epoch, ours.batches) == (theirs.epoch, theirs.batches)
    return same_batch and has_place_in_epoch(manifest) and not any(refused_entries(content["loops"], "loops"))


def _validation_counts(checkpoint: dict[str, Any]) -> list[Any]:
    """What a validation changes in plateau schedulers and in EarlyStopping."""
    states = [*checkpoint.get("lr_schedulers", ()), *(checkpoint.get("callbacks") or {}).values()]
    counting = [
        state for state in states if isinstance(state, dict) and state.keys() & {"num_bad_epochs", "wait_count"}
    ]
    return [str(state.get(key)) for state in counting for key in ("last_epoch", "wait_count", "best_score")]


def _same_weights(saved: dict[str, Any], resumed: dict[str, Any]) -> bool:
    pairs = [(value, resumed.get(key)) for key, value in saved.items() if isinstance(value, torch.Tensor)]
    return bool(pairs) and all(isinstance(b, torch.Tensor) and a.dtype == b.dtype and a.equal(b) for a, b in pairs)


def _match_if_same(path: str, checkpoint: dict[str, Any]) -> Match | None:
    """The file at `path`, if it can be read and has the place and the weights of `checkpoint`."""
    try:
        content = read(path).content
        manifest = Manifest.of(content)
    except CheckpointError:
        return None
    if manifest is None or not _same_point(content, checkpoint, manifest):
        return None
    if not _same_weights(content["state_dict"], checkpoint["state_dict"]):
        return None
    validated_since = has_place_in_epoch(manifest) and _validation_counts(content) != _validation_counts(checkpoint)
    return Match(path, manifest, content["loops"], validated_since)


def find_matching_checkpoint(
    trainer: "Trainer", checkpoint: dict[str, Any], path: str, dirpath: str | os.PathLike[str] | None
) -> Match | None:
    """Find the portable file with the step and weights of one of Lightning's own, which lacks the RNG state.

    It is looked for in the guard's `dirpath` and in the default folders.
    """
    here = posixpath.dirname(path if "://" in path else os.path.abspath(path).replace(os.sep, "/"))
    parents = [] if path.startswith(("http://", "https://")) else [posixpath.dirname(here), here]
    folders = [f"{parent}/{DEFAULT_FOLDER}" for parent in (*parents, trainer.default_root_dir)]
    step = checkpoint["global_step"]
    for folder in dict.fromkeys(folders if dirpath is None else [os.fspath(dirpath), *folders]):
        # The user did not name these files, so one that cannot be read is no fault.
        with contextlib.suppress(CheckpointError):
            for candidate, size in find_files(folder, f"epoch=*-step={step}*.ckpt", maxdepth=1).items():
                # One checkpoint is in memory already. Skip the second rather than risk running out of memory.
                if 2 * size < available_bytes() and (match := _match_if_same(candidate, checkpoint)):
                    return match
    return None
