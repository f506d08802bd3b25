"""Texts that travel inside a file beside its weights, such as the report that `convert` puts there.

In a torch file each text is a record of the zip archive, and in a safetensors file an entry of the header's metadata.
Plain loaders pass over both. Whoever loads the weights and saves them again therefore leaves the texts behind, so a
verdict cannot end up on weights that were edited.
"""

import zipfile
from collections.abc import Mapping
from typing import IO

from lightning_devguard.files import limits
from lightning_devguard.files.filesystem import open_file
from lightning_devguard.files.formats import Format, identify
from lightning_devguard.files.safetensors_header import read_header

REPORT = "lightning_devguard.report.json"
INPUTS = "lightning_devguard.inputs.json"
MAX_TEXT_BYTES = 16 * 2**20


def embedded_text(path: str, name: str) -> bytes | None:
    """The text called `name` in the checkpoint at `path`, or None if it has none. No pickle is read.

    Raises:
        CheckpointError: The file cannot be read, or the text is damaged or too large.
    """
    format = identify(path)
    if format not in (Format.ZIP, Format.SAFETENSORS):
        return None
    with open_file(path) as stream:
        text = _from_archive(stream, path, name) if format is Format.ZIP else _from_header(stream, path, name)
    limits.require_at_most(len(text or b""), MAX_TEXT_BYTES, f"bytes in {name}", path)
    return text


def _from_archive(stream: IO[bytes], path: str, name: str) -> bytes | None:
    with limits.open_zip(stream, path) as archive:
        for record in archive.infolist():
            if record.filename.partition("/")[2] == name:
                with archive.open(record) as data:
                    return data.read(MAX_TEXT_BYTES + 1)
    return None


def _from_header(stream: IO[bytes], path: str, name: str) -> bytes | None:
    text = read_header(stream, path).metadata.get(name)
    return None if text is None else text.encode()


def append_to_archive(file: IO[bytes], texts: Mapping[str, bytes]) -> None:
    """Add `texts` to what `torch.save` wrote into `file`, which must be open for reading too."""
    with zipfile.ZipFile(file, "a") as archive:
        # Torch refuses an archive whose records are not all in one folder.
        folder = archive.namelist()[0].partition("/")[0]
        for name, text in texts.items():
            archive.writestr(f"{folder}/{name}", text)
