"""What the guard does over one fit: save at each epoch's end, check each file, and sum up."""

import contextlib
import importlib.metadata
import time
import uuid
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch

from lightning_devguard.checkpoint.manifest import Manifest
from lightning_devguard.checkpoint.saving.capture import capture, unsupported_strategy
from lightning_devguard.checkpoint.saving.saver import Saver
from lightning_devguard.compat.lightning import after_each_epoch, around_each_validation, lightning_package, logger_step
from lightning_devguard.distributed import share_findings
from lightning_devguard.findings import FindingError, FindingLog, echo
from lightning_devguard.parity.monitor import Monitor
from lightning_devguard.parity.recorder import Recorder
from lightning_devguard.parity.report import ParityReport
from lightning_devguard.resume.resumer import Resumer
from lightning_devguard.settings import Settings
from lightning_devguard.summary import summary

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


def _versions(trainer: "Trainer") -> dict[str, str]:
    versions = {"torch": str(torch.__version__), "lightning": lightning_package(trainer).__version__}
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        versions["lightning-devguard"] = importlib.metadata.version("lightning-devguard")
    return versions


class Fit:
    """Every rank takes part in a save; rank 0 alone writes and checks, and has a `recorder`."""

    def __init__(
        self, trainer: "Trainer", settings: Settings, log: FindingLog, resumer: Resumer, reports: list[ParityReport]
    ) -> None:
        self.recorder: Recorder | None = None
        self._trainer, self._settings, self._log, self._resumer = trainer, settings, log, resumer
        self._run_id, self._versions = uuid.uuid4().hex, _versions(trainer)
        self._cleanup = contextlib.ExitStack()
        self._saver: Saver | None = None
        self._monitor: Monitor | None = None
        self._callbacks: list[Any] = []
        if not settings.every_n_epochs or trainer.fast_dev_run:  # type: ignore[attr-defined]
            return
        if unsupported := unsupported_strategy(trainer):
            log.add(unsupported, quiet=not trainer.is_global_zero)
            return
        self._saver = Saver(trainer, settings.dirpath, settings.keep_last, log)
        if trainer.is_global_zero:
            self._monitor = Monitor(trainer, settings, log, self._saver, reports)
            self._cleanup.callback(self._monitor.close)
            self.recorder = self._monitor.recorder
        self._cleanup.callback(self._saver.close)  # runs before the monitor's, whose files a pending write reads
        if self.recorder is not None:
            self._cleanup.enter_context(around_each_validation(trainer, self.recorder.around_validation))

    def start(self) -> None:
        if self._saver is None:
            return
        self._callbacks = list(self._trainer.callbacks)  # type: ignore[attr-defined]
        self._saver.start()
        self._cleanup.enter_context(after_each_epoch(self._trainer, self._end_epoch))
        if self._monitor is not None:
            self._monitor.start()

    def on_train_batch_end(self, batch_index: int) -> None:
        if self._monitor is None:
            return
        trainer = self._trainer
        ends_epoch = trainer.is_last_batch or batch_index + 1 == trainer.num_training_batches
        if self.recorder is not None and (ends_epoch or self._stops_early()):
            self.recorder.expect_last_validation()
        if self._monitor.collect() and trainer.world_size == 1:
            self._stop_on_divergence()

    def _stops_early(self) -> bool:
        trainer = self._trainer
        return trainer.should_stop or (trainer.max_steps > 0 and trainer.global_step >= trainer.max_steps)

    def _end_epoch(self) -> None:
        trainer = self._trainer
        if not any(callback in self._callbacks for callback in trainer.callbacks):  # type: ignore[attr-defined]
            return  # a tuner has set the callbacks aside to run epochs of its own
        done = trainer.current_epoch + 1
        if done % self._settings.every_n_epochs == 0 or done == trainer.max_epochs or self._stops_early():
            self._save()
        if self.recorder is not None:
            self.recorder.on_epoch_done()
        if self._monitor is not None:
            self._monitor.collect()
            self._monitor.show_findings(logger_step(trainer))
        self._stop_on_divergence()

    def _save(self) -> None:
        trainer = self._trainer
        resume_state, checkpoint = self._resumer.state(), capture(trainer)
        if checkpoint is None or self._monitor is None:
            return
        self._resumer.prepare(checkpoint)
        model_class = type(trainer.lightning_module)
        manifest = Manifest(
            run_id=self._run_id,
            created_ns=time.time_ns(),
            epoch=trainer.current_epoch,
            step=trainer.global_step,
            model_class=f"{model_class.__module__}.{model_class.__qualname__}",
            device=str(trainer.strategy.root_device),
            precision=str(trainer.precision),
            world_size=trainer.world_size,
            versions=self._versions,
            resume=resume_state,
            inputs=self.recorder.inputs if self.recorder else {},
        )
        self._monitor.save(checkpoint, manifest)

    def _divergence(self) -> str:
        if self._settings.on_divergence != "raise" or self._monitor is None:
            return ""
        failed = next((o.report for o in self._monitor.outcomes if o.report.verdict == "fail"), None)
        return "" if failed is None else f"DeviceGuard stopped the run (on_divergence='raise'):\n{failed}"

    def _stop_on_divergence(self) -> None:
        if self._settings.on_divergence == "raise":
            self._stop_every_rank(self._divergence())

    def _stop_every_rank(self, reason: str) -> None:
        """Rank 0 decides. A rank that raised alone would leave the others waiting for it."""
        if reason := self._trainer.strategy.broadcast(reason):
            raise FindingError(reason)

    def finish(self, batches_checked: Mapping[str, int]) -> None:
        """Wait for the last write and the open checks, print the summary, and raise if either must stop the fit."""
        trainer, monitor, failure = self._trainer, self._monitor, ""
        if self._saver is not None and monitor is not None:
            try:
                self._saver.finish()
            except FindingError as error:
                failure = str(error)
            monitor.wait()
        share_findings(trainer, self._log)
        if trainer.is_global_zero:
            if monitor is not None:
                monitor.show_findings(logger_step(trainer))
            files = None if self._saver is None else self._saver.files
            device = str(trainer.strategy.root_device)
            echo(summary(batches_checked, device, files, monitor.outcomes if monitor else [], self._log.findings))
        self._stop_every_rank(failure or self._divergence())

    def close(self) -> None:
        self._cleanup.close()
