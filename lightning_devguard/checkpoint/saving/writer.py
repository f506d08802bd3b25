"""Writes a snapshot as the zip archive that `torch.load` reads."""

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
    sink = _Sink(file, cancelled)
    # The writer behind `torch.save`, which itself cannot take a finished pickle.
    archive: Any = torch._C.PyTorchFileWriter(sink, True, _ALIGNMENT)  # type: ignore[call-overload]
    try:
        archive.write_record("data.pkl", snapshot.pickled, len(snapshot.pickled))
        archive.write_record("byteorder", sys.byteorder, len(sys.byteorder))
        for position, storage in enumerate(snapshot.storages):
            if sink.error:
                break
            archive.write_record(f"data/{position}", storage.cpu(), storage.nbytes())
    finally:
        archive.write_end_of_file()
    if sink.error:
        raise sink.error


class _Sink:
    """Keeps a file's error from torch's writer, which would replace it by "unexpected pos" or abort the process."""

    def __init__(self, file: IO[bytes], cancelled: threading.Event | None) -> None:
        self.error: Exception | None = None
        self._file = file
        self._cancelled = cancelled

    def write(self, data: memoryview) -> None:
        if self.error:
            return
        try:
            # In pieces, because a remote file buffers all that it is given at once.
            for start in range(0, len(data), _CHUNK):
                if self._cancelled and self._cancelled.is_set():
                    raise CancelledError
                self._file.write(data[start : start + _CHUNK])
        except Exception as error:
            self.error = error
