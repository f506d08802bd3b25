"""Reads source code: the operation at which a traceback stopped, and the assignments of the function around it."""

import ast
import functools
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType, TracebackType
from typing import Any

import executing

# A line and a column. Within a function, their order stands for the order in time.
Position = tuple[int, int]
END: Position = (sys.maxsize, 0)
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef, ast.Module)


@dataclass(frozen=True)
class Assignment:
    """A variable gets `value` at `start`. Code up to `certain_until` cannot have run without that."""

    name: str
    value: ast.expr
    start: Position
    certain_until: Position
    visible_until: Position = END

    def precedes(self, position: Position) -> bool:
        is_in_own_value = start_of(self.value) <= position < end_of(self.value)
        return self.start <= position < self.visible_until and not is_in_own_value


@dataclass(frozen=True)
class Body:
    """The code of one function or module, without the functions that it defines. Empty if there is no source."""

    nodes: tuple[ast.AST, ...] = ()
    assignments: tuple[Assignment, ...] = ()
    discarded: tuple[ast.Call, ...] = ()  # the calls whose result is not used
    returned: tuple[ast.expr, ...] = ()

    def reaching(self, name: str, position: Position) -> tuple[list[ast.expr], bool]:
        """The values that `name` may have at `position`, the latest first, and whether it must have one of them."""
        values = []
        for assignment in reversed(self.assignments):
            if assignment.name == name and assignment.precedes(position):
                values.append(assignment.value)
                if position <= assignment.certain_until:
                    return values, True
        return values, False

    def assigns(self, name: str, after: Position, until: Position) -> bool:
        return any(one.name == name and after < one.start <= until for one in self.assignments)


def start_of(node: Any) -> Position:
    return node.lineno, node.col_offset


def end_of(node: Any) -> Position:
    return node.end_lineno, node.end_col_offset


def text(node: ast.expr) -> str:
    """The source of an expression, with the double quotes that paths use."""
    return ast.unparse(node).replace("'", '"')


def operands(operation: ast.expr) -> list[ast.expr]:
    """What an expression works on. For a call, a method's receiver or the called object comes first."""
    match operation:
        case ast.Call(func=function, args=arguments, keywords=keywords):
            first = function.value if isinstance(function, ast.Attribute) else function
            return [first, *arguments, *(keyword.value for keyword in keywords)]
        case ast.IfExp(body=body, orelse=otherwise):
            return [body, otherwise]
        case ast.Lambda() | ast.JoinedStr():
            return []
    return [child for child in ast.iter_child_nodes(operation) if isinstance(child, ast.expr)]


def unpacks(call: ast.expr | None) -> bool:
    """Whether `call` passes on `*args` or `**kwargs`."""
    if not isinstance(call, ast.Call):
        return False
    return any(isinstance(one, ast.Starred) for one in call.args) or any(one.arg is None for one in call.keywords)


def running_at(entry: TracebackType) -> tuple[ast.expr | None, Body, Position]:
    """The operation at which a frame stopped, its function, and its position. A `raise` or `assert` is no operation."""
    found = executing.Source.executing(entry)
    statement = min(found.statements or (), key=start_of, default=None)
    if statement is None:
        return None, Body(), END
    node = found.node or statement
    return _as_operation(node, statement), _body_of(_scope_around(node)), start_of(node)


def body_of_code(code: CodeType) -> Body:
    """The body of a function that is not running."""
    tree = executing.Source.for_filename(code.co_filename).tree
    for node in ast.walk(tree) if tree else ():
        if isinstance(node, (ast.FunctionDef, ast.Lambda)) and _first_line(node) == code.co_firstlineno:
            return _body_of(node)
    return Body()


def _first_line(function: ast.FunctionDef | ast.Lambda) -> int:
    return min(node.lineno for node in (function, *getattr(function, "decorator_list", ())))


