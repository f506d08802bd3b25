"""Manages the resume of one Trainer call, and records the state that a later resume will need."""

import contextlib
import functools
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from lightning_devguard.compat import loops
from lightning_devguard.compat.patching import patched
from lightning_devguard.files.manifest import Manifest
from lightning_devguard.files.placeholders import RefusedEntry
from lightning_devguard.files.read import manifest_of
from lightning_devguard.findings import Finding, FindingLog, echo
from lightning_devguard.resume import adapt, process_state, warnings
from lightning_devguard.resume.data.datasets import Datasets, dataset_changes, describe_datasets
from lightning_devguard.resume.data.position import TrainingData
from lightning_devguard.resume.data.requests import LoaderRequests
from lightning_devguard.resume.inside_epoch import EpochTracker
from lightning_devguard.resume.load import (
    dropped_note,
    explain_dropped_entries,
    find_matching_checkpoint,
    open_checkpoint,
)
from lightning_devguard.resume.rng_state import restore_rng_state
from lightning_devguard.resume.run_config import current_config
from lightning_devguard.resume.saved_run import SavedRun, gather, has_place_in_epoch

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

# The titles under which a resume prints its findings.
_CHANGED = "Changed"
_ADAPTED = "Adapted"
_DRIFT = "Will drift"


