"""How much a file may ask of its reader. The limits lie well above real files, and keep a refusal to seconds."""

import contextlib
import io
import zipfile
from collections.abc import Iterable, Iterator
from typing import IO, Any

from lightning_devguard.files.manifest import CheckpointError

# Records in a zip archive, or tensors in a safetensors file. A model of 20,000 tensors with Adam has 80,000.
MAX_ENTRIES = 500_000
MAX_UNUSED_RECORDS = 10_000
# A NumPy array among the hyperparameters is stored in the pickle, so that can be large.
MAX_PICKLE_BYTES = 2**30
# Opcodes in a pickle, where a tensor takes about 30, and values under one container.
MAX_VALUES = 10_000_000
# Only a tuple's items wait on the pickle's stack all at once.
MAX_STACK = 1_000_000
MAX_NESTING = 200
# Of a zip index or a JSON text. The safetensors library has the same limit for its header.
MAX_INDEX_BYTES = 100_000_000
# `torch.save` does not compress, but a file may have been zipped again.
MAX_EXPANSION = 100
_ALWAYS_UNPACKED = 64 * 2**20
_INDEX_ENTRY = b"PK\x01\x02"


class LimitError(CheckpointError):
    """The file may be whole, but reading it could exhaust time, memory or the stack."""

    def __init__(self, path: str, excess: str) -> None:
        super().__init__(
            f"{path} is beyond this reader's limits: it has {excess}.",
            "if you trust the file, pass weights_only=False to load_model or --trust to convert.",
        )


def require_at_most(count: int, limit: int, what: str, path: str) -> None:
    if count > limit:
        raise LimitError(path, f"more than {limit:,} {what}")


@contextlib.contextmanager
def limited_recursion(path: str) -> Iterator[None]:
    """Objects can be nested too deeply to follow even where their containers are not."""
    try:
        yield
    except RecursionError:
        raise LimitError(path, "objects that are nested too deeply, or that hold themselves") from None


class _IndexGuard(io.RawIOBase):
    """Stands between `zipfile` and a stream. `zipfile` reads the index in one call, then builds an object per entry."""

    def __init__(self, stream: IO[bytes], path: str) -> None:
        self._stream = stream
        self._path = path
        self.reading_index = True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._stream.seek(offset, whence)

    def tell(self) -> int:
        return self._stream.tell()

    def read(self, size: int = -1) -> bytes:
        if not self.reading_index:
            return self._stream.read(size)
        require_at_most(size, MAX_INDEX_BYTES, "bytes of zip index", self._path)
        data = self._stream.read(size)
        require_at_most(data.count(_INDEX_ENTRY), MAX_ENTRIES, "records", self._path)
        return data


def open_zip(stream: IO[bytes], path: str) -> zipfile.ZipFile:
    """Open an archive, unless it has too many records or they unpack to far more than its size."""
    guard = _IndexGuard(stream, path)
    archive = zipfile.ZipFile(guard)
    guard.reading_index = False
    compressed = [record for record in archive.infolist() if record.compress_type == zipfile.ZIP_DEFLATED]
    unpacked = sum(record.file_size for record in compressed)
    if unpacked > max(_ALWAYS_UNPACKED, MAX_EXPANSION * stream.seek(0, 2)):
        raise LimitError(path, f"records that unpack to {unpacked:,} bytes, over {MAX_EXPANSION} times its size")
    return archive


def _require_shallow(depth: int, path: str) -> None:
    """Torch itself crashes on such a file, so unlike a `LimitError` this also stops a trusted load."""
    if depth > MAX_NESTING:
        raise CheckpointError(
            f"{path} is beyond this reader's limits: it has more than {MAX_NESTING} levels of nesting.",
            "no ordinary checkpoint is so deep, so check where the file came from.",
        )


def require_tractable(containers: Iterable[Any], path: str) -> None:
    """Raise if a list, tuple or dict is too deep, or too large once all that it shares is counted in each place.

    Python hashes and prints a container by recursion, so the first overflows the C stack and the second never ends.
    """
    known: dict[int, tuple[int, int]] = {}

    def measure(container: Any, level: int) -> tuple[int, int]:
        """Its depth and its count of values."""
        if (result := known.get(id(container))) is not None:
            return result
        _require_shallow(level, path)
        known[id(container)] = (0, 1)  # what a cycle back to it counts for
        depth = 1
        size = 1 + len(container)
        for item in container.values() if type(container) is dict else container:
            if type(item) in (list, tuple, dict):
                inner_depth, inner_size = measure(item, level + 1)
                depth = max(depth, inner_depth + 1)
                size += inner_size - 1
        _require_shallow(depth, path)
        require_at_most(size, MAX_VALUES, "values in one container", path)
        known[id(container)] = (depth, size)
        return depth, size

    for container in containers:
        measure(container, 1)
