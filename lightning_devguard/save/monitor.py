"""Follow the logged value that `DeviceGuard(monitor=...)` names, and tell which file is the best.

A score goes only to a file that is saved before another batch is trained. Rank 0's value decides.
"""

import contextlib
import dataclasses
import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from lightning_devguard.compat.lightning import is_sharded, overrides
from lightning_devguard.compat.metrics import latest_metrics, names_logged_by_training
from lightning_devguard.files.manifest import Manifest
from lightning_devguard.findings import FindingError, FindingLog
from lightning_devguard.save import messages
from lightning_devguard.save.best import BestFile, find_best, pointer_in
from lightning_devguard.save.saver import Saver
from lightning_devguard.state import modules
from lightning_devguard.state.checksums import WeightSnapshot

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

    from lightning_devguard.settings import Settings


class NotLoggedError(FindingError, ValueError):
    """Nothing logs the name that `monitor` gives."""


@dataclass(frozen=True)
class _Improvement:
    """A score that beats the best file's. It was measured after `batches` training batches, on `weights` if known."""

    score: float
    batches: int
    weights: WeightSnapshot | None


class Monitor:
    """Every rank makes the same calls. `earlier` is the best file of the guard's previous fit."""

    def __init__(
        self, trainer: "Trainer", settings: "Settings", saver: Saver, log: FindingLog, earlier: BestFile | None
    ) -> None:
        assert settings.monitor is not None
        self._trainer = trainer
        self._settings = settings
        self._name = settings.monitor
        self._saver = saver
        self._log = log
        # The best file that this fit did not write in this process. A Trainer at step 0 begins a new run.
        self._inherited = earlier if trainer.global_step else None
        self._improvement: _Improvement | None = None
        self._latest: Any = None  # the logged object that was read last
        self._logged_by: str | None = None  # "validation" or "training"
        self._has_validated = False
        self._is_overdue = False  # whether the name should have been logged by now
        self._is_confirmed = False  # whether every rank knows that it is logged

    @property
    def files(self) -> list[BestFile]:
        """The best file, and if that has not passed its check, the best one of this fit that has."""
        self._saver.wait()
        return self._saver.best_files or ([self._inherited] if self._inherited else [])

    @property
    def best(self) -> BestFile | None:
        """It is on disk, since this waits for a pending write."""
        return next(iter(self.files), None)

    @property
    def wants_save(self) -> bool:
        """Whether to save now: for a better score, or to keep what was trained before the fit stops for the name."""
        if self._is_overdue and not (self._logged_by or self._is_confirmed):
            return self._trainer.is_global_zero
        if self._current_improvement() is None:
            return False
        # As in ModelCheckpoint, the epochs that `every_n_epochs` passes over do not compete.
        return (self._trainer.current_epoch + 1) % max(1, self._settings.every_n_epochs) == 0

    def resume(self, checkpoint: Mapping[str, Any]) -> None:
        """Take over the best file of the run that saved `checkpoint`."""
        resumed = self._trainer.ckpt_path
        if not resumed:  # a tuner is undoing its own steps
            return
        self._inherited = None
        pointer = pointer_in(checkpoint)
        if pointer is None:
            return
        if (pointer["monitor"], pointer["mode"]) != (self._name, self._settings.mode):
            self._log.add(messages.monitor_changed(pointer, self._name, self._settings.mode))
            return
        self._is_confirmed = True  # a value that is logged only now and then must not stop a resumed run
        if self._trainer.is_global_zero:
            self._inherited = find_best(pointer, os.fspath(resumed), self._saver.folder)
            if self._inherited is None:
                self._log.add(messages.best_file_missing(pointer, os.fspath(resumed)))

    @contextlib.contextmanager
    def around_validation(self) -> Iterator[None]:
        trainer = self._trainer
        before = latest_metrics(trainer).get(self._name)
        yield
        if trainer.sanity_checking:
            return
        self._has_validated = True
        value = latest_metrics(trainer).get(self._name)
        if value is not None and value is not before:
            self._logged_by = "validation"
            self._compare(float(value))
        elif not self._training_may_log_it():
            self._is_overdue = True

    def after_epoch(self) -> None:
        self._read_training_score()
        if self._has_validated or not self._trainer.enable_validation:
            self._is_overdue = True

    def annotate(self, manifest: Manifest) -> Manifest:
        """`manifest` with a pointer to the best file, which may be the one that is about to be saved with it."""
        if self._settings.every_n_train_steps:
            self._read_training_score()
        improvement = self._current_improvement()
        self._improvement = None
        if improvement is None:
            best = self.best
        else:
            self._warn_if_weights_changed(improvement)
            best = BestFile(
                path=f"{self._saver.folder}/",  # the file gets its name when it is written
                monitor=self._name,
                mode=self._settings.mode,
                score=improvement.score,
                epoch=manifest.epoch,
                step=manifest.step,
                created_ns=manifest.created_ns,
            )
        return dataclasses.replace(manifest, best=best.pointer(self._saver.folder) if best else {})

    def require_logged(self) -> None:
        """Raise on every rank if rank 0 should have seen the name by now, and has not."""
        if self._is_confirmed:
            return
        trainer = self._trainer
        logged = sorted({*latest_metrics(trainer), *names_logged_by_training(trainer)})
        is_logged, is_overdue, logged = trainer.strategy.broadcast((bool(self._logged_by), self._is_overdue, logged))
        self._is_confirmed = is_logged
        if is_overdue and not is_logged:
            finding = messages.monitor_not_logged(self._name, logged)
            self._log.add(finding, quiet=True)
            raise NotLoggedError(str(finding))

    def finish(self) -> None:
        """Tell every rank the best file. Call it once the last write has ended."""
        trainer = self._trainer
        self._inherited = trainer.strategy.broadcast(self.best)
        if not trainer.is_global_zero:
            return
        logged = None if self._logged_by else sorted(latest_metrics(trainer))
        if self._inherited is None:
            self._log.add(messages.no_best_file(self._name, logged))
        elif logged is not None and self._is_overdue:
            self._log.add(dataclasses.replace(messages.monitor_not_logged(self._name, logged), severity="warning"))

    def _training_may_log_it(self) -> bool:
        trainer = self._trainer
        if self._name in names_logged_by_training(trainer):
            return True
        validates_once_an_epoch = trainer.check_val_every_n_epoch and trainer.val_check_interval == 1.0
        return bool(validates_once_an_epoch) or overrides(type(trainer.lightning_module), "on_train_epoch_end")

    def _read_training_score(self) -> None:
        if self._logged_by == "validation" or self._name not in names_logged_by_training(self._trainer):
            return
        self._logged_by = "training"
        value = latest_metrics(self._trainer).get(self._name)
        if value is not None and value is not self._latest:
            self._latest = value
            self._compare(float(value))

    def _compare(self, score: float) -> None:
        self._improvement = None
        if not self._trainer.is_global_zero or math.isnan(score):
            return
        best = self.best
        if best is None or (score < best.score if self._settings.mode == "min" else score > best.score):
            weights = self._snapshot() if self._logged_by == "validation" else None
            self._improvement = _Improvement(score, self._trainer.fit_loop.total_batch_idx, weights)

    def _current_improvement(self) -> _Improvement | None:
        """The improvement, unless training has moved on from the weights that earned it."""
        if self._improvement and self._improvement.batches != self._trainer.fit_loop.total_batch_idx:
            self._improvement = None
        return self._improvement

    def _snapshot(self) -> WeightSnapshot | None:
        if is_sharded(self._trainer):  # reading a sharded tensor may start a collective
            return None
        return WeightSnapshot(modules.saved_tensors(self._trainer.lightning_module))

    def _warn_if_weights_changed(self, improvement: _Improvement) -> None:
        if improvement.weights is None or (now := self._snapshot()) is None:
            return
        if changed := improvement.weights.changed_keys(now):
            # An end hook may well advance a counter that is kept in a buffer.
            buffers = {modules.plain_name(name) for name, _ in self._trainer.lightning_module.named_buffers()}
            if parameters := [key for key in changed if key not in buffers]:
                self._log.add(messages.stale_score(self._name, improvement.score, parameters))