def _as_operation(node: ast.AST, statement: ast.stmt) -> ast.expr | None:
    """Write `a += b` as `a + b`, and `a[i] = b` as `a.__setitem__(i, b)`, so that every operation is an expression."""
    is_target = isinstance(getattr(node, "ctx", None), ast.Store)
    if isinstance(node, ast.expr) and not is_target:
        return node
    if isinstance(statement, ast.AugAssign):
        return _updated(statement)
    if isinstance(node, ast.Subscript) and isinstance(statement, ast.Assign):
        setter = ast.Attribute(node.value, "__setitem__")
        return ast.copy_location(ast.Call(setter, [node.slice, statement.value], []), statement)
    return None


def _updated(statement: ast.AugAssign) -> ast.expr:
    return ast.copy_location(ast.BinOp(statement.target, statement.op, statement.value), statement)


def _scope_around(node: Any) -> ast.AST:
    while not isinstance(node.parent, _SCOPES):  # `executing` gives each node its parent
        node = node.parent
    return node.parent


def _own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, _SCOPES):
            yield child
            yield from _own_nodes(child)


@functools.lru_cache(maxsize=64)
def _body_of(scope: ast.AST) -> Body:
    nodes = tuple(_own_nodes(scope))
    assignments = sorted((one for node in nodes for one in _assignments(node)), key=lambda one: one.start)
    discarded = [node.value for node in nodes if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call)]
    return Body(nodes, tuple(assignments), tuple(discarded), _returned(scope, nodes))


def _returned(scope: ast.AST, nodes: tuple[ast.AST, ...]) -> tuple[ast.expr, ...]:
    if isinstance(scope, ast.Lambda):
        return (scope.body,)
    return tuple(node.value for node in nodes if isinstance(node, ast.Return) and node.value)


def _assignments(node: Any) -> list[Assignment]:
    match node:
        case ast.Assign(targets=targets, value=value):
            pairs = [pair for target in targets for pair in _bindings(target, value)]
        case ast.AnnAssign(target=target, value=ast.expr() as value) | ast.NamedExpr(target=target, value=value):
            pairs = _bindings(target, value)
        case ast.AugAssign(target=target):
            pairs = _bindings(target, _updated(node))
        case ast.For() | ast.comprehension():
            return _loop_assignments(node)
        case _:
            return []
    return [Assignment(name, value, end_of(node), _end_of_block(node)) for name, value in pairs]


def _loop_assignments(loop: Any) -> list[Assignment]:
    item = ast.copy_location(ast.Call(ast.Name("next"), [loop.iter], []), loop.iter)
    if isinstance(loop, ast.For):
        span = (end_of(loop.iter), end_of(loop), END)
    else:  # a comprehension uses its variable before the `for`, and keeps it to itself
        span = (start_of(loop.parent), end_of(loop.parent), end_of(loop.parent))
    return [Assignment(name, value, *span) for name, value in _bindings(loop.target, item)]


def _bindings(target: ast.expr, value: ast.expr) -> list[tuple[str, ast.expr]]:
    """The variables in `target`, each with the expression for its part of `value`."""
    if isinstance(target, ast.Name):
        return [(target.id, value)]
    if isinstance(target, ast.Starred):
        return _bindings(target.value, value)
    if not isinstance(target, (ast.Tuple, ast.List)):
        return []
    parts = _parts(value, target.elts)
    return [pair for inner, part in zip(target.elts, parts, strict=True) for pair in _bindings(inner, part)]


def _parts(value: ast.expr, targets: list[ast.expr]) -> list[ast.expr]:
    if any(isinstance(target, ast.Starred) for target in targets):
        return [ast.copy_location(ast.Starred(value), value)] * len(targets)  # any of its items
    if isinstance(value, (ast.Tuple, ast.List)) and len(value.elts) == len(targets):
        return value.elts
    return [ast.copy_location(ast.Subscript(value, ast.Constant(index)), value) for index in range(len(targets))]


def _end_of_block(node: Any) -> Position:
    """The end of the branch or loop that holds `node`. Code after it may have run without `node`."""
    parent = node.parent
    if not isinstance(node, ast.stmt) or isinstance(parent, ast.With):
        return _end_of_block(parent)
    blocks = (block for _, block in ast.iter_fields(parent) if isinstance(block, list))
    return next(end_of(block[-1]) for block in blocks if node in block)
