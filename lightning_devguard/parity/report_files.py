"""Reports as JSON, and how to find a checkpoint's record: the one stored report that is the truth about it."""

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
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from lightning_devguard.files import embedded
from lightning_devguard.files.filesystem import exists, find_files, open_file
from lightning_devguard.files.formats import Format, identify
from lightning_devguard.files.manifest import DEFAULT_FOLDER, REPORT_SUFFIX, CheckpointError
from lightning_devguard.files.nearby import files_nearby
from lightning_devguard.files.pickle_scan import has_checksums
from lightning_devguard.findings import Finding
from lightning_devguard.parity.evidence import Evidence
from lightning_devguard.parity.report import ParityReport, unverified

REPORT_VERSION = 1
_MOST_BYTES = 16 << 20
# These are for programs to read, and take one line each.
_COMPACT_KEYS = ("inputs", "evidence")
CHECK_AGAIN = "check the file again with trainer.validate(model, ckpt_path=...) under a DeviceGuard."


@dataclass(frozen=True)
class StoredReport:
    """A report, with what a later check needs of it.

    Attributes:
        sidecar: Where the live side of the check is, if it was kept and does not lie beside the file.
        made_by: The call that made it: "fit", "resume", "validation" or "test".
        confirms_fit: Whether a later call has passed after being held against what the fit recorded.
        scores: What the evaluation of these weights logged.
        inputs: The statistics of its data.
        location: Where it was read from.
        is_readable: False for the "unverified" that stands in for a damaged report, or for another file's.
    """

    report: ParityReport
    sidecar: str | None = None
    created_ns: int = 0
    made_by: str = "fit"
    confirms_fit: bool = False
    scores: Mapping[str, float] = field(default_factory=dict)
    inputs: Mapping[str, Any] = field(default_factory=dict)
    evidence: Evidence = field(default_factory=Evidence)
    location: str = ""
    is_readable: bool = True

    @property
    def test_vector(self) -> dict[str, Any] | None:
        return self.evidence.test_vector if self.report.verdict == "pass" else None

    @property
    def speaks_for_the_fit(self) -> bool:
        return self.report.verdict != "unverified" and (self.made_by == "fit" or self.confirms_fit)

    @property
    def failed_in_the_fit(self) -> bool:
        return self.made_by == "fit" and self.report.verdict == "fail"

    @property
    def title(self) -> str:
        whose = "the fit's record" if self.made_by in ("fit", "resume") else f"the record of an earlier {self.made_by}"
        return f"{whose} ({self.location})"


def _authority(stored: StoredReport) -> tuple[int, int]:
    """What the fit saw comes first. Without that, the first later check that passed stays the file's record."""
    if stored.speaks_for_the_fit:
        return 3, stored.created_ns
    if stored.report.verdict == "pass":
        return 2, -stored.created_ns
    return int(stored.report.verdict == "fail"), stored.created_ns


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


def stem(path: str, digest: str, *, is_later: bool = False) -> str:
    """The name, without a suffix, under which a file is found by its content. A later check never takes the fit's."""
    return f"{os.path.basename(path)[:100]}{'.later' * is_later}.{digest[:12]}"


def _finite_or_none(values: Mapping[str, float]) -> dict[str, float | None]:
    return {name: value if math.isfinite(value) else None for name, value in values.items()}


def _none_as_nan(values: Mapping[str, Any]) -> dict[str, float]:
    return {name: math.nan if value is None else float(value) for name, value in values.items()}


def encode(stored: StoredReport, digest: str) -> bytes:
    """`stored.sidecar` must be a bare name in the report's own folder."""
    content = {
        "format_version": REPORT_VERSION,
        "fingerprint": digest,
        "created_ns": stored.created_ns or time.time_ns(),
        **dataclasses.asdict(stored.report),
        "metrics": _finite_or_none(stored.report.metrics),
        "sidecar": stored.sidecar,
        "made_by": stored.made_by,
        "confirms_fit": stored.confirms_fit,
        "scores": _finite_or_none(stored.scores),
        "inputs": stored.inputs,
        "evidence": stored.evidence.to_plain(),
    }
    entries = []
    for key, value in content.items():
        text = json.dumps(value, separators=(",", ":")) if key in _COMPACT_KEYS else json.dumps(value, indent=2)
        entries.append(f'  "{key}": ' + text.replace("\n", "\n  "))
    return ("{\n" + ",\n".join(entries) + "\n}\n").encode()


def shipped(stored: StoredReport) -> bytes | None:
    """The report to embed in a converted file. It names none of the author's files, and needs no fingerprint."""
    if not stored.is_readable:
        return None
    report = dataclasses.replace(stored.report, checkpoint=None, basis="")
    return encode(dataclasses.replace(stored, report=report, sidecar=None), "")


def _finding(content: Mapping[str, Any]) -> Finding:
    texts = {one.name: content[one.name] for one in dataclasses.fields(Finding) if one.name in content}
    if not all(isinstance(text, str) for text in texts.values()):
        raise TypeError("a finding is not text")
    return Finding(**texts)


