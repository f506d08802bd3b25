"""Run the reloaded model's validation start hooks and steps on the kept batches, and never its end hooks."""

import contextlib
import importlib
import time
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback
from torch import Tensor, nn

from lightning_devguard.compat.lightning import forget_run, lightning_package, set_progress
from lightning_devguard.compat.patching import patched
from lightning_devguard.parity.intercept import outermost_calls
from lightning_devguard.parity.metric_values import read_metrics, update_counts
from lightning_devguard.parity.precision import host_random_state, seeded
from lightning_devguard.parity.reference import Reference, batch_entry, read_entry
from lightning_devguard.parity.state_copies import resolver
from lightning_devguard.parity.worker.overrides import overridden
from lightning_devguard.parity.worker.target import Observation, Override, StepWatcher
from lightning_devguard.state import modules
from lightning_devguard.state.checksums import changed_keys, digests
from lightning_devguard.state.unsaved import slots

# The batches were kept after the transfer hooks, and the rest would build data or publish results.
_DATA_HOOKS = ("prepare_data", "setup", "teardown", "on_before_batch_transfer")
_END_HOOKS = ("on_validation_batch_end", "on_validation_epoch_end", "on_validation_end", "on_validation_model_train")
_MODEL_HOOKS = (*_DATA_HOOKS, *_END_HOOKS, "configure_model", "configure_callbacks")
# What a step that calls no layer returns stands in for the layers' outputs, under this name.
RETURNED = "<returned>"

Substitute = Callable[[int, Any], Any]


class _Batches:
    """A loader that reads the kept batches one at a time, as new copies."""

    def __init__(self, read: Callable[[int], Any], count: int) -> None:
        self._read, self._count = read, count

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Any]:
        return map(self._read, range(self._count))


class _Observer(Callback):
    def __init__(self, seen: Observation, modes: dict[str, bool], substitute: Substitute | None) -> None:
        self.step = contextlib.ExitStack()
        self._seen, self._modes, self._substitute = seen, modes, substitute

    def on_validation_batch_start(self, trainer: Any, model: Any, batch: Any, index: int, loader: int = 0) -> None:
        if not self._seen.predictions:
            self._counts = update_counts(model)
        modules.set_modes(model, self._modes)
        self._watcher = watcher = StepWatcher(self._seen, model, loader, first=index == 0)
        self._random, self._began = host_random_state(), time.monotonic()

        def watch(layer: str, run: Callable[[], Any], args: Any, kwargs: Any) -> Any:
            call, output = watcher.calls, watcher(layer, run, args, kwargs)
            return output if self._substitute is None else self._substitute(call, output)

        self.step.enter_context(outermost_calls(model, watch))

    def on_validation_batch_end(
        self, trainer: Any, model: Any, output: Any, batch: Any, index: int, loader: int = 0
    ) -> None:
        self.step.close()
        seen = self._seen
        seen.seconds += time.monotonic() - self._began
        seen.draws |= host_random_state() != self._random
        seen.modes = seen.modes or modules.modes(model)
        seen.predictions.setdefault(loader, []).append(self._watcher.predictions)
        if not self._watcher.calls:
            self._watcher.add_output(output, RETURNED)
        if index == loader == 0:
            seen.first_metrics = read_metrics(trainer, self._counts)

    def on_validation_epoch_end(self, trainer: Any, model: Any) -> None:
        self._seen.metrics = read_metrics(trainer, self._counts)


def _with_default_hooks(stack: contextlib.ExitStack, target: Any, base: type, names: Iterable[str]) -> None:
    for name in names:
        stack.enter_context(patched(target, name, types.MethodType(getattr(base, name), target)))


class Replay:
    """Validates `model` under a Trainer that has the live run's epoch and step, a null logger and no output."""

    def __init__(
        self, model: nn.Module, datamodule: Any, evidence: Reference, companion: Path, definitions: Sequence[Any]
    ) -> None:
        self._model, self._datamodule, self._evidence = model, datamodule, evidence
        self._companion, self._definitions = companion, definitions
        self._lightning = lightning_package(model)

    def cast(self, tensor: Tensor) -> Tensor:
        """Undo the live precision's cast: the reloaded model runs in its own dtype."""
        return tensor.to(modules.float_dtype(self._model)) if tensor.dtype in modules.HALF else tensor

    def batch(self, loader: int, index: int, convert: Callable[[Tensor], Tensor] | None = None) -> Any:
        parcel = read_entry(self._companion, batch_entry(loader, index))
        return parcel.open(resolver(self._model, self._definitions), convert or self.cast)

    def trainer(self, *callbacks: Any) -> Any:
        run, lightning = self._evidence.run, self._lightning
        trainer = lightning.Trainer(
            accelerator="cpu",
            devices=1,
            precision="64-true" if modules.float_dtype(self._model) == torch.float64 else "32-true",
            max_epochs=run.max_epochs,
            max_steps=run.max_steps,
            logger=lightning.loggers.logger.DummyLogger(),
            callbacks=list(callbacks),
            plugins=[importlib.import_module(f"{lightning.__name__}.plugins.environments").LightningEnvironment()],
            inference_mode=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            enable_autolog_hparams=False,
        )
        set_progress(trainer, run.epoch, run.step)
        trainer.optimizers = [  # a step may log the learning rate
            torch.optim.SGD([{"params": [torch.zeros(1)], "lr": rate} for rate in rates])
            for rates in run.learning_rates
        ]
        return trainer

    def __call__(
        self, transplants: Sequence[Override] = (), /, *, batches: int = 1, substitute: Substitute | None = None
    ) -> Observation:
        """Replay up to `batches` of each loader. `substitute` may replace what each outermost call returns."""
        model, seen = self._model, Observation()
        loaders = [
            _Batches(lambda index, loader=loader: self.batch(loader, index), min(batches, record.batches))  # type: ignore[misc]
            for loader, record in enumerate(self._evidence.loaders)
        ]
        with contextlib.ExitStack() as stack:
            observer = _Observer(seen, stack.enter_context(overridden(model, transplants)), substitute)
            trainer = self.trainer(observer)
            buffers = digests(dict(model.named_buffers()))
            try:
                with contextlib.ExitStack() as hooks, seeded(1):
                    self._silence(hooks, trainer)
                    trainer.validate(model, loaders, verbose=False)
            except MemoryError:
                raise
            except Exception as error:
                seen.error = error
            observer.step.close()
            seen.slots_after = slots(model)
            seen.rewrites_saved_tensors = bool(changed_keys(buffers, digests(dict(model.named_buffers()))))
        return seen

    def _silence(self, stack: contextlib.ExitStack, trainer: Any) -> None:
        forget_run(self._model)
        _with_default_hooks(stack, self._model, self._lightning.LightningModule, _MODEL_HOOKS)
        stack.enter_context(patched(trainer.strategy, "batch_to_device", lambda batch, *args, **kwargs: batch))
        stack.enter_context(patched(trainer.precision_plugin, "convert_input", lambda batch: batch))
        stack.enter_context(patched(trainer.precision_plugin, "convert_module", lambda module: module))
        if self._datamodule is not None:
            hooks = (*_DATA_HOOKS, "on_exception")
            _with_default_hooks(stack, self._datamodule, self._lightning.LightningDataModule, hooks)
            trainer.datamodule, self._datamodule.trainer = self._datamodule, trainer
