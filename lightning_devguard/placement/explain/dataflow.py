"""Follows an operand backwards, through variables, calls and frames, to what gave it its device or dtype."""

import ast
import inspect
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_devguard.placement.explain import torch_ops
from lightning_devguard.placement.explain.frames import UNKNOWN, Frame, finished_frame, is_tensor, may_be_tensor
from lightning_devguard.placement.explain.objects import NamedObject, Source
from lightning_devguard.placement.explain.sites import Site
from lightning_devguard.placement.explain.source import end_of, operands, text, unpacks
from lightning_devguard.placement.explain.torch_ops import TensorProperty
from lightning_devguard.placement.model import NOT_STATE
from lightning_devguard.state.tree import walk

# What stands for the device of a NumPy array.
ARRAY = "a NumPy array"
_MAX_STEPS = 5_000
_MAX_DEPTH = 100


@dataclass(frozen=True)
class Origin:
    """A value that an operand is, or was computed from.

    Attributes:
        source: What sort of thing `path` is.
        path: Its name, or while `named` is false, the expression that made it.
        found: Its device or dtype, whichever is being traced.
        scalar: Whether it has no dimensions, and so may stay on the CPU.
        made_at: The line that made or converted it.
        discarded: A call that converted it and whose result was thrown away.
        alias: The variable that holds it nearest to the failure.
        owner: The class of the object whose attribute it is, if that is no part of the model.
        site: The expression that made, converted or holds it.
        uses: The variables, attributes and items that hold it or what was computed from it, from its source onwards.
    """

    source: Source
    path: str
    found: Any = None
    scalar: bool = False
    named: bool = True
    made_at: str = ""
    discarded: Site | None = field(default=None, compare=False)
    alias: str = ""
    owner: str = ""
    site: Site | None = field(default=None, compare=False)
    uses: tuple[Site, ...] = field(default=(), compare=False)


