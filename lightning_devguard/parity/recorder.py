"""Decide which validations to record, and put together the reference for each checkpoint."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import IO, TYPE_CHECKING, Any

import torch
from torch import Tensor

from lightning_devguard.compat import lightning as internals
from lightning_devguard.findings import Finding, format_error
from lightning_devguard.inputs.statistics import InputStatistics
from lightning_devguard.parity import layer_outputs
from lightning_devguard.parity.load_spec import LoadSpec, make_load_spec
from lightning_devguard.parity.precision import live_precision
from lightning_devguard.parity.recording import Recording
from lightning_devguard.parity.reference import SIDECAR_BYTES, LiveState, LiveWeights, Reference, RunInfo, write_sidecar
from lightning_devguard.parity.report import Skipped
from lightning_devguard.parity.serialization import code_references, dumps, script_definitions
from lightning_devguard.parity.state_copies import StateCopier, copied_bytes
from lightning_devguard.parity.weight_tracker import CHANGED_WEIGHT_BYTES, WeightTracker
from lightning_devguard.parity.worker.check_layers import check_layers
from lightning_devguard.settings import Settings
from lightning_devguard.state import modules
from lightning_devguard.state.unsaved import StateKey, is_immutable, unsaved_state

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

# Shares of a sidecar's budget. The recorded steps get what the others leave.
_LOAD_SPEC_BYTES = 16_000_000
_STATE_BYTES, _STATE_GROWTH_BYTES = 10_000_000, 2_000_000
_LAYER_BYTES = layer_outputs.CALL_BYTES + 13_000_000
_BYTES_PER_CHECKSUM = 300


@dataclass(frozen=True)
class PendingSidecar:
    """All that a sidecar will hold, copied. Training must not go on before `wait` has returned."""

    wait: Callable[[], None]
    write: Callable[[IO[bytes]], None]


class Recorder:
    """The training process's part of the reload check, on rank 0. Make it while the model is still untrained.

    Attributes:
        inputs: The statistics of the validation data, for the manifest.
        validation_step: The logger's step at the validation that ended this epoch, if one did.
    """

    def __init__(self, trainer: "Trainer", settings: Settings) -> None:
        self.inputs: dict[str, Any] = {}
        self.validation_step: int | None = None
        self.load_spec: LoadSpec | None = None
        self._trainer, self._model = trainer, trainer.lightning_module
        self._limit = math.inf if isinstance(settings.parity_batches, str) else settings.parity_batches
        self._by_time, self._sharded = settings.parity_batches == "auto", internals.is_sharded(trainer)
        self._definitions: list[Any] = []
        if self._limit:
            datamodule = getattr(trainer, "datamodule", None)
            self.load_spec, self._definitions = make_load_spec(self._model, datamodule, settings)
        self._stored_spec = self.load_spec.within(_LOAD_SPEC_BYTES) if self.load_spec else None
        self._weights = WeightTracker(self._model, sharded=self._sharded or not self._limit)
        self._copier = StateCopier(self._model, self._definitions)
        self._state_before: dict[StateKey, Any] = {}
        self._state_at_start: dict[StateKey, Any] = {}
        self._latest: Recording | Skipped | None = None
        self._is_recording = self._ends_epoch = self._has_statistics = False

    def expect_last_validation(self) -> None:
        """Only the validation that ends an epoch sees the weights that get saved. Any other can lend its batches."""
        self._ends_epoch = True

    def record_at_most(self, batches: int) -> None:
        """Record no more batches than the worker has time for, unless the user chose their number."""
        self._limit = batches if self._by_time else self._limit

    def on_epoch_done(self) -> None:
        self._ends_epoch, self.validation_step = False, None
        self._weights.forget_validation()

    @contextlib.contextmanager
    def _giving_up_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._is_recording = False
            self._latest = Skipped(f"the guard failed to record the validation ({format_error(error)})", expected=False)
            self._weights.forget_validation()

    @contextlib.contextmanager
    def around_validation(self) -> Iterator[None]:
        """Surrounds all of a validation's hooks, so it sees what one swaps in and another swaps out."""
        wants_statistics = not (self._has_statistics or self._trainer.sanity_checking)
        self._is_recording = wants_statistics or bool(self._limit and (self._ends_epoch or self._latest is None))
        if self._is_recording and internals.step_that_fetches(self._model, "val"):
            reason = "validation_step fetches its own batches from `dataloader_iter`, so none can be kept"
            self._is_recording, self._latest = False, Skipped(reason, expected=True)
        if not self._is_recording:
            yield
            return
        with self._giving_up_on_error():
            self._latest = None  # frees the last one's batches before the new ones are copied
            classes = {type(layer) for _, layer in modules.named_layers(self._model)}
            may_swap = bool(self._limit) and internals.may_change_model_for_validation(self._trainer, classes)
            self._weights.before_validation(may_swap=may_swap)
            state = unsaved_state(self._model) if may_swap else {}
            self._state_before = {key: value for key, value in state.items() if is_immutable(value)}
        with internals.around_validation_steps(self._trainer, self._step):
            yield
        with self._giving_up_on_error():
            self._weights.after_validation()

    def _step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._is_recording and self._latest is None:
            with self._giving_up_on_error():
                self._latest = self._begin()
        if not (self._is_recording and isinstance(self._latest, Recording)):
            return step(*args, **kwargs)
        returned = self._latest.step(lambda: step(*args, **kwargs), args[0])
        if internals.is_last_validation_batch(self._trainer):
            self.finish_validation()
        return returned

    def _begin(self) -> Recording:
        trainer = self._trainer
        tensors = self._weights.at_first_step(will_be_saved=self._ends_epoch)
        self._state_at_start = self._copier.copy(_STATE_BYTES) if self._limit else {}
        budget = SIDECAR_BYTES - _LAYER_BYTES - CHANGED_WEIGHT_BYTES - _BYTES_PER_CHECKSUM * tensors
        budget -= 2 * copied_bytes(self._state_at_start) + _STATE_GROWTH_BYTES
        budget -= self._stored_spec.nbytes if self._stored_spec else 0
        statistics = None if self._has_statistics or trainer.sanity_checking else InputStatistics()
        return Recording(trainer, self._definitions, self._limit, budget if self._by_time else math.inf, statistics)

    def finish_validation(self) -> None:
        """Call this at the validation's end too: a dataloader that is shorter than its length shows no last batch."""
        recording, was_recording, self._is_recording = self._latest, self._is_recording, False
        if not (was_recording and isinstance(recording, Recording)):
            return
        with self._giving_up_on_error():
            if recording.error is not None:
                raise recording.error
            recording.finish()
            if recording.statistics is not None:
                self.inputs, self._has_statistics = recording.statistics.summary(), True
            self._weights.after_last_step(will_be_saved=self._ends_epoch)
            self.validation_step = internals.logger_step(self._trainer) if self._ends_epoch else None

    def sidecar_for(self, checkpoint: Mapping[str, Any], run_id: str, *, training_is_over: bool) -> PendingSidecar:
        """Copy what the check of `checkpoint` needs. Hashing and pickling are left to whoever writes it."""
        saved, weights = self._weights.at_save(checkpoint)
        reference = self._reference(self._run_info(checkpoint, run_id))
        # After training on the CPU, outputs that were recorded with the saved weights already show all there is to see.
        if training_is_over and (reference.device != "cpu" or not weights().were_validated):
            layers = self._record_layers(modules.state_dict_tensors(checkpoint["state_dict"]))
            reference = dataclasses.replace(reference, layers=layers)
        spec, spools = self._stored_spec, [self._latest.spool] if isinstance(self._latest, Recording) else []

        def write(file: IO[bytes]) -> None:
            batches = itertools.chain.from_iterable(spool.entries() for spool in spools)
            write_sidecar(file, dataclasses.replace(reference, weights=weights()), spec, batches)

        return PendingSidecar(saved.wait, write)

    def _live_state(self) -> LiveState:
        if not isinstance(self._latest, Recording):
            return LiveState({}, {})
        at_start = self._state_at_start
        at_save = self._copier.copy(copied_bytes(at_start) + _STATE_GROWTH_BYTES)
        toggled = [key for key, value in self._state_before.items() if at_start.get(key) != value == at_save.get(key)]
        return LiveState(at_start, at_save, frozenset(toggled))

    def _reference(self, run: RunInfo) -> Reference:
        """The reference without its weights and layers."""
        trainer, device, latest = self._trainer, self._trainer.strategy.root_device, self._latest
        dtype = modules.float_dtype(self._model)
        dtypes = {dtype, *(latest.watcher.dtypes if isinstance(latest, Recording) else ())}
        absent = "no validation has run yet" if trainer.enable_validation else "the fit has no validation loader"
        reference = Reference(
            weights=LiveWeights({}),
            state=self._live_state(),
            device=str(device),
            dtype=dtype,
            precision=live_precision(str(trainer.precision), dtypes, device),
            record=latest.record if isinstance(latest, Recording) else latest or Skipped(absent, expected=True),
            by_time=self._by_time,
            run=run,
        )
        if not isinstance(latest, Recording):
            return reference
        return dataclasses.replace(reference, batches=latest.spool.batches, lengths=latest.lengths, whole=latest.whole)

    def _run_info(self, checkpoint: Mapping[str, Any], run_id: str) -> RunInfo:
        trainer, optimizers = self._trainer, self._trainer.optimizers
        small = {key: value for key, value in checkpoint.items() if key not in ("state_dict", "optimizer_states")}
        scheduled = [getattr(config.scheduler, "optimizer", None) for config in trainer.lr_scheduler_configs]
        return RunInfo(
            id=run_id,
            epoch=trainer.current_epoch,
            step=trainer.global_step,
            max_epochs=trainer.max_epochs,
            max_steps=trainer.max_steps,
            world_size=trainer.world_size,
            sharded=self._sharded,
            learning_rates=[[float(group.get("lr") or 0) for group in one.param_groups] for one in optimizers],
            scheduled=[optimizers.index(one) for one in scheduled if one in optimizers],
            default_dtype=torch.get_default_dtype(),
            definitions=dumps(script_definitions(small), code_references(self._definitions)),
        )

    def _record_layers(self, weights: Mapping[str, Tensor] | None = None) -> layer_outputs.LayerOutputs | Skipped:
        """Run a clone of the model on the latest validation's first calls. Call it only once training is over."""
        latest, device = self._latest, self._trainer.strategy.root_device
        if self._sharded:
            return Skipped("the model is sharded over several processes", expected=True)
        if not isinstance(latest, Recording) or not (latest.calls.calls or latest.calls.left_out):
            compiled = internals.has_compiled_steps(vars(self._model))
            return Skipped("its steps are compiled" if compiled else "validation_step calls no layer", expected=True)
        calls, modes = latest.calls.calls, latest.record.modes
        layers = layer_outputs.record_layers(self._model, calls, modes, device, self._definitions, weights)
        if not isinstance(layers, Skipped):
            layers.left_out.extend(latest.calls.left_out)
        return layers

    def diverging_layer(self) -> list[Finding]:
        """Compare the live model on its device with a CPU copy, in this process. Call it only once training is over."""
        if isinstance(layers := self._record_layers(), Skipped):
            return []
        device = self._trainer.strategy.root_device
        with layer_outputs.no_side_effects(device):
            findings, _ = check_layers(layer_outputs.cpu_copy(self._model), layers, str(device), self._definitions)
        return [finding for finding in findings if finding.kind == "device-divergence"]
