"""Decide which validations to record, and put together the reference for each checkpoint."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import IO, TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from lightning_devguard.compat import lightning as internals
from lightning_devguard.findings import Finding, format_error
from lightning_devguard.inputs.statistics import InputStatistics
from lightning_devguard.parity.layer_outputs import CALL_BYTES, LayerOutputs, cpu_copy, no_side_effects, record_layers
from lightning_devguard.parity.load_spec import LoadSpec, make_load_spec
from lightning_devguard.parity.precision import live_precision
from lightning_devguard.parity.recording import Recording
from lightning_devguard.parity.reference import (
    LOAD_SPEC_ENTRY,
    SIDECAR_BYTES,
    LiveState,
    LiveWeights,
    Reference,
    RunInfo,
    to_bytes,
    write_sidecar,
)
from lightning_devguard.parity.report import Skipped
from lightning_devguard.parity.serialization import code_references, dumps, script_definitions
from lightning_devguard.parity.state_copies import StateCopier, copied_bytes
from lightning_devguard.parity.worker.check_layers import check_layers
from lightning_devguard.settings import Settings
from lightning_devguard.state import modules, tree
from lightning_devguard.state.checksums import WeightSnapshot, swapped_keys
from lightning_devguard.state.unsaved import StateKey, is_immutable, unsaved_state

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

# Shares of a sidecar's budget. The recorded steps get what the others leave.
_LOAD_SPEC_BYTES = 24_000_000
_STATE_BYTES = 12_000_000
_LAYER_BYTES = CALL_BYTES + 13_000_000
_CHANGED_WEIGHT_BYTES = 2_000_000
_BYTES_PER_CHECKSUM = 300
_SWAP_SAMPLE = 256


@dataclass
class _Validation:
    """One recorded validation, and the model around it: before its hooks, at its first step and after its last."""

    weights_before: WeightSnapshot
    state_before: dict[StateKey, Any]
    recording: Recording | None = None
    weights_at_start: WeightSnapshot | None = None
    state_at_start: dict[StateKey, Any] = field(default_factory=dict)
    changed_weights: WeightSnapshot | None = None  # those that the steps changed; set once the last step has run
    changed_keys: list[str] = field(default_factory=list)
    logger_step: int = 0


@dataclass(frozen=True)
class PendingSidecar:
    """All that a sidecar will hold, copied. Training must not go on before `wait` has returned."""

    logger_step: int
    wait: Callable[[], None]
    write: Callable[[IO[bytes]], None]


class Recorder:
    """The training process's part of the reload check, on rank 0. Make it while the model is still untrained."""

    def __init__(self, trainer: "Trainer", settings: Settings) -> None:
        self.inputs: dict[str, Any] = {}
        self.limit = float("inf") if isinstance(settings.parity_batches, str) else settings.parity_batches
        self.load_spec: LoadSpec | None = None
        self._trainer, self._model, self._by_time = trainer, trainer.lightning_module, settings.parity_batches == "auto"
        self._sharded = internals.is_sharded(trainer)
        self._definitions: list[Any] = []
        if self.limit:
            datamodule = getattr(trainer, "datamodule", None)
            self.load_spec, self._definitions = make_load_spec(self._model, datamodule, settings)
        self._stored_spec = self.load_spec and self.load_spec.within(_LOAD_SPEC_BYTES)
        self._copier = StateCopier(self._model, self._definitions)
        self._running: _Validation | None = None
        self._latest: _Validation | Skipped | None = None
        self._swapped: dict[str, Tensor] = {}
        self._ends_epoch = self._has_statistics = False

    def expect_last_validation(self) -> None:
        """Only the validation that ends an epoch sees the weights that get saved. Any other can lend its batches."""
        self._ends_epoch = True

    def record_at_most(self, batches: int) -> None:
        """Record no more batches than the worker has time for, unless the user chose their number."""
        if self._by_time:
            self.limit = batches

    def on_epoch_done(self) -> None:
        self._ends_epoch = False
        if isinstance(self._latest, _Validation):
            self._latest.weights_at_start = None

    def _weights(self, *, exact: bool = False) -> WeightSnapshot:
        return WeightSnapshot(
            {} if self._sharded or not self.limit else modules.saved_tensors(self._model), exact=exact
        )

    @contextlib.contextmanager
    def _giving_up_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._running = None
            self._latest = Skipped(f"the guard failed to record the validation ({format_error(error)})", expected=False)

    @contextlib.contextmanager
    def around_validation(self) -> Iterator[None]:
        """Surrounds all of a validation's hooks, so it sees weights that one swaps in and another swaps out."""
        wants_statistics = not (self._has_statistics or self._trainer.sanity_checking)
        if not (wants_statistics or (self.limit and (self._ends_epoch or self._latest is None))):
            yield
            return
        if internals.step_that_fetches(self._model, "val"):
            reason = "validation_step fetches its own batches from `dataloader_iter`, so none can be kept"
            self._latest = Skipped(reason, expected=True)
            yield
            return
        with self._giving_up_on_error():
            before = unsaved_state(self._model) if self.limit else {}
            self._running = _Validation(self._weights(), {k: v for k, v in before.items() if is_immutable(v)})
        validation = self._running
        try:
            with internals.around_validation_steps(self._trainer, self._step):
                yield
        finally:
            self._running = None
        if validation is not None and validation is self._latest:
            with self._giving_up_on_error():
                self._find_swapped(validation)

    def _step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._running is not None and self._running.recording is None:
            with self._giving_up_on_error():
                self._begin(self._running)
        if self._running is None or self._running.recording is None:
            return step(*args, **kwargs)
        returned = self._running.recording.step(lambda: step(*args, **kwargs), args[0])
        if internals.is_last_validation_batch(self._trainer):
            self.finish_validation()
        return returned

    def _begin(self, validation: _Validation) -> None:
        trainer, spec = self._trainer, self._stored_spec
        self._latest = None  # frees the last one's batches before the new ones are copied
        validation.weights_at_start = self._weights(exact=self._ends_epoch)
        validation.state_at_start = self._copier.copy(_STATE_BYTES) if self.limit else {}
        budget = SIDECAR_BYTES - _LAYER_BYTES - 2 * _CHANGED_WEIGHT_BYTES - (spec.nbytes if spec else 0)
        budget -= 2 * copied_bytes(validation.state_at_start) + _BYTES_PER_CHECKSUM * len(validation.weights_before)
        statistics = None if self._has_statistics or trainer.sanity_checking else InputStatistics()
        validation.recording = Recording(
            trainer, self._definitions, self.limit, budget if self._by_time else float("inf"), statistics
        )

    def finish_validation(self) -> None:
        """Call this at the validation's end too: a dataloader that is shorter than its length shows no last batch."""
        validation, self._running = self._running, None
        if validation is None or validation.recording is None or validation.weights_at_start is None:
            return
        with self._giving_up_on_error():
            if (recording := validation.recording).error is not None:
                raise recording.error
            recording.finish()
            if recording.statistics is not None:
                self.inputs, self._has_statistics = recording.statistics.summary(), True
            validation.weights_at_start.wait()
            validation.changed_keys = keys = validation.weights_at_start.changed_keys(self._weights())
            tensors = modules.saved_tensors(self._model) if keys else {}
            validation.changed_weights = WeightSnapshot({key: tensors[key] for key in keys}, exact=True)
            validation.changed_weights.wait()
            validation.logger_step, self._latest = internals.logger_step(self._trainer), validation

    def _find_swapped(self, validation: _Validation) -> None:
        before, during = validation.weights_before, validation.weights_at_start
        assert during is not None
        keys = swapped_keys(before, during, self._weights()) if before.changed_keys(during) else []
        self._swapped = {key: values[:_SWAP_SAMPLE].clone() for key, values in during.values(keys).items()}
        validation.weights_before = WeightSnapshot({})
        if not self._ends_epoch:
            validation.weights_at_start = None

    def sidecar_for(self, checkpoint: Mapping[str, Any], run_id: str, *, training_is_over: bool) -> PendingSidecar:
        """Copy what the check of `checkpoint` needs. Hashing and pickling are left to whoever writes it."""
        in_file = modules.state_dict_tensors(checkpoint["state_dict"])
        saved = WeightSnapshot(in_file, exact=True) if self._sharded else self._weights(exact=True)
        validation = self._latest if isinstance(self._latest, _Validation) else None
        weights = self._live_weights(saved, validation, _weights_are_set_aside(checkpoint, self._model))
        reference = self._reference(validation, self._run_info(checkpoint, run_id))
        # After training on the CPU, outputs that were recorded with the saved weights already show all there is to see.
        if training_is_over and (reference.device != "cpu" or weights().saved != weights().validated):
            reference = dataclasses.replace(reference, layers=self.record_layers(in_file))
        spec, spool = self._stored_spec, validation and validation.recording and validation.recording.spool

        def write(file: IO[bytes]) -> None:
            def entries() -> Iterator[tuple[str, bytes]]:
                yield from [(LOAD_SPEC_ENTRY, to_bytes(spec))] if spec else []
                yield from spool.entries() if spool else []

            write_sidecar(file, dataclasses.replace(reference, weights=weights()), entries())

        if validation is not None and validation.weights_at_start is not None:
            return PendingSidecar(validation.logger_step, saved.wait, write)
        return PendingSidecar(max(0, internals.logger_step(self._trainer) - 1), saved.wait, write)

    def _live_weights(
        self, saved: WeightSnapshot, validation: _Validation | None, set_aside: bool
    ) -> Callable[[], LiveWeights]:
        """A function that hashes the snapshots, on whichever thread calls it."""
        at_start, swapped, sharded = validation.weights_at_start if validation else None, self._swapped, self._sharded

        def hashed() -> LiveWeights:
            checksums = saved.checksums()
            if validation is None or at_start is None or validation.changed_weights is None:
                return LiveWeights(checksums, None, swapped, {}, set_aside)
            validated = checksums if sharded else at_start.checksums() | validation.changed_weights.checksums()
            copies = at_start.whole_tensors(validation.changed_keys)
            if sum(copy.nbytes for copy in copies.values()) > _CHANGED_WEIGHT_BYTES:
                copies = {}
            first = {key: copies.get(key) for key in validation.changed_keys}
            return LiveWeights(checksums, validated, swapped, first, set_aside)

        return hashed

    def _reference(self, validation: _Validation | None, run: RunInfo) -> Reference:
        """The reference without its weights and layers."""
        trainer, device, recording = (
            self._trainer,
            self._trainer.strategy.root_device,
            validation and validation.recording,
        )
        at_start = validation.state_at_start if validation else {}
        room = copied_bytes(at_start) + _CHANGED_WEIGHT_BYTES if validation else _STATE_BYTES
        at_save = self._copier.copy(min(room, _STATE_BYTES))
        before = validation.state_before if validation else {}
        toggled = frozenset(key for key, value in before.items() if at_start.get(key) != value == at_save.get(key))
        dtypes = {parameter.dtype for parameter in self._model.parameters()} or {torch.float32}
        dtypes |= recording.watcher.autocast_dtypes if recording else set()
        absent = "no validation has run yet" if trainer.enable_validation else "the fit has no validation loader"
        reference = Reference(
            LiveWeights({}),
            LiveState(at_start, at_save, toggled),
            str(device),
            modules.float_dtype(self._model),
            live_precision(str(trainer.precision), dtypes, device),
            self._latest if isinstance(self._latest, Skipped) else Skipped(absent, expected=True),
            by_time=self._by_time,
            run=run,
        )
        if not recording:
            return reference
        batches, lengths, whole = recording.spool.batches, recording.lengths, recording.whole
        return dataclasses.replace(reference, record=recording.record, batches=batches, lengths=lengths, whole=whole)

    def _run_info(self, checkpoint: Mapping[str, Any], run_id: str) -> RunInfo:
        trainer, optimizers = self._trainer, self._trainer.optimizers
        rest = {
            key: value for key, value in checkpoint.items() if key not in ("state_dict", "optimizer_states", "loops")
        }
        scheduled = [config.scheduler.optimizer for config in trainer.lr_scheduler_configs]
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
            definitions=dumps(script_definitions(rest), code_references(self._definitions)),
        )

    def record_layers(self, weights: Mapping[str, Tensor] | None = None) -> LayerOutputs | Skipped:
        """Run a clone of the model on the latest validation's first calls. Call it only once training is over."""
        recording = self._latest.recording if isinstance(self._latest, _Validation) else None
        if self._sharded:
            return Skipped("the model is sharded over several processes", expected=True)
        if recording is None or not (recording.calls.calls or recording.calls.left_out):
            compiled = internals.has_compiled_steps(vars(self._model))
            return Skipped("its steps are compiled" if compiled else "validation_step calls no layer", expected=True)
        device, calls = self._trainer.strategy.root_device, recording.calls
        layers = record_layers(self._model, calls.calls, recording.record.modes, device, self._definitions, weights)
        if isinstance(layers, LayerOutputs):
            layers.left_out.extend(calls.left_out)
        return layers

    def diverging_layer(self) -> list[Finding]:
        """Compare the live model on its device with a CPU copy, in this process. Call it only once training is over."""
        if isinstance(layers := self.record_layers(), Skipped):
            return []
        device = self._trainer.strategy.root_device
        with no_side_effects(device):
            findings, _ = check_layers(cpu_copy(self._model), layers, str(device), self._definitions)
        return [finding for finding in findings if finding.kind == "device-divergence"]


def _weights_are_set_aside(checkpoint: Mapping[str, Any], model: nn.Module) -> bool:
    """Whether `state_dict` holds other weights on purpose, such as an average, and the live ones lie elsewhere."""

    def addresses(values: Any) -> set[int]:
        return {one.data_ptr() for one in values if isinstance(one, Tensor) and one.layout is torch.strided}

    live = addresses(parameter for parameter in model.parameters() if not nn.parameter.is_lazy(parameter))
    if live <= addresses(checkpoint["state_dict"].values()):
        return False
    others = (value for key, value in checkpoint.items() if key not in ("state_dict", "optimizer_states"))
    return any(
        live <= addresses(t for _, t in tree.tensors(value, "", budget=4 * len(live) + 10_000)) for value in others
    )
