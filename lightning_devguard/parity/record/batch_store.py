"""Keep the recorded batches: the first in memory, and those beyond the sidecar's budget in a temporary file."""

import shutil
import tempfile
import threading
import weakref
from collections.abc import Iterator
from typing import IO

from lightning_devguard.parity.record.pickling import Pickled, TooLargeError
from lightning_devguard.parity.record.reference import SIDECAR_BYTES, to_bytes


class BatchStore:
    """`batches` has each dataloader's batches, or for those on disk, their names in `entries`.

    It leaves `spare_bytes` free in the temporary folder, through which Lightning writes its own checkpoints.
    """

    def __init__(self, spare_bytes: int) -> None:
        self.batches: list[list[Pickled | str]] = []
        self._spare_bytes = spare_bytes
        self._in_memory = 0
        self._places: dict[str, tuple[int, int]] = {}  # the start and the size of each batch in the file
        self._file: IO[bytes] | None = None
        self._reading = threading.Lock()

    def add(self, dataloader_idx: int, batch: Pickled) -> None:
        """Keep `batch`, or raise `TooLargeError` if the disk has no room for it."""
        self.batches += [[] for _ in range(dataloader_idx + 1 - len(self.batches))]
        kept = self.batches[dataloader_idx]
        if not kept:  # each dataloader's first batch is outside the budget
            kept.append(batch)
        elif self._in_memory + batch.nbytes <= SIDECAR_BYTES:
            self._in_memory += batch.nbytes
            kept.append(batch)
        else:
            name = f"batches/{dataloader_idx}/{len(kept)}"
            try:
                self._places[name] = self._write(batch)
            except OSError as error:
                raise TooLargeError from error
            kept.append(name)

    def _write(self, batch: Pickled) -> tuple[int, int]:
        if shutil.disk_usage(tempfile.gettempdir()).free < batch.nbytes + self._spare_bytes:
            raise TooLargeError
        if self._file is None:
            # Unbuffered, so that a write that fails leaves nothing pending. The file lives as long as this store.
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        start = self._file.tell()
        data = to_bytes(batch)
        if self._file.write(data) != len(data):
            raise TooLargeError
        return start, len(data)

    def entries(self) -> Iterator[tuple[str, bytes]]:
        """The name and the bytes of each batch on disk, one at a time."""
        for name, (start, size) in self._places.items():
            assert self._file is not None
            with self._reading:  # the sidecars of several files may be written at once
                self._file.seek(start)
                data = self._file.read(size)
            yield name, data
