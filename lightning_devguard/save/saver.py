"""Copies a fit's checkpoints and has one thread at a time write them."""

import contextlib
import errno
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from lightning_devguard.compat.lightning import SHARDED_REST
from lightning_devguard.files.manifest import MANIFEST_KEY, SIDECAR_SUFFIX, Manifest
from lightning_devguard.findings import Finding, FindingError, FindingLog
from lightning_devguard.save import messages
from lightning_devguard.save.best import BestFile
from lightning_devguard.save.folder import Fill, checkpoint_stem, default_folder, open_folder
from lightning_devguard.save.host_buffer import HostBuffer, expected_bytes
from lightning_devguard.save.portability import portability_notes, unpicklable_path, with_plain_numbers
from lightning_devguard.save.retention import Retention, start_daemon
from lightning_devguard.save.shards import has_flat_parameters, write_shards
from lightning_devguard.save.snapshot import Snapshot, take_snapshot, write_archive

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

# A write is slow once it has taken this long, plus what its size would take at this rate.
_SLOW_AFTER_S = 2.0
_SLOW_BYTES_PER_S = 20e6
# How long a run that is being stopped waits for its last write.
_GRACE_S = 30.0
# How long a write may hold up a signal, beyond what its size takes at the slow rate. Many schedulers kill after 30 s.
_SIGNAL_GRACE_S = 20.0


def _running_future() -> "Future[str]":
    future: Future[str] = Future()
    future.set_running_or_notify_cancel()
    return future


def _stem(manifest: Manifest) -> str:
    return checkpoint_stem(manifest.epoch, manifest.step)


@dataclass(frozen=True)
class _Job:
    """The work that the writer thread was last given. `stem` is that of the file to be written, if there is one."""

    stem: str
    started: float
    nbytes: int
    done: threading.Event
    cancelled: threading.Event

    @classmethod
    def finished(cls) -> "_Job":
        job = cls("", 0.0, 0, threading.Event(), threading.Event())
        job.done.set()
        return job

    @property
    def expected_end(self) -> float:
        """When it ends on a disk that is only just fast enough."""
        return self.started + self.nbytes / _SLOW_BYTES_PER_S


class UnwritableFolderError(FindingError, OSError):
    """Checkpoints could not be saved where the user asked."""


def _probe(location: str, log: FindingLog) -> tuple[str, Finding | None]:
    """The folder's full location, and why it cannot be written to, if that is so."""
    try:
        folder = open_folder(location)
        location = folder.location
        folder.probe()
    except Exception as error:
        return location, messages.unwritable(location, error)
    if not folder.can_rename:
        log.add(messages.no_rename(location))
    return location, None


def _writable_folder(trainer: "Trainer", dirpath: str | os.PathLike[str] | None, log: FindingLog) -> str:
    """Rank 0 chooses the folder and tries it. Every rank gets its location, or raises."""
    outcome: tuple[str, Finding | None] = ("", None)
    if trainer.is_global_zero:
        outcome = _probe(default_folder(trainer) if dirpath is None else os.fspath(dirpath), log)
    location, problem = trainer.strategy.broadcast(outcome)
    if problem:
        log.add(problem, quiet=True)
        raise UnwritableFolderError(str(problem))
    return location


