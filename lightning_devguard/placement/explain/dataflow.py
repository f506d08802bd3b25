"""Follows an operand backwards, through variables, calls and frames, to what gave it its device or dtype."""

import ast
import inspect
import types
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_devguard.placement.explain import torch_ops
from lightning_devguard.placement.explain.frames import UNKNOWN, Frame, may_be_tensor, operands, text, unpacks
from lightning_devguard.placement.explain.sites import Site
from lightning_devguard.placement.explain.torch_ops import TensorProperty
from lightning_devguard.placement.model import (
    NOT_STATE,
    UnregisteredValue,
    holds_only_metrics,
    rebuilt_weights,
    unregistered_values,
)
from lightning_devguard.state.tree import tensors, walk

Source = Literal[
    "batch", "parameter", "buffer", "attribute", "layer", "metric", "optimizer", "made", "converted", "variable"
]
ARRAY = "a NumPy array"
_MAX_STEPS, _MAX_DEPTH = 5_000, 100


@dataclass(frozen=True)
class Origin:
    """A value that an operand is, or was computed from.

    Attributes:
        source: What sort of thing `path` is. "layer" and "metric" are outside the module tree.
        path: Its name, or while `named` is false, the expression that made it.
        found: Its device or dtype, whichever is being traced.
        scalar: Whether it has no dimensions, and so may stay on the CPU.
        made_at: The line that made or converted it.
        discarded_at: A line that converted it and threw the result away.
        discarded_name: What that line calls it.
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
    discarded_at: str = ""
    discarded_name: str = ""
    alias: str = ""
    owner: str = ""
    site: Site | None = field(default=None, compare=False)
    uses: tuple[Site, ...] = field(default=(), compare=False)


@dataclass(frozen=True)
class NamedObject:
    """An object of the batch or the model. `held` says where the model keeps one that is not registered."""

    source: Source
    path: str
    value: Any
    held: UnregisteredValue | None = None


def index_objects(model: nn.Module, batch: Any, frames: list[Frame]) -> dict[int, NamedObject]:
    """Everything in the batch and the model by `id`, and the other modules and optimizers that were running."""
    contents = walk(batch, "batch")
    in_batch = [NamedObject("batch", *item) for item in contents.containers + contents.leaves if item[1] is not None]
    objects: dict[int, NamedObject] = {}
    for named in (*in_batch, *_model_objects(model)):
        objects.setdefault(id(named.value), named)
    for frame in frames:
        running = frame.variables.get("self")
        if isinstance(running, nn.Module) and id(running) not in objects and isinstance(frame.call, ast.Call):
            name = text(frame.call.func).removesuffix(".update").removesuffix(".forward")
            for named in _module_objects(name, running):
                objects.setdefault(id(named.value), named)
    steps = [frame for frame in frames if isinstance(frame.variables.get("self"), torch.optim.Optimizer)]
    # An optimizer of the user's own makes its state in code that a fix can point to.
    if steps and all(frame.is_installed for frame in steps):
        for named in list(_optimizer_state(steps[-1].variables["self"], objects, frames)):
            objects.setdefault(id(named.value), named)
    return objects


def _optimizer_state(optimizer: Any, objects: dict[int, NamedObject], frames: list[Frame]) -> Iterator[NamedObject]:
    variables = (item for frame in frames if not frame.is_installed for item in frame.variables.items())
    name = next((name for name, value in variables if value is optimizer), "optimizer")
    for parameter, state in optimizer.state.items():
        owner = objects[id(parameter)].path if id(parameter) in objects else "..."
        yield from (NamedObject("optimizer", *item) for item in tensors(state, f"{name}.state[{owner}]"))


def _model_objects(model: nn.Module) -> Iterator[NamedObject]:
    yield from (NamedObject("parameter", *item) for item in model.named_parameters())
    yield from (NamedObject("buffer", *item) for item in model.named_buffers())
    for path, module in model.named_modules():
        if isinstance(module, Metric):
            yield from _module_objects(path, module, "buffer")
        yield NamedObject("parameter", path, module)
        for name, weight in rebuilt_weights(module).items():
            yield NamedObject("parameter", f"{path}.{name}".lstrip("."), weight)
    for item in unregistered_values(model):
        if isinstance(item.value, nn.Module):
            # Moving or registering the layer would still leave its plain tensors behind.
            for inner in (one for one in unregistered_values(item.value) if type(one.value) is Tensor):
                path = f"{item.path}.{inner.path}"
                yield NamedObject("attribute", path, inner.value, replace(inner, path=path))
            yield from _module_objects(item.path, item.value)
        else:
            source: Source = "layer" if isinstance(item.value, nn.Parameter) else "attribute"
            yield NamedObject(source, item.path, item.value, item)


def _module_objects(path: str, module: nn.Module, source: Source | None = None) -> Iterator[NamedObject]:
    """A module, its submodules and their tensors, all under one path. By default it counts as unregistered."""
    source = source or ("metric" if holds_only_metrics(module) else "layer")
    for part in module.modules():
        yield NamedObject(source, path, part)
        yield from (NamedObject(source, path, tensor) for _, tensor in tensors(vars(part), ""))


class Tracer:
    """Traces either device or dtype. A value that a frame still holds takes priority over what the code suggests."""

    def __init__(self, objects: dict[int, NamedObject], prop: TensorProperty) -> None:
        self.objects, self.prop = objects, prop
        self._steps = self._depth = 0

    def origins(self, node: ast.expr, frame: Frame) -> list[Origin]:
        """Where `node` may have got its device or dtype, the likeliest first. Empty for a non-tensor or if unknown."""
        value = frame.value(node)
        is_tensor = isinstance(value, (Tensor, np.ndarray))
        self._steps = self._steps + 1 if self._depth else 0
        if is_tensor and id(value) in self.objects:
            found = [self.origin_of(value, text(node))]
            if frame.is_framework:  # the user's frames may know more of it, such as a conversion thrown away
                found = [o for o in self._derived(node, frame) if o.path == found[0].path][:1] or found
        elif not is_tensor and value is not UNKNOWN:
            # A container stands for the tensors in it. A module counts only when it is called.
            leaves = walk(value, text(node), budget=500, opaque=NOT_STATE).leaves
            found = [self.origin_of(leaf, path) for path, leaf in leaves if isinstance(leaf, (Tensor, np.ndarray))]
            if any(not origin.named for origin in found) and isinstance(node, ast.Name):
                wanted = {origin.found for origin in found}
                found = [o for o in self._derived(node, frame) if o.found in wanted and o.named] + found
        else:
            found = self._derived(node, frame)
            if is_tensor:
                own = self.origin_of(value, text(node))
                found = [replace(o, scalar=own.scalar) for o in found if o.found == own.found]
                found = found or [self._unexplained(own, node, frame)]
        return found if frame.is_framework else [self._with_user_names(origin, node, frame) for origin in found]

    def origin_of(self, value: Tensor | np.ndarray, name: str) -> Origin:
        """The origin of a tensor or array that is still in memory."""
        if isinstance(value, Tensor):
            found = getattr(value, self.prop)
        else:
            found = ARRAY if self.prop == "device" else getattr(torch, value.dtype.name, None)
        is_lazy = isinstance(value, Tensor) and nn.parameter.is_lazy(value)
        scalar = not is_lazy and value.ndim == 0
        if named := self.objects.get(id(value)):
            return Origin(named.source, named.path, found, scalar)
        return Origin("variable", name, found, scalar, named=False)

    def weights(self, module: nn.Module) -> list[Origin]:
        """The origins of a module's parameters."""
        name = type(module).__name__
        return [self.origin_of(parameter, f"{name}.{path}") for path, parameter in module.named_parameters()]

    def attributes(self, module: nn.Module) -> list[Origin]:
        """The origins of a module's own buffers and plain tensors."""
        values = (*module.buffers(recurse=False), *vars(module).values())
        return [
            self.origin_of(value, "") for value in values if isinstance(value, Tensor) and id(value) in self.objects
        ]

    def _unexplained(self, own: Origin, node: ast.expr, frame: Frame) -> Origin:
        """Describe a tensor that could not be traced further, by the line or attribute that holds it."""
        if frame.is_framework:
            return self._passed_in(own, frame)
        if isinstance(node, ast.Name):
            stores, _ = frame.listing.reaching(node.id, getattr(node, "col_offset", frame.offset))
            value = stores[0].value if stores else None
            if isinstance(value, (ast.Call, ast.BinOp)) and torch_ops.name_of(value) != "next":
                return replace(own, source="made", made_at=frame.quote(stores[0].line, value), site=Site(frame, value))
        own = replace(own, named=True, site=Site(frame, node))
        if own.path.startswith("self."):
            holder = frame.variables.get("self")
            owner = "" if id(holder) in self.objects else type(holder).__name__
            return replace(own, source="attribute", path=own.path.removeprefix("self."), owner=owner)
        return own

    def _passed_in(self, own: Origin, frame: Frame) -> Origin:
        """Name a framework's variable after the user's expression that led to it."""
        while frame.caller is not None and frame.caller.is_framework:
            frame = frame.caller
        if frame.caller is None or frame.call is None:
            return own
        opaque = [node for node in operands(frame.call)[1:] if frame.caller.value(node) is UNKNOWN]
        site = Site(frame.caller, opaque[0] if opaque else frame.call)
        return replace(own, source="made", path=site.code, named=True, site=site)

    def _with_user_names(self, origin: Origin, node: ast.expr, frame: Frame) -> Origin:
        """Add the user's variable name to `origin`, and any line that converted it without keeping the result."""
        if not isinstance(node, (ast.Name, ast.Attribute, ast.Subscript)):
            return origin
        name = text(node)
        for call in frame.listing.discarded:
            if (
                isinstance(call, ast.Call)
                and call.col_offset < frame.offset
                and torch_ops.name_of(call) in torch_ops.CONVERSIONS
                and text(operands(call)[0]) == name
                and torch_ops.requested(call, frame, self.prop) is not None
            ):
                origin = replace(origin, discarded_at=frame.quote(call.lineno, call), discarded_name=name)
        if isinstance(frame.value(node), (Tensor, np.ndarray)):
            origin = replace(origin, uses=(*origin.uses, Site(frame, node)))
        if isinstance(node, ast.Name) and name.isidentifier() and may_be_tensor(frame.value(node)):
            return replace(origin, alias=name, path=origin.path if origin.named else name, named=True)
        return origin

    def _derived(self, node: ast.expr, frame: Frame) -> list[Origin]:
        if self._steps > _MAX_STEPS or self._depth > _MAX_DEPTH:
            return []
        self._depth += 1
        try:
            return list(dict.fromkeys(self._by_syntax(node, frame)))
        finally:
            self._depth -= 1

    def _by_syntax(self, node: ast.expr, frame: Frame) -> list[Origin]:
        match node:
            case ast.Name(id=name):
                stores, certain = frame.listing.reaching(name, getattr(node, "col_offset", frame.offset))
                found = self.each([store.value for store in stores], frame)
                return found if certain else found + self._earlier_layers(frame) + self._argument(name, frame)
            case ast.Call():
                return self._result(node, frame)
            case ast.Attribute(value=inner) | ast.Subscript(value=inner):
                # If the member's value is known, the other members of its container are irrelevant.
                is_known = frame.value(node) is not UNKNOWN and not may_be_tensor(frame.value(inner))
                return [] if is_known or getattr(node, "attr", "") in torch_ops.METADATA else self.origins(inner, frame)
            case ast.Compare() if self.prop == "dtype":
                return [Origin("made", text(node), torch.bool, named=False, site=Site(frame, node))]
        found = self.each(operands(node), frame)
        if self.prop == "dtype" and isinstance(node, ast.BinOp):
            floats = [origin for origin in found if getattr(origin.found, "is_floating_point", False)]
            return floats if floats or isinstance(node.op, ast.Div) else found
        return found

    def each(self, nodes: Iterable[ast.expr], frame: Frame) -> list[Origin]:
        return [origin for node in nodes for origin in self.origins(node, frame)]

    def _argument(self, name: str, frame: Frame) -> list[Origin]:
        """Follow a parameter, or a variable of the enclosing function, into the calling frame."""
        caller, call = frame.caller, frame.call
        if caller is not None and name in frame.code.co_freevars and name in caller.code.co_cellvars:
            return self.origins(ast.Name(name), caller)
        if name not in frame.parameters:
            return []
        while caller is not None and caller.code.co_flags & inspect.CO_VARARGS and unpacks(call):  # a wrapper
            call = caller.call
            caller = caller.caller
        # The outermost frame is the `with explain(...)` block. Stop before it, and keep the parameter's name.
        leaves_block = caller is not None and caller.caller is None and frame.parameters[0] != "self"
        if caller is None or call is None or (leaves_block and not frame.is_framework):
            return []
        if not isinstance(call, ast.Call) or unpacks(call):
            return self.each(operands(call), caller)
        position = frame.parameters.index(name) - (frame.parameters[0] in ("self", "cls"))
        by_name = [keyword.value for keyword in call.keywords if keyword.arg == name]
        return self.each(by_name or (call.args[position : position + 1] if position >= 0 else operands(call)), caller)

    def _earlier_layers(self, frame: Frame) -> list[Origin]:
        """Inside a Sequential, the input of a layer comes from those before it."""
        sequence = frame.variables.get("self")
        if not (frame.is_framework and isinstance(sequence, nn.Sequential) and isinstance(frame.operation, ast.Call)):
            return []
        layers, running = list(sequence), frame.value(frame.operation.func)
        earlier = layers[: layers.index(running)] if running in layers else []
        return next((found for layer in reversed(earlier) if (found := self._returned(layer, None, frame))), [])

    def _result(self, call: ast.Call, frame: Frame) -> list[Origin]:
        name, function = torch_ops.name_of(call), frame.value(call.func)
        receiver, *arguments = operands(call)
        if name in torch_ops.METADATA:
            return []
        if name == "next":  # name a loop's item after the loop variable, not after what its data was built from
            return [origin for origin in self.each(arguments, frame) if origin.source not in ("variable", "made")]
        if found := self._returned(function, call, frame):
            return found
        owner = frame.value(receiver)
        if name in ("pop", "get") and id(owner) in self.objects and arguments and not may_be_tensor(owner):
            return self._field(self.objects[id(owner)], frame.value(arguments[0]), call, frame)
        if isinstance(function, (nn.Module, type)) and name not in torch_ops.FACTORIES:
            return self.each(arguments, frame)
        return self._operator_result(call, frame)

    def _operator_result(self, call: ast.Call, frame: Frame) -> list[Origin]:
        """The origins of what a torch or NumPy call returns: the call itself if it decides them, else its inputs."""
        name, (receiver, *arguments) = torch_ops.name_of(call), operands(call)
        owner = frame.value(receiver)
        is_method = isinstance(call.func, ast.Attribute) and may_be_tensor(owner)
        if (requested := torch_ops.requested(call, frame, self.prop)) is not None:
            return [] if requested is UNKNOWN else self._made_by(call, frame, requested, is_method)
        if name == "numpy" or (self.prop == "device" and getattr(owner, "__name__", "").startswith("numpy")):
            array = Origin("made", text(call), ARRAY, named=False, site=Site(frame, call))
            return [array] if self.prop == "device" else []
        default = None if is_method and name in torch_ops.FACTORIES else torch_ops.default_for(name, self.prop)
        if default is None:
            return self.each([receiver] if is_method else [receiver, *arguments], frame)
        if name in torch_ops.WRAPPERS and (found := self.each(arguments[:1], frame)):
            return [
                replace(origin, found=default, site=Site(frame, call), uses=()) if origin.found == ARRAY else origin
                for origin in found
            ]
        return self._made_by(call, frame, default, is_method)

    def _made_by(self, call: ast.Call, frame: Frame, found: Any, is_method: bool) -> list[Origin]:
        """Blame the call that chose the device or dtype `found`, or in framework code the operand that it copied."""
        if frame.is_framework:
            return [origin for origin in self.each(operands(call), frame) if origin.found == found]
        receiver, made_at = operands(call)[0], frame.quote(call.lineno, call)
        if is_method and torch_ops.name_of(call) in torch_ops.CONVERSIONS:
            path = text(receiver if isinstance(receiver, ast.Name) else call)
            return [Origin("converted", path, found, named=False, made_at=made_at, site=Site(frame, call))]
        return [Origin("made", text(call), found, named=False, made_at=made_at, site=Site(frame, call))]

    def _field(self, container: NamedObject, key: Any, call: ast.Call, frame: Frame) -> list[Origin]:
        """The origin of `batch.pop(key)` or `batch.get(key)`, read from the variable that received the result."""
        holders = [frame.variables.get(store.name) for store in frame.listing.stores if store.value is call]
        path = container.path + text(ast.List([ast.Constant(key)]))
        values = [value for value in holders if isinstance(value, Tensor) and key is not UNKNOWN]
        return [Origin(container.source, path, getattr(value, self.prop)) for value in values]

    def _returned(self, function: Any, call: ast.Call | None, frame: Frame) -> list[Origin]:
        """The origins of a finished call's result: from the user's `return` statements, or else the layer's weights."""
        layer = function if isinstance(function, nn.Module) else None
        function = layer.forward if layer is not None else function
        if not isinstance(function, (types.FunctionType, types.MethodType)):
            return []
        owner, plain = getattr(function, "__self__", None), inspect.unwrap(getattr(function, "__func__", function))
        found = []
        if isinstance(plain, types.FunctionType):
            variables = dict.fromkeys(plain.__code__.co_varnames[:1], owner) if owner is not None else {}
            inner = Frame(plain.__code__, variables, plain.__globals__, frame, call)
            found = [] if inner.is_framework else self.each(inner.listing.returned, inner)
        if found or layer is None:
            return found
        return [origin for origin in self.weights(layer) if "bias" not in origin.path][-1:]
