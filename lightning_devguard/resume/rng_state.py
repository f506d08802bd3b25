"""The RNG state of one process as plain data: the global generators, and those that the user's objects own."""

import random
from collections import deque
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from lightning_devguard.checkpoint.loading.keys import COMPILED
from lightning_devguard.compat.loops import fit_loaders
from lightning_devguard.state.rng import GENERATORS
from lightning_devguard.state.tree import map_plain

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

# The two modules have the same methods as a `random.Random` and a `np.random.RandomState`.
_GLOBAL = {"python": random, "numpy": np.random, "torch cpu": torch.default_generator}
# Deep enough for `dataloader.dataset.dataset.transform.transforms[0].rng`. Longer containers hold data, so skip them.
_MAX_DEPTH = 8
_MAX_ITEMS = 64
_MAX_VALUES = 2_000
_SCALARS = frozenset({bool, int, float, str, type(None)})
# A module's own tables, and a DataLoader's live iterator, which holds no generator that the DataLoader lacks.
_BOOKKEEPING = frozenset({*vars(torch.nn.Module()), "_iterator"})


def _parts(node: Any) -> list[tuple[str, Any]]:
    """The non-scalar items or attributes of `node`, with their path suffixes.

    Unlike `tree.children`, this calls no method of the user's: a dataset that is a Mapping would load its data.
    """
    kind = type(node)
    if kind in (list, tuple, dict) and len(node) <= _MAX_ITEMS:
        items = list(node.items() if kind is dict else enumerate(node))
        return [(f"[{k!r}]", v) for k, v in items if type(v) not in _SCALARS and isinstance(k, (str, int))]
    if not kind.__dictoffset__ or issubclass(kind, (type, ModuleType, torch.Tensor)):
        return []
    try:
        attributes = vars(node).copy()
    except TypeError:  # some native types, such as asyncio's Future, hide their dict
        return []
    return [(f".{k}", v) for k, v in attributes.items() if k not in _BOOKKEEPING and type(v) not in _SCALARS]


def _generators_under(root: Any, name: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    queue, budget = deque([(name, root, 0)]), _MAX_VALUES
    while queue and (budget := budget - 1):
        path, node, depth = queue.popleft()
        for suffix, part in _parts(node):
            if issubclass(type(part), GENERATORS):
                if not isinstance(part, random.SystemRandom):
                    yield path + suffix, part
            elif id(part) not in seen and depth < _MAX_DEPTH:
                seen.add(id(part))
                queue.append((path + suffix, part, depth + 1))


def _generators(trainer: "Trainer") -> dict[str, Any]:
    """The host's global generators by kind, and by path and kind those of loaders, DataModule, model and callbacks."""
    roots = {
        f"{hook}[{i}]": item for hook, dataloaders in fit_loaders(trainer).items() for i, item in enumerate(dataloaders)
    }
    roots["datamodule"] = getattr(trainer, "datamodule", None)
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if not callback.setup.__module__.startswith("lightning_devguard."):
            name = f"{type(callback).__name__}#"
            roots[f"{name}{sum(key.startswith(name) for key in roots)}"] = callback
    modules = dict(trainer.lightning_module.named_modules(prefix="model"))
    # A compiled module and its wrapper share a name, and the inner one comes later.
    roots |= {name.replace(f".{COMPILED}", ""): module for name, module in modules.items()}
    # Each root is searched under its own name only.
    seen = {id(trainer), *map(id, roots.values())}
    own = (found for name, root in roots.items() for found in _generators_under(root, name, seen))
    return _GLOBAL | {f"{path} {_kind(generator)}": generator for path, generator in own}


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
    if isinstance(generator, torch.Generator):
        return _to_text(generator.get_state())
    if isinstance(generator, np.random.Generator):
        return _without_arrays(generator.bit_generator.state)
    if generator is np.random or isinstance(generator, np.random.RandomState):
        return _without_arrays(generator.get_state(legacy=False))
    return generator.getstate()


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(_from_text(state))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif generator is np.random or isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        generator.setstate(state)


def capture_rng_state(trainer: "Trainer") -> dict[str, Any]:
    """The state of every generator, keyed by its kind or by its path and kind. No random number is drawn."""
    states = {key: _state_of(generator) for key, generator in _generators(trainer).items()}
    device = trainer.strategy.root_device
    if device.type != "cpu":
        states[f"torch {device.type}"] = _to_text(torch.get_device_module(device).get_rng_state(device))
    return states


def restore_rng_state(trainer: "Trainer", states: Mapping[str, Any]) -> None:
    """Restore each generator found in `states`. A device's state is used only on the same kind of device."""
    for key, generator in _generators(trainer).items():
        if key in states:
            _set_state(generator, states[key])
    device = trainer.strategy.root_device
    if device.type != "cpu" and f"torch {device.type}" in states:
        torch.get_device_module(device).set_rng_state(_from_text(states[f"torch {device.type}"]), device)
