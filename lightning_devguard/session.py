"""One call of a Trainer, of any stage. The session owns the guard's parts, and is the only one that knows them all."""

import contextlib
import importlib.metadata
import time
import uuid
from typing import TYPE_CHECKING, Any

import torch

from lightning_devguard.checkpoint.manifest import Manifest
from lightning_devguard.checkpoint.saving.capture import capture, unsupported_strategy
from lightning_devguard.checkpoint.saving.saver import Saver
from lightning_devguard.compat import lightning as internals
from lightning_devguard.distributed import Results, share_findings
from lightning_devguard.findings import Finding, FindingError, FindingLog, echo, format_error
from lightning_devguard.parity.loggers import Curves
from lightning_devguard.parity.queue import Check, CheckQueue
from lightning_devguard.parity.recorder import Recorder
from lightning_devguard.parity.report import unverified
from lightning_devguard.placement.checker import PlacementChecker
from lightning_devguard.resume.resumer import Resumer
from lightning_devguard.schedule import Progress, Schedule
from lightning_devguard.settings import Settings
from lightning_devguard.summary import summary

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


def _versions(trainer: "Trainer") -> dict[str, str]:
    versions = {"torch": str(torch.__version__), "lightning": internals.lightning_package(trainer).__version__}
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        versions["lightning-devguard"] = importlib.metadata.version("lightning-devguard")
    return versions


def _reloaded_bytes(checkpoint: dict[str, Any]) -> int:
    """The model's size once it is reloaded, which is in float32 at least."""
    tensors = [value for value in checkpoint["state_dict"].values() if type(value) is torch.Tensor]
    return sum([tensor.numel() for tensor in tensors]) * max(4, tensors[0].element_size() if tensors else 0)


