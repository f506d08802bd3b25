"""Every private Lightning name that the guard relies on. `tests/test_compat.py` pins each one.

Nothing here imports Lightning: the functions serve `lightning.pytorch` and `pytorch_lightning` alike.
"""

import importlib
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer

NAMESPACES = ("lightning.pytorch", "pytorch_lightning")

# A checkpoint's entries for the hyperparameters of the module and the DataModule, and for their containers' classes.
HYPERPARAMETER_KEYS = ("hyper_parameters", "datamodule_hyper_parameters")
HYPERPARAMETER_TYPE_KEYS = ("hparams_type", "datamodule_hparams_type")
# LightningCLI adds these to the hyperparameters, and no constructor takes them.
CLI_INSTANTIATOR, CLI_CLASS_PATH = "_instantiator", "_class_path"
# WeightAveraging puts the average in "state_dict", and adds these.
TRAINED_WEIGHTS_KEY, AVERAGING_KEY = "current_model_state", "averaging_state"
# The file in a sharded folder that holds all but the weights and the optimizers.
SHARDED_REST = "meta.pt"


def lightning_package(instance: object) -> ModuleType:
    """The Lightning package that a Trainer, module or DataModule derives from."""
    homes = [cls.__module__ for cls in type(instance).__mro__]
    return importlib.import_module(next((n for n in NAMESPACES for h in homes if h.startswith(f"{n}.")), NAMESPACES[0]))


def lightning_home(cls: Any) -> str | None:
    """The Lightning package that a class derives from, if any. This imports nothing."""
    homes = [base.__module__ for base in getattr(cls, "__mro__", ()) if base.__name__ == "LightningModule"]
    return next((name for name in NAMESPACES for home in homes if home.startswith(f"{name}.")), None)


def loads_weights_only(trainer: "Trainer") -> bool:
    """Whether Lightning refuses the objects in a checkpoint by default, as it does from 2.6 on."""
    return "weights_only" in inspect.signature(lightning_package(trainer).Trainer.fit).parameters


def overrides(cls: Any, method: str) -> bool:
    """Whether a LightningModule's class has its own version of `method`."""
    return not getattr(cls, method).__module__.startswith(tuple(f"{name}.core." for name in NAMESPACES))


def evaluation_loop(trainer: "Trainer") -> Any:
    """The loop that runs a fit's validations, or that of a call to `validate` or `test`."""
    return (
        trainer._evaluation_loop if trainer.state.fn in ("validate", "test") else trainer.fit_loop.epoch_loop.val_loop
    )


def may_change_model(trainer: "Trainer", stage: str, classes: Iterable[Any]) -> bool:
    """Whether any code but the libraries' bookkeeping runs between an evaluation's start and its first step.

    `classes` are those of the model's layers.
    """
    starts = ("start", "epoch_start", "batch_start", "model_eval", "model_zero_grad")
    owners = [trainer.lightning_module, *trainer.callbacks]  # type: ignore[attr-defined]
    hooks = (getattr(owner, f"on_{stage}_{name}", None) for owner in owners for name in starts)
    homes = {getattr(hook, "__module__", "") for hook in hooks if hook is not None}
    idle = (f"{name}.{part}" for name in NAMESPACES for part in ("core.", "callbacks.callback", "callbacks.progress."))
    harmless = ("lightning_devguard.", "torch.nn.modules.", *idle)
    homes |= {getattr(cls, method).__module__ for cls in classes for method in ("train", "eval")}
    return not all(home.startswith(harmless) for home in homes)


def callbacks_run_between_steps(trainer: "Trainer") -> bool:
    """Whether a callback that is neither Lightning's nor the guard has a hook at an evaluation batch's start or end."""
    names = [f"on_{'test' if trainer.testing else 'validation'}_batch_{end}" for end in ("start", "end")]
    hooks = (getattr(callback, name, None) for callback in trainer.callbacks for name in names)  # type: ignore[attr-defined]
    return not all(
        str(getattr(hook, "__module__", "")).startswith(("lightning_devguard.", *NAMESPACES)) for hook in hooks
    )


