"""Find the objects and the random generators that a loader, a module or a callback holds.

This reads `vars` and the built-in containers alone. `tree.walk` would also iterate over the user's own mappings, and a
dataset that is a mapping would then load its data.
"""

import functools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import BuiltinMethodType, MethodType, ModuleType
from typing import Any

import torch

from lightning_devguard.compat.lightning import is_hyperparameter_dict
from lightning_devguard.state.rng import is_generator, kind_of_generator
from lightning_devguard.state.shared_variables import shared_variables

# Deep enough for `dataloader.dataset.dataset.transform.transforms[0].rng`.
_MAX_DEPTH = 8
# A longer container holds data, and is not searched.
_MAX_ITEMS = 64
_MAX_OBJECTS = 2_000
SCALARS = frozenset({bool, int, float, str, type(None)})
# A module's own tables, and a DataLoader's live iterator, which holds nothing of the user's that the DataLoader lacks.
BOOKKEEPING = frozenset({*vars(torch.nn.Module()), "_iterator"})


def attributes_of(node: Any) -> dict[str, Any]:
    """The live `vars` of an ordinary object, and an empty dict for anything else."""
    cls = type(node)
    if is_hyperparameter_dict(cls):
        return node
    if not cls.__dictoffset__ or issubclass(cls, (type, ModuleType, torch.Tensor)):
        return {}
    try:
        return vars(node)
    except TypeError:  # some native types, such as asyncio's Future, hide their dict
        return {}


def _items(container: Any) -> list[tuple[str, Any]]:
    if len(container) > _MAX_ITEMS:
        return []
    items = list(container.items() if type(container) is dict else enumerate(container))
    return [(f"[{key!r}]", item) for key, item in items if type(item) not in SCALARS and isinstance(key, (str, int))]


def _parts(node: Any) -> list[tuple[str, Any]]:
    """The items or attributes of `node` that are no scalars, each with its step of the path."""
    cls = type(node)
    if cls in (list, tuple, dict):
        return _items(node)
    if cls in (MethodType, BuiltinMethodType):  # such as `rng.normal`
        return [(".__self__", node.__self__)] if is_generator(node.__self__) else []
    if cls is functools.partial:
        return [(".func", node.func), (".args", node.args), (".keywords", node.keywords)]
    attributes = list(attributes_of(node).items())
    return [(f".{name}", part) for name, part in attributes if name not in BOOKKEEPING and type(part) not in SCALARS]


def _objects_under(root: Any, name: str, seen: set[int], enters: Callable[[Any], bool]) -> Iterator[tuple[str, Any]]:
    queue = deque([(name, root, 0)])
    for _ in range(_MAX_OBJECTS):
        if not queue:
            return
        path, node, depth = queue.popleft()
        yield path, node
        for step, part in _parts(node):
            if is_generator(part):
                yield path + step, part
            elif id(part) not in seen and depth < _MAX_DEPTH and enters(part):
                seen.add(id(part))
                queue.append((path + step, part, depth + 1))


def objects_under(
    roots: Mapping[str, Any], skipped: Iterable[Any] = (), enters: Callable[[Any], bool] = lambda part: True
) -> dict[str, Any]:
    """The `roots` and what they hold, by path. Each object comes once, and a generator under each of its paths."""
    seen = {*map(id, skipped), *map(id, roots.values())}
    return {path: node for name, root in roots.items() for path, node in _objects_under(root, name, seen, enters)}


def generators_under(roots: Mapping[str, Any], skipped: Iterable[Any] = ()) -> dict[str, Any]:
    """The generators that `roots` hold, or that their code names as a global, a class variable or a closure.

    Each goes by its path and its kind. Checkpoints store these names.
    """
    objects = objects_under(roots, skipped)
    held = {f"{path} {kind_of_generator(node)}": node for path, node in objects.items() if is_generator(node)}
    named: dict[str, Any] = {}
    for variable in shared_variables(objects.values()):
        if is_generator(value := variable.get()):
            named[f"{variable.place} {variable.name}#{len(named)} {kind_of_generator(value)}"] = value
    return held | named
