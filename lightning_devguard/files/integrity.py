"""Find missing or changed bytes. A zip checkpoint carries a CRC for each record, which `torch.load` never checks."""

import contextlib
import os
import zipfile
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import IO

from lightning_devguard.compat.serialization import open_with_torchs_zip_reader
from lightning_devguard.files import hub, limits, sharded
from lightning_devguard.files.filesystem import open_file, translate_io_errors
from lightning_devguard.files.formats import (
    DamageError,
    Format,
    identify,
    identify_stream,
    require_length,
)
from lightning_devguard.files.pickle_scan import PARSE_ERRORS, PickleScan, has_checksums, scan_pickle
from lightning_devguard.files.safetensors_header import read_header
from lightning_devguard.findings import format_names

_BLOCK = 1 << 20
_DIRECTORY_FLAG = 0x10


@dataclass(frozen=True)
class Checked:
    """What the check of an intact file learned.

    Attributes:
        checksummed: Whether checksums vouch for the tensor data. Otherwise only its length is known to be right.
        scans: The scan of each pickle, by the path of its file, so that a load need not repeat it.
        keys: The keys at the file's top level, if it is a dict.
    """

    checksummed: bool = False
    scans: dict[str, PickleScan] = field(default_factory=dict)
    keys: Collection[str] | None = None


def require_intact(path: str) -> None:
    """Raise `CheckpointError`, naming the cause, if `path` is damaged or no checkpoint. Memory stays flat.

    This is for files that the user vouches for, so one that is beyond the reader's limits is let through.
    """
    with contextlib.suppress(limits.LimitError):
        check(path, identify(path))


def check(path: str, format: Format) -> Checked:
    """Raise unless the file has every byte that it refers to, unchanged as far as its format can show."""
    with translate_io_errors(path):
        if format is Format.SHARDED:
            pieces = (
                _check_stream(stream, identify_stream(stream, name), name) for name, stream in sharded.pieces(path)
            )
            verdicts = [piece.checksummed for piece in pieces]
            return Checked(all(verdicts))
        if format is Format.HUB:
            return _check_layout(hub.find_layout(path))
        with open_file(path) as stream:
            return _check_stream(stream, format, path)


def _check_layout(layout: hub.Layout) -> Checked:
    results = []
    for path in layout.files:
        with open_file(path) as stream:
            result = _check_stream(stream, identify_stream(stream, path), path)
        results.append(result)
        if absent := [key for key in layout.promised.get(path, ()) if key not in (result.keys or ())]:
            where = f"{format_names(absent)} in {os.path.basename(path)}"
            raise DamageError(layout.folder, f"is incomplete: its index expects {where}, which does not have that")
    scans = {path: scan for result in results for path, scan in result.scans.items()}
    return Checked(all(result.checksummed for result in results), scans)


def _check_stream(stream: IO[bytes], format: Format, path: str) -> Checked:
    if format is Format.SAFETENSORS:
        return Checked(keys=read_header(stream, path).tensors.keys())
    scan = scan_pickle(stream, format, path)
    keys = scan.literal.keys() if isinstance(scan.literal, dict) else None
    if format is Format.PRE_ZIP:
        _check_pre_zip(stream, scan, path)
        return Checked(False, {path: scan}, keys)
    return Checked(_check_zip(stream, scan, path), {path: scan}, keys)


def _check_pre_zip(stream: IO[bytes], scan: PickleScan, path: str) -> None:
    """The storages follow the pickles, each behind its count. Torch leaves one that is not listed uninitialised."""
    keys = scan.storage_order
    if not (isinstance(keys, list) and all(isinstance(key, str) for key in keys) and set(keys) == set(scan.storages)):
        raise DamageError(path, "is damaged: its list of tensor data does not match its tensors")
    if len(keys) > len(scan.storages):
        raise DamageError(path, "is damaged: it lists some tensor data twice")
    position = scan.end
    require_length(stream, position + sum(8 + scan.storages[key].nbytes for key in keys), path)
    for key in keys:
        stream.seek(position)
        if int.from_bytes(stream.read(8), "little") != scan.storages[key].count:
            raise DamageError(path, f"is damaged: the tensor data {key!r} is not of the size that its tensor needs")
        position += 8 + scan.storages[key].nbytes


def _check_zip(stream: IO[bytes], scan: PickleScan, path: str) -> bool:
    with limits.open_zip(stream, path) as archive:
        _require_records(archive, scan, stream.seek(0, 2), path)
        checksummed = has_checksums(archive)
        for record in archive.infolist():
            if not _is_intact(archive, record, read=checksummed):
                name = record.filename.partition("/")[2]
                what = "tensor data" if name.startswith("data/") else "record"
                how = "fails its CRC checksum" if checksummed else "is not where the zip index says"
                raise DamageError(path, f"is damaged: the {what} {name!r} {how}, so bits have changed")
    try:
        open_with_torchs_zip_reader(stream)  # no checksum covers the index, and torch is stricter than zipfile
    except (RuntimeError, ValueError):
        raise DamageError(path, "is damaged: torch cannot read its zip index") from None
    return checksummed


def _require_records(archive: zipfile.ZipFile, scan: PickleScan, file_size: int, path: str) -> None:
    """Checksums say nothing of a record that is absent, or that was short when it was written."""
    records = archive.infolist()
    sizes = {record.filename: record.file_size for record in records}
    if len(sizes) < len(records) or sum(record.compress_size for record in records) > file_size:
        raise DamageError(path, "is damaged: its zip index lists a record twice, or more bytes than the file has")
    root = records[0].filename.partition("/")[0]
    if f"{root}/data.pkl" not in sizes:
        raise DamageError(path, f"is damaged: its data.pkl is not beside its other records in {root!r}")
    _require_tensor_data(scan, sizes, root, path)


def _require_tensor_data(scan: PickleScan, sizes: dict[str, int], root: str, path: str) -> None:
    for key, storage in scan.storages.items():
        name = f"data/{key}"
        if (size := sizes.get(f"{root}/{name}")) is None:
            raise DamageError(path, f"is damaged: the tensor data {name!r} is missing")
        if size // storage.item_size != storage.count:
            raise DamageError(path, f"is damaged: the tensor data {name!r} has {size:,} bytes of {storage.nbytes:,}")
    unused = sum(name.startswith(f"{root}/data/") for name in sizes) - len(scan.storages)
    limits.require_at_most(unused, limits.MAX_UNUSED_RECORDS, "data records that no tensor uses", path)


def _is_intact(archive: zipfile.ZipFile, record: zipfile.ZipInfo, *, read: bool) -> bool:
    # Torch skips a record that is flagged as a directory, and leaves its tensor uninitialised.
    if (record.external_attr & _DIRECTORY_FLAG and record.file_size) or record.header_offset < 0:
        return False
    is_stored = record.compress_type == zipfile.ZIP_STORED and record.compress_size == record.file_size
    if not (is_stored or record.compress_type == zipfile.ZIP_DEFLATED):
        return False
    try:
        with archive.open(record) as data:
            if not read:
                return True
            return sum(map(len, iter(lambda: data.read(_BLOCK), b""))) == record.file_size
    except PARSE_ERRORS:
        return False
