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

from lightning_devguard.placement import calls
from lightning_devguard.placement.frames import UNKNOWN, Scope, operands, text
from lightning_devguard.placement.origins import ARRAY, Aspect, Known, Origin
from lightning_devguard.placement.state import Layout
from lightning_devguard.placement.tracing import Tracer

Kind = Literal["wrong-device", "wrong-dtype", "needs-cpu", "not-a-tensor", "frozen-batch"]
_ABOUT_DEVICES = re.compile(r"device|backend|cpu|cuda|mps|xpu|xla|gpu|type \(.*should be the same", re.IGNORECASE)
_DEVICES_DIFFER = re.compile(r"same device|different devices|two.* devices|expected device|should be the same")
_ABOUT_DTYPES = re.compile(r"type|not implemented for|indices|\bmasks?\b|index tensor|boolean", re.IGNORECASE)
_NOT_PLACEMENT = re.compile(r"out of memory|can't allocate|device-side assert|CUDA error|NCCL|invalid device ordinal")
_SPELLINGS = {
    **{torch.float32: "float|float32", torch.float64: "double|float64", torch.float16: "half|float16"},
    **{torch.int64: "long|int64", torch.int32: "int|int32", torch.int16: "short|int16", torch.int8: "char|int8"},
    **{torch.uint8: "byte|uint8|unsigned char", torch.bfloat16: "bfloat16", torch.bool: "bool"},
}
# Arguments that must be of one sort whatever the others are, by the position that follows `torch.name(`.
_INDICES = {"cross_entropy_loss": 1, "nll_loss_nd": 1, "multi_margin_loss": 1, "embedding": 1, "embedding_bag": 1}
_INDICES |= {"one_hot": 0, "bincount": 0, "take_along_dim": 1, "gather": 2, "scatter": 2, "scatter_add": 2}
_INDICES |= {"index_select": 2, "index_add": 2}
_MASKS = {"masked_fill": 1, "masked_select": 1, "where": 0}
_ON_CPU = {"_pack_padded_sequence": 1, "tensor_split": 1}


@dataclass(frozen=True)
class Fault:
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
    scopes: list[Scope]
    known: dict[int, Known]
    layout: Layout
    dtype_was_chosen: bool

    def mentions(self, dtype: Any) -> bool:
        spelling = _SPELLINGS.get(dtype, str(dtype).removeprefix("torch."))
        return bool(re.search(rf"\b(cpu|cuda)?({spelling})(tensor|type)?\b", str(self.error), re.IGNORECASE))


def may_be_placement(error: BaseException) -> bool:
    """Whether `error` is worth a look at its frames."""
    is_torchs_sort = isinstance(error, (RuntimeError, TypeError, ValueError, IndexError))
    return is_torchs_sort and not _NOT_PLACEMENT.search(str(error))


def diagnose(failure: Failure) -> Fault | None:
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


def _frozen(failure: Failure) -> Fault | None:
    if not (isinstance(failure.error, ValueError) and isinstance(failure.error.__cause__, AttributeError)):
        return None
    for scope in reversed(failure.scopes):
        for value in scope.variables.values() if scope.module.startswith("lightning_utilities") else ():
            if id(value) in failure.known and is_frozen(value):
                return Fault("frozen-batch", Origin("batch", failure.known[id(value)].path, type(value).__name__))
    return None


def is_frozen(value: Any) -> bool:
    """Whether `value` is a frozen dataclass, which Lightning refuses to move. No public name tells."""
    cls: Any = type(value)
    return dataclasses.is_dataclass(type(value)) and cls.__dataclass_params__.frozen


def _traced(failure: Failure, scope: Scope, aspect: Aspect) -> list[Origin]:
    """The origins of all that the running operation works on, a called layer's weights included."""
    tracer, operation = Tracer(failure.known, aspect), scope.operation
    if _hides_operands(failure, scope):
        found = [tracer.held(k.value, "") for k in failure.known.values() if isinstance(k.value, Tensor)]
        names = [name for name, value in scope.variables.items() if isinstance(value, Tensor) and value.is_leaf]
        return found + [
            origin for name in names if not scope.is_framework for origin in tracer.origins(ast.Name(name), scope)
        ]
    nodes: list[ast.expr] = [ast.Name(name) for name in scope.parameters] if operation is None else operands(operation)
    found = [origin for node in nodes for origin in tracer.origins(node, scope)]
    layer = scope.value(operation.func) if isinstance(operation, ast.Call) else scope.variables.get("self")
    if isinstance(layer, nn.Module) and (operation is None or isinstance(operation, ast.Call)):
        found += tracer.weights(layer, type(layer).__name__)
    return [origin for origin in found if origin.found is not None]


def _hides_operands(failure: Failure, scope: Scope) -> bool:
    """Backward passes and compiled code have no frame for the failed operation, so every tensor is a suspect."""
    is_entry = calls.name_of(scope.operation) == "backward" and (not scope.is_framework or "lightning" in scope.module)
    return is_entry or (scope is failure.scopes[-1] and type(failure.error).__module__.startswith("torch._dynamo"))


def _argument(scope: Scope, positions: dict[str, int], keywords: tuple[str, ...]) -> ast.expr | None:
    """The argument that has a fixed role in the running call, if it has one."""
    call = scope.operation
    name = calls.name_of(call).rstrip("_")
    if not isinstance(call, ast.Call) or name not in positions:
        return None
    receiver = operands(call)[0]
    is_method = isinstance(call.func, ast.Attribute) and isinstance(scope.value(receiver), (Tensor, type(UNKNOWN)))
    is_method = is_method and (scope.value(receiver) is UNKNOWN or isinstance(scope.value(receiver), Tensor))
    position = positions[name] + (is_method and name == "where")
    by_name = [keyword.value for keyword in call.keywords if keyword.arg in keywords]
    return next(iter(by_name or ([receiver] * is_method + call.args)[position:]), None)


