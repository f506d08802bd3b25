"""Give an attribute its saved value, and keep whatever else refers to the old one connected to it."""

from collections import deque
from typing import Any

import numpy as np
import torch
from torch import nn

from lightning_devguard.compat.torch import BUFFERS, PARAMETERS, UNSAVED_BUFFERS
from lightning_devguard.resume.owners import REQUIRES_GRAD
from lightning_devguard.state.digests import digest
from lightning_devguard.state.inventory import REMOVED, STATE_DICT
from lightning_devguard.state.objects import attributes_of
from lightning_devguard.state.plain_values import Encoded, decode, set_attributes
from lightning_devguard.state.tree import stored_attributes

_ARRAYS = (torch.Tensor, np.ndarray)


def _merged(old: Any, new: Any) -> Any:
    """One item of a dict. An array is never written into, since it may be a view of a weight."""
    if isinstance(old, _ARRAYS):
        return old if digest(old) == digest(new) else new
    return old if _edit_in_place(old, new) else new


def _edit_array(old: Any, new: Any) -> bool:
    if old.shape != new.shape or old.dtype != new.dtype:
        return False
    target = old.detach() if isinstance(old, torch.Tensor) else old
    target[...] = new
    return True


def _edit_sequence(old: Any, new: Any) -> None:
    arrays = {digest(item): item for item in old if isinstance(item, _ARRAYS)}
    old.clear()
    old.extend(arrays.pop(digest(item), item) if isinstance(item, _ARRAYS) else item for item in new)


def _edit_in_place(old: Any, new: Any) -> bool:
    """Give `old` the contents of `new`, and return whether it could take them."""
    if type(old) is not type(new):
        return False
    if isinstance(old, _ARRAYS):
        return _edit_array(old, new)
    if isinstance(old, (list, deque)):
        _edit_sequence(old, new)
    elif isinstance(old, (dict, set)):
        items = {key: _merged(old.get(key), item) for key, item in new.items()} if isinstance(old, dict) else new
        old.clear()
        old.update(items)
    elif hasattr(old, "__slots__") and not isinstance(old, tuple):
        set_attributes(old, stored_attributes(new))
    else:
        return False
    return True


def assign(node: Any, name: str, encoded: Encoded, device: torch.device, *, in_place: bool) -> None:
    # `setattr` would run the user's properties, and a DataLoader refuses it.
    holder = attributes_of(node)
    if isinstance(node, nn.Module) and name in holder[UNSAVED_BUFFERS]:
        holder = holder[BUFFERS]
    if tuple(encoded) == REMOVED:
        holder.pop(name, None)
        return
    value = decode(encoded, device)
    if name == STATE_DICT:
        node.load_state_dict(value)
    elif name.endswith(REQUIRES_GRAD):
        holder[PARAMETERS][name.removesuffix(REQUIRES_GRAD)].requires_grad_(value)
    elif not (in_place and _edit_in_place(holder.get(name), value)):
        holder[name] = value
