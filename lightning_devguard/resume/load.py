"""Open the files that a resume needs: never a damaged one, and running no code from one unless the user asked."""

import contextlib
import functools
import os
import pickle
import posixpath
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from urllib.parse import urlparse

import torch

from lightning_devguard.compat.lightning import (
    AVERAGING_KEY,
    HYPERPARAMETER_KEYS,
    HYPERPARAMETER_TYPE_KEYS,
    NAMESPACES,
    TRAINED_WEIGHTS_KEY,
    lightning_package,
)
from lightning_devguard.compat.loops import saved_position
from lightning_devguard.compat.patching import patched
from lightning_devguard.files.filesystem import exists, find_files
from lightning_devguard.files.formats import SHARD_INDEX, DamageError
from lightning_devguard.files.integrity import require_intact
from lightning_devguard.files.manifest import DEFAULT_FOLDER, CheckpointError, Manifest
from lightning_devguard.files.placeholders import RefusedEntry, refused_entries
from lightning_devguard.files.read import NeedsTrustError, read
from lightning_devguard.findings import Finding, format_names
from lightning_devguard.resume.saved_run import has_place_in_epoch
from lightning_devguard.state.memory import available_bytes

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_HYPERPARAMETERS = (*HYPERPARAMETER_KEYS, *HYPERPARAMETER_TYPE_KEYS)
_WEIGHTS = ("state_dict", TRAINED_WEIGHTS_KEY, AVERAGING_KEY, "callbacks", "loops")
_TRAINING = ("optimizer_states", "lr_schedulers")
_TRUST = "if you trust the file to run code, pass weights_only=False beside ckpt_path"


def open_checkpoint(
    trainer: "Trainer", load: Callable[..., Any], path: Any, options: dict[str, Any]
) -> tuple[dict[str, Any], str | None, list[RefusedEntry]]:
    """Load `path` through the strategy's `load`. If that refuses an object, do without the object where possible.

    `options` are what Lightning has passed to `load`, which is `weights_only` from 2.6 on, and nothing before.
    Returns the checkpoint on the CPU, the kind of device that it was saved on if known, and the entries left out.
    """
    name, io = str(path), trainer.strategy.checkpoint_io
    io = getattr(io, "checkpoint_io", io)  # AsyncCheckpointIO wraps the one that loads.
    is_default_io = (
        type(io).load_checkpoint is lightning_package(trainer).plugins.TorchCheckpointIO.load_checkpoint
        and not trainer.strategy.restore_checkpoint_after_setup
    )
    if is_default_io and name.startswith(("http://", "https://")):
        # Lightning's default for a URL is to run the file's code.
        name, options = _downloaded(name), {key: value is not False for key, value in options.items()}
    _require_usable(name, is_default_io)
    if not is_default_io:
        return load(path, **options), None, []
    locations: set[str] = set()

    def keep_on_cpu(storage: Any, location: str) -> Any:
        locations.add(location)
        return storage

    dropped = []
    try:
        with patched(io, "load_checkpoint", functools.partial(io.load_checkpoint, map_location=keep_on_cpu)):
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
            f"{path} is a folder of shards, which this strategy does not read.\n"
            f"  Fix: join them with `lightning-devguard convert {path} joined.ckpt`, and resume from that file."
        )
    try:
        require_intact(path)
    except CheckpointError as error:
        # Another CheckpointIO or strategy may have a format of its own.
        if is_default_io or isinstance(error, DamageError):
            raise


def dropped_note(entries: list[RefusedEntry]) -> Finding:
    paths, classes = format_names(one.path for one in entries), dict.fromkeys(one.class_name for one in entries)
    message = (
        f"Left out, since Lightning can do without it and weights_only=True refuses {format_names(classes)}: {paths}."
    )
    return Finding("note", "object-left-out", entries[0].path, message)


def _entry_needed(entry: RefusedEntry, file: object) -> CheckpointError:
    return CheckpointError(
        f"{file} cannot be restored without {entry.path}, and weights_only=True refuses {entry.class_name}.\n"
        f"  Fix: {_TRUST}, or allow the class with torch.serialization.add_safe_globals."
    )


def _read_with_placeholders(path: str) -> dict[str, Any]:
    try:
        content = read(path).content
    except NeedsTrustError as error:
        raise CheckpointError(f"{error.args[0]}\n  Fix: {_TRUST}.") from None
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} is not a Lightning checkpoint.\n  Fix: load its weights with load_model.")
    return content


def _has_own_load_hook(trainer: "Trainer") -> bool:
    """Whether code other than Lightning's and the guard's gets to read the checkpoint."""
    owners = (trainer.lightning_module, *trainer.callbacks)  # type: ignore[attr-defined]
    packages = tuple(f"{name}." for name in (*NAMESPACES, "lightning_devguard"))
    return any(not owner.on_load_checkpoint.__module__.startswith(packages) for owner in owners)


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


@dataclass(frozen=True)
class Match:
    """A portable file from the same point of a run as one of Lightning's own, and its loop counters."""

    path: str
    manifest: Manifest
    loops: dict[str, Any]
    validated_since: bool


def _same_point(content: dict[str, Any], checkpoint: dict[str, Any], manifest: Manifest) -> bool:
    """One step has several: an epoch's last validation comes before its end, and a step may take several batches."""
    ours, theirs = saved_position(content), saved_position(checkpoint)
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


def _match_if_same(path: str, checkpoint: dict[str, Any]) -> Match | None:
    """The file at `path`, if it can be read and has the place and the weights of `checkpoint`."""
    with contextlib.suppress(CheckpointError):
        content = read(path).content
        manifest = Manifest.of(content)
        if manifest and _same_point(content, checkpoint, manifest):
            saved, resumed = content["state_dict"], checkpoint["state_dict"]
            pairs = [(value, resumed.get(key)) for key, value in saved.items() if isinstance(value, torch.Tensor)]
            if pairs and all(isinstance(b, torch.Tensor) and a.dtype == b.dtype and a.equal(b) for a, b in pairs):
                differs = has_place_in_epoch(manifest) and _validation_counts(content) != _validation_counts(checkpoint)
                return Match(path, manifest, content["loops"], differs)
    return None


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
