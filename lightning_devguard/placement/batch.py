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
class Mismatch:
    """A tensor of a batch that breaks the rules."""

    path: str
    tensor: Tensor
    wrong_device: bool
    wrong_dtype: bool


@dataclass(frozen=True)
class BatchRules:
    """The devices and dtypes that a dataloader's batches may have. With `user_moves`, the user's hook picks devices."""

    dataloader_name: str
    placement: ModelPlacement
    user_moves: bool
    ignore: tuple[str, ...]

    def is_flat_and_right(self, batch: Any) -> bool:
        """Whether `batch` is a plain dict, list or tuple of tensors that keep the rules, as most batches are.

        This runs in every step, right after other work has emptied the processor's caches. Each call and each new
        object then costs about a microsecond, so it does without them.
        """
        container = type(batch)
        if container is dict:
            batch = batch.values()
        elif container is not list and container is not tuple:
            return False
        placement = self.placement
        for value in batch:
            if type(value) is not Tensor or value.device != placement.device:
                return False
            if (dtype := value.dtype) is not placement.dtype and dtype.is_floating_point:
                return False
        return True

    def fast_check(self, batch: Any) -> tuple[Any, ...] | None:
        """The check of any other batch, still without building paths.

        Returns `()` if the batch is fine, and the position and dtype of each unexpected float if only dtypes differ.
        Returns None if a tensor is on another device or the batch is too large to tell.
        """
        found = bare_tensors(batch)
        if found is None:
            return None
        unexpected_dtypes: tuple[Any, ...] = ()
        devices = self.placement.devices
        dtypes = self.placement.dtypes
        for position, tensor in enumerate(found):
            if not (self.user_moves or tensor.device in devices):
                return None
            if (dtype := tensor.dtype) not in dtypes and dtype.is_floating_point:
                unexpected_dtypes += (position, dtype)
        return unexpected_dtypes

    def full_check(self, batch: Any) -> Iterator[Finding]:
        """The findings about a batch that `fast_check` did not pass."""
        contents = walk_batch(batch)
        if skipped := [path for path in contents.skipped if not is_ignored(path, self.ignore)]:
            yield _skipped_note(skipped, self.dataloader_name)
        for mismatch in self.mismatches(contents):
            is_cpu_scalar = mismatch.tensor.is_cpu and not mismatch.tensor.dim()  # it mixes with any device
            if mismatch.wrong_device and not is_cpu_scalar:
                yield self._device_warning(mismatch, contents)
            if mismatch.wrong_dtype:
                yield self._dtype_note(mismatch)

    def mismatches(self, contents: Walk) -> Iterator[Mismatch]:
        for path, leaf in contents.leaves:
            if isinstance(leaf, Tensor):
                may_stay = self.user_moves or _are_kept_lengths(path, leaf, contents)
                wrong_device = leaf.device not in self.placement.devices and not may_stay
                wrong_dtype = leaf.is_floating_point() and leaf.dtype not in self.placement.dtypes
                if (wrong_device or wrong_dtype) and not is_ignored(path, self.ignore):
                    yield Mismatch(path, leaf, wrong_device, wrong_dtype)

    def subject(self, path: str) -> str:
        """A field of the batch, as messages name it."""
        return f"{path} from {self.dataloader_name}"

    def _device_warning(self, mismatch: Mismatch, contents: Walk) -> Finding:
        path = mismatch.path
        found = label(mismatch.tensor.device)
        message = f"{self.subject(path)} is {found}, but the model is {label(self.placement.device)}."
        fix = f"{move_advice(path, contents)}, {OR_REPAIR}. If it is meant to stay, pass ignore=[{path!r}]."
        return Finding("warning", "batch-device", path, message, fix)

    def _dtype_note(self, mismatch: Mismatch) -> Finding:
        """Only a note: sample weights and targets may have another dtype, and autocast handles half precision."""
        found = mismatch.tensor.dtype
        message = f"{self.subject(mismatch.path)} is {label(found)}, but the model is {label(self.placement.dtype)}."
        repair = f", {OR_REPAIR}" if found == torch.float64 else ""
        fix = f"if a layer takes it as input, call .to({self.placement.dtype}) on it in the dataset{repair}."
        return Finding("note", "batch-dtype", mismatch.path, message, fix)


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


def _are_kept_lengths(path: str, tensor: Tensor, contents: Walk) -> bool:
    """Whether these are sequence lengths that a container's own `.to` left on the CPU, where packing needs them."""
    if not tensor.is_cpu or tensor.dim() != 1 or tensor.is_floating_point() or not _LENGTHS.search(path):
        return False
    return any(path.startswith(prefix) and hasattr(type(node), "to") for prefix, node in contents.containers)


def _skipped_note(paths: list[str], dataloader_name: str) -> Finding:
    """The note for parts of a batch that were too large or too deeply nested to check."""
    path = paths[0] if len(paths[0]) <= 80 else f"{paths[0][:77]}..."
    more = f" and of {len(paths) - 1} more containers" if len(paths) > 1 else ""
    limit = f"the guard reads at most {BUDGET:,} values of a batch, and {MAX_DEPTH} levels"
    message = f"The rest of {path}{more} from {dataloader_name} was not checked: {limit}."
    return Finding("note", "batch-skipped", path, message)
