"""Find the checkpoint to resume from."""

import os
from collections.abc import Mapping
from typing import Any

import torch

from lightning_devguard.compat.lightning import SHARDED_REST
from lightning_devguard.compat.torch import WRAPPER_NAMES
from lightning_devguard.files.filesystem import find_files, open_file
from lightning_devguard.files.formats import Format, identify
from lightning_devguard.files.integrity import check
from lightning_devguard.files.keys import strip_wrapper_names
from lightning_devguard.files.manifest import MANIFEST_KEY, CheckpointError, is_newer_format
from lightning_devguard.files.pickle_scan import scan_pickle
from lightning_devguard.files.read import manifest_of, read_weights
from lightning_devguard.findings import echo, format_names, printable
from lightning_devguard.state.sketches import pieces

# A folder of shards has its manifest in the file that is written last.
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
    manifests, faults = _read_manifests(os.fspath(folder))
    chosen = None
    for path in sorted(manifests, key=lambda path: (_created(manifests[path]), path), reverse=True):
        fault = _fault(path, manifests[path])
        if fault is None:
            chosen = path.removesuffix(_IN_SHARDS)
            break
        faults.append(fault)
    outcome = f"Falling back on {chosen}." if chosen else "No sound portable checkpoint is left to resume from."
    for fault in faults:
        echo(f"DeviceGuard warning: {printable(fault.cause)} latest_checkpoint skipped it.\n  {printable(outcome)}")
    return chosen


def peek_manifest(path: str) -> Mapping[str, Any] | None:
    """The plain values in a file's manifest, or None if it has none. No tensor is read."""
    if identify(path) is not Format.ZIP:
        return None
    with open_file(path) as stream:
        content = scan_pickle(stream, Format.ZIP, path).literal
    manifest = content.get(MANIFEST_KEY) if isinstance(content, Mapping) else None
    return manifest if isinstance(manifest, Mapping) else None


def _read_manifests(folder: str) -> tuple[dict[str, Mapping[str, Any]], list[CheckpointError]]:
    """The manifest of each portable file, by its path, and an error for each file that cannot be read."""
    manifests = {}
    faults = []
    for path in find_files(folder, "*pt"):
        if not path.endswith((".ckpt", ".ckpt" + _IN_SHARDS)):
            continue
        try:
            if (manifest := peek_manifest(path)) is not None:
                manifests[path] = manifest
        except CheckpointError as error:
            faults.append(error)
    return manifests, faults


def _fault(path: str, manifest: Mapping[str, Any]) -> CheckpointError | None:
    """Why training cannot go on from `path`, if there is a reason."""
    is_sharded = path.endswith(_IN_SHARDS)
    try:
        if is_sharded:
            shards = path.removesuffix(_IN_SHARDS)
            check(shards, identify(shards))
        checked = check(path, Format.ZIP)
    except CheckpointError as error:
        return error
    try:
        manifest_of({MANIFEST_KEY: manifest}, path)
        if not is_sharded:  # the weights of a sharded model may not fit into memory
            _require_finite(read_weights(path, checked), manifest.get("buffers"), path)
    except CheckpointError as error:
        if is_newer_format(manifest):
            raise  # falling back from an intact file to an older one would discard training
        return error
    return None


def _require_finite(weights: Mapping[str, torch.Tensor], buffers: Any, path: str) -> None:
    """`buffers` may hold any value. In a file that does not list them, infinity may be a mask's, so only NaN counts."""
    lists_buffers = isinstance(buffers, (list, tuple))
    exempt = buffers if lists_buffers else ()
    diverged = [
        key
        for key, tensor in weights.items()
        if _has_diverged(tensor, infinity_counts=lists_buffers)
        and strip_wrapper_names(key, WRAPPER_NAMES) not in exempt
    ]
    if diverged:
        raise CheckpointError(f"{path} holds NaN or infinity in {format_names(diverged)}.")


def _has_diverged(tensor: torch.Tensor, *, infinity_counts: bool) -> bool:
    if not tensor.is_floating_point() or tensor.layout is not torch.strided or tensor.is_meta:
        return False
    for piece in pieces(tensor):
        values = piece.float() if piece.itemsize == 1 else piece  # float8 has no kernels for these tests
        if values.isnan().any() or (infinity_counts and values.isinf().any()):
            return True
    return False


def _created(manifest: Mapping[str, Any]) -> float:
    created = manifest.get("created_ns")
    return created if isinstance(created, int) else float("inf")