class Saver:
    """Saves the checkpoints of one fit. Every rank builds one; only the first touches the folder.

    `signalled_at` gives the time of a signal that is waiting for a save, if there is one. Waits then have a limit.
    """

    def __init__(
        self,
        trainer: "Trainer",
        dirpath: str | os.PathLike[str] | None,
        keep_last: int,
        log: FindingLog,
        signalled_at: Callable[[], float | None] = lambda: None,
    ) -> None:
        self.folder = _writable_folder(trainer, dirpath, log)
        self._trainer = trainer
        self._signalled_at = signalled_at
        self._log = log
        self._folder = open_folder(self.folder)
        self._is_versioned = dirpath is None and bool(trainer.loggers)
        self._retention = Retention(self._folder, keep_last, log)
        self._buffer = HostBuffer(trainer.strategy.root_device)
        self._job = _Job.finished()
        self._is_closed = False
        self._failure: Finding | None = None  # of the latest save
        self._examined: frozenset[int] = frozenset()

    @property
    def files(self) -> list[str]:
        """This run's files that still exist once pending deletions are done, oldest first."""
        return self._retention.paths()

    @property
    def best_files(self) -> list[BestFile]:
        """Of the files written so far: the best, and if that has not passed its check, the best one that has."""
        return self._retention.best()

    def start(self) -> None:
        """Clear what killed runs left, and get the buffer ready, while the first epoch trains."""
        if self._trainer.is_global_zero:
            self.wait()
            with self._log.warn_on_error("preparing to save"):
                nbytes = expected_bytes(self._trainer.lightning_module, self._trainer.optimizers)
                self._in_background(lambda _: self._prepare(nbytes), nbytes)

    def save(self, checkpoint: dict[str, Any], manifest: Manifest, sidecar: Fill | None = None) -> "Future[str]":
        """Copy `checkpoint` and write it in the background. The result is its path.

        `sidecar` writes a second file beside it, on the writer thread. Such a checkpoint is kept until `release`.
        """
        future = _running_future()
        stem = _stem(manifest)
        if not self.wait():
            self._fail(future, self._not_written(stem, CancelledError()))
            return future
        try:
            checkpoint = with_plain_numbers(checkpoint) | {MANIFEST_KEY: manifest.to_dict()}
            live = take_snapshot(checkpoint)
            copy = self._buffer.stage(live, pin=self._signalled_at() is None)
            self._examine(checkpoint, live)
            # In a list that the writer empties, so that the sidecar's data is freed as soon as it is written.
            sidecars = [] if sidecar is None else [sidecar]
            self._in_background(partial(self._write, manifest, copy or live, sidecars, future), live.nbytes, stem)
        except Exception as error:
            path = self._folder.path(f"{stem}.ckpt")
            self._fail(future, messages.not_copied(path, unpicklable_path(checkpoint), error))
            return future
        if copy is None:
            self._log.add(messages.no_room_for_copy(self.folder, live.nbytes))
            self.wait()
        return future

    def save_shards(self, checkpoint: dict[str, Any], manifest: Manifest, nbytes: int) -> "Future[str]":
        """Have every rank write its part of `checkpoint`, of `nbytes` in all. Only rank 0 gets a result."""
        future = _running_future()
        if not self._trainer.is_global_zero:
            if path := self._trainer.strategy.broadcast(""):
                with contextlib.suppress(Exception):  # rank 0 gets the same error, and reports it
                    write_shards(self._trainer, checkpoint, path)
            return future
        try:
            with self._new_folder_of_shards(_stem(manifest)) as name:
                rest, files = write_shards(self._trainer, checkpoint, self._folder.path(name))
                self._finish_shards(name, rest | {MANIFEST_KEY: manifest.to_dict()}, files)
            self._keep(name, manifest, awaits_check=False)
        except Exception as error:
            self._fail(future, self._not_written(_stem(manifest), error))
            return future
        is_flat = self._trainer.world_size > 1 and has_flat_parameters(self._trainer)
        self._log.add(
            messages.saved_flat_shards(self.folder) if is_flat else messages.saved_in_shards(self.folder, nbytes)
        )
        future.set_result(self._folder.path(name))
        return future

    def release(self, path: str, passed: bool) -> None:
        """Stop holding a file, and prune in the background. Any thread may call this, also after `finish`."""
        self._retention.release(path, passed)

    def finish(self) -> None:
        """Wait for the pending write, and raise if the last save failed."""
        self.wait()
        if self._failure:
            raise FindingError(f"Training ended, but its last checkpoint is missing. {self._failure}")

    def wait(self) -> bool:
        """Wait for the pending write. Return False if it was dropped instead, because it held up a signal too long."""
        job = self._job
        while not (job.done.is_set() or job.cancelled.is_set() or job.done.wait(0.05)):
            now = time.monotonic()
            if now > job.expected_end + _SLOW_AFTER_S:
                self._log.add(messages.slow_disk(self.folder, _SLOW_BYTES_PER_S))
            signalled_at = self._signalled_at()
            if signalled_at is not None and now > max(signalled_at, job.expected_end) + _SIGNAL_GRACE_S:
                self.drop_pending()
        if job.done.is_set():
            return True
        if job.stem:  # a writer that is stuck cannot say so itself
            self._log.add(self._not_written(job.stem, CancelledError()))
        return False

    def drop_pending(self) -> None:
        """Give up the pending write, whole. Nothing waits for it any more."""
        self._job.cancelled.set()

    def close(self) -> None:
        """Give a pending write some time to finish, else drop it. Let pruning end, and free the buffer."""
        if self._is_closed:
            with contextlib.suppress(KeyboardInterrupt):
                self._retention.wait()
            return
        self._is_closed = True
        if not self._job.cancelled.is_set():
            with contextlib.suppress(KeyboardInterrupt):
                self._job.done.wait(_GRACE_S)
                self._retention.wait()
        self.drop_pending()
        with contextlib.suppress(KeyboardInterrupt, RuntimeError):
            # A thread that is stuck in the filesystem keeps the memory alive through its snapshot.
            self._job.done.wait(_GRACE_S / 30)
            self._buffer.free()

    def _in_background(self, work: Callable[[threading.Event], None], nbytes: int, stem: str = "") -> None:
        """`work` is given the event that cancels it."""
        cancelled = threading.Event()
        guarded = self._log.warn_on_error("work in the checkpoint folder")(work)
        done = start_daemon("devguard-writer", partial(guarded, cancelled))
        self._job = _Job(stem, time.monotonic(), nbytes, done, cancelled)

    def _examine(self, checkpoint: dict[str, Any], snapshot: Snapshot) -> None:
        # The search is too slow for every save, and a new kind of value shows as a new import.
        if not snapshot.imports <= self._examined:
            self._examined |= snapshot.imports
            with self._log.warn_on_error("looking for values that weights_only=True refuses"):
                for note in portability_notes(checkpoint):
                    self._log.add(note)

    def _prepare(self, nbytes: int) -> None:
        for folder in self._folder.of_every_version() if self._is_versioned else [self._folder]:
            folder.remove_stale_temp_files()
        self._buffer.prepare(nbytes)

    def _write(
        self,
        manifest: Manifest,
        snapshot: Snapshot,
        sidecars: list[Fill],
        future: "Future[str]",
        cancelled: threading.Event,
    ) -> None:
        try:
            name = self._folder.add(_stem(manifest), partial(write_archive, snapshot, cancelled=cancelled))
            awaits_check = bool(sidecars)
            if awaits_check:
                self._write_sidecar(name + SIDECAR_SUFFIX, sidecars.pop())
            self._keep(name, manifest, awaits_check=awaits_check)
        except Exception as error:
            self._fail(future, self._not_written(_stem(manifest), error))
            return
        future.set_result(self._folder.path(name))

    def _write_sidecar(self, name: str, sidecar: Fill) -> None:
        try:
            if not self._folder.write_own(name, sidecar):
                raise FileExistsError(errno.EEXIST, "a file that the guard did not write has that name")
        except Exception as error:
            self._log.add(messages.sidecar_not_written(self._folder.path(name), error))

    @contextlib.contextmanager
    def _new_folder_of_shards(self, stem: str) -> Iterator[str]:
        """Reserve a name and send its path to the other ranks. If the block fails, remove what they wrote."""
        name = ""
        try:
            if not self.wait():
                raise CancelledError
            self._buffer.free()
            name, reservation = self._folder.reserve(stem)
        finally:  # the other ranks wait for the path, also if there is none
            self._trainer.strategy.broadcast(self._folder.path(name) if name else "")
        try:
            yield name
        except Exception:
            with contextlib.suppress(Exception):
                self._folder.remove_checkpoint(name)
            raise
        finally:
            with contextlib.suppress(Exception):
                self._folder.remove(reservation)

    def _finish_shards(self, name: str, rest: dict[str, Any], files: set[str]) -> None:
        """The folder counts as a checkpoint once it has the file with all but the weights and the optimizers."""
        rest = with_plain_numbers(rest)
        snapshot = take_snapshot(rest)
        self._examine(rest, snapshot)
        shards = self._folder.below(name)
        shards.write(SHARDED_REST, partial(write_archive, snapshot))
        if missing := sorted(file for file in files if shards.identity(file) is None):
            self._log.add(messages.shards_elsewhere(self.folder, shards.location, missing))

    def _keep(self, name: str, manifest: Manifest, *, awaits_check: bool) -> None:
        best = BestFile.at(self._folder.path(name), manifest.best) if manifest.is_best else None
        self._retention.add(name, awaits_check=awaits_check, best=best)
        self._failure = None

    def _not_written(self, stem: str, error: Exception) -> Finding:
        return messages.not_written(self._folder.path(f"{stem}.ckpt"), self._retention.newest(), error)

    def _fail(self, future: "Future[str]", finding: Finding) -> None:
        self._failure = finding
        self._log.add(finding)
        future.set_exception(FindingError(finding.message))
