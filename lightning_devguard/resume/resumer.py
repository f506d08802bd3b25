"""Manages the resume of one Trainer call, and records the state that a later resume will need."""

import contextlib
import functools
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch.distributed as dist

from lightning_devguard.checkpoint.loading.placeholders import RefusedEntry
from lightning_devguard.checkpoint.loading.read import manifest_of
from lightning_devguard.checkpoint.manifest import Manifest
from lightning_devguard.compat import loops
from lightning_devguard.compat.patching import patched
from lightning_devguard.findings import Finding, FindingLog, echo
from lightning_devguard.resume import adapt, process_state, warnings
from lightning_devguard.resume.load import (
    dropped_note,
    explain_dropped_entries,
    find_matching_checkpoint,
    open_checkpoint,
)
from lightning_devguard.resume.run_config import RunConfig, current_config, inferred_config

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

# The titles under which a resume prints its findings.
_CHANGED = "Changed"
_ADAPTED = "Adapted"
_DRIFT = "Will drift"


@dataclass(frozen=True)
class SavedRun:
    """The parts of a checkpoint needed after Lightning has freed it. Only the guard's files have `processes`."""

    step: int
    position: loops.Position | None
    config: RunConfig
    processes: list[process_state.ProcessState]

    @classmethod
    def of(cls, checkpoint: dict[str, Any], manifest: Manifest | None, device: str | None) -> "SavedRun":
        step, position = checkpoint.get("global_step", 0), loops.saved_position(checkpoint)
        if manifest is None or not manifest.resume:
            return cls(step, position, inferred_config(checkpoint, position, device), [])
        processes = [process_state.ProcessState(**state) for state in manifest.resume["processes"]]
        return cls(step, position, RunConfig(**manifest.resume["conditions"]), processes)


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

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if checkpoint is not self._checkpoint or self._saved is None:
            return
        with self._log.warn_on_error("preparing the resume"):
            self._report[_DRIFT].extend(warnings.forgotten_best_scores(self._trainer, checkpoint))
            if self._saved.position and self._saved.position.between_epochs:
                loops.mark_epoch_finished(checkpoint)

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
        if saved is None:
            return
        with self._log.warn_on_error("comparing this run with the saved one"):
            old, new = saved.config, current_config(trainer)
            self._report[_CHANGED].extend(warnings.hardware_changes(old, new))
            drift = self._report[_DRIFT]
            drift[:0] = [*warnings.precision_drift(old, new), *warnings.batch_drift(trainer, old, new)]
            if saved.position:
                drift.extend(warnings.unfinished_epoch(trainer, saved.position))
                drift.extend(warnings.lost_plateau_steps(trainer, saved.position))
            drift.extend(warnings.unsaved_state(trainer) if saved.processes else [warnings.no_random_state()])
        self._patches.enter_context(loops.around_next_epoch_start(trainer, self._around_first_epoch))

    def on_train_epoch_start(self) -> None:
        """The resume is over, so the random state of every saved process can be freed."""
        self._saved = None

    def state(self) -> dict[str, Any]:
        """What `Manifest.resume` holds. Call it on every rank."""
        own = config = None
        with self._log.warn_on_error("recording the random state"):
            config = vars(current_config(self._trainer))
            own = vars(process_state.capture_process(self._trainer))
        processes = [own] * self._trainer.world_size
        if self._trainer.world_size > 1:
            if not dist.is_initialized():
                return {}
            dist.all_gather_object(processes, own)
        return {} if None in processes else {"conditions": config, "processes": processes}

    def prepare(self, checkpoint: dict[str, Any]) -> None:
        """Set the loop counters of a checkpoint taken in `after_each_epoch` to where training goes on."""
        if loops.epoch_was_cut_short(self._trainer):
            loops.mark_epoch_unfinished(checkpoint)
        else:
            loops.mark_epoch_finished(checkpoint)

    def obstacle(self) -> str:
        """Why a file saved now would not resume exactly, in a few words. Empty if it would."""
        loaders = loops.fit_loaders(self._trainer).get("train_dataloader", ())
        return "its loader has persistent workers" if any(map(process_state.has_persistent_workers, loaders)) else ""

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

    def _load(self, load: Callable[..., Any], path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        checkpoint, device, dropped = open_checkpoint(self._trainer, load, path, weights_only)
        self._path = str(path)
        manifest = manifest_of(checkpoint, self._path)
        self._checkpoint = checkpoint
        self._dropped[:] = dropped
        self._report = defaultdict(list, {_ADAPTED: list(map(dropped_note, dropped))})
        if self._trainer.state.fn == "fit":
            self._manifest = manifest = manifest or self._borrow_manifest(checkpoint)
            with self._log.warn_on_error("reading the saved run"):
                self._saved = SavedRun.of(checkpoint, manifest, device)
        return checkpoint

    def _borrow_manifest(self, checkpoint: dict[str, Any]) -> Manifest | None:
        match = None
        with self._log.warn_on_error("looking for the run's portable checkpoint"):
            position = loops.saved_position(checkpoint)
            if self._trainer.is_global_zero and position and position.between_epochs and "state_dict" in checkpoint:
                match = find_matching_checkpoint(self._trainer, checkpoint, self._path, self._dirpath)
        # Ranks may see different disks, and must agree.
        if (match := self._trainer.strategy.broadcast(match)) is None:
            return None
        message = f"The file holds no random state. It was taken from {match[0]}, which has the same step and weights."
        self._report[_ADAPTED].append(Finding("note", "random-state-borrowed", "ckpt_path", message))
        return match[1]

    def _load_weights(self, load: Callable[..., None], checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        # This follows the module's `on_load_checkpoint`, which may rename keys or build layers itself.
        if self._checkpoint is not None and "state_dict" in checkpoint:
            with self._log.warn_on_error("matching the saved weights to the model"):
                self._report[_ADAPTED].extend(adapt.adapt_weights(self._trainer, checkpoint))
        load(checkpoint, *args, **kwargs)

    @contextlib.contextmanager
    def _around_first_epoch(self) -> Iterator[None]:
        trainer, saved, restored = self._trainer, self._saved, False
        # A LearningRateFinder callback discards the loop counters that were being restored.
        if saved and saved.position and saved.step == trainer.global_step:
            with self._log.warn_on_error("restoring the random state"):
                # With more processes than were saved, the user's own seeding decides each one's RNG state.
                if len(saved.processes) >= trainer.world_size:
                    process_state.restore_process(trainer, saved.processes[trainer.global_rank], saved.position)
                    restored = True
                elif saved.position.between_epochs:
                    loops.forget_restart(trainer, new_iterator=process_state.prefetched_wrong_epoch(trainer))
        where = f"resuming {self._path} at epoch {trainer.current_epoch}, step {trainer.global_step}"
        self._publish(f"{where}, with its random state." if restored else f"{where}.")
        yield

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
