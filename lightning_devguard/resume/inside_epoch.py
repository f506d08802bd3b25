"""What a resume inside an epoch needs beyond one at its end: the data's place, running metrics and pending work."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import Tensor

from lightning_devguard.compat import loops
from lightning_devguard.compat.lightning import around_evaluation, is_sharded
from lightning_devguard.findings import Finding, FindingLog, format_names
from lightning_devguard.resume import running_metrics
from lightning_devguard.resume.data.position import DataPosition, TrainingData
from lightning_devguard.resume.epoch_attributes import EpochAttributes, has_own_hook
from lightning_devguard.resume.optimizers import parameters_of
from lightning_devguard.resume.process_state import ProcessState, capture_process
from lightning_devguard.resume.rng_state import find_generators, named_callbacks
from lightning_devguard.state.checksums import WeightSnapshot
from lightning_devguard.state.modules import stored_tensors
from lightning_devguard.state.tree import map_plain

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


@dataclass(frozen=True)
class EpochState:
    """One process's part. Stored in checkpoints under these field names, so plain data only."""

    data: dict[str, Any] | None  # None once the epoch has no batch left
    metrics: dict[str, Any]
    attributes: list[Any]  # that the epoch's hooks set or reset
    gradients: list[list[Tensor | None]]  # by optimizer, if they are being accumulated
    validation_pending: bool
    changed_at_stop: list[str]  # the weights that end hooks changed when the epoch was cut short


@dataclass(frozen=True)
class _ValidationStart:
    process: ProcessState
    generators: dict[str, Any]
    torchmetrics: dict[str, Any]
    only_to_stop: bool


@dataclass(frozen=True)
class _Stop:
    """A run that stops inside an epoch calls the epoch's end hooks, which a longer one does not. This precedes them."""

    process: ProcessState
    epoch: EpochState
    schedulers: list[dict[str, Any]]
    groups: list[list[dict[str, Any]]]
    callbacks: dict[str, Any]
    weights: WeightSnapshot | None


