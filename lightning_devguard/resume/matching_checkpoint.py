"""Find the portable checkpoint saved at the same step as one of Lightning's own, which lacks the RNG state."""

import contextlib
import glob
import os
import posixpath
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
from fsspec.core import url_to_fs

from lightning_devguard.checkpoint.filesystem import full_path
from lightning_devguard.checkpoint.loading.read import read
from lightning_devguard.checkpoint.manifest import DEFAULT_FOLDER, CheckpointError, Manifest
from lightning_devguard.state.memory import available_bytes

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


def _candidates(folder: str, step: int) -> Iterator[str]:
    filesystem, root = url_to_fs(folder)
    for name in filesystem.glob(f"{glob.escape(root)}/epoch=*-step={step}*.ckpt"):
        # One checkpoint is in memory already. Skip the second rather than risk running out of memory.
        if 2 * filesystem.size(name) < available_bytes():
            yield full_path(filesystem, name)


def _same_weights(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> bool:
    weights, others = ours["state_dict"], theirs["state_dict"]
    tensors = [(value, others.get(key)) for key, value in weights.items() if isinstance(value, torch.Tensor)]
    return bool(tensors) and all(
        isinstance(other, torch.Tensor) and value.dtype == other.dtype and torch.equal(value, other)
        for value, other in tensors
    )


def find_matching_checkpoint(
    trainer: "Trainer", checkpoint: Mapping[str, Any], path: str, dirpath: str | os.PathLike[str] | None
) -> tuple[str, Manifest] | None:
    """A portable file with the step and the same weights of `checkpoint`, in the guard's folder or a default one."""
    here = posixpath.dirname(path if "://" in path else os.path.abspath(path).replace(os.sep, "/"))
    parents = [] if path.startswith(("http://", "https://")) else [posixpath.dirname(here), here]
    folders = [f"{home}/{DEFAULT_FOLDER}" for home in (*parents, trainer.default_root_dir)]
    step = checkpoint["global_step"]
    for folder in dict.fromkeys(folders if dirpath is None else [os.fspath(dirpath), *folders]):
        # The user did not name these files, so one that cannot be read is no fault.
        with contextlib.suppress(OSError):
            for candidate in _candidates(folder, step):
                with contextlib.suppress(CheckpointError):
                    content = read(candidate).content
                    manifest = Manifest.of(content)
                    if manifest and manifest.step == step and _same_weights(content, checkpoint):
                        return candidate, manifest
    return None
