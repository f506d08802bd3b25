"""Decides which operand of a failed operation is at fault.

The error's text only selects whether to look at devices or dtypes, so a shape error beside a harmless CPU tensor is
left alone. The culprit comes from the operands, because each backend words its errors differently.
"""

import ast
import re
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from lightning_devguard.compat.lightning import is_batch_transfer
from lightning_devguard.placement.batch import is_frozen
from lightning_devguard.placement.explain import torch_ops
from lightning_devguard.placement.explain.causes import Cause, Failure, Problem
from lightning_devguard.placement.explain.dataflow import ARRAY, Origin
from lightning_devguard.placement.explain.frames import Frame, user_frame
from lightning_devguard.placement.explain.sites import Site
from lightning_devguard.placement.explain.source import operands, text, unpacks

_ABOUT_DEVICES = re.compile(r"device|backend|cpu|cuda|mps|xpu|xla|gpu|type \(.*should be the same", re.IGNORECASE)
_TWO_DEVICES = re.compile(r"same device|different devices|two.* devices|expected device")
_DEVICES_DIFFER = re.compile(f"{_TWO_DEVICES.pattern}|should be the same")
_ABOUT_DTYPES = re.compile(r"type|not implemented for|indices|\bmasks?\b|index tensor|boolean", re.IGNORECASE)
_DTYPES_DIFFER = re.compile(r"mixed dtype|same (d|data|scalar )?type")
_NOT_PLACEMENT = re.compile(r"out of memory|can't allocate|device-side assert|CUDA error|NCCL|invalid device ordinal")
_NO_FLOAT64 = re.compile(r"MPS.*float64|float64.*MPS")
_CANNOT_UNSCALE = re.compile(r"unscale.*(FP16|BFloat16)")
_OVERFLOW = re.compile(r"converted to type \S*(Half|BFloat16) without overflow")
_HALF = (torch.float16, torch.bfloat16)


def may_be_placement(error: BaseException) -> bool:
    """Whether `error` has a type and a message that a device or dtype mismatch could cause."""
    is_torch_error = isinstance(error, (RuntimeError, TypeError, ValueError, IndexError))
    return is_torch_error and not _NOT_PLACEMENT.search(str(error))


def find_cause(failure: Failure) -> Cause | None:
    """The cause of the error, or None if the operands show none."""
    if any(frame.code.co_name == "_lazy_init" for frame in failure.frames):
        return None  # a backend could not start, so no operand is at fault
    # Each of these errors has one cause, and no second operand to compare with.
    special = ((_NO_FLOAT64, _float64_on_mps), (_CANNOT_UNSCALE, _half_weights), (_OVERFLOW, _overflow))
    for pattern, find in special:
        if failure.says(pattern):
            return find(failure)
    return _frozen_batch(failure) or _misplaced_operand(failure)


def _misplaced_operand(failure: Failure) -> Cause | None:
    """Search from the failed operation outwards, as far as the first operation in the user's own code."""
    for frame in reversed(failure.frames):
        is_users = not frame.is_installed
        if is_users and frame.operation is None and not (failure.says(_DEVICES_DIFFER) or failure.says(_DTYPES_DIFFER)):
            return None  # the user's own `raise`, about something else
        cause = _in_frame(failure, frame)
        if cause or (is_users and frame.operation is not None):
            return cause
    return None


def _in_frame(failure: Failure, frame: Frame) -> Cause | None:
    if isinstance(failure.error, TypeError):
        if "numpy" not in str(failure.error):
            return None
        return _array_for_tensor(failure, frame) or _tensor_for_array(failure, frame)
    if failure.says(_ABOUT_DEVICES) and (cause := _needs_cpu(failure, frame) or _wrong_device(failure, frame)):
        return cause
    if failure.says(_ABOUT_DTYPES):
        return _wrong_for_role(failure, frame) or _wrong_dtype(failure, frame)
    return None


