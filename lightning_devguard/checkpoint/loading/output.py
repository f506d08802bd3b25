"""Write the file that `convert` makes: whole or not at all, and over another only when told to."""

import contextlib
import os
import posixpath
import uuid
from collections.abc import Callable
from typing import Any

import fsspec
import safetensors.torch
import torch
from fsspec.implementations.local import LocalFileSystem

from lightning_devguard.checkpoint.filesystem import open_file
from lightning_devguard.checkpoint.loading.formats import Format
from lightning_devguard.checkpoint.loading.pickle_scan import scan
from lightning_devguard.checkpoint.manifest import CheckpointError
from lightning_devguard.findings import format_error


def save_safetensors(tensors: dict[str, torch.Tensor], path: str) -> None:
    fs, inner = fsspec.url_to_fs(path)
    fs.pipe_file(inner, safetensors.torch.save(tensors, metadata={"format": "pt"}))


def save_strictly(content: Any, path: str) -> None:
    fs, inner = fsspec.url_to_fs(path)
    with fs.open(inner, "wb") as stream:
        torch.save(content, stream)
    with open_file(path) as stream:
        if refused := scan(stream, Format.ZIP).refused:
            raise ValueError(f"plain torch.load would still refuse {', '.join(refused)}")


def require_free(target: str, overwrite: bool) -> None:
    fs, inner = fsspec.url_to_fs(target)
    if fs.isdir(inner):
        raise CheckpointError(f"{target} is a folder.\n  Fix: give the name of the file to write.")
    if not overwrite and fs.exists(inner):
        raise CheckpointError(f"{target} already exists.\n  Fix: choose another name, or pass --force to overwrite it.")


def write_atomically(target: str, overwrite: bool, save: Callable[[str], None]) -> None:
    """Write beside the target and rename, so that a failure leaves neither half a file nor a spoilt old one."""
    fs, inner = fsspec.url_to_fs(target)
    folder, name = posixpath.split(inner)
    partial = posixpath.join(folder, f".{name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        fs.makedirs(folder, exist_ok=True)
        save(fs.unstrip_protocol(partial))
        require_free(target, overwrite)
        if isinstance(fs, LocalFileSystem):
            with open(partial, "rb+") as stream:
                os.fsync(stream.fileno())
            os.replace(partial, inner)
        else:
            fs.mv(partial, inner)
    except CheckpointError:
        raise
    except Exception as error:
        raise CheckpointError(f"{target} could not be written: {format_error(error)}.") from error
    finally:
        with contextlib.suppress(OSError):
            fs.rm_file(partial)
