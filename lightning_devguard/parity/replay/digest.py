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


def content_digest(checkpoint: Mapping[str, Any], *, users_loading: bool) -> str:
    """`users_loading` code may look for any entry, and for weights in a callback's state."""
    model = {key: value for key, value in checkpoint.items() if key not in _TRAINING_STATE}
    model["state_dict"] = {key: value for key, value in model["state_dict"].items() if not isinstance(value, Tensor)}
    contents = tree.walk(model, "", budget=200_000)
    tensors = {path: leaf for path, leaf in contents.leaves if isinstance(leaf, Tensor)}
    tensors |= {key: value for key, value in checkpoint["state_dict"].items() if isinstance(value, Tensor)}
    values = [(path, leaf) for path, leaf in contents.leaves if not isinstance(leaf, Tensor)]
    if users_loading:
        tensors |= dict(tree.tensors(checkpoint.get("callbacks"), "callbacks", budget=200_000))
        values += [(key, None) for key in _TRAINING_STATE if key in checkpoint and key != MANIFEST_KEY]
    digest = hashlib.sha256(repr(WeightSnapshot(tensors, exact=True).checksums()).encode())
    for path, leaf in values:
        digest.update(path.encode() + _bytes(leaf))
    return secrets.token_hex() if contents.skipped else digest.hexdigest()


def _bytes(leaf: Any) -> bytes:
    if isinstance(leaf, nn.Module):  # an argument that was saved; the pickle of a tensor holds its address
        checksums = WeightSnapshot(modules.saved_tensors(leaf), exact=True).checksums()
        state = [(key, value) for key, value in unsaved_state(leaf).items() if is_immutable(value)]
        return repr((leaf, checksums, state)).encode()
    try:
        return pickle.dumps(leaf)
    except Exception:  # then the file equals no other
        return secrets.token_bytes()
