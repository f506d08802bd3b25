"""Copies of a model that can be run and thrown away."""

import contextlib
import copy
import io
import logging
import math
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from lightning_devguard.compat.lightning import RUN_ATTRIBUTES, forget_run
from lightning_devguard.compat.torch import BUFFERS, CHILDREN, FORWARD_HOOKS, PARAMETERS
from lightning_devguard.parity.record.pickling import NullObject, is_run_machinery
from lightning_devguard.parity.record.state_copies import SHARED_BYTES
from lightning_devguard.state import tree
from lightning_devguard.state.modules import is_torch_code, own_state, unwrap_module, upcast
from lightning_devguard.state.rng import GENERATORS, new_generator
from lightning_devguard.state.shared_variables import shared_variables
from lightning_devguard.state.unsaved import is_immutable

_NEVER_COPIED = (
    bytes,
    torch.dtype,
    torch.device,
    Dataset,
    DataLoader,
    torch.optim.Optimizer,
    types.ModuleType,
    np.memmap,
    logging.Logger,
)
_MOST_VALUES = 50_000


def _is_dataset(value: Any) -> bool:
    """Whether a shared variable is too large to be a model's own state."""
    contents = tree.walk(value, "")
    arrays = [leaf for _, leaf in contents.leaves if isinstance(leaf, (Tensor, np.ndarray))]
    return bool(contents.skipped) or sum(getattr(array, "nbytes", 0) for array in arrays) > SHARED_BYTES


class _Copier:
    """Copies the attributes of a module tree. `memo` maps each module's id to the module that will hold its copy."""

    def __init__(
        self, model: nn.Module, memo: dict[int, Any], dtype: torch.dtype | None, seed: int, share_above: float
    ) -> None:
        self.memo = memo
        self._dtype = dtype
        self._seed = seed
        self._share_above = share_above
        self._originals: list[Tensor] = []  # an id means nothing once its object is gone
        for module in _python_modules(model):
            for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
                self._tensor(tensor)
            # A handle that removes its hook, as a lazy layer's does, must find the copy of its table.
            self.memo |= {id(table): copy.copy(table) for table in _hook_tables(module)}

    def _tensor(self, tensor: Tensor) -> None:
        """Copy it here, since `deepcopy` refuses a tensor that has a gradient function."""
        if id(tensor) in self.memo or nn.parameter.is_lazy(tensor):
            return
        self._originals.append(tensor)
        data = tensor.detach()
        wide = data if self._dtype is None else upcast(data, self._dtype)
        is_shared = isinstance(tensor, nn.Parameter) and tensor.numel() > self._share_above
        data = wide if wide is not data or is_shared else data.clone()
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
        if is_immutable(value) or isinstance(value, _NEVER_COPIED):
            return value
        if isinstance(value, (dict, list, set)) and not value:
            return self.memo.setdefault(id(value), copy.copy(value))
        if isinstance(value, GENERATORS):
            return new_generator(value, self._seed)
        if isinstance(value, types.FunctionType):
            return self._rebound(value)
        if isinstance(value, io.TextIOWrapper) or is_run_machinery(value):
            return NullObject()
        return self._deep(value)

    def _deep(self, value: Any) -> Any:
        contents = tree.walk(value, "", budget=_MOST_VALUES)
        known = len(self.memo)
        if contents.skipped:
            return copy.copy(value)
        for _, leaf in contents.leaves:
            for part in (*leaf.parameters(), *leaf.buffers()) if isinstance(leaf, nn.Module) else (leaf,):
                if isinstance(part, Tensor):
                    self._tensor(part)
                elif isinstance(part, GENERATORS):
                    self.memo.setdefault(id(part), new_generator(part, self._seed))
        try:
            return copy.deepcopy(value, self.memo)
        except Exception:  # a lock, a connection or another resource
            while len(self.memo) > known:
                self.memo.popitem()
            return NullObject()

    def state(self, module: nn.Module) -> dict[str, Any]:
        state = {}
        for name, value in own_state(module).items():
            if name in RUN_ATTRIBUTES:
                state[name] = value
            elif name in (PARAMETERS, BUFFERS, CHILDREN):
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

    def replace_shared_variables(self, model: nn.Module, stack: contextlib.ExitStack) -> None:
        """Put copies in place of the class variables, globals and closures that the model's code may change."""
        for variable in shared_variables(model.modules()):
            if not _is_dataset(original := variable.get()):
                stack.callback(variable.set, original)
                variable.set(self.value(original))


