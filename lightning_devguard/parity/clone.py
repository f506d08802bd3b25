"""Copies of a model's state that can be run and thrown away."""

import contextlib
import copy
import random
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from lightning_devguard.compat.lightning import RUN_ATTRIBUTES, forget_run
from lightning_devguard.parity.serialization import NullObject
from lightning_devguard.state import tree
from lightning_devguard.state.modules import own_state, unwrapped, widen

_CHEAP_BYTES = 64 << 20
_IMMUTABLE = (bool, int, float, str, bytes, type(None), torch.dtype, torch.device)
_SHARED = (Dataset, DataLoader, torch.optim.Optimizer, types.ModuleType)
GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
# Torch offers no public list of a module's hooks.
FORWARD_HOOKS = ("_forward_pre_hooks", "_forward_hooks")


def is_torch_code(value: Any) -> bool:
    return str(getattr(value, "__module__", "")).startswith("torch.")


def _nbytes(value: Any) -> int:
    if isinstance(value, Tensor):
        return 0 if nn.parameter.is_lazy(value) else value.numel() * value.element_size()
    return value.nbytes if isinstance(value, np.ndarray) else 0


def _reseeded(generator: Any, seed: int) -> Any:
    if isinstance(generator, torch.Generator):
        return torch.Generator(generator.device).manual_seed(seed)
    return np.random.default_rng(seed) if isinstance(generator, np.random.Generator) else type(generator)(seed)


class _Copier:
    """Copies the attributes of a module tree. `memo` maps each module's id to the module that will hold its copy."""

    def __init__(self, model: nn.Module, memo: dict[int, Any], dtype: torch.dtype | None, seed: int) -> None:
        self.memo, self.dtype, self.seed = memo, dtype, seed
        self._originals: list[Tensor] = []  # an id means nothing once its object is gone
        small = sum(map(_nbytes, model.parameters())) <= _CHEAP_BYTES
        for module in model.modules():
            # Of torch's own layers, only an embedding with `max_norm` writes to its parameters in `forward`.
            share = not small and is_torch_code(type(module)) and getattr(module, "max_norm", None) is None
            for parameter in module.parameters(recurse=False):
                self._tensor(parameter, share=share)
            for buffer in module.buffers(recurse=False):
                self._tensor(buffer)
            # A handle that removes its hook, as a lazy layer's does, must find the copy of its table.
            self.memo |= {id(table): copy.copy(table) for table in _hook_tables(module)}

    def _tensor(self, tensor: Tensor, *, share: bool = False) -> None:
        if id(tensor) in self.memo or nn.parameter.is_lazy(tensor):
            return
        self._originals.append(tensor)
        data = tensor.detach()
        wide = data if self.dtype is None else widen(data, self.dtype)
        data = data.clone() if wide is data and not share else wide
        self.memo[id(tensor)] = nn.Parameter(data, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else data

    def _rebound(self, function: types.FunctionType) -> types.FunctionType:
        """A closure over the original's parts would read and write them, so point it at the copies."""
        cells = []
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):
                if id(getattr(cell.cell_contents, "__self__", cell.cell_contents)) in self.memo:
                    cell = types.CellType(self.value(cell.cell_contents))
            cells.append(cell)
        made = types.FunctionType(function.__code__, function.__globals__, None, function.__defaults__, tuple(cells))
        made.__kwdefaults__ = function.__kwdefaults__
        vars(made).update(vars(function))
        return made

    def value(self, value: Any) -> Any:
        if id(value) in self.memo:
            return self.memo[id(value)]
        if isinstance(value, (*_IMMUTABLE, *_SHARED)):
            return value
        if isinstance(value, (dict, list, set)) and not value:
            return self.memo.setdefault(id(value), copy.copy(value))
        if isinstance(value, GENERATORS):
            return _reseeded(value, self.seed)
        if isinstance(value, types.FunctionType):
            return self._rebound(value)
        found = tree.walk(value, "", budget=50_000)
        if not isinstance(value, Tensor) and (found.skipped or sum(_nbytes(v) for _, v in found.leaves) > _CHEAP_BYTES):
            return copy.copy(value)
        known = len(self.memo)
        try:
            for _, leaf in found.leaves:
                for tensor in (*leaf.parameters(), *leaf.buffers()) if isinstance(leaf, nn.Module) else (leaf,):
                    if isinstance(tensor, Tensor):
                        self._tensor(tensor)
            return copy.deepcopy(value, self.memo)
        except Exception:
            while len(self.memo) > known:
                self.memo.popitem()
            return NullObject()

    def state(self, module: nn.Module) -> dict[str, Any]:
        state = {}
        for name, value in own_state(module).items():
            if name in RUN_ATTRIBUTES:
                state[name] = value
            elif name in ("_parameters", "_buffers", "_modules"):
                state[name] = {key: self.value(item) for key, item in value.items()}
            else:
                state[name] = self.value(value)
        return state

    def rebind_hooks(self, module: nn.Module) -> None:
        """Call this last: a hook that fills an attribute must fill that attribute's copy."""
        for table in (self.memo[id(vars(module)[name])] for name in FORWARD_HOOKS):
            for key, hook in table.items():
                if id(getattr(hook, "__self__", hook)) in self.memo or isinstance(hook, types.FunctionType):
                    table[key] = self.value(hook)


