"""Find missing or changed bytes. A zip checkpoint carries a CRC for each record, which `torch.load` never checks."""

import json
import zipfile
from typing import IO, Any

import torch

from lightning_devguard.checkpoint.filesystem import open_file, translate_io_errors
from lightning_devguard.checkpoint.loading import sharded
from lightning_devguard.checkpoint.loading.formats import DamageError, Format, identify, identify_stream
from lightning_devguard.checkpoint.loading.pickle_scan import PARSE_ERRORS, has_checksums, scan_pickle

_BLOCK = 1 << 20
_DIRECTORY_FLAG = 0x10


def require_intact(path: str) -> None:
    """Raise `CheckpointError`, naming the cause, unless `path` is a whole PyTorch checkpoint. Memory stays flat."""
    check(path, identify(path))


def check(path: str, format: Format) -> bool:
    """Raise on damage. Return whether checksums vouch for the tensor data; if not, only its length was checked."""
    with translate_io_errors(path):
        if format is Format.SHARDED:
            verdicts = [_check_stream(s, identify_stream(s, name), name) for name, s in sharded.pieces(path)]
            return all(verdicts)
        with open_file(path) as stream:
            return _check_stream(stream, format, path)


def safetensors_header(stream: IO[bytes], path: str) -> dict[str, Any]:
    """Read the header, leaving `stream` at the tensor data. The safetensors library does this only for local files."""
    stream.seek(0)
    length = int.from_bytes(stream.read(8), "little")
    _require_length(stream, 8 + length, path)
    try:
        header = json.loads(stream.read(length))
    except ValueError:
        raise DamageError(path, "is damaged: its safetensors header is not JSON") from None
    return {key: entry for key, entry in header.items() if key != "__metadata__"}


def _check_stream(stream: IO[bytes], format: Format, path: str) -> bool:
    if format is Format.PRE_ZIP:
        found = scan_pickle(stream, format, path)
        # Each storage follows the pickles, behind an 8-byte count.
        _require_length(stream, found.end + sum(8 + size for size in found.storage_bytes.values()), path)
        return False
    if format is Format.SAFETENSORS:
        ends = [entry["data_offsets"][1] for entry in safetensors_header(stream, path).values()]
        _require_length(stream, stream.tell() + max(ends, default=0), path)
        return False
    return _check_zip(stream, path)


def _require_length(stream: IO[bytes], expected: int, path: str) -> None:
    position = stream.tell()
    size = stream.seek(0, 2)
    stream.seek(position)
    if size < expected:
        raise DamageError(path, f"is truncated: it has {size:,} bytes of at least {expected:,}")


def _check_zip(stream: IO[bytes], path: str) -> bool:
    with zipfile.ZipFile(stream) as archive:
        checksummed = has_checksums(archive)
        for record in archive.infolist() if checksummed else ():
            if not _is_intact(archive, record):
                name = record.filename.partition("/")[2]
                what = "tensor data" if name.startswith("data/") else "record"
                raise DamageError(path, f"is damaged: the {what} {name!r} fails its CRC checksum, so bits have changed")
    try:
        # No checksum covers the index, and torch's reader, which has no public name, is stricter about it than zipfile.
        stream.seek(0)
        torch._C.PyTorchFileReader(stream)
    except RuntimeError:
        raise DamageError(path, "is damaged: torch cannot read its zip index") from None
    return checksummed


def _is_intact(archive: zipfile.ZipFile, record: zipfile.ZipInfo) -> bool:
    # Torch skips a record that is flagged as a directory, and leaves its tensor uninitialised.
    if (record.external_attr & _DIRECTORY_FLAG and record.file_size) or record.header_offset < 0:
        return False
    try:
        with archive.open(record) as data:
            while data.read(_BLOCK):
                pass
    except PARSE_ERRORS:
        return False
    return True
