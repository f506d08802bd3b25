"""Open `ckpt_path` for the Trainer: never a damaged file, and no code from it unless the user asked."""

import functools
import os
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from urllib.parse import urlparse

import torch
from fsspec.core import url_to_fs

from lightning_devguard.checkpoint.loading.formats import SHARD_INDEX, DamageError
from lightning_devguard.checkpoint.loading.integrity import require_intact
from lightning_devguard.checkpoint.manifest import CheckpointError
from lightning_devguard.compat.lightning import lightning_package
from lightning_devguard.compat.patching import patched
from lightning_devguard.resume.dropped_entries import DroppedEntry, drop_placeholders, read_with_placeholders

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


@dataclass(frozen=True)
class LoadedCheckpoint:
    """A checkpoint on the CPU, and the kind of device that its tensors were saved on, where that is known."""

    checkpoint: dict[str, Any]
    device: str | None
    dropped: list[DroppedEntry]


def open_checkpoint(
    trainer: "Trainer", load: Callable[..., Any], path: Any, weights_only: bool | None
) -> LoadedCheckpoint:
    """Load `path` through the strategy's `load`. If that refuses an object, do without the object where possible."""
    name, io = str(path), trainer.strategy.checkpoint_io
    io = getattr(io, "checkpoint_io", io)  # AsyncCheckpointIO wraps the one that loads.
    is_stock = (
        type(io).load_checkpoint is lightning_package(trainer).plugins.TorchCheckpointIO.load_checkpoint
        and not trainer.strategy.restore_checkpoint_after_setup
    )
    if is_stock and name.startswith(("http://", "https://")):
        # Lightning's default for a URL is to run the file's code.
        name, weights_only = _downloaded(name), weights_only is not False
    _require_usable(name, is_stock)
    if not is_stock:
        return LoadedCheckpoint(load(path, weights_only=weights_only), None, [])
    locations: set[str] = set()

    def keep_on_cpu(storage: Any, location: str) -> Any:
        locations.add(location)
        return storage

    dropped = []
    try:
        with patched(io, "load_checkpoint", functools.partial(io.load_checkpoint, map_location=keep_on_cpu)):
            checkpoint = load(path, weights_only=weights_only)
    except pickle.UnpicklingError:
        if weights_only is False:
            raise
        checkpoint = read_with_placeholders(name)
        dropped = list(drop_placeholders(trainer, checkpoint, name))
    devices = sorted({location.partition(":")[0] for location in locations}, key=lambda device: device == "cpu")
    return LoadedCheckpoint(checkpoint, next(iter(devices), None), dropped)


def _downloaded(url: str) -> str:
    """The copy of `url` in torch's hub cache, which is where Lightning will read it."""
    path = os.path.join(torch.hub.get_dir(), "checkpoints", os.path.basename(urlparse(url).path))
    if not os.path.exists(path):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        torch.hub.download_url_to_file(url, path)
    return path


def _require_usable(path: str, is_stock: bool) -> None:
    filesystem, inner = url_to_fs(path)
    if not filesystem.exists(inner):
        return  # Lightning's FileNotFoundError is clear, and scripts catch it.
    if is_stock and filesystem.exists(f"{inner}/{SHARD_INDEX}"):
        raise CheckpointError(
            f"{path} is a folder of shards, which this strategy does not read.\n"
            f"  Fix: join them with `lightning-devguard convert {path} joined.ckpt`, and resume from that file."
        )
    try:
        require_intact(path)
    except CheckpointError as error:
        # Another CheckpointIO or strategy may have a format of its own.
        if is_stock or isinstance(error, DamageError):
            raise
