"""A path-aware walk over nested Python values. Torch's pytree skips plain objects and gives no way into them."""

import copy
import enum
import functools
import heapq
import itertools
import re
import types
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor, nn

from lightning_devguard.findings import subscript

BUDGET = 10_000
MAX_DEPTH = 100
_FAST_DEPTH = 8
_ATOMS = (
    *(Tensor, str, bytes, int, float, complex, type(None), np.generic, enum.Enum, nn.Module, type),
    *(types.ModuleType, types.FunctionType, types.MethodType, types.BuiltinFunctionType),
)
_SEQUENCES = (list, tuple, deque, set, frozenset)
_IMMUTABLE = (tuple, set, frozenset, types.MappingProxyType)  # a set too is built anew, since it has no keys
_COMMON_ATOMS = frozenset({str, int, float, bool, type(None)})


@dataclass
class Walk:
    """The leaves and containers of a value as `(path, value)` in their own order, and the paths that were cut short."""

    leaves: list[tuple[str, Any]] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    containers: list[tuple[str, Any]] = field(default_factory=list)


@dataclass(slots=True)
class _Visit:
    """One value reached. A container keeps `pending` until all that it holds has been reached."""

    key: Any
    value: Any
    depth: int
    pending: Iterator[tuple[Any, Any]] | None
    inner: list["_Visit"] | None


@functools.lru_cache(maxsize=256)
def _slots(cls: type) -> dict[str, Any]:
    members = (member for base in cls.__mro__ if "__slots__" in vars(base) for member in vars(base).items())
    return {name: slot for name, slot in members if isinstance(slot, types.MemberDescriptorType)}


def stored_attributes(node: Any) -> dict[str, Any]:
    """What `node` stores as attributes, read without running its `__getattr__`."""
    cls: type = type(node)
    try:
        found = dict(vars(node)) if cls.__dictoffset__ else {}
    except TypeError:  # a native type, such as asyncio's Future, can have room for attributes and not show them
        found = {}
    for name, slot in _slots(cls).items():
        try:
            found[name] = slot.__get__(node)
        except AttributeError:  # a slot that was never set
            continue
    return found


def _is_leaf(node: Any) -> bool:
    return isinstance(node, _ATOMS) or (isinstance(node, np.ndarray) and node.dtype != object)


def _elements(node: Any) -> Iterable[Any] | None:
    """The elements of a sequence, a set or an array of objects. None for anything else."""
    if isinstance(node, np.ndarray):
        return node.flat
    return node if isinstance(node, _SEQUENCES) else None


def children(node: Any) -> Iterator[tuple[str, Any]] | None:
    """What `node` holds, as `(path suffix, child)`, or None for a leaf. Iterators are leaves: nothing is consumed."""
    if _is_leaf(node):
        return None
    if isinstance(node, Mapping):
        return ((subscript(key), value) for key, value in node.items())
    if isinstance(node, tuple) and hasattr(node, "_fields"):
        attributes = dict(zip(node._fields, node, strict=True))
    elif (elements := _elements(node)) is not None:
        return ((f"[{index}]", value) for index, value in enumerate(elements))
    else:
        attributes = stored_attributes(node)
    return ((f".{name}", value) for name, value in attributes.items()) if attributes else None


def _explore(root: Any, name: str, children_of: Callable[[Any], Any], budget: int) -> Iterator[tuple[_Visit, _Visit]]:
    """Yield `(parent, child)` for at most `budget` values, opening each container once.

    Values are visited in order of the product of their positions along their path. So the first items of every
    container come before the last items of a long one, and a million strings cannot use up the budget before a tensor.
    """
    opened: set[int] = set()
    queue = [(1, 0, 1, _Visit("", None, 0, iter([(name, root)]), []))]
    while queue:
        _, order, weight, parent = heapq.heappop(queue)
        assert parent.pending is not None
        assert parent.inner is not None
        if (entry := next(parent.pending, None)) is None:
            parent.pending = None
            continue
        budget -= 1
        if budget < 0:
            continue
        pending = children_of(entry[1])
        visit = _Visit(*entry, parent.depth + 1, None, None if pending is None else [])
        parent.inner.append(visit)
        priority = weight * len(parent.inner)
        heapq.heappush(queue, (priority + weight, order, weight, parent))
        if pending is not None and id(visit.value) not in opened:
            opened.add(id(visit.value))
            visit.pending = pending
            if visit.depth <= MAX_DEPTH:
                heapq.heappush(queue, (priority, len(opened), priority, visit))
        yield parent, visit


def walk(
    root: Any,
    name: str,
    *,
    budget: int = BUDGET,
    opaque: tuple[type, ...] = (),
    children_of: Callable[[Any], Iterator[tuple[str, Any]] | None] = children,
) -> Walk:
    """List what is under `root`, visiting at most `budget` values.

    Instances of `opaque` count as leaves. `children_of` takes the place of `children`, for a walk with other rules.
    """
    reached = list(_explore(root, name, lambda node: None if isinstance(node, opaque) else children_of(node), budget))
    result = Walk()
    stack = [(name, visit) for _, visit in reached[:1]]
    while stack:
        path, visit = stack.pop()
        if visit.inner is None:
            result.leaves.append((path, visit.value))
            continue
        result.containers.append((path, visit.value))
        if visit.pending is not None:
            result.skipped.append(path)
        stack.extend((path + child.key, child) for child in reversed(visit.inner))
    return result


def tensors(root: Any, name: str, *, budget: int = BUDGET) -> list[tuple[str, Tensor]]:
    """The tensors under `root`, with their paths."""
    return [(path, leaf) for path, leaf in walk(root, name, budget=budget).leaves if isinstance(leaf, Tensor)]


