"""Answer one request: load a checkpoint with its sidecar, in the sandbox, and check it."""

import dataclasses
import sys
from pathlib import Path

import torch

from lightning_devguard.checkpoint.manifest import SIDECAR_SUFFIX
from lightning_devguard.findings import Finding, format_names
from lightning_devguard.parity.load_spec import LoadSpec
from lightning_devguard.parity.protocol import CheckRequest, CheckResult
from lightning_devguard.parity.reference import LOAD_SPEC_ENTRY, REFERENCE_ENTRY, Reference, from_bytes, read_entry
from lightning_devguard.parity.report import unverified
from lightning_devguard.parity.worker.check import check
from lightning_devguard.parity.worker.check_data import check_data
from lightning_devguard.parity.worker.checkpoint_target import CheckpointTarget
from lightning_devguard.parity.worker.inherited import inherited_unsaved_tensors
from lightning_devguard.parity.worker.loading import ModelLoader, NotLoadedError
from lightning_devguard.parity.worker.sandbox import Sandbox
from lightning_devguard.parity.worker.target import Replay
from lightning_devguard.state.tree import is_ignored


def _read(request: CheckRequest) -> tuple[LoadSpec, Reference]:
    if (reference := read_entry(request.sidecar, REFERENCE_ENTRY)) is None:
        reason = "its sidecar was written by another release of lightning-devguard"
        raise NotLoadedError(unverified(SIDECAR_SUFFIX, reason, "verify it with the release that wrote it."))
    spec = from_bytes(Path(request.load_spec).read_bytes()) if request.load_spec else None
    if (spec := spec or read_entry(request.sidecar, LOAD_SPEC_ENTRY)) is None:
        reason = "the script's classes and the data that they name were too large for the sidecar"
        raise NotLoadedError(unverified(SIDECAR_SUFFIX, reason, "define the model in a module that can be imported."))
    if request.project is not None:
        spec = dataclasses.replace(spec, cwd=request.project, sys_path=[request.project, *spec.sys_path])
    return spec, reference


def _check_copy(request: CheckRequest, reference: Reference, target: CheckpointTarget, spec: LoadSpec) -> CheckResult:
    """Check a target that is a copy of the untrained model, because its constructor could not be called."""
    arguments = target.missing_arguments
    call = (
        f"{type(target.module).__name__}.load_from_checkpoint(path, {', '.join(f'{name}=...' for name in arguments)})"
    )
    how_to_load = f"pass the way you load it: DeviceGuard(load_fn=lambda path: {call})."

    def inherited(as_loaded: Replay) -> list[Finding]:
        keys = inherited_unsaved_tensors(target, as_loaded, lambda key: is_ignored(key.path, spec.ignore))
        reason = (
            f"the output depends on {format_names(key.path for key in keys)}, which is unsaved and came with the copy"
        )
        return [unverified(keys[0].path, reason, how_to_load, expected=True)] if keys else []

    result = check(
        reference, target, batches=request.batches, ignore=spec.ignore, inherited=inherited, how_to_load=how_to_load
    )
    message = (
        f"load_from_checkpoint needs {format_names(arguments)}, which the checkpoint lacks, so the file was loaded "
        "into a copy of the untrained model with its saved tensors scrambled."
    )
    fix = f"call self.save_hyperparameters(), or {how_to_load}"
    result.findings.insert(0, Finding("note", "loaded-into-copy", arguments[0], message, fix))
    return result


def _check(request: CheckRequest, sandbox: Sandbox) -> CheckResult:
    spec, reference = _read(request)
    assert reference.run is not None
    sys.path += [entry for entry in spec.sys_path if entry not in sys.path]
    sys.argv = list(spec.argv)
    torch.set_default_dtype(reference.run.default_dtype)
    with sandbox.loading(spec.cwd):
        loader = ModelLoader(spec, reference.run, request.checkpoint, sandbox)
        target = CheckpointTarget(loader, reference, request.sidecar)
    with sandbox.replaying(spec.cwd):
        if target.missing_arguments:
            result = _check_copy(request, reference, target, spec)
        else:
            result = check(reference, target, batches=request.batches, ignore=spec.ignore)
    if spec.data_arguments is not None and result.batches:
        with sandbox.loading(spec.cwd):
            result.findings += check_data(loader, target, reference)
    return result


def check_file(request: CheckRequest, sandbox: Sandbox) -> CheckResult:
    try:
        return _check(request, sandbox)
    except NotLoadedError as error:
        return CheckResult([error.finding])
