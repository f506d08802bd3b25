"""One call of a Trainer, of any stage. The session starts the guard's features, and passes the hooks on to them.

A fault in a feature is a warning, and the call goes on. Only a `FindingError` stops it, and that is on purpose.
"""

import contextlib
import uuid
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from lightning_devguard.checkpointer import Checkpointer, Sources
from lightning_devguard.compat.events import Event, Events
from lightning_devguard.compat.lightning import loads_weights_only
from lightning_devguard.compat.ranks import other_ranks_waiting
from lightning_devguard.compat.self_check import Feature, turned_off
from lightning_devguard.distributed import Results, share_findings
from lightning_devguard.findings import FindingError, FindingLog, echo
from lightning_devguard.parity.checker import ParityChecker
from lightning_devguard.parity.process_shares import ProcessShares
from lightning_devguard.placement.checker import PlacementChecker
from lightning_devguard.resume.owners import Inventories
from lightning_devguard.resume.resumer import Resumer
from lightning_devguard.resume.tracker import RunTracker
from lightning_devguard.resume.training_changes import TrainingChanges
from lightning_devguard.save.best import BestFile
from lightning_devguard.save.capture import unsupported_strategy
from lightning_devguard.settings import Settings
from lightning_devguard.state.gradients import PendingGradients
from lightning_devguard.summary import evaluation_summary, summary

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_RESUMING = "preparing the resume"
_CHECKING = "checking the reload"


