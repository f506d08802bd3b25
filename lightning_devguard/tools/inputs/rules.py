"""How one input tensor differs from one field of the validation data in axes, dtype, range or ids."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from lightning_devguard.findings import Finding, dtype_name
from lightning_devguard.state.input_statistics import Field, holds_quantities
from lightning_devguard.tools.inputs.drift import SAME_STATISTICS, Difference, distribution_differences
from lightning_devguard.tools.inputs.scales import expected_range, found_range, scale_differences


@dataclass(frozen=True)
class AxisMatch:
    """How a tensor lines up with a field."""

    mismatch: int  # 0: it fits. 1: it fits with its axes reordered. More: the further off
    samples: Tensor | None = None  # in the field's order of axes with the batch axis first, if it fits
    order: tuple[int, ...] = ()

    @property
    def fits(self) -> bool:
        """Whether the tensor has the field's shape, in some order of its axes."""
        return self.samples is not None


def match_axes(tensor: Tensor, field: Field) -> AxisMatch:
    """Find the order of axes, if any, in which `tensor` is one sample or a batch of `field`."""
    batched = tensor.ndim == len(field.shape)
    if not batched and tensor.ndim != len(field.shape) - 1:
        return AxisMatch(3 + abs(tensor.ndim - len(field.shape)))
    wanted = _batch_shape(field) if batched else field.shape[1:]
    for moves, order in enumerate(itertools.islice(itertools.permutations(range(tensor.ndim)), 720)):
        if all(size in (None, tensor.shape[axis]) for size, axis in zip(wanted, order, strict=True)):
            arranged = tensor.permute(order)
            return AxisMatch(min(moves, 1), arranged.movedim(field.batch_axis, 0) if batched else arranged[None], order)
    return AxisMatch(2)


def compare_with_field(path: str, tensor: Tensor, field: Field, table_rows: Sequence[int]) -> list[Finding]:
    """Compare `tensor` with `field`. `table_rows` are the lengths of the weights that could be embedding tables."""
    axes = match_axes(tensor, field)
    found = [
        *_shape_differences(tensor, field, axes),
        *_dtype_differences(tensor, field),
        # One mistake moves many statistics, so only its most specific description is kept.
        *itertools.islice(_value_differences(tensor, field, axes.samples, table_rows), 1),
    ]
    return [
        Finding(f.severity, f.kind, path, f"{path} {f.found}, but in validation {name_of(field)} {f.expected}.", f.fix)
        for f in found
    ]


def name_of(field: Field) -> str:
    if field.layer is None:
        return f"{field.path} from val_dataloader {field.loader}" if field.loader else field.path
    callee = field.layer or "forward()"
    return f"the input of {callee}" if field.path == "args[0]" else f"{field.path} of {callee}"


def _batch_shape(field: Field) -> list[int | None]:
    sample = field.shape[1:]
    return [*sample[: field.batch_axis], None, *sample[field.batch_axis :]]


def _shape_differences(tensor: Tensor, field: Field, axes: AxisMatch) -> Iterator[Difference]:
    sizes = ["any" if size is None else str(size) for size in _batch_shape(field)]
    sizes[field.batch_axis] = "batch"
    found = f"has shape {list(tensor.shape)}"
    expected = f"had shape [{', '.join(sizes)}]"
    if axes.mismatch == 1:
        fix = f"reorder its axes with .permute{axes.order}; reshape() and view() would scramble the values."
        yield Difference("input-axes", found, expected, fix)
    elif axes.mismatch == 2 and field.batches == 1 and len(field.shape) == 2 and not holds_quantities(field.dtype):
        expected += ", in a single batch, which cannot show whether the length may vary"
        yield Difference("input-shape", found, expected, "pad it to that length if the model needs one.", "note")
    elif axes.mismatch:
        fix = "resize, crop, pad or reshape it as the validation data was, with the same channels or columns."
        yield Difference("input-shape", found, expected, fix)


def _dtype_differences(tensor: Tensor, field: Field) -> Iterator[Difference]:
    # A reloaded model is float32 whatever the Trainer's precision was, and embeddings take both widths of id.
    wanted = "float32" if "float" in field.dtype else field.dtype
    found = dtype_name(tensor.dtype)
    if found not in (field.dtype, wanted) and {found, wanted} != {"int32", "int64"}:
        fix = f"convert the tensor with .to(torch.{wanted})."
        yield Difference("input-dtype", f"is {found}", f"was {field.dtype}", fix)


def _value_differences(
    tensor: Tensor, field: Field, samples: Tensor | None, table_rows: Sequence[int]
) -> Iterator[Difference]:
    values = tensor.double()
    if field.finite and (count := int((~values.isfinite()).sum())):
        found = f"has NaN or infinity in {count} of {values.numel()} values"
        fix = "fill in missing values as for training, and look for a division by a deviation of zero."
        yield Difference("input-not-finite", found, "had none", fix)
    values = values.nan_to_num(0.0, 0.0, 0.0)
    if not holds_quantities(field.dtype):
        yield from _id_differences(values, field, table_rows)
        return
    yield from scale_differences(values, field)
    if samples is not None and field.extremes:
        yield from distribution_differences(samples, field)
    elif values.abs().median() > 16 * max(-field.low, field.high) > 0:
        yield Difference("input-shift", found_range(values), expected_range(field), SAME_STATISTICS)


def _id_differences(values: Tensor, field: Field, table_rows: Sequence[int]) -> Iterator[Difference]:
    """Report ids that no embedding table in the file has a row for. An id that validation merely lacked is fine."""
    limit = max(table_rows, default=0)
    looked_up = field.dtype in ("int32", "int64") and (field.layer is not None or len(field.shape) > 1)
    # The recorded bound is rounded up to a power of two.
    if looked_up and field.low >= 0 and field.high / 2 < limit:
        invalid = values[(values < 0) | (values >= limit)]
        if len(invalid):
            expected = f"held ids for an embedding, and no table in the checkpoint has more than {limit} rows"
            fix = "encode it with the tokenizer or vocabulary that the model was trained with."
            yield Difference("input-ids", f"holds the id {int(invalid[0])}", expected, fix)
