"""The reload checks of one Trainer call, on rank 0: which files get one, and when."""

import contextlib
import dataclasses
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from lightning_devguard.compat import lightning as internals
from lightning_devguard.compat.events import Event, Events
from lightning_devguard.files.filesystem import exists
from lightning_devguard.files.manifest import SIDECAR_SUFFIX, CheckpointError
from lightning_devguard.findings import FindingLog, echo, format_count
from lightning_devguard.parity.against_record import can_be_repeated, has_dropped
from lightning_devguard.parity.file_check import CheckJob, FinishedCheck, LiveFacts, Origin, Reload, already_written
from lightning_devguard.parity.live_side import LiveSide, Recorded, folder_of_shards
from lightning_devguard.parity.model_checkpoints import ModelCheckpoints
from lightning_devguard.parity.publisher import Publisher
from lightning_devguard.parity.queue import CheckQueue
from lightning_devguard.parity.record.recorder import Recorder
from lightning_devguard.parity.recorded_scores import logged_numbers, model_checkpoint_scores
from lightning_devguard.parity.reloader import Reloader
from lightning_devguard.parity.report import ParityReport, unverified
from lightning_devguard.parity.report_files import CHECK_AGAIN, StoredReport, find_report
from lightning_devguard.parity.report_store import ReportStore
from lightning_devguard.parity.resumed_function import changes_since_the_save
from lightning_devguard.parity.runner import CheckRunner
from lightning_devguard.parity.verdicts import Verdicts
from lightning_devguard.save.best import BestFile
from lightning_devguard.save.folder import default_folder, open_folder
from lightning_devguard.settings import Settings

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

# How long a wait for checks lasts before a line says so: the first time in a fit, and otherwise.
_SHORT_WAIT_S = 5.0
_LONG_WAIT_S = 120.0


