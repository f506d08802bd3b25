"""Repeat a checkpoint's check on this machine."""

import os
from collections.abc import Sequence

from lightning_devguard.files.filesystem import exists
from lightning_devguard.files.formats import identify
from lightning_devguard.files.integrity import require_intact
from lightning_devguard.files.manifest import SIDECAR_SUFFIX, CheckpointError
from lightning_devguard.files.read import manifest_of, read_metadata
from lightning_devguard.parity.protocol import CheckRequest
from lightning_devguard.parity.reloader import ask_once
from lightning_devguard.parity.report import ParityReport
from lightning_devguard.parity.report_files import CHECK_AGAIN, StoredReport, find_report

_TIMEOUT_S = 3600.0


def _sidecar(path: str, is_portable: bool, folders: Sequence[str]) -> tuple[str, StoredReport | None]:
    """The sidecar's path, and for a file of the user's, the report that names it."""
    if is_portable and exists(path + SIDECAR_SUFFIX):
        return path + SIDECAR_SUFFIX, None
    stored = find_report(path, folders)
    if stored is not None and stored.sidecar is not None and exists(stored.sidecar):
        return stored.sidecar, stored
    if is_portable:
        raise CheckpointError(
            f"{path}{SIDECAR_SUFFIX} is missing; it holds the validation samples and the live model's results.\n"
            "  Fix: copy it together with the checkpoint. A run with parity_batches=0 writes none."
        )
    found = "no report on it was found" if stored is None else "its stored report names no sidecar that is still there"
    raise CheckpointError(
        f"{path} has no record of a live model to be held against: {found}.\n"
        f"  Fix: pass the guard's folder as --dir, or {CHECK_AGAIN}"
    )


def verify(path: str, folders: Sequence[str] = ()) -> ParityReport:
    """Reload `path` in a new process and hold it against its sidecar. This imports and runs the model's code.

    The sidecar of a file that the guard did not write is looked for in `folders`, and in guards' folders nearby.
    """
    require_intact(path)
    content = read_metadata(path, identify(path)).content
    sidecar, stored = _sidecar(path, manifest_of(content, path) is not None, folders)
    result = ask_once(CheckRequest(path, sidecar, project=os.getcwd(), is_portable=not stored), _TIMEOUT_S)
    # Only the training process could see these, and they are as true as they were.
    kept = [
        one for one in (stored.report.findings if stored else ()) if one.kind in ("stale-score", "device-divergence")
    ]
    kept = [one for one in kept if one.kind not in {finding.kind for finding in result.findings}]
    return ParityReport.of(
        [*result.findings, *kept], result.scalars, path, content.get("epoch"), content.get("global_step")
    )