def dataloader_index(trainer: "Trainer") -> int:
    """The index of the dataloader whose batch is being evaluated. A step is told it only if it asks for it."""
    return trainer._results.dataloader_idx or 0  # type: ignore[union-attr]


def is_last_epoch(trainer: "Trainer") -> bool:
    """Whether the fit ends with the epoch that has just been trained. `fit_loop.done` prints, and changes counters."""
    out_of_epochs = 0 <= (trainer.max_epochs or 0) <= trainer.current_epoch + 1
    out_of_steps = 0 <= trainer.max_steps <= trainer.global_step
    return out_of_epochs or out_of_steps or (trainer.should_stop and trainer.fit_loop._can_stop_early)


def logger_step(trainer: "Trainer") -> int:
    """The step under which Lightning logs now. It differs from `global_step` with several optimizers."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


@dataclass(frozen=True)
class Logged:
    """What a step has logged under one name so far: a number or a torchmetric, and a mean's count."""

    name: str
    value: Any
    count: float
    on_epoch: bool


def _logged_name(meta: Any, name: str) -> str:
    has_index = meta.add_dataloader_idx and meta.dataloader_idx is not None
    return f"{name}/dataloader_idx_{meta.dataloader_idx}" if has_index else name


def logged_by_steps(trainer: "Trainer") -> list[Logged]:
    """This process's running values in the middle of an evaluation. Public metrics come only at its end, synced."""
    found = []
    results: Any = trainer._results
    for result in results.values():
        meta = result.meta
        hook = meta.fx.partition(".")[0]  # With several loaders, the loader's index follows.
        if not hook.endswith("_step") or result.has_reset or (trainer.world_size > 1 and not meta.on_epoch):
            continue
        value, count = result.value, 0.0
        if result.is_tensor and meta.on_epoch and meta.is_mean_reduction:
            count = float(result.cumulated_batch_size)
            value = value / result.cumulated_batch_size
        found.append(Logged(_logged_name(meta, meta.name), value, count, meta.on_epoch))
    return found


def logged_by_evaluation(trainer: "Trainer") -> dict[str, tuple[str, Any]]:
    """The hook behind each name that only evaluation logs, and its latest value. This computes and syncs nothing."""
    training = {result.meta.name for result in trainer.fit_loop.epoch_loop._results.values()}
    values, found = trainer._logger_connector._callback_metrics, {}
    for meta in (result.meta for result in evaluation_loop(trainer)._results.values()):
        for name in {meta.name, meta.forked_name(on_step=False)} if meta.name not in training else ():
            found[_logged_name(meta, name)] = meta.fx.partition(".")[0], values.get(_logged_name(meta, name))
    return found


def is_last_evaluation_batch(trainer: "Trainer") -> bool:
    """`trainer.is_last_batch` is about training, and an unsized loader has no count to go by."""
    return evaluation_loop(trainer).batch_progress.is_last_batch


def batch_in_frames(frames: Sequence[tuple[str, Mapping[str, Any]]]) -> tuple[Any, int]:
    """The running batch, if any, and its loader's index, from each frame's module name and variables, outermost first.

    `on_exception` gets no batch, and keeping each one for it would hold its device memory.
    """
    for module, variables in reversed(frames):
        if "lightning" in module and ".loops." in module and "batch" in variables:
            return variables["batch"], variables.get("dataloader_idx", 0)
    return None, 0


def is_batch_transfer(module: str) -> bool:
    """Whether frames of this module take a batch apart to move or cast it. Their errors do not name the container."""
    return module.startswith("lightning_utilities")


def set_progress(trainer: "Trainer", epoch: int, step: int) -> None:
    """Make a fresh Trainer report this `current_epoch` and `global_step`, which have no setters."""
    epochs: Any = trainer.fit_loop.epoch_progress.current
    epochs.processed = epochs.completed = epoch
    trainer.fit_loop.epoch_loop.automatic_optimization.optim_progress.optimizer.step.total.completed = step
    trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress.total.completed = step