class Tracer:
    """Traces either device or dtype. A value that a frame still holds takes priority over what the code suggests."""

    def __init__(self, objects: dict[int, NamedObject], prop: TensorProperty) -> None:
        self._objects = objects
        self._prop = prop
        self._steps = 0
        self._depth = 0

    def origins(self, node: ast.expr, frame: Frame) -> list[Origin]:
        """Where `node` may have got its device or dtype, the likeliest first. Empty for a non-tensor or if unknown."""
        self._steps = self._steps + 1 if self._depth else 0
        value = frame.value(node)
        if value is UNKNOWN:
            found = self._from_code(node, frame)
        elif not is_tensor(value):
            found = self._of_container(value, node, frame)
        elif id(value) in self._objects:
            found = self._of_named_tensor(value, node, frame)
        else:
            found = self._of_other_tensor(value, node, frame)
        return found if frame.is_framework else [self._with_user_names(origin, node, frame) for origin in found]

    def each(self, nodes: Iterable[ast.expr], frame: Frame) -> list[Origin]:
        return [origin for node in nodes for origin in self.origins(node, frame)]

    def origin_of(self, value: Tensor | np.ndarray, name: str) -> Origin:
        """The origin of a tensor or array that is still in memory."""
        if isinstance(value, Tensor):
            found = getattr(value, self._prop)
        else:
            found = ARRAY if self._prop == "device" else getattr(torch, value.dtype.name, None)
        is_lazy = isinstance(value, Tensor) and nn.parameter.is_lazy(value)
        scalar = not is_lazy and value.ndim == 0
        if named := self._objects.get(id(value)):
            return Origin(named.source, named.path, found, scalar)
        return Origin("variable", name, found, scalar, named=False)

    def weights(self, module: nn.Module) -> list[Origin]:
        """The origins of a module's parameters."""
        name = type(module).__name__
        return [self.origin_of(parameter, f"{name}.{path}") for path, parameter in module.named_parameters()]

    def attributes(self, module: nn.Module) -> list[Origin]:
        """The origins of a module's own buffers and plain tensors."""
        values = (*module.buffers(recurse=False), *vars(module).values())
        return [self.origin_of(one, "") for one in values if isinstance(one, Tensor) and id(one) in self._objects]

    # Values that the frame still holds

    def _of_container(self, value: Any, node: ast.expr, frame: Frame) -> list[Origin]:
        """A container stands for the tensors in it. A module counts only when it is called."""
        leaves = walk(value, text(node), budget=500, opaque=NOT_STATE).leaves
        found = [self.origin_of(leaf, path) for path, leaf in leaves if is_tensor(leaf)]
        if all(origin.named for origin in found) or not isinstance(node, ast.Name):
            return found
        return self._named_in_code(node, frame, {origin.found for origin in found}) + found

    def _named_in_code(self, node: ast.expr, frame: Frame, wanted: set[Any]) -> list[Origin]:
        return [origin for origin in self._from_code(node, frame) if origin.named and origin.found in wanted]

    def _of_named_tensor(self, value: Any, node: ast.expr, frame: Frame) -> list[Origin]:
        own = self.origin_of(value, text(node))
        # The user's frames may know more of it, such as a conversion that was thrown away.
        traced = self._from_code(node, frame) if frame.is_framework else []
        return [next((origin for origin in traced if origin.path == own.path), own)]

    def _of_other_tensor(self, value: Any, node: ast.expr, frame: Frame) -> list[Origin]:
        own = self.origin_of(value, text(node))
        found = [replace(one, scalar=own.scalar) for one in self._from_code(node, frame) if one.found == own.found]
        if found:
            return found
        return [_passed_in(own, frame) if frame.is_framework else self._where_it_is_held(own, node, frame)]

    def _where_it_is_held(self, own: Origin, node: ast.expr, frame: Frame) -> Origin:
        """Describe a tensor that could not be traced further, by the line that computed it or by its holder."""
        values, _ = frame.body.reaching(own.path, frame.position_of(node))
        if values and isinstance(values[0], (ast.Call, ast.BinOp)) and torch_ops.name_of(values[0]) != "next":
            return replace(own, source="made", made_at=frame.quote(values[0].lineno), site=Site(frame, values[0]))
        own = replace(own, named=True, site=Site(frame, node))
        if not own.path.startswith("self."):
            return own
        holder = frame.variables.get("self")
        owner = "" if id(holder) in self._objects else type(holder).__name__
        return replace(own, source="attribute", path=own.path.removeprefix("self."), owner=owner)

    def _with_user_names(self, origin: Origin, node: ast.expr, frame: Frame) -> Origin:
        """Add the user's variable name to `origin`, and any line that converted it without keeping the result."""
        if not isinstance(node, (ast.Name, ast.Attribute, ast.Subscript)):
            return origin
        value = frame.value(node)
        origin = replace(origin, discarded=self._discarded_conversion(node, frame) or origin.discarded)
        if is_tensor(value):
            origin = replace(origin, uses=(*origin.uses, Site(frame, node)))
        if isinstance(node, ast.Name) and may_be_tensor(value):
            return replace(origin, alias=node.id, path=origin.path if origin.named else node.id, named=True)
        return origin

    def _discarded_conversion(self, node: ast.expr, frame: Frame) -> Site | None:
        for call in reversed(frame.body.discarded):
            converts_it = torch_ops.name_of(call) in torch_ops.CONVERSIONS and text(operands(call)[0]) == text(node)
            has_run = end_of(call) <= frame.position
            if converts_it and has_run and torch_ops.requested(call, frame, self._prop) is not None:
                return Site(frame, call)
        return None

    # What the code says

    def _from_code(self, node: ast.expr, frame: Frame) -> list[Origin]:
        if self._steps > _MAX_STEPS or self._depth > _MAX_DEPTH:
            return []
        self._depth += 1
        try:
            return list(dict.fromkeys(self._by_syntax(node, frame)))
        finally:
            self._depth -= 1

    def _by_syntax(self, node: ast.expr, frame: Frame) -> list[Origin]:
        match node:
            case ast.Name():
                return self._variable(node, frame)
            case ast.Call():
                return self._result(node, frame)
            case ast.Attribute() | ast.Subscript():
                return self._member(node, frame)
            case ast.Compare() if self._prop == "dtype":
                return [Origin("made", text(node), torch.bool, named=False, site=Site(frame, node))]
            case ast.BinOp() if self._prop == "dtype":
                return self._promoted(node, frame)
        return self.each(operands(node), frame)

    def _variable(self, node: ast.Name, frame: Frame) -> list[Origin]:
        values, is_certain = frame.body.reaching(node.id, frame.position_of(node))
        found = self.each(values, frame)
        return found if is_certain else found + self._earlier_layers(frame) + self._from_caller(node.id, frame)

    def _member(self, node: ast.Attribute | ast.Subscript, frame: Frame) -> list[Origin]:
        if getattr(node, "attr", "") in torch_ops.METADATA:
            return []
        if frame.value(node) is not UNKNOWN and not may_be_tensor(frame.value(node.value)):
            return []  # its value is known, so the other members of its container do not matter
        return self.origins(node.value, frame)

    def _promoted(self, node: ast.BinOp, frame: Frame) -> list[Origin]:
        """In arithmetic, a floating-point operand decides the dtype, and a division never gives integers."""
        found = self.each(operands(node), frame)
        floats = [origin for origin in found if getattr(origin.found, "is_floating_point", False)]
        return floats if floats or isinstance(node.op, ast.Div) else found

    def _from_caller(self, name: str, frame: Frame) -> list[Origin]:
        """Follow a parameter, or a variable of the enclosing function, into the calling frame."""
        if frame.caller is not None and name in frame.code.co_freevars and name in frame.caller.code.co_cellvars:
            return self.origins(ast.Name(name), frame.caller)
        if name not in frame.parameters:
            return []
        caller, call = _caller_outside_wrappers(frame)
        if caller is None or _is_entry_point(frame, caller):
            return []
        return self.each(_arguments_for(name, frame, call) if call else caller.suspects(), caller)

    def _earlier_layers(self, frame: Frame) -> list[Origin]:
        """Inside a Sequential, the input of a layer comes from those before it."""
        sequence = frame.variables.get("self")
        if not (frame.is_framework and isinstance(sequence, nn.Sequential) and isinstance(frame.operation, ast.Call)):
            return []
        layers = list(sequence)
        running = frame.value(frame.operation.func)
        for layer in reversed(layers[: layers.index(running)] if running in layers else []):
            if found := self._returned(layer, None, frame):
                return found
        return []

    # Calls

    def _result(self, call: ast.Call, frame: Frame) -> list[Origin]:
        name = torch_ops.name_of(call)
        function = frame.value(call.func)
        if name in torch_ops.METADATA:
            return []
        if name == "next":  # name a loop's item after the loop variable, not after what its data was built from
            return [origin for origin in self.each(call.args, frame) if origin.source not in ("variable", "made")]
        if found := self._returned(function, call, frame):
            return found
        if isinstance(function, (nn.Module, type)) and name not in torch_ops.FACTORIES:
            return self.each(operands(call)[1:], frame)
        return self._field(call, frame) if name in ("pop", "get") else self._operator_result(call, frame)

    def _field(self, call: ast.Call, frame: Frame) -> list[Origin]:
        """The origin of `batch.pop(key)` or `batch.get(key)`, read from the variable that received the result."""
        container = self._objects.get(id(frame.value(operands(call)[0])))
        if container is None or not call.args:
            return self._operator_result(call, frame)
        key = frame.value(call.args[0])
        if not isinstance(key, (str, int)):
            return []
        path = container.path + text(ast.List([ast.Constant(key)]))
        values = [frame.variables.get(one.name) for one in frame.body.assignments if one.value is call]
        return [Origin(container.source, path, getattr(one, self._prop)) for one in values if isinstance(one, Tensor)]

    def _operator_result(self, call: ast.Call, frame: Frame) -> list[Origin]:
        """The origins of what a torch or NumPy call returns: the call itself if it decides them, else its inputs."""
        if (requested := torch_ops.requested(call, frame, self._prop)) is not None:
            return [] if requested is UNKNOWN else self._made_by(call, frame, requested)
        if torch_ops.gives_array(call, frame) and self._prop == "device":
            return [Origin("made", text(call), ARRAY, named=False, site=Site(frame, call))]
        if (default := torch_ops.default_for(call, frame, self._prop)) is not None:
            return self._wrapped(call, frame, default) or self._made_by(call, frame, default)
        return self.each(operands(call)[:1] if torch_ops.is_method(call, frame) else operands(call), frame)

    def _wrapped(self, call: ast.Call, frame: Frame, default: Any) -> list[Origin]:
        """The origins of `torch.as_tensor(x)` and its like are those of `x`. An array becomes a CPU tensor."""
        if torch_ops.name_of(call) not in torch_ops.WRAPPERS:
            return []
        return [
            replace(origin, found=default, site=Site(frame, call), uses=()) if origin.found == ARRAY else origin
            for origin in self.each(call.args[:1], frame)
        ]

    def _made_by(self, call: ast.Call, frame: Frame, found: Any) -> list[Origin]:
        """Blame the call that chose the device or dtype `found`, or in framework code the operand that it copied."""
        if frame.is_framework:
            return [origin for origin in self.each(operands(call), frame) if origin.found == found]
        made = Origin("made", text(call), found, named=False, made_at=frame.quote(call.lineno), site=Site(frame, call))
        if not (torch_ops.is_method(call, frame) and torch_ops.name_of(call) in torch_ops.CONVERSIONS):
            return [made]
        receiver = operands(call)[0]
        return [replace(made, source="converted", path=text(receiver if isinstance(receiver, ast.Name) else call))]

    def _returned(self, function: Any, call: ast.Call | None, frame: Frame) -> list[Origin]:
        """The origins of a finished call's result: from the user's `return` statements, or else a layer's weights."""
        if isinstance(function, nn.Module):
            weights = [origin for origin in self.weights(function) if "bias" not in origin.path]
            return self._returned(function.forward, call, frame) or weights[-1:]
        inner = finished_frame(function, frame, call)
        return [] if inner is None or inner.is_framework else self.each(inner.body.returned, inner)


