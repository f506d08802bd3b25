"""Find the checkpoint to resume from."""

import os
from collections.abc import Mapping
from typing import Any

import torch

from lightning_devguard.compat.lightning import SHARDED_REST
from lightning_devguard.compat.torch import WRAPPER_NAMES
from lightning_devguard.files.filesystem import find_files, open_file
from lightning_devguard.files.formats import DamageError, Format, identify
from lightning_devguard.files.integrity import check
from lightning_devguard.files.limits import LimitError
from lightning_devguard.files.manifest import MANIFEST_KEY, CheckpointError, is_newer_format
from lightning_devguard.files.pickle_scan import scan_pickle
from lightning_devguard.files.read import manifest_of, read_weights
from lightning_devguard.findings import echo, format_names, printable
from lightning_devguard.state.sketches import pieces

_IN_SHARDS = f"/{SHARDED_REST}"


def latest_checkpoint(folder: str | os.PathLike[str]) -> str | None:
    """The newest sound portable checkpoint in or below `folder`, else None: a value for `fit(ckpt_path=...)`.

    "Newest" is by the time in the file's manifest, so copying files does not change the answer. Each file that is
    passed over, for damage or for weights that are NaN or infinite, is named on stderr.
    Nothing from a file is run.

    Args:
        folder: A path or an fsspec URL. It need not exist.

    Raises:
        CheckpointError: The folder cannot be listed, or its newest file is of a newer format version.
    """
    manifests, faults = {}, []
    for path in _candidates(os.fspath(folder)):
        try:
            if (manifest := _manifest(path)) is not None:
                manifests[path] = manifest
        except CheckpointError as error:
            faults.append(error)
    chosen = None
    for path in sorted(manifests, key=lambda path: (_created(manifests[path]), path), reverse=True):
        if fault := _fault(path, manifests[path]):
            faults.append(fault)
        else:
            chosen = path
            break
    outcome = (
        f"Falling back on {chosen.removesuffix(_IN_SHARDS)}."
        if chosen
        else "No sound portable checkpoint is left to resume from."
    )
    for fault in faults:
        echo(f"DeviceGuard warning: {printable(fault.cause)} latest_checkpoint skipped it.\n  {printable(outcome)}")
    return chosen and chosen.removesuffix(_IN_SHARDS)


def _candidates(folder: str) -> list[str]:
    """The files that may hold a manifest. A folder of shards has it in the file that is written last."""
    return [path for path in find_files(folder, "*pt") if path.endswith((".ckpt", ".ckpt" + _IN_SHARDS))]


def _fault(path: str, manifest: Mapping[str, Any]) -> CheckpointError | None:
    """Why training cannot go on from `path`, if there is a reason."""
    try:
        if path.endswith(_IN_SHARDS):
            check(shards := path.removesuffix(_IN_SHARDS), identify(shards))
        checked = check(path, Format.ZIP)
    except CheckpointError as error:
        return error
    try:
        manifest_of({MANIFEST_KEY: manifest}, path)
    except CheckpointError as error:
        if is_newer_format(manifest):
            raise  # falling back from an intact file to an older one would discard training
        return error
    if path.endswith(_IN_SHARDS):  # its weights may not fit into memory
        return None
    try:
        diverged = _non_finite_weights(read_weights(path, checked), manifest.get("buffers"))
    except (DamageError, LimitError) as error:
        return error
    return CheckpointError(f"{path} holds NaN or infinity in {format_names(diverged)}.") if diverged else None


def _manifest(path: str) -> Mapping[str, Any] | None:
    if identify(path) is not Format.ZIP:
        return None
    with open_file(path) as stream:
        content = scan_pickle(stream, Format.ZIP, path).literal
    manifest = content.get(MANIFEST_KEY) if isinstance(content, Mapping) else None
    return manifest if isinstance(manifest, Mapping) else None


def _non_finite_weights(weights: Mapping[str, torch.Tensor], buffers: Any) -> list[str]:
    """`buffers` may hold anything. In a file that does not list them, infinity may be a mask's, so only NaN counts."""
    buffers = buffers if isinstance(buffers, (list, tuple)) else None

    def is_sound(tensor: torch.Tensor) -> bool:
        if not tensor.is_floating_point() or tensor.layout is not torch.strided or tensor.is_meta:
            return True
        widened = (piece.float() if piece.itemsize == 1 else piece for piece in pieces(tensor))
        return not any((piece.isnan() if buffers is None else ~piece.isfinite()).any() for piece in widened)

    def is_buffer(key: str) -> bool:
        return ".".join(part for part in key.split(".") if part not in WRAPPER_NAMES) in (buffers or ())

    return [key for key, tensor in weights.items() if not (is_sound(tensor) or is_buffer(key))]


def _created(manifest: Mapping[str, Any]) -> float:
    created = manifest.get("created_ns")
    return created if isinstance(created, int) else float("inf")