# The operands


def _traced(failure: Failure, frame: Frame, prop: torch_ops.TensorProperty) -> list[Origin]:
    """The origins of all that the running operation works on, a called layer's weights included."""
    if _hides_operands(failure, frame):
        return _every_tensor(failure, frame, prop)
    if frame.is_framework and unpacks(frame.operation):  # a wrapper, whose caller knows the arguments by name
        return []
    found = failure.tracer(prop).each(frame.suspects(), frame) + _layers_tensors(failure, frame, prop)
    return [origin for origin in found if origin.found is not None]


def _layers_tensors(failure: Failure, frame: Frame, prop: torch_ops.TensorProperty) -> list[Origin]:
    """The tensors of the layer that `frame` calls, or of the one whose own check of its input has raised."""
    tracer = failure.tracer(prop)
    if frame.operation is None and isinstance(layer := frame.variables.get("self"), nn.Module):
        return tracer.weights(layer) + tracer.attributes(layer)
    if isinstance(frame.operation, ast.Call) and isinstance(layer := frame.value(frame.operation.func), nn.Module):
        return tracer.weights(layer)
    return []


def _hides_operands(failure: Failure, frame: Frame) -> bool:
    """Whether `frame` starts a backward pass or compiled code. Neither has a frame for the failed operation."""
    if torch_ops.name_of(frame.operation) == "backward":
        return not frame.is_framework or "lightning" in frame.module
    return frame is failure.frames[-1] and type(failure.error).__module__.startswith("torch._dynamo")


def _every_tensor(failure: Failure, frame: Frame, prop: torch_ops.TensorProperty) -> list[Origin]:
    tracer = failure.tracer(prop)
    found = [tracer.origin_of(named.value, "") for named in failure.objects.values() if isinstance(named.value, Tensor)]
    if frame.is_framework:
        return found
    leaves = [name for name, value in frame.variables.items() if isinstance(value, Tensor) and value.is_leaf]
    return found + tracer.each(map(ast.Name, leaves), frame)


def _best_witness(found: list[Origin], expected: Any) -> Origin | None:
    """The operand to name as having the `expected` device or dtype: a parameter, if there is one."""
    right = [origin for origin in found if origin.found == expected]
    return min(right, key=lambda origin: origin.source != "parameter", default=None)


def _on_accelerator(found: list[Origin]) -> Origin | None:
    return next((one for one in found if isinstance(one.found, torch.device) and one.found.type != "cpu"), None)


# Devices


def _wrong_device(failure: Failure, frame: Frame) -> Cause | None:
    found = [origin for origin in _traced(failure, frame, "device") if origin.found != ARRAY]
    expected = failure.placement.device
    if expected.type == "cpu" and (moved := _on_accelerator(found)):
        expected = moved.found
    other = _best_witness(found, expected)
    wrong = [origin for origin in found if origin.found != expected]
    culprit = min(wrong, key=lambda origin: origin.scalar) if wrong else _untraced_call(failure, frame, other)
    if culprit is None or not _is_clash(failure, frame, culprit, other):
        return None
    return Cause(Problem.WRONG_DEVICE, culprit, expected, other)


def _is_clash(failure: Failure, frame: Frame, culprit: Origin, other: Origin | None) -> bool:
    """Whether the error or the operands show two devices. A CPU scalar mixes with any device."""
    if other is None:
        return failure.says(_DEVICES_DIFFER) and not frame.is_framework
    return failure.says(_DEVICES_DIFFER) or not culprit.scalar


def _untraced_call(failure: Failure, frame: Frame, other: Origin | None) -> Origin | None:
    """If the devices differ and every operand but one call is known to be right, that call is the culprit."""
    if other is None or other.found.type == "cpu" or frame.is_framework or not failure.says(_TWO_DEVICES):
        return None
    tracer = failure.tracer("device")
    calls = [node for node in frame.suspects() if isinstance(node, ast.Call) and not tracer.origins(node, frame)]
    return Origin("made", text(calls[0]), "on another device", site=Site(frame, calls[0])) if len(calls) == 1 else None