class Session:
    """Made in `Callback.setup`. In a fit every rank takes part in a save; rank 0 alone records, writes and checks."""

    def __init__(self, trainer: "Trainer", settings: Settings, results: Results, stage: str) -> None:
        self._trainer, self._settings, self._reports = trainer, settings, results.reports
        rank = f" (rank {trainer.global_rank})" if trainer.global_rank else ""
        self._log = FindingLog(results.findings, f"DeviceGuard{rank}")
        self._run_id, self._versions = uuid.uuid4().hex, _versions(trainer) if stage == "fit" else {}
        self._schedule, self._curves = Schedule(settings.every_n_epochs), Curves(trainer.loggers)
        self._saver: Saver | None = None
        self._recorder: Recorder | None = None
        self._queue: CheckQueue | None = None
        self._checks: list[Check] = []  # those that have been published
        self._for_every_report: list[Finding] = []
        self._callbacks: list[Any] = []
        with contextlib.ExitStack() as cleanup:
            self.placement = PlacementChecker(trainer, self._log, settings.on_mismatch, settings.ignore)
            cleanup.callback(self.placement.close)
            self.resumer = Resumer(trainer, self._log, settings.dirpath)
            cleanup.callback(self.resumer.close)
            if stage == "fit" and settings.every_n_epochs and not trainer.fast_dev_run:  # type: ignore[attr-defined]
                self._prepare_to_save(cleanup)
            self._cleanup = cleanup.pop_all()

    def _prepare_to_save(self, cleanup: contextlib.ExitStack) -> None:
        trainer, settings = self._trainer, self._settings
        if unsupported := unsupported_strategy(trainer):
            self._log.add(unsupported, quiet=not trainer.is_global_zero)
            return
        self._saver = Saver(trainer, settings.dirpath, settings.keep_last, self._log)
        cleanup.callback(self._saver.close)
        if not trainer.is_global_zero:
            return
        try:
            self._recorder = Recorder(trainer, settings)
        except Exception as error:
            reason = f"the model's class or load_fn cannot be sent to another process ({format_error(error)})"
            self._for_every_report.append(unverified("recording", reason))
            return
        cleanup.enter_context(internals.around_each_validation(trainer, self._recorder.around_validation))
        if settings.rebuild_data and getattr(trainer, "datamodule", None) is None:
            reason = "rebuild_data=True needs a LightningDataModule, and this fit has none"
            fix = "pass datamodule= to fit, or drop rebuild_data."
            self._for_every_report.append(unverified("rebuild_data", reason, fix))

    def on_train_start(self) -> None:
        self.resumer.on_train_start()
        if self._saver is None:
            return
        self._callbacks = list(self._trainer.callbacks)  # type: ignore[attr-defined]
        self._saver.start()
        self._cleanup.enter_context(internals.after_each_epoch(self._trainer, self._end_epoch))
        if self._trainer.is_global_zero and self._settings.parity_batches and self._queue is None:
            self._queue = CheckQueue(self._settings.timeout_s, self._recorder.load_spec if self._recorder else None)
            self._cleanup.callback(self._queue.close)

    def on_train_batch_end(self, batch_idx: int) -> None:
        trainer = self._trainer
        ends_epoch = trainer.is_last_batch or batch_idx + 1 == trainer.num_training_batches
        if self._recorder is not None and (ends_epoch or self._stops_early()):
            self._recorder.expect_last_validation()
        if self._queue is not None and self._queue.finished:
            self._publish_finished()
            if trainer.world_size == 1:
                self._stop_on_divergence()

    def on_validation_epoch_end(self) -> None:
        if self._recorder is not None:
            self._recorder.finish_validation()

    def _stops_early(self) -> bool:
        trainer = self._trainer
        return trainer.should_stop or (trainer.max_steps > 0 and trainer.global_step >= trainer.max_steps)

    def _end_epoch(self) -> None:
        trainer = self._trainer
        if not any(callback in self._callbacks for callback in trainer.callbacks):  # type: ignore[attr-defined]
            return  # a tuner has set the callbacks aside to run epochs of its own
        is_last = internals.is_last_epoch(trainer)
        if self._schedule.due(Progress(trainer.current_epoch + 1, stopping=is_last or trainer.should_stop)):
            self._save(training_is_over=is_last)
        if self._recorder is not None:
            self._recorder.on_epoch_done()
        self._publish_finished()
        self._stop_on_divergence()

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
            inputs=self._recorder.inputs if self._recorder else {},
        )

    def _save(self, *, training_is_over: bool) -> None:
        resume_state, checkpoint = self.resumer.state(), capture(self._trainer)
        if checkpoint is None or self._saver is None:
            return
        self.resumer.prepare(checkpoint)
        manifest, findings, sidecar = self._manifest(resume_state), list(self._for_every_report), None
        if self._queue is not None and self._recorder is not None:
            try:
                sidecar = self._recorder.sidecar_for(checkpoint, self._run_id, training_is_over=training_is_over)
            except Exception as error:
                findings.append(
                    unverified("recording", f"the live model could not be recorded ({format_error(error)})")
                )
        written = self._saver.save(checkpoint, manifest, sidecar.write if sidecar else None)
        if self._queue is None:
            return
        if sidecar is not None:
            sidecar.wait()
        step = self._recorder.validation_step if self._recorder else None
        step = max(0, internals.logger_step(self._trainer) - 1) if step is None else step
        check = Check(written, manifest.epoch, manifest.step, step, _reloaded_bytes(checkpoint), findings, not sidecar)
        for given_up in self._queue.submit(check):
            if given_up.written.exception() is None:
                self._saver.release(given_up.written.result(), passed=False)

    def _publish_finished(self) -> None:
        """Report the checks that have finished. Only the main thread may, since loggers are not thread-safe."""
        while self._queue is not None and self._saver is not None and self._queue.finished:
            check = self._queue.finished.popleft()
            if self._settings.on_divergence == "raise" and not self._divergence():
                self._name_the_layer(check)
            report, result = check.report, check.result
            self._saver.release(check.written.result(), report.verdict == "pass")
            if not self._checks or self._reports[-1].verdict != report.verdict:
                echo(f"DeviceGuard: the CPU reload of epoch {report.epoch}: {report.headline()}")
            self._checks.append(check)
            self._reports.append(report)
            if self._recorder is not None and result is not None and result.batches and not result.whole:
                self._recorder.record_at_most(result.batches)
            for finding in report.findings:
                self._log.add(finding)
            with self._log.warn_on_error("logging the parity curves"):
                self._curves.log_report(report, check.logger_step)
                self._curves.log_findings(list(self._log.findings), check.logger_step)
        if self._saver is not None and self._trainer.is_global_zero:
            with self._log.warn_on_error("logging findings"):
                self._curves.log_findings(list(self._log.findings), internals.logger_step(self._trainer))

    def _name_the_layer(self, check: Check) -> None:
        """A gap without a cause is about to stop the fit, so the live model may now run on both devices."""
        if self._recorder is None or check.result is None or self._trainer.lightning_module.device.type == "cpu":
            return
        if any(finding.kind == "unexplained" for finding in check.result.findings):
            with self._log.warn_on_error("looking for the layer that diverges"):
                check.result.findings[:0] = self._recorder.diverging_layer()

    def _wait_for_checks(self) -> None:
        """Progress comes in lines, since under a rich bar every redraw is printed."""
        started, next_line = time.monotonic(), 0.0
        while self._queue is not None and (left := self._queue.wait(0.5)):
            self._publish_finished()
            if (waited := time.monotonic() - started) >= next_line:
                so_far = f", {waited:.0f} s so far" if next_line else ""
                echo(f"DeviceGuard: waiting for the CPU reload of {left} file{'s' * (left > 1)}{so_far}.")
                next_line = max(5.0, 2 * waited)

    def _divergence(self) -> str:
        reports = (
            self._reports[len(self._reports) - len(self._checks) :] if self._settings.on_divergence == "raise" else []
        )
        failed = next((report for report in reports if report.verdict == "fail"), None)
        return "" if failed is None else f"DeviceGuard stopped the run (on_divergence='raise'):\n{failed}"

    def _stop_on_divergence(self) -> None:
        if self._settings.on_divergence == "raise":
            self._stop_every_rank(self._divergence())

    def _stop_every_rank(self, reason: str) -> None:
        """Rank 0 decides. A rank that raised alone would leave the others waiting for it."""
        if reason := self._trainer.strategy.broadcast(reason):
            raise FindingError(reason)

    def on_fit_end(self) -> None:
        """Wait for the last write and the open checks, print the summary, and raise if either must stop the fit."""
        trainer, failure = self._trainer, ""
        if self._saver is not None and trainer.is_global_zero:
            try:
                self._saver.finish()
            except FindingError as error:
                failure = str(error)
            self._wait_for_checks()
            self._publish_finished()
        share_findings(trainer, self._log)
        if trainer.is_global_zero:
            self._publish_finished()  # the other ranks' findings are new
            files = None if self._saver is None else self._saver.files
            device = str(trainer.strategy.root_device)
            echo(summary(self.placement.batches_checked, device, files, self._checks, self._log.findings))
        self._stop_every_rank(failure or self._divergence())

    def close(self) -> None:
        self._cleanup.close()
