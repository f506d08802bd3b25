"""The check of one batch against the model. It reads metadata only, so it never waits for the device."""

import dataclasses
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_devguard.findings import Finding
from lightning_devguard.placement.advice import OR_REPAIR, move_batch_advice
from lightning_devguard.placement.model import NOT_STATE, ModelPlacement, label
from lightning_devguard.state.tree import BUDGET, MAX_DEPTH, Walk, bare_tensors, is_ignored, walk

_LENGTHS = re.compile(r"(len|size)[^.\[]*$")


@dataclass(frozen=True)
class BatchRules:
    """The devices and dtypes that a batch may have. `user_moves` means a custom transfer hook: any device is fine."""

    placement: ModelPlacement
    user_moves: bool
    ignore: tuple[str, ...]

    def fast_check(self, batch: Any) -> tuple[Any, ...] | None:
        """The cheap check that runs on every step, without building paths.

        Returns `()` if the batch is fine, and the position and dtype of each unexpected float if only dtypes differ.
        Returns None if a tensor is on another device or the batch is too large to tell.
        """
        found = bare_tensors(batch)
        if found is None:
            return None
        unexpected_dtypes: tuple[Any, ...] = ()
        devices, dtypes = self.placement.devices, self.placement.dtypes
        for position, tensor in enumerate(found):
            if not (self.user_moves or tensor.device in devices):
                return None
            if (dtype := tensor.dtype) not in dtypes and dtype.is_floating_point:
                unexpected_dtypes += (position, dtype)
        return unexpected_dtypes

    def full_check(self, batch: Any, dataloader_name: str) -> Iterator[Finding]:
        """The findings about a batch that `fast_check` did not pass."""
        contents = walk_batch(batch)
        if skipped := [path for path in contents.skipped if not is_ignored(path, self.ignore)]:
            yield _skipped_note(skipped, dataloader_name)
        for path, tensor, wrong_device, wrong_dtype in self.mismatches(contents):
            subject = f"{path} from {dataloader_name}"
            is_cpu_scalar = tensor.is_cpu and not tensor.dim()  # it mixes with any device
            if wrong_device and not is_cpu_scalar:
                message = f"{subject} is {label(tensor.device)}, but the model is {label(self.placement.device)}."
                fix = f"{move_advice(path, contents)}, {OR_REPAIR}. If it is meant to stay, pass ignore=[{path!r}]."
                yield Finding("warning", "batch-device", path, message, fix)
            if wrong_dtype:
                # Only a note: sample weights and targets may have another dtype, and autocast handles half precision.
                message = f"{subject} is {label(tensor.dtype)}, but the model is {label(self.placement.dtype)}."
                repair = f", {OR_REPAIR}" if tensor.dtype == torch.float64 else ""
                fix = f"if a layer takes it as input, call .to({self.placement.dtype}) on it in the dataset{repair}."
                yield Finding("note", "batch-dtype", path, message, fix)

    def mismatches(self, contents: Walk) -> Iterator[tuple[str, Tensor, bool, bool]]:
        """The tensors that break the rules, as `(path, tensor, wrong_device, wrong_dtype)`."""
        for path, leaf in contents.leaves:
            if isinstance(leaf, Tensor):
                may_stay = self.user_moves or (leaf.is_cpu and _kept_lengths(path, leaf, contents))
                wrong_device = leaf.device not in self.placement.devices and not may_stay
                wrong_dtype = leaf.is_floating_point() and leaf.dtype not in self.placement.dtypes
                if (wrong_device or wrong_dtype) and not is_ignored(path, self.ignore):
                    yield path, leaf, wrong_device, wrong_dtype


def walk_batch(batch: Any) -> Walk:
    """Walk a batch, without entering any dataset or dataloader that it refers to."""
    return walk(batch, "batch", opaque=NOT_STATE)


def is_frozen(value: Any) -> bool:
    """Whether `value` is a frozen dataclass, which Lightning refuses to move. Dataclasses have no public test."""
    cls: Any = type(value)
    return dataclasses.is_dataclass(type(value)) and cls.__dataclass_params__.frozen


def move_advice(path: str, contents: Walk) -> str:
    """How to get the field at `path` to the model's device."""
    return move_batch_advice(path, contents.containers) or "move it in on_after_batch_transfer"


def _kept_lengths(path: str, tensor: Tensor, contents: Walk) -> bool:
    """Whether these are sequence lengths that a container's own `.to` left on the CPU, where packing needs them."""
    if tensor.dim() != 1 or tensor.is_floating_point() or not _LENGTHS.search(path):
        return False
    return any(path.startswith(prefix) and hasattr(type(node), "to") for prefix, node in contents.containers)


def _skipped_note(paths: list[str], dataloader_name: str) -> Finding:
    """The note for parts of a batch that were too large or too deeply nested to check."""
    path = paths[0] if len(paths[0]) <= 80 else f"{paths[0][:77]}..."
    more = f" and of {len(paths) - 1} more containers" if len(paths) > 1 else ""
    limit = f"the limit is {BUDGET} values or {MAX_DEPTH} levels"
    message = f"The rest of {path}{more} from {dataloader_name} was skipped: {limit}."
    return Finding("note", "batch-skipped", path, message)
