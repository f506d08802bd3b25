"""The frames of an exception: the operation that each was running, and the values of its variables."""

import ast
import contextlib
import functools
import inspect
import linecache
import os
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, replace
from types import CodeType, FunctionType, TracebackType
from typing import Any

import numpy as np
from torch import Tensor, nn

from lightning_devguard.placement.explain import source
from lightning_devguard.state.ownership import installed_package, is_framework_module

UNKNOWN = object()
# Frames in these modules hold the simulated device's CPU views or the compiler's fake tensors, not the user's.
_BELOW_THE_OPERATOR = ("lightning_devguard.simulation", "torch._dynamo.convert_frame", "torch._inductor")
_COMPREHENSIONS = {"<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>"}


@dataclass(frozen=True, eq=False)
class Frame:
    """A function at one moment: where the traceback's `entry` stopped it, or after `finished_call` has returned."""

    code: CodeType
    variables: Mapping[str, Any]
    globals: Mapping[str, Any]
    caller: "Frame | None"
    entry: TracebackType | None = None
    finished_call: ast.expr | None = None

    @functools.cached_property
    def _source(self) -> tuple[ast.expr | None, source.Body, source.Position]:
        """Parsed on demand, since most frames of a traceback are never looked at."""
        if self.entry is None:
            return None, source.body_of_code(self.code), source.END
        return source.running_at(self.entry)

    @property
    def operation(self) -> ast.expr | None:
        """The expression that was running. None at a `raise`, and in code without source."""
        return self._source[0]

    @property
    def body(self) -> source.Body:
        return self._source[1]

    @property
    def position(self) -> source.Position:
        return self._source[2]

    @property
    def line(self) -> int:
        return self.entry.tb_lineno if self.entry else 0

    @property
    def call(self) -> ast.expr | None:
        """The caller's expression that led here."""
        return self.caller.operation if self.entry and self.caller else self.finished_call

    @property
    def module(self) -> str:
        return str(self.globals.get("__name__", ""))

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]

    @property
    def is_framework(self) -> bool:
        """Whether this is torch, Lightning or similar code, which only passes tensors on and is never at fault."""
        is_generated_graph = self.code.co_filename.startswith("<eval_with_key>")
        return is_generated_graph or is_framework_module(self.module)

    @property
    def is_installed(self) -> bool:
        return self.is_framework or installed_package(self.module) is not None

    @property
    def parameters(self) -> tuple[str, ...]:
        return self.code.co_varnames[: self.code.co_argcount + self.code.co_kwonlyargcount]

    def suspects(self) -> list[ast.expr]:
        """What the frame worked on: its operands, its parameters at a `raise`, or without source all its tensors."""
        if self.operation is not None:
            return source.operands(self.operation)
        if self.body.nodes:
            return [ast.Name(name) for name in self.parameters]
        return [ast.Name(name) for name, value in self.variables.items() if is_tensor(value)]

    def position_of(self, node: ast.expr) -> source.Position:
        """Where `node` is read. A variable that is not from the source is read where the frame stopped."""
        return source.start_of(node) if hasattr(node, "lineno") else self.position

    def value(self, node: ast.expr) -> Any:
        """The value of a variable, attribute or item, or UNKNOWN. No call and no tensor operation is run again."""
        match node:
            case ast.Constant() | ast.UnaryOp(op=ast.USub(), operand=ast.Constant()):
                return ast.literal_eval(node)
            case ast.Name():
                return self._variable(node)
            case ast.Attribute(value=inner, attr=name):
                return _attribute(self.value(inner), name)
            case ast.Subscript(value=inner, slice=index):
                return _item(self.value(inner), self.value(index))
        return UNKNOWN

    def _variable(self, node: ast.Name) -> Any:
        if self.body.assigns(node.id, after=self.position_of(node), until=self.position):
            return UNKNOWN  # the frame holds a later value
        if node.id in self.variables:
            return self.variables[node.id]
        return UNKNOWN if self.is_local(node.id) else self.globals.get(node.id, UNKNOWN)

    def is_local(self, name: str) -> bool:
        return name in self.code.co_varnames or name in self.code.co_cellvars

    def quote(self, line: int) -> str:
        """`file:line` and the code there, read to the end of its brackets."""
        code = ""
        for number in range(line, line + 8):
            code += " " + linecache.getline(self.code.co_filename, number, dict(self.globals)).strip()
            if sum(map(code.count, "([{")) <= sum(map(code.count, ")]}")):
                break
        return f"{self.place(line)}   {code.strip()}".rstrip()

    def place(self, line: int) -> str:
        return f"{os.path.basename(self.code.co_filename)}:{line}"


