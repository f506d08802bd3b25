"""Reach a file by its local path or its fsspec URL."""

import contextlib
import os
import posixpath
import stat
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import IO

import fsspec
from fsspec.implementations.local import LocalFileSystem

from lightning_devguard.files.manifest import CheckpointError
from lightning_devguard.findings import format_error


@contextlib.contextmanager
def translate_io_errors(path: str) -> Iterator[None]:
    """Re-raise any error as a `CheckpointError`. Each remote file system has its own exception types, so catch all."""
    try:
        yield
    except FileNotFoundError:
        raise CheckpointError(f"{path} does not exist.", "check the path.") from None
    except CheckpointError:
        raise
    except MemoryError:
        raise CheckpointError(f"{path} does not fit in the memory that is free.") from None
    except Exception as error:
        raise CheckpointError(f"{path} cannot be read: {format_error(error)}.") from error


@contextlib.contextmanager
def open_file(path: str) -> Iterator[IO[bytes]]:
    """Open a local path or a URL for reading. Any error in the block becomes a `CheckpointError`."""
    with translate_io_errors(path):
        fs, inner = fsspec.url_to_fs(path)
        # Opening a named pipe waits for a writer, and a device such as /dev/zero never ends.
        if isinstance(fs, LocalFileSystem) and not stat.S_ISREG(os.stat(inner).st_mode):
            raise CheckpointError(f"{path} is not a regular file.", "save the checkpoint to a file, and pass that.")
        with fs.open(inner, "rb") as stream:
            yield stream


@contextlib.contextmanager
def local_copy(url: str, beside: Path) -> Iterator[str]:
    """A local path for `url`, downloaded to `beside` if it has none."""
    fs, path = fsspec.url_to_fs(url)
    if getattr(fs, "local_file", False):
        yield path
        return
    try:
        fs.get_file(path, str(beside))
        yield str(beside)
    finally:
        beside.unlink(missing_ok=True)


def exists(path: str) -> bool:
    fs, inner = fsspec.url_to_fs(path)
    return bool(fs.exists(inner))


def list_folder(folder: str) -> list[str]:
    """The names in a folder, sorted."""
    with translate_io_errors(folder):
        fs, inner = fsspec.url_to_fs(folder)
        return sorted(posixpath.basename(name.rstrip("/")) for name in fs.ls(inner, detail=False))


def find_files(folder: str, pattern: str, maxdepth: int | None = None) -> dict[str, int]:
    """The size of each file under `folder` whose name matches `pattern`, by the path that a user would pass."""
    with translate_io_errors(folder), contextlib.suppress(FileNotFoundError):
        fs, root = fsspec.url_to_fs(folder)
        # Another process writes these files, so a cached listing may be stale.
        fs.invalidate_cache()
        return {
            name if isinstance(fs, LocalFileSystem) else fs.unstrip_protocol(name): info.get("size", 0)
            for name, info in fs.find(root, maxdepth=maxdepth, detail=True).items()
            if fnmatchcase(posixpath.basename(name), pattern)
        }
    return {}
