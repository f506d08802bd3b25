"""How one input tensor differs from one field of the validation data in axes, dtype, range or ids."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from lightning_devguard.findings import Finding, dtype_name
from lightning_devguard.state.input_statistics import LOW, Field, holds_quantities
from lightning_devguard.tools.inputs.drift import SAME_STATISTICS, Difference, distribution_differences, unseen_margin


@dataclass(frozen=True)
class AxisMatch:
    """How a tensor lines up with a field."""

    mismatch: int  # 0: it fits. 1: it fits with its axes reordered. More: the further off
    samples: Tensor | None = None  # in the field's order of axes with the batch axis first, if it fits
    order: tuple[int, ...] = ()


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
    found, expected = f"has shape {list(tensor.shape)}", f"had shape [{', '.join(sizes)}]"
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
    yield from _range_differences(values, field)
    if samples is not None and field.extremes:
        yield from distribution_differences(samples, field)
    elif values.abs().median() > 16 * max(-field.low, field.high) > 0:
        yield Difference("input-shift", *_ranges(values, field), SAME_STATISTICS)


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


def _ranges(values: Tensor, field: Field) -> tuple[str, str]:
    return f"runs from {values.min():.3g} to {values.max():.3g}", f"stayed within {field.low:.3g} to {field.high:.3g}"


def _range_differences(values: Tensor, field: Field) -> Iterator[Difference]:
    """Recognise mix-ups between 0-255, 0-1 and normalised values, each of which gives a typical range."""
    # A handful of numbers can lie anywhere by chance.
    if values.numel() < (16 if field.extremes or len(field.shape) > 2 else 64):
        return
    low, high = float(values.min()), float(values.max())
    found, expected = _ranges(values, field)
    image = len(field.shape) > 2
    unit = field.low == 0 and 0 < field.high <= 1
    normalised = 0 < field.high <= 32 and field.low < -field.high / 16
    like_bytes = low >= 0 and max(8, 4 * field.high) < high <= 255
    if (unit or normalised) and like_bytes and (image or not values.frac().any()):
        fix = "divide it by 255" + (", then normalise it with the training mean and deviation." if normalised else ".")
        yield Difference("input-scale", f"{found}, like 0-255 pixels", expected, fix)
    if normalised and image and low >= field.low - 1 and high > 64 * field.high:
        yield Difference("input-scale", f"{found}, like normalised 0-255 pixels", expected, "divide it by 255 first.")
    if unit and field.high > 0.25 and low >= 0 and high < 1.001 / 255 and _has_pixel_levels(values * 255):
        yield Difference("input-scale", f"{found}, like pixels divided by 255 twice", expected, "divide it once only.")
    pixels = _has_pixel_levels(values) and (field.low < 0 or field.unit_range == 0)
    too_wide = high - low > 1.25 * field.unit_range + min(0.1 + unseen_margin(field) / 4, 0.5)
    if low >= 0 and high <= 1 and (pixels or too_wide):
        if field.low == 0 and 128 <= field.high <= 256:
            fix = "multiply it by 255, or do not scale it."
            yield Difference("input-scale", f"{found}, like 0-1 pixels", expected, fix)
        elif normalised and (not field.usual or field.usual[LOW][0] < 0):
            fix = "apply validation's normalisation, such as (x - mean) / std with the training statistics."
            centred = f"was centred and {expected}"
            yield Difference("input-normalisation", f"{found}, as if not normalised", centred, fix)
    if image and unit and -32 < low < -0.1:
        fix = "leave out the normalisation: the model was given values from 0 to 1."
        yield Difference("input-normalisation", f"{found}, as if normalised", expected, fix)
    # Images have a fixed minimum, so a small margin will do; other signals can exceed the recorded range by more.
    margin = min(unseen_margin(field), 0.4) if len(field.shape) > 3 else 2 * unseen_margin(field)
    width = field.high - field.low
    if image and normalised and -32 < low < field.low - margin * width and high < field.high + 2 * width:
        fix = "normalise it once only, with the training mean and deviation."
        yield Difference("input-normalisation", f"{found}, as if normalised twice", expected, fix)


def _has_pixel_levels(values: Tensor) -> bool:
    """Whether the values are 8-bit levels over 255. Normalising to -1..1 leaves such levels too, but only odd ones."""
    levels = values * 255
    if (levels - levels.round()).abs().max() > 1e-3:
        return False
    distinct = levels.round().unique()
    return len(distinct) >= 8 and bool((distinct.diff() == 1).any())
