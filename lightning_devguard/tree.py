"""A path-aware walk over nested Python values. Torch's pytree skips plain objects and gives no way into them."""

import enum
import json
import re
import types
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor, nn

_ATOMS = (
    *(Tensor, str, bytes, int, float, complex, type(None), np.generic, enum.Enum, nn.Module, type),
    *(types.ModuleType, types.FunctionType, types.MethodType, types.BuiltinFunctionType),
)


@dataclass
class Walk:
    """The leaves of a value as `(path, leaf)` in their own order, and the paths that the budget cut short."""

    leaves: list[tuple[str, Any]] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)


def _item(key: Any) -> str:
    return f"[{json.dumps(key, ensure_ascii=False) if isinstance(key, str) else repr(key)}]"


def _attributes(node: Any) -> dict[str, Any]:
    found = dict(getattr(node, "__dict__", {}))
    for cls in type(node).__mro__:
        for name, slot in vars(cls).items():
            if isinstance(slot, types.MemberDescriptorType) and "__slots__" in vars(cls) and hasattr(node, name):
                found[name] = getattr(node, name)
    return found


def children(node: Any) -> Iterator[tuple[str, Any]] | None:
    """What `node` holds, as `(path suffix, child)`, or None for a leaf. Iterators are leaves: nothing is consumed."""
    if isinstance(node, _ATOMS):
        return None
    if isinstance(node, Mapping):
        return ((_item(key), value) for key, value in node.items())
    if isinstance(node, tuple) and hasattr(node, "_fields"):
        return ((f".{name}", value) for name, value in zip(node._fields, node, strict=True))
    if isinstance(node, (list, tuple, deque, set, frozenset)):
        return ((f"[{index}]", value) for index, value in enumerate(node))
    if isinstance(node, np.ndarray):
        return ((f"[{index}]", value) for index, value in enumerate(node.flat)) if node.dtype == object else None
    attributes = _attributes(node)
    return ((f".{name}", value) for name, value in attributes.items()) if attributes else None


def walk(root: Any, name: str, *, budget: int = 10_000) -> Walk:
    """List the leaves under `root`, visiting at most `budget` values and each container once."""
    result = Walk()
    seen: dict[int, Any] = {}
    stack: list[tuple[str, Iterator[tuple[str, Any]]]] = [("", iter([(name, root)]))]
    while stack:
        prefix, pending = stack[-1]
        for suffix, node in pending:
            if (budget := budget - 1) < 0:
                result.skipped.append(prefix)
                return result
            if (inner := children(node)) is None:
                result.leaves.append((prefix + suffix, node))
            elif id(node) not in seen:
                seen[id(node)] = node
                stack.append((prefix + suffix, inner))
                break
        else:
            stack.pop()
    return result


def tensors(root: Any, name: str, *, budget: int = 10_000) -> list[tuple[str, Tensor]]:
    """The tensors under `root`, with their paths."""
    return [(path, leaf) for path, leaf in walk(root, name, budget=budget).leaves if isinstance(leaf, Tensor)]


def is_ignored(path: str, globs: Iterable[str]) -> bool:
    """Whether a glob matches `path` or one of its parents. Only `*` and `?` are special: brackets are literal."""
    for glob in globs:
        pattern = re.escape(glob.replace("'", '"')).replace(r"\*", ".*").replace(r"\?", ".")
        if re.fullmatch(rf"{pattern}([.\[].*)?", path):
            return True
    return False