def _needs_cpu(failure: Failure, frame: Frame) -> Cause | None:
    node = torch_ops.argument(frame, torch_ops.ON_CPU, ("lengths",))
    origin = node and _on_accelerator(failure.tracer("device").origins(node, frame))
    if not origin:
        return None
    user = user_frame(failure.frames)
    if user and origin.alias and id(user.variables.get(origin.alias)) not in failure.objects:
        # What it was computed from belongs on the device, so blame the variable itself.
        origin = Origin("variable", origin.alias, origin.found, uses=origin.uses)
    return Cause(Problem.NEEDS_CPU, origin, role=torch_ops.name_of(frame.operation).lstrip("_"))


# Dtypes


def _wrong_dtype(failure: Failure, frame: Frame) -> Cause | None:
    found = _traced(failure, frame, "dtype")
    expected = failure.chosen_dtype or failure.placement.dtype
    other = _best_witness(found, expected)
    culprit = _likeliest_dtype(failure, [origin for origin in found if origin.found != expected], other)
    if culprit is None:
        return None
    if other is not None and failure.chosen_dtype is None and _is_double_model(culprit, other):
        return Cause(Problem.WRONG_DTYPE, other, culprit.found, culprit)
    return Cause(Problem.WRONG_DTYPE, culprit, expected, other)


def _likeliest_dtype(failure: Failure, wrong: list[Origin], other: Origin | None) -> Origin | None:
    if mentioned := [origin for origin in wrong if failure.mentions(origin.found)]:
        # Autocast reconciles the smaller floats, and integers are mostly labels, so float64 is the first suspect.
        return min(mentioned, key=lambda one: (one.found != torch.float64, not one.found.is_floating_point, one.scalar))
    if other is not None and failure.says(_DTYPES_DIFFER):  # some kernels do not say which dtypes they got
        return next((origin for origin in wrong if origin.found.is_floating_point), None)
    return None


def _is_double_model(given: Origin, weight: Origin) -> bool:
    """Where an ordinary float32 input meets float64 weights, the weights are the odd ones."""
    is_ordinary_input = given.found == torch.float32 and given.source in ("batch", "variable")
    return is_ordinary_input and weight.found == torch.float64 and weight.source == "parameter"


def _wrong_for_role(failure: Failure, frame: Frame) -> Cause | None:
    """Masks, indices and class labels need one dtype, whatever the model's is."""
    if node := torch_ops.argument(frame, torch_ops.MASKS, ("mask", "condition")):
        return _needs_dtype(failure, Site(frame, node), "a mask", torch.bool)
    name = torch_ops.name_of(frame.operation)
    if node := torch_ops.argument(frame, torch_ops.INDICES, ("index", "indices")):
        if "loss" not in name:
            return _needs_dtype(failure, Site(frame, node), "indices", torch.int64)
        if not _are_probabilities(frame.value(node), frame.value(frame.suspects()[1])):
            return _needs_dtype(failure, Site(frame, node), "class labels", torch.int64)
    is_indexing = isinstance(frame.operation, ast.Subscript) or name == "__setitem__"
    if is_indexing and isinstance(failure.error, IndexError):
        return _needs_dtype(failure, Site(frame, frame.suspects()[1]), "indices", torch.int64)
    return None


def _are_probabilities(labels: Any, scores: Any) -> bool:
    return isinstance(scores, Tensor) and isinstance(labels, Tensor) and scores.shape == labels.shape


def _needs_dtype(failure: Failure, site: Site, role: str, expected: torch.dtype) -> Cause | None:
    wrong = [
        origin
        for origin in failure.tracer("dtype").origins(site.node, site.frame)
        if origin.found not in (None, expected) and (failure.mentions(origin.found) or failure.mentions(expected))
    ]
    if not wrong:
        return None
    culprit = min(wrong, key=lambda origin: not origin.found.is_floating_point)
    return Cause(Problem.WRONG_DTYPE, culprit, expected, role=role)


