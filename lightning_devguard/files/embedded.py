"""Texts that travel inside a file beside its weights, such as the report that `convert` puts there.

In a torch file each text is a record of the zip archive, and in a safetensors file an entry of the header's metadata.
Plain loaders pass over both. A verdict must not end up on weights that were edited. `torch.load` and `torch.save`
leave the records behind. Metadata is often copied to other weights, so it includes a digest of the weights.
"""

import hashlib
import shutil
import tempfile
import zipfile
from collections.abc import Mapping
from typing import IO, Any

import safetensors.torch
import torch

from lightning_devguard.files import limits
from lightning_devguard.files.filesystem import open_file
from lightning_devguard.files.formats import Format, identify
from lightning_devguard.files.manifest import CheckpointError
from lightning_devguard.files.safetensors_header import read_header

REPORT = "lightning_devguard.report.json"
INPUTS = "lightning_devguard.inputs.json"
# The objects of the model's own that `convert` had to replace by plain data.
REPLACED = "lightning_devguard.replaced.txt"
MAX_TEXT_BYTES = 16 * 2**20
_DIGEST = "lightning_devguard.weights"
# The digest covers only the start of each tensor, so that it is quick. Training, merging and quantising change that.
_SAMPLED_BYTES = 64


def embedded_text(path: str, name: str) -> bytes | None:
    """The text called `name` in the checkpoint at `path`, or None if it has none. No pickle is read.

    Raises:
        CheckpointError: The file cannot be read, or the text is damaged, too large or about other weights.
    """
    format = identify(path)
    if format not in (Format.ZIP, Format.SAFETENSORS):
        return None
    with open_file(path) as stream:
        text = _from_archive(stream, path, name) if format is Format.ZIP else _from_header(stream, path, name)
    limits.require_at_most(len(text or b""), MAX_TEXT_BYTES, f"bytes in {name}", path)
    return text


def replaced_objects(path: str) -> str:
    """The objects that `convert` replaced when it wrote this file, in words. Empty if there were none."""
    text = embedded_text(path, REPLACED) or b""
    return text[:500].decode(errors="replace")


def _from_archive(stream: IO[bytes], path: str, name: str) -> bytes | None:
    with limits.open_zip(stream, path) as archive:
        for record in archive.infolist():
            if record.filename.partition("/")[2] == name:
                with archive.open(record) as data:
                    return data.read(MAX_TEXT_BYTES + 1)
    return None


def _from_header(stream: IO[bytes], path: str, name: str) -> bytes | None:
    header = read_header(stream, path)
    if name not in header.metadata:
        return None
    samples = {}
    for key, entry in header.tensors.items():
        stream.seek(header.size + entry.start)
        samples[key] = stream.read(min(entry.end - entry.start, _SAMPLED_BYTES))
    if _digest(samples) != header.metadata.get(_DIGEST):
        raise CheckpointError(
            f"The {name} in {path} belongs to other weights: they were changed after it was written.",
            "convert the checked checkpoint again.",
        )
    return header.metadata[name].encode()


def _digest(samples: Mapping[str, bytes]) -> str:
    return hashlib.sha256(ascii(sorted(samples.items())).encode()).hexdigest()


def _first_bytes(tensor: torch.Tensor) -> bytes:
    values = tensor.flatten()[:_SAMPLED_BYTES].clone(memory_format=torch.contiguous_format)
    return values.view(torch.uint8)[:_SAMPLED_BYTES].numpy().tobytes()


def save_safetensors(tensors: dict[str, torch.Tensor], texts: Mapping[str, bytes], file: IO[bytes]) -> None:
    metadata = {"format": "pt"} | {name: text.decode() for name, text in texts.items()}
    if texts:
        metadata[_DIGEST] = _digest({key: _first_bytes(tensor) for key, tensor in tensors.items()})
    file.write(safetensors.torch.save(tensors, metadata=metadata))


def save_archive(content: Any, texts: Mapping[str, bytes], file: IO[bytes]) -> None:
    """`torch.save`, with a record for each text."""
    if not texts:
        torch.save(content, file)
        return
    # Adding a record means reading the archive's index back, which an upload does not allow.
    with tempfile.TemporaryFile() as draft:
        torch.save(content, draft)
        with zipfile.ZipFile(draft, "a") as archive:
            # Torch refuses an archive whose records are not all in one folder.
            folder = archive.namelist()[0].partition("/")[0]
            for name, text in texts.items():
                archive.writestr(f"{folder}/{name}", text)
        draft.seek(0)
        shutil.copyfileobj(draft, file)
