"""Reach a file by its local path or its fsspec URL."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import fsspec
from fsspec.implementations.local import LocalFileSystem

from lightning_devguard.checkpoint.manifest import CheckpointError
from lightning_devguard.findings import format_error


@contextlib.contextmanager
def translate_io_errors(path: str) -> Iterator[None]:
    """Re-raise any error as a `CheckpointError`. Each remote file system has its own exception types, so catch all."""
    try:
        yield
    except FileNotFoundError:
        raise CheckpointError(f"{path} does not exist.\n  Fix: check the path.") from None
    except CheckpointError:
        raise
    except Exception as error:
        raise CheckpointError(f"{path} cannot be read: {format_error(error)}.") from error


@contextlib.contextmanager
def open_file(path: str) -> Iterator[IO[bytes]]:
    """Open a local path or a URL for reading."""
    with translate_io_errors(path):
        fs, inner = fsspec.url_to_fs(path)
        stream = fs.open(inner, "rb")
    with stream:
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


def full_path(fs: fsspec.AbstractFileSystem, name: str) -> str:
    """A name from a listing of `fs`, as the user would pass it."""
    return name if isinstance(fs, LocalFileSystem) else fs.unstrip_protocol(name)
