"""The reload checks of one Trainer call, on rank 0: which files get one, and when."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from lightning_devguard.compat import lightning as internals
from lightning_devguard.compat.events import Event, Events
from lightning_devguard.files.filesystem import exists
from lightning_devguard.files.manifest import SIDECAR_SUFFIX, CheckpointError
from lightning_devguard.findings import Finding, FindingLog, echo, format_error
from lightning_devguard.parity.file_check import FileCheck
from lightning_devguard.parity.model_checkpoints import ModelCheckpoints
from lightning_devguard.parity.publisher import Publisher
from lightning_devguard.parity.queue import CheckQueue
from lightning_devguard.parity.record.recorder import PendingSidecar, Recorder
from lightning_devguard.parity.recorded_scores import recorded_scores, worse_than_recorded
from lightning_devguard.parity.report import ParityReport, unverified
from lightning_devguard.parity.report_files import CHECK_AGAIN, find_report
from lightning_devguard.parity.runner import CheckRunner
from lightning_devguard.parity.verdicts import Verdicts
from lightning_devguard.save.folder import default_folder, open_folder
from lightning_devguard.settings import Settings

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_SHORT_WAIT_S, _LONG_WAIT_S = 5.0, 120.0


def _not_recorded(error: Exception) -> Finding:
    return unverified("recording", f"the live model could not be recorded ({format_error(error)})")


class ParityChecker:
    """Only the main thread may call it. Unless `is_on`, it records nothing and relies on no private name."""

    def __init__(
        self,
        trainer: "Trainer",
        events: Events,
        settings: Settings,
        log: FindingLog,
        verdicts: Verdicts,
        run_id: str,
        *,
        is_on: bool,
    ) -> None:
        self._events = events
        self.publisher = Publisher(trainer, settings, log, verdicts)
        self._trainer, self._settings, self._log = trainer, settings, log
        self._verdicts, self._run_id, self._model_checkpoints = verdicts, run_id, ModelCheckpoints(trainer)
        self._recorder: Recorder | None = None
        self._runner: CheckRunner | None = None
        self._queue: CheckQueue | None = None
        self._for_every_report: list[Finding] = []
        self._sidecar: PendingSidecar | None = None
        self._released: list[tuple[str, bool]] = []
        self._loaded: tuple[str, Mapping[str, Any]] | None = None
        self._patience_s = _SHORT_WAIT_S if trainer.state.fn == "fit" else _LONG_WAIT_S
        self._is_waiting = False
        self._cleanup = contextlib.ExitStack()
        self._is_on, self._checks_files = is_on, is_on and bool(settings.parity_batches)
        if trainer.state.fn != "fit" and self._checks_files:
            events.through(Event.CHECKPOINT_READ, self._load, "preparing to check ckpt_path")

    def close(self) -> None:
        self._cleanup.close()

    @property
    def inputs(self) -> dict[str, Any]:
        """The statistics of the validation data, for the manifest."""
        return self._recorder.inputs if self._recorder else {}

    @property
    def _folder(self) -> str:
        return default_folder(self._trainer) if self._settings.dirpath is None else os.fspath(self._settings.dirpath)

    def _make_recorder(self) -> None:
        trainer = self._trainer
        try:
            self._recorder = Recorder(
                trainer, self._events, self._settings, "test" if trainer.state.fn == "test" else "validation"
            )
        except Exception as error:
            reason = f"the model's class or load_fn cannot be sent to another process ({format_error(error)})"
            self._for_every_report.append(unverified("recording", reason))
        if self._recorder and self._settings.rebuild_data and getattr(trainer, "datamodule", None) is None:
            reason = "rebuild_data=True needs a LightningDataModule, and this call has none"
            self._for_every_report.append(unverified("rebuild_data", reason, "pass datamodule=, or drop rebuild_data."))

    def _start_worker(self) -> CheckQueue:
        if self._queue is None:
            spec, folder = self._recorder.load_spec if self._recorder else None, open_folder(self._folder)
            self._runner = CheckRunner(
                folder, self._log, spec, self._run_id, self._settings.timeout_s, self._trainer.world_size
            )
            self._queue = CheckQueue(self._runner)
            self._cleanup.callback(self._queue.close)
        return self._queue

    def _new_check(
        self, epoch: int | None, step: int | None, copy: Callable[[Recorder], PendingSidecar]
    ) -> tuple[FileCheck, PendingSidecar | None]:
        recorder, sidecar = self._recorder, None
        check = FileCheck(epoch, step, findings=list(self._for_every_report))
        check.logger_step = max(0, internals.logger_step(self._trainer) - 1)
        try:
            if recorder is not None:
                sidecar = copy(recorder)
                check.write_sidecar, check.left_out = sidecar.write, sidecar.left_out
                check.model_bytes = sidecar.model_bytes
            if recorder is not None and recorder.logger_step is not None:
                check.logger_step, check.logged = recorder.logger_step, internals.logged_by_evaluation(self._trainer)
                check.findings += recorder.findings
        except Exception as error:
            check.findings.append(_not_recorded(error))
        check.skipped = sidecar is None
        return check, sidecar

    def _submit_users_file(self, check: FileCheck, label: str, path: str) -> None:
        check.label = label
        check.written.set_result(path)
        self._start_worker().submit(check)

    def on_evaluation_epoch_end(self) -> None:
        if self._recorder is not None:
            self._recorder.finish_evaluation()

    def watch_fit(self) -> None:
        """Call this while the model is still untrained."""
        if self._is_on:  # with parity_batches=0, the recorder still takes the statistics of the inputs
            self._make_recorder()
        if self._recorder is not None:
            self._events.around(Event.VALIDATION, self._recorder.around_evaluation, "recording the validation")
        if self._checks_files:
            self._events.through(Event.CHECKPOINT_WRITE, self._save, "following ModelCheckpoint")

    def recall_verdict(self) -> None:
        """Repeat the stored findings on the file that a fit resumes from, if it failed its check."""
        if self._trainer.state.fn != "fit" or not self._checks_files or not self._trainer.ckpt_path:
            return
        path, stored = os.fspath(self._trainer.ckpt_path), None
        with self._log.warn_on_error("reading the stored report"), contextlib.suppress(CheckpointError):
            stored = find_report(path, [self._folder])
        missing = unverified(path, f"no report on {path} is stored", CHECK_AGAIN, expected=True)
        self.publisher.add_resumed(stored.report if stored else ParityReport.of([missing], checkpoint=path))

    def on_train_start(self) -> None:
        if self._checks_files:
            self._start_worker()

    def on_train_batch_start(self) -> bool:
        """Return whether there is anything to publish."""
        if self._recorder is not None and self._recorder.logger_step is not None:
            self._recorder.on_training_resumed()
        return self._queue is not None and bool(self._queue.finished)

    def _check_of(
        self, checkpoint: Mapping[str, Any], *, training_is_over: bool
    ) -> tuple[FileCheck, PendingSidecar | None]:
        def copy(recorder: Recorder) -> PendingSidecar:
            return recorder.sidecar_for(checkpoint, self._run_id, training_is_over=training_is_over)

        return self._new_check(self._trainer.current_epoch, self._trainer.global_step, copy)

    def record(self, checkpoint: Mapping[str, Any], *, training_is_over: bool) -> FileCheck:
        """Copy what the check of a portable file needs. Call `submit` before training goes on."""
        if self._queue is None:
            return FileCheck(None, None)
        check, self._sidecar = self._check_of(checkpoint, training_is_over=training_is_over)
        is_validated = self._recorder is None or self._recorder.logger_step is not None
        check.between_validations = self._trainer.enable_validation and not (is_validated or training_is_over)
        return check

    def check_of_shards(self, path: str = "shards") -> FileCheck:
        """Stands in for the check of a folder that each rank writes a part of."""
        reason, fix = "it is a folder of shards", "join it with `lightning-devguard convert`, then " + CHECK_AGAIN
        findings = [unverified(path, reason, fix, expected=True)]
        return FileCheck(self._trainer.current_epoch, self._trainer.global_step, findings=findings, skipped=True)

    def submit(self, check: FileCheck, written: "Future[str]") -> None:
        sidecar, self._sidecar = self._sidecar, None
        if sidecar is not None:
            sidecar.wait()
        check.written, check.write_sidecar = written, None  # the saver writes it, beside the file
        for given_up in self._queue.submit(check) if self._queue else ():
            if given_up.written.exception() is None:
                self._released.append((given_up.path, False))

    def _save(
        self, save: Callable[..., Any], checkpoint: dict[str, Any], filepath: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Stands in for the strategy's `save_checkpoint`, through which ModelCheckpoint writes."""
        if not self._model_checkpoints.is_saving(path := os.fspath(filepath)):
            return save(checkpoint, filepath, *args, **kwargs)
        if internals.saves_shards(self._trainer):
            check, sidecar = self.check_of_shards(path), None
        else:
            check, sidecar = self._check_of(checkpoint, training_is_over=False)
        result = save(checkpoint, filepath, *args, **kwargs)
        with self._log.warn_on_error("following ModelCheckpoint"):
            if sidecar is not None:
                sidecar.wait()
            self._model_checkpoints.add(
                path, checkpoint, check, sidecar, self._recorder.validated_at if self._recorder else None
            )
        return result

    def check_other_files(self, kept: Sequence[str]) -> None:
        """Check ModelCheckpoint's files, and the resumed one if no file followed it. `kept` are the portable files."""
        if not self._checks_files:
            return
        resumed = self.publisher.resumed
        if resumed is not None and resumed.checkpoint is not None and not self.publisher.checks:
            if resumed.verdict == "unverified" and exists(resumed.checkpoint + SIDECAR_SUFFIX):
                check = FileCheck(resumed.epoch, resumed.step, from_this_run=False)
                self._submit_users_file(check, "The resumed file", resumed.checkpoint)
            else:
                self.publisher.other_reports.append(("The resumed file", resumed))
        if self._runner is not None:
            self._runner.kept = list(kept)
        with self._log.warn_on_error("checking ModelCheckpoint's files"):
            for label, path, own in self._model_checkpoints.finish():
                if own is not None:
                    self._submit_users_file(own, label, path)
                elif exists(path):
                    self._recall(label, path)
        self.wait()
        self.publisher.log_card()

    def _recall(self, label: str, path: str) -> None:
        """Report on a file that an earlier run wrote."""
        missing = unverified(
            path, "an earlier run wrote the file, and left no report on it", CHECK_AGAIN, expected=True
        )
        report = self._verdicts.report_for(path, self._folder) or ParityReport.of([missing], checkpoint=path)
        self.publisher.add_other(label, report)

    def _load(self, load: Callable[..., Any], checkpoint_path: Any, *args: Any, **kwargs: Any) -> Any:
        """Stands in for the strategy's `load_checkpoint` in `validate` and `test`. The model is still untrained."""
        checkpoint, path = load(checkpoint_path, *args, **kwargs), os.fspath(checkpoint_path)
        with self._log.warn_on_error("preparing to check ckpt_path"):
            if (known := self._verdicts.recall(path)) is not None and known.verdict != "unverified":
                self.publisher.add_other("ckpt_path", known)
            else:
                self._loaded = path, checkpoint
                self._make_recorder()
                self._start_worker()
        return checkpoint

    @contextlib.contextmanager
    def checking_ckpt_path(self) -> Iterator[None]:
        """Surrounds the loop of `validate` or `test`."""
        if self._loaded is None:
            yield
            return
        (path, checkpoint), self._loaded, recorder, scores = self._loaded, None, self._recorder, {}
        epoch, step = checkpoint.get("epoch"), checkpoint.get("global_step")
        try:
            finish = recorder.before_evaluating(checkpoint, self._run_id) if recorder else None
            scores = recorded_scores(checkpoint, path)
        except Exception as error:
            self._recorder = recorder = None
            self._for_every_report.append(_not_recorded(error))
        del checkpoint
        with recorder.around_evaluation() if recorder else contextlib.nullcontext():
            yield
        check, _ = self._new_check(epoch, step, lambda _: finish())  # type: ignore[misc]
        check.findings += worse_than_recorded(scores, check.logged)
        check.logger_step = check.step or 0
        self._submit_users_file(check, "ckpt_path", path)
        self.wait()
        self.publisher.log_card()

    def wait(self) -> None:
        """Wait for the open checks. Progress comes in lines, since under a rich bar every redraw is printed."""
        started, self._is_waiting = time.monotonic(), True
        while self._queue is not None and (left := self._queue.wait(0.5)):
            self._publish_finished()
            if (waited := time.monotonic() - started) >= self._patience_s:
                echo(
                    f"DeviceGuard: waiting for the CPU reload of {left} file{'s' * (left > 1)}, {waited:.0f} s so far."
                )
                self._patience_s = max(_LONG_WAIT_S, 2 * waited)
        self._publish_finished()

    def publish(self) -> list[tuple[str, bool]]:
        """Report the checks that have finished. Return the portable files that are done with, and which passed."""
        self._publish_finished()
        self.publisher.log_findings(internals.logger_step(self._trainer) if self._is_on else self._trainer.global_step)
        released, self._released = self._released, []
        return released

    def _publish_finished(self) -> None:
        while self._queue is not None and self._queue.finished:
            check = self._queue.finished.popleft()
            if not check.label:
                if self._settings.on_divergence == "raise" and not self.publisher.reason_to_stop(final=False):
                    self._name_the_layer(check)
                if self._recorder is not None and check.result.batches and not check.result.whole:
                    self._recorder.record_at_most(check.result.batches)
                self._released.append((check.path, check.report.verdict == "pass"))
            self.publisher.add(check, training_goes_on=not self._is_waiting)

    def _name_the_layer(self, check: FileCheck) -> None:
        """A gap without a cause is about to stop the fit, so the live model may now run on both devices."""
        if self._recorder is None or self._runner is None or self._trainer.lightning_module.device.type == "cpu":
            return
        if any(finding.kind == "unexplained" for finding in check.result.findings):
            with self._log.warn_on_error("looking for the layer that diverges"):
                check.result.findings[:0] = self._recorder.diverging_layer()
                self._runner.store(check)
