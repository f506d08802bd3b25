"""What the guard has recorded about a file, wherever that lies: in the file, or in a guard's folder."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lightning_devguard.files import embedded
from lightning_devguard.files.limits import LimitError
from lightning_devguard.files.manifest import CheckpointError
from lightning_devguard.files.read import manifest_of
from lightning_devguard.files.safetensors_header import parse_json
from lightning_devguard.parity.report_files import StoredReport, find_report, shipped
from lightning_devguard.vector.format import VectorError, from_plain


@dataclass(frozen=True)
class FileRecord:
    """`inputs` are the statistics of the validation data, as `InputStatistics.summary` gives them."""

    stored: StoredReport | None
    inputs: Mapping[str, Any]

    def parts(self) -> list[str]:
        """What there is, in words."""
        present = {
            "verdict": self.stored and self.stored.is_readable,
            "input statistics": self.inputs,
            "test vector": self.stored and _is_usable(self.stored.test_vector),
        }
        return [name for name, value in present.items() if value]

    def texts(self) -> dict[str, bytes]:
        """What to embed in a copy of the file."""
        texts = {}
        if self.stored and (report := shipped(self.stored)):
            texts[embedded.REPORT] = report
        if self.inputs:
            texts[embedded.INPUTS] = json.dumps(self.inputs).encode()
        return texts


def _is_usable(test_vector: Any) -> bool:
    """A vector may be damaged, or hold only the reasons why no synthetic input could be run."""
    try:
        return test_vector is not None and bool(from_plain(test_vector).probes)
    except VectorError:
        return False


def find_record(path: str, content: Any, folders: Sequence[str] = ()) -> FileRecord:
    """`content` is what was read from `path`. `folders` are guards' folders to search besides those nearby."""
    try:
        stored = find_report(path, folders)
    except LimitError:  # only a trusted read gets through such a file
        stored = None
    manifest = manifest_of(content, path)
    if manifest and manifest.inputs:
        return FileRecord(stored, manifest.inputs)
    return FileRecord(stored, stored.inputs if stored and stored.inputs else _embedded_inputs(path))


def _embedded_inputs(path: str) -> dict[str, Any]:
    """Empty if they are absent, damaged or of other weights. The weights can be used all the same."""
    try:
        return parse_json(embedded.embedded_text(path, embedded.INPUTS) or b"{}", "input statistics", path)
    except CheckpointError:
        return {}
