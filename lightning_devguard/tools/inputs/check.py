"""`check_inputs`: do these inputs look like those that a checkpoint was validated on?"""

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_devguard.files.find_weights import all_weights, best_candidates
from lightning_devguard.files.formats import identify
from lightning_devguard.files.read import manifest_of, read_metadata
from lightning_devguard.findings import Finding
from lightning_devguard.state import tree
from lightning_devguard.state.input_statistics import Field, fields_of, is_measurable
from lightning_devguard.tools.file_record import FileRecord, find_record
from lightning_devguard.tools.inputs.matching import compare_inputs


def check_inputs(path: str | os.PathLike[str], inputs: Any) -> list[Finding]:
    """Compare inputs with the statistics of the validation data that a checkpoint was checked on.

    Args:
        path: A portable checkpoint, a file of yours that a guard has checked and whose guard's folder is nearby, or
            what `convert` made of either. Nothing in it is run.
        inputs: A tensor, an array or an image, or a container shaped like the batch or like the arguments of
            `forward`. One sample, with or without the batch axis, or a batch. Labels are optional.

    Returns:
        A warning, with its fix, for each difference, or one that says why nothing could be compared.

    Raises:
        TypeError: `inputs` holds no numbers.
        CheckpointError: The file cannot be read.
    """
    leaves = dict(_leaves(inputs, "inputs", set()))
    tensors = {name: leaf for name, leaf in leaves.items() if isinstance(leaf, Tensor) and is_measurable(leaf)}
    if not tensors:
        raise TypeError(
            f"check_inputs found no values to check in the {type(inputs).__name__} that it was given. Expected a dense "
            "tensor, an array or an image that is not empty, or a tuple, list, dict or object that holds some."
        )
    path = os.fspath(path)
    content = read_metadata(path, identify(path)).content
    manifest = manifest_of(content, path)
    record = FileRecord(None, manifest.inputs) if manifest and manifest.inputs else find_record(path, content)
    fields = _fields(record.inputs)
    if not fields:
        return [_unchecked(path, record, is_portable=manifest is not None)]
    tensors = {name: tensor.detach().cpu() for name, tensor in tensors.items()}
    table_rows = [rows for weights in best_candidates(all_weights(content)) for rows in _table_rows(weights.state)]
    return compare_inputs(tensors, list(leaves), fields, table_rows)


def _fields(statistics: Mapping[str, Any]) -> list[Field]:
    try:
        return fields_of(statistics)
    except (AttributeError, TypeError):  # they are not of the form that the guard writes
        return []


def _unchecked(path: str, record: FileRecord, *, is_portable: bool) -> Finding:
    fix = "fit with DeviceGuard() and a validation loader, and pass a file of that run."
    if record.inputs or (record.stored and not record.stored.is_readable):
        reason = "the guard's record of it is damaged, or is of another file"
    elif is_portable:
        reason = "no validation batch with a tensor came before it"
    elif record.stored:
        reason = "the guard's report on it has none"
    else:
        reason = "DeviceGuard did not write it, and no guard's report on it lies nearby"
        fix = (
            "run `lightning-devguard convert` on it with the guard's folder as --dir, and pass the result. "
            f"If no guard has checked it, {fix}"
        )
    message = f"The inputs were not checked: there are no input statistics for {path}, because {reason}."
    return Finding("warning", "inputs-unchecked", "inputs", message, fix)


def _table_rows(state: Mapping[str, Any]) -> list[int]:
    """The row counts of possible embedding tables: the 2-D weights that have no bias."""
    return [
        weight.shape[0]
        for key, weight in state.items()
        if isinstance(weight, Tensor) and weight.ndim == 2
        if key.endswith("weight") and key.removesuffix("weight") + "bias" not in state
    ]


def _leaves(value: Any, path: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """Like `tree.walk`, but arrays, images and lists of numbers come out whole, as tensors."""
    if (tensor := _as_tensor(value)) is not None:
        yield path, tensor
    elif (children := tree.children(value)) is None:
        yield path, value
    elif id(value) not in seen:
        for suffix, child in children:
            yield from _leaves(child, path + suffix, seen | {id(value)})


def _as_tensor(value: Any) -> Tensor | None:
    if isinstance(value, Tensor):
        return value
    if (hasattr(value, "__array__") or hasattr(value, "__array_interface__")) and not isinstance(value, np.generic):
        array = np.asarray(value)
        if array.dtype.kind in "biuf":
            # Torch takes neither the negative strides of `image[..., ::-1]` nor a foreign byte order.
            return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))
    elif _may_be_numbers(value):
        with contextlib.suppress(TypeError, ValueError, RuntimeError):  # ragged, or not numbers
            return torch.tensor(value)
    return None


def _may_be_numbers(value: Any) -> bool:
    """Whether this is a sequence of numbers, or a list of lists. A tuple of lists is a batch's fields instead."""
    if isinstance(value, list) and all(isinstance(item, list) for item in value):
        return True
    return isinstance(value, (list, tuple)) and all(isinstance(item, (int, float, np.number)) for item in value)
