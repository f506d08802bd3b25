"""The check of one batch against the model. It reads metadata only, so it never waits for the device."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_devguard.findings import Finding
from lightning_devguard.placement.explain.messages import MOVE_BATCH, OR_REPAIR
from lightning_devguard.placement.model import NOT_STATE, ModelPlacement, label
from lightning_devguard.state.tree import BUDGET, MAX_DEPTH, Walk, bare_tensors, is_ignored, walk

_LENGTHS = re.compile(r"(len|size)[^.\[]*$")


@dataclass(frozen=True)
class Mismatch:
    """A tensor of the batch that is on another device than the model, of another floating dtype, or both."""

    path: str
    tensor: Tensor
    wrong_device: bool
    wrong_dtype: bool


@dataclass(frozen=True)
class BatchRules:
    """What a batch must look like. With `user_moves`, the user's own transfer hook has the last word on devices."""

    layout: ModelPlacement
    user_moves: bool
    ignore: tuple[str, ...]

    def fast_check(self, batch: Any) -> tuple[Any, ...] | None:
        """The path of every step. Empty if all is well, the positions of odd dtypes if only those, or else None."""
        found = bare_tensors(batch)
        if found is None:
            return None
        odd: tuple[Any, ...] = ()
        devices, dtypes = self.layout.devices, self.layout.dtypes
        for position, tensor in enumerate(found):
            if not (self.user_moves or tensor.device in devices):
                return None
            if (dtype := tensor.dtype) not in dtypes and dtype.is_floating_point:
                odd += (position, dtype)
        return odd

    def misfits(self, contents: Walk, *, scalars_too: bool = False) -> Iterator[Mismatch]:
        """The tensors that break the rules. A CPU scalar mixes with any device, so it counts only on request."""
        for path, leaf in contents.leaves:
            if isinstance(leaf, Tensor):
                may_stay = leaf.is_cpu and (_kept_lengths(path, leaf, contents) if leaf.dim() else not scalars_too)
                wrong_dtype = leaf.is_floating_point() and leaf.dtype not in self.layout.dtypes
                wrong_device = not (self.user_moves or leaf.device in self.layout.devices or may_stay)
                if (wrong_device or wrong_dtype) and not is_ignored(path, self.ignore):
                    yield Mismatch(path, leaf, wrong_device, wrong_dtype)


def contents_of(batch: Any) -> Walk:
    """The batch's leaves. A dataset that it refers to is not part of it."""
    return walk(batch, "batch", opaque=NOT_STATE)


def _kept_lengths(path: str, tensor: Tensor, contents: Walk) -> bool:
    """Lengths that a container's own `.to` left on the CPU are meant for packing."""
    if tensor.dim() > 1 or tensor.is_floating_point() or not _LENGTHS.search(path):
        return False
    return any(path.startswith(prefix) and hasattr(type(node), "to") for prefix, node in contents.containers)


def device_warning(misfit: Mismatch, loader: str, layout: ModelPlacement) -> Finding:
    """The warning for a tensor that Lightning did not move."""
    return Finding(
        "warning",
        "batch-device",
        misfit.path,
        f"{misfit.path} from {loader} is {label(misfit.tensor.device)}, but the model is {label(layout.device)}.",
        f"{MOVE_BATCH}, {OR_REPAIR}. If it is meant to stay, pass ignore=[{misfit.path!r}].",
    )


def dtype_note(misfit: Mismatch, loader: str, layout: ModelPlacement) -> Finding:
    """Only a note: sample weights and targets rightly differ, and autocast reconciles half precision."""
    repair = f", {OR_REPAIR}" if misfit.tensor.dtype == torch.float64 else ""
    return Finding(
        "note",
        "batch-dtype",
        misfit.path,
        f"{misfit.path} from {loader} is {label(misfit.tensor.dtype)}, but the model is {label(layout.dtype)}.",
        f"if a layer takes it as input, call .to({layout.dtype}) on it in the dataset{repair}.",
    )


def skipped_note(paths: list[str], loader: str) -> Finding:
    """Says what the check had no time for."""
    path = paths[0] if len(paths[0]) <= 80 else f"{paths[0][:77]}..."
    more = f" and of {len(paths) - 1} more containers" if len(paths) > 1 else ""
    return Finding(
        "note",
        "batch-skipped",
        path,
        f"The rest of {path}{more} from {loader} was skipped: the limit is {BUDGET} values or {MAX_DEPTH} levels.",
    )
