"""The saves of one fit. Every rank takes part in a save; rank 0 alone records, writes and checks."""

import contextlib
import functools
import importlib.metadata
import signal
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from lightning_devguard.compat.events import Event, Events
from lightning_devguard.compat.lightning import lightning_package
from lightning_devguard.compat.ranks import wait_for_ranks
from lightning_devguard.files.manifest import MANIFEST_KEY, Manifest
from lightning_devguard.findings import FindingLog, echo
from lightning_devguard.parity.checker import ParityChecker
from lightning_devguard.resume.tracker import RunTracker
from lightning_devguard.resume.training_changes import TrainingChanges
from lightning_devguard.save.best import BestFile
from lightning_devguard.save.capture import capture
from lightning_devguard.save.monitor import Monitor
from lightning_devguard.save.points import SavePoint, SavePoints
from lightning_devguard.save.saver import Saver
from lightning_devguard.save.schedule import Schedule
from lightning_devguard.save.shards import size_if_saved_in_shards
from lightning_devguard.save.signals import HeldSignals
from lightning_devguard.settings import Settings
from lightning_devguard.state.gradients import PendingGradients
from lightning_devguard.state.modules import constant_buffers

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


@dataclass(frozen=True)
class Sources:
    """The features that add to a file or check it. Each is None where it is turned off, `parity` on most ranks."""

    tracker: RunTracker | None
    changes: TrainingChanges | None
    parity: ParityChecker | None


@dataclass(frozen=True)
class _Saved:
    manifest: Manifest
    path: Future[str]


def _versions(trainer: "Trainer") -> dict[str, str]:
    versions = {"torch": str(torch.__version__), "lightning": lightning_package(trainer).__version__}
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        versions["lightning-devguard"] = importlib.metadata.version("lightning-devguard")
    return versions


