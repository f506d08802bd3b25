"""Record each evaluation, and put together the sidecar for each checkpoint."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import IO, TYPE_CHECKING, Any

from torch import Tensor

from lightning_devguard.compat import lightning as internals
from lightning_devguard.compat.events import Event, Events
from lightning_devguard.findings import Finding, format_error
from lightning_devguard.parity.layer_comparison import check_layers
from lightning_devguard.parity.logged_findings import metrics_not_reset
from lightning_devguard.parity.record import layer_outputs
from lightning_devguard.parity.record.constructor import needs_unsaved_argument
from lightning_devguard.parity.record.live_run import Inputs, LiveRun
from lightning_devguard.parity.record.load_spec import LoadSpec, make_load_spec
from lightning_devguard.parity.record.recording import Limits, RecordedSteps, Recording
from lightning_devguard.parity.record.reference import SIDECAR_BYTES, LiveState, LiveWeights, Reference, write_sidecar
from lightning_devguard.parity.record.state_copies import StateCopier, copied_bytes
from lightning_devguard.parity.record.weight_tracker import CHANGED_WEIGHT_BYTES, WeightTracker
from lightning_devguard.parity.report import Skipped
from lightning_devguard.settings import Settings
from lightning_devguard.state import modules
from lightning_devguard.state.checksums import WeightSnapshot
from lightning_devguard.state.input_statistics import InputStatistics
from lightning_devguard.state.unsaved import StateKey, is_immutable, unsaved_state

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

# Shares of a sidecar's budget. The recorded steps get what the others leave.
_LOAD_SPEC_BYTES = 16_000_000
_STATE_BYTES = 10_000_000
_STATE_GROWTH_BYTES = 2_000_000
_LAYER_BYTES = layer_outputs.CALL_BYTES + 13_000_000
_BYTES_PER_CHECKSUM = 300
# Batches go to disk only while it has room for the weights this many times over: three checkpoints with Adam's state.
_SPARE_MODELS = 10


@dataclass(frozen=True)
class PendingSidecar:
    """All that a sidecar will hold, copied. Training must not go on before `wait` has returned.

    Attributes:
        left_out: On the host, the tensors that the checkpoint lacks, of a model whose constructor is passed weights.
        model_bytes: The model's size once it is reloaded, which is in float32 at least.
    """

    wait: Callable[[], None]
    write: Callable[[IO[bytes]], None]
    weights: Callable[[], LiveWeights]
    left_out: dict[str, Tensor]
    model_bytes: int


@dataclass(frozen=True)
class _StateAtStart:
    """The unsaved state as an evaluation's first step found it, and its scalars from before the start hooks."""

    copies: dict[StateKey, Any]
    before_hooks: dict[StateKey, Any]

    def until(self, at_save: dict[StateKey, Any], at_layers: dict[StateKey, Any] | None = None) -> LiveState:
        before = self.before_hooks.items()
        toggled = frozenset(key for key, value in before if self.copies.get(key) != value == at_save.get(key))
        return LiveState(self.copies, at_save, toggled, at_layers)


@dataclass(frozen=True)
class _Starting:
    """An evaluation whose start hooks are running."""

    before_hooks: dict[StateKey, Any]


@dataclass(frozen=True)
class _Running:
    """An evaluation whose steps are running."""

    recording: Recording
    start: _StateAtStart


@dataclass(frozen=True)
class _Finished:
    """An evaluation whose last step has run."""

    steps: RecordedSteps
    start: _StateAtStart


