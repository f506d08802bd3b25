"""The RNG state of one process as plain data: the global generators, and those that the user's objects own."""

import ctypes
import functools
import json
import random
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from lightning_devguard.compat.loops import fit_loaders
from lightning_devguard.files.keys import COMPILED
from lightning_devguard.state.rng import GENERATORS
from lightning_devguard.state.shared_variables import shared_variables
from lightning_devguard.state.tree import map_plain

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

# The two modules have the same methods as a `random.Random` and a `np.random.RandomState`.
GLOBAL_GENERATORS = {"python": random, "numpy": np.random, "torch cpu": torch.default_generator}
# Deep enough for `dataloader.dataset.dataset.transform.transforms[0].rng`. Longer containers hold data, so skip them.
_MAX_DEPTH = 8
_MAX_ITEMS = 64
_MAX_VALUES = 2_000
_SCALARS = frozenset({bool, int, float, str, type(None)})
# A module's own tables, and a DataLoader's live iterator, which holds no generator that the DataLoader lacks.
_BOOKKEEPING = frozenset({*vars(torch.nn.Module()), "_iterator"})
# Samplers and datasets make a generator from these for each pass. Lightning's own sampler takes the script's seed.
_SEED_NAMES = ("seed", "_seed", "epoch", "_epoch")


@dataclass(frozen=True)
class _Seed:
    """An integer attribute from which a sampler or dataset derives its order. It is treated as a generator."""

    attributes: dict[str, Any] = field(compare=False)
    name: str
    owner_id: int


def attributes_of(node: Any) -> dict[str, Any]:
    """The live `vars` of an ordinary object, and an empty dict for anything else."""
    if not type(node).__dictoffset__ or issubclass(type(node), (type, ModuleType, torch.Tensor)):
        return {}
    try:
        return vars(node)
    except TypeError:  # some native types, such as asyncio's Future, hide their dict
        return {}


def _parts(node: Any) -> list[tuple[str, Any]]:
    """The non-scalar items or attributes of `node`, with their path suffixes.

    Unlike `tree.children`, this calls no method of the user's: a dataset that is a Mapping would load its data.
    """
    kind = type(node)
    if kind in (list, tuple, dict) and len(node) <= _MAX_ITEMS:
        items = list(node.items() if kind is dict else enumerate(node))
        return [(f"[{k!r}]", v) for k, v in items if type(v) not in _SCALARS and isinstance(k, (str, int))]
    if kind in (MethodType, BuiltinMethodType):  # such as `rng.normal`
        return [(".__self__", node.__self__)] if _is_generator(node.__self__) else []
    if kind is functools.partial:
        return [(".func", node.func), (".args", node.args), (".keywords", node.keywords)]
    attributes = attributes_of(node).copy()
    return [(f".{k}", v) for k, v in attributes.items() if k not in _BOOKKEEPING and type(v) not in _SCALARS]


