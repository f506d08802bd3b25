"""Decides which operand of a failed operation is at fault.

The error's text only says which question to ask, so that a shape error beside a harmless CPU tensor stays what it
is. Each backend words it differently, so the answer comes from the operands.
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
from lightning_devguard.placement.explain.dataflow import Tracer
from lightning_devguard.placement.explain.frames import Frame, may_be_tensor, operands, text, unpacks, users_scope
from lightning_devguard.placement.explain.origins import ARRAY, NamedObject, Origin, TensorProperty
from lightning_devguard.placement.model import ModelPlacement

Kind = Literal["wrong-device", "wrong-dtype", "needs-cpu", "not-a-tensor", "frozen-batch"]
_ABOUT_DEVICES = re.compile(r"device|backend|cpu|cuda|mps|xpu|xla|gpu|type \(.*should be the same", re.IGNORECASE)
_DEVICES_DIFFER = re.compile(r"same device|different devices|two.* devices|expected device|should be the same")
_ABOUT_DTYPES = re.compile(r"type|not implemented for|indices|\bmasks?\b|index tensor|boolean", re.IGNORECASE)
_DTYPES_DIFFER = re.compile(r"mixed dtype|same (d|data|scalar )?type")
_NOT_PLACEMENT = re.compile(r"out of memory|can't allocate|device-side assert|CUDA error|NCCL|invalid device ordinal")
_SPELLINGS = {
    **{torch.float32: "float|float32", torch.float64: "double|float64", torch.float16: "half|float16"},
    **{torch.int64: "long|int64", torch.int32: "int|int32", torch.int16: "short|int16", torch.int8: "char|int8"},
    **{torch.uint8: "byte|uint8|unsigned char", torch.bfloat16: "bfloat16", torch.bool: "bool"},
}


@dataclass(frozen=True)
class PlacementCause:
    """The operand at fault, what it should have been, and the operand that it clashed with or the role it failed."""

    kind: Kind
    culprit: Origin
    expected: Any = None
    other: Origin | None = None
    role: str = ""


@dataclass(frozen=True)
class Failure:
    """An error, its frames, and what is known of the model and the batch."""

    error: BaseException
    scopes: list[Frame]
    known: dict[int, NamedObject]
    layout: ModelPlacement
    chosen_dtype: torch.dtype | None

    def mentions(self, dtype: Any) -> bool:
        spelling = _SPELLINGS.get(dtype, dtype_name(dtype))
        return bool(re.search(rf"\b({spelling})\b|({spelling})(tensor|type)\b", str(self.error), re.IGNORECASE))


def may_be_placement(error: BaseException) -> bool:
    """Whether `error` is worth a look at its frames."""
    is_torchs_sort = isinstance(error, (RuntimeError, TypeError, ValueError, IndexError))
    return is_torchs_sort and not _NOT_PLACEMENT.search(str(error))


def find_misplaced_operand(failure: Failure) -> PlacementCause | None:
    """The fault behind the error, or None if the operands show none."""
    if fault := _frozen(failure):
        return fault
    message = str(failure.error)
    for scope in reversed(failure.scopes):
        is_users_raise = scope.operation is None and not scope.is_installed
        if is_users_raise and not _DEVICES_DIFFER.search(message):
            return None
        if isinstance(failure.error, TypeError):
            fault = _numpy(failure, scope) if "numpy" in message else None
        else:
            fault = _device(failure, scope) if _ABOUT_DEVICES.search(message) else None
            fault = fault or (_dtype(failure, scope) if _ABOUT_DTYPES.search(message) else None)
        if fault or not (scope.is_installed or is_users_raise):
            return fault
    return None


def _frozen(failure: Failure) -> PlacementCause | None:
    if not (isinstance(failure.error, ValueError) and isinstance(failure.error.__cause__, AttributeError)):
        return None
    for scope in reversed(failure.scopes):
        for value in scope.variables.values() if is_batch_transfer(scope.module) else ():
            if id(value) in failure.known and is_frozen(value):
                return PlacementCause(
                    "frozen-batch", Origin("batch", failure.known[id(value)].path, type(value).__name__)
                )
    return None


def is_frozen(value: Any) -> bool:
    """Whether `value` is a frozen dataclass, which Lightning refuses to move. No public name tells."""
    cls: Any = type(value)
    return dataclasses.is_dataclass(type(value)) and cls.__dataclass_params__.frozen


def _traced(failure: Failure, scope: Frame, aspect: TensorProperty) -> list[Origin]:
    """The origins of all that the running operation works on, a called layer's weights included."""
    tracer, operation = Tracer(failure.known, aspect), scope.operation
    if _hides_operands(failure, scope):
        found = [tracer.held(k.value, "") for k in failure.known.values() if isinstance(k.value, Tensor)]
        variables = {} if scope.is_framework else scope.variables
        names = [ast.Name(name) for name, value in variables.items() if isinstance(value, Tensor) and value.is_leaf]
        return found + [origin for name in names for origin in tracer.origins(name, scope)]
    if scope.is_framework and unpacks(operation):  # a wrapper, whose caller knows the arguments by name
        return []
    nodes: list[ast.expr] = [ast.Name(name) for name in scope.parameters] if operation is None else operands(operation)
    found = [origin for node in nodes for origin in tracer.origins(node, scope)]
    layer = scope.value(operation.func) if isinstance(operation, ast.Call) else scope.variables.get("self")
    if isinstance(layer, nn.Module) and (operation is None or isinstance(operation, ast.Call)):
        found += tracer.weights(layer, type(layer).__name__)
    return [origin for origin in found if origin.found is not None]


