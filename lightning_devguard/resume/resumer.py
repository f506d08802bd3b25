"""Load `ckpt_path` for one Trainer call, adapt it to this machine, and say how a resumed fit will differ."""

import contextlib
import functools
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from lightning_devguard.compat import loops
from lightning_devguard.compat.events import Event, Events
from lightning_devguard.files.manifest import CheckpointError, Manifest
from lightning_devguard.files.placeholders import RefusedEntry
from lightning_devguard.files.read import manifest_of
from lightning_devguard.findings import Finding, FindingLog, echo
from lightning_devguard.resume import adapt, warnings
from lightning_devguard.resume.data.datasets import dataset_changes, describe_datasets
from lightning_devguard.resume.load import dropped_note, explain_dropped_entries, open_checkpoint
from lightning_devguard.resume.matching import find_matching_checkpoint
from lightning_devguard.resume.owners import Inventories
from lightning_devguard.resume.restorer import Restorer
from lightning_devguard.resume.run_config import current_config
from lightning_devguard.resume.saved_run import SavedRun, has_place_in_epoch
from lightning_devguard.resume.tracker import RunTracker

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

# The titles under which a resume prints its findings, in their order.
_CHANGED = "Changed"
_ADAPTED = "Adapted"
_PUT_BACK = "Put back"
_DRIFT = "Will drift"
_TITLES = {"attributes-restored": _PUT_BACK, "data-replayed": _ADAPTED}


@contextlib.contextmanager
def _buffers_kept(model: nn.Module) -> Iterator[None]:
    """Undo changes to saved buffers. A resume repeats the sanity check, in which quantisation observers update."""
    buffers = dict(model.named_buffers())
    before = {name: buffers[name].to("cpu", copy=True) for name in buffers.keys() & model.state_dict().keys()}
    yield
    with torch.no_grad():
        for name, buffer in model.named_buffers():
            if name in before and before[name].shape == buffer.shape and not torch.equal(before[name], buffer.cpu()):
                buffer.copy_(before[name])