class Resumer:
    """Built in `Callback.setup`. Without a `ckpt_path` it changes nothing."""

    def __init__(self, trainer: "Trainer", log: FindingLog, dirpath: str | os.PathLike[str] | None = None) -> None:
        self._trainer, self._log, self._dirpath, self._path = trainer, log, dirpath, ""
        self._checkpoint: dict[str, Any] | None = None
        self._saved: SavedRun | None = None
        self._manifest: Manifest | None = None
        self._report: dict[str, list[Finding]] = defaultdict(list)  # by title; gathered over several hooks
        self._dropped: list[RefusedEntry] = []
        self._patches = contextlib.ExitStack()
        self._patches.enter_context(loops.around_restore(trainer, self._around_restore))
        self._first_datasets: Datasets = {}  # as training started
        self._reentering = False
        if trainer.state.fn == "fit":
            self._data = TrainingData(trainer, log, self._before_batches)
            self._patches.callback(self._data.close)
            self._requests = LoaderRequests(trainer, log)
            self._patches.callback(self._requests.close)
            self._epochs = EpochTracker(trainer, log, self._data)
            self._patches.callback(self._epochs.close)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if checkpoint is not self._checkpoint or self._saved is None:
            return
        with self._log.warn_on_error("preparing the resume"):
            self._report[_DRIFT].extend(warnings.forgotten_best_scores(self._trainer, checkpoint))
            if self._saved.position and self._saved.position.between_epochs:
                loops.mark_epoch_finished(checkpoint)
            elif self._saved.epoch:
                loops.drop_loader_states(checkpoint)
            if self._saved.epoch or (
                self._saved.processes and self._saved.position and self._saved.position.between_epochs
            ):
                self._data.hold_back()
            if draws := self._saved.loader_draws:
                self._requests.repeat(draws[self._trainer.global_rank % len(draws)])

    def manifest_of(self, checkpoint: dict[str, Any]) -> Manifest | None:
        """That of the file which the fit resumes from, or of its portable match. A tuner's own file has none."""
        return self._manifest if checkpoint is self._checkpoint else None

    def on_fit_start(self) -> None:
        checkpoint, self._checkpoint = self._checkpoint, None
        if checkpoint is None or self._saved is None:
            return
        with self._log.warn_on_error("adapting the optimizers"):
            self._report[_ADAPTED].extend(adapt.adapt_optimizers(self._trainer, checkpoint))
            self._report[_DRIFT].extend(warnings.schedule_drift(self._trainer, checkpoint))
        if self._saved.processes:
            kept = functools.partial(process_state.restore_buffers_on_exit, self._trainer.lightning_module)
            self._patches.enter_context(loops.around_sanity_check(self._trainer, kept))

    def on_train_start(self) -> None:
        trainer, saved = self._trainer, self._saved
        self._checkpoint = None
        with self._log.warn_on_error("measuring the datasets"):
            self._first_datasets = describe_datasets(trainer)
        if saved is None:
            return
        with self._log.warn_on_error("comparing this run with the saved one"):
            old, new = saved.config, current_config(trainer)
            self._report[_CHANGED].extend(warnings.hardware_changes(old, new))
            drift = self._report[_DRIFT]
            drift[:0] = [*warnings.precision_drift(old, new), *warnings.batch_drift(trainer, old, new)]
            # The datasets are those of rank 0, and each reload may bring others.
            if trainer.is_global_zero and (saved.epoch or not trainer.reload_dataloaders_every_n_epochs):  # type: ignore[attr-defined]
                drift[:0] = dataset_changes(saved.datasets, self._first_datasets)
            if saved.position and not saved.epoch:
                drift.extend(warnings.unfinished_epoch(trainer, saved.position))
                drift.extend(warnings.lost_plateau_steps(trainer, saved.position))
            if saved.processes:
                drift.extend(warnings.unsaved_state(trainer, data_is_checked=any(one.data for one in saved.epoch)))
            else:
                drift.append(warnings.no_random_state())
        self._patches.enter_context(loops.around_next_epoch_start(trainer, self._around_first_epoch))

    def on_train_epoch_start(self) -> None:
        """The resume is over, so the random state of every saved process can be freed."""
        self._saved = None

    def state(self) -> dict[str, Any]:
        """What `Manifest.resume` holds. Call it on every rank."""
        trainer, own, shared = self._trainer, dict[str, Any](), {}
        with self._log.warn_on_error("recording the random state"):
            process, epoch = self._epochs.capture()
            datasets = [self._first_datasets, describe_datasets(trainer)]
            shared = {"conditions": vars(current_config(trainer)), "datasets": datasets}
            own = {"processes": vars(process), "loader_draws": dict(self._requests.draws)}
            if epoch:
                own["epoch"] = vars(epoch)
            if not (epoch and epoch.data):
                own["last_passes"] = self._data.last_passes()
                if trainer.world_size > 1:
                    own["loader_states"] = process_state.loader_states(trainer)
        gathered = gather(trainer, own)
        return shared | gathered if gathered else {}

    def prepare(self, checkpoint: dict[str, Any]) -> None:
        """Make a checkpoint that was taken together with `state` resume at the point that `state` describes."""
        self._epochs.prepare(checkpoint)

    def close(self) -> None:
        self._patches.close()
        self._checkpoint = self._saved = None

    @contextlib.contextmanager
    def _around_restore(self) -> Iterator[None]:
        strategy = self._trainer.strategy
        load = functools.partial(self._load, strategy.load_checkpoint)
        load_weights = functools.partial(self._load_weights, strategy.load_model_state_dict)
        with (
            patched(strategy, "load_checkpoint", load),
            patched(strategy, "load_model_state_dict", load_weights),
            explain_dropped_entries(self._trainer, self._dropped),
        ):
            yield
        if self._checkpoint is not None and self._trainer.state.fn != "fit":
            if self._report[_ADAPTED]:
                self._publish(f"loaded {self._path}.")
            self.close()

    def _load(self, load: Callable[..., Any], path: Any, **options: Any) -> dict[str, Any]:
        checkpoint, device, dropped = open_checkpoint(self._trainer, load, path, options)
        self._path = str(path)
        manifest = manifest_of(checkpoint, self._path)
        self._checkpoint = checkpoint
        self._dropped[:] = dropped
        self._report = defaultdict(list, {_ADAPTED: [dropped_note(dropped)] if dropped else []})
        if self._trainer.state.fn == "fit":
            self._manifest = manifest = manifest or self._borrow_manifest(checkpoint)
            with self._log.warn_on_error("reading the saved run"):
                self._saved = SavedRun.of(checkpoint, manifest, device)
        return checkpoint

    def _borrow_manifest(self, checkpoint: dict[str, Any]) -> Manifest | None:
        match = None
        with self._log.warn_on_error("looking for the run's portable checkpoint"):
            position = loops.saved_position(checkpoint)
            if self._trainer.is_global_zero and position and "state_dict" in checkpoint:
                match = find_matching_checkpoint(self._trainer, checkpoint, self._path, self._dirpath)
        # Ranks may see different disks, and must agree.
        if (match := self._trainer.strategy.broadcast(match)) is None:
            return None
        message = (
            f"The file holds no random state. It was taken from {match.path}, which has the same step and weights."
        )
        fix = ""
        if match.validated_since:
            message += " That one follows the step's validation, which schedulers and EarlyStopping now miss."
            fix = f"resume from {match.path}."
        self._report[_ADAPTED].append(Finding("note", "random-state-borrowed", "ckpt_path", message, fix))
        if has_place_in_epoch(match.manifest):
            checkpoint["loops"] = match.loops  # Lightning saves from a hook, before it has counted the batch
        return match.manifest

    def _load_weights(self, load: Callable[..., None], checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        # This follows the module's `on_load_checkpoint`, which may rename keys or build layers itself.
        if self._checkpoint is not None and "state_dict" in checkpoint:
            with self._log.warn_on_error("matching the saved weights to the model"):
                self._report[_ADAPTED].extend(adapt.adapt_weights(self._trainer, checkpoint))
        load(checkpoint, *args, **kwargs)

    @contextlib.contextmanager
    def _around_first_epoch(self) -> Iterator[None]:
        trainer, saved = self._trainer, self._saved
        # A LearningRateFinder callback discards the loop counters that were being restored.
        if not (saved and saved.position and saved.step == trainer.global_step):
            self._publish_resume(restored=False)
        elif saved.epoch:
            self._reentering = True
            self._patches.enter_context(loops.without_restart_warning(trainer))
            with self._log.warn_on_error("restoring the place in the epoch"):
                process_state.restore_bookkeeping(trainer, saved.processes[trainer.global_rank % len(saved.processes)])
        else:
            restored = False
            with self._log.warn_on_error("restoring the random state"):
                restored = self._start_next_epoch(saved, saved.position)
            self._publish_resume(restored=restored)
        with loops.reentering_epoch(trainer) if self._reentering else contextlib.nullcontext():
            yield

    def _own_process(self, saved: SavedRun) -> process_state.ProcessState | None:
        """With more processes than were saved, the user's own seeding decides each one's RNG state."""
        return saved.processes[self._trainer.global_rank] if len(saved.processes) >= self._trainer.world_size else None

    def _restore_loaders(self, saved: SavedRun, position: loops.Position) -> None:
        is_same_count = len(saved.loader_states) == self._trainer.world_size
        states = saved.loader_states[self._trainer.global_rank] if is_same_count else position.loader_states
        process_state.restore_loaders(self._trainer, states)
        is_same_count = len(saved.last_passes) == self._trainer.world_size
        self._data.resume_after_epoch(saved.last_passes[self._trainer.global_rank] if is_same_count else [])

    def _start_next_epoch(self, saved: SavedRun, position: loops.Position) -> bool:
        """Returns whether the RNG state was restored. That comes last, because the other steps may draw numbers."""
        trainer, process = self._trainer, self._own_process(saved)
        if process is not None:
            process_state.restore_bookkeeping(trainer, process)
        if position.between_epochs:
            if process is not None:
                process_state.restart_workers(trainer, process, process.workers)
                self._restore_loaders(saved, position)
            self._data.release()
            anew = bool(saved.processes) or process_state.prefetched_wrong_epoch(trainer)
            loops.forget_restart(trainer, new_iterator=anew)
        if process is not None:
            restore_rng_state(trainer, process.streams)
        return process is not None

    def _before_batches(self) -> None:
        """Go on inside the saved epoch, for which Lightning has just reset its loop."""
        trainer, saved = self._trainer, self._saved
        if not (self._reentering and saved and saved.position):
            return
        self._reentering, self._saved = False, None
        process, has_batches, restored = self._own_process(saved), any(one.data for one in saved.epoch), False
        loops.forget_restart(trainer, new_iterator=True)
        with self._log.warn_on_error("restoring the place in the epoch"):
            if process is not None:
                restore_rng_state(trainer, process.streams)  # for the workers of a pass that has to start anew
                process_state.restart_workers(trainer, process, ["val_dataloader"] if has_batches else process.workers)
            if not has_batches:
                self._restore_loaders(saved, saved.position)
            for finding in self._epochs.restore(saved.epoch, saved.position, saved.config.batches_per_epoch):
                self._report[_ADAPTED if finding.kind == "data-replayed" else _DRIFT].append(finding)
                if not trainer.is_global_zero and finding.kind == "data-differs":
                    self._log.add(finding)  # only rank 0 prints the report, and its own data may be in order
            if restored := process is not None:
                restore_rng_state(trainer, process.streams)
        self._publish_resume(restored=restored, batch=f", after batch {saved.position.batches}")
        if saved.epoch[0].validation_pending and trainer.enable_validation:
            loops.validate_and_finish_batch(trainer)

    def _publish_resume(self, *, restored: bool, batch: str = "") -> None:
        where = f"resuming {self._path} at epoch {self._trainer.current_epoch}{batch}, step {self._trainer.global_step}"
        self._publish(f"{where}, with its random state." if restored else f"{where}.")

    def _publish(self, headline: str) -> None:
        """Record all that the resume found, and print it together."""
        lines = [f"DeviceGuard: {headline}"]
        for title in (_CHANGED, _ADAPTED, _DRIFT):
            for finding in self._report.pop(title, ()):
                if self._log.add(finding, quiet=True):
                    label = title if finding.severity == "note" else f"{title} ({finding.severity})"
                    lines.append(f"  {label}: {finding}".replace("\n", "\n  "))
        if self._trainer.is_global_zero:
            echo("\n".join(lines))
