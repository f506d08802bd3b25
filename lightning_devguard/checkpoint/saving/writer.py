"""Writes a snapshot as the zip archive that `torch.load` reads."""

import io
import sys
import threading
from concurrent.futures import CancelledError
from typing import IO, Any

import torch

from lightning_devguard.checkpoint.saving.snapshot import Snapshot

_CHUNK = 2**24
_ALIGNMENT = 64


def write_archive(snapshot: Snapshot, file: IO[bytes], cancelled: threading.Event | None = None) -> None:
    """Stream `snapshot` to `file`, always with checksums. Storages on a device come to the host one at a time."""
    sink, pickled = _Sink(file, cancelled), snapshot.pickled()
    # Torch makes five writes a record. Gathered, they run no Python, which would take the GIL from training.
    with io.BufferedWriter(sink, 2**20) as buffered:
        # The writer behind `torch.save`, which itself cannot take a finished pickle.
        archive: Any = torch._C.PyTorchFileWriter(buffered, True, _ALIGNMENT)
        try:
            archive.write_record("data.pkl", pickled, len(pickled))
            archive.write_record("byteorder", sys.byteorder, len(sys.byteorder))
            for position, (storage, size) in enumerate(zip(snapshot.storages, snapshot.sizes, strict=False)):
                if sink.error:
                    break
                archive.write_record(f"data/{position}", storage.cpu(), size)
        finally:
            archive.write_end_of_file()
    if sink.error:
        raise sink.error


class _Sink(io.RawIOBase):
    """Keeps a file's error from torch's writer, which would replace it by "unexpected pos" or abort the process."""

    def __init__(self, file: IO[bytes], cancelled: threading.Event | None) -> None:
        self.error: Exception | None = None
        self._file = file
        self._cancelled = cancelled

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        data = data[:_CHUNK]  # a remote file buffers all that it is given at once
        try:
            if self._cancelled and self._cancelled.is_set():
                raise CancelledError
            if not self.error:
                self._file.write(data)
        except Exception as error:
            self.error = self.error or error
        return len(data)
