"""What is known about an error, and the cause that was found for it."""

import enum
import re
from dataclasses import dataclass
from typing import Any

import torch

from lightning_devguard.findings import dtype_name
from lightning_devguard.placement.explain.dataflow import Origin, Tracer
from lightning_devguard.placement.explain.frames import Frame
from lightning_devguard.placement.explain.objects import NamedObject
from lightning_devguard.placement.explain.sites import Site
from lightning_devguard.placement.explain.torch_ops import TensorProperty
from lightning_devguard.placement.model import ModelPlacement

# How torch's errors may write a dtype.
_SPELLINGS = {
    torch.float16: "half|float16",
    torch.float32: "float|float32",
    torch.float64: "double|float64",
    torch.uint8: "byte|uint8|unsigned char",
    torch.int8: "char|int8",
    torch.int16: "short|int16",
    torch.int32: "int|int32",
    torch.int64: "long|int64",
}


@dataclass(frozen=True)
class Failure:
    """An error, its frames, and what is known of the model and the batch. `chosen_dtype` is a "-true" precision's."""

    error: BaseException
    frames: list[Frame]
    objects: dict[int, NamedObject]
    placement: ModelPlacement
    chosen_dtype: torch.dtype | None

    def says(self, pattern: re.Pattern[str]) -> bool:
        return pattern.search(str(self.error)) is not None

    def mentions(self, dtype: Any) -> bool:
        spelling = _SPELLINGS.get(dtype, dtype_name(dtype))
        return self.says(re.compile(rf"\b({spelling})\b|({spelling})(tensor|type)\b", re.IGNORECASE))

    def tracer(self, prop: TensorProperty) -> Tracer:
        return Tracer(self.objects, prop)

    def object_at(self, path: str) -> NamedObject | None:
        return next((named for named in self.objects.values() if named.path == path), None)


class Problem(enum.Enum):
    WRONG_DEVICE = enum.auto()
    NEEDS_CPU = enum.auto()
    WRONG_DTYPE = enum.auto()
    NO_FLOAT64 = enum.auto()  # on MPS
    HALF_WEIGHTS = enum.auto()  # under a gradient scaler
    OVERFLOW = enum.auto()  # of a constant that is written into a half-precision tensor
    NOT_A_TENSOR = enum.auto()
    FROZEN_BATCH = enum.auto()


@dataclass(frozen=True)
class Cause:
    """The operand at fault.

    Attributes:
        expected: The device or dtype that it should have had.
        other: The operand that it clashed with.
        role: What it is to the operation, such as "a mask", or what needs it on the CPU, such as "NumPy".
        argument: What the user's line passed to NumPy.
    """

    problem: Problem
    culprit: Origin
    expected: Any = None
    other: Origin | None = None
    role: str = ""
    argument: Site | None = None
