"""Inert stand-ins that let torch's safe loader read past the classes it would refuse."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from lightning_devguard.checkpoint.loading.pickle_scan import PickleScan
from lightning_devguard.state import tree


@dataclass(eq=False)
class Placeholder:
    """An object that was not built: the name of its class, and what the file would have built it from."""

    name: str
    # None for the class or function itself.
    args: tuple[Any, ...] | None = None
    state: Any = None
    # What a subclass of dict or list held.
    items: Any = None

    def __setstate__(self, state: Any) -> None:
        self.state = state

    @property
    def fields(self) -> dict[str, Any]:
        """The object's attributes, from `__dict__` and `__slots__`."""
        parts = self.state if isinstance(self.state, tuple) and len(self.state) == 2 else (self.state,)
        return {key: value for part in parts if isinstance(part, dict) for key, value in part.items()}


class PlaceholderFactory:
    """Makes the stub classes that replace refused ones during one load. A stub only records its arguments."""

    def __init__(self, scan: PickleScan, names: list[str]) -> None:
        self._scan = scan
        self._by_name = {name: self._make_stub(name) for name in names}
        self._names = {id(stub): name for name, stub in self._by_name.items() if stub is not torch.Tensor}
        self._containers: dict[int, Placeholder] = {}

    def safe_globals(self) -> list[Any]:
        """What to allow during the load. The loader sets state only on instances of a class that is allowed."""
        return [Placeholder, *((stub, name) for name, stub in self._by_name.items())]

    def placeholder_for(self, value: Any) -> Placeholder | None:
        """The placeholder that corresponds to a loaded value, if any."""
        if id(value) in self._names:
            return Placeholder(self._names[id(value)])
        return value if isinstance(value, Placeholder) else self._containers.get(id(value))

    def _make_stub(self, name: str) -> Callable[..., Any]:
        if name in self._scan.tensor_classes:
            return torch.Tensor
        return type("Stub", (), {"__new__": lambda _, *args: self._record(name, args)})

    def _record(self, name: str, args: tuple[Any, ...]) -> Any:
        if name == "builtins.getattr" and len(args) == 2:
            # A nested class is pickled as an attribute of the outer one, and may be instantiated next.
            inner = f"{self._names.get(id(args[0]))}.{args[1]}"
            if inner in self._by_name:
                return self._by_name[inner]
        if name not in self._scan.dict_classes and name not in self._scan.list_classes:
            return Placeholder(name, args)
        # Torch's safe loader adds items only to built-in containers, not to their subclasses.
        items: Any = OrderedDict() if name in self._scan.dict_classes else []
        self._containers[id(items)] = Placeholder(name, args, getattr(items, "__dict__", None), items)
        return items


def contents(value: Any) -> Any:
    """What a dict or list subclass held; any other value as it is."""
    return value.items if isinstance(value, Placeholder) and value.items is not None else value


def first_placeholder(root: Any, name: str) -> tuple[str, Placeholder] | None:
    """The path to a placeholder anywhere in `root`, and that placeholder."""
    pending, seen = [(name, root)], {}
    while pending:
        path, value = pending.pop()
        if isinstance(value, Placeholder):
            return path, value
        if id(value) not in seen:
            seen[id(value)] = value
            pending += [(path + suffix, child) for suffix, child in tree.children(value) or ()]
            if isinstance(value, Mapping):
                pending += [(path, key) for key in value]
            if isinstance(value, (OrderedDict, torch.Tensor)):
                pending += [(f"{path}.{key}", child) for key, child in vars(value).items()]
    return None
