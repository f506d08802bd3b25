"""One call of a Trainer, of any stage. The session owns the guard's parts, and is the only one that knows them all."""

import contextlib
import functools
import importlib.metadata
import time
import uuid
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch

from lightning_devguard.checkpoint.manifest import Manifest
from lightning_devguard.checkpoint.saving.capture import capture, unsupported_strategy
from lightning_devguard.checkpoint.saving.saver import Saver
from lightning_devguard.compat import lightning as internals
from lightning_devguard.distributed import Results, share_findings
from lightning_devguard.findings import FindingError, FindingLog, echo
from lightning_devguard.parity.checker import ParityChecker
from lightning_devguard.placement.checker import PlacementChecker
from lightning_devguard.resume.resumer import Resumer
from lightning_devguard.schedule import Progress, Schedule
from lightning_devguard.settings import Settings
from lightning_devguard.state.modules import constant_buffers
from lightning_devguard.summary import evaluation_summary, summary

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


def _versions(trainer: "Trainer") -> dict[str, str]:
    versions = {"torch": str(torch.__version__), "lightning": internals.lightning_package(trainer).__version__}
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        versions["lightning-devguard"] = importlib.metadata.version("lightning-devguard")
    return versions


class Session:
    """Made in `Callback.setup`. In a fit every rank takes part in a save; rank 0 alone records, writes and checks."""

    def __init__(self, trainer: "Trainer", settings: Settings, results: Results, stage: str) -> None:
        self._trainer, self._settings = trainer, settings
        rank = f" (rank {trainer.global_rank})" if trainer.global_rank else ""
        self._log = FindingLog(results.findings, f"DeviceGuard{rank}")
        self._run_id, self._versions = uuid.uuid4().hex, _versions(trainer) if stage == "fit" else {}
        self._schedule = Schedule(settings.every_n_epochs)
        self._saver: Saver | None = None
        self._parity: ParityChecker | None = None
        self._callbacks: list[Any] = []
        with contextlib.ExitStack() as cleanup:
            self.placement = PlacementChecker(trainer, self._log, settings.on_mismatch, settings.ignore)
            cleanup.callback(self.placement.close)
            self.resumer = Resumer(trainer, self._log, settings.dirpath)
            cleanup.callback(self.resumer.close)
            if stage != "predict" and settings.saves and not trainer.fast_dev_run:  # type: ignore[attr-defined]
                if trainer.is_global_zero:
                    self._parity = ParityChecker(trainer, settings, self._log, results.verdicts, self._run_id)
                    cleanup.callback(self._parity.close)  # after the saver's, so that it finds the last file written
                if stage == "fit":
                    self._prepare_to_save(cleanup)
                else:
                    cleanup.enter_context(internals.around_evaluation(trainer, self._evaluation))
            self._cleanup = cleanup.pop_all()

    def _prepare_to_save(self, cleanup: contextlib.ExitStack) -> None:
        trainer, settings = self._trainer, self._settings
        if unsupported := unsupported_strategy(trainer):
            self._log.add(unsupported, quiet=not trainer.is_global_zero)
            return
        self._saver = Saver(trainer, settings.dirpath, settings.keep_last, self._log)
        cleanup.callback(self._saver.close)
        if self._parity is not None:
            self._parity.watch_fit()

    @contextlib.contextmanager
    def _evaluation(self) -> Iterator[None]:
        """Surrounds the loop of `validate` or `test`, and checks the file that it was given, if any."""
        with contextlib.nullcontext() if self._parity is None else self._parity.checking_ckpt_path():
            yield
        for _, report in self._parity.other_reports if self._parity else ():
            echo(evaluation_summary(report))
        self._stop_on_verdict(final=bool(self._trainer.ckpt_path))

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.resumer.on_load_checkpoint(checkpoint)
        if self._parity is not None:
            self._parity.recall_verdict()
        self._stop_on_verdict()

    def on_train_start(self) -> None:
        self.resumer.on_train_start()
        if self._saver is None:
            return
        self._callbacks = list(self._trainer.callbacks)  # type: ignore[attr-defined]
        self._saver.start()
        self._cleanup.enter_context(internals.after_each_epoch(self._trainer, self._end_epoch))
        if self._parity is not None:
            self._parity.on_train_start()

    def on_train_batch_start(self, batch: Any) -> None:
        self.placement.check_batch(batch, "train", 0)
        if self._parity is not None and self._parity.on_train_batch_start():
            self._publish()
            if self._trainer.world_size == 1:
                self._stop_on_verdict()

    def on_evaluation_epoch_end(self) -> None:
        if self._parity is not None:
            self._parity.on_evaluation_epoch_end()

    def _end_epoch(self) -> None:
        trainer = self._trainer
        if not any(callback in self._callbacks for callback in trainer.callbacks):  # type: ignore[attr-defined]
            return  # a tuner has set the callbacks aside to run epochs of its own
        is_last = internals.is_last_epoch(trainer)
        if self._schedule.due(Progress(trainer.current_epoch + 1, stopping=is_last or trainer.should_stop)):
            self._save(training_is_over=is_last)
        self._publish()
        self._stop_on_verdict()

    @functools.cached_property
    def _constant_buffers(self) -> list[str]:
        return constant_buffers(self._trainer.lightning_module)

    def _manifest(self, resume_state: dict[str, Any]) -> Manifest:
        trainer, model_class = self._trainer, type(self._trainer.lightning_module)
        return Manifest(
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
            inputs=self._parity.inputs if self._parity else {},
            buffers=self._constant_buffers,
        )

    def _save(self, *, training_is_over: bool) -> None:
        resume_state, checkpoint = self.resumer.state(), capture(self._trainer)
        if checkpoint is None or self._saver is None or self._parity is None:
            return
        self.resumer.prepare(checkpoint)
        record = self._parity.record(checkpoint, training_is_over=training_is_over)
        written = self._saver.save(checkpoint, self._manifest(resume_state), record.write_sidecar)
        self._parity.submit(record, written)

    def _publish(self) -> None:
        """Report the checks that have finished, and let the saver prune their files."""
        if self._parity is not None and self._saver is not None:
            for path, passed in self._parity.publish():
                self._saver.release(path, passed)

    def _stop_on_verdict(self, *, final: bool = False) -> None:
        if "raise" in (self._settings.on_divergence, self._settings.on_unverified):
            self._stop_every_rank(self._parity.reason_to_stop(final=final) if self._parity else "")

    def _stop_every_rank(self, reason: str) -> None:
        """Rank 0 decides. A rank that raised alone would leave the others waiting for it."""
        if reason := self._trainer.strategy.broadcast(reason):
            raise FindingError(reason)

    def on_fit_end(self) -> None:
        """Wait for the last write and the open checks, print the summary, and raise if either must stop the fit."""
        trainer, failure = self._trainer, ""
        if self._saver is not None and self._parity is not None:
            try:
                self._saver.finish()
            except FindingError as error:
                failure = str(error)
            self._parity.wait()
            self._publish()
            self._parity.check_other_files(self._saver.files)
        share_findings(trainer, self._log)
        if trainer.is_global_zero:
            self._publish()
            files = None if self._saver is None else self._saver.files
            checks, others = (self._parity.checks, self._parity.other_reports) if self._parity else ([], [])
            batches, device = self.placement.batches_checked, str(trainer.strategy.root_device)
            echo(summary(batches, device, files, checks, others, self._log.findings, resume_obstacle=""))
        self._stop_every_rank(failure or (self._parity.reason_to_stop(final=True) if self._parity else ""))

    def close(self) -> None:
        self._cleanup.close()