def bare_tensors(root: Any) -> list[Tensor] | None:
    """The tensors under `root` without paths, many times faster. None if too big, too deep or cyclic."""
    found = []
    level = [root]
    budget = BUDGET
    for _ in range(_FAST_DEPTH):
        below: list[Any] = []
        for node in level:
            if type(node) in _COMMON_ATOMS:
                continue
            if isinstance(node, Tensor):
                found.append(node)
                continue
            below += _bare_children(node, budget + 1)
            if len(below) > budget:
                return None
        if not below:
            return found
        level = below
        budget -= len(below)
    return None


def _bare_children(node: Any, most: int) -> Iterable[Any]:
    cls = type(node)
    if (cls is list or cls is tuple or cls is dict) and len(node) <= most:
        return node.values() if cls is dict else node
    return (child for _, child in itertools.islice(children(node) or (), most))


@dataclass(frozen=True)
class _Attribute:
    name: str


def _stored_items(node: Any) -> Iterator[tuple[Any, Any]] | None:
    """The items and attributes that `node` stores. A mapping that wraps a dict yields that dict, not its items."""
    if _is_leaf(node):
        return None
    items: Iterable[tuple[Any, Any]] = ()
    if isinstance(node, (dict, types.MappingProxyType)):
        items = node.items()
    elif (elements := _elements(node)) is not None:
        items = enumerate(elements)
    attributes = ((_Attribute(name), value) for name, value in stored_attributes(node).items())
    return itertools.chain(items, attributes)


def _shallow_copy(node: Any) -> Any:
    """Copy `node` without running its constructor or its `__getattr__`, which `copy.copy` would call."""
    cls: Any = type(node)
    if isinstance(node, (dict, list, deque, np.ndarray)) and not hasattr(cls, "__getattr__"):
        return copy.copy(node)
    clone = cls.__new__(cls)
    for key, value in _stored_items(node) or ():
        _put(clone, key, value)
    return clone


def _put(node: Any, key: Any, value: Any) -> None:
    if isinstance(key, _Attribute):
        cls: type = type(node)
        if key.name in _slots(cls):
            object.__setattr__(node, key.name, value)
        else:
            vars(node)[key.name] = value
    elif isinstance(node, (list, deque)) and key == len(node):
        node.append(value)
    else:
        (node.flat if isinstance(node, np.ndarray) else node)[key] = value


def _containers_of(root: Any, leaf_ids: Iterable[int]) -> dict[int, _Visit]:
    """The containers under `root` that hold one of these leaves at any depth, by `id`."""
    holders = defaultdict(list)
    for parent, visit in _explore(root, "", _stored_items, 4 * BUDGET):
        if parent.depth:
            holders[id(visit.value)].append(parent)
    found: dict[int, _Visit] = {}
    queue = list(leaf_ids)
    while queue:
        for parent in holders[queue.pop()]:
            if id(parent.value) not in found:
                found[id(parent.value)] = parent
                queue.append(id(parent.value))
    return found


def _rebuilt(node: Any, change: Callable[[Any], Any]) -> Any:
    """A container that cannot be edited, built anew from its changed items."""
    if isinstance(node, types.MappingProxyType):
        return types.MappingProxyType({key: change(value) for key, value in node.items()})
    build: Any = getattr(node, "_make", type(node))
    return build([change(value) for value in node])


def replace(root: Any, changes: Iterable[tuple[Any, Any]]) -> Any:
    """`root` with each `(old, new)` leaf swapped. Containers on the way are copied, even frozen or cyclic ones."""
    new = {id(old): value for old, value in changes}
    affected = _containers_of(root, new)
    # Mutable containers are copied before any item is set, so that a cycle can refer to the copy.
    mutable = {key: visit for key, visit in affected.items() if not isinstance(visit.value, _IMMUTABLE)}
    new |= {key: _shallow_copy(visit.value) for key, visit in mutable.items()}

    def updated(node: Any) -> Any:
        if id(node) in affected and id(node) not in new:
            new[id(node)] = _rebuilt(node, updated)
        return new.get(id(node), node)

    for key, visit in mutable.items():
        for child in visit.inner or ():
            if (value := updated(child.value)) is not child.value:
                _put(new[key], child.key, value)
    return updated(root)


def map_plain(change: Callable[[Any], Any], root: Any, *, unchanged: Collection[type] = ()) -> Any:
    """A copy of exact dicts, lists and tuples, with `change` applied to all else in them but the types `unchanged`.

    Each value is mapped once, so what was shared stays shared, and a cycle closes on the copy.
    """
    memo: dict[int, Any] = {}

    def mapped(node: Any) -> Any:
        cls = type(node)
        if cls in unchanged:
            return node
        if id(node) in memo:
            return memo[id(node)]
        if cls is dict:
            clone: dict[Any, Any] = {}
            memo[id(node)] = clone
            clone.update(zip(node, map(mapped, node.values()), strict=True))
        elif cls is list:
            items: list[Any] = []
            memo[id(node)] = items
            items.extend(map(mapped, node))
        else:
            memo[id(node)] = tuple(map(mapped, node)) if cls is tuple else change(node)
        return memo[id(node)]

    try:
        return mapped(root)
    finally:
        memo.clear()  # `mapped` refers to itself, and that cycle would keep every result alive


@functools.cache
def _glob_pattern(glob: str) -> re.Pattern[str]:
    pattern = re.escape(glob.replace("'", '"')).replace(r"\*", ".*").replace(r"\?", ".")
    return re.compile(rf"{pattern}([.\[].*)?")


def is_ignored(path: str, globs: Iterable[str]) -> bool:
    """Whether a glob matches `path` or one of its parents. Only `*` and `?` are special: brackets are literal."""
    return any(_glob_pattern(glob).fullmatch(path) for glob in globs)
