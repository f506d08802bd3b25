"""Which attributes a model's methods read and write, taken from their bytecode.

Bytecode is there also for a class from a notebook or a pickle, whose source is not. Attributes are matched by name
alone, so the answer can be too wide. It serves to choose an experiment or a wording, never to fail a file.
"""

import dis
import functools
import inspect
import itertools
import types
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import nn

from lightning_devguard.state import modules
from lightning_devguard.state.ownership import is_users

_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
_CONSTANT_LOADS = ("LOAD_CONST", "LOAD_SMALL_INT")
_MUTATORS = {"append", "appendleft", "extend", "add", "update", "clear", "insert", "setdefault", "pop"}
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_ALL_CHILDREN = {"children", "named_children", "_modules"}


@dataclass
class Uses:
    """Attributes by their layer's path and name. `reads_by_mode` are by functions that also read `training`."""

    reads: set[tuple[str, str]] = field(default_factory=set)
    reads_by_mode: set[tuple[str, str]] = field(default_factory=set)
    writes: set[tuple[str, str]] = field(default_factory=set)


class _Names(NamedTuple):
    reads: frozenset[str] = frozenset()
    reads_by_mode: frozenset[str] = frozenset()
    writes: frozenset[str] = frozenset()


def _instructions(code: types.CodeType) -> list[dis.Instruction]:
    return [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]


def _is_write(step: dis.Instruction, following: dis.Instruction) -> bool:
    calls_mutator = following.opname in _ATTRIBUTE_LOADS and following.argval in _MUTATORS
    return step.opname == "STORE_ATTR" or (step.opname in _ATTRIBUTE_LOADS and calls_mutator)


@functools.cache
def _reads_and_writes(code: types.CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """Adding to a counter or a list is no read. Any string counts as a read, since it may be given to `getattr`."""
    reads: set[str] = set()
    writes: set[str] = set()
    for constant in code.co_consts:
        if isinstance(constant, str):
            reads.add(constant)
        elif isinstance(constant, types.CodeType):
            inner_reads, inner_writes = _reads_and_writes(constant)
            reads |= inner_reads
            writes |= inner_writes
    steps = _instructions(code)
    for previous, step, following in zip(steps, steps[1:], steps[2:], strict=False):
        if _is_write(step, following):
            writes.add(step.argval)
        elif step.opname in _ATTRIBUTE_LOADS and previous.opname not in ("COPY", "DUP_TOP"):
            reads.add(step.argval)
    return frozenset(reads), frozenset(writes)


def _function_of(member: Any) -> types.FunctionType | None:
    """The plain function behind a method, a property or a decorated method."""
    function = getattr(member, "fget", None) or getattr(member, "__func__", member)
    if inspect.isfunction(function):
        function = inspect.unwrap(function)
    return function if inspect.isfunction(function) else None


def own_methods(cls: type, names: Collection[str]) -> Iterator[types.FunctionType]:
    """The methods and properties of these names that no framework defines, with the overridden ones that they call."""
    wanted = set(names)
    for base in filter(is_users, cls.__mro__):
        for name in wanted & vars(base).keys():
            function = _function_of(vars(base)[name])
            if function is not None:
                yield function
            if function is None or name not in function.__code__.co_names:
                wanted.remove(name)


def _reachable(cls: type, names: Collection[str]) -> list[types.FunctionType]:
    """The methods of these names, and the methods and user's functions that they name in turn."""
    found: list[types.FunctionType] = []
    waiting = list(own_methods(cls, names))
    while waiting:
        function = waiting.pop()
        if function in found:
            continue
        found.append(function)
        named = (function.__globals__.get(name) for name in function.__code__.co_names)
        waiting += [one for one in named if isinstance(one, types.FunctionType) and is_users(one)]
        reads, _ = _reads_and_writes(function.__code__)
        waiting += own_methods(cls, reads)
    return found


def _with_names_of(functions: Iterable[types.FunctionType], names: _Names) -> _Names:
    for function in functions:
        reads, writes = _reads_and_writes(function.__code__)
        if "training" in reads:
            names = _Names(names.reads, names.reads_by_mode | reads, names.writes | writes)
        else:
            names = _Names(names.reads | reads, names.reads_by_mode, names.writes | writes)
    return names


def _visit(uses: Uses, path: str, layer: nn.Module, called: Collection[str], outer: _Names) -> None:
    """The names that enclosing layers use count for this one too, as in `self.head.scale`."""
    functions = _reachable(type(layer), called)
    names = _with_names_of(functions, outer)
    uses.reads.update(itertools.product([path], names.reads))
    uses.reads_by_mode.update(itertools.product([path], names.reads_by_mode))
    uses.writes.update(itertools.product([path], names.writes))
    named = names.reads | names.reads_by_mode
    is_container = bool(path) and (not functions or isinstance(layer, _CONTAINERS))
    for name, child in layer.named_children():
        if is_container or name in named or named & _ALL_CHILDREN:
            inner = modules.plain_name(modules.join(path, name))
            _visit(uses, inner, child, named | {"forward", "__call__"}, names)


def attribute_uses(model: nn.Module, methods: Iterable[str]) -> Uses:
    """What these methods of the model do with attributes, at any depth. Torch's own layers are not looked into."""
    uses = Uses()
    _visit(uses, "", model, set(methods), _Names())
    return uses


@dataclass(frozen=True)
class Assignment:
    """How a constructor sets one attribute or registers one buffer.

    Attributes:
        cls: The class whose constructor it is.
        names: The functions and attributes that it names since the previous such statement.
        constants: The value alone, if that is a literal.
    """

    cls: type
    names: frozenset[str]
    constants: tuple[Any, ...]


def _statements(code: types.CodeType) -> Iterator[list[dis.Instruction]]:
    """Runs of instructions that end by setting an attribute or dropping a call's result. Locals end no run."""
    statement = []
    for step in _instructions(code):
        statement.append(step)
        if step.opname in ("STORE_ATTR", "POP_TOP"):
            yield statement
            statement = []


def _as_assignment(cls: type, statement: list[dis.Instruction], name: str) -> Assignment | None:
    names = frozenset(step.argval for step in statement if isinstance(step.argval, str))
    if statement[-1].opname != "STORE_ATTR":
        return Assignment(cls, names, ()) if {"register_buffer", name} <= names else None
    if statement[-1].argval != name:
        return None
    has_branch = any("JUMP" in step.opname for step in statement)
    literals = [step.argval for step in statement[-3:-2] if step.opname in _CONSTANT_LOADS]  # then `self` is loaded
    return Assignment(cls, names, () if has_branch else tuple(literals))


def assignments(cls: type, name: str) -> list[Assignment]:
    """Where the constructors of `cls` and its bases set the attribute of this name, those of `cls` first."""
    found = []
    for base in cls.__mro__:
        constructor = _function_of(vars(base).get("__init__"))
        if constructor is not None:
            found += [_as_assignment(base, statement, name) for statement in _statements(constructor.__code__)]
    return [assignment for assignment in found if assignment is not None]