# What Lightning keeps on a module about the present run. It says nothing about what the module computes.
RUN_ATTRIBUTES = frozenset(
    {
        "_trainer",
        "_fabric",
        "_fabric_optimizers",
        "_current_fx_name",
        "_metric_attributes",
        "_param_requires_grad_state",
    }
    | {"_compiler_ctx", "_device", "_dtype", "_device_mesh", "_example_input_array", "_strict_loading"}
    | {"_hparams_initial", "_hparams_name", "_log_hyperparams", "_automatic_optimization"}
)
HPARAMS_ATTRIBUTE = "_hparams"


def has_compiled_steps(attributes: Mapping[str, Any]) -> bool:
    """Whether the module with these `vars` came through `torch.compile`, so that its steps are compiled functions."""
    return attributes.get("_compiler_ctx") is not None


def without_run(attributes: dict[str, Any]) -> dict[str, Any]:
    """A LightningModule's `vars` without its Trainer, and without Lightning's deep copies of its arguments."""
    initial = attributes.get("_hparams_initial", {})
    plain = {name: value for name, value in initial.items() if isinstance(value, (int, float, str))}
    return attributes | {"_trainer": None} | ({"_hparams_initial": plain} if initial else {})


def forget_run(module: object) -> None:
    """Clear what a copied LightningModule remembers of the original's run; it would refuse to log a torchmetric."""
    state = vars(module)
    state.update({name: None for name in ("_metric_attributes", "_compiler_ctx", "_current_fx_name") if name in state})


_STEPS = {"train": "training_step", "val": "validation_step", "test": "test_step", "predict": "predict_step"}


def users_transfer_hooks(trainer: "Trainer") -> dict[str, Callable[..., Any]]:
    """The overridden hooks that can choose a batch's devices. As in Lightning, the DataModule's come first."""
    is_overridden = lightning_package(trainer).utilities.model_helpers.is_overridden
    return {
        hook: getattr(owner, hook)
        for owner in (trainer.lightning_module, getattr(trainer, "datamodule", None))
        for hook in ("transfer_batch_to_device", "on_after_batch_transfer")
        if is_overridden(hook, owner)
    }


def step_that_fetches(model: "LightningModule", stage: str) -> str | None:
    """The name of the stage's step if it takes `dataloader_iter`. Lightning then neither moves nor shows its batch."""
    step = _STEPS[stage]
    return step if "dataloader_iter" in inspect.signature(getattr(model, step)).parameters else None


def saves_shards(trainer: "Trainer") -> bool:
    """Whether the strategy writes a checkpoint as a folder with a part from each process."""
    strategy = trainer.strategy
    return (
        getattr(strategy, "_save_distributed_checkpoint", False)
        or getattr(strategy, "_state_dict_type", "") == "sharded"
    )


def has_flat_shards(trainer: "Trainer") -> bool:
    """Whether each rank's parameters are flat pieces of the whole ones, as under `FSDPStrategy`."""
    return isinstance(trainer.strategy, lightning_package(trainer).strategies.FSDPStrategy)


def shard_replicas(trainer: "Trainer") -> int:
    """How many ranks hold each of those pieces. It is more than one with `NO_SHARD` and the hybrid strategies."""
    root: Any = trainer.strategy.model
    if getattr(getattr(root, "sharding_strategy", None), "name", "") == "NO_SHARD":
        return trainer.world_size
    return max(1, trainer.world_size // getattr(root, "world_size", trainer.world_size))


def sharded_weights_key(trainer: "Trainer") -> str:
    """The key under which the strategy looks for the weights in a folder of shards."""
    return "model" if has_flat_shards(trainer) else "state_dict"


def is_sharded(trainer: "Trainer") -> bool:
    """Whether the strategy splits parameters over processes."""
    strategies = lightning_package(trainer).strategies
    sharding = (strategies.FSDPStrategy, strategies.ModelParallelStrategy, strategies.DeepSpeedStrategy)
    return isinstance(trainer.strategy, sharding)


def is_hyperparameter_dict(cls: type) -> bool:
    """Whether this is the class of `self.hparams`, a dict whose items are read and set as attributes."""
    return cls.__name__ == "AttributeDict" and issubclass(cls, dict)


def dump_checkpoint(trainer: "Trainer") -> dict[str, Any]:
    """What `trainer.save_checkpoint` would write. That method also writes it, and the user may have overridden it."""
    return trainer._checkpoint_connector.dump_checkpoint(False)