def _hook_tables(module: nn.Module) -> list[dict[Any, Any]]:
    return [v for name, v in vars(module).items() if name.startswith("_") and "_hooks" in name and isinstance(v, dict)]


def _python_modules(model: nn.Module) -> list[nn.Module]:
    """A scripted module keeps its state in C++, and only `deepcopy` can copy it."""
    return [module for module in model.modules() if not isinstance(module, torch.jit.ScriptModule)]


class _QuietTrainer:
    """Answers a twin's questions about the run, and keeps it away from the run's loggers."""

    logger = NullObject()
    loggers = ()

    def __init__(self, trainer: Any) -> None:
        self._real = trainer

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_real"], name)


def twin(model: nn.Module, dtype: torch.dtype | None = None, seed: int = 0) -> nn.Module:
    """A model that computes what `model` does, at least as wide as `dtype`, and whose calls leave `model` alone.

    Large parameters are shared. The twin is not compiled, logs nothing, and runs none of the user's forward hooks.
    """
    originals = [module for module in _python_modules(model) if unwrapped(module) is module]
    memo: dict[int, Any] = {id(module): object.__new__(type(module)) for module in originals}
    memo |= {id(m): memo[id(unwrapped(m))] for m in model.modules() if id(unwrapped(m)) in memo}
    trainers = {id(t): t for module in originals for t in attached_trainers(module)}
    memo |= {key: _QuietTrainer(trainer) for key, trainer in trainers.items()}
    copier = _Copier(model, memo, dtype, seed)
    for module in originals:
        state = copier.state(module)
        state |= {name: memo[id(value)] for name, value in state.items() if id(value) in trainers}
        for table in (state[name] for name in FORWARD_HOOKS):
            for key in [key for key, hook in table.items() if not is_torch_code(hook)]:
                del table[key]
        copier.rebind_hooks(module)
        if attached_trainers(module):
            state |= dict.fromkeys(("log", "log_dict", "print"), NullObject())
        vars(memo[id(module)]).update(state)
        forget_run(memo[id(module)])
    return copier.value(model)


@contextlib.contextmanager
def temporary_clone(model: nn.Module, dtype: torch.dtype | None = None, seed: int = 0) -> Iterator[nn.Module]:
    """A twin that is emptied afterwards. One in a reference cycle would keep its device memory for many epochs."""
    modules = _python_modules(made := twin(model, dtype, seed))
    try:
        yield made
    finally:
        for module in modules:
            vars(module).update(dict.fromkeys(vars(module), NullObject()))


def attached_trainers(module: nn.Module) -> list[Any]:
    return [value for name, value in vars(module).items() if name in RUN_ATTRIBUTES and hasattr(value, "fit_loop")]


@contextlib.contextmanager
def restore_module_on_exit(model: nn.Module, seed: int = 0) -> Iterator[None]:
    """Let `model` itself work on a copy of its state, so that hooks and closures still find it."""
    modules = _python_modules(model)
    copier = _Copier(model, {id(module): module for module in model.modules()}, None, seed)
    before = [(type(module), dict(vars(module))) for module in modules]
    copies = [copier.state(module) for module in modules]
    for module in modules:
        copier.rebind_hooks(module)
    try:
        for module, state in zip(modules, copies, strict=True):
            vars(module).update(state)
        yield
    finally:
        for module, (cls, state) in zip(modules, before, strict=True):
            module.__class__ = cls  # a lazy layer changes its class at its first call
            vars(module).clear()
            vars(module).update(state)
