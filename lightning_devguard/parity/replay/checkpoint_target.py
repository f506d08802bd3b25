"""Run the reloaded model's validation start hooks and steps on the recorded batches."""

import contextlib
import functools
import importlib
import math
import time
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_devguard.compat import lightning as internals
from lightning_devguard.compat.patching import patched, wrap_method
from lightning_devguard.compat.torch import CALL_WITH_HOOKS, holds_no_values
from lightning_devguard.parity.record.eval_record import EvalRecord, StepCollector
from lightning_devguard.parity.record.intercept import CallWatcher, OutputHook, every_output
from lightning_devguard.parity.record.metric_values import MetricCopier, computed_values, logged_values
from lightning_devguard.parity.record.pickling import resolver
from lightning_devguard.parity.record.precision import EPS
from lightning_devguard.parity.record.reference import Reference, read_entry
from lightning_devguard.parity.replay.loading import ModelLoader
from lightning_devguard.parity.replay.target import Override, Replay, overridden
from lightning_devguard.state import modules
from lightning_devguard.state.checksums import WeightSnapshot
from lightning_devguard.state.rng import seed_host, set_rng_state
from lightning_devguard.state.unsaved import unsaved_state

# The batches were recorded after the transfer hooks, and the rest would build data or publish results.
_DATA_HOOKS = ("prepare_data", "setup", "teardown", "on_before_batch_transfer")
_END_HOOKS = [
    f"on_{stage}_{end}" for stage in ("validation", "test") for end in ("batch_end", "epoch_end", "end", "model_train")
]
_MODEL_HOOKS = (*_DATA_HOOKS, *_END_HOOKS, "configure_model", "configure_callbacks")
_VALIDATION_START_HOOKS = ("on_validation_start", "on_validation_epoch_start", "on_validation_batch_start")


def _call_forward(model: nn.Module, example: Any, batch_idx: int) -> None:
    """The step for `example_input_array`, which was recorded as positional and keyword arguments."""
    model(*example[0], **example[1])


class _StartHooksDone(Exception):
    pass


class _Batches:
    """A dataloader of the first `count` recorded batches. It has the live one's length, which a step may ask for."""

    def __init__(self, read: Callable[[int], Any], count: int, length: float) -> None:
        self._read, self._count, self._length = read, count, int(length) if math.isfinite(length) else count

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        return map(self._read, range(self._count))


def _with_default_hooks(stack: contextlib.ExitStack, owner: Any, base: type, names: Iterable[str]) -> None:
    for name in names:
        stack.enter_context(patched(owner, name, types.MethodType(getattr(base, name), owner)))


def _noting_autocast(replay: Replay) -> contextlib.AbstractContextManager[None]:
    """A region for a GPU does nothing here, and the live run's hooks miss one in which no layer is called."""
    real = torch.autocast.__init__

    def init(region: Any, device_type: str, dtype: Any = None, enabled: bool = True, *rest: Any, **more: Any) -> None:
        if enabled:
            replay.asks_for_eps = max(replay.asks_for_eps, EPS.get(dtype or torch.get_autocast_dtype(device_type), 0))
        real(region, device_type, dtype, enabled, *rest, **more)

    return patched(torch.autocast, "__init__", init)


