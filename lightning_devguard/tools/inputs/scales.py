"""Recognise mix-ups between 0-255, 0-1 and normalised values, each of which gives a typical range."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from torch import Tensor

from lightning_devguard.state.input_statistics import LOW, Field
from lightning_devguard.tools.inputs.drift import Difference, unseen_margin

# Normalised values stay well within this distance of zero.
_NORMALISED_REACH = 32


@dataclass(frozen=True)
class _Given:
    """The user's values, with their least and greatest."""

    values: Tensor
    low: float
    high: float


def found_range(values: Tensor) -> str:
    return f"runs from {values.min():.3g} to {values.max():.3g}"


def expected_range(field: Field) -> str:
    return f"stayed within {field.low:.3g} to {field.high:.3g}"


def scale_differences(values: Tensor, field: Field) -> Iterator[Difference]:
    """The mix-ups that would turn values like the field's into `values`."""
    # A handful of numbers can lie anywhere by chance.
    if values.numel() < (16 if field.extremes or _is_image(field) else 64):
        return
    given = _Given(values, float(values.min()), float(values.max()))
    for mix_up in _MIX_UPS:
        if mix_up.validation_fits(field) and mix_up.input_fits(given, field):
            found = f"{found_range(values)}, {mix_up.looks}"
            yield Difference(mix_up.kind, found, mix_up.preface + expected_range(field), mix_up.fix)


# What the validation data was like.


def _is_image(field: Field) -> bool:
    return len(field.shape) > 2


def _was_bytes(field: Field) -> bool:
    return field.low == 0 and 128 <= field.high <= 256


def _was_unit(field: Field) -> bool:
    return field.low == 0 and 0 < field.high <= 1


def _was_unit_image(field: Field) -> bool:
    return _was_unit(field) and _is_image(field)


def _was_normalised(field: Field) -> bool:
    return 0 < field.high <= _NORMALISED_REACH and field.low < -field.high / 16


def _was_normalised_image(field: Field) -> bool:
    return _was_normalised(field) and _is_image(field)


def _was_usually_centred(field: Field) -> bool:
    return _was_normalised(field) and (not field.usual or field.usual[LOW][0] < 0)


# What the input is like.


def _is_bytes(given: _Given, field: Field) -> bool:
    in_range = given.low >= 0 and max(8, 4 * field.high) < given.high <= 255
    return in_range and (_is_image(field) or not given.values.frac().any())


def _is_normalised_bytes(given: _Given, field: Field) -> bool:
    return given.low >= field.low - 1 and given.high > 64 * field.high


def _is_divided_twice(given: _Given, field: Field) -> bool:
    is_tiny = field.high > 0.25 and given.low >= 0 and given.high < 1.001 / 255
    return is_tiny and _has_pixel_levels(given.values * 255)


def _is_unit(given: _Given, field: Field) -> bool:
    """Whether it lies within 0 to 1, and is unlike any validation sample that happened to do so."""
    if given.low < 0 or given.high > 1:
        return False
    is_wider = given.high - given.low > 1.25 * field.unit_range + min(0.1 + unseen_margin(field) / 4, 0.5)
    return is_wider or ((field.low < 0 or field.unit_range == 0) and _has_pixel_levels(given.values))


def _is_normalised(given: _Given, field: Field) -> bool:
    return -_NORMALISED_REACH < given.low < -0.1


def _is_normalised_twice(given: _Given, field: Field) -> bool:
    # Images have a fixed minimum, so a small margin will do; other signals can exceed the recorded range by more.
    margin = min(unseen_margin(field), 0.4) if len(field.shape) > 3 else 2 * unseen_margin(field)
    width = field.high - field.low
    return -_NORMALISED_REACH < given.low < field.low - margin * width and given.high < field.high + 2 * width


def _has_pixel_levels(values: Tensor) -> bool:
    """Whether the values are 8-bit levels over 255. Normalising to -1..1 leaves such levels too, but only odd ones."""
    levels = values * 255
    if (levels - levels.round()).abs().max() > 1e-3:
        return False
    distinct = levels.round().unique()
    return len(distinct) >= 8 and bool((distinct.diff() == 1).any())


@dataclass(frozen=True)
class _MixUp:
    """One mistake: the validation data and the input that point to it, and the words for it."""

    validation_fits: Callable[[Field], bool]
    input_fits: Callable[[_Given, Field], bool]
    kind: str
    looks: str
    fix: str
    preface: str = ""


# The first that fits is reported.
_MIX_UPS = (
    _MixUp(_was_unit, _is_bytes, "input-scale", "like 0-255 pixels", "divide it by 255."),
    _MixUp(
        _was_normalised,
        _is_bytes,
        "input-scale",
        "like 0-255 pixels",
        "divide it by 255, then normalise it with the training mean and deviation.",
    ),
    _MixUp(
        _was_normalised_image,
        _is_normalised_bytes,
        "input-scale",
        "like normalised 0-255 pixels",
        "divide it by 255 first.",
    ),
    _MixUp(_was_unit, _is_divided_twice, "input-scale", "like pixels divided by 255 twice", "divide it once only."),
    _MixUp(_was_bytes, _is_unit, "input-scale", "like 0-1 pixels", "multiply it by 255, or do not scale it."),
    _MixUp(
        _was_usually_centred,
        _is_unit,
        "input-normalisation",
        "as if not normalised",
        "apply validation's normalisation, such as (x - mean) / std with the training statistics.",
        preface="was centred and ",
    ),
    _MixUp(
        _was_unit_image,
        _is_normalised,
        "input-normalisation",
        "as if normalised",
        "leave out the normalisation: the model was given values from 0 to 1.",
    ),
    _MixUp(
        _was_normalised_image,
        _is_normalised_twice,
        "input-normalisation",
        "as if normalised twice",
        "normalise it once only, with the training mean and deviation.",
    ),
)