def _device(failure: Failure, scope: Scope) -> Fault | None:
    tracer = Tracer(failure.known, "device")
    if node := _argument(scope, _ON_CPU, ("lengths",)):
        for origin in tracer.origins(node, scope):
            if isinstance(origin.found, torch.device) and origin.found.type != "cpu":
                return Fault("needs-cpu", origin, role=calls.name_of(scope.operation).lstrip("_"))
    found = [origin for origin in _traced(failure, scope, "device") if origin.found != ARRAY]
    accelerators = [origin.found for origin in found if origin.found.type != "cpu"]
    home = failure.layout.device
    expected = home if home.type != "cpu" or not accelerators else accelerators[0]
    right = sorted((o for o in found if o.found == expected), key=lambda origin: origin.source != "parameter")
    wrong = sorted((o for o in found if o.found != expected), key=lambda origin: origin.scalar)
    differ = _DEVICES_DIFFER.search(str(failure.error))
    if wrong and (differ or (right and not wrong[0].scalar)) and (right or not scope.is_framework):
        if not right and len({origin.found for origin in wrong}) == 1:
            return Fault("wrong-device", wrong[0], expected)
        return Fault("wrong-device", wrong[0], expected, right[0] if right else None)
    if differ and right and not scope.is_framework and scope.operation is not None:
        opaque = [n for n in operands(scope.operation) if isinstance(n, ast.Call) and not tracer.origins(n, scope)]
        if len(opaque) == 1:  # by elimination
            return Fault("wrong-device", Origin("made", text(opaque[0]), "on another device"), expected, right[0])
    return None


def _dtype(failure: Failure, scope: Scope) -> Fault | None:
    if fault := _wrong_for_role(failure, scope):
        return fault
    found, expected = _traced(failure, scope, "dtype"), failure.layout.dtype
    wrong = [origin for origin in found if origin.found != expected and failure.mentions(origin.found)]
    # Autocast reconciles the smaller floats, and integers are mostly labels, so float64 is the first suspect.
    wrong.sort(key=lambda origin: (origin.found != torch.float64, not origin.found.is_floating_point, origin.scalar))
    right = sorted((o for o in found if o.found == expected), key=lambda origin: origin.source != "parameter")
    if not wrong:
        return None
    culprit, other = wrong[0], right[0] if right else None
    is_ordinary_input = culprit.found == torch.float32 and culprit.source in ("batch", "variable")
    if other and other.source == "parameter" and expected == torch.float64 and is_ordinary_input:
        return (
            Fault("wrong-dtype", culprit, expected, other)
            if failure.dtype_was_chosen
            else Fault("wrong-dtype", other, culprit.found, culprit)
        )
    return Fault("wrong-dtype", culprit, expected, other)


def _wrong_for_role(failure: Failure, scope: Scope) -> Fault | None:
    operation, tracer = scope.operation, Tracer(failure.known, "dtype")
    name = calls.name_of(operation)
    if node := _argument(scope, _MASKS, ("mask", "condition")):
        role, expected = "a mask", torch.bool
    elif node := _argument(scope, _INDICES, ("index", "indices")):
        role, expected = "class labels" if "loss" in name else "indices", torch.int64
    elif isinstance(operation, ast.Subscript) or (name == "__setitem__" and isinstance(failure.error, IndexError)):
        node, role, expected = operands(operation or ast.Constant(None))[1], "indices", torch.int64
    else:
        return None
    if role == "class labels" and isinstance(operation, ast.Call):
        scores, labels = scope.value(operation.args[0]), scope.value(node)
        if isinstance(scores, Tensor) and isinstance(labels, Tensor) and scores.shape == labels.shape:
            return None  # probabilities, which are rightly floats
    wrong = [origin for origin in tracer.origins(node, scope) if origin.found not in (expected, None)]
    wrong.sort(key=lambda origin: not origin.found.is_floating_point)
    return Fault("wrong-dtype", wrong[0], expected, role=role) if wrong else None


def _numpy(failure: Failure, scope: Scope) -> Fault | None:
    operation, tracer = scope.operation, Tracer(failure.known, "device")
    if "ndarray" in str(failure.error) or isinstance(operation, (ast.BinOp, ast.Compare)):
        arrays = [origin for origin in _traced(failure, scope, "device") if origin.found == ARRAY]
        if arrays:
            return Fault("not-a-tensor", arrays[0])
    if scope.is_installed or operation is None or not _ABOUT_DEVICES.search(str(failure.error)):
        return None
    for node in operands(operation):
        for origin in tracer.origins(node, scope):
            if isinstance(origin.found, torch.device) and origin.found.type != "cpu":
                # Being on the device is right for its sources: the thing to mend is the tensor as this line names it.
                while (
                    isinstance(node, ast.Call)
                    and not isinstance(scope.value(operands(node)[0]), nn.Module)
                    and isinstance(node.func, ast.Attribute)
                    and tracer.origins(node.func.value, scope)
                ):
                    node = node.func.value
                if id(scope.value(node)) not in failure.known:
                    origin = replace(origin, source="variable", path=text(node), alias="", made_at="")
                return Fault("needs-cpu", origin, role="NumPy")
    return None
