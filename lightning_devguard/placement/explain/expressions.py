"""Reads a function's expressions back from its bytecode.

Source would be simpler to parse, but it may be missing or edited since the import, and before Python 3.11 a traceback
does not say which operation of a line failed. An instruction that is not known here only moves the stack by its
declared effect, so a new Python version loses some detail but does not break the reader.
"""

import ast
import dis
import functools
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

_OPERATORS: dict[str, type[ast.operator]] = {
    **{"+": ast.Add, "-": ast.Sub, "*": ast.Mult, "/": ast.Div, "//": ast.FloorDiv, "%": ast.Mod, "**": ast.Pow},
    **{"@": ast.MatMult, "&": ast.BitAnd, "|": ast.BitOr, "^": ast.BitXor},
    **{"ADD": ast.Add, "SUBTRACT": ast.Sub, "MULTIPLY": ast.Mult, "TRUE_DIVIDE": ast.Div, "POWER": ast.Pow},
    **{"FLOOR_DIVIDE": ast.FloorDiv, "MODULO": ast.Mod, "MATRIX_MULTIPLY": ast.MatMult, "AND": ast.BitAnd},
}
_COMPARISONS = {"<": ast.Lt, "<=": ast.LtE, "==": ast.Eq, "!=": ast.NotEq, ">": ast.Gt, ">=": ast.GtE}
_CALLS = {"CALL", "CALL_KW", "CALL_METHOD", "CALL_FUNCTION", "CALL_FUNCTION_KW", "CALL_FUNCTION_EX"}
_COLLECTIONS = {"BUILD_TUPLE", "BUILD_LIST", "BUILD_SET", "BUILD_MAP", "BUILD_CONST_KEY_MAP"}
_DEAD_ENDS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE", "JUMP_FORWARD", "JUMP_BACK", "JUMP_ABSOLUTE")
_VARIABLES = ("FAST", "NAME", "GLOBAL", "DEREF")
# The NULL that the interpreter pushes beside a callable, and a value whose expression is unknown.
_NULL, _OPAQUE = ast.Constant(None), ast.Constant(...)


@dataclass(frozen=True)
class Store:
    """An assignment to a variable."""

    name: str
    value: ast.expr
    offset: int
    line: int


@dataclass
class Listing:
    """A function's expressions. Each node's `col_offset` is its offset in the bytecode, which orders them in time."""

    operations: dict[int, ast.expr] = field(default_factory=dict)
    stores: list[Store] = field(default_factory=list)
    discarded: list[ast.expr] = field(default_factory=list)
    returned: list[ast.expr] = field(default_factory=list)
    jumps: list[tuple[int, int]] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)

    def running(self, offset: int) -> ast.expr | None:
        """The operation that a frame stopped at `offset` was running; None for a statement such as `raise`."""
        # A frame may point into the cache entries that follow its instruction.
        return self.operations.get(max((start for start in self.offsets if start <= offset), default=0))

    def reaching(self, name: str, offset: int) -> tuple[list[Store], bool]:
        """The assignments that may have set `name` by `offset`, latest first, and whether one of them must have."""
        found = []
        for store in reversed(self.stores):
            if store.name == name and store.offset < offset:
                found.append(store)
                if not any(start < store.offset < end <= offset for start, end in self.jumps):
                    return found, True
        return found, False


