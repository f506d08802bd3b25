"""Decides which operand of a failed operation is at fault.

The error's text only selects whether to look at devices or dtypes, so a shape error beside a harmless CPU tensor is
left alone. The culprit comes from the operands, because each backend words its errors differently.
"""

import ast
import dataclasses
import re
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor, nn

from lightning_devguard.compat.lightning import is_batch_transfer
from lightning_devguard.findings import dtype_name
from lightning_devguard.placement.explain import torch_ops
from lightning_devguard.placement.explain.dataflow import ARRAY, NamedObject, Origin, Tracer
from lightning_devguard.placement.explain.frames import Frame, may_be_tensor, operands, text, unpacks, user_frame
from lightning_devguard.placement.explain.sites import Site
from lightning_devguard.placement.model import ModelPlacement

Kind = Literal["wrong-device", "wrong-dtype", "needs-cpu", "not-a-tensor", "frozen-batch"]
_ABOUT_DEVICES = re.compile(r"device|backend|cpu|cuda|mps|xpu|xla|gpu|type \(.*should be the same", re.IGNORECASE)
_DEVICES_DIFFER = re.compile(r"same device|different devices|two.* devices|expected device|should be the same")
_ABOUT_DTYPES = re.compile(r"type|not implemented for|indices|\bmasks?\b|index tensor|boolean", re.IGNORECASE)
_DTYPES_DIFFER = re.compile(r"mixed dtype|same (d|data|scalar )?type")
_NOT_PLACEMENT = re.compile(r"out of memory|can't allocate|device-side assert|CUDA error|NCCL|invalid device ordinal")
_NO_FLOAT64 = re.compile(r"MPS.*float64|float64.*MPS")
_SPELLINGS = {
    **{torch.float32: "float|float32", torch.float64: "double|float64", torch.float16: "half|float16"},
    **{torch.int64: "long|int64", torch.int32: "int|int32", torch.int16: "short|int16", torch.int8: "char|int8"},
    **{torch.uint8: "byte|uint8|unsigned char", torch.bfloat16: "bfloat16", torch.bool: "bool"},
}


@dataclass(frozen=True)
class PlacementCause:
    """The operand at fault, what it should have been, and either the operand it clashed with or its `role`.

    `unsupported` means that the device has no such dtype. `argument` is what the user's line passed to NumPy.
    """

    kind: Kind
    culprit: Origin
    expected: Any = None
    other: Origin | None = None
    role: str = ""
    unsupported: bool = False
    argument: Site | None = None


@dataclass(frozen=True)
class Failure:
    """An error, its frames, and what is known of the model and the batch."""

    error: BaseException
    frames: list[Frame]
    objects: dict[int, NamedObject]
    placement: ModelPlacement
    chosen_dtype: torch.dtype | None

    def mentions(self, dtype: Any) -> bool:
        spelling = _SPELLINGS.get(dtype, dtype_name(dtype))
        return bool(re.search(rf"\b({spelling})\b|({spelling})(tensor|type)\b", str(self.error), re.IGNORECASE))


def may_be_placement(error: BaseException) -> bool:
    """Whether `error` has a type and a message that a device or dtype mismatch could cause."""
    is_torch_error = isinstance(error, (RuntimeError, TypeError, ValueError, IndexError))
    return is_torch_error and not _NOT_PLACEMENT.search(str(error))


def find_misplaced_operand(failure: Failure) -> PlacementCause | None:
    """The cause of the error, or None if the operands show none."""
    if cause := _frozen(failure):
        return cause
    message = str(failure.error)
    if isinstance(failure.error, TypeError) and _NO_FLOAT64.search(message):
        return _float64_on_mps(failure)
    for frame in reversed(failure.frames):
        is_users_raise = frame.operation is None and not frame.is_installed
        if is_users_raise and not _DEVICES_DIFFER.search(message):
            return None
        if isinstance(failure.error, TypeError):
            cause = _numpy(failure, frame) if "numpy" in message else None
        else:
            cause = _device(failure, frame) if _ABOUT_DEVICES.search(message) else None
            cause = cause or (_dtype(failure, frame) if _ABOUT_DTYPES.search(message) else None)
        if cause or not (frame.is_installed or is_users_raise):
            return cause
    return None


