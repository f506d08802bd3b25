"""The `verify` command: load a checkpoint with today's code, and hold it against its record."""

import contextlib
import importlib
import operator
import os
import sys
from collections.abc import Sequence

from lightning_devguard.files.filesystem import exists
from lightning_devguard.files.formats import identify
from lightning_devguard.files.integrity import require_intact
from lightning_devguard.files.manifest import SIDECAR_SUFFIX, CheckpointError
from lightning_devguard.files.read import manifest_of, read_metadata
from lightning_devguard.findings import Finding, format_error
from lightning_devguard.parity.against_record import with_later_causes
from lightning_devguard.parity.evidence import Evidence
from lightning_devguard.parity.protocol import CheckRequest, CheckResult
from lightning_devguard.parity.reloader import ask_once
from lightning_devguard.parity.report import ParityReport, unverified
from lightning_devguard.parity.report_files import CHECK_AGAIN, StoredReport, find_report

_TIMEOUT_S = 3600.0
# Only the training process could see these faults, and they are as true as they were.
_SEEN_IN_TRAINING = ("stale-score", "device-divergence")


def verify_file(path: str, folders: Sequence[str] = ()) -> ParityReport:
    """Repeat the file's check if its sidecar is at hand, and otherwise run its test vector. This runs the model's code.

    The record of a file that the guard did not write is looked for in `folders`, and in guards' folders nearby.
    """
    require_intact(path)
    content = read_metadata(path, identify(path)).content
    is_portable = manifest_of(content, path) is not None
    record = find_report(path, folders)
    sidecar = _sidecar(path, is_portable, record)
    if sidecar is None:
        if record is None or not (record.test_vector or record.location == path):
            raise _nothing_to_go_by(path, is_portable, record)
        return _by_test_vector(path, record)
    vector = record.test_vector if record else None
    is_beside = sidecar == path + SIDECAR_SUFFIX
    request = CheckRequest(path, sidecar, project=os.getcwd(), is_portable=is_beside, test_vector=vector)
    result = ask_once(request, _TIMEOUT_S)
    # Without a digest the worker could not read the sidecar, which needs the Python and the release that wrote it.
    if not result.digest and record is not None and vector is not None:
        by_vector = _by_test_vector(path, record)
        if by_vector.verdict != "unverified":
            return by_vector
    basis = _basis(result, sidecar, record)
    findings = _findings(result, record)
    return ParityReport.of(findings, result.scalars, path, content.get("epoch"), content.get("global_step"), basis)


def _sidecar(path: str, is_portable: bool, record: StoredReport | None) -> str | None:
    named = record.sidecar if record else None
    beside = path + SIDECAR_SUFFIX if is_portable else None
    return next((sidecar for sidecar in (beside, named) if sidecar is not None and exists(sidecar)), None)


def _nothing_to_go_by(path: str, is_portable: bool, record: StoredReport | None) -> CheckpointError:
    if is_portable:
        return CheckpointError(
            f"{path}{SIDECAR_SUFFIX} is missing; it holds the validation samples and the live model's results.",
            "copy it together with the checkpoint. A run with parity_batches=0 writes none.",
        )
    found = "its stored report has no test vector and names no .parity file" if record else "no report on it was found"
    return CheckpointError(
        f"{path} has no record of a live model to be compared with: {found}.",
        f"pass the guard's folder as --dir, or {CHECK_AGAIN}",
    )


def _findings(result: CheckResult, record: StoredReport | None) -> list[Finding]:
    findings = with_later_causes(result.findings, record, Evidence.from_plain(result.evidence).held)
    if record is None:
        return findings
    kinds = {finding.kind for finding in findings}
    return findings + [one for one in record.report.findings if one.kind in _SEEN_IN_TRAINING and one.kind not in kinds]


def _basis(result: CheckResult, sidecar: str, record: StoredReport | None) -> str:
    if not result.digest:
        return ""
    basis = f"The file was reloaded here, and compared with the live model's results in {sidecar}"
    if record is not None and Evidence.from_plain(result.evidence).held:
        return f"{basis} and the test vector in {record.title}."
    return f"{basis}."


def _by_test_vector(path: str, record: StoredReport) -> ParityReport:
    # These import much that a check in the worker does not need here.
    from lightning_devguard.tools.loading.load_model import load_model
    from lightning_devguard.tools.verify_model import hold_against_record, why_no_vector

    if record.report.verdict != "pass":
        return record.report
    if (missing := why_no_vector(path, record)) is not None:
        return ParityReport.of([missing], checkpoint=path)
    try:
        model = load_model(_model_class(record), path)
    except Exception as error:
        cause = error.cause.rstrip(".") if isinstance(error, CheckpointError) else format_error(error)
        fix = "load the model yourself, and call lightning_devguard.verify(model, path)."
        return ParityReport.of([unverified(path, f"the model cannot be built here ({cause})", fix)], checkpoint=path)
    return hold_against_record(model, path, record)


def _model_class(record: StoredReport) -> type:
    """Import today's form of the class that was trained."""
    from torch import nn

    module, _, name = record.evidence.model_class.partition(":")
    if not module:
        raise CheckpointError("its run loaded it with a load_fn.")
    if module == "__main__" or "<locals>" in name:
        raise CheckpointError(f"{name} was defined in a script or a function, and cannot be imported.")
    with contextlib.ExitStack() as stack:
        sys.path.insert(0, os.getcwd())
        stack.callback(sys.path.remove, os.getcwd())
        cls = operator.attrgetter(name)(importlib.import_module(module))
    if not (isinstance(cls, type) and issubclass(cls, nn.Module)):
        raise CheckpointError(f"{module}.{name} is no model class.")
    return cls
