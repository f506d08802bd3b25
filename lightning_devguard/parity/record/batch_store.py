"""Keep the recorded batches: the first in memory, and those beyond the budget on disk."""

import tempfile
import threading
import weakref
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import IO

from lightning_devguard.parity.record.pickling import Pickled
from lightning_devguard.parity.record.reference import SIDECAR_BYTES, to_bytes


class BatchSpool:
    """`batches` has each dataloader's batches, or for those on disk, their names in `entries`."""

    def __init__(self) -> None:
        self.batches: list[list[Pickled | str]] = []
        self._in_memory = 0
        self._sizes: dict[str, int] = {}
        self._file: IO[bytes] | None = None
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="devguard-spool")  # it starts at the first write
        self._writing: Future[None] | None = None
        self._reading = threading.Lock()

    def add(self, dataloader_idx: int, batch: Pickled) -> None:
        self.batches += [[] for _ in range(dataloader_idx + 1 - len(self.batches))]
        kept = self.batches[dataloader_idx]
        if not kept or self._in_memory + batch.nbytes <= SIDECAR_BYTES:
            self._in_memory += batch.nbytes if kept else 0
            kept.append(batch)
            return
        self._wait()
        kept.append(name := f"batches/{dataloader_idx}/{len(kept)}")
        self._writing = self._writer.submit(self._write, name, batch)

    def _write(self, name: str, batch: Pickled) -> None:
        if self._file is None:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115  (it lives as long as this spool)
            weakref.finalize(self, self._file.close)
        self._sizes[name] = self._file.write(to_bytes(batch))

    def _wait(self) -> None:
        if self._writing is not None:
            self._writing.result()

    def entries(self) -> Iterator[tuple[str, bytes]]:
        """The name and the bytes of each batch on disk, one at a time."""
        self._wait()
        start = 0
        for name, size in self._sizes.items():
            assert self._file is not None
            with self._reading:  # the sidecars of several files may be written at once
                self._file.seek(start)
                data, start = self._file.read(size), start + size
            yield name, data
