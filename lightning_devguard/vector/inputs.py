"""Describe a call's arguments without their values, and make synthetic arguments from such a description.

A description is plain data whose "kind" is "tensor", "value", or that of a container with "items".
"""

import dataclasses
import math
import types
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_devguard.findings import dtype_name
from lightning_devguard.vector.numbers import uniform

Description = dict[str, Any]

MOST_ELEMENTS = 1 << 25
# In place of a dtype's name: the floating-point dtype of whichever model is run.
_MODELS_DTYPE = "model"
_DTYPES = {
    dtype_name(dtype): dtype
    for dtype in (torch.float32, torch.float64, torch.bool, torch.uint8, torch.int8, torch.short, torch.int, torch.long)
}
_MOST_ITEMS = 64
# A longer list of Python numbers is taken for data, and not for a setting such as a size.
_MOST_NUMBERS = 4
# A whole number from here on may identify a sample. A smaller one is kept, since it may have to match a size.
_LEAST_IDENTIFIER = 10_000
# Stands for minus infinity in a mask that is added to scores. JSON has no infinity, and half precision can hold this.
_MASKED = -1e4
# A table's columns each get their own range, if it has so many different rows that the ranges reveal none of them.
_LEAST_ROWS = 8
_MOST_COLUMNS = 128
# The sides of the patches in synthetic noise. Each is half the one before.
_PATCHES = (32, 16, 8, 4, 2, 1)


class _NamedTuple(tuple[Any, ...]):
    """Stands in for any named tuple, whose class a vector cannot hold."""

    _fields: tuple[str, ...]


def _container(kind: str, items: dict[str, Any]) -> Any:
    if kind == "dict":
        return items
    if kind == "object":
        return types.SimpleNamespace(**items)
    if kind == "named tuple":
        named = _NamedTuple(items.values())
        vars(named).update(items, _fields=tuple(items))
        return named
    return list(items.values()) if kind == "list" else tuple(items.values())