class _Reader:
    """Runs bytecode on a stack of expressions."""

    def __init__(self, code: CodeType) -> None:
        self.code, self.listing = code, Listing()
        self.stack: list[ast.expr] = []
        self.keywords: Any = ()
        self.line = self.offset = 0

    def read(self) -> Listing:
        lines = dict(dis.findlinestarts(self.code))
        arriving: dict[int, list[ast.expr]] = {}
        falls_through = True
        for instruction in dis.get_instructions(self.code):
            self.offset, self.line = instruction.offset, lines.get(instruction.offset) or self.line
            self.listing.offsets.append(self.offset)
            other = arriving.pop(self.offset, None)
            if not falls_through:
                self.stack = other or []
            elif other is not None and len(other) == len(self.stack):
                pairs = zip(other, self.stack, strict=True)
                self.stack = [a if a is b else self.stamp(ast.BoolOp(ast.Or(), [a, b])) for a, b in pairs]
            jumps = instruction.opcode in dis.hasjrel or instruction.opcode in dis.hasjabs
            if jumps and instruction.argval > self.offset:
                effect = dis.stack_effect(instruction.opcode, instruction.arg, jump=True)
                arriving[instruction.argval] = (self.stack + [_OPAQUE] * effect)[: max(len(self.stack) + effect, 0)]
                self.listing.jumps.append((self.offset, instruction.argval))
            if instruction.opname == "PRECALL":  # Python 3.11 splits a call in two, and may fail in either half
                self.call("CALL", instruction.argval + 2)
            elif instruction.opname == "CALL" and "PRECALL" in dis.opmap:
                self.listing.operations[self.offset] = self.stack[-1]
            else:
                self.run(instruction, dis.stack_effect(instruction.opcode, instruction.arg, jump=False))
            falls_through = not instruction.opname.startswith(_DEAD_ENDS)
        return self.listing

    def stamp(self, node: ast.expr) -> ast.expr:
        node.lineno, node.col_offset = self.line, self.offset
        return node

    def pop(self, count: int) -> list[ast.expr]:
        return [self.stack.pop() if self.stack else _OPAQUE for _ in range(count)][::-1]

    def push(self, node: ast.expr, nulls: int = 0) -> None:
        self.listing.operations[self.offset] = self.stamp(node)
        self.stack += [_NULL] * nulls + [node]

    def run(self, instruction: dis.Instruction, effect: int) -> None:
        name, value = instruction.opname, instruction.argval
        verb, _, noun = name.partition("_")
        if verb in ("LOAD", "STORE") and noun.startswith(_VARIABLES) and "DICT" not in noun:
            self.access(name, value if isinstance(value, tuple) else (value,), effect)
        elif name in ("LOAD_CONST", "LOAD_SMALL_INT"):
            self.push(_constant(value))
        elif name in ("LOAD_ATTR", "LOAD_METHOD"):
            self.push(ast.Attribute(self.pop(1)[0], value), effect)
        elif name == "KW_NAMES":
            self.keywords = self.code.co_consts[instruction.arg or 0]
        elif name in _CALLS:
            self.call(name, value + 2 if name == "CALL" else 1 - effect)
        elif verb in ("BINARY", "INPLACE", "COMPARE", "UNARY"):
            self.push(_operation(verb, instruction.argrepr or noun, self.pop(1 - effect)))
        elif name in ("STORE_SUBSCR", "STORE_SLICE"):
            assigned, target, *indices = self.pop(-effect)
            index = _slice(indices) if name == "STORE_SLICE" else indices[0]
            setter = ast.Attribute(target, "__setitem__")
            self.listing.operations[self.offset] = self.stamp(ast.Call(setter, [index, assigned], []))
        elif name in ("POP_TOP", "RETURN_VALUE"):
            (self.listing.discarded if name == "POP_TOP" else self.listing.returned).extend(self.pop(1))
        else:
            self.arrange(name, value, effect)

    def access(self, name: str, variables: tuple[str, ...], effect: int) -> None:
        """Load or store. Since Python 3.13 one instruction can do two of them."""
        verbs = [word for word in name.split("_") if word in ("LOAD", "STORE")]
        for verb, variable in zip(verbs, variables, strict=False):
            if verb == "LOAD":
                self.push(ast.Name(variable), effect - 1 if name == "LOAD_GLOBAL" else 0)
            elif (value := self.pop(1)[0]) is not _OPAQUE:
                self.listing.stores.append(Store(variable, value, self.offset, self.line))

    def call(self, name: str, count: int) -> None:
        function, *arguments = [item for item in self.pop(count) if item is not _NULL] or [_OPAQUE]
        names = getattr(arguments.pop(), "value", ()) if name.endswith("_KW") and arguments else self.keywords
        self.keywords = ()
        if name.endswith("_EX"):
            arguments = [ast.Starred(argument) for argument in arguments]
        split = len(arguments) - len(names) if isinstance(names, tuple) else len(arguments)
        keywords = [ast.keyword(names[index], value) for index, value in enumerate(arguments[split:])]
        self.push(ast.Call(function, arguments[:split], keywords))

    def arrange(self, name: str, value: Any, effect: int) -> None:
        """Instructions that pack and unpack values."""
        if name in _COLLECTIONS:
            self.push((ast.Tuple if name == "BUILD_TUPLE" else ast.List)(self.pop(1 - effect)))
        elif name in ("LIST_APPEND", "LIST_EXTEND", "DICT_MERGE"):
            target, *between, item = self.pop(value + 1)
            getattr(target, "elts", []).append(item)  # in place, so that the exit of a comprehension's loop sees it
            self.stack += [target, *between]
        elif name in ("UNPACK_SEQUENCE", "UNPACK_EX"):
            packed = self.pop(1)[0]
            for index in reversed(range(effect + 1)):
                exact = name == "UNPACK_SEQUENCE"
                self.push(ast.Subscript(packed, ast.Constant(index)) if exact else ast.Starred(packed))
        elif name == "FOR_ITER":
            self.push(ast.Call(ast.Name("next"), self.stack[-1:], []))
        elif name == "BUILD_SLICE":
            self.push(_slice(self.pop(value)))
        else:
            self.adjust_stack(name, value, effect)

    def adjust_stack(self, name: str, value: Any, effect: int) -> None:
        """Instructions that copy or reorder values, and those whose result is not followed."""
        if name == "COPY" or name.startswith("DUP_TOP"):
            top = self.pop(value or effect)
            self.stack += top + top[:effect]
        elif name == "SWAP":
            first, *between, last = self.pop(value)
            self.stack += [last, *between, first]
        elif name in ("ROT_TWO", "ROT_THREE"):
            *rest, last = self.pop(2 if name == "ROT_TWO" else 3)
            self.stack += [last, *rest]
        elif name.startswith(("BUILD_", "IS_OP", "CONTAINS_OP", "FORMAT_", "LOAD_SUPER")):
            method = name == "LOAD_SUPER_ATTR" and effect == -1
            self.pop(1 + method - effect)
            self.stack += [_OPAQUE] + [_NULL] * method
        else:
            self.pop(-effect)
            self.stack += [_NULL if name == "PUSH_NULL" else _OPAQUE] * effect


