"""One call of a Trainer, of any stage. The session owns the guard's parts, and is the only one that knows them all."""

import contextlib
import functools
import importlib.metadata
import signal
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

import torch

from lightning_devguard.compat import lightning as internals
from lightning_devguard.compat import stopping
from lightning_devguard.compat.events import Event, Events
from lightning_devguard.compat.ranks import other_ranks_waiting, wait_for_ranks
from lightning_devguard.compat.self_check import Feature, turned_off
from lightning_devguard.distributed import Results, share_findings
from lightning_devguard.files.manifest import MANIFEST_KEY, Manifest
from lightning_devguard.findings import FindingError, FindingLog, echo
from lightning_devguard.parity.checker import ParityChecker
from lightning_devguard.placement.checker import PlacementChecker
from lightning_devguard.resume.resumer import Resumer
from lightning_devguard.resume.training_changes import TrainingChanges
from lightning_devguard.save.capture import capture, unsupported_strategy
from lightning_devguard.save.points import SavePoint, SavePoints
from lightning_devguard.save.saver import Saver
from lightning_devguard.save.schedule import Schedule
from lightning_devguard.save.shards import too_large_to_gather
from lightning_devguard.save.signals import HeldSignals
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

    def __init__(
        self, trainer: "Trainer", settings: Settings, results: Results, stage: str, log: FindingLog, off: set[Feature]
    ) -> None:
        self._trainer, self._settings, self._log, self._off = trainer, settings, log, off
        self._run_id, self._versions = uuid.uuid4().hex, _versions(trainer) if stage == "fit" else {}
        self._saver: Saver | None = None
        self._parity: ParityChecker | None = None
        self._points: SavePoints | None = None
        with contextlib.ExitStack() as cleanup:
            events = Events(trainer, log)
            cleanup.callback(events.close)
            self.placement = PlacementChecker(trainer, events, self._log, settings.on_mismatch, settings.ignore)
            cleanup.callback(self.placement.close)
            self.resumer = None if Feature.RESUME in off else Resumer(trainer, log, settings.dirpath)
            self._changes = TrainingChanges(trainer, log) if self.resumer and stage == "fit" else None
            if self.resumer:
                cleanup.callback(self.resumer.close)
            if self._changes:
                cleanup.enter_context(self._changes.watching())
            if stage != "predict" and settings.saves and not trainer.fast_dev_run:  # type: ignore[attr-defined]
                if trainer.is_global_zero:
                    self._parity = ParityChecker(
                        trainer, events, settings, log, results.verdicts, self._run_id, is_on=Feature.RELOAD not in off
                    )
                    cleanup.callback(self._parity.close)  # after the saver's, so that it finds the last file written
                if stage == "fit" and Feature.SAVING not in off:
                    self._prepare_to_save(cleanup)
                elif stage != "fit" and Feature.RELOAD not in off:
                    events.around(Event.EVALUATION, self._evaluation, "checking ckpt_path")
            self._cleanup = cleanup.pop_all()

    def _prepare_to_save(self, cleanup: contextlib.ExitStack) -> None:
        trainer, settings = self._trainer, self._settings
        if unsupported := unsupported_strategy(trainer):
            self._log.add(unsupported, quiet=not trainer.is_global_zero)
            return
        self._signals = HeldSignals(
            trainer, None if Feature.PREEMPTION in self._off else stopping.requeue_signal(trainer)
        )
        self._saver = Saver(trainer, settings.dirpath, settings.keep_last, self._log, self._signals.since)
        cleanup.callback(self._close_saver)
        if self._parity is not None:
            self._parity.watch_fit()
        schedule = Schedule(settings.every_n_epochs, settings.every_n_train_steps, settings.train_time_interval)
        self._points = SavePoints(trainer, schedule, self._signals, self._at_save_point)
        cleanup.enter_context(self._points.watching_epochs())
        if Feature.PREEMPTION not in self._off:
            cleanup.enter_context(self._signals.holding())
            cleanup.enter_context(self._points.watching_batches())
            cleanup.enter_context(stopping.after_training(trainer, self._after_training))

    def _close_saver(self) -> None:
        if self._saver is not None:
            if self._signals.gave_up:
                self._saver.drop_pending()
            self._saver.close()

    @contextlib.contextmanager
    def _evaluation(self) -> Iterator[None]:
        """Surrounds the loop of `validate` or `test`, and checks the file that it was given, if any."""
        checking = contextlib.nullcontext() if self._parity is None else self._parity.checking_ckpt_path()
        with contextlib.ExitStack() as until_checked, checking:
            yield
            if self._trainer.ckpt_path:
                until_checked.enter_context(other_ranks_waiting(self._trainer))
        for _, report in self._parity.publisher.other_reports if self._parity else ():
            echo(evaluation_summary(report))
        self._stop_on_verdict(final=bool(self._trainer.ckpt_path))

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self.resumer:
            self.resumer.on_load_checkpoint(checkpoint)
        if self.resumer and self._changes:
            self._changes.resume(checkpoint, self.resumer.manifest_of(checkpoint))
        if self._parity is not None:
            self._parity.recall_verdict()
        self._stop_on_verdict()

    def on_train_start(self) -> None:
        if self.resumer and self._changes:
            self.resumer.on_train_start()
            self._changes.on_train_start()
        if self._saver is None or self._points is None:
            return
        self._saver.start()
        self._points.on_train_start()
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

    def _at_save_point(self, point: SavePoint) -> None:
        saved = self._save(training_is_over=point.training_is_over) if point.save else None
        if point.signals:
            self._pass_on_signals(point, saved)
        self._publish()
        self._stop_on_verdict()

    def _pass_on_signals(self, point: SavePoint, saved: tuple[Manifest, Future[str]] | None) -> None:
        """Wait for the file, and not for its check. No rank may go first, since launchers then kill the rest."""
        trainer = self._trainer
        if saved and self._saver is not None and self._saver.wait() and saved[1].exception() is None:
            names = " and ".join(signal.Signals(number).name for number in point.signals)
            echo(f"DeviceGuard: {names} at step {trainer.global_step}. Saved {saved[1].result()}")
        wait_for_ranks(trainer)

        def make_resumable(checkpoint: dict[str, Any]) -> None:
            """For the file that Lightning writes before a requeue, and loads by itself at the next start."""
            if saved and self.resumer and "optimizer_states" in checkpoint:
                self.resumer.prepare(checkpoint)
                checkpoint[MANIFEST_KEY] = saved[0].to_dict()

        with stopping.editing_checkpoints(trainer, make_resumable):
            self._signals.deliver(point.signals)
        # At an epoch's end Lightning raises by itself, once it has counted the epoch.
        if trainer.received_sigterm and (not point.ends_epoch or stopping.is_spawned(trainer)):
            self.close()  # `on_exception` does not reach the guard in a spawned rank, or under a tuner
            raise self._signals.exit_exception()

    def _after_training(self) -> None:
        """Lightning is about to remove its handlers. From then on SIGTERM kills at once, also in the last write."""
        if self._saver is not None and self._points is not None:
            self._saver.wait()
            self._points.after_training()

    @functools.cached_property
    def _constant_buffers(self) -> tuple[str, ...]:
        return tuple(constant_buffers(self._trainer.lightning_module))

    def _manifest(self, resume_state: dict[str, Any], checkpoint: dict[str, Any]) -> Manifest:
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
            training=self._changes.describe(checkpoint) if self._changes else {},
        )

    def _save(self, *, training_is_over: bool) -> tuple[Manifest, Future[str]] | None:
        """On rank 0, return the file's manifest and its path to come."""
        sharded_bytes = too_large_to_gather(self._trainer)
        resume_state = self.resumer.state() if self.resumer else {}
        checkpoint = capture(self._trainer, in_shards=bool(sharded_bytes))
        if checkpoint is None or self._saver is None:
            return None
        if self.resumer:
            self.resumer.prepare(checkpoint)
        manifest = self._manifest(resume_state, checkpoint)
        if self._parity is None:  # only a save in shards has work for the other ranks
            self._saver.save_shards(checkpoint, manifest, sharded_bytes)
            return None
        if sharded_bytes:
            record, written = (
                self._parity.check_of_shards(),
                self._saver.save_shards(checkpoint, manifest, sharded_bytes),
            )
        else:
            record = self._parity.record(checkpoint, training_is_over=training_is_over)
            written = self._saver.save(checkpoint, manifest, record.write_sidecar)
        self._parity.submit(record, written)
        return manifest, written

    def _publish(self) -> None:
        """Report the checks that have finished, and let the saver prune their files."""
        if self._parity is not None and self._saver is not None:
            for path, passed in self._parity.publish():
                self._saver.release(path, passed)

    def _stop_on_verdict(self, *, final: bool = False) -> None:
        if "raise" in (self._settings.on_divergence, self._settings.on_unverified):
            self._stop_every_rank(self._parity.publisher.reason_to_stop(final=final) if self._parity else "")

    def _stop_every_rank(self, reason: str) -> None:
        """Rank 0 decides. A rank that raised alone would leave the others waiting for it."""
        if reason := self._trainer.strategy.broadcast(reason):
            raise FindingError(reason)

    def on_fit_end(self) -> None:
        """Wait for the last write and the open checks, print the summary, and raise if either must stop the fit."""
        trainer, failure = self._trainer, ""
        with other_ranks_waiting(trainer):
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
            checks, others = (
                (self._parity.publisher.checks, self._parity.publisher.other_reports) if self._parity else ([], [])
            )
            batches, device = self.placement.batches_checked, str(trainer.strategy.root_device)
            obstacle = self._changes.obstacle(files[-1]) if files and self._changes else ""
            is_strict = internals.loads_weights_only(trainer)
            findings = [one for one in self._log.findings if is_strict or one.kind != "refused-by-weights-only"]
            echo(summary(batches, device, files, checks, others, findings, self._log.unprinted, obstacle))
        self._stop_every_rank(failure or (self._parity.publisher.reason_to_stop(final=True) if self._parity else ""))

    def close(self) -> None:
        self._cleanup.close()


def open_session(trainer: "Trainer", settings: Settings, results: Results, stage: str) -> Session | None:
    """A session without the features whose private names have moved. None if that is all of them."""
    rank = f" (rank {trainer.global_rank})" if trainer.global_rank else ""
    log, (off, warning) = FindingLog(results.findings, f"DeviceGuard{rank}"), turned_off(trainer)
    if warning is not None:
        log.add(warning, quiet=not trainer.is_global_zero or warning in results.findings)
    if settings.on_unverified == "raise" and off & {Feature.ALL, Feature.SAVING, Feature.RELOAD}:
        raise FindingError(f"DeviceGuard stopped the run (on_unverified='raise'): {warning}")
    return None if Feature.ALL in off else Session(trainer, settings, results, stage, log, off)