class EpochTracker:
    """Follows the epochs of one fit, so that it can be saved after any batch, or during a validation."""

    def __init__(self, trainer: "Trainer", log: FindingLog, data: TrainingData) -> None:
        self._trainer, self._log, self._data = trainer, log, data
        self._attributes = EpochAttributes(trainer, log)
        self._generators: dict[str, Any] = {}  # as last found, since the search walks the whole model
        self._validation: _ValidationStart | None = None
        self._stop: _Stop | None = None
        self._patches = contextlib.ExitStack()
        self._patches.enter_context(loops.around_each_epoch_start(trainer, self._around_epoch_start))
        self._patches.enter_context(around_evaluation(trainer, self._around_validation))
        self._patches.enter_context(loops.after_batches(trainer, self._note_stop))

    def capture(self) -> tuple[ProcessState, EpochState | None]:
        """This process's state at the point where a resume will go on. At an epoch's end there is no second part."""
        trainer, start, stop = self._trainer, self._validation, self._stop
        if stop is not None:
            now = stop.weights and WeightSnapshot(stored_tensors(trainer.lightning_module))
            changed = list(now.changed_keys(stop.weights)) if now and stop.weights else []
            return stop.process, dataclasses.replace(stop.epoch, changed_at_stop=changed)
        self._generators = find_generators(trainer)
        process = capture_process(trainer, self._generators)
        if not loops.inside_epoch(trainer):
            return process, None
        if start is None:
            return process, self._epoch_state(running_metrics.copy_torchmetrics(trainer), validation_pending=False)
        # A generator that has been replaced since the last search is taken as it is now.
        replaced = {key for key, generator in start.generators.items() if self._generators.get(key) != generator}
        streams = process.streams | {key: state for key, state in start.process.streams.items() if key not in replaced}
        epoch = self._epoch_state(start.torchmetrics, validation_pending=not start.only_to_stop)
        return dataclasses.replace(start.process, streams=streams), epoch

    def prepare(self, checkpoint: dict[str, Any]) -> None:
        """Set the loop counters of `checkpoint` to where training goes on, and undo a stop's end hooks in it."""
        if loops.inside_epoch(self._trainer):
            return
        if not loops.epoch_was_cut_short(self._trainer):
            loops.mark_epoch_finished(checkpoint)
            return
        loops.mark_epoch_unfinished(checkpoint)
        if (stop := self._stop) is not None:
            if len(stop.schedulers) == len(checkpoint.get("lr_schedulers", ())):
                checkpoint["lr_schedulers"] = stop.schedulers
            for state, groups in zip(checkpoint.get("optimizer_states", ()), stop.groups, strict=False):
                for group, options in zip(state.get("param_groups", ()), groups, strict=False):
                    group.update({name: value for name, value in options.items() if name in group})
            checkpoint.get("callbacks", {}).update(stop.callbacks)

    def restore(self, saved: Sequence[EpochState], position: loops.Position, total: int | None) -> list[Finding]:
        """Go on inside the saved epoch of `total` batches. The random state and a pending validation are left to do."""
        trainer = self._trainer
        own = saved[trainer.global_rank % len(saved)]
        findings = list(self._attributes.restore(own.attributes))
        if places := [DataPosition.of(one.data) for one in saved if one.data]:
            findings += self._data.restore(places, position, total, self._attributes.undone_in_loaders)
        else:
            self._data.release()
        # Another number of processes would count a share of the batches twice, or not at all. With no batch
        # left, end hooks still need something to read.
        if len(saved) == trainer.world_size or not places:
            self._patches.enter_context(running_metrics.restore_metrics(trainer, own.metrics))
        self._restore_gradients([own] if len(saved) == trainer.world_size else saved)
        if own.changed_at_stop:
            message = (
                f"The saved run stopped inside this epoch, and its on_train_epoch_end then changed "
                f"{format_names(own.changed_at_stop)}. An unbroken run does that only at the epoch's end."
            )
            fix = "return early from that hook unless trainer.is_last_batch."
            findings.append(Finding("warning", "epoch-ended-twice", "on_train_epoch_end", message, fix))
        return findings

    def close(self) -> None:
        self._patches.close()

    def _epoch_state(self, torchmetrics: dict[str, Any], *, validation_pending: bool) -> EpochState:
        trainer, gradients = self._trainer, []
        if loops.gradients_pending(trainer) and not is_sharded(trainer):
            gradients = [
                [None if p.grad is None else p.grad.detach().to("cpu", copy=True) for p in parameters_of(optimizer)]
                for optimizer in trainer.optimizers
            ]
        data = None if loops.after_last_batch(trainer) else self._data.position().to_dict()
        metrics = running_metrics.capture_metrics(trainer, torchmetrics)
        return EpochState(data, metrics, self._attributes.save(), gradients, validation_pending, [])

    def _restore_gradients(self, saved: Sequence[EpochState]) -> None:
        """Give each parameter the mean of the `saved` processes' gradients, as their next step would."""
        for index, optimizer in enumerate(self._trainer.optimizers if saved[0].gradients else ()):
            for parameter, *own in zip(
                parameters_of(optimizer), *(one.gradients[index] for one in saved), strict=False
            ):
                if found := [gradient for gradient in own if gradient is not None]:
                    parameter.grad = (sum(found[1:], found[0]) / len(saved)).to(parameter)

    @contextlib.contextmanager
    def _around_epoch_start(self) -> Iterator[None]:
        self._stop = self._validation = None
        with self._attributes.watching():
            yield

    @contextlib.contextmanager
    def _around_validation(self) -> Iterator[None]:
        trainer, start = self._trainer, None
        if trainer.validating:
            with self._log.warn_on_error("recording the random state"):
                generators = self._generators = self._generators or find_generators(trainer)
                process, metrics = capture_process(trainer, generators), running_metrics.copy_torchmetrics(trainer)
                start = _ValidationStart(process, generators, metrics, loops.validates_only_to_stop(trainer))
        self._validation = start
        yield
        # A longer run would not have had the validation that comes with a stop, so a resume goes on from before it.
        self._validation = start if start and start.only_to_stop and loops.epoch_was_cut_short(trainer) else None

    def _note_stop(self) -> None:
        trainer, model = self._trainer, self._trainer.lightning_module
        self._stop = None
        if not (loops.epoch_was_cut_short(trainer) and loops.inside_epoch(trainer)):
            return
        with self._log.warn_on_error("recording the place in the epoch"):
            process, epoch = self.capture()
            assert epoch is not None
            callbacks = [one for one in named_callbacks(trainer).values() if has_own_hook(one, "on_train_epoch_end")]
            may_change = (callbacks or has_own_hook(model, "on_train_epoch_end")) and not is_sharded(trainer)
            # A checkpoint callback's state names its files, so it has to follow what the hook does to them.
            callbacks = [one for one in callbacks if one not in trainer.checkpoint_callbacks]
            states = {one.state_key: one.state_dict() for one in (*callbacks, *trainer.early_stopping_callbacks)}
            groups = [
                [{name: value for name, value in group.items() if name != "params"} for group in optimizer.param_groups]
                for optimizer in trainer.optimizers
            ]
            self._stop = _Stop(
                process,
                epoch,
                schedulers=[_copied(config.scheduler.state_dict()) for config in trainer.lr_scheduler_configs],
                groups=_copied(groups),
                callbacks=_copied({key: state for key, state in states.items() if state}),
                weights=WeightSnapshot(stored_tensors(model)) if may_change else None,
            )


def _copied(state: Any) -> Any:
    """Its containers and tensors only: a scheduler's state may name other live objects."""
    return map_plain(lambda value: value.detach().clone() if isinstance(value, Tensor) else value, state)
