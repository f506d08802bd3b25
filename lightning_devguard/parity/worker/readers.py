"""Which attributes a model's methods read and write, from their bytecode. This sees code that no replay runs."""

import dis
import functools
import inspect
import types
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field

from torch import nn

from lightning_devguard.compat.lightning import NAMESPACES
from lightning_devguard.state import modules

_FRAMEWORKS = ("torch.", "torchmetrics.", "builtins", "lightning.fabric", "lightning_fabric", *NAMESPACES)
_MUTATORS = {"append", "appendleft", "extend", "add", "update", "clear", "insert", "setdefault", "pop"}


@dataclass
class Uses:
    """Attributes by their layer's path and name. `reads_by_mode` are by functions that also read `training`."""

    reads: set[tuple[str, str]] = field(default_factory=set)
    reads_by_mode: set[tuple[str, str]] = field(default_factory=set)
    writes: set[tuple[str, str]] = field(default_factory=set)


@functools.cache
def _names(code: types.CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The attribute names that `code` reads, and those that it writes. Adding to a counter or a list is no read."""
    reads, writes = {const for const in code.co_consts if isinstance(const, str)}, set()  # as given to `getattr`
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for before, step, after in zip(steps, steps[1:], steps[2:], strict=False):
        is_load = step.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
        if step.opname == "STORE_ATTR" or (is_load and after.argval in _MUTATORS and "LOAD" in after.opname):
            writes.add(step.argval)
        elif is_load and before.opname not in ("COPY", "DUP_TOP"):
            reads.add(step.argval)
    for inner in (_names(const) for const in code.co_consts if isinstance(const, types.CodeType)):
        reads, writes = reads | inner[0], writes | inner[1]
    return frozenset(reads), frozenset(writes)


def _methods(cls: type, names: Collection[str]) -> Iterator[object]:
    for base in (base for base in cls.__mro__ if not base.__module__.startswith(_FRAMEWORKS)):
        for name, member in vars(base).items():
            if name in names:
                yield getattr(member, "fget", None) or getattr(member, "__func__", member)


def _reachable(cls: type, names: Collection[str]) -> list[types.FunctionType]:
    """The methods of these names, and the methods and user's functions that they name in turn."""
    found: list[types.FunctionType] = []
    waiting = list(_methods(cls, names))
    while waiting:
        function = waiting.pop()
        function = inspect.unwrap(function) if isinstance(function, types.FunctionType) else function
        if isinstance(function, types.FunctionType) and function not in found:
            found.append(function)
            code = function.__code__
            helpers = (function.__globals__.get(name) for name in code.co_names)
            waiting += [
                one for one in helpers if isinstance(one, types.FunctionType) and modules.is_user_code(one.__code__)
            ]
            waiting += _methods(cls, _names(code)[0])
    return found


def _visit(uses: Uses, path: str, layer: nn.Module, called: set[str], outer: tuple[set[str], ...]) -> None:
    """`outer` has the names that the enclosing layers read, read by mode and write, as in `self.head.scale`."""
    reads, by_mode, writes = (set(names) for names in outer)
    functions = _reachable(type(layer), called)
    for loaded, stored in (_names(function.__code__) for function in functions):
        (by_mode if "training" in loaded else reads).update(loaded)
        writes |= stored
    for found, names in ((uses.reads, reads), (uses.reads_by_mode, by_mode), (uses.writes, writes)):
        found |= {(path, name) for name in names}
    named = reads | by_mode
    is_container = bool(path) and (not functions or isinstance(layer, (nn.Sequential, nn.ModuleList, nn.ModuleDict)))
    for name, child in layer.named_children():
        if is_container or name in named or named & {"children", "named_children", "_modules"}:
            inner = modules.plain_name(modules.join(path, name))
            _visit(uses, inner, child, named | {"forward", "__call__"}, (reads, by_mode, writes))


def attribute_uses(model: nn.Module, methods: Iterable[str]) -> Uses:
    """What these methods of the model do with attributes, at any depth. Torch's own layers are not looked into."""
    _visit(uses := Uses(), "", model, set(methods), (set(), set(), set()))
    return uses