class Recorder:
    """The training process's part of the reload check, on rank 0. Make it while the model is still untrained.

    The latest evaluation goes from `_Starting` over `_Running` to `_Finished`, or becomes `Skipped` on the way.

    Attributes:
        inputs: The statistics of the validation data, for the manifest.
        logger_step: The logger's step at the latest validation, until training goes on.
        validated_at: The global step of the latest validation.
        findings: What the latest validation has shown by itself.
    """

    def __init__(self, trainer: "Trainer", events: Events, settings: Settings, stage: str = "validation") -> None:
        model = trainer.lightning_module
        self.inputs: dict[str, Any] = {}
        self.logger_step: int | None = None
        self.validated_at: int | None = None
        self.findings: list[Finding] = []
        self.load_spec: LoadSpec | None = None
        self._events = events
        self._most_batches = math.inf if isinstance(settings.parity_batches, str) else settings.parity_batches
        self._weights = WeightTracker(model, sharded=internals.is_sharded(trainer) or not self._most_batches)
        definitions: list[Any] = []
        if self._most_batches:
            datamodule = getattr(trainer, "datamodule", None)
            self.load_spec, definitions = make_load_spec(model, datamodule, settings, str(trainer.strategy.root_device))
            if needs_unsaved_argument(type(model), model.hparams):
                self._weights.before_training()
        self._run = LiveRun(trainer, stage, definitions, by_time=settings.parity_batches == "auto")
        self._copier = StateCopier(model, definitions)
        self._evaluation: _Starting | _Running | _Finished | Skipped | None = None
        self._validations = 0

    def record_at_most(self, batches: int) -> None:
        """Record no more batches than the worker has time for, unless the user chose their number."""
        if self._run.by_time:
            self._most_batches = batches

    def on_training_resumed(self) -> None:
        """Training changes the weights, so the recorded outputs are stale. The batches can still be replayed."""
        self.logger_step = None
        self._weights.forget_validation()

    @contextlib.contextmanager
    def around_evaluation(self) -> Iterator[None]:
        """Surrounds all of an evaluation's hooks, so it sees what one swaps in and another swaps out."""
        if not (self._most_batches or self._wants_statistics):
            yield
            return
        with self._giving_up_on_error():
            self._evaluation = None  # frees the last one's batches before the new ones are copied
            self._evaluation = self._start()
        step = Event.TEST_STEP if self._run.stage == "test" else Event.VALIDATION_STEP
        with self._events.through(step, self._step, "recording a step"):
            yield
        self.finish_evaluation()
        with self._giving_up_on_error():
            self._weights.after_validation()

    def finish_evaluation(self) -> None:
        """Call this before the end hooks too: a dataloader that is shorter than its length shows no last batch."""
        if isinstance(self._evaluation, _Starting):  # it had no batch
            self._evaluation = None
        elif isinstance(self._evaluation, _Running):
            with self._giving_up_on_error():
                self._evaluation = self._finish(self._evaluation)

    def sidecar_for(self, checkpoint: Mapping[str, Any], run_id: str, *, training_is_over: bool) -> PendingSidecar:
        """Copy what the check of `checkpoint` needs. Hashing and pickling are left to whoever writes it."""
        saved, weights = self._weights.at_save(checkpoint)
        inputs = self._inputs()
        reference = self._run.reference(inputs, run_id, self._run.script_definitions(checkpoint))
        reference = dataclasses.replace(reference, state=self._state_until_now(reference), is_last=training_is_over)
        if self._validations > 1 and not training_is_over:  # only the first and the last check try other batches
            reference = dataclasses.replace(reference, batch_size=0)
        in_file = modules.state_dict_tensors(checkpoint["state_dict"])
        # After training on the CPU, outputs that were recorded with the saved weights already show all there is to see.
        if training_is_over and (reference.device != "cpu" or not weights().were_validated):
            reference = dataclasses.replace(reference, layers=self._run.layers(inputs, in_file))
        return self._pending(reference, inputs, saved, weights, set(in_file))

    def before_evaluating(self, checkpoint: Mapping[str, Any], run_id: str) -> Callable[[], PendingSidecar]:
        """For a model that has loaded `checkpoint`, of which nothing is kept. Call the result after the evaluation."""
        loaded = self._weights.snapshot()
        state = self._copier.copy(_STATE_BYTES)
        keys = set(modules.state_dict_tensors(checkpoint["state_dict"]))
        definitions = self._run.script_definitions(checkpoint)

        def sidecar() -> PendingSidecar:
            weights = self._weights.as_loaded(loaded, keys)
            inputs = self._inputs()
            reference = self._run.reference(inputs, run_id, definitions)
            layers: layer_outputs.LayerOutputs | Skipped | None = None
            at_layers = None
            if reference.device != "cpu" and (weights.swapped or loaded.changed_keys(self._weights.snapshot())):
                layers = Skipped(f"the {self._run.stage} has changed the live weights", expected=True)
            elif reference.device != "cpu":
                layers = self._run.layers(inputs)
                at_layers = self._copier.copy(_STATE_GROWTH_BYTES + copied_bytes(state))
            start = self._evaluation.start if isinstance(self._evaluation, _Finished) else _StateAtStart({}, {})
            reference = dataclasses.replace(reference, state=start.until(state, at_layers), layers=layers)
            return self._pending(reference, inputs, loaded, lambda: weights, keys)

        return sidecar

    def diverging_layer(self) -> list[Finding]:
        """Compare the live model on its device with a CPU copy, in this process. Call it only once training is over."""
        layers = self._run.layers(self._inputs())
        if isinstance(layers, Skipped):
            return []
        trainer = self._run.trainer
        device = trainer.strategy.root_device
        with layer_outputs.no_side_effects(device):
            on_cpu = layer_outputs.cpu_copy(trainer.lightning_module)
            findings, _ = check_layers(on_cpu, layers, str(device), self._run.definitions)
        return [finding for finding in findings if finding.kind == "device-divergence"]

    @property
    def _wants_statistics(self) -> bool:
        """They are taken in a fit's first real validation."""
        trainer = self._run.trainer
        return trainer.state.fn == "fit" and not self._validations and not trainer.sanity_checking

    @property
    def _stored_spec(self) -> LoadSpec | None:
        return self.load_spec.within(_LOAD_SPEC_BYTES) if self.load_spec else None

    @contextlib.contextmanager
    def _giving_up_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            reason = f"the guard failed to record the {self._run.stage} ({format_error(error)})"
            self._evaluation = Skipped(reason, expected=False)
            self._weights.forget_validation()

    def _start(self) -> _Starting | Skipped:
        trainer = self._run.trainer
        model = trainer.lightning_module
        if fetching := internals.step_that_fetches(model, "test" if self._run.stage == "test" else "val"):
            reason = f"{fetching} fetches its own batches from `dataloader_iter`, so none can be kept"
            return Skipped(reason, expected=True)
        classes = {type(layer) for _, layer in modules.named_layers(model)}
        may_swap = bool(self._most_batches) and internals.may_change_model(trainer, self._run.stage, classes)
        self._weights.before_validation(may_swap=may_swap)
        state = unsaved_state(model) if may_swap else {}
        return _Starting({key: value for key, value in state.items() if is_immutable(value)})

    def _step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if isinstance(self._evaluation, _Starting):
            with self._giving_up_on_error():
                self._evaluation = self._begin_steps(self._evaluation)
        if not isinstance(self._evaluation, _Running):
            return step(*args, **kwargs)
        returned = self._evaluation.recording.step(lambda: step(*args, **kwargs), args[0])
        if internals.is_last_evaluation_batch(self._run.trainer):
            self.finish_evaluation()
        return returned

    def _begin_steps(self, starting: _Starting) -> _Running:
        trainer = self._run.trainer
        weights = self._weights.at_first_step(may_be_saved=not trainer.sanity_checking)
        state = self._copier.copy(_STATE_BYTES) if self._most_batches else {}
        spec = self._stored_spec
        others = _LAYER_BYTES + CHANGED_WEIGHT_BYTES + _BYTES_PER_CHECKSUM * len(weights.keys)
        others += 2 * copied_bytes(state) + _STATE_GROWTH_BYTES + (spec.nbytes if spec else 0)
        limits = Limits(
            batches=self._most_batches,
            nbytes=SIDECAR_BYTES - others if self._run.by_time else math.inf,
            spare_disk_bytes=_SPARE_MODELS * weights.reloaded_bytes,
        )
        statistics = InputStatistics() if self._wants_statistics else None
        recording = Recording(trainer, self._run.definitions, limits, statistics)
        return _Running(recording, _StateAtStart(state, starting.before_hooks))

    def _finish(self, running: _Running) -> _Finished:
        trainer = self._run.trainer
        recording = running.recording
        steps = recording.finish()
        if recording.statistics is not None:
            self.inputs = recording.statistics.summary()
        if not trainer.sanity_checking:
            self._weights.after_last_step()
            self._validations += 1
            self.logger_step = internals.logger_step(trainer)
            self.validated_at = trainer.global_step
            self.findings = metrics_not_reset(trainer, recording.metrics, self._run.stage)
        return _Finished(steps, running.start)

    def _inputs(self) -> Inputs:
        if self._evaluation is None:
            return self._run.inputs_without_evaluation()
        if isinstance(self._evaluation, _Finished):
            return self._evaluation.steps
        if isinstance(self._evaluation, Skipped):
            return self._evaluation
        return Skipped("the file was saved in the middle of a validation", expected=True)

    def _state_until_now(self, reference: Reference) -> LiveState:
        if isinstance(self._evaluation, _Finished):
            start = self._evaluation.start
            return start.until(self._copier.copy(copied_bytes(start.copies) + _STATE_GROWTH_BYTES))
        state = self._copier.copy(_STATE_BYTES) if reference.is_example else {}
        return LiveState(state, state)

    def _pending(
        self,
        reference: Reference,
        inputs: Inputs,
        snapshot: WeightSnapshot,
        weights: Callable[[], LiveWeights],
        in_file: set[str],
    ) -> PendingSidecar:
        spec = self._stored_spec

        def write(file: IO[bytes]) -> None:
            on_disk = inputs.store.entries() if isinstance(inputs, RecordedSteps) else ()
            write_sidecar(file, dataclasses.replace(reference, weights=weights()), spec, on_disk)

        left_out = self._weights.left_out_of(in_file)
        return PendingSidecar(snapshot.wait, write, weights, left_out, snapshot.reloaded_bytes)