def _attribute(owner: Any, name: str) -> Any:
    # Any other attribute of a tensor, such as `T`, may run an operator.
    if owner is not UNKNOWN and (name in ("device", "dtype") or not isinstance(owner, Tensor)):
        with contextlib.suppress(Exception):  # a property may raise anything
            return getattr(owner, name)
    return UNKNOWN


def _item(owner: Any, key: Any) -> Any:
    # An optimizer's state is keyed by parameter, and a tensor hashes by identity.
    if isinstance(owner, (Mapping, nn.ModuleDict, nn.ParameterDict)) and isinstance(key, (str, int, Tensor)):
        mapping: Any = owner
        return mapping[key] if key in mapping else UNKNOWN  # noqa: SIM401  (a ModuleDict has no `get`)
    if isinstance(owner, (list, tuple, deque, nn.Sequential, nn.ModuleList, nn.ParameterList)) and isinstance(key, int):
        return owner[key] if -len(owner) <= key < len(owner) else UNKNOWN
    return UNKNOWN


def is_tensor(value: Any) -> bool:
    """Whether `value` is a tensor or a NumPy array."""
    return isinstance(value, (Tensor, np.ndarray))


def may_be_tensor(value: Any) -> bool:
    """Whether `value` is, or may be, one tensor or array, rather than a container or a namespace."""
    return value is UNKNOWN or is_tensor(value)


def finished_frame(function: Any, caller: Frame | None, call: ast.expr | None) -> Frame | None:
    """The frame of a Python function or method that has returned. Of its variables, only `self` is still known."""
    plain = inspect.unwrap(function.__func__ if inspect.ismethod(function) else function)
    if not isinstance(plain, FunctionType):
        return None
    variables = dict.fromkeys(plain.__code__.co_varnames[:1], function.__self__) if inspect.ismethod(function) else {}
    return Frame(plain.__code__, variables, plain.__globals__, caller, finished_call=call)


def traceback_frames(error: BaseException) -> list[Frame]:
    """The frames from the outermost to the failed operation."""
    frames: list[Frame] = []
    for entry in _without_function_modes(_entries_with_causes(error)):
        running = entry.tb_frame
        frame = Frame(running.f_code, dict(running.f_locals), running.f_globals, frames[-1] if frames else None, entry)
        if frame.module.startswith(_BELOW_THE_OPERATOR):
            break
        if frames and _is_part_of(frame, frames[-1]):
            outer = frames.pop()
            frame = replace(outer, variables={**outer.variables, **frame.variables}, entry=entry)
        frames.append(frame)
    return frames


def _is_part_of(inner: Frame, outer: Frame) -> bool:
    """Whether `inner` only continues `outer`: as a comprehension, or as the closure that runs a module with hooks."""
    is_closure = inner.is_framework and not inner.parameters
    return inner.code in outer.code.co_consts and (inner.code.co_name in _COMPREHENSIONS or is_closure)


def _entries(traceback: TracebackType | None) -> list[TracebackType]:
    entries = []
    while traceback is not None:
        entries.append(traceback)
        traceback = traceback.tb_next
    return entries


def _entries_with_causes(error: BaseException) -> list[TracebackType]:
    """Where a frame caught an exception and raised another, go on into the traceback of the first."""
    entries = _entries(error.__traceback__)
    seen = {id(error)}
    while (cause := error.__cause__ or error.__context__) is not None and id(cause) not in seen:
        seen.add(id(cause))
        inner = _entries(cause.__traceback__)
        if not (inner and entries and inner[0].tb_frame is entries[-1].tb_frame):
            break
        entries = entries[:-1] + inner
        error = cause
    return entries


def _without_function_modes(entries: list[TracebackType]) -> list[TracebackType]:
    """Leave out the detour that each torch function takes through a mode, such as `with torch.device(...)`."""
    kept: list[TracebackType] = []
    for entry in entries:
        name = entry.tb_frame.f_code.co_name
        if name == "handle_torch_function":
            del kept[-1:]
        elif name != "__torch_function__":
            kept.append(entry)
    return kept


def user_frame(frames: list[Frame]) -> Frame | None:
    """The innermost frame of the user's own code, or else of a model library."""
    own = [frame for frame in frames if not frame.is_installed]
    candidates = own or [frame for frame in frames if not frame.is_framework]
    return candidates[-1] if candidates else None
