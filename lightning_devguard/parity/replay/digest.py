"""Tell whether two checkpoints load as the same model, so that only one of them needs a replay."""

import hashlib
import pickle
import secrets
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from lightning_devguard.files.manifest import MANIFEST_KEY
from lightning_devguard.state import modules, tree
from lightning_devguard.state.checksums import WeightSnapshot
from lightning_devguard.state.unsaved import is_immutable, unsaved_state

# What only a resume reads.
_TRAINING_STATE = ("loops", "callbacks", "optimizer_states", "lr_schedulers", MANIFEST_KEY)
_MOST_VALUES = 200_000


def _leaves(checkpoint: Mapping[str, Any]) -> list[tuple[str, Any]] | None:
    """Each value that loading a model reads, by its path. None if there are too many to list."""
    entries = {key: value for key, value in checkpoint.items() if key not in _TRAINING_STATE}
    # The weights are listed by key, since a walk would visit a tied weight only once.
    weights = {key: value for key, value in entries["state_dict"].items() if isinstance(value, Tensor)}
    entries["state_dict"] = {key: value for key, value in entries["state_dict"].items() if key not in weights}
    contents = tree.walk(entries, "", budget=_MOST_VALUES)
    return None if contents.skipped else [*contents.leaves, *weights.items()]


def _training_leaves(checkpoint: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """The user's own loading code may test whether an entry exists, and take weights from a callback's state."""
    present = [(key, None) for key in _TRAINING_STATE if key in checkpoint and key != MANIFEST_KEY]
    return [*present, *tree.tensors(checkpoint.get("callbacks"), "callbacks", budget=_MOST_VALUES)]


def content_digest(checkpoint: Mapping[str, Any], *, users_loading: bool) -> str:
    """`users_loading` says that a `load_fn` or an `on_load_checkpoint` sees the file."""
    if (leaves := _leaves(checkpoint)) is None:
        return secrets.token_hex()  # then the file equals no other
    if users_loading:
        leaves += _training_leaves(checkpoint)
    tensors = {path: leaf for path, leaf in leaves if isinstance(leaf, Tensor)}
    digest = hashlib.sha256(repr(WeightSnapshot(tensors, exact=True).checksums()).encode())
    for path, leaf in leaves:
        if not isinstance(leaf, Tensor):
            digest.update(path.encode() + _bytes(leaf))
    return digest.hexdigest()


def _bytes(leaf: Any) -> bytes:
    if isinstance(leaf, nn.Module):  # a saved argument, whose pickle would differ by its tensors' addresses
        checksums = WeightSnapshot(modules.saved_tensors(leaf), exact=True).checksums()
        state = [(key, value) for key, value in unsaved_state(leaf).items() if is_immutable(value)]
        return repr((leaf, checksums, state)).encode()
    try:
        return pickle.dumps(leaf)
    except Exception:  # then the file equals no other
        return secrets.token_bytes()