def _constant(value: Any) -> ast.expr:
    """Since Python 3.14 a slice of constants is a constant itself, alone or in a tuple."""
    if isinstance(value, slice):
        return _slice([ast.Constant(bound) for bound in (value.start, value.stop, value.step)])
    if isinstance(value, tuple) and any(isinstance(item, slice) for item in value):
        return ast.Tuple([_constant(item) for item in value])
    return ast.Constant(... if isinstance(value, CodeType) else value)


def _slice(bounds: list[ast.expr]) -> ast.expr:
    """The compiler puts None where the source has no bound."""
    return ast.Slice(*(None if isinstance(bound, ast.Constant) and bound.value is None else bound for bound in bounds))


def _operation(verb: str, symbol: str, operands: list[ast.expr]) -> ast.expr:
    if verb == "UNARY":
        return ast.UnaryOp(ast.Invert() if symbol == "INVERT" else ast.USub(), operands[0])
    left, right, *rest = operands
    if symbol in ("SUBSCR", "[]", "SLICE"):
        return ast.Subscript(left, _slice([right, *rest]) if rest else right)
    if verb == "COMPARE":
        return ast.Compare(left, [_COMPARISONS.get(symbol.removeprefix("bool(").rstrip(")"), ast.Eq)()], [right])
    return ast.BinOp(left, _OPERATORS.get(symbol.rstrip("="), ast.BitOr)(), right)


@functools.lru_cache(maxsize=64)
def read(code: CodeType) -> Listing:
    """The expressions of `code`."""
    return _Reader(code).read()