class Checkpointer:
    """Saves at the points that `watch` subscribes to."""

    def __init__(
        self,
        trainer: "Trainer",
        events: Events,
        log: FindingLog,
        settings: Settings,
        run_id: str,
        sources: Sources,
        earlier_best: BestFile | None,
    ) -> None:
        self._trainer = trainer
        self._events = events
        self._log = log
        self._settings = settings
        self._run_id = run_id
        self._sources = sources
        self._versions = _versions(trainer)
        around_handler = sources.tracker.inventories.ignoring_changes if sources.tracker else contextlib.nullcontext
        self._signals = HeldSignals(trainer, log, around_handler)
        self.saver = Saver(trainer, settings.dirpath, settings.keep_last, log, self._signals.since)
        self.monitor = Monitor(trainer, settings, self.saver, log, earlier_best) if settings.monitor else None
        self._points: SavePoints | None = None
        self._latest: _Saved | None = None
        self._cleanup = contextlib.ExitStack()
        self._after_save_point: Callable[[], None] = lambda: None
        self._before_exit: Callable[[], None] = lambda: None

    def watch(
        self, gradients: PendingGradients | None, after_save_point: Callable[[], None], before_exit: Callable[[], None]
    ) -> None:
        """Without `gradients`, files are saved only at an epoch's end, and signals are left alone."""
        settings = self._settings
        self._after_save_point = after_save_point
        self._before_exit = before_exit
        schedule = Schedule(settings.every_n_epochs, settings.every_n_train_steps, settings.train_time_interval)
        self._points = SavePoints(self._trainer, schedule, self._signals, gradients, self.monitor, self._at_save_point)
        self._points.watch_epochs(self._events)
        if gradients is not None:
            self._cleanup.enter_context(self._signals.holding(self._events))
            tracker = self._sources.tracker
            self._points.watch_batches(self._events, tracker.data.after_batch if tracker else lambda: None)
            self._events.after(Event.TRAINING_END, self._after_training, "waiting for the last checkpoint")

    def on_train_start(self) -> None:
        if self._points is not None:
            self._points.on_train_start()
        self.saver.start()

    def close(self) -> None:
        if self._signals.gave_up:
            self.saver.drop_pending()
        try:
            self.saver.close()
        finally:
            self._cleanup.close()

    def _after_training(self) -> None:
        """Lightning is about to remove its handlers. From then on SIGTERM kills at once, also in the last write."""
        self.saver.wait()
        if self._points is not None:
            self._points.after_training()

    @contextlib.contextmanager
    def _at_save_point(self, point: SavePoint) -> Iterator[None]:
        """The block lets any signal take effect, and may raise the exit."""
        if point.save:
            self._latest = None
            with self._log.warn_on_error("saving a portable checkpoint"):
                self._latest = self._save(training_is_over=point.training_is_over)
        # A signal comes without a save only right after one.
        saved = self._latest if point.signals else None
        with contextlib.ExitStack() as stack:
            if point.signals:
                self._wait_for_file(point, saved)
            if saved is not None:
                add_state = functools.partial(self._add_resume_state, saved.manifest)
                stack.enter_context(self._events.through(Event.CHECKPOINT_DUMP, add_state, "preparing the requeue"))
            try:
                yield
            except BaseException:
                self._before_exit()  # `on_exception` does not reach the guard in a spawned rank
                raise
        self._after_save_point()
        if self.monitor is not None and not point.signals:
            self.monitor.require_logged()

    def _wait_for_file(self, point: SavePoint, saved: _Saved | None) -> None:
        """Wait for the file, and not for its check. No rank may go first, since launchers then kill the rest."""
        if saved and self.saver.wait() and saved.path.exception() is None:
            names = " and ".join(signal.Signals(number).name for number in point.signals)
            echo(f"DeviceGuard: {names} at step {self._trainer.global_step}. Saved {saved.path.result()}")
        wait_for_ranks(self._trainer)

    def _add_resume_state(self, manifest: Manifest, dump: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """For the file that Lightning writes before a requeue, and loads by itself at the next start."""
        checkpoint = dump(*args, **kwargs)
        if self._sources.tracker is not None and "optimizer_states" in checkpoint:
            self._sources.tracker.prepare(checkpoint)
            checkpoint[MANIFEST_KEY] = manifest.to_dict()
        return checkpoint

    @functools.cached_property
    def _constant_buffers(self) -> tuple[str, ...]:
        return tuple(constant_buffers(self._trainer.lightning_module))

    def _manifest(self, resume_state: dict[str, Any], checkpoint: dict[str, Any]) -> Manifest:
        trainer = self._trainer
        sources = self._sources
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
            inputs=sources.parity.inputs if sources.parity else {},
            buffers=self._constant_buffers,
            training=sources.changes.describe(checkpoint) if sources.changes else {},
        )
        return self.monitor.annotate(manifest) if self.monitor and trainer.is_global_zero else manifest

    def _save(self, *, training_is_over: bool) -> _Saved | None:
        """On rank 0, return the file's manifest and its path to come."""
        tracker = self._sources.tracker
        parity = self._sources.parity
        sharded_bytes = size_if_saved_in_shards(self._trainer)
        resume_state = tracker.state() if tracker else {}
        checkpoint = capture(self._trainer, in_shards=bool(sharded_bytes))
        if checkpoint is None:
            return None
        if tracker is not None:
            tracker.prepare(checkpoint)
        manifest = self._manifest(resume_state, checkpoint)
        if sharded_bytes:
            recorded = parity.check_of_shards() if parity else None
            path = self.saver.save_shards(checkpoint, manifest, sharded_bytes)
        else:
            recorded = parity.record(checkpoint, training_is_over=training_is_over) if parity else None
            path = self.saver.save(checkpoint, manifest, recorded.write_sidecar if recorded else None)
        if parity is not None and recorded is not None:
            parity.submit(recorded, path, is_best=manifest.is_best)
        return _Saved(manifest, path) if self._trainer.is_global_zero else None