def _passed_in(own: Origin, frame: Frame) -> Origin:
    """Name a framework's variable after the user's expression that led to it."""
    while frame.caller is not None and frame.caller.is_framework:
        frame = frame.caller
    if frame.caller is None or frame.call is None:
        return own
    computed = [node for node in operands(frame.call)[1:] if frame.caller.value(node) is UNKNOWN]
    site = Site(frame.caller, computed[0] if computed else frame.call)
    return replace(own, source="made", path=site.code, named=True, site=site)


def _caller_outside_wrappers(frame: Frame) -> tuple[Frame | None, ast.expr | None]:
    """The frame and the call that chose `frame`'s arguments, past functions that only pass `*args` on."""
    caller = frame.caller
    call = frame.call
    while caller is not None and caller.code.co_flags & inspect.CO_VARARGS and unpacks(call):
        call = caller.call
        caller = caller.caller
    return caller, call


def _is_entry_point(frame: Frame, caller: Frame) -> bool:
    """Whether `frame` is a function of the user's that the `with explain(...)` block called. Its names are clearer."""
    return caller.caller is None and frame.parameters[0] != "self" and not frame.is_framework


def _arguments_for(name: str, frame: Frame, call: ast.expr) -> list[ast.expr]:
    """The expressions in `call` that may have become the parameter `name` of `frame`."""
    if not isinstance(call, ast.Call) or unpacks(call):
        return operands(call)
    if by_name := [keyword.value for keyword in call.keywords if keyword.arg == name]:
        return by_name
    position = frame.parameters.index(name) - (frame.parameters[0] in ("self", "cls"))
    return call.args[position : position + 1] if position >= 0 else operands(call)