def _float64_on_mps(failure: Failure) -> Cause | None:
    """MPS raises as soon as a float64 tensor is moved to it or made on it."""
    for frame in reversed(failure.frames):
        found = _traced(failure, frame, "dtype")
        if frame.is_framework:
            found = [origin for origin in found if origin.named]
        elif isinstance(frame.operation, ast.Call):
            found = failure.tracer("dtype").origins(frame.operation, frame) + found
        if doubles := [origin for origin in found if origin.found == torch.float64]:
            return Cause(Problem.NO_FLOAT64, doubles[0], torch.float32)
    return None


def _half_weights(failure: Failure) -> Cause | None:
    """A gradient scaler refuses half-precision gradients, and a gradient has the dtype of its parameter."""
    for named in failure.objects.values():
        if isinstance(named.value, nn.Parameter) and named.value.grad is not None and named.value.dtype in _HALF:
            return Cause(Problem.HALF_WEIGHTS, Origin(named.source, named.path, named.value.dtype), torch.float32)
    return None


def _overflow(failure: Failure) -> Cause | None:
    """A number such as -1e9 for a mask does not fit the half-precision tensor that autocast has made."""
    frame = next((frame for frame in reversed(failure.frames) if not frame.is_framework), None)
    if frame is None or not isinstance(frame.operation, ast.Call):
        return None
    target = operands(frame.operation)[0] if torch_ops.is_method(frame.operation, frame) else frame.operation
    dtype = torch.bfloat16 if failure.mentions(torch.bfloat16) else torch.float16
    return Cause(Problem.OVERFLOW, Origin("variable", text(target), dtype, site=Site(frame, target)))


# Batches and arrays


def _frozen_batch(failure: Failure) -> Cause | None:
    if not (isinstance(failure.error, ValueError) and isinstance(failure.error.__cause__, AttributeError)):
        return None
    transfers = [frame for frame in reversed(failure.frames) if is_batch_transfer(frame.module)]
    for value in (value for frame in transfers for value in frame.variables.values()):
        if id(value) in failure.objects and is_frozen(value):
            what = f"a frozen dataclass ({type(value).__name__})"
            return Cause(Problem.FROZEN_BATCH, Origin("batch", failure.objects[id(value)].path, what))
    return None


def _array_for_tensor(failure: Failure, frame: Frame) -> Cause | None:
    message = str(failure.error)
    if "Tensor" not in message or not ("ndarray" in message or isinstance(frame.operation, (ast.BinOp, ast.Compare))):
        return None
    arrays = [origin for origin in _traced(failure, frame, "device") if origin.found == ARRAY]
    return Cause(Problem.NOT_A_TENSOR, arrays[0]) if arrays else None


def _tensor_for_array(failure: Failure, frame: Frame) -> Cause | None:
    if frame.is_installed or not failure.says(_ABOUT_DEVICES):
        return None
    for node in frame.suspects():
        if origin := _on_accelerator(failure.tracer("device").origins(node, frame)):
            argument = Site(frame, _without_methods(node, frame))
            if id(argument.value) not in failure.objects:
                # What it was computed from belongs on the device, so blame it under the name that this line uses.
                origin = replace(origin, source="variable", path=argument.code, alias="", made_at="")
            return Cause(Problem.NEEDS_CPU, origin, role="NumPy", argument=argument)
    return None


def _without_methods(node: ast.expr, frame: Frame) -> ast.expr:
    """`scores` for `scores.detach()`, but the whole of `torch.cat(parts)` and `self.head(x)`."""
    while isinstance(node, ast.Call) and torch_ops.is_method(node, frame):
        node = operands(node)[0]
    return node
