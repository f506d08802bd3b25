"""The user's objects in a fit, by the paths under which checkpoints store their attributes and generators."""

import argparse
import contextlib
import dis
import functools
import operator
import types
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, Sampler

from lightning_devguard.compat.fsdp import flattened_parameters
from lightning_devguard.compat.lightning import (
    HPARAMS_ATTRIBUTE,
    RUN_ATTRIBUTES,
    has_flat_shards,
    is_hyperparameter_dict,
    lightning_package,
)
from lightning_devguard.compat.loops import TRAIN, fit_loaders, loader_source
from lightning_devguard.compat.torch import (
    BACKWARD_HOOKS,
    BUFFERS,
    CHILDREN,
    COMPILED_CALL,
    FORWARD_HOOKS,
    PARAMETERS,
    UNSAVED_BUFFERS,
)
from lightning_devguard.files.keys import COMPILED
from lightning_devguard.state import modules
from lightning_devguard.state.inventory import STATE_DICT, Inventory, Owner
from lightning_devguard.state.objects import BOOKKEEPING, SCALARS, attributes_of, generators_under, objects_under
from lightning_devguard.state.ownership import is_project_code, is_users, is_users_object
from lightning_devguard.state.rng import Generators
from lightning_devguard.state.tree import is_ignored

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

# A module has an attribute with this suffix for each of its parameters.
REQUIRES_GRAD = ".requires_grad"
_HOOKS = "<hooks>"
_NUMBERS_AND_SHAPES = SCALARS | {tuple}
_hook_tables = operator.itemgetter(*FORWARD_HOOKS, BACKWARD_HOOKS)
# Hooks change these in the course of a run, as GradientAccumulationScheduler does with the first.
_TRAINER_SETTINGS = ("accumulate_grad_batches", "gradient_clip_val", "check_val_every_n_epoch", "limit_val_batches")
_DATA = (Dataset, Sampler, DataLoader)
_HOLDERS = (list, tuple, dict, functools.partial, argparse.Namespace, types.SimpleNamespace)
# The hyperparameters are an object of their own, and a DataLoader notes its length when it is asked for it.
_NOT_STATE = (BOOKKEEPING - {"training"}) | RUN_ATTRIBUTES | {COMPILED_CALL, HPARAMS_ATTRIBUTE, "trainer"}
_NOT_STATE |= {"_IterableDataset_len_called"}


def named_loaders(trainer: "Trainer") -> dict[str, Any]:
    return {f"{hook}[{i}]": loader for hook, found in fit_loaders(trainer).items() for i, loader in enumerate(found)}


def _train_loaders(trainer: "Trainer") -> dict[str, Any]:
    return {name: loader for name, loader in named_loaders(trainer).items() if name.startswith(TRAIN)}


def named_callbacks(trainer: "Trainer") -> dict[str, Any]:
    """Every callback but the guard, under its class and its number among those of that class."""
    found: dict[str, Any] = {}
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if not any(cls.__module__ == "lightning_devguard.callback" for cls in type(callback).__mro__):
            name = f"{type(callback).__name__}#"
            found[f"{name}{sum(key.startswith(name) for key in found)}"] = callback
    return found


def _may_hold_generators(module: nn.Module) -> bool:
    """A quick test, since most layers are torch's own and hold only numbers and shapes."""
    state = vars(module)
    kinds = {type(state[name]) for name in state.keys() - BOOKKEEPING}
    return is_users_object(module) or not kinds <= _NUMBERS_AND_SHAPES


def held_generators(trainer: "Trainer") -> dict[str, Any]:
    """Those of the loaders, the DataModule, the callbacks and the model."""
    roots = named_loaders(trainer) | {"datamodule": getattr(trainer, "datamodule", None)} | named_callbacks(trainer)
    # A compiled module and its wrapper share a name, and the inner one comes later.
    for name, module in trainer.lightning_module.named_modules(prefix="model"):
        if _may_hold_generators(module):
            roots[name.replace(f".{COMPILED}", "")] = module
    return generators_under(roots, [trainer])


def all_generators(trainer: "Trainer") -> Generators:
    return Generators(held_generators(trainer), trainer.strategy.root_device)


def data_generators(trainer: "Trainer") -> Generators:
    """Those that the training loaders can draw from in this process."""
    return Generators(generators_under(_train_loaders(trainer), [trainer, trainer.lightning_module]))