def _without_a_report(path: str) -> ParityReport:
    reason = "an earlier run wrote the file, and left no report on it"
    return ParityReport.of([unverified(path, reason, CHECK_AGAIN, expected=True)], checkpoint=path)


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
        self.publisher = Publisher(trainer, settings, log, verdicts)
        self._trainer = trainer
        self._events = events
        self._settings = settings
        self._log = log
        self._verdicts = verdicts
        self._run_id = run_id
        self._is_on = is_on
        self._model_checkpoints = ModelCheckpoints(trainer)
        self._live: LiveSide | None = None
        self._queue: CheckQueue | None = None
        self._released: list[tuple[str, bool]] = []
        self._loaded: tuple[str, Mapping[str, Any], ParityReport | None] | None = None
        self._patience_s = _SHORT_WAIT_S if trainer.state.fn == "fit" else _LONG_WAIT_S
        if trainer.state.fn != "fit" and self._checks_files:
            events.through(Event.CHECKPOINT_READ, self._load, "preparing to check ckpt_path")

    def close(self) -> None:
        if self._queue is not None:
            self._queue.close()

    @property
    def inputs(self) -> dict[str, Any]:
        """The statistics of the validation data, for the manifest."""
        return self._recorder.inputs if self._recorder else {}

    @property
    def _checks_files(self) -> bool:
        return self._is_on and bool(self._settings.parity_batches)

    @property
    def _recorder(self) -> Recorder | None:
        return self._live.recorder if self._live else None

    @property
    def _folder(self) -> str:
        return default_folder(self._trainer) if self._settings.dirpath is None else os.fspath(self._settings.dirpath)

    def _store(self) -> ReportStore:
        return ReportStore(open_folder(self._folder), self._log)

    def _started_queue(self) -> CheckQueue:
        """The worker starts with the queue, and imports its libraries while the first epoch trains."""
        if self._queue is None:
            store = self._store()
            spec = self._recorder.load_spec if self._recorder else None
            reloader = Reloader(spec, self._settings.timeout_s, whole_batches=self._settings.parity_batches != "auto")
            self._queue = CheckQueue(CheckRunner(reloader, store, self._log, self._run_id, self._trainer.world_size))
        return self._queue

    def _find_record(self, path: str) -> StoredReport | None:
        with self._log.warn_on_error("reading the stored report"), contextlib.suppress(CheckpointError):
            return find_report(path, [self._folder])
        return None

    # A fit

    def watch_fit(self) -> None:
        """Call this while the model is still untrained."""
        if self._is_on:  # with parity_batches=0, the recorder still takes the statistics of the inputs
            self._live = LiveSide(self._trainer, self._events, self._settings, self._run_id)
        if self._recorder is not None:
            self._events.around(Event.VALIDATION, self._recorder.around_evaluation, "recording the validation")
        if self._checks_files:
            self._events.through(Event.CHECKPOINT_WRITE, self._save, "following ModelCheckpoint")

    def recall_verdict(self, checkpoint: Mapping[str, Any] | None = None) -> None:
        """Say so if the file that a fit resumes from has failed its check, or if today's code computes otherwise."""
        trainer = self._trainer
        if trainer.state.fn != "fit" or not self._checks_files or not trainer.ckpt_path:
            return
        path = os.fspath(trainer.ckpt_path)
        record = self._find_record(path)
        self.publisher.add_resumed(record.report if record else _without_a_report(path))
        if record is not None and not internals.is_sharded(trainer):
            with self._log.warn_on_error("holding the resumed model against its test vector"):
                weights = (checkpoint or {}).get("state_dict", {})
                for finding in changes_since_the_save(trainer.lightning_module, weights, record):
                    self._log.add(finding)

    def on_train_start(self) -> None:
        if self._checks_files:
            self._started_queue()

    def on_train_batch_start(self) -> bool:
        """Return whether there is anything to publish."""
        recorder = None if self._live is None else self._live.recorder  # no property, since this runs at each step
        if recorder is not None and recorder.logger_step is not None:
            recorder.on_training_resumed()
        return self._queue is not None and bool(self._queue.finished)

    def on_evaluation_epoch_end(self) -> None:
        if self._recorder is not None:
            self._recorder.finish_evaluation()

    def record(self, checkpoint: Mapping[str, Any], *, training_is_over: bool) -> Recorded:
        """Copy what the check of a portable file needs. Call `submit` before training goes on."""
        if self._queue is None or self._live is None:
            return Recorded(LiveFacts(None, None))
        return self._live.at_save(checkpoint, training_is_over=training_is_over)

    def check_of_shards(self) -> Recorded:
        return folder_of_shards(self._trainer, "shards")

    def submit(self, recorded: Recorded, written: "Future[str]", *, is_best: bool = False) -> None:
        """Queue the check of a portable file. The saver writes its sidecar beside it."""
        recorded.wait()
        if self._queue is None:
            return
        reload = recorded.reload(is_beside_the_file=True)
        for job in self._queue.submit(CheckJob(Origin.PORTABLE, written, recorded.live, reload, is_best=is_best)):
            if job.written.exception() is None:
                self._released.append((job.path, False))

    def _save(
        self, save: Callable[..., Any], checkpoint: dict[str, Any], filepath: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Stands in for the strategy's `save_checkpoint`, through which ModelCheckpoint writes."""
        path = os.fspath(filepath)
        if self._live is None or not self._model_checkpoints.is_saving(path):
            return save(checkpoint, filepath, *args, **kwargs)
        if internals.saves_shards(self._trainer):
            recorded = folder_of_shards(self._trainer, path)
        else:
            recorded = self._live.at_save(checkpoint, training_is_over=False)
        result = save(checkpoint, filepath, *args, **kwargs)
        recorded.wait()
        self._model_checkpoints.add(path, checkpoint, recorded, self._recorder.validated_at if self._recorder else None)
        return result

    def check_other_files(self, kept: Sequence[str], best_files: Sequence[BestFile] = ()) -> None:
        """Check ModelCheckpoint's files, and an earlier run's file that is still the newest or the best.

        `kept` are this run's portable files.
        """
        if not self._checks_files:
            return
        if self._queue is not None:
            self._queue.runner.kept = list(kept)
        with self._log.warn_on_error("checking the files of an earlier run"):
            self._check_earlier_files([best.path for best in best_files])
        with self._log.warn_on_error("checking ModelCheckpoint's files"):
            for label, path, job in self._model_checkpoints.finish():
                if job is not None:
                    self._started_queue().submit(job)
                elif exists(path):
                    self.publisher.add_other(label, self._recall(path))
        self.wait()
        self.publisher.log_card()

    def _recall(self, path: str) -> ParityReport:
        return self._verdicts.report_for(path, self._folder) or _without_a_report(path)

    def _check_earlier_files(self, best_paths: Sequence[str]) -> None:
        seen = {os.path.abspath(check.path) for check in self.publisher.checks}
        resumed = self.publisher.resumed
        if resumed is not None and not self.publisher.checks:
            seen.add(os.path.abspath(str(resumed.checkpoint)))
            self._check_if_unverified("The resumed file", resumed)
        for path in best_paths:
            if os.path.abspath(path) not in seen:
                self._check_if_unverified("The best file", self._recall(path))

    def _check_if_unverified(self, label: str, report: ParityReport) -> None:
        """A preempted run leaves its last file unchecked, with the sidecar beside it."""
        path = str(report.checkpoint)
        if report.verdict == "unverified" and exists(path + SIDECAR_SUFFIX):
            live = LiveFacts(report.epoch, report.step)
            self._started_queue().submit(CheckJob(Origin.EARLIER_RUN, already_written(path), live, Reload(), label))
        else:
            self.publisher.other_reports.append((label, report))

    # `validate` and `test`

    def _load(self, load: Callable[..., Any], checkpoint_path: Any, *args: Any, **kwargs: Any) -> Any:
        """Stands in for the strategy's `load_checkpoint`. The model has not been given the file's weights yet."""
        checkpoint = load(checkpoint_path, *args, **kwargs)
        path = os.fspath(checkpoint_path)
        known = self._verdicts.recall(path, self._trainer.lightning_module)
        known = dataclasses.replace(known, basis="") if known is not None and can_be_repeated(known) else None
        if known is not None and self._trainer.state.fn == "test":
            self.publisher.add_other("ckpt_path", known)
            return checkpoint
        # A validation is recorded even if the file is known, since its scores may call for a new check.
        self._live = LiveSide(self._trainer, self._events, self._settings, self._run_id)
        self._loaded = (path, checkpoint, known)
        if known is None:
            self._started_queue()
        return checkpoint

    @contextlib.contextmanager
    def checking_ckpt_path(self) -> Iterator[None]:
        """Surrounds the loop of `validate` or `test`."""
        if self._loaded is None or self._live is None:
            yield
            return
        path, checkpoint, known = self._loaded
        self._loaded = None
        after_evaluating = self._live.before_evaluating(checkpoint)
        file_scores = {}
        with self._log.warn_on_error("reading the scores in ckpt_path"):
            file_scores = model_checkpoint_scores(checkpoint, path)
        del checkpoint  # Lightning has let go of it, and it is as large as the model
        with self._live.evaluating():
            yield
        recorded = after_evaluating()
        live = dataclasses.replace(recorded.live, logger_step=recorded.live.step or 0, file_scores=file_scores)
        reload = recorded.reload(is_beside_the_file=False)
        record = self._find_record(path)
        if known is not None and not has_dropped(record, logged_numbers(live.logged)):
            self.publisher.add_other("ckpt_path", known)
            return
        self._started_queue().submit(
            CheckJob(Origin.CKPT_PATH, already_written(path), live, reload, "ckpt_path", record=record)
        )
        self.wait()
        self.publisher.log_card()

    # Finished checks

    def wait(self) -> None:
        """Wait for the open checks. Progress comes in lines, since under a rich bar every redraw is printed."""
        started = time.monotonic()
        while self._queue is not None and (left := self._queue.wait(0.5)):
            self._publish_finished(training_goes_on=False)
            waited = time.monotonic() - started
            if waited >= self._patience_s:
                echo(f"DeviceGuard: waiting for the CPU reload of {format_count(left, 'file')}, {waited:.0f} s so far.")
                self._patience_s = max(_LONG_WAIT_S, 2 * waited)
        self._publish_finished(training_goes_on=False)

    def publish(self) -> list[tuple[str, bool]]:
        """Report the checks that have finished. Return the portable files that are done with, and which passed."""
        self._publish_finished(training_goes_on=True)
        self.publisher.log_findings(internals.logger_step(self._trainer) if self._is_on else self._trainer.global_step)
        released = self._released
        self._released = []
        return released

    def _publish_finished(self, *, training_goes_on: bool) -> None:
        while self._queue is not None and self._queue.finished:
            check = self._queue.finished.popleft()
            if check.is_portable:
                check = self._with_the_diverging_layer(check)
                if self._recorder is not None and check.result.batches and not check.result.whole:
                    self._recorder.record_at_most(check.result.batches)
                self._released.append((check.path, check.report.verdict == "pass"))
            self.publisher.add(check, training_goes_on=training_goes_on)

    def _with_the_diverging_layer(self, check: FinishedCheck) -> FinishedCheck:
        """If a gap without a cause is about to stop the fit, the live model may now run on both devices to find it."""
        will_stop = self._settings.on_divergence == "raise" and not self.publisher.reason_to_stop(final=False)
        is_unexplained = any(finding.kind == "unexplained" for finding in check.result.findings)
        is_on_a_device = self._trainer.lightning_module.device.type != "cpu"
        if will_stop and is_unexplained and is_on_a_device and self._recorder is not None:
            with self._log.warn_on_error("looking for the layer that diverges"):
                findings = [*self._recorder.diverging_layer(), *check.report.findings]
                check = dataclasses.replace(check, report=dataclasses.replace(check.report, findings=findings))
                self._store().write_report(check)
        return check
