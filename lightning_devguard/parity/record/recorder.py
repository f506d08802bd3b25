"""Record each validation, and put together the reference for each checkpoint."""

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
from lightning_devguard.compat.events import Event, Events
from lightning_devguard.findings import Finding, format_error
from lightning_devguard.parity.checks.layers import check_layers
from lightning_devguard.parity.logged_findings import metrics_not_reset
from lightning_devguard.parity.record import layer_outputs
from lightning_devguard.parity.record.constructor import needs_unsaved_argument
from lightning_devguard.parity.record.eval_record import EvalRecord, StepRecord
from lightning_devguard.parity.record.load_spec import LoadSpec, make_load_spec
from lightning_devguard.parity.record.pickling import Pickled, code_references, dumps, script_definitions
from lightning_devguard.parity.record.precision import live_precision
from lightning_devguard.parity.record.recording import Recording
from lightning_devguard.parity.record.reference import (
    SIDECAR_BYTES,
    LiveState,
    LiveWeights,
    Reference,
    RunInfo,
    write_sidecar,
)
from lightning_devguard.parity.record.state_copies import StateCopier, copied_bytes
from lightning_devguard.parity.record.weight_tracker import CHANGED_WEIGHT_BYTES, WeightTracker
from lightning_devguard.parity.report import Skipped
from lightning_devguard.settings import Settings
from lightning_devguard.state import modules
from lightning_devguard.state.input_statistics import InputStatistics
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
    """All that a sidecar will hold, copied. Training must not go on before `wait` has returned.

    Attributes:
        left_out: The live tensors that the checkpoint lacks, of a model whose constructor is passed weights.
        model_bytes: The model's size once it is reloaded, which is in float32 at least.
    """

    wait: Callable[[], None]
    write: Callable[[IO[bytes]], None]
    weights: Callable[[], LiveWeights]
    left_out: dict[str, Tensor]
    model_bytes: int