def hook_generators(trainer: "Trainer", hook: str) -> Generators:
    """Those that a dataloader hook can draw from."""
    return Generators(generators_under({"owner": loader_source(trainer, hook)}, [trainer]))


@functools.cache
def _has_state_dict(cls: type) -> bool:
    return hasattr(cls, "state_dict") and hasattr(cls, "load_state_dict")


@functools.cache
def _assigned_by_lightning(cls: type) -> frozenset[str]:
    """The attributes that belong to Lightning in a subclass of one of its callbacks, such as a ModelCheckpoint's."""
    members = (member for base in cls.__mro__ if not is_users(base) for member in vars(base).values())
    functions = (getattr(member, "fset", member) for member in members)
    codes = (function.__code__ for function in functions if isinstance(function, types.FunctionType))
    return frozenset(op.argval for code in codes for op in dis.get_instructions(code) if op.opname == "STORE_ATTR")


def _users_hooks(state: Mapping[str, Any]) -> tuple[Any, ...]:
    """No file can hold them, so that a flag which says that they are registered must not return either."""
    tables = list(_hook_tables(state))
    for parameter in state[PARAMETERS].values():
        tables.append(getattr(parameter, BACKWARD_HOOKS, None))
    if not any(tables):
        return ()
    return tuple(hook for table in tables if table for hook in table.values() if is_users(hook))


def _module_values(module: nn.Module) -> dict[str, Any]:
    state = vars(module)
    if is_users_object(module):
        values = {name: value for name, value in state.items() if name not in _NOT_STATE}
    else:  # torch's other attributes are caches, such as the weight that pruning computes
        values = {name: state[name] for name in state.keys() - _NOT_STATE if type(state[name]) in SCALARS}
    for name, parameter in state[PARAMETERS].items():
        if parameter is not None:
            values[name + REQUIRES_GRAD] = parameter.requires_grad
    if hooks := _users_hooks(state):
        values[_HOOKS] = hooks
    for name in state[UNSAVED_BUFFERS]:
        values[name] = state[BUFFERS].get(name)
    for name, child in state[CHILDREN].items():
        values[name] = child if child is None else modules.unwrap_module(child)
    return values


def _values(node: Any, *, is_root: bool) -> Mapping[str, Any]:
    cls: Any = type(node)
    if _has_state_dict(cls) and not is_root and not issubclass(cls, _DATA):
        return {STATE_DICT: node.state_dict()}
    skipped = _NOT_STATE | _assigned_by_lightning(cls) if is_root and not issubclass(cls, _DATA) else _NOT_STATE
    return {name: value for name, value in attributes_of(node).items() if type(name) is str and name not in skipped}


def _may_hold_state(part: Any, home: type) -> bool:
    """Objects of other libraries stay closed unless they offer a state: a logger's run belongs to one process."""
    cls: Any = type(part)
    if issubclass(cls, (torch.Tensor, type)) or modules.is_torchmetric(part):
        return False
    if issubclass(cls, _HOLDERS) or is_hyperparameter_dict(cls) or _has_state_dict(cls):
        return True
    return is_project_code(cls, home)


def _owners(objects: Mapping[str, Any], roots: Mapping[str, Any]) -> dict[str, Owner]:
    found = {}
    closed: list[str] = []
    for path, node in objects.items():
        if path.startswith(tuple(closed)) or not (attributes_of(node) or path in roots):
            continue
        values = _values(node, is_root=path in roots)
        if STATE_DICT in values:
            closed.append(f"{path}.")
        found[path] = Owner(node, values)
    return found


def _without(owner: Owner, names: Container[str]) -> Owner:
    return Owner(owner.node, {name: value for name, value in owner.values.items() if name not in names})


def _is_ignored(path: str, globs: Iterable[str]) -> bool:
    return is_ignored(path, globs) or is_ignored(path.removeprefix("model."), globs)


def _without_ignored(owners: dict[str, Owner], globs: Iterable[str]) -> dict[str, Owner]:
    if not globs:
        return owners
    return {
        path: _without(owner, {name for name in owner.values if _is_ignored(f"{path}.{name}", globs)})
        for path, owner in owners.items()
    }