def _decode(content: Any, location: str, path: str) -> StoredReport:
    findings = [_finding(one) for one in content["findings"]]
    if content["verdict"] != ParityReport.of(findings).verdict:
        raise ValueError("its verdict does not follow from its findings")
    metrics = _none_as_nan(content["metrics"])
    basis = str(content.get("basis", ""))
    sidecar = content["sidecar"] and posixpath.join(posixpath.dirname(location), posixpath.basename(content["sidecar"]))
    return StoredReport(
        report=ParityReport(path, content["epoch"], content["step"], content["verdict"], metrics, findings, basis),
        sidecar=sidecar,
        created_ns=int(content["created_ns"]),
        made_by=str(content.get("made_by", "fit")),
        confirms_fit=bool(content.get("confirms_fit")),
        scores=_none_as_nan(content["scores"]) if "scores" in content else _live_scores(metrics),
        inputs=dict(content.get("inputs", {})),
        evidence=Evidence.from_plain(dict(content.get("evidence", {}))),
        location=location,
    )


def _live_scores(metrics: Mapping[str, float]) -> dict[str, float]:
    """The best that a report of an earlier release has in place of `scores`."""
    report = ParityReport(None, None, None, "pass", dict(metrics))
    return {name: metrics[f"parity/{name}/live"] for name in report.compared_metrics()}


def _stand_in(location: str, path: str, reason: str) -> StoredReport:
    report = ParityReport.of([unverified(location, reason, CHECK_AGAIN)], checkpoint=path)
    return StoredReport(report, location=location, is_readable=False)


def _parse(text: bytes, location: str, path: str, digest: str) -> StoredReport:
    subject = f"the report inside {path}" if location == path else f"the stored report {location}"
    if len(text) > _MOST_BYTES:
        return _stand_in(location, path, f"{subject} is too large")
    try:
        content = json.loads(text)
        if content["format_version"] > REPORT_VERSION:
            return _stand_in(location, path, f"{subject} was written by a newer lightning-devguard")
        if content["fingerprint"] != digest:
            return _stand_in(location, path, f"{subject} belongs to another file")
        return _decode(content, location, path)
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
        return _stand_in(location, path, f"{subject} is damaged")


def _read(location: str, path: str, digest: str) -> StoredReport:
    try:
        with open_file(location) as stream:
            text = stream.read(_MOST_BYTES + 1)
    except CheckpointError as error:
        return _stand_in(location, path, error.cause.rstrip("."))
    return _parse(text, location, path, digest)


def _read_embedded(path: str) -> StoredReport | None:
    try:
        text = embedded.embedded_text(path, embedded.REPORT)
    except CheckpointError as error:
        return _stand_in(path, path, error.cause.rstrip("."))
    return None if text is None else _parse(text, path, path, "")


def _places(path: str, digest: str, folders: Sequence[str]) -> Iterator[list[str]]:
    """The stored reports with this file's name or fingerprint, in groups from the nearest place to the farthest."""
    name = f"*.{digest[:12]}{REPORT_SUFFIX}"
    fs, inner = fsspec.url_to_fs(path)
    parent = posixpath.dirname(inner)
    above = posixpath.dirname(parent)
    is_local = isinstance(fs, LocalFileSystem)
    yield [path + REPORT_SUFFIX] if exists(path + REPORT_SUFFIX) else []
    for folder in folders if is_local else [*folders, fs.unstrip_protocol(posixpath.join(above, DEFAULT_FOLDER))]:
        with contextlib.suppress(CheckpointError):
            yield list(find_files(folder, name, maxdepth=1))
    if is_local:
        for root in dict.fromkeys((parent, above, os.getcwd())):
            yield from files_nearby(root, name)
        yield glob.glob(os.path.join(glob.escape(os.path.dirname(above)), "version_*", DEFAULT_FOLDER, name))


def find_report(path: str, folders: Sequence[str] = ()) -> StoredReport | None:
    """The record on the content of `path`: inside the file, beside it, in `folders`, or in a guard's folder nearby.

    A report that is damaged or of another file comes back as "unverified".

    Raises:
        CheckpointError: `path` cannot be read, or is no checkpoint.
    """
    format = identify(path)
    if format in (Format.SHARDED, Format.HUB):
        return None
    best = _read_embedded(path)
    if format is Format.SAFETENSORS or _is_final(best):  # no Trainer loads safetensors, so no report is stored on it
        return best
    digest = fingerprint(path)
    for locations in _places(path, digest, folders):
        found = [_read(location, path, digest) for location in locations]
        best = max([best, *found] if best else found, key=_authority, default=None)
        if _is_final(best):
            break
    return best


def _is_final(stored: StoredReport | None) -> bool:
    """Whether the search may end, since no later check is ever stored on such a file."""
    return stored is not None and stored.speaks_for_the_fit and stored.test_vector is not None