def _float64_on_mps(failure: Failure) -> PlacementCause | None:
    """MPS raises as soon as a float64 tensor is moved to it or made on it, so there is no second operand."""
    for frame in reversed(failure.frames):
        found = _traced(failure, frame, "dtype")
        if isinstance(frame.operation, ast.Call) and not frame.is_framework:
            found = Tracer(failure.objects, "dtype").origins(frame.operation, frame) + found
        if doubles := [one for one in found if one.found == torch.float64 and (one.named or not frame.is_framework)]:
            return PlacementCause("wrong-dtype", doubles[0], torch.float32, unsupported=True)
    return None


def _frozen(failure: Failure) -> PlacementCause | None:
    if not (isinstance(failure.error, ValueError) and isinstance(failure.error.__cause__, AttributeError)):
        return None
    for frame in reversed(failure.frames):
        for value in frame.variables.values() if is_batch_transfer(frame.module) else ():
            if id(value) in failure.objects and is_frozen(value):
                culprit = Origin(
                    "batch", failure.objects[id(value)].path, f"a frozen dataclass ({type(value).__name__})"
                )
                return PlacementCause("frozen-batch", culprit)
    return None


def is_frozen(value: Any) -> bool:
    """Whether `value` is a frozen dataclass, which Lightning refuses to move. Dataclasses have no public test."""
    cls: Any = type(value)
    return dataclasses.is_dataclass(type(value)) and cls.__dataclass_params__.frozen


def _traced(failure: Failure, frame: Frame, prop: torch_ops.TensorProperty) -> list[Origin]:
    """The origins of all that the running operation works on, a called layer's weights included."""
    tracer, operation = Tracer(failure.objects, prop), frame.operation
    if _hides_operands(failure, frame):
        found = [tracer.origin_of(k.value, "") for k in failure.objects.values() if isinstance(k.value, Tensor)]
        variables = {} if frame.is_framework else frame.variables
        names = [ast.Name(name) for name, value in variables.items() if isinstance(value, Tensor) and value.is_leaf]
        return found + tracer.each(names, frame)
    if frame.is_framework and unpacks(operation):  # a wrapper, whose caller knows the arguments by name
        return []
    nodes = [ast.Name(name) for name in frame.parameters] if operation is None else operands(operation)
    found = tracer.each(nodes, frame)
    layer = frame.value(operation.func) if isinstance(operation, ast.Call) else frame.variables.get("self")
    if isinstance(layer, nn.Module) and (operation is None or isinstance(operation, ast.Call)):
        found += tracer.weights(layer)
        found += tracer.attributes(layer) if operation is None else []  # the layer's own check of its input raised
    return [origin for origin in found if origin.found is not None]


def _hides_operands(failure: Failure, frame: Frame) -> bool:
    """Backward passes and compiled code have no frame for the failed operation, so every tensor is a suspect."""
    is_backward = torch_ops.name_of(frame.operation) == "backward"
    is_entry = is_backward and (not frame.is_framework or "lightning" in frame.module)
    return is_entry or (frame is failure.frames[-1] and type(failure.error).__module__.startswith("torch._dynamo"))


def _device(failure: Failure, frame: Frame) -> PlacementCause | None:
    tracer = Tracer(failure.objects, "device")
    if node := torch_ops.argument(frame, torch_ops.ON_CPU, ("lengths",)):
        for origin in tracer.origins(node, frame):
            if isinstance(origin.found, torch.device) and origin.found.type != "cpu":
                user = user_frame(failure.frames)
                if user and origin.alias and id(user.variables.get(origin.alias)) not in failure.objects:
                    # Blame the variable, not its sources.
                    origin = Origin("variable", origin.alias, origin.found, uses=origin.uses)
                return PlacementCause("needs-cpu", origin, role=torch_ops.name_of(frame.operation).lstrip("_"))
    found = [origin for origin in _traced(failure, frame, "device") if origin.found != ARRAY]
    accelerators = [origin.found for origin in found if origin.found.type != "cpu"]
    root_device = failure.placement.device
    expected = root_device if root_device.type != "cpu" or not accelerators else accelerators[0]
    right = sorted((o for o in found if o.found == expected), key=lambda origin: origin.source != "parameter")
    wrong = sorted((o for o in found if o.found != expected), key=lambda origin: origin.scalar)
    differ = _DEVICES_DIFFER.search(str(failure.error))
    if wrong and (differ or (right and not wrong[0].scalar)) and (right or not frame.is_framework):
        return PlacementCause("wrong-device", wrong[0], expected, right[0] if right else None)
    if differ and right and expected.type != "cpu" and "device" in differ[0] and not frame.is_framework:
        calls = [node for node in operands(frame.operation) if isinstance(node, ast.Call)] if frame.operation else []
        untraced = [call for call in calls if not tracer.origins(call, frame)]
        if len(untraced) == 1:  # every other operand is on the right device, so this one is the culprit
            culprit = Origin("made", text(untraced[0]), "on another device", site=Site(frame, untraced[0]))
            return PlacementCause("wrong-device", culprit, expected, right[0])
    return None