def _hook_tables(module: nn.Module) -> list[dict[Any, Any]]:
    return [v for name, v in vars(module).items() if name.startswith("_") and "_hooks" in name and isinstance(v, dict)]


def _python_modules(model: nn.Module) -> list[nn.Module]:
    """A scripted module keeps its state in C++, and only `deepcopy` can copy it."""
    return [module for module in model.modules() if not isinstance(module, torch.jit.ScriptModule)]


class _QuietTrainer:
    """Answers a clone's questions about the run, and keeps it away from the run's loggers."""

    logger = NullObject()
    loggers = ()

    def __init__(self, trainer: Any) -> None:
        self._real = trainer

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_real"], name)


def _clone_state(copier: _Copier, module: nn.Module) -> dict[str, Any]:
    state = copier.state(module)
    for table in (state[name] for name in FORWARD_HOOKS):
        for key in [key for key, hook in table.items() if not is_torch_code(hook)]:
            del table[key]
    copier.rebind_hooks(module)
    if trainers := {name: state[name] for name in RUN_ATTRIBUTES if hasattr(state.get(name), "fit_loop")}:
        state |= {name: _QuietTrainer(trainer) for name, trainer in trainers.items()}
        state |= dict.fromkeys(("log", "log_dict", "print"), NullObject())
    return state


def _empty(clone: nn.Module) -> None:
    vars(clone).update(dict.fromkeys(vars(clone), NullObject()))


@contextlib.contextmanager
def temporary_clone(model: nn.Module, dtype: torch.dtype | None = None, seed: int = 0) -> Iterator[nn.Module]:
    """A model that computes what `model` does, at least as wide as `dtype`, and whose calls leave `model` alone.

    It is not compiled, logs nothing, and runs none of the user's forward hooks. It is emptied afterwards, because in a
    reference cycle it would keep its device memory until the garbage collector runs.
    """
    originals = [module for module in _python_modules(model) if unwrap_module(module) is module]
    clones = [object.__new__(type(module)) for module in originals]
    memo: dict[int, Any] = dict(zip(map(id, originals), clones, strict=True))
    for module in _python_modules(model):  # a wrapper, as from torch.compile, gives way to what it wraps
        if id(unwrap_module(module)) in memo:
            memo[id(module)] = memo[id(unwrap_module(module))]
    with contextlib.ExitStack() as stack:
        for clone in clones:
            stack.callback(_empty, clone)
        copier = _Copier(model, memo, dtype, seed, math.inf)
        for module, clone in zip(originals, clones, strict=True):
            vars(clone).update(_clone_state(copier, module))
            forget_run(clone)
        copier.replace_shared_variables(model, stack)
        yield copier.value(model)


@contextlib.contextmanager
def restore_module_on_exit(model: nn.Module, seed: int = 0, *, share_above: float = math.inf) -> Iterator[None]:
    """Let `model` itself work on a copy of its state, so that hooks and closures still find it.

    The copy of a parameter with more than `share_above` elements shares its memory, so a write to it is not undone.
    """
    modules = _python_modules(model)
    copier = _Copier(model, {id(module): module for module in model.modules()}, None, seed, share_above)
    copies = [copier.state(module) for module in modules]
    with contextlib.ExitStack() as stack:
        for module in modules:
            copier.rebind_hooks(module)
            stack.callback(_restore, module, type(module), dict(vars(module)))
        copier.replace_shared_variables(model, stack)
        for module, state in zip(modules, copies, strict=True):
            vars(module).update(state)
        yield


def _restore(module: nn.Module, cls: type[nn.Module], state: dict[str, Any]) -> None:
    module.__class__ = cls  # a lazy layer changes its class at its first call
    vars(module).clear()
    vars(module).update(state)