def _hides_operands(failure: Failure, scope: Frame) -> bool:
    """Backward passes and compiled code have no frame for the failed operation, so every tensor is a suspect."""
    is_entry = torch_ops.name_of(scope.operation) == "backward" and (
        not scope.is_framework or "lightning" in scope.module
    )
    return is_entry or (scope is failure.scopes[-1] and type(failure.error).__module__.startswith("torch._dynamo"))


def _device(failure: Failure, scope: Frame) -> PlacementCause | None:
    tracer = Tracer(failure.known, "device")
    if node := torch_ops.argument(scope, torch_ops.ON_CPU, ("lengths",)):
        for origin in tracer.origins(node, scope):
            if isinstance(origin.found, torch.device) and origin.found.type != "cpu":
                user = users_scope(failure.scopes)
                if user and origin.alias and id(user.variables.get(origin.alias)) not in failure.known:
                    origin = Origin("variable", origin.alias, origin.found)  # computed from what is rightly there
                return PlacementCause("needs-cpu", origin, role=torch_ops.name_of(scope.operation).lstrip("_"))
    found = [origin for origin in _traced(failure, scope, "device") if origin.found != ARRAY]
    accelerators = [origin.found for origin in found if origin.found.type != "cpu"]
    home = failure.layout.device
    expected = home if home.type != "cpu" or not accelerators else accelerators[0]
    right = sorted((o for o in found if o.found == expected), key=lambda origin: origin.source != "parameter")
    wrong = sorted((o for o in found if o.found != expected), key=lambda origin: origin.scalar)
    differ = _DEVICES_DIFFER.search(str(failure.error))
    if wrong and (differ or (right and not wrong[0].scalar)) and (right or not scope.is_framework):
        return PlacementCause("wrong-device", wrong[0], expected, right[0] if right else None)
    if (
        differ
        and right
        and expected.type != "cpu"
        and "device" in differ[0]
        and not scope.is_framework
        and scope.operation is not None
    ):
        opaque = [n for n in operands(scope.operation) if isinstance(n, ast.Call) and not tracer.origins(n, scope)]
        if len(opaque) == 1:  # by elimination
            return PlacementCause(
                "wrong-device", Origin("made", text(opaque[0]), "on another device"), expected, right[0]
            )
    return None


def _dtype(failure: Failure, scope: Frame) -> PlacementCause | None:
    if fault := _wrong_for_role(failure, scope):
        return fault
    found, expected = _traced(failure, scope, "dtype"), failure.chosen_dtype or failure.layout.dtype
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


def _wrong_for_role(failure: Failure, scope: Frame) -> PlacementCause | None:
    operation, name = scope.operation, torch_ops.name_of(scope.operation)
    if operation is None:
        return None
    if node := torch_ops.argument(scope, torch_ops.MASKS, ("mask", "condition")):
        role, expected = "a mask", torch.bool
    elif node := torch_ops.argument(scope, torch_ops.INDICES, ("index", "indices")):
        role, expected = "class labels" if "loss" in name else "indices", torch.int64
    elif isinstance(failure.error, IndexError) and (isinstance(operation, ast.Subscript) or name == "__setitem__"):
        node, role, expected = operands(operation)[1], "indices", torch.int64
    else:
        return None
    if role == "class labels":
        scores, labels = scope.value(operands(operation)[1]), scope.value(node)
        if isinstance(scores, Tensor) and isinstance(labels, Tensor) and scores.shape == labels.shape:
            return None  # probabilities, which are rightly floats
    found = [origin for origin in Tracer(failure.known, "dtype").origins(node, scope) if origin.found is not None]
    wrong = [o for o in found if o.found != expected and (failure.mentions(o.found) or failure.mentions(expected))]
    wrong.sort(key=lambda origin: not origin.found.is_floating_point)
    return PlacementCause("wrong-dtype", wrong[0], expected, role=role) if wrong else None


def _numpy(failure: Failure, scope: Frame) -> PlacementCause | None:
    operation, tracer, message = scope.operation, Tracer(failure.known, "device"), str(failure.error)
    if "Tensor" in message and ("ndarray" in message or isinstance(operation, (ast.BinOp, ast.Compare))):
        arrays = [origin for origin in _traced(failure, scope, "device") if origin.found == ARRAY]
        if arrays:
            return PlacementCause("not-a-tensor", arrays[0])
    if scope.is_installed or operation is None or not _ABOUT_DEVICES.search(message):
        return None
    for node in operands(operation):
        for origin in tracer.origins(node, scope):
            if isinstance(origin.found, torch.device) and origin.found.type != "cpu":
                # Being on the device is right for its sources: the thing to mend is the tensor as this line names it.
                node = _without_methods(node, scope)
                if id(scope.value(node)) not in failure.known:
                    origin = replace(origin, source="variable", path=text(node), alias="", made_at="")
                return PlacementCause("needs-cpu", origin, role="NumPy")
    return None


def _without_methods(node: ast.expr, scope: Frame) -> ast.expr:
    """`scores` for `scores.detach()`, but the whole of `torch.cat(parts)` and `self.head(x)`."""
    while isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        if not may_be_tensor(scope.value(node.func.value)):
            break
        node = node.func.value
    return node