def _dtype(failure: Failure, frame: Frame) -> PlacementCause | None:
    if cause := _wrong_for_role(failure, frame):
        return cause
    found, expected = _traced(failure, frame, "dtype"), failure.chosen_dtype or failure.placement.dtype
    wrong = [origin for origin in found if origin.found != expected and failure.mentions(origin.found)]
    # Autocast reconciles the smaller floats, and integers are mostly labels, so float64 is the first suspect.
    wrong.sort(key=lambda origin: (origin.found != torch.float64, not origin.found.is_floating_point, origin.scalar))
    right = sorted((o for o in found if o.found == expected), key=lambda origin: origin.source != "parameter")
    if right and _DTYPES_DIFFER.search(str(failure.error)):  # some kernels do not say which dtypes they got
        wrong = wrong or [origin for origin in found if origin.found != expected and origin.found.is_floating_point]
    if not wrong:
        return None
    culprit, other = wrong[0], right[0] if right else None
    is_ordinary_input = culprit.found == torch.float32 and culprit.source in ("batch", "variable")
    model_is_double = expected == torch.float64 and failure.chosen_dtype is None
    if model_is_double and is_ordinary_input and other is not None and other.source == "parameter":
        return PlacementCause("wrong-dtype", other, culprit.found, culprit)
    return PlacementCause("wrong-dtype", culprit, expected, other)


def _wrong_for_role(failure: Failure, frame: Frame) -> PlacementCause | None:
    operation, name = frame.operation, torch_ops.name_of(frame.operation)
    if operation is None:
        return None
    if node := torch_ops.argument(frame, torch_ops.MASKS, ("mask", "condition")):
        role, expected = "a mask", torch.bool
    elif node := torch_ops.argument(frame, torch_ops.INDICES, ("index", "indices")):
        role, expected = "class labels" if "loss" in name else "indices", torch.int64
    elif isinstance(failure.error, IndexError) and (isinstance(operation, ast.Subscript) or name == "__setitem__"):
        node, role, expected = operands(operation)[1], "indices", torch.int64
    else:
        return None
    if role == "class labels":
        scores, labels = frame.value(operands(operation)[1]), frame.value(node)
        if isinstance(scores, Tensor) and isinstance(labels, Tensor) and scores.shape == labels.shape:
            return None  # probabilities, which are rightly floats
    found = [origin for origin in Tracer(failure.objects, "dtype").origins(node, frame) if origin.found is not None]
    wrong = [o for o in found if o.found != expected and (failure.mentions(o.found) or failure.mentions(expected))]
    wrong.sort(key=lambda origin: not origin.found.is_floating_point)
    return PlacementCause("wrong-dtype", wrong[0], expected, role=role) if wrong else None


def _numpy(failure: Failure, frame: Frame) -> PlacementCause | None:
    operation, tracer, message = frame.operation, Tracer(failure.objects, "device"), str(failure.error)
    if "Tensor" in message and ("ndarray" in message or isinstance(operation, (ast.BinOp, ast.Compare))):
        arrays = [origin for origin in _traced(failure, frame, "device") if origin.found == ARRAY]
        if arrays:
            return PlacementCause("not-a-tensor", arrays[0])
    if frame.is_installed or operation is None or not _ABOUT_DEVICES.search(message):
        return None
    for node in operands(operation):
        for origin in tracer.origins(node, frame):
            if isinstance(origin.found, torch.device) and origin.found.type != "cpu":
                # Its sources belong on the device, so blame the tensor under the name that this line uses.
                node = _without_methods(node, frame)
                if id(frame.value(node)) not in failure.objects:
                    origin = replace(origin, source="variable", path=text(node), alias="", made_at="")
                return PlacementCause("needs-cpu", origin, role="NumPy", argument=Site(frame, node))
    return None


def _without_methods(node: ast.expr, frame: Frame) -> ast.expr:
    """`scores` for `scores.detach()`, but the whole of `torch.cat(parts)` and `self.head(x)`."""
    while isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        if not may_be_tensor(frame.value(node.func.value)):
            break
        node = node.func.value
    return node