class Resumer:
    """Made in `Callback.setup`. Without a `ckpt_path` it changes nothing. Only a fit that saves is tracked."""

    def __init__(
        self,
        trainer: "Trainer",
        events: Events,
        log: FindingLog,
        dirpath: str | os.PathLike[str] | None,
        inventories: Inventories,
        tracker: RunTracker | None,
    ) -> None:
        self._trainer = trainer
        self._events = events
        self._log = log
        self._dirpath = dirpath
        self._inventories = inventories
        self._tracker = tracker
        self._path = ""
        self._checkpoint: dict[str, Any] | None = None
        self._manifest: Manifest | None = None
        self._saved: SavedRun | None = None
        self._restorer: Restorer | None = None
        self._dropped: list[RefusedEntry] = []
        self._report: dict[str, list[Finding]] = defaultdict(list)  # by title; gathered over several hooks
        # A tuner restores its own file another way, so only `ckpt_path` comes through here.
        self._restoring = events.through(
            Event.MODEL_RESTORE, self._through_restore, "loading ckpt_path", may_raise=(CheckpointError,)
        )

    def manifest_of(self, checkpoint: dict[str, Any]) -> Manifest | None:
        """That of the file which the fit resumes from, or of its portable match. A tuner's own file has none."""
        return self._manifest if checkpoint is self._checkpoint else None

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        saved = self._saved
        if checkpoint is not self._checkpoint or saved is None:
            return
        self._report[_DRIFT] += warnings.forgotten_best_scores(self._trainer, checkpoint)
        if saved.position and saved.position.between_epochs:
            loops.mark_epoch_finished(checkpoint)
        if saved.is_restorable:
            loops.drop_loader_states(checkpoint)
            self._restorer = Restorer(self._trainer, self._events, self._log, saved, self._inventories, self._tracker)

    def on_fit_start(self) -> None:
        checkpoint = self._checkpoint
        self._checkpoint = None
        if checkpoint is None or self._saved is None:
            return
        if self._saved.processes:
            kept = functools.partial(_buffers_kept, self._trainer.lightning_module)
            self._events.around_next(Event.SANITY_CHECK, kept, "keeping the buffers through the sanity check")
        self._report[_ADAPTED] += adapt.adapt_optimizers(self._trainer, checkpoint)
        self._report[_DRIFT] += warnings.schedule_drift(self._trainer, checkpoint)
        self._report[_DRIFT] += warnings.rate_drift(self._trainer, checkpoint)

    def on_train_start(self) -> None:
        saved = self._saved
        self._saved = None
        if saved is None:
            return

        def first_epoch(start: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            subscription.close()
            self._start_first_epoch(saved, functools.partial(start, *args, **kwargs))

        subscription = self._events.through(Event.EPOCH_START, first_epoch, "resuming")
        self._compare_runs(saved)

    def close(self) -> None:
        if self._restorer is not None:
            self._restorer.close()
        self._checkpoint = None

    def _through_restore(self, restore: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self._restoring.close()
        with (
            self._events.through(Event.CHECKPOINT_READ, self._load, "loading ckpt_path", may_raise=(CheckpointError,)),
            self._events.through(Event.WEIGHTS_LOAD, self._load_weights, "matching the saved weights to the model"),
            explain_dropped_entries(self._trainer, self._dropped),
        ):
            restore(*args, **kwargs)
        if self._checkpoint is not None and self._trainer.state.fn != "fit":
            if self._report[_ADAPTED]:
                self._publish(f"loaded {self._path}.")
            self.close()

    def _load(self, load: Callable[..., Any], path: Any, **options: Any) -> dict[str, Any]:
        checkpoint, device, dropped = open_checkpoint(self._trainer, self._events, load, path, options)
        self._path = str(path)
        manifest = manifest_of(checkpoint, self._path)
        self._checkpoint = checkpoint
        self._dropped[:] = dropped
        if dropped:
            self._report[_ADAPTED].append(dropped_note(dropped))
        if self._trainer.state.fn == "fit":
            self._manifest = manifest or self._borrow_manifest(checkpoint)
            with self._log.warn_on_error("reading the saved run"):
                self._saved = SavedRun.of(checkpoint, self._manifest, device)
        return checkpoint

    def _borrow_manifest(self, checkpoint: dict[str, Any]) -> Manifest | None:
        match = None
        with self._log.warn_on_error("looking for the run's portable checkpoint"):
            if self._trainer.is_global_zero and loops.saved_position(checkpoint) and "state_dict" in checkpoint:
                match = find_matching_checkpoint(self._trainer, checkpoint, self._path, self._dirpath)
        # Ranks may see different disks, and must agree.
        match = self._trainer.strategy.broadcast(match)
        if match is None:
            return None
        message = (
            f"The file holds no random state. It was taken from {match.path}, which has the same step and weights."
        )
        fix = ""
        if match.validated_since:
            message += " That file was saved after this step's validation, which schedulers and EarlyStopping miss."
            fix = f"resume from {match.path}."
        self._report[_ADAPTED].append(Finding("note", "random-state-borrowed", "ckpt_path", message, fix))
        if has_place_in_epoch(match.manifest):
            checkpoint["loops"] = match.loops  # Lightning saves from a hook, before it has counted the batch
        return match.manifest

    def _load_weights(self, load: Callable[..., None], checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        # This follows the module's `on_load_checkpoint`, which may rename keys or build layers itself.
        if self._checkpoint is not None and "state_dict" in checkpoint:
            self._report[_ADAPTED] += adapt.adapt_weights(self._trainer, checkpoint)
        load(checkpoint, *args, **kwargs)

    def _compare_runs(self, saved: SavedRun) -> None:
        trainer = self._trainer
        config = current_config(trainer)
        self._report[_CHANGED] += warnings.hardware_changes(saved.config, config)
        drift = self._report[_DRIFT]
        drift[:0] = warnings.batch_drift(trainer, saved.config, config)
        drift[:0] = warnings.precision_drift(saved.config, config)
        # The datasets are those of rank 0, and each reload may bring others.
        if trainer.is_global_zero and (saved.inside_epoch or not trainer.reload_dataloaders_every_n_epochs):  # type: ignore[attr-defined]
            drift[:0] = dataset_changes(saved.datasets, describe_datasets(trainer))
        if saved.position and not saved.inside_epoch:
            drift += warnings.unfinished_epoch(trainer, saved.position)
            drift += warnings.lost_plateau_steps(trainer, saved.position)
        if not saved.processes:
            drift.append(warnings.no_random_state())
            return
        drift += warnings.unsaved_loader_state(trainer, place_is_checked=saved.processes[0].place is not None)
        drift += warnings.unsaved_state(trainer)

    def _start_first_epoch(self, saved: SavedRun, start: Callable[[], None]) -> None:
        trainer = self._trainer
        if saved.step != trainer.global_step:
            self._report[_DRIFT].insert(0, warnings.resume_discarded(trainer, saved.step))
        elif self._restorer is not None:
            self._restorer.start_epoch(start, functools.partial(self._report_restored, saved))
            return
        elif saved.position and saved.position.between_epochs:
            loops.forget_restart(trainer, new_iterator=warnings.prefetched_wrong_epoch(trainer))
        self._publish(f"{self._where()}, step {trainer.global_step}.")
        start()

    def _where(self) -> str:
        return f"resuming {self._path} at epoch {self._trainer.current_epoch}"

    def _report_restored(self, saved: SavedRun, findings: list[Finding]) -> None:
        trainer = self._trainer
        for finding in findings:
            self._report[_TITLES.get(finding.kind, _DRIFT)].append(finding)
            if not trainer.is_global_zero and finding.kind == "data-differs":
                self._log.add(finding)  # only rank 0 prints the report, and its own data may be in order
        batch = f", after batch {saved.position.batches}" if saved.inside_epoch and saved.position else ""
        ending = ", with its random state." if len(saved.processes) >= trainer.world_size else "."
        self._publish(f"{self._where()}{batch}, step {trainer.global_step}{ending}")

    def _publish(self, headline: str) -> None:
        """Record all that the resume found, and print it together."""
        lines = [f"DeviceGuard: {headline}"]
        for title in (_CHANGED, _ADAPTED, _PUT_BACK, _DRIFT):
            for finding in self._report.pop(title, ()):
                if self._log.add(finding, quiet=True):
                    label = title if finding.severity == "note" else f"{title} ({finding.severity})"
                    lines.append(f"  {label}: {finding}".replace("\n", "\n  "))
        if self._trainer.is_global_zero:
            echo("\n".join(lines))