class Recorder:
    """The training process's part of the reload check, on rank 0. Make it while the model is still untrained.

    Attributes:
        inputs: The statistics of the validation data, for the manifest.
        logger_step: The logger's step at the latest validation, until training goes on.
        validated_at: The global step of the latest validation.
        findings: What the latest validation has shown by itself.
    """

    def __init__(self, trainer: "Trainer", events: Events, settings: Settings, stage: str = "validation") -> None:
        self._events = events
        self.inputs: dict[str, Any] = {}
        self.logger_step: int | None = None
        self.validated_at: int | None = None
        self.findings: list[Finding] = []
        self.load_spec: LoadSpec | None = None
        self._trainer, self._model, self._stage = trainer, trainer.lightning_module, stage
        self._limit = math.inf if isinstance(settings.parity_batches, str) else settings.parity_batches
        self._by_time, self._sharded = settings.parity_batches == "auto", internals.is_sharded(trainer)
        self._definitions: list[Any] = []
        self._weights = WeightTracker(self._model, sharded=self._sharded or not self._limit)
        if self._limit:
            datamodule = getattr(trainer, "datamodule", None)
            self.load_spec, self._definitions = make_load_spec(
                self._model, datamodule, settings, str(trainer.strategy.root_device)
            )
            if needs_unsaved_argument(type(self._model), self._model.hparams):
                self._weights.before_training()
        self._stored_spec = self.load_spec.within(_LOAD_SPEC_BYTES) if self.load_spec else None
        self._copier = StateCopier(self._model, self._definitions)
        self._state_before: dict[StateKey, Any] = {}
        self._state_at_start: dict[StateKey, Any] = {}
        self._latest: Recording | Skipped | None = None
        self._validations = 0
        self._is_recording, self._has_statistics = False, trainer.state.fn != "fit"

    def record_at_most(self, batches: int) -> None:
        """Record no more batches than the worker has time for, unless the user chose their number."""
        self._limit = batches if self._by_time else self._limit

    def on_training_resumed(self) -> None:
        """From now on the latest validation only lends its batches: it did not see the weights that get saved."""
        self.logger_step = None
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
    def around_evaluation(self) -> Iterator[None]:
        """Surrounds all of a validation's hooks, so it sees what one swaps in and another swaps out."""
        self._is_recording = bool(self._limit) or not (self._has_statistics or self._trainer.sanity_checking)
        fetching = internals.step_that_fetches(self._model, "test" if self._stage == "test" else "val")
        if self._is_recording and fetching:
            reason = f"{fetching} fetches its own batches from `dataloader_iter`, so none can be kept"
            self._is_recording, self._latest = False, Skipped(reason, expected=True)
        if not self._is_recording:
            yield
            return
        with self._giving_up_on_error():
            self._latest = None  # frees the last one's batches before the new ones are copied
            classes = {type(layer) for _, layer in modules.named_layers(self._model)}
            may_swap = bool(self._limit) and internals.may_change_model(self._trainer, self._stage, classes)
            self._weights.before_validation(may_swap=may_swap)
            state = unsaved_state(self._model) if may_swap else {}
            self._state_before = {key: value for key, value in state.items() if is_immutable(value)}
        step = Event.TEST_STEP if self._stage == "test" else Event.VALIDATION_STEP
        with self._events.through(step, self._step, "recording a step"):
            yield
        self._is_recording = False
        with self._giving_up_on_error():
            self._weights.after_validation()

    def _step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._is_recording and self._latest is None:
            with self._giving_up_on_error():
                self._latest = self._begin()
        if not (self._is_recording and isinstance(self._latest, Recording)):
            return step(*args, **kwargs)
        returned = self._latest.step(lambda: step(*args, **kwargs), args[0])
        if internals.is_last_evaluation_batch(self._trainer):
            self.finish_evaluation()
        return returned

    def _begin(self) -> Recording:
        trainer = self._trainer
        tensors = self._weights.at_first_step(may_be_saved=not trainer.sanity_checking)
        self._state_at_start = self._copier.copy(_STATE_BYTES) if self._limit else {}
        budget = SIDECAR_BYTES - _LAYER_BYTES - CHANGED_WEIGHT_BYTES - _BYTES_PER_CHECKSUM * tensors
        budget -= 2 * copied_bytes(self._state_at_start) + _STATE_GROWTH_BYTES
        budget -= self._stored_spec.nbytes if self._stored_spec else 0
        statistics = None if self._has_statistics or trainer.sanity_checking else InputStatistics()
        return Recording(trainer, self._definitions, self._limit, budget if self._by_time else math.inf, statistics)

    def finish_evaluation(self) -> None:
        """Call this at the validation's end too: a dataloader that is shorter than its length shows no last batch."""
        trainer, recording, was_recording, self._is_recording = self._trainer, self._latest, self._is_recording, False
        if not (was_recording and isinstance(recording, Recording)):
            return
        with self._giving_up_on_error():
            if recording.error is not None:
                raise recording.error
            recording.finish()
            if recording.statistics is not None:
                self.inputs, self._has_statistics = recording.statistics.summary(), True
            self._weights.after_last_step(may_be_saved=not trainer.sanity_checking)
            if not trainer.sanity_checking:
                self.logger_step, self.validated_at = internals.logger_step(trainer), trainer.global_step
                self._validations += 1
                self.findings = metrics_not_reset(trainer, recording.metrics, self._stage)

    def sidecar_for(self, checkpoint: Mapping[str, Any], run_id: str, *, training_is_over: bool) -> PendingSidecar:
        """Copy what the check of `checkpoint` needs. Hashing and pickling are left to whoever writes it."""
        saved, weights = self._weights.at_save(checkpoint)
        reference = self._reference(self._run_info(self._script_definitions(checkpoint), run_id))
        reference = dataclasses.replace(reference, state=self._live_state(reference))
        if self._validations > 1 and not training_is_over:  # the first and the last check try single samples
            reference = dataclasses.replace(reference, batch_size=0)
        in_file = modules.state_dict_tensors(checkpoint["state_dict"])
        # After training on the CPU, outputs that were recorded with the saved weights already show all there is to see.
        if training_is_over and (reference.device != "cpu" or not weights().were_validated):
            reference = dataclasses.replace(reference, layers=self._record_layers(in_file))
        return PendingSidecar(
            saved.wait,
            self._writer(reference, weights),
            weights,
            self._weights.left_out_of(in_file),
            saved.reloaded_bytes,
        )

    def before_evaluating(self, checkpoint: Mapping[str, Any], run_id: str) -> Callable[[], PendingSidecar]:
        """For a model that has loaded `checkpoint`, of which nothing is kept. Call the result after the evaluation."""
        loaded, state = self._weights.snapshot(), self._copier.copy(_STATE_BYTES)
        keys, definitions = (
            set(modules.state_dict_tensors(checkpoint["state_dict"])),
            self._script_definitions(checkpoint),
        )

        def sidecar() -> PendingSidecar:
            weights, reference = (
                self._weights.as_loaded(loaded, keys),
                self._reference(self._run_info(definitions, run_id)),
            )
            layers: layer_outputs.LayerOutputs | Skipped | None = None
            at_layers = None
            if reference.device != "cpu" and (weights.swapped or loaded.changed_keys(self._weights.snapshot())):
                layers = Skipped(f"the {self._stage} has changed the live weights", expected=True)
            elif reference.device != "cpu":
                layers, at_layers = self._record_layers(), self._copier.copy(_STATE_GROWTH_BYTES + copied_bytes(state))
            live = LiveState(self._state_at_start, state, self._toggled(state), at_layers)
            write = self._writer(dataclasses.replace(reference, state=live, layers=layers), lambda: weights)
            return PendingSidecar(
                loaded.wait, write, lambda: weights, self._weights.left_out_of(keys), loaded.reloaded_bytes
            )

        return sidecar

    def _writer(self, reference: Reference, weights: Callable[[], LiveWeights]) -> Callable[[IO[bytes]], None]:
        spec, spools = self._stored_spec, [recording.spool] if (recording := self._finished()) else []

        def write(file: IO[bytes]) -> None:
            batches = itertools.chain.from_iterable(spool.entries() for spool in spools)
            write_sidecar(file, dataclasses.replace(reference, weights=weights()), spec, batches)

        return write

    def _finished(self) -> Recording | None:
        return self._latest if isinstance(self._latest, Recording) and not self._is_recording else None

    def _example(self) -> Pickled | None:
        """The arguments that `example_input_array` stands for, if there is one and no validation has run."""
        if self._latest is not None or self._is_recording or (example := self._model.example_input_array) is None:
            return None
        args = () if isinstance(example, dict) else tuple(example) if isinstance(example, (list, tuple)) else (example,)
        pickled = dumps((args, example if isinstance(example, dict) else {}), code_references(self._definitions))
        return dataclasses.replace(pickled, on_accelerator=[True] * len(pickled.tensors))

    def _toggled(self, at_save: Mapping[StateKey, Any]) -> frozenset[StateKey]:
        before, at_start = self._state_before, self._state_at_start
        return frozenset(key for key, value in before.items() if at_start.get(key) != value == at_save.get(key))

    def _live_state(self, reference: Reference) -> LiveState:
        if isinstance(reference.record, Skipped):
            return LiveState({}, {})
        if reference.is_example:
            return LiveState(state := self._copier.copy(_STATE_BYTES), state)
        at_save = self._copier.copy(copied_bytes(self._state_at_start) + _STATE_GROWTH_BYTES)
        return LiveState(self._state_at_start, at_save, self._toggled(at_save))

    def _why_no_record(self) -> Skipped:
        if isinstance(self._latest, Skipped):
            return self._latest
        if self._is_recording:
            return Skipped("the file was saved in the middle of a validation", expected=True)
        if self._trainer.state.fn != "fit":
            return Skipped(f"the {self._stage} had no batch", expected=True)
        absent = "no validation has run yet" if self._trainer.enable_validation else "the fit has no validation loader"
        fix = "set self.example_input_array to an input of forward, or give fit a validation loader; one batch will do."
        return Skipped(absent, expected=True, fix=fix)

    def _reference(self, run: RunInfo) -> Reference:
        """The reference without its weights, state and layers."""
        trainer, device, latest = self._trainer, self._trainer.strategy.root_device, self._finished()
        dtype = modules.float_dtype(self._model)
        reference = Reference(
            weights=LiveWeights({}),
            state=LiveState({}, {}),
            device=str(device),
            dtype=dtype,
            precision=live_precision(
                str(trainer.precision), {dtype, *(latest.watcher.dtypes if latest else ())}, device
            ),
            record=latest.record if latest else self._why_no_record(),
            by_time=self._by_time,
            run=run,
            stage=self._stage,
        )
        if latest is not None:
            return dataclasses.replace(
                reference,
                batches=latest.spool.batches,
                lengths=latest.lengths,
                whole=latest.whole,
                batch_size=latest.batch_size,
            )
        if trainer.state.fn == "fit" and (example := self._example()) is not None:
            record = EvalRecord([[StepRecord({}, {}, [], None, None)]])
            return dataclasses.replace(reference, record=record, batches=[[example]], lengths=[1], is_example=True)
        return reference

    def _script_definitions(self, checkpoint: Mapping[str, Any]) -> Pickled:
        small = {key: value for key, value in checkpoint.items() if key not in ("state_dict", "optimizer_states")}
        return dumps(script_definitions(small), code_references(self._definitions))

    def _run_info(self, definitions: Pickled, run_id: str) -> RunInfo:
        trainer, optimizers = self._trainer, self._trainer.optimizers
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
            definitions=definitions,
        )

    def _record_layers(self, weights: Mapping[str, Tensor] | None = None) -> layer_outputs.LayerOutputs | Skipped:
        """Run a clone of the model on the latest validation's first calls. Call it only once training is over."""
        latest, device = self._latest, self._trainer.strategy.root_device
        if self._sharded:
            return Skipped("the model is sharded over several processes", expected=True)
        if (example := self._example()) is not None:
            in_eval = dict.fromkeys(modules.layers(self._model), False)
            return layer_outputs.record_layers(
                self._model, [layer_outputs.Call("", example)], in_eval, device, self._definitions, weights
            )
        if not isinstance(latest, Recording) or not (latest.calls.calls or latest.calls.left_out):
            compiled = internals.has_compiled_steps(vars(self._model))
            return Skipped("its steps are compiled" if compiled else "the step calls no layer", expected=True)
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
