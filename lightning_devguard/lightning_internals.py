"""Every private Lightning name that the guard relies on. `tests/test_lightning_internals.py` pins each one.

Nothing here imports Lightning: the functions serve `lightning.pytorch` and `pytorch_lightning` alike.
"""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

NAMESPACES = ("lightning.pytorch", "pytorch_lightning")
_ABSENT = object()


def namespace_of(instance: object) -> ModuleType:
    """The Lightning package that a Trainer, module or DataModule derives from."""
    homes = [cls.__module__ for cls in type(instance).__mro__]
    return importlib.import_module(next((n for n in NAMESPACES for h in homes if h.startswith(f"{n}.")), NAMESPACES[0]))


@contextlib.contextmanager
def patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute in `owner`'s own namespace, and leave that namespace as it was."""
    before = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if before is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, before)


def _in_turn(*actions: Callable[[], None]) -> None:
    for action in actions:
        action()


def after_each_epoch(trainer: "Trainer", action: Callable[[], None]) -> contextlib.AbstractContextManager[None]:
    """Run `action` once every hook and scheduler has seen an epoch end, with `current_epoch` still that epoch.

    No callback hook is that late: plateau schedulers step after the last one, and by the next one the following
    epoch has begun.
    """
    progress = trainer.fit_loop.epoch_progress
    return patched(progress, "increment_completed", functools.partial(_in_turn, action, progress.increment_completed))


def logger_step(trainer: "Trainer") -> int:
    """The step under which Lightning logs now. It differs from `global_step` with several optimizers."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


@contextlib.contextmanager
def consolidated_checkpoints(trainer: "Trainer") -> Iterator[None]:
    """Make a sharding strategy gather one checkpoint on rank 0. It offers that choice only in its constructor."""
    with contextlib.ExitStack() as stack:
        for name, value in (("_save_distributed_checkpoint", False), ("_state_dict_type", "full")):
            if hasattr(trainer.strategy, name):
                stack.enter_context(patched(trainer.strategy, name, value))
        yield


@dataclass(frozen=True)
class Logged:
    """What `validation_step` has logged under one name so far: a number or a torchmetric, and over how much."""

    name: str
    value: Any
    weight: float


def logged_by_validation_step(trainer: "Trainer") -> list[Logged]:
    """This process's running values in the middle of a validation. Public metrics come only at its end, synced."""
    found = []
    results: Any = trainer._results
    for result in results.values():
        meta = result.meta
        if meta.fx != "validation_step" or result.has_reset or (trainer.world_size > 1 and not meta.on_epoch):
            continue
        name, value, weight = meta.name, result.value, 0.0
        if meta.add_dataloader_idx and meta.dataloader_idx is not None:
            name += f"/dataloader_idx_{meta.dataloader_idx}"
        if result.is_tensor and meta.on_epoch and meta.is_mean_reduction:
            weight = float(result.cumulated_batch_size)
            value = value / result.cumulated_batch_size
        found.append(Logged(name, value, weight))
    return found


def set_progress(trainer: "Trainer", epoch: int, step: int) -> None:
    """Make a fresh Trainer report this `current_epoch` and `global_step`, which have no setters."""
    trainer.fit_loop.epoch_progress.current.processed = trainer.fit_loop.epoch_progress.current.completed = epoch
    trainer.fit_loop.epoch_loop.automatic_optimization.optim_progress.optimizer.step.total.completed = step
    trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress.total.completed = step


# What Lightning keeps on a module about the present run. It says nothing about what the module computes.
RUN_ATTRIBUTES = frozenset(
    {"_trainer", "_fabric", "_fabric_optimizers", "_current_fx_name", "_metric_attributes", "_param_requires_grad_state"}
    | {"_compiler_ctx", "_device", "_dtype", "_device_mesh", "_example_input_array", "_strict_loading"}
    | {"_hparams_initial", "_hparams_name", "_log_hyperparams", "_automatic_optimization"}
)
HPARAMS_ATTRIBUTE = "_hparams"


def has_compiled_steps(module: object) -> bool:
    """Whether the module came through `torch.compile`, so that Lightning runs its steps as compiled functions."""
    return getattr(module, "_compiler_ctx", None) is not None


def forget_run(module: object) -> None:
    """Clear what a copied LightningModule remembers of the original's run; it would refuse to log a torchmetric."""
    state = vars(module)
    state.update({name: None for name in ("_metric_attributes", "_compiler_ctx", "_current_fx_name") if name in state})
