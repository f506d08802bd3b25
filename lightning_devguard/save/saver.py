"""Copies a fit's checkpoints and has one thread at a time write them."""

import contextlib
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from functools import partial
from typing import TYPE_CHECKING, Any

from lightning_devguard.compat.lightning import SHARDED_REST
from lightning_devguard.files.manifest import MANIFEST_KEY, SIDECAR_SUFFIX, Manifest
from lightning_devguard.findings import Finding, FindingError, FindingLog
from lightning_devguard.save import messages
from lightning_devguard.save.folder import Fill, default_folder, open_folder
from lightning_devguard.save.host_buffer import HostBuffer, expected_bytes
from lightning_devguard.save.portability import portability_notes, unpicklable_path, with_plain_numbers
from lightning_devguard.save.retention import Retention, start_daemon
from lightning_devguard.save.shards import write_shards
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
    return f"epoch={manifest.epoch}-step={manifest.step}"


class UnwritableFolderError(FindingError, OSError):
    """Checkpoints could not be saved where the user asked."""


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
        self._trainer = trainer
        self._signalled_at = signalled_at
        self._log = log
        self._versioned = dirpath is None and bool(trainer.loggers)
        self._buffer = HostBuffer(trainer.strategy.root_device)
        self._idle = threading.Event()
        self._idle.set()
        self._cancelled = threading.Event()  # of the pending write
        self._pending = ""  # the stem of the file that was last handed to the writer
        self._closed = False
        self._slow_at = 0.0
        self._failure: Finding | None = None
        self._examined: frozenset[int] = frozenset()
        self._retention: Retention | None = None
        location, problem = "", None
        if trainer.is_global_zero:
            location = default_folder(trainer) if dirpath is None else os.fspath(dirpath)
            try:
                self._folder = open_folder(location)
                location = self._folder.location
                self._folder.probe()
                if not self._folder.can_rename:
                    log.add(messages.no_rename(location))
                self._retention = Retention(self._folder, keep_last, log)
            except Exception as error:
                problem = messages.unwritable(location, error)
        self.folder, problem = trainer.strategy.broadcast((location, problem))
        if problem:
            log.add(problem, quiet=True)
            raise UnwritableFolderError(str(problem))

    @property
    def files(self) -> list[str]:
        """This run's files that still exist once pending deletions are done, oldest first."""
        return self._retention.paths() if self._retention else []

    def start(self) -> None:
        """Clear what killed runs left, and get the buffer ready, while the first epoch trains."""
        if self._trainer.is_global_zero:
            self.wait()
            with self._log.warn_on_error("preparing to save"):
                nbytes = expected_bytes(self._trainer.lightning_module, self._trainer.optimizers)
                self._in_background(partial(self._prepare, nbytes), nbytes)

    def save(self, checkpoint: dict[str, Any], manifest: Manifest, sidecar: Fill | None = None) -> "Future[str]":
        """Copy `checkpoint` and write it in the background. The result is its path.

        `sidecar` writes a second file beside it, on the writer thread. Such a checkpoint is kept until `release`.
        """
        future, stem = _running_future(), _stem(manifest)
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
            self._cancelled, self._pending = threading.Event(), stem
            self._in_background(partial(self._write, stem, copy or live, sidecars, future), live.nbytes)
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
        future, stem, name, reservation = _running_future(), _stem(manifest), "", ""
        is_first = self._trainer.is_global_zero
        try:
            try:
                if is_first:
                    if not self.wait():
                        raise CancelledError
                    self._buffer.free()
                    name, reservation = self._folder.reserve(stem)
            finally:  # the other ranks wait for the path, also if there is none
                path = self._trainer.strategy.broadcast(name and self._folder.path(name))
            if path:
                rest, files = write_shards(self._trainer, checkpoint, path)
                if is_first:
                    self._finish_shards(name, rest | {MANIFEST_KEY: manifest.to_dict()}, files)
                    self._log.add(messages.saved_in_shards(self.folder, nbytes))
                    self._failure = None
                    future.set_result(path)
        except Exception as error:
            if is_first:
                self._fail(future, self._not_written(stem, error))
            with contextlib.suppress(Exception):
                if name:
                    self._folder.remove_checkpoint(name)
        with contextlib.suppress(Exception):
            if reservation:
                self._folder.remove(reservation)
        return future

    def _finish_shards(self, name: str, rest: dict[str, Any], files: set[str]) -> None:
        """The folder counts as a checkpoint once it has the file with all but the weights and the optimizers."""
        assert self._retention
        shards, rest = self._folder.below(name), with_plain_numbers(rest)
        self._examine(rest, snapshot := take_snapshot(rest))
        shards.write(SHARDED_REST, partial(write_archive, snapshot))
        if missing := sorted(file for file in files if shards.identity(file) is None):
            self._log.add(messages.shards_elsewhere(self.folder, shards.location, missing))
        self._retention.add(name, held=False)

    def release(self, path: str, passed: bool) -> None:
        """Stop holding a file, and prune in the background. Any thread may call this, also after `finish`."""
        if self._retention:
            self._retention.release(path, passed)

    def finish(self) -> None:
        """Wait for the pending write, and raise if the last save failed."""
        self.wait()
        if self._failure:
            raise FindingError(f"Training ended, but its last checkpoint is missing. {self._failure}")

    def wait(self) -> bool:
        """Wait for the pending write. Return False if it was dropped instead, because it held up a signal too long."""
        while not self._idle.wait(0.05):
            now, signalled_at = time.monotonic(), self._signalled_at()
            if now > self._slow_at:
                self._log.add(messages.slow_disk(self.folder, _SLOW_BYTES_PER_S))
            if signalled_at is None:
                continue
            if self._cancelled.is_set() or now > max(signalled_at, self._slow_at - _SLOW_AFTER_S) + _SIGNAL_GRACE_S:
                self.drop_pending()
                if self._pending:  # a writer that is stuck cannot say so itself
                    self._log.add(self._not_written(self._pending, CancelledError()))
                return False
        return True

    def drop_pending(self) -> None:
        """Give up the pending write, whole. `close` will not wait for it."""
        self._cancelled.set()

    def close(self) -> None:
        """Give a pending write some time to finish, else drop it. Let pruning end, and free the buffer."""
        closed, self._closed = self._closed, True
        with contextlib.suppress(KeyboardInterrupt):
            if closed or not self._cancelled.is_set():
                self._idle.wait(0 if closed else _GRACE_S)
                if self._retention:
                    self._retention.wait()
        if closed:
            return
        self.drop_pending()
        with contextlib.suppress(KeyboardInterrupt, RuntimeError):
            # A thread that is stuck in the filesystem keeps the memory alive through its snapshot.
            self._idle.wait(_GRACE_S / 30)
            self._buffer.free()

    def _in_background(self, job: Callable[[], None], nbytes: int) -> None:
        guarded = self._log.warn_on_error("work in the checkpoint folder")(job)
        self._idle = start_daemon("devguard-writer", guarded)
        self._slow_at = time.monotonic() + _SLOW_AFTER_S + nbytes / _SLOW_BYTES_PER_S

    def _examine(self, checkpoint: dict[str, Any], snapshot: Snapshot) -> None:
        # The search is too slow for every save, and a new kind of value shows as a new import.
        if not snapshot.imports <= self._examined:
            self._examined |= snapshot.imports
            with self._log.warn_on_error("looking for values that weights_only=True refuses"):
                for note in portability_notes(checkpoint):
                    self._log.add(note)

    def _prepare(self, nbytes: int) -> None:
        for folder in self._folder.of_every_version() if self._versioned else [self._folder]:
            folder.remove_stale_temp_files()
        self._buffer.prepare(nbytes)

    def _write(self, stem: str, snapshot: Snapshot, sidecars: list[Fill], future: "Future[str]") -> None:
        assert self._retention
        try:
            name = self._folder.add(stem, partial(write_archive, snapshot, cancelled=self._cancelled))
            if held := bool(sidecars):
                self._write_sidecar(name + SIDECAR_SUFFIX, sidecars.pop())
            self._retention.add(name, held=held)
        except Exception as error:
            self._fail(future, self._not_written(stem, error))
            return
        self._failure = None
        future.set_result(self._folder.path(name))

    def _write_sidecar(self, name: str, sidecar: Fill) -> None:
        try:
            self._folder.write(name, sidecar)
        except Exception as error:
            self._log.add(messages.sidecar_not_written(self._folder.path(name), error))

    def _not_written(self, stem: str, error: Exception) -> Finding:
        assert self._retention
        return messages.not_written(self._folder.path(f"{stem}.ckpt"), self._retention.newest(), error)

    def _fail(self, future: "Future[str]", finding: Finding) -> None:
        self._failure = finding
        self._log.add(finding)
        future.set_exception(FindingError(finding.message))
