"""Decide which field of the validation data each input tensor stands for, and compare it with that field.

There are three kinds of field: a tensor of the batch, an argument of the model's `forward`, and an argument of the
first layer that the step called, for a step that does not call `forward`.
"""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from lightning_devguard.findings import Finding, dtype_name
from lightning_devguard.state.input_statistics import Field, holds_quantities
from lightning_devguard.tools.inputs.rules import AxisMatch, compare_with_field, match_axes, name_of


@dataclass(frozen=True)
class _Match:
    """One tensor held against one field."""

    axes: AxisMatch
    findings: list[Finding]

    @property
    def warns(self) -> bool:
        return any(finding.severity != "note" for finding in self.findings)

    def distance(self) -> tuple[bool, int, bool, int]:
        wrong_dtype = any(finding.kind == "input-dtype" for finding in self.findings)
        return self.warns, self.axes.mismatch, wrong_dtype, len(self.findings)


@dataclass(frozen=True)
class _Loader:
    """The fields of one dataloader, and those among them that are arguments of `forward`."""

    fields: list[Field]
    arguments: list[Field]
    table_rows: Sequence[int]


def compare_inputs(
    tensors: Mapping[str, Tensor], paths: Sequence[str], fields: Sequence[Field], table_rows: Sequence[int]
) -> list[Finding]:
    """The differences between the inputs and the dataloader that they are most like.

    Args:
        tensors: The user's tensors, by their paths.
        paths: The paths of all the user's values, tensors or not.
        fields: The statistics of the validation data.
        table_rows: The lengths of the weights that could be embedding tables.
    """
    outcomes = []
    for index in dict.fromkeys(field.loader for field in fields):
        own = [field for field in fields if field.loader == index]
        loader = _Loader(own, list(filter(_is_argument, own)), table_rows)
        outcomes.append(_match_loader(tensors, paths, loader))
    return [finding for match in min(outcomes, key=_distance_of_all) for finding in match.findings]


def _distance_of_all(matches: list[_Match]) -> tuple[bool, tuple[bool, int, bool, int]]:
    return any(match.warns for match in matches), min(map(_Match.distance, matches))


def _is_argument(field: Field) -> bool:
    return field.layer == ""


def _may_be_labels(field: Field) -> bool:
    return field.layer is None and len(field.shape) == 1


def _keys(path: str) -> tuple[str, ...]:
    """The steps of a path below its root, with `["image"]` and `.image` alike."""
    return tuple("".join(groups) for groups in re.findall(r'\["(.*?)"\]|\[(.*?)\]|\.(\w+)', path))


def _same_path(path: str, field: Field) -> bool:
    given = _keys(path)
    recorded = _keys(field.path)
    if given == recorded or (field.path.startswith("args") and ("0", *given) == recorded):
        return True
    return bool(given and recorded) and given[-1] == recorded[-1] and not given[-1].isdigit()


def _named(path: str, fields: Sequence[Field]) -> list[Field]:
    return [field for field in fields if _same_path(path, field)]


def _fitting(tensor: Tensor, fields: Sequence[Field]) -> list[Field]:
    return [field for field in fields if match_axes(tensor, field).fits]


def _match_loader(tensors: Mapping[str, Tensor], paths: Sequence[str], loader: _Loader) -> list[_Match]:
    if len(paths) == 1 and _keys(paths[0]) in ((), ("0",)):
        tensor = tensors[paths[0]]
        return [_closest(paths[0], tensor, _candidates_for_single(tensor, loader), loader)]
    # Otherwise the inputs are a whole batch, which the step has yet to prepare.
    are_arguments = all(_named(path, loader.arguments) for path in paths)
    matches: list[_Match] = []
    extras: list[_Match] = []
    for path, tensor in tensors.items():
        named = _named(path, loader.arguments)
        if not (are_arguments and _fitting(tensor, named)):
            named = _named(path, loader.fields)
        match = _closest(path, tensor, named + _candidates_by_shape(tensor, named, loader), loader)
        (matches if named or match.axes.fits else extras).append(match)
    # A tensor with neither the name nor the shape of a field is passed over, unless there is nothing else.
    return matches or [min(extras, key=_Match.distance)]


def _candidates_for_single(tensor: Tensor, loader: _Loader) -> list[Field]:
    """The fields that a tensor passed on its own could stand for."""
    if loader.arguments:
        first = [field for field in loader.arguments if field.path.startswith("args[0]")]
        return _fitting(tensor, first) or loader.arguments
    return _likely_inputs(tensor, loader.fields)


def _likely_inputs(tensor: Tensor, fields: list[Field]) -> list[Field]:
    """Leave out the targets. Any vector would pass for a batch of labels, and any grey image for a mask of ids."""
    inputs = [field for field in fields if len(field.shape) > 1] or fields
    quantities = [field for field in inputs if holds_quantities(field.dtype)]
    has_images = any(len(field.shape) > 2 for field in quantities)
    return quantities if has_images and tensor.is_floating_point() else inputs


def _candidates_by_shape(tensor: Tensor, named: Sequence[Field], loader: _Loader) -> list[Field]:
    """The fields that a tensor in a container could match by its shape, besides the `named` ones that have its path."""
    if any(_is_argument(field) or _suits(tensor, field) for field in named):
        return [] if loader.arguments else [field for field in loader.fields if field.layer]
    return _inputs_and_labels(tensor, loader)


def _inputs_and_labels(tensor: Tensor, loader: _Loader) -> list[Field]:
    labels = list(filter(_may_be_labels, loader.fields))
    inputs = loader.arguments or [field for field in loader.fields if field not in labels]
    return inputs + [field for field in labels if not inputs or _suits(tensor, field)]


def _suits(tensor: Tensor, field: Field) -> bool:
    same_kind = holds_quantities(dtype_name(tensor.dtype)) == holds_quantities(field.dtype)
    return same_kind and match_axes(tensor, field).fits


def _closest(path: str, tensor: Tensor, candidates: Sequence[Field], loader: _Loader) -> _Match:
    return min((_compare(path, tensor, field, loader) for field in candidates), key=_Match.distance)


def _compare(path: str, tensor: Tensor, field: Field, loader: _Loader) -> _Match:
    axes = match_axes(tensor, field)
    if loader.arguments and _may_be_labels(field) and _suits(tensor, field):
        return _Match(axes, [])  # a label, since it is not among forward's arguments
    findings = compare_with_field(path, tensor, field, loader.table_rows)
    if not findings and field.layer is None and any(_prepared_from(field, argument) for argument in loader.arguments):
        message = f"{path} is like {name_of(field)}, but the validation step changed that before calling the model."
        fix = "prepare it as validation_step does before model(x), and pass that tensor to check_inputs."
        findings = [Finding("note", "input-prepared-in-step", path, message, fix)]
    return _Match(axes, findings)


def _prepared_from(field: Field, argument: Field) -> bool:
    """Whether `argument` is the model's main input and has the field's size, but another dtype, shape or range."""
    same_size = math.prod(filter(None, field.shape)) == math.prod(filter(None, argument.shape))
    changed = any(getattr(field, name) != getattr(argument, name) for name in ("dtype", "shape", "low", "high"))
    quantities = holds_quantities(field.dtype) and len(field.shape) > 2
    return argument.path == "args[0]" and quantities and same_size and changed
