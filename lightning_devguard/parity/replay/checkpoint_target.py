"""Run the reloaded model's validation start hooks and steps on the recorded batches."""

import contextlib
import copy
import dataclasses
import functools
import math
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lightning_devguard.compat import lightning as internals
from lightning_devguard.compat.patching import patched, wrap_method
from lightning_devguard.compat.torch import CALL_WITH_HOOKS, holds_no_values
from lightning_devguard.parity.checks.gaps import DIRECT_FORWARD
from lightning_devguard.parity.record.eval_record import EvalRecord, StepCollector
from lightning_devguard.parity.record.intercept import CallWatcher, OutputHook, every_output
from lightning_devguard.parity.record.metric_values import MetricCopier, computed_values, logged_values
from lightning_devguard.parity.record.pickling import resolver
from lightning_devguard.parity.record.precision import EPS
from lightning_devguard.parity.record.reference import Reference, read_entry
from lightning_devguard.parity.record.rows import row_count
from lightning_devguard.parity.replay.cost import CostMeter
from lightning_devguard.parity.replay.loading import ModelLoader
from lightning_devguard.parity.replay.rows import take_first_tokens, take_rows
from lightning_devguard.parity.replay.stand_in_trainer import noting_questions, stand_in_trainer
from lightning_devguard.parity.replay.target import FIRST_BATCH, Override, ReadBatch, Replay, Scope, Target, overridden
from lightning_devguard.state import modules
from lightning_devguard.state.checksums import WeightSnapshot
from lightning_devguard.state.rng import seed_host, set_rng_state
from lightning_devguard.state.unsaved import unsaved_state

# The batches were recorded after the transfer hooks, and the rest would build data or publish results.
_DATA_HOOKS = ("prepare_data", "setup", "teardown", "on_before_batch_transfer")
_BATCH_END_HOOKS = ("on_validation_batch_end", "on_test_batch_end")
_END_HOOKS = [f"on_{stage}_{end}" for stage in ("validation", "test") for end in ("epoch_end", "end", "model_train")]
_MODEL_HOOKS = (*_DATA_HOOKS, *_END_HOOKS, "configure_model", "configure_callbacks")
_VALIDATION_START_HOOKS = ("on_validation_start", "on_validation_epoch_start", "on_validation_batch_start")


def _call_forward(model: nn.Module, example: Any, batch_idx: int) -> None:
    """The step for `example_input_array`, which was recorded as positional and keyword arguments."""
    model(*example[0], **example[1])


class _StartHooksDone(Exception):
    pass


@dataclass(frozen=True)
class _Batches:
    """A dataloader of the first `count` recorded batches. It has the live one's length, which a step may ask for."""

    read: Callable[[int], Any]
    count: int
    live_length: float

    def __len__(self) -> int:
        return max(self.count, int(self.live_length)) if math.isfinite(self.live_length) else self.count

    def __iter__(self) -> Iterator[Any]:
        return map(self.read, range(self.count))


@dataclass(frozen=True)
class _Options:
    scope: Scope
    read: ReadBatch
    resample: bool
    hook: OutputHook | None


def _with_default_hooks(stack: contextlib.ExitStack, owner: Any, base: type, names: Iterable[str]) -> None:
    for name in names:
        stack.enter_context(patched(owner, name, types.MethodType(getattr(base, name), owner)))


