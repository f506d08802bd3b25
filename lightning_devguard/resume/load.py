"""Open the files that a resume needs: never a damaged one, and running no code from one unless the user asked."""

import contextlib
import os
import pickle
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any
from urllib.parse import urlparse

import torch

from lightning_devguard.compat.events import Event, Events
from lightning_devguard.compat.lightning import (
    AVERAGING_KEY,
    HYPERPARAMETER_KEYS,
    HYPERPARAMETER_TYPE_KEYS,
    TRAINED_WEIGHTS_KEY,
    lightning_package,
)
from lightning_devguard.files.filesystem import exists
from lightning_devguard.files.formats import SHARD_INDEX, DamageError
from lightning_devguard.files.integrity import require_intact
from lightning_devguard.files.manifest import CheckpointError
from lightning_devguard.files.placeholders import RefusedEntry, refused_entries
from lightning_devguard.files.read import NeedsTrustError, read
from lightning_devguard.findings import Finding, format_names
from lightning_devguard.state.ownership import is_users

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_HYPERPARAMETERS = (*HYPERPARAMETER_KEYS, *HYPERPARAMETER_TYPE_KEYS)
_WEIGHTS = ("state_dict", TRAINED_WEIGHTS_KEY, AVERAGING_KEY, "callbacks", "loops")
_TRAINING = ("optimizer_states", "lr_schedulers")
_TRUST = "if you trust the file to run code, pass weights_only=False beside ckpt_path"


def open_checkpoint(
    trainer: "Trainer", events: Events, load: Callable[..., Any], path: Any, options: dict[str, Any]
) -> tuple[dict[str, Any], str | None, list[RefusedEntry]]:
    """Load `path` through the strategy's `load`. If that refuses an object, do without the object where possible.

    `options` are what Lightning has passed to `load`, which is `weights_only` from 2.6 on, and nothing before.
    Returns the checkpoint on the CPU, the kind of device that it was saved on if known, and the entries left out.
    """
    name = str(path)
    io = trainer.strategy.checkpoint_io
    io = getattr(io, "checkpoint_io", io)  # AsyncCheckpointIO wraps the one that loads.
    is_default_io = (
        type(io).load_checkpoint is lightning_package(trainer).plugins.TorchCheckpointIO.load_checkpoint
        and not trainer.strategy.restore_checkpoint_after_setup
    )
    if is_default_io and name.startswith(("http://", "https://")):
        # Lightning's default for a URL is to run the file's code.
        name = _downloaded(name)
        options = {key: value is not False for key, value in options.items()}
    _require_usable(name, is_default_io)
    if not is_default_io:
        return load(path, **options), None, []
    locations: set[str] = set()

    def keep_on_cpu(storage: Any, location: str) -> Any:
        locations.add(location)
        return storage

    def read_onto_cpu(read_file: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return read_file(*args, **kwargs | {"map_location": keep_on_cpu})

    dropped = []
    try:
        with events.through(Event.FILE_READ, read_onto_cpu, "loading the checkpoint onto the CPU"):
            checkpoint = load(path, **options)
    except pickle.UnpicklingError:
        if options.get("weights_only", False) is False:
            raise
        checkpoint = _read_with_placeholders(name)
        dropped = list(_drop_placeholders(trainer, checkpoint, name))
    devices = sorted({location.partition(":")[0] for location in locations}, key=lambda device: device == "cpu")
    return checkpoint, next(iter(devices), None), dropped


def _downloaded(url: str) -> str:
    """The copy of `url` in torch's hub cache, which is where Lightning will read it."""
    path = os.path.join(torch.hub.get_dir(), "checkpoints", os.path.basename(urlparse(url).path))
    if not os.path.exists(path):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        torch.hub.download_url_to_file(url, path)
    return path


def _require_usable(path: str, is_default_io: bool) -> None:
    if not exists(path):
        return  # Lightning's FileNotFoundError is clear, and scripts catch it.
    if is_default_io and exists(f"{path}/{SHARD_INDEX}"):
        raise CheckpointError(
            f"{path} is a folder of shards, which this strategy does not read.",
            f"join them with `lightning-devguard convert {path} joined.ckpt`, and resume from that file.",
        )
    try:
        require_intact(path)
    except CheckpointError as error:
        # Another CheckpointIO or strategy may have a format of its own.
        if is_default_io or isinstance(error, DamageError):
            raise


def dropped_note(entries: list[RefusedEntry]) -> Finding:
    paths = format_names(one.path for one in entries)
    classes = dict.fromkeys(one.class_name for one in entries)
    message = (
        f"{paths} was not loaded, because weights_only=True refuses {format_names(classes)}. "
        "Lightning does not need it."
    )
    return Finding("note", "object-left-out", entries[0].path, message)


def _entry_needed(entry: RefusedEntry, file: object) -> CheckpointError:
    return CheckpointError(
        f"{file} cannot be restored without {entry.path}, and weights_only=True refuses {entry.class_name}.",
        f"{_TRUST}, or allow the class with torch.serialization.add_safe_globals.",
    )


def _read_with_placeholders(path: str) -> dict[str, Any]:
    try:
        content = read(path).content
    except NeedsTrustError as error:
        raise CheckpointError(error.cause, f"{_TRUST}.") from None
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} is not a Lightning checkpoint.", "load its weights with load_model.")
    return content


def _has_own_load_hook(trainer: "Trainer") -> bool:
    """Whether code other than Lightning's and the guard's gets to read the checkpoint."""
    owners = (trainer.lightning_module, *trainer.callbacks)  # type: ignore[attr-defined]
    return any(is_users(owner.on_load_checkpoint) for owner in owners)


def _drop_placeholders(trainer: "Trainer", checkpoint: dict[str, Any], file: str) -> Iterator[RefusedEntry]:
    """Remove every placeholder from `checkpoint`, or raise if the Trainer would miss one."""
    needed = {*_WEIGHTS, type(trainer.precision_plugin).__qualname__}
    needed |= {type(getattr(trainer, "datamodule", None)).__qualname__, *(_TRAINING if trainer.training else ())}
    present = {callback.state_key for callback in trainer.callbacks}  # type: ignore[attr-defined]
    for section in (*_HYPERPARAMETERS, "callbacks"):
        if isinstance(checkpoint.get(section), dict):
            for entry in refused_entries(checkpoint[section], f'checkpoint["{section}"]'):
                if section == "callbacks" and entry.key in present:
                    raise _entry_needed(entry, file)
                del checkpoint[section][entry.key]
                yield entry
    for entry in refused_entries(checkpoint, "checkpoint"):
        if entry.key in needed or (entry.key not in (*_HYPERPARAMETERS, *_TRAINING) and _has_own_load_hook(trainer)):
            raise _entry_needed(entry, file)
        del checkpoint[entry.key]
        yield entry


@contextlib.contextmanager
def explain_dropped_entries(trainer: "Trainer", dropped: list[RefusedEntry]) -> Iterator[None]:
    """Say what to do when the user's `on_load_checkpoint` asks for a value that was left out."""
    try:
        yield
    except KeyError as error:
        for entry in dropped:
            if error.args == (entry.key,):
                raise _entry_needed(entry, trainer.ckpt_path) from error
        raise