def _lightnings_objects(trainer: "Trainer") -> list[Any]:
    """Lightning restores these itself, or they belong to one process."""
    schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
    return [trainer, *trainer.optimizers, *schedulers, *trainer.loggers, *trainer.callbacks]  # type: ignore[attr-defined]


def _layer_owners(trainer: "Trainer", layers: Mapping[str, nn.Module]) -> dict[str, Owner]:
    owners = {path: Owner(layer, _module_values(layer)) for path, layer in layers.items()}
    if not has_flat_shards(trainer):
        return owners
    flattened = flattened_parameters(layers.values())
    return {path: _without(owner, flattened.get(id(owner.node), ())) for path, owner in owners.items()}


def _other_owners(trainer: "Trainer", layers: Mapping[str, nn.Module], tree: Iterable[nn.Module]) -> dict[str, Owner]:
    """The user's callbacks and the DataModule, and the objects that they or the user's `layers` hold.

    A module outside the `tree`, such as a callback's average of the weights, counts by its `state_dict`.
    """
    roots = {path: root for path, root in {**layers, **named_callbacks(trainer)}.items() if is_users_object(root)}
    if (datamodule := getattr(trainer, "datamodule", None)) is not None:
        roots["datamodule"] = datamodule
    wrapper = lightning_package(trainer).core.optimizer.LightningOptimizer
    home = type(trainer.lightning_module)

    def enters(part: Any) -> bool:
        return not issubclass(type(part), (*_DATA, wrapper)) and _may_hold_state(part, home)

    skipped = [*_lightnings_objects(trainer), *_train_loaders(trainer).values(), trainer.model, *tree]
    objects = objects_under(roots, skipped, enters)
    return _owners({path: node for path, node in objects.items() if path not in layers}, roots)


def model_owners(trainer: "Trainer", ignore: Iterable[str] = ()) -> dict[str, Owner]:
    """The module tree, the user's callbacks and the DataModule, with the objects that they hold."""
    tree = modules.named_layers(trainer.lightning_module)
    layers = {modules.join("model", path): layer for path, layer in tree if not modules.is_torchmetric(layer)}
    owners = _layer_owners(trainer, layers) | _other_owners(trainer, layers, (layer for _, layer in tree))
    settings = Owner(trainer, {name: getattr(trainer, name) for name in _TRAINER_SETTINGS})
    return _without_ignored(owners, ignore) | {"trainer": settings}


def data_owners(trainer: "Trainer", ignore: Iterable[str] = ()) -> dict[str, Owner]:
    """The training loaders, with their datasets, samplers and transforms."""
    model = trainer.lightning_module
    roots = _train_loaders(trainer)

    @functools.cache
    def layer_ids() -> set[int]:
        return set(map(id, model.modules()))

    def enters(part: Any) -> bool:
        if issubclass(type(part), nn.Module) and id(part) in layer_ids():
            return False
        is_transform = callable(part) and is_users_object(part)
        return issubclass(type(part), _DATA) or is_transform or _may_hold_state(part, type(model))

    skipped = [*_lightnings_objects(trainer), getattr(trainer, "datamodule", None)]
    return _without_ignored(_owners(objects_under(roots, skipped, enters), roots), ignore)


class Inventories:
    """The data has an inventory of its own, since its values at the start are needed before the first iterator."""

    def __init__(self, trainer: "Trainer", ignore: Iterable[str]) -> None:
        self._trainer = trainer
        self.model = Inventory(functools.partial(model_owners, trainer, ignore))
        self.data = Inventory(functools.partial(data_owners, trainer, ignore), of_data=True)

    @contextlib.contextmanager
    def ignoring_changes(self) -> Iterator[None]:
        """For a signal handler. If its flag were put back, the resumed job would stop again at once."""
        trainer = self._trainer
        roots = {"model": trainer.lightning_module, "datamodule": getattr(trainer, "datamodule", None)}
        # The signal may have come in the middle of a step, so no tensor is read and no `state_dict` is called.
        nodes = objects_under(roots | named_callbacks(trainer) | _train_loaders(trainer), [trainer]).values()
        before = [(node, dict(attributes_of(node))) for node in nodes]
        try:
            yield
        finally:
            for node, old in before:
                for name in [name for name, value in attributes_of(node).items() if old.get(name, old) is not value]:
                    self.model.leave_out(node, name)
                    self.data.leave_out(node, name)