class _Steps:
    """Runs and records the steps of one replay."""

    def __init__(
        self, target: "CheckpointTarget", trainer: Any, options: _Options, after_hooks: Callable[[], None]
    ) -> None:
        self._target = target
        self._trainer = trainer
        self._options = options
        self._after_hooks = after_hooks
        self._record = EvalRecord()
        self._meter = CostMeter()
        self._watcher: CallWatcher | None = None
        self._weights: WeightSnapshot | None = None
        self._asks_for_eps = 0.0
        self._in_layer = False

    def replay(self, error: Exception | None) -> Replay:
        state = unsaved_state(self._target.module)
        return Replay(self._record, state, self._weights, self._asks_for_eps, self._meter.cost, error, self._in_layer)

    def noting_autocast(self) -> contextlib.AbstractContextManager[None]:
        """A region for a GPU does nothing here, and the live run's hooks miss one in which no layer is called."""
        real = torch.autocast.__init__

        def init(
            region: Any, device_type: str, dtype: Any = None, enabled: bool = True, *rest: Any, **more: Any
        ) -> None:
            if enabled:
                eps = EPS.get(dtype or torch.get_autocast_dtype(device_type), 0)
                self._asks_for_eps = max(self._asks_for_eps, eps)
            real(region, device_type, dtype, enabled, *rest, **more)

        return patched(torch.autocast, "__init__", init)

    def _begin(self) -> CallWatcher:
        model = self._target.module
        self._after_hooks()
        self._record.modes = modules.modes(model)
        if not self._options.scope.batches:
            self._weights = WeightSnapshot(modules.saved_tensors(model))
            raise _StartHooksDone
        self._metrics = MetricCopier(self._trainer, self._target.definitions)
        return CallWatcher(model, torch.device("cpu"))

    def _watch_what_hooks_miss(self, stack: contextlib.ExitStack, collector: StepCollector) -> None:
        """Global hooks see neither a direct call of `forward`, nor the output of a layer's own forward hooks."""

        def watch(name: str, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            self._in_layer = True
            output = call(*args, **kwargs)
            self._in_layer = False
            if not holds_no_values():
                collector.outputs.add(name, output)
            return output

        layers = modules.layers(self._target.module)
        stack.enter_context(wrap_method(layers[""], "forward", functools.partial(watch, DIRECT_FORWARD)))
        for path in self._target.hooked_layers & layers.keys():
            stack.enter_context(wrap_method(layers[path], CALL_WITH_HOOKS, functools.partial(watch, f"<{path} hooks>")))

    def _run(self, step: Callable[[], Any], collector: StepCollector, watcher: CallWatcher, is_first: bool) -> Any:
        with contextlib.ExitStack() as stack:
            if self._options.hook:
                stack.enter_context(every_output(self._options.hook))
            self._watch_what_hooks_miss(stack, collector)
            stack.enter_context(collector.watching(watcher))
            if is_first:
                stack.enter_context(self._meter.watching_memory())
            stack.enter_context(self._meter.timing())
            try:
                return step()
            except Exception:
                self._in_layer |= watcher.raised is not None
                raise

    def __call__(self, step: Callable[..., Any], batch: Any, *args: Any) -> Any:
        self._watcher = self._watcher or self._begin()
        loader = internals.dataloader_index(self._trainer)
        index = len(self._record.steps[loader]) if loader < len(self._record.steps) else 0
        live = self._target.live.steps[loader][index]
        batch = self._options.read(loader, index)  # it was recorded after the module's own hook had changed it
        if live.rng and not self._options.resample:
            set_rng_state(live.rng[0])
        collector = StepCollector(batch if index == 0 else None)
        returned = self._run(functools.partial(step, batch, *args), collector, self._watcher, index == 0)
        recorded = collector.finish(returned)
        recorded.metrics = logged_values(self._trainer)
        if live.torchmetrics is not None:
            recorded.metrics = computed_values(self._metrics.copy(math.inf), self._target.resolve) | recorded.metrics
        self._record.add(loader, recorded)
        return returned


class CheckpointTarget(Target):
    """A checkpoint, loaded as its owner will load it, under a Trainer that has the live run's epoch and step.

    Attributes:
        live: The recorded steps.
        hooked_layers: The paths of the layers that have forward hooks of the user's, live or reloaded.
    """

    def __init__(self, module: nn.Module, loader: ModelLoader, reference: Reference, sidecar: str) -> None:
        super().__init__()
        self.module = module
        self.saved = loader.file_tensors
        self.scrambled = list(loader.scrambled)
        self.constructor = loader.spec.constructor
        self.definitions = loader.definitions
        self.reloaded_again = functools.cache(loader.load_again)
        self.untrained = functools.cache(loader.untrained)
        self.resolve = resolver(module, self.definitions)
        self.live = reference.record if isinstance(reference.record, EvalRecord) else EvalRecord()
        keys = [*reference.state.at_start, *reference.state.at_save, *unsaved_state(module)]
        self.hooked_layers = {key.owner for key in keys if key.place == "hook"}
        self._reference = reference
        self._sidecar = sidecar
        self._sandbox = loader.sandbox
        self._datamodule = loader.detached_datamodule()
        self._lightning = internals.lightning_package(module)
        self._silenced_hooks: tuple[str, ...] = (*_MODEL_HOOKS, *_BATCH_END_HOOKS)
        for step in self.live.by_position().values():
            step.metrics = computed_values(step.torchmetrics or (), self.resolve) | step.metrics

    def with_hooks(self, *names: str) -> "CheckpointTarget":
        """The same target, whose replays also run these end hooks of the module. This one runs none."""
        other = copy.copy(self)
        Target.__init__(other)
        other._silenced_hooks = tuple(name for name in self._silenced_hooks if name not in names)
        return other

    def _to_own_dtype(self, tensor: Tensor) -> Tensor:
        was_cast = tensor.dtype in (*modules.HALF, self._reference.dtype)
        return tensor.to(modules.float_dtype(self.module)) if was_cast else tensor

    def batch(self, dataloader_idx: int, index: int, rows: int | None = None, *, as_recorded: bool = False) -> Any:
        """Unless `as_recorded`, the Trainer's cast is undone: the reloaded model runs in its own dtype."""
        pickled = self._reference.batches[dataloader_idx][index]
        if isinstance(pickled, str):
            pickled = read_entry(self._sidecar, pickled)
        batch = pickled.load(self.resolve, None if as_recorded else self._to_own_dtype)
        if rows is None or rows >= row_count(batch):
            return batch
        return take_rows(batch, row_count(batch), list(range(rows)))

    def _batch_in(self, scope: Scope, dataloader_idx: int, index: int) -> Any:
        batch = self.batch(dataloader_idx, index, scope.rows)
        return take_first_tokens(batch) if scope.first_tokens else batch

    def trainer(self) -> Any:
        assert self._reference.run is not None
        return stand_in_trainer(self._lightning, self._reference.run, modules.float_dtype(self.module))

    def _dataloaders(self, read: ReadBatch, batches: int, dataloaders: int | None) -> list[_Batches]:
        loaders = []
        for index, length in enumerate(self._reference.lengths):
            if index >= len(self.live.steps) and length:
                break  # it was not recorded. An empty one stays, since the number of loaders decides metrics' names
            is_replayed = index < len(self.live.steps[:dataloaders])
            count = min(max(batches, 1), len(self.live.steps[index])) if is_replayed else 0
            loaders.append(_Batches(functools.partial(read, index), count, length))
        return loaders

    def run(
        self,
        overrides: Sequence[Override] = (),
        scope: Scope = FIRST_BATCH,
        *,
        seed: int = 1,
        resample: bool = False,
        hook: OutputHook | None = None,
        read: ReadBatch | None = None,
        dataloaders: int | None = None,
    ) -> Replay:
        """As `Target.run`. With `dataloaders`, only that many are replayed."""
        options = _Options(scope, read or functools.partial(self._batch_in, scope), resample, hook)
        return self._sandbox.replay(lambda: self._evaluate(overrides, options, seed, dataloaders))

    def _evaluate(self, overrides: Sequence[Override], options: _Options, seed: int, dataloaders: int | None) -> Replay:
        loaders = self._dataloaders(options.read, options.scope.batches, dataloaders)
        trainer = self.trainer()
        evaluate = trainer.test if self._reference.stage == "test" else trainer.validate
        with overridden(self.module, overrides, seed) as after_hooks:
            steps = _Steps(self, trainer, options, after_hooks)
            try:
                with (
                    self._silenced(trainer),
                    wrap_method(trainer.strategy, f"{self._reference.stage}_step", steps),
                    steps.noting_autocast(),
                ):
                    seed_host(seed)
                    evaluate(self.module, loaders, verbose=False)
            except _StartHooksDone:
                pass
            except Exception as error:
                return steps.replay(error.with_traceback(None))  # its frames would keep the step's tensors alive
            if f"on_{self._reference.stage}_epoch_end" in self._silenced_hooks:
                return steps.replay(None)
            return dataclasses.replace(steps.replay(None), logged_at_end=trainer.callback_metrics)

    def asked_of_the_run(self, overrides: Sequence[Override], scope: Scope) -> list[str]:
        with noting_questions(self._lightning.Trainer) as names:
            self.run(overrides, scope)
        return [f"trainer.{name}" for name in names]

    def _silenced(self, trainer: Any) -> contextlib.ExitStack:
        stack = contextlib.ExitStack()
        model = self.module
        internals.forget_run(model)
        _with_default_hooks(stack, model, self._lightning.LightningModule, self._silenced_hooks)
        if self._reference.is_example:
            stack.enter_context(patched(model, "validation_step", types.MethodType(_call_forward, model)))
            _with_default_hooks(stack, model, self._lightning.LightningModule, _VALIDATION_START_HOOKS)
        stack.enter_context(patched(trainer.strategy, "batch_to_device", lambda batch, *args, **kwargs: batch))
        stack.enter_context(patched(trainer.precision_plugin, "convert_input", lambda batch: batch))
        stack.enter_context(patched(trainer.precision_plugin, "convert_module", lambda module: module))
        if self._datamodule is not None:
            hooks = (*_DATA_HOOKS, "on_exception")
            _with_default_hooks(stack, self._datamodule, self._lightning.LightningDataModule, hooks)
            trainer.datamodule = self._datamodule
            self._datamodule.trainer = trainer
        return stack