def _contents(value: Any) -> tuple[str, dict[str, Any]] | None:
    """The kind and the items of a container. None for any other value."""
    if isinstance(value, (list, tuple)):
        return _sequence_contents(value)
    if isinstance(value, Mapping) and all(type(key) is str for key in value):
        return "dict", dict(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return "object", {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return None


def _sequence_contents(value: Any) -> tuple[str, dict[str, Any]] | None:
    if hasattr(value, "_fields"):
        return "named tuple", dict(zip(value._fields, value, strict=True))
    if sum(type(item) in (int, float) for item in value) > _MOST_NUMBERS:
        return None
    return "list" if isinstance(value, list) else "tuple", {str(index): item for index, item in enumerate(value)}


class Describer:
    """Describes the arguments of one call. None takes the place of a value that has no synthetic stand-in.

    Strings are settings, such as `mode="eval"`, only if `keep_text`. Otherwise they may be part of a sample.

    Attributes:
        left_out: What those values were, such as "text".
    """

    def __init__(self, model_dtype: torch.dtype, *, keep_text: bool) -> None:
        self.left_out: list[str] = []
        self._model_dtype = model_dtype
        self._settings = (type(None), bool, int, float, str) if keep_text else (type(None), bool, int, float)

    def describe(self, value: Any) -> tuple[Description, Any]:
        """The description, and a copy of `value` in the containers that `build` will use."""
        if isinstance(value, Tensor) and _is_plain(value):
            return _describe_tensor(value, self._model_dtype), value.detach().clone()
        if type(value) in self._settings:
            return {"kind": "value", "value": _coarse(value)}, value
        contents = _contents(value)
        if contents is None or len(contents[1]) > _MOST_ITEMS:
            self.left_out.append("text" if isinstance(value, str) else f"a {type(value).__name__}")
            return self.describe(None)
        kind, items = contents
        descriptions = {}
        copies = {}
        for key, item in items.items():
            descriptions[key], copies[key] = self.describe(item)
        return {"kind": kind, "items": descriptions}, _container(kind, copies)


def _coarse(value: Any) -> Any:
    """A number may be part of a sample, so only its first digit is kept. An id is rounded down, and stays valid."""
    if type(value) is float:
        return float(f"{value:.1g}")
    if type(value) is int and value >= _LEAST_IDENTIFIER:
        return value - value % 10 ** (len(str(value)) - 1)
    return value


def _is_plain(tensor: Tensor) -> bool:
    has_known_dtype = tensor.dtype in (*_DTYPES.values(), torch.float16, torch.bfloat16)
    return (
        has_known_dtype and tensor.layout is torch.strided and not tensor.is_nested and tensor.numel() <= MOST_ELEMENTS
    )


def _describe_tensor(tensor: Tensor, model_dtype: torch.dtype) -> Description:
    follows_model = tensor.dtype in (model_dtype, torch.float16, torch.bfloat16)
    dtype = _MODELS_DTYPE if follows_model else dtype_name(tensor.dtype)
    description = {"kind": "tensor", "dtype": dtype, "shape": list(tensor.shape)}
    values = tensor.detach().cpu().double().numpy()
    if _is_mask(tensor, values):
        return description | {"mask": int(values.mean() >= 0.5)}
    is_table = values.ndim == 2 and values.shape[1] <= _MOST_COLUMNS and len(np.unique(values, axis=0)) >= _LEAST_ROWS
    columns = values.T if is_table else [values.ravel()]
    description["ranges"] = [_range(column, tensor.is_floating_point()) for column in columns]
    return description | _padding(values, tensor.is_floating_point())


def _padding(values: np.ndarray, is_float: bool) -> Description:
    """The value that rows end in, and how many of them a synthetic row gets. Code may derive a mask from that value."""
    if values.ndim < 2 or not values.size or values.shape[-1] < 8:
        return {}
    ends = values.reshape(-1, values.shape[-1])[:, -(values.shape[-1] // 4) :]
    is_filler = ends <= _MASKED if is_float else ends == ends[:, -1:]
    lengths = is_filler[:, ::-1].cumprod(axis=1).sum(axis=1)
    row = lengths.argmax()
    if lengths[row] < 2:
        return {}
    return {"padding": [_MASKED if is_float else int(ends[row, -1]), int(lengths[row])]}


def _is_mask(tensor: Tensor, values: np.ndarray) -> bool:
    """Rows of booleans, or of zeros and ones. Integers that are all zero are rather ids, such as token types."""
    if tensor.is_floating_point() or tensor.dim() < 2 or not tensor.numel():
        return False
    return tensor.dtype == torch.bool or (values.min() >= 0 and values.max() == 1)


def _range(values: np.ndarray, is_float: bool) -> list[float]:
    """`[low, high]` for whole numbers, and `[low, high, mean, spread]` for others.

    All lie on a coarse grid, so that none is a sample's value. The bounds are rounded inwards, so that ids stay valid.
    """
    values = values[np.abs(values) < 1e30]  # NaN marks a missing value, and a huge one is a mask
    if not is_float and (values >= 0).any():
        values = values[values >= 0]  # a negative id, such as -100, marks a position to skip
    if not len(values):
        return [0, 0]
    low = float(values.min())
    high = float(values.max())
    is_whole = bool((values == values.round()).all())
    if low == high:
        return [_coarse(low)] * 3 + [0] if is_float else [_coarse(int(low))] * 2
    if is_whole:
        low = _coarse(int(low))
    step = 2.0 ** math.floor(math.log2((high - low) / 8))
    bounds = [math.ceil(low / step) * step, math.floor(high / step) * step]
    if is_whole:
        return bounds
    return [*bounds, round(float(values.mean()) / step) * step, float(f"{values.std():.1g}")]


def count_elements(description: Description) -> int:
    """How many values `build` will make. Raises ValueError, KeyError or TypeError for a malformed description."""
    if description["kind"] == "tensor":
        if not all(type(size) is int and size >= 0 for size in description["shape"]):
            raise ValueError("a shape is malformed")
        return int(math.prod(description["shape"]))
    if description["kind"] == "value":
        return 1
    return sum(map(count_elements, description["items"].values()))


def build(description: Description, device: torch.device, model_dtype: torch.dtype, name: str = "") -> Any:
    """The synthetic value, which is the same on every machine. `name` seeds it."""
    kind = description["kind"]
    if kind == "value":
        return description["value"]
    if kind == "tensor":
        dtype = model_dtype if description["dtype"] == _MODELS_DTYPE else _DTYPES[description["dtype"]]
        return torch.from_numpy(_values(description, name)).to(dtype).to(device)
    items = description["items"].items()
    return _container(kind, {key: build(item, device, model_dtype, f"{name}/{key}") for key, item in items})


def _values(description: Description, name: str) -> np.ndarray:
    shape = description["shape"]
    if "mask" in description:
        # The last quarter is padding, so that code which no longer heeds the mask computes something else.
        mask = np.full(shape, description["mask"])
        mask[..., shape[-1] - shape[-1] // 4 :] = 1 - description["mask"]
        return mask
    ranges = description["ranges"]
    if len(ranges) == 1:
        values = _within(ranges[0], shape, name)
    else:
        values = np.stack([_within(one, shape[:1], f"{name}/{index}") for index, one in enumerate(ranges)], axis=1)
    if "padding" in description:
        filler, length = description["padding"]
        values.flat[-length:] = filler
    return values


def _within(bounds: list[float], shape: list[int], name: str) -> np.ndarray:
    low, high, *moments = bounds
    if not moments:
        return np.asarray(np.floor(low + (high - low + 1) * uniform(name, math.prod(shape)).reshape(shape)))
    mean, spread = moments
    return np.asarray(np.clip(mean + spread * _noise_at_all_scales(shape, name), low, high))


def _noise_at_all_scales(shape: list[int], name: str) -> np.ndarray:
    """Noise with a spread of one that has large patches as well as fine grain, as pictures and signals do.

    White noise averages out in a network's first layers, and leaves the later ones with little to do.
    """
    long_axes = [axis for axis, size in enumerate(shape) if axis and size >= _PATCHES[0]]
    patches = _PATCHES if long_axes else (1,)
    total = None
    for patch in patches:
        coarse = [-(-size // patch) if axis in long_axes else size for axis, size in enumerate(shape)]
        chance = uniform(f"{name}/{patch}", math.prod(coarse)).reshape(coarse)
        noise = np.log(chance / (1 - chance))  # logistic: its long tails reach both bounds of the range
        if total is not None:
            for axis in long_axes:
                total = total.repeat(2, axis)
            noise += total[tuple(map(slice, coarse))]
        total = noise
    return np.asarray(total) * math.sqrt(3 / len(patches)) / math.pi
