"""The frames of an exception: the operation that each was running, and the values of its variables."""

import ast
import contextlib
import linecache
import os
import sys
import sysconfig
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from types import CodeType, TracebackType
from typing import Any

import numpy as np
from torch import Tensor, nn

from lightning_devguard.placement.advice import is_installed
from lightning_devguard.placement.explain.expressions import Listing, read

UNKNOWN = object()
_FRAMEWORKS = {"torch", "torchmetrics", "numpy", "lightning", "pytorch_lightning", "lightning_fabric"}
_FRAMEWORKS |= {"lightning_utilities"}
# Frames in these modules hold the simulated device's CPU views or the compiler's fake tensors, not the user's.
_BELOW_THE_OPERATOR = ("lightning_devguard.simulation", "torch._dynamo.convert_frame", "torch._inductor")


@dataclass(frozen=True, eq=False)
class Frame:
    """A function at one moment: a frame of the traceback, or the end of a function that has already returned."""

    code: CodeType
    variables: Mapping[str, Any]
    globals: Mapping[str, Any]
    caller: "Frame | None"
    call: ast.expr | None
    offset: int = sys.maxsize
    line: int = 0

    @property
    def listing(self) -> Listing:
        return read(self.code)

    @property
    def operation(self) -> ast.expr | None:
        return self.listing.running(self.offset)

    @property
    def module(self) -> str:
        return str(self.globals.get("__name__", ""))

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]

    @property
    def is_framework(self) -> bool:
        """Whether this is torch, Lightning or similar code, which only passes tensors on and is never at fault."""
        package = self.package
        if self.code.co_filename.startswith("<eval_with_key>"):  # a graph that torch generated
            return True
        if package == "lightning_devguard" or package in _FRAMEWORKS:
            return ".demo" not in self.module
        return package in sys.stdlib_module_names and self.code.co_filename.startswith(sysconfig.get_path("stdlib"))

    @property
    def is_installed(self) -> bool:
        return self.is_framework or is_installed(self.code.co_filename)

    @property
    def parameters(self) -> tuple[str, ...]:
        return self.code.co_varnames[: self.code.co_argcount + self.code.co_kwonlyargcount]

    def value(self, node: ast.expr) -> Any:
        """The value of a variable, attribute or item, or UNKNOWN. No call and no tensor operation is run again."""
        match node:
            case ast.Constant(value=constant):
                return constant
            case ast.Name(id=name):
                offsets = (store.offset for store in self.listing.stores if store.name == name)
                if any(getattr(node, "col_offset", offset) < offset < self.offset for offset in offsets):
                    return UNKNOWN  # the frame holds a later value
                is_local = name in self.code.co_varnames
                return self.variables.get(name, UNKNOWN if is_local else self.globals.get(name, UNKNOWN))
            case ast.Attribute(value=inner, attr=name):
                owner = self.value(inner)
                if owner is not UNKNOWN and (name in ("device", "dtype") or not isinstance(owner, Tensor)):
                    with contextlib.suppress(Exception):  # a property may raise anything
                        return getattr(owner, name)
            case ast.Subscript(value=inner, slice=index):
                return _item(self.value(inner), self.value(index))
        return UNKNOWN

    def quote(self, line: int, node: ast.expr | None) -> str:
        """`file:line` and the code there, read to the end of its brackets, or rebuilt from `node` without source."""
        code = ""
        for number in range(line, line + 8):
            code += " " + linecache.getline(self.code.co_filename, number, dict(self.globals)).strip()
            if sum(map(code.count, "([{")) <= sum(map(code.count, ")]}")):
                break
        return f"{self.place(line)}   {code.strip() or (text(node) if node else '')}".rstrip()

    def place(self, line: int) -> str:
        return f"{os.path.basename(self.code.co_filename)}:{line}"


def _item(owner: Any, key: Any) -> Any:
    # An optimizer's state is keyed by parameter, and a tensor hashes by identity.
    if isinstance(owner, (Mapping, nn.ModuleDict, nn.ParameterDict)) and isinstance(key, (str, int, Tensor)):
        mapping: Any = owner
        return mapping[key] if key in mapping else UNKNOWN  # noqa: SIM401  (a ModuleDict has no `get`)
    if isinstance(owner, (list, tuple, deque, nn.Sequential, nn.ModuleList, nn.ParameterList)) and isinstance(key, int):
        return owner[key] if -len(owner) <= key < len(owner) else UNKNOWN
    return UNKNOWN


def may_be_tensor(value: Any) -> bool:
    """Whether `value` is, or may be, one tensor or array, rather than a container or a namespace."""
    return value is UNKNOWN or isinstance(value, (Tensor, np.ndarray))


def unpacks(call: ast.expr | None) -> bool:
    """Whether `call` passes on `*args`."""
    return isinstance(call, ast.Call) and any(isinstance(argument, ast.Starred) for argument in call.args)


def text(node: ast.expr) -> str:
    """The source of an expression, with the double quotes that paths use."""
    return ast.unparse(node).replace("'", '"')


def operands(operation: ast.expr) -> list[ast.expr]:
    """What an operation works on: a method's receiver or the called object first, then the arguments."""
    match operation:
        case ast.Call(func=function, args=arguments, keywords=keywords):
            first = function.value if isinstance(function, ast.Attribute) else function
            return [first, *arguments, *(keyword.value for keyword in keywords)]
        case ast.Name() | ast.Constant():
            return []
    return [child for child in ast.iter_child_nodes(operation) if isinstance(child, ast.expr)]


def traceback_frames(error: BaseException) -> list[Frame]:
    """The frames from the outermost to the failed operation, following exceptions that were caught and re-raised."""
    entries = _entries(error.__traceback__)
    seen = {id(error)}
    while (cause := error.__cause__ or error.__context__) is not None and id(cause) not in seen:
        seen.add(id(cause))
        inner = _entries(cause.__traceback__)
        if not (inner and entries and inner[0].tb_frame is entries[-1].tb_frame):
            break
        entries, error = entries[:-1] + inner, cause
    found: list[Frame] = []
    for entry in entries:
        frame = entry.tb_frame
        if str(frame.f_globals.get("__name__")).startswith(_BELOW_THE_OPERATOR):
            break
        caller = found[-1] if found else None
        call = caller.operation if caller else None
        variables = dict(frame.f_locals)
        found.append(Frame(frame.f_code, variables, frame.f_globals, caller, call, entry.tb_lasti, entry.tb_lineno))
    return found


def _entries(traceback: TracebackType | None) -> list[TracebackType]:
    entries = []
    while traceback is not None:
        entries.append(traceback)
        traceback = traceback.tb_next
    return entries


def user_frame(found: list[Frame]) -> Frame | None:
    """The innermost frame of the user's own code, or else of a model library."""
    own = [frame for frame in found if not frame.is_installed] or [frame for frame in found if not frame.is_framework]
    return own[-1] if own else None
