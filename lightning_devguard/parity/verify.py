"""Repeat a checkpoint's check on this machine."""

import contextlib
import os
import tempfile
from pathlib import Path

from lightning_devguard.checkpoint.filesystem import exists, local_copy
from lightning_devguard.checkpoint.loading.formats import identify
from lightning_devguard.checkpoint.loading.integrity import require_intact
from lightning_devguard.checkpoint.loading.read import manifest_of, read_metadata
from lightning_devguard.checkpoint.manifest import SIDECAR_SUFFIX, CheckpointError
from lightning_devguard.parity import worker_process
from lightning_devguard.parity.protocol import CheckRequest, CheckResult
from lightning_devguard.parity.report import ParityReport, unverified

_TIMEOUT_S = 3600.0


def verify(path: str) -> ParityReport:
    """Reload `path` in a new process and hold it against its sidecar. This imports and runs the model's code."""
    require_intact(path)
    manifest = manifest_of(read_metadata(path, identify(path)).content, path)
    if manifest is None:
        raise CheckpointError(
            f"{path} was not written by DeviceGuard, so there is no record of the live model to hold it against.\n"
            "  Fix: use `lightning-devguard inspect` on it."
        )
    sidecar = path + SIDECAR_SUFFIX
    if not exists(sidecar):
        raise CheckpointError(
            f"{sidecar} is missing; it holds the validation samples and the live model's results.\n"
            "  Fix: copy it together with the checkpoint. A run with parity_batches=0 writes none."
        )
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="devguard-")))
        local = stack.enter_context(local_copy(path, scratch / "model.ckpt"))
        local_sidecar = stack.enter_context(local_copy(sidecar, scratch / "sidecar"))
        process = worker_process.Worker(scratch)
        stack.callback(process.stop)
        try:
            result = process.ask(CheckRequest(local, local_sidecar, project=os.getcwd()), _TIMEOUT_S)
        except worker_process.WorkerError as error:
            result = CheckResult([unverified("worker", str(error))])
    return ParityReport.of(result.findings, result.scalars, path, manifest.epoch, manifest.step)