class _Steps:
    """Runs and records the steps of one replay, as the training process's `Recording` did the live ones."""

    def __init__(self, target: "CheckpointTarget", trainer: Any, replay: Replay, batches: int, resample: bool) -> None:
        self.after_hooks: Callable[[], None] = lambda: None
        self.hook: OutputHook | None = None
        self.only: Callable[[Any], Any] | None = None
        self._target, self._trainer, self._replay = target, trainer, replay
        self._batches, self._resample = batches, resample
        self._watcher: CallWatcher | None = None

    def _begin(self) -> CallWatcher:
        model = self._target.module
        self.after_hooks()
        self._replay.record.modes = modules.modes(model)
        if not self._batches:
            self._replay.weights = WeightSnapshot(modules.saved_tensors(model))
            raise _StartHooksDone
        self._metrics = MetricCopier(self._trainer, self._target.definitions)
        return CallWatcher(model, torch.device("cpu"))

    def _watch_what_hooks_miss(self, stack: contextlib.ExitStack, collector: StepCollector) -> None:
        """Global hooks see neither a direct call of `forward`, nor the output of a layer's own forward hooks."""

        def watch(name: str, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            self._replay.error_in_layer = True
            output = call(*args, **kwargs)
            self._replay.error_in_layer = False
            if not holds_no_values():
                collector.outputs.add(name, output)
            return output

        layers = modules.layers(self._target.module)
        stack.enter_context(wrap_method(layers[""], "forward", functools.partial(watch, "<forward>")))
        for path in self._target.hooked_layers & layers.keys():
            stack.enter_context(wrap_method(layers[path], CALL_WITH_HOOKS, functools.partial(watch, f"<{path} hooks>")))

    def __call__(self, step: Callable[..., Any], batch: Any, *args: Any) -> Any:
        watcher = self._watcher = self._watcher or self._begin()
        target, record, loader = self._target, self._replay.record, internals.dataloader_index(self._trainer)
        index = len(record.steps[loader]) if loader < len(record.steps) else 0
        batch = target.batch(loader, index)  # it was recorded after the module's own hook had changed it
        batch = self.only(batch) if self.only else batch
        if (rng := target.live.steps[loader][index].rng) and not self._resample:
            set_rng_state(rng[0])
        collector, began = StepCollector(), time.monotonic()
        with contextlib.ExitStack() as stack:
            stack.enter_context(every_output(self.hook) if self.hook else contextlib.nullcontext())
            self._watch_what_hooks_miss(stack, collector)
            stack.enter_context(watcher.watching(collector.add_call, repeats=collector.outputs.repeats))
            try:
                returned = step(batch, *args)
            except Exception:
                self._replay.error_in_layer |= watcher.raised is not None
                raise
        self._replay.seconds += time.monotonic() - began
        record.add(loader, recorded := collector.finish(returned))
        recorded.metrics = logged_values(self._trainer)
        if target.live.steps[loader][index].torchmetrics is not None:
            recorded.metrics = computed_values(self._metrics.copy(math.inf), target.resolve) | recorded.metrics
        return returned


class CheckpointTarget:
    """A checkpoint, loaded as its owner will load it, under a Trainer that has the live run's epoch and step.

    Attributes:
        runs_batch_end: Whether replays also run the module's hook at a batch's end. By default they run no end hook.
    """

    def __init__(self, module: nn.Module, loader: ModelLoader, reference: Reference, sidecar: str) -> None:
        assert reference.run is not None
        self.module, self.runs_batch_end = module, False
        self.saved, self.scrambled = loader.file_tensors, list(loader.scrambled)
        self.constructor, self.definitions = loader.spec.constructor, loader.definitions
        self.reloaded_again, self.untrained = functools.cache(loader.load_again), functools.cache(loader.untrained)
        self.resolve = resolver(self.module, self.definitions)
        self.live = reference.record if isinstance(reference.record, EvalRecord) else EvalRecord()
        keys = [*reference.state.at_start, *reference.state.at_save, *unsaved_state(self.module)]
        self.hooked_layers = {key.owner for key in keys if key.place == "hook"}
        self._reference, self._run, self._sidecar = reference, reference.run, sidecar
        self._datamodule, self._lightning = loader.detached_datamodule(), internals.lightning_package(self.module)
        for step in self.live.by_position().values():
            step.metrics = computed_values(step.torchmetrics or (), self.resolve) | step.metrics

    def _to_own_dtype(self, tensor: Tensor) -> Tensor:
        was_cast = tensor.dtype in (*modules.HALF, self._reference.dtype)
        return tensor.to(modules.float_dtype(self.module)) if was_cast else tensor

    def batch(self, dataloader_idx: int, index: int, *, as_recorded: bool = False) -> Any:
        """Unless `as_recorded`, the Trainer's cast is undone: the reloaded model runs in its own dtype."""
        pickled = self._reference.batches[dataloader_idx][index]
        loaded = read_entry(self._sidecar, pickled) if isinstance(pickled, str) else pickled
        return loaded.load(self.resolve, None if as_recorded else self._to_own_dtype)

    def trainer(self) -> Any:
        run, lightning = self._run, self._lightning
        trainer = lightning.Trainer(
            accelerator="cpu",
            devices=1,
            precision="64-true" if modules.float_dtype(self.module) == torch.float64 else "32-true",
            max_epochs=run.max_epochs,
            max_steps=run.max_steps,
            logger=lightning.loggers.logger.DummyLogger(),
            plugins=[importlib.import_module(f"{lightning.__name__}.plugins.environments").LightningEnvironment()],
            inference_mode=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        trainer.callbacks.clear()  # those that installed packages add to every Trainer
        trainer.enable_autolog_hparams = False  # older releases have no such argument
        internals.set_progress(trainer, run.epoch, run.step)
        # A step may log the learning rate, from an optimizer or from its scheduler.
        groups = ([{"params": [torch.zeros(1)], "lr": rate} for rate in rates] for rates in run.learning_rates)
        trainer.optimizers = optimizers = [torch.optim.SGD(group) for group in groups]
        schedulers = (torch.optim.lr_scheduler.ConstantLR(optimizers[index], 1.0) for index in run.scheduled)
        trainer.strategy.lr_scheduler_configs = [lightning.utilities.types.LRSchedulerConfig(one) for one in schedulers]
        return trainer

    def _dataloaders(self, batches: int, *, first_only: bool) -> list[_Batches]:
        counts, lengths = [len(steps) for steps in self.live.steps], self._reference.lengths
        counts += [0 for length in lengths[len(counts) :] if not length]  # an empty one still decides metrics' names
        counts[1:] = [0 if first_only else count for count in counts[1:]]
        return [
            _Batches(functools.partial(self.batch, index), min(max(batches, 1), count), max(count, length))
            for index, (count, length) in enumerate(zip(counts, lengths, strict=False))
        ]

    def run(
        self,
        overrides: Sequence[Override] = (),
        batches: int = 1,
        *,
        seed: int = 1,
        resample: bool = False,
        hook: OutputHook | None = None,
        only: Callable[[Any], Any] | None = None,
    ) -> Replay:
        """As `Target.run`. With `only`, which edits each batch, no dataloader but the first is replayed."""
        replay, trainer = Replay(), self.trainer()
        steps = _Steps(self, trainer, replay, batches, resample)
        with overridden(self.module, overrides, seed) as after_hooks:
            steps.after_hooks, steps.hook, steps.only = after_hooks, hook, only
            try:
                with (
                    self._silenced(trainer),
                    internals.around_steps(trainer, self._reference.stage, steps),
                    _noting_autocast(replay),
                ):
                    seed_host(seed)
                    evaluate = trainer.test if self._reference.stage == "test" else trainer.validate
                    evaluate(self.module, self._dataloaders(batches, first_only=only is not None), verbose=False)
            except MemoryError:
                raise
            except Exception as error:
                replay.error = None if isinstance(error, _StartHooksDone) else error
            replay.state = unsaved_state(self.module)
        return replay

    def _silenced(self, trainer: Any) -> contextlib.ExitStack:
        stack, model = contextlib.ExitStack(), self.module
        internals.forget_run(model)
        silenced = [name for name in _MODEL_HOOKS if not (self.runs_batch_end and name.endswith("_batch_end"))]
        _with_default_hooks(stack, model, self._lightning.LightningModule, silenced)
        if self._reference.is_example:
            stack.enter_context(patched(model, "validation_step", types.MethodType(_call_forward, model)))
            _with_default_hooks(stack, model, self._lightning.LightningModule, _VALIDATION_START_HOOKS)
        stack.enter_context(patched(trainer.strategy, "batch_to_device", lambda batch, *args, **kwargs: batch))
        stack.enter_context(patched(trainer.precision_plugin, "convert_input", lambda batch: batch))
        stack.enter_context(patched(trainer.precision_plugin, "convert_module", lambda module: module))
        if self._datamodule is not None:
            _with_default_hooks(
                stack, self._datamodule, self._lightning.LightningDataModule, (*_DATA_HOOKS, "on_exception")
            )
            trainer.datamodule, self._datamodule.trainer = self._datamodule, trainer
        return stack
