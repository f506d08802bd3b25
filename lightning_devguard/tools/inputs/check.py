"""`check_inputs`: do these inputs look like those that a checkpoint was validated on?"""

import contextlib
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_devguard.files.formats import identify
from lightning_devguard.files.read import manifest_of, read_metadata
from lightning_devguard.findings import Finding, dtype_name
from lightning_devguard.state import tree
from lightning_devguard.state.input_statistics import Field, fields_of, holds_quantities, is_measurable
from lightning_devguard.tools.inputs.rules import compare_with_field, match_axes, name_of


@dataclass(frozen=True)
class _Match:
    mismatch: int
    findings: list[Finding]


def check_inputs(path: str | os.PathLike[str], inputs: Any) -> list[Finding]:
    """Compare inputs with the statistics of the validation data that a portable checkpoint holds.

    Args:
        path: A checkpoint that `DeviceGuard` wrote. Nothing in it is run.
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
    checkpoint = read_metadata(path, identify(path)).content
    manifest = manifest_of(checkpoint, path)
    fields = fields_of(manifest.inputs) if manifest else []
    if not fields:
        reason = "no validation batch with a tensor came before it" if manifest else "DeviceGuard did not write it"
        message = f"The inputs were not checked: {path} holds no input statistics, because {reason}."
        fix = 'fit with DeviceGuard() and a validation loader, and pass a file from its "portable" folder.'
        return [Finding("warning", "inputs-unchecked", "inputs", message, fix)]
    tensors = {name: tensor.detach().cpu() for name, tensor in tensors.items()}
    table_rows = _table_rows(checkpoint.get("state_dict", {}))
    outcomes = [
        _match_dataloader(tensors, list(leaves), [field for field in fields if field.loader == index], table_rows)
        for index in dict.fromkeys(field.loader for field in fields)
    ]
    # The inputs need only be like those of one dataloader.
    closest = min(outcomes, key=lambda matches: (any(map(_warns, matches)), min(map(_distance, matches))))
    return [finding for match in closest for finding in match.findings]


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
    elif isinstance(value, (list, tuple)) and all(isinstance(item, (int, float, np.number)) for item in value):
        return torch.tensor(value)
    elif isinstance(value, list) and all(isinstance(item, list) for item in value):
        with contextlib.suppress(TypeError, ValueError, RuntimeError):  # ragged, or not numbers
            return torch.tensor(value)
    return None


def _keys(path: str) -> tuple[str, ...]:
    """The steps of a path below its root, with `["image"]` and `.image` alike."""
    return tuple("".join(groups) for groups in re.findall(r'\["(.*?)"\]|\[(.*?)\]|\.(\w+)', path))


def _same_path(path: str, field: Field) -> bool:
    given, recorded = _keys(path), _keys(field.path)
    if given == recorded or (field.path.startswith("args") and ("0", *given) == recorded):
        return True
    return bool(given and recorded) and given[-1] == recorded[-1] and not given[-1].isdigit()


def _match_dataloader(
    tensors: Mapping[str, Tensor], paths: Sequence[str], fields: Sequence[Field], table_rows: Sequence[int]
) -> list[_Match]:
    """Compare each tensor with the field that it most likely corresponds to. `paths` also lists non-tensors."""
    forward = [field for field in fields if field.layer == ""]
    # If any path is not an argument of forward, the inputs are a whole batch that the step has yet to prepare.
    like_batch = any(not any(_same_path(path, field) for field in forward) for path in paths)
    matches, unmatched = [], []
    for path, tensor in tensors.items():
        alone = len(paths) == 1 and _keys(path) in ((), ("0",))
        by_path = [] if alone else [field for field in fields if _same_path(path, field)]
        if not like_batch and any(field.layer == "" and match_axes(tensor, field).mismatch < 2 for field in by_path):
            by_path = [field for field in by_path if field.layer == ""]
        candidates = (
            _candidates_for_single(tensor, fields) if alone else by_path + _candidates_by_shape(tensor, by_path, fields)
        )
        match = min((_compare(path, tensor, field, forward, table_rows) for field in candidates), key=_distance)
        if by_path or match.mismatch < 2:
            matches.append(match)
        else:
            unmatched.append(match)
    # A tensor with neither the name nor the shape of a field is an extra, unless there is nothing else.
    return matches or [min(unmatched, key=_distance)]


def _candidates_for_single(tensor: Tensor, fields: Sequence[Field]) -> list[Field]:
    """The fields that a tensor passed on its own could correspond to."""
    if forward := [field for field in fields if field.layer == ""]:
        first = [field for field in forward if field.path.startswith("args[0]")]
        return [field for field in first if match_axes(tensor, field).mismatch < 2] or forward
    # Any vector would pass for a batch of labels, and any grey image for a mask of class ids.
    inputs = [field for field in fields if len(field.shape) > 1] or list(fields)
    images = [field for field in inputs if len(field.shape) > 2 and holds_quantities(field.dtype)]
    if images and tensor.is_floating_point():
        return [field for field in inputs if holds_quantities(field.dtype)]
    return inputs


def _candidates_by_shape(tensor: Tensor, by_path: Sequence[Field], fields: Sequence[Field]) -> list[Field]:
    """The fields that a tensor in a container could match by shape, besides those that match it `by_path`."""
    forward = any(field.layer == "" for field in fields)
    if any(field.layer == "" or _suits(tensor, field) for field in by_path):
        return [] if forward else [field for field in fields if field.layer]
    labels = [field for field in fields if field.layer is None and len(field.shape) == 1]
    inputs = [field for field in fields if (field.layer == "" if forward else field not in labels)]
    return inputs + [field for field in labels if not inputs or _suits(tensor, field)]


def _suits(tensor: Tensor, field: Field) -> bool:
    same_kind = holds_quantities(dtype_name(tensor.dtype)) == holds_quantities(field.dtype)
    return same_kind and match_axes(tensor, field).mismatch < 2


def _compare(path: str, tensor: Tensor, field: Field, forward: Sequence[Field], table_rows: Sequence[int]) -> _Match:
    mismatch = match_axes(tensor, field).mismatch
    if forward and field.layer is None and len(field.shape) == 1 and _suits(tensor, field):
        return _Match(mismatch, [])  # a label, since it is not among forward's arguments
    findings = compare_with_field(path, tensor, field, table_rows)
    if not findings and field.layer is None and any(_prepared_from(field, argument) for argument in forward):
        message = f"{path} is like {name_of(field)}, but the validation step changed that before calling the model."
        fix = "prepare it as validation_step does before model(x), and pass that tensor to check_inputs."
        findings = [Finding("note", "input-prepared-in-step", path, message, fix)]
    return _Match(mismatch, findings)


def _prepared_from(field: Field, argument: Field) -> bool:
    """Whether `argument` is the model's main input and has the field's size, but another dtype, shape or range."""
    same_size = math.prod(filter(None, field.shape)) == math.prod(filter(None, argument.shape))
    changed = any(getattr(field, name) != getattr(argument, name) for name in ("dtype", "shape", "low", "high"))
    quantities = holds_quantities(field.dtype) and len(field.shape) > 2
    return argument.path == "args[0]" and quantities and same_size and changed


def _warns(match: _Match) -> bool:
    return any(finding.severity != "note" for finding in match.findings)


def _distance(match: _Match) -> tuple[bool, int, bool, int]:
    wrong_dtype = any(finding.kind == "input-dtype" for finding in match.findings)
    return _warns(match), match.mismatch, wrong_dtype, len(match.findings)