def objects_under(root: Any, name: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """`root` and what it holds, nearest first and by path. Ids in `seen` are left out, and those found are added."""
    queue, budget = deque([(name, root, 0)]), _MAX_VALUES
    while queue and (budget := budget - 1):
        path, node, depth = queue.popleft()
        yield path, node
        for suffix, part in _parts(node):
            if issubclass(type(part), GENERATORS):
                yield path + suffix, part
            elif id(part) not in seen and depth < _MAX_DEPTH:
                seen.add(id(part))
                queue.append((path + suffix, part, depth + 1))


def _generators_in_code(objects: list[Any]) -> dict[str, Any]:
    """Those that the user's methods and functions among `objects` name: globals, class variables and closures."""
    functions = {str(i): node for i, node in enumerate(objects) if type(node) is FunctionType}
    as_methods = type("functions", (), functions)()  # `shared_variables` starts from classes
    found: dict[str, Any] = {}
    for variable in shared_variables([*objects, as_methods]):
        if _is_generator(value := variable.get()):
            found[f"{variable.place} {variable.name}#{len(found)} {_kind(value)}"] = value
    return found


def _is_generator(value: Any) -> bool:
    return issubclass(type(value), GENERATORS) and not isinstance(value, random.SystemRandom)


def generators_under(
    roots: Mapping[str, Any], skipped: Iterable[int] = (), seeded: Container[str] = ()
) -> dict[str, Any]:
    """The generators that `roots` hold or name, by path and kind. Objects whose id is `skipped` are not searched.

    Under the `seeded` roots, integers named `seed` or `epoch` count too.
    """
    # Each root is searched under its own name only.
    seen, found, objects = {*skipped, *map(id, roots.values())}, {}, []
    for name, root in roots.items():
        for path, node in objects_under(root, name, seen):
            objects.append(node)
            if _is_generator(node):
                found[f"{path} {_kind(node)}"] = node
            elif name in seeded and (attributes := attributes_of(node)):
                names = (key for key in _SEED_NAMES if type(attributes.get(key)) is int)
                found |= {f"{path}.{key}": _Seed(attributes, key, id(node)) for key in names}
    return found | _generators_in_code(objects)


def named_loaders(trainer: "Trainer") -> dict[str, Any]:
    return {f"{hook}[{i}]": item for hook, found in fit_loaders(trainer).items() for i, item in enumerate(found)}


def named_callbacks(trainer: "Trainer") -> dict[str, Any]:
    """Every callback but the guard, under its class and its number among those of that class."""
    found: dict[str, Any] = {}
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if not callback.setup.__module__.startswith("lightning_devguard."):
            name = f"{type(callback).__name__}#"
            found[f"{name}{sum(key.startswith(name) for key in found)}"] = callback
    return found


def find_generators(trainer: "Trainer") -> dict[str, Any]:
    """The host's global generators by kind, and by path and kind those of loaders, DataModule, model and callbacks."""
    dataloaders = named_loaders(trainer)
    roots = dataloaders | {"datamodule": getattr(trainer, "datamodule", None)} | named_callbacks(trainer)
    modules = dict(trainer.lightning_module.named_modules(prefix="model"))
    # A compiled module and its wrapper share a name, and the inner one comes later.
    roots |= {name.replace(f".{COMPILED}", ""): module for name, module in modules.items()}
    return GLOBAL_GENERATORS | generators_under(roots, [id(trainer)], seeded=dataloaders)


def _without_arrays(state: Any) -> Any:
    return map_plain(lambda value: value.tolist() if isinstance(value, (np.ndarray, np.generic)) else value, state)


def _to_text(state: torch.Tensor) -> str:
    return state.numpy().tobytes().hex()


def _from_text(text: str) -> torch.Tensor:
    return torch.frombuffer(bytearray.fromhex(text), dtype=torch.uint8)


def _kind(generator: Any) -> str:
    if isinstance(generator, torch.Generator):
        return f"torch {generator.device.type}"
    if isinstance(generator, np.random.Generator):
        return f"numpy {type(generator.bit_generator).__name__}"
    return "python" if isinstance(generator, random.Random) else "numpy"


def _state_of(generator: Any) -> Any:
    if isinstance(generator, _Seed):
        return generator.attributes[generator.name]
    if isinstance(generator, torch.Generator):
        return _to_text(generator.get_state())
    if isinstance(generator, np.random.Generator):
        return _without_arrays(generator.bit_generator.state)
    if generator is np.random or isinstance(generator, np.random.RandomState):
        return _without_arrays(generator.get_state(legacy=False))
    return generator.getstate()


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, _Seed):
        generator.attributes[generator.name] = state
    elif isinstance(generator, torch.Generator):
        generator.set_state(_from_text(state))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif generator is np.random or isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        generator.setstate((state[0], tuple(state[1]), state[2]))


def state_as_text(generator: Any) -> str:
    """A state as one value, for where many are kept: a checkpoint is written and read value by value."""
    state = _state_of(generator)
    return state if isinstance(generator, torch.Generator) else json.dumps(state)


def set_state_from_text(generator: Any, text: str) -> None:
    _set_state(generator, text if isinstance(generator, torch.Generator) else json.loads(text))


def _memory_reader(native: Any) -> Callable[[], bytes]:
    """Reads the fields of a native object, which the caller keeps alive. The reference count is left out."""
    header = object.__basicsize__
    return functools.partial(ctypes.string_at, id(native) + header, type(native).__basicsize__ - header)


def change_marker(generator: Any) -> Callable[[], Any]:
    """A function whose result changes with every draw from `generator`, and which is fast enough for every step.

    Asking Python for its state takes about 20 microseconds and NumPy 80, so their memory is compared instead.
    """
    if isinstance(generator, torch.Generator):
        return lambda: generator.get_state().numpy().tobytes()
    if isinstance(generator, (_Seed, np.random.Generator)):
        return lambda: _state_of(generator)
    # A module's functions are the methods of one hidden instance.
    owner = generator.random.__self__
    own = _memory_reader(owner)
    if isinstance(owner, random.Random):
        return lambda: (own(), owner.gauss_next)  # type: ignore[attr-defined]
    bits = owner._bit_generator  # only the global instance has a public way to it
    inner = _memory_reader(bits)
    return lambda: (own(), inner(), bits, owner)


def capture_rng_state(trainer: "Trainer", generators: Mapping[str, Any]) -> dict[str, Any]:
    """The state of every generator, keyed by its kind or by its path and kind. No random number is drawn."""
    states = {key: _state_of(generator) for key, generator in generators.items()}
    device = trainer.strategy.root_device
    if device.type != "cpu":
        states[f"torch {device.type}"] = _to_text(torch.get_device_module(device).get_rng_state(device))
    return states


def restore_rng_state(trainer: "Trainer", states: Mapping[str, Any]) -> None:
    """Restore each generator found in `states`. A device's state is used only on the same kind of device."""
    for key, generator in find_generators(trainer).items():
        if key in states:
            _set_state(generator, states[key])
    device = trainer.strategy.root_device
    if device.type != "cpu" and f"torch {device.type}" in states:
        torch.get_device_module(device).set_rng_state(_from_text(states[f"torch {device.type}"]), device)
