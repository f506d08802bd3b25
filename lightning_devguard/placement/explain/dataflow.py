"""Follows an operand backwards, through variables, calls and frames, to what gave it its device or dtype."""

import ast
import inspect
import types
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_devguard.placement.explain import torch_ops
from lightning_devguard.placement.explain.frames import UNKNOWN, Frame, may_be_tensor, operands, text, unpacks
from lightning_devguard.placement.explain.origins import ARRAY, NamedObject, Origin, TensorProperty, aspect_of
from lightning_devguard.placement.model import NOT_STATE
from lightning_devguard.state.tree import walk

_MAX_STEPS, _MAX_DEPTH = 5_000, 100


class Tracer:
    """Traces one aspect. Where a frame still holds a value, that value overrules what the code suggests."""

    def __init__(self, known: dict[int, NamedObject], aspect: TensorProperty) -> None:
        self.known, self.aspect = known, aspect
        self._steps = self._depth = 0

    def origins(self, node: ast.expr, scope: Frame) -> list[Origin]:
        """What `node` may have its device or dtype from, the likeliest first. Empty if it is no tensor, or opaque."""
        value = scope.value(node)
        is_tensor = isinstance(value, (Tensor, np.ndarray))
        self._steps = self._steps + 1 if self._depth else 0
        if is_tensor and id(value) in self.known:
            found = [self.held(value, text(node))]
            if scope.is_framework:  # the user's frames may know more of it, such as a conversion thrown away
                found = [o for o in self._derived(node, scope) if o.path == found[0].path][:1] or found
        elif not is_tensor and value is not UNKNOWN:
            found = self.contents(value, text(node))
            if any(not origin.named for origin in found) and isinstance(node, ast.Name):
                wanted = {origin.found for origin in found}
                found = [o for o in self._derived(node, scope) if o.found in wanted and o.named] + found
        else:
            found = self._derived(node, scope)
            if is_tensor:
                own = self.held(value, text(node))
                found = [replace(o, scalar=own.scalar) for o in found if o.found == own.found]
                found = found or [self._unexplained(own, node, scope)]
        return found if scope.is_framework else [self._in_users_words(origin, node, scope) for origin in found]

    def held(self, value: Tensor | np.ndarray, name: str) -> Origin:
        """The origin of a value that is at hand."""
        is_lazy = isinstance(value, Tensor) and nn.parameter.is_lazy(value)
        found, scalar = aspect_of(value, self.aspect), not is_lazy and value.ndim == 0
        if known := self.known.get(id(value)):
            return Origin(known.source, known.path, found, scalar)
        return Origin("variable", name, found, scalar, named=False)

    def contents(self, value: Any, name: str) -> list[Origin]:
        """The tensors in a container. A module counts only when it is called."""
        leaves = walk(value, name, budget=500, opaque=NOT_STATE).leaves
        return [self.held(leaf, path) for path, leaf in leaves if isinstance(leaf, (Tensor, np.ndarray))]

    def weights(self, module: nn.Module, name: str) -> list[Origin]:
        """The origins of a module's parameters."""
        return [self.held(parameter, f"{name}.{path}") for path, parameter in module.named_parameters()]

    def _unexplained(self, own: Origin, node: ast.expr, scope: Frame) -> Origin:
        """A tensor that nothing earlier accounts for is its own origin."""
        if scope.is_framework:
            return self._passed_in(own, scope)
        if isinstance(node, ast.Name):
            stores, _ = scope.listing.reaching(node.id, getattr(node, "col_offset", scope.offset))
            if (
                stores
                and isinstance(stores[0].value, (ast.Call, ast.BinOp))
                and torch_ops.name_of(stores[0].value) != "next"
            ):
                return replace(own, source="made", made_at=scope.quote(stores[0].line, stores[0].value))
        if own.path.startswith("self."):
            return replace(own, source="attribute", path=own.path.removeprefix("self."), named=True)
        return replace(own, named=True)

    def _passed_in(self, own: Origin, scope: Frame) -> Origin:
        """Name a framework's variable after the user's expression that led to it."""
        while scope.caller is not None and scope.caller.is_framework:
            scope = scope.caller
        if scope.caller is None or scope.call is None:
            return own
        opaque = [node for node in operands(scope.call)[1:] if scope.caller.value(node) is UNKNOWN]
        return replace(own, source="made", path=text(opaque[0] if opaque else scope.call), named=True)

    def _in_users_words(self, origin: Origin, node: ast.expr, scope: Frame) -> Origin:
        if not isinstance(node, (ast.Name, ast.Attribute, ast.Subscript)):
            return origin
        name = text(node)
        for call in scope.listing.discarded:
            if (
                isinstance(call, ast.Call)
                and call.col_offset < scope.offset
                and torch_ops.name_of(call) in torch_ops.CONVERSIONS
                and text(operands(call)[0]) == name
                and torch_ops.stated(call, scope, self.aspect) is not None
            ):
                origin = replace(origin, discarded_at=scope.quote(call.lineno, call))
        if isinstance(node, ast.Name) and name.isidentifier() and may_be_tensor(scope.value(node)):
            return replace(origin, alias=name, path=origin.path if origin.named else name, named=True)
        return origin

    def _derived(self, node: ast.expr, scope: Frame) -> list[Origin]:
        if self._steps > _MAX_STEPS or self._depth > _MAX_DEPTH:
            return []
        self._depth += 1
        try:
            return list(dict.fromkeys(self._by_syntax(node, scope)))
        finally:
            self._depth -= 1

    def _by_syntax(self, node: ast.expr, scope: Frame) -> list[Origin]:
        match node:
            case ast.Name(id=name):
                stores, certain = scope.listing.reaching(name, getattr(node, "col_offset", scope.offset))
                found = [origin for store in stores for origin in self.origins(store.value, scope)]
                return found if certain else found + self._earlier_layers(scope) + self._argument(name, scope)
            case ast.Call():
                return self._result(node, scope)
            case ast.Attribute(attr=name) if name in torch_ops.METADATA:
                return []
            case ast.Attribute(value=inner) | ast.Subscript(value=inner):
                # A member that is at hand has been looked up already; its siblings say nothing about it.
                at_hand = scope.value(node) is not UNKNOWN and not may_be_tensor(scope.value(inner))
                return [] if at_hand else self.origins(inner, scope)
            case ast.Compare() if self.aspect == "dtype":
                return [Origin("made", text(node), torch.bool, named=False)]
        found = self._each(operands(node), scope)
        if self.aspect == "dtype" and isinstance(node, ast.BinOp):
            floats = [origin for origin in found if getattr(origin.found, "is_floating_point", False)]
            return floats if floats or isinstance(node.op, ast.Div) else found
        return found

    def _each(self, nodes: list[ast.expr], scope: Frame) -> list[Origin]:
        return [origin for node in nodes for origin in self.origins(node, scope)]

    def _argument(self, name: str, scope: Frame) -> list[Origin]:
        """Follow a parameter, or a variable of the enclosing function, into the calling frame."""
        caller, call = scope.caller, scope.call
        if caller is not None and name in scope.code.co_freevars and name in caller.code.co_cellvars:
            return self.origins(ast.Name(name), caller)
        if name not in scope.parameters:
            return []
        while caller is not None and caller.code.co_flags & inspect.CO_VARARGS and unpacks(call):  # a wrapper
            call = caller.call
            caller = caller.caller
        # Outside `explain`'s block nothing more is known, and a function's own name for its input is the best one.
        leaves_block = caller is not None and caller.caller is None and scope.parameters[0] != "self"
        if caller is None or call is None or (leaves_block and not scope.is_framework):
            return []
        if not isinstance(call, ast.Call) or unpacks(call):
            return self._each(operands(call), caller)
        position = scope.parameters.index(name) - (scope.parameters[0] in ("self", "cls"))
        by_name = [keyword.value for keyword in call.keywords if keyword.arg == name]
        return self._each(by_name or (call.args[position : position + 1] if position >= 0 else operands(call)), caller)

    def _earlier_layers(self, scope: Frame) -> list[Origin]:
        """Inside a Sequential, the input of a layer comes from those before it."""
        sequence = scope.variables.get("self")
        if not (scope.is_framework and isinstance(sequence, nn.Sequential) and isinstance(scope.operation, ast.Call)):
            return []
        layers, running = list(sequence), scope.value(scope.operation.func)
        earlier = layers[: layers.index(running)] if running in layers else []
        return next((found for layer in reversed(earlier) if (found := self._returned(layer, None, scope))), [])

    def _result(self, call: ast.Call, scope: Frame) -> list[Origin]:
        name, function = torch_ops.name_of(call), scope.value(call.func)
        receiver, *arguments = operands(call)
        if name in torch_ops.METADATA:
            return []
        if name == "next":  # what a loop hands out is named by its variable, not by what its data was built from
            return [origin for origin in self._each(arguments, scope) if origin.source not in ("variable", "made")]
        if found := self._returned(function, call, scope):
            return found
        owner = scope.value(receiver)
        if name in ("pop", "get") and id(owner) in self.known and arguments and not may_be_tensor(owner):
            return self._field(self.known[id(owner)], scope.value(arguments[0]), call, scope)
        is_method = isinstance(call.func, ast.Attribute) and may_be_tensor(owner)
        if isinstance(function, (nn.Module, type)) and name not in torch_ops.FACTORIES:
            return self._each(arguments, scope)
        asked = torch_ops.stated(call, scope, self.aspect)
        if asked is UNKNOWN:
            return []
        if asked is None:
            if name == "numpy" or (self.aspect == "device" and getattr(owner, "__name__", "").startswith("numpy")):
                return [Origin("made", text(call), ARRAY, named=False)] if self.aspect == "device" else []
            asked = None if is_method and name in torch_ops.FACTORIES else torch_ops.implied(name, self.aspect)
            if asked is None:
                return self._each([receiver] if is_method else [receiver, *arguments], scope)
            if name in torch_ops.WRAPPERS and (found := self._each(arguments[:1], scope)):
                return [replace(origin, found=asked) if origin.found == ARRAY else origin for origin in found]
        if scope.is_framework:
            return [origin for origin in self._each(operands(call), scope) if origin.found == asked]
        made_at = scope.quote(call.lineno, call)
        if is_method and name in torch_ops.CONVERSIONS:
            is_named = isinstance(receiver, ast.Name)
            return [Origin("converted", text(receiver if is_named else call), asked, named=False, made_at=made_at)]
        return [Origin("made", text(call), asked, named=False, made_at=made_at)]

    def _field(self, container: NamedObject, key: Any, call: ast.Call, scope: Frame) -> list[Origin]:
        """A field that the step took out of its batch is no longer in it, but a variable may still hold it."""
        holders = [scope.variables.get(store.name) for store in scope.listing.stores if store.value is call]
        path = container.path + text(ast.List([ast.Constant(key)]))
        held = [value for value in holders if isinstance(value, Tensor) and key is not UNKNOWN]
        return [Origin(container.source, path, aspect_of(value, self.aspect)) for value in held]

    def _returned(self, function: Any, call: ast.Call | None, scope: Frame) -> list[Origin]:
        """What a call that has finished gave back: read from the user's function, or else from a layer's weights."""
        layer = function if isinstance(function, nn.Module) else None
        function = layer.forward if layer is not None else function
        if not isinstance(function, (types.FunctionType, types.MethodType)):
            return []
        owner, plain = getattr(function, "__self__", None), inspect.unwrap(getattr(function, "__func__", function))
        found = []
        if isinstance(plain, types.FunctionType):
            variables = dict.fromkeys(plain.__code__.co_varnames[:1], owner) if owner is not None else {}
            inner = Frame(plain.__code__, variables, plain.__globals__, scope, call)
            found = [] if inner.is_framework else self._each(inner.listing.returned, inner)
        if found or layer is None:
            return found
        weights = self.weights(layer, type(layer).__name__)
        return [origin for origin in weights if "bias" not in origin.path][-1:]
