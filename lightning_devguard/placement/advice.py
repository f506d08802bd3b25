"""Fixes that several findings share: how to make a batch's tensor, or a model's, follow the model to its device."""

import dataclasses
import re
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from lightning_devguard.state.ownership import installed_package, is_users

OR_REPAIR = 'or pass DeviceGuard(on_mismatch="repair")'


def library_of(value: object) -> str | None:
    """The installed package that defines the class of `value`, if one does."""
    return installed_package(type(value).__module__)


def as_code(root: str, path: str) -> str:
    """A path in the model as Python code: `self.blocks[0].mask` for `blocks.0.mask`."""
    return re.sub(r"\.(\d+)(?=[.\[]|$)", r"[\1]", f"{root}.{path}")


def move_batch_advice(path: str, containers: Iterable[tuple[str, Any]]) -> str | None:
    """How to have Lightning move the field at `path`. None if none of the batch's `containers` keeps it from that."""
    for prefix, node in containers:
        if not path.startswith((f"{prefix}.", f"{prefix}[")):
            continue
        name = type(node).__name__
        if hasattr(type(node), "to"):
            return f"move it in on_after_batch_transfer, since {name}.to leaves it behind"
        if not (isinstance(node, (Mapping, list, tuple)) or dataclasses.is_dataclass(node)):
            method = "" if library_of(node) else f", give {name} a .to(device) method that returns it with all moved"
            return f"make {'the batch' if prefix == 'batch' else prefix} a dict, a tuple or a dataclass{method}"
    return None


def keep_tensor_advice(path: str, owner: nn.Module, name: str, *, in_trainer: bool = True) -> str:
    """How to make the plain tensor at `path` follow its model. It is the attribute `name` of `owner`, or lies in it."""
    holder = vars(owner).get(name)
    if library := library_of(owner):
        code = as_code("self" if in_trainer else "model", path)
        device = "self.trainer.strategy.root_device" if in_trainer else "device"
        where = "in your LightningModule's setup" if in_trainer else "after the model"
        return f"it is in a layer from {library}, so move it {where}: {code} = {code}.to({device})"
    if path.rpartition(".")[2] == name and hasattr(holder, "device"):
        return f'in {type(owner).__name__}, keep it with self.register_buffer("{name}", ...) instead of assigning it'
    kind = type(holder).__name__
    if is_users(type(holder)) and not library_of(holder):
        return f"make {kind} an nn.Module, and keep the tensor in it with self.register_buffer"
    return f"keep the tensors of {name} with self.register_buffer, and build the {kind} from them where it is used"
