"""Reports as JSON files in the guard's folder, and how to find the one that belongs to a checkpoint."""

import contextlib
import dataclasses
import glob
import hashlib
import json
import math
import os
import posixpath
import time
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from lightning_devguard.files.filesystem import exists, find_files, open_file
from lightning_devguard.files.manifest import DEFAULT_FOLDER, REPORT_SUFFIX, CheckpointError
from lightning_devguard.files.pickle_scan import has_checksums
from lightning_devguard.findings import Finding
from lightning_devguard.parity.report import ParityReport, unverified

REPORT_VERSION = 1
_MOST_BYTES = 16 << 20
# Where a guard's folder may lie below a project's, a run's or a logger's folder.
_FOLDERS = ("", "*", f"*/{DEFAULT_FOLDER}", f"*/*/{DEFAULT_FOLDER}", f"*/*/version_*/{DEFAULT_FOLDER}")
CHECK_AGAIN = "check the file again with trainer.validate(model, ckpt_path=...) under a DeviceGuard."


@dataclass(frozen=True)
class StoredReport:
    """`sidecar` is the path of the record that the file was held against, if that was kept."""

    report: ParityReport
    sidecar: str | None = None
    created_ns: int = 0


def fingerprint(path: str) -> str:
    """Identifies a file's content under any name. Of a zip archive only the index is read, so damage does not show."""
    digest = hashlib.sha256()
    with open_file(path) as stream:
        if zipfile.is_zipfile(stream) and has_checksums(archive := zipfile.ZipFile(stream)):
            for record in archive.infolist():
                digest.update(f"{record.filename} {record.file_size} {record.CRC}\n".encode())
        else:
            stream.seek(0)
            for block in iter(lambda: stream.read(1 << 20), b""):
                digest.update(block)
    return digest.hexdigest()


def stem(path: str, digest: str) -> str:
    """The name, without a suffix, of what the guard keeps about a file that lies outside its folder."""
    return f"{os.path.basename(path)[:100]}.{digest[:12]}"


def encode(report: ParityReport, digest: str, sidecar: str | None) -> bytes:
    """`sidecar` is a bare name in the report's own folder."""
    content = {"format_version": REPORT_VERSION, "fingerprint": digest, "created_ns": time.time_ns()}
    metrics = {tag: value if math.isfinite(value) else None for tag, value in report.metrics.items()}
    return json.dumps(
        content | dataclasses.asdict(report) | {"metrics": metrics, "sidecar": sidecar}, indent=2
    ).encode()


def _decode(content: Any, folder: str, path: str) -> StoredReport:
    names = {field.name for field in dataclasses.fields(Finding)}
    findings = [Finding(**{name: one[name] for name in names & one.keys()}) for one in content["findings"]]
    metrics = {tag: math.nan if value is None else float(value) for tag, value in content["metrics"].items()}
    if content["verdict"] != ParityReport.of(findings).verdict:
        raise ValueError("its verdict does not follow from its findings")
    report = ParityReport(path, content["epoch"], content["step"], content["verdict"], metrics, findings)
    sidecar = content["sidecar"] and posixpath.join(folder, posixpath.basename(content["sidecar"]))
    return StoredReport(report, sidecar, int(content["created_ns"]))


def _read(location: str, path: str, digest: str) -> StoredReport:
    try:
        with open_file(location) as stream:
            content = json.loads(stream.read(_MOST_BYTES))
        if content["format_version"] > REPORT_VERSION:
            problem = "was written by a newer lightning-devguard"
        elif content["fingerprint"] != digest:
            problem = "belongs to another file"
        else:
            return _decode(content, posixpath.dirname(location), path)
    except (CheckpointError, ValueError, LookupError, TypeError, AttributeError):
        problem = "is damaged"
    finding = unverified(location, f"the stored report {location} {problem}", CHECK_AGAIN)
    return StoredReport(ParityReport.of([finding], checkpoint=path))


def _candidates(path: str, digest: str, folders: Sequence[str]) -> Iterator[str]:
    name = f"*.{digest[:12]}{REPORT_SUFFIX}"
    fs, inner = fsspec.url_to_fs(path)
    above = posixpath.dirname(parent := posixpath.dirname(inner))
    if isinstance(fs, LocalFileSystem):
        for root in dict.fromkeys((parent, above, os.getcwd())):
            for below in _FOLDERS:
                yield from glob.iglob(os.path.join(glob.escape(root), below, name))
        yield from glob.iglob(os.path.join(glob.escape(os.path.dirname(above)), "version_*", DEFAULT_FOLDER, name))
    else:
        folders = [*folders, fs.unstrip_protocol(posixpath.join(above, DEFAULT_FOLDER))]
    for folder in folders:
        with contextlib.suppress(CheckpointError):
            yield from find_files(folder, name, maxdepth=1)


def find_report(path: str, folders: Sequence[str] = ()) -> StoredReport | None:
    """The newest stored report on the content of `path`: beside it, in `folders`, or in a guard's folder nearby.

    A report that is damaged or of another file comes back as "unverified".

    Raises:
        CheckpointError: `path` cannot be read.
    """
    digest = fingerprint(path)
    beside = [path + REPORT_SUFFIX] if exists(path + REPORT_SUFFIX) else []
    found = [
        _read(location, path, digest) for location in dict.fromkeys([*beside, *_candidates(path, digest, folders)])
    ]
    return max(found, key=lambda stored: stored.created_ns, default=None)