class Session:
    """Made in `Callback.setup`. A feature is None where it is turned off or has nothing to do."""

    def __init__(self, trainer: "Trainer", settings: Settings, results: Results, log: FindingLog) -> None:
        self._trainer = trainer
        self._settings = settings
        self._results = results
        self._log = log
        self._events = Events(trainer, log)
        self._run_id = uuid.uuid4().hex
        self._cleanup = contextlib.ExitStack()
        self._cleanup.callback(self._events.close)
        self.placement = PlacementChecker(trainer, self._events, log, settings.on_mismatch, settings.ignore)
        self._cleanup.callback(self.placement.close)
        self._resumer: Resumer | None = None
        self._changes: TrainingChanges | None = None
        self._parity: ParityChecker | None = None
        self._shares: ProcessShares | None = None
        self._checkpointer: Checkpointer | None = None

    def start(self, stage: str, off: set[Feature]) -> None:
        trainer = self._trainer
        # A tuner sets the callbacks aside, so that no hook tells the guard when it fails.
        self._events.after(Event.TEARDOWN, self._close_if_interrupted, "cleaning up")
        has_files = stage != "predict" and self._settings.saves and not trainer.fast_dev_run  # type: ignore[attr-defined]
        saves = has_files and stage == "fit" and Feature.SAVING not in off and self._strategy_can_save()
        gradients = PendingGradients(trainer, self._events) if saves else None
        tracker = None
        if Feature.RESUME not in off:
            with self._log.warn_on_error(_RESUMING):
                tracker = self._start_resuming(stage, gradients)
        if has_files:
            with self._log.warn_on_error(_CHECKING):
                self._start_checking(stage, is_on=Feature.RELOAD not in off, saves=saves)
        if saves:
            with self._log.warn_on_error("preparing to save"):
                self._start_saving(tracker, None if Feature.PREEMPTION in off else gradients)

    def _strategy_can_save(self) -> bool:
        finding = unsupported_strategy(self._trainer)
        if finding is not None:
            self._log.add(finding, quiet=not self._trainer.is_global_zero)
        return finding is None

    def _start_resuming(self, stage: str, gradients: PendingGradients | None) -> RunTracker | None:
        """Only a fit that saves has `gradients`, and only such a fit is tracked."""
        trainer = self._trainer
        inventories = Inventories(trainer, self._settings.ignore)
        tracker = RunTracker(trainer, self._events, self._log, inventories, gradients) if gradients else None
        self._resumer = Resumer(trainer, self._events, self._log, self._settings.dirpath, inventories, tracker)
        self._cleanup.callback(self._resumer.close)
        if stage == "fit":
            self._changes = TrainingChanges(trainer, self._events, self._log)
            self._cleanup.callback(self._changes.close)
        return tracker

    def _start_checking(self, stage: str, *, is_on: bool, saves: bool) -> None:
        trainer = self._trainer
        settings = self._settings
        # What every rank takes part in comes first, so that a fault on rank 0 does not leave the others waiting.
        if is_on and stage != "fit":
            self._events.around(Event.EVALUATION, self._evaluation, "checking ckpt_path")
        if is_on and trainer.world_size > 1 and settings.parity_batches:
            self._shares = ProcessShares(trainer, self._events, self._log, settings.ignore)
        if not trainer.is_global_zero:
            return
        verdicts = self._results.verdicts
        self._parity = ParityChecker(trainer, self._events, settings, self._log, verdicts, self._run_id, is_on=is_on)
        self._cleanup.callback(self._parity.close)  # after the saver's, so that it finds the last file written
        if saves:
            self._parity.watch_fit()

    def _start_saving(self, tracker: RunTracker | None, gradients: PendingGradients | None) -> None:
        sources = Sources(tracker, self._changes, self._parity)
        self._checkpointer = Checkpointer(
            self._trainer, self._events, self._log, self._settings, self._run_id, sources, self._results.best
        )
        self._cleanup.callback(self._keep_best_file)
        self._cleanup.callback(self._checkpointer.close)
        self._checkpointer.watch(gradients, self._publish_and_judge, self.close)

    @property
    def best_file(self) -> BestFile | None:
        monitor = self._checkpointer and self._checkpointer.monitor
        return monitor.best if monitor else self._results.best

    def _keep_best_file(self) -> None:
        self._results.best = self.best_file

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self._resumer is not None:
            with self._log.warn_on_error(_RESUMING):
                if self._changes is not None:
                    self._changes.resume(checkpoint, self._resumer.manifest_of(checkpoint))
                self._resumer.on_load_checkpoint(checkpoint)
        if self._checkpointer and self._checkpointer.monitor:
            with self._log.warn_on_error("finding the saved run's best file"):
                self._checkpointer.monitor.resume(checkpoint)
        if self._parity is not None:
            with self._log.warn_on_error("reading the stored report"):
                self._parity.recall_verdict(checkpoint)
        self._stop_on_verdict()

    def on_fit_start(self) -> None:
        if self._resumer is not None:
            with self._log.warn_on_error("adapting the optimizers"):
                self._resumer.on_fit_start()

    def on_train_start(self) -> None:
        if self._resumer is not None:
            with self._log.warn_on_error("comparing this run with the saved one"):
                self._resumer.on_train_start()
        if self._checkpointer is None:
            return
        with self._log.warn_on_error("preparing to save"):
            self._checkpointer.on_train_start()
        if self._parity is not None:
            with self._log.warn_on_error(_CHECKING):
                self._parity.on_train_start()

    def on_train_batch_start(self, batch: Any) -> None:
        self.placement.check_batch(batch, "train", 0)
        try:  # This runs in every step, where a `with` block would cost more than the work.
            if self._parity is not None and self._parity.on_train_batch_start():
                self._publish()
                if self._trainer.world_size == 1:
                    self._stop_on_verdict()
        except Exception as error:
            self._log.add_fault(_CHECKING, error)

    def on_evaluation_epoch_end(self) -> None:
        if self._parity is not None:
            with self._log.warn_on_error(_CHECKING):
                self._parity.on_evaluation_epoch_end()

    def on_exception(self, exception: BaseException) -> None:
        with self._log.warn_on_error("explaining the error"):
            self.placement.on_exception(exception)

    def on_fit_end(self) -> None:
        """Wait for the last write and the open checks, print the summary, and raise if either must stop the fit."""
        trainer = self._trainer
        failure = ""
        monitor = self._checkpointer and self._checkpointer.monitor
        with other_ranks_waiting(trainer):
            if self._checkpointer is not None and trainer.is_global_zero:
                failure = self._finish_saving(self._checkpointer)
                with self._log.warn_on_error(_CHECKING):
                    self._finish_checks(self._checkpointer)
        if monitor:
            with self._log.warn_on_error("naming the best file"):
                monitor.finish()
        if self._shares is not None:
            self._shares.compare()
        with self._log.warn_on_error("gathering the findings"):
            share_findings(trainer, self._log)
        if trainer.is_global_zero:
            self._publish()
            with self._log.warn_on_error("writing the summary"):
                echo(self._summary())
        self._stop_every_rank(failure or self._reason_to_stop(final=True))

    def close(self) -> None:
        with self._log.warn_on_error("cleaning up"):
            self._cleanup.close()

    def _close_if_interrupted(self) -> None:
        if self._trainer.interrupted:
            self.close()

    def _best_files(self) -> list[BestFile]:
        monitor = self._checkpointer and self._checkpointer.monitor
        return monitor.files if monitor else []

    def _finish_saving(self, checkpointer: Checkpointer) -> str:
        """Why the last checkpoint is missing, if it is."""
        try:
            with self._log.warn_on_error("waiting for the last checkpoint"):
                checkpointer.saver.finish()
        except FindingError as error:
            return str(error)
        return ""

    def _finish_checks(self, checkpointer: Checkpointer) -> None:
        if self._parity is not None:
            self._parity.wait()
            self._publish()
            self._parity.check_other_files(checkpointer.saver.files, self._best_files())

    def _summary(self) -> str:
        trainer = self._trainer
        files = self._checkpointer.saver.files if self._checkpointer else None
        publisher = self._parity.publisher if self._parity else None
        is_strict = loads_weights_only(trainer)
        return summary(
            self.placement.batches_checked,
            str(trainer.strategy.root_device),
            files,
            publisher.checks if publisher else [],
            publisher.other_reports if publisher else [],
            [one for one in self._log.findings if is_strict or one.kind != "refused-by-weights-only"],
            self._log.unprinted,
            self._changes.obstacle(files[-1]) if files and self._changes else "",
            self._best_files(),
        )

    @contextlib.contextmanager
    def _evaluation(self) -> Iterator[None]:
        """Surrounds the loop of `validate` or `test`, and checks the file that it was given, if any."""
        checking = contextlib.nullcontext() if self._parity is None else self._parity.checking_ckpt_path()
        with contextlib.ExitStack() as until_checked, checking:
            yield
            if self._trainer.ckpt_path:
                until_checked.enter_context(other_ranks_waiting(self._trainer))
        if self._shares is not None:
            self._shares.compare()
        for _, report in self._parity.publisher.other_reports if self._parity else ():
            echo(evaluation_summary(report))
        self._stop_on_verdict(final=bool(self._trainer.ckpt_path))

    def _publish(self) -> None:
        """Report the checks that have finished, and let the saver prune their files."""
        if self._parity is not None and self._checkpointer is not None:
            with self._log.warn_on_error("reporting a check"):
                for path, passed in self._parity.publish():
                    self._checkpointer.saver.release(path, passed)

    def _publish_and_judge(self) -> None:
        self._publish()
        self._stop_on_verdict()

    def _reason_to_stop(self, *, final: bool) -> str:
        if self._parity is not None:
            return self._parity.publisher.reason_to_stop(final=final)
        is_required = final and self._settings.on_unverified == "raise" and not self._trainer.fast_dev_run  # type: ignore[attr-defined]
        return "DeviceGuard stopped the run (on_unverified='raise'): no file was checked." if is_required else ""

    def _stop_on_verdict(self, *, final: bool = False) -> None:
        if "raise" in (self._settings.on_divergence, self._settings.on_unverified):
            self._stop_every_rank(self._reason_to_stop(final=final))

    def _stop_every_rank(self, reason: str) -> None:
        """Rank 0 decides. A rank that raised alone would leave the others waiting for it."""
        if reason := self._trainer.strategy.broadcast(reason):
            raise FindingError(reason)


def open_session(trainer: "Trainer", settings: Settings, results: Results, stage: str) -> Session | None:
    """A session without the features whose private names have moved. None if that is all of them."""
    rank = f" (rank {trainer.global_rank})" if trainer.global_rank else ""
    log = FindingLog(results.findings, f"DeviceGuard{rank}")
    off, warning = turned_off(trainer)
    if warning is not None:
        log.add(warning, quiet=not trainer.is_global_zero or warning in results.findings)
    if settings.on_unverified == "raise" and off & {Feature.ALL, Feature.SAVING, Feature.RELOAD}:
        raise FindingError(f"DeviceGuard stopped the run (on_unverified='raise'): {warning}")
    if Feature.ALL in off:
        return None
    with log.warn_on_error("starting"), contextlib.ExitStack() as on_error:
        session = Session(trainer, settings, results, log)
        on_error.callback(session.close)
        session.start(stage, off)
        on_error.pop_all()
        return session
    return None
