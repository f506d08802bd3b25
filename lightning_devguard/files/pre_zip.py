"""Repack a file of the format before torch 1.6 as a zip archive, the only format that newer safe loaders read."""

import io
import pickle
import zipfile
from typing import IO, Any

from lightning_devguard.files.pickle_scan import PickleScan


def class_in_record(_kind: str, cls: Any, _file: str, _source: str) -> Any:
    """The old format stores a module's class beside its source, in a kind of record that the safe loader refuses."""
    return cls


def repacked(stream: IO[bytes], scan: PickleScan, *, with_data: bool) -> IO[bytes]:
    """A copy in memory that torch's safe loader reads, once `class_in_record` is allowed."""
    stream.seek(0)
    head = stream.read(scan.end)
    call = f"c{__name__}\n{class_in_record.__name__}\n".encode()
    # Each edit puts bytes in place of a range. A record of source becomes a call that returns the class.
    edits = [(start, start, call) for start, _ in scan.source_records]
    edits += [(end, end + 1, pickle.REDUCE) for _, end in scan.source_records]
    if scan.has_storage_views:  # only the old format has these, and only from before torch 0.4
        return io.BytesIO(_edited(head, edits, 0) + (stream.read() if with_data else b""))
    edits += [(position, position + 1, b"") for position in scan.empty_view_fields]
    with zipfile.ZipFile(result := io.BytesIO(), "w") as archive:
        archive.writestr("archive/data.pkl", _edited(head, edits, scan.start))
        archive.writestr("archive/version", "3\n")
        archive.writestr("archive/byteorder", "little")
        for key in scan.storage_order if with_data else ():
            stream.seek(8, io.SEEK_CUR)  # its count
            archive.writestr(f"archive/data/{key}", stream.read(scan.storages[key].nbytes))
    result.seek(0)
    return result


def _edited(data: bytes, edits: list[tuple[int, int, bytes]], position: int) -> bytes:
    """`data` from `position` on, with the edits made."""
    parts = []
    for start, end, replacement in sorted(edits):
        parts += [data[position:start], replacement]
        position = end
    return b"".join([*parts, data[position:]])
