"""`verify(model, path)`: does this loaded model, as it is, compute what the file's model did in training?"""

import copy
import os

import torch
from torch import nn

from lightning_devguard.compat.fabric import unwrap_fabric
from lightning_devguard.compat.writes import ReadOnly
from lightning_devguard.findings import Finding, format_error, format_names
from lightning_devguard.parity.record.clone import restore_module_on_exit
from lightning_devguard.parity.record.precision import strict_precision
from lightning_devguard.parity.report import UNVERIFIED, ParityReport
from lightning_devguard.parity.report_files import StoredReport, find_report
from lightning_devguard.state import modules
from lightning_devguard.state.rng import fork_rng
from lightning_devguard.vector.format import TestVector, VectorError, from_plain
from lightning_devguard.vector.hold import Outcome, hold

# Copying larger parameters than this would take longer than the forward pass.
_MOST_COPIED_ELEMENTS = 4096
_GET_A_VECTOR = "run trainer.validate(model, ckpt_path=...) under a DeviceGuard, with the code that trained the file."
_SHIP_THE_RECORD = (
    "keep the guard's folder near the file, or ship the output of `lightning-devguard convert`, which holds the "
    f"record. If the file was trained without the guard, {_GET_A_VECTOR}"
)


def verify(model: nn.Module, path: str | os.PathLike[str]) -> ParityReport:
    """Hold a loaded model against the test vector that the guard made when the file passed its check.

    This needs no Trainer and no data, runs no code from the file, and leaves the model as it was. The verdict is "fail"
    if the model has other weights, is in train mode or computes something else, and "unverified" if there is no usable
    test vector.

    Args:
        model: On any device: the LightningModule, or the bare network from inside it.
        path: A checkpoint near the guard's folder, or a file that `lightning-devguard convert` has made of one.

    Raises:
        CheckpointError: A ValueError that says why the file cannot be read.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"verify expects a loaded nn.Module first, then the file's path; got {type(model).__name__}.")
    path = os.fspath(path)
    model, _ = unwrap_fabric(model)
    if isinstance(model, (nn.DataParallel, nn.parallel.DistributedDataParallel)):
        model = model.module  # the wrapper would scatter the input, or wait for the other processes
    return hold_against_record(model, path, find_report(path))


def _unverified(path: str, reason: str, fix: str = "") -> Finding:
    return Finding("warning", UNVERIFIED, path, f"The model is unverified: {reason}.", fix, cause=reason)


def why_no_vector(path: str, record: StoredReport | None) -> Finding | None:
    if record is None:
        return _unverified(path, f"no record of {path} was found, and so no test vector", _SHIP_THE_RECORD)
    if record.report.verdict == "fail":
        causes = format_names(f"{error.path} ({error.kind})" for error in record.report.errors())
        fix = f"see `lightning-devguard inspect {path}` for the causes and their fixes."
        return _unverified(path, f"the file failed its own check, so it has no test vector: {causes}", fix)
    if record.report.verdict == "unverified":
        first = next(finding for finding in record.report.findings if finding.kind == UNVERIFIED)
        cause = first.cause or first.message.rstrip(".")
        reason = (
            f"the file has no test vector, because its check was unverified: {cause}" if record.is_readable else cause
        )
        return _unverified(path, reason, first.fix)
    if record.test_vector is None:
        return _unverified(path, f"{record.title} has no test vector", _GET_A_VECTOR)
    return None


def hold_against_record(model: nn.Module, path: str, record: StoredReport | None) -> ParityReport:
    if (missing := why_no_vector(path, record)) is not None:
        return ParityReport.of([missing], checkpoint=path)
    assert record is not None
    try:
        outcome = _hold_without_a_trace(model, from_plain(record.test_vector))
    except VectorError as error:
        return ParityReport.of([_unverified(path, f"the test vector in {record.title} {error}")], checkpoint=path)
    except Exception as error:
        outcome = Outcome(obstacle=f"the test vector could not be run ({format_error(error)})")
    findings = [*outcome.findings, *([_unverified(path, outcome.obstacle)] if outcome.obstacle else [])]
    scalars = {} if outcome.error is None else {"output_error": outcome.error}
    basis = f"The loaded {type(model).__name__} was compared with the test vector in {record.title}."
    return ParityReport.of(findings, scalars, path, record.report.epoch, record.report.step, basis)


def _hold_without_a_trace(model: nn.Module, vector: TestVector) -> Outcome:
    """The model works on a copy of its state. Large weights are copied only if it turns out to write into them."""
    if any(isinstance(layer, torch.jit.ScriptModule) for layer in model.modules()):
        model = copy.deepcopy(model)  # a scripted layer's state lies in C++, where it cannot be swapped for a copy
    device = next((parameter.device for parameter in model.parameters()), torch.device("cpu"))
    dtype = modules.strict_dtype(modules.float_dtype(model))
    read_only = ReadOnly(one for one in model.parameters() if not nn.parameter.is_lazy(one))
    # The globals of the root's package are copied too. Under a neutral root, those of a library are left alone.
    holder = nn.ModuleList([model])
    with fork_rng(device), strict_precision(device, dtype):
        try:
            with restore_module_on_exit(holder, share_above=_MOST_COPIED_ELEMENTS), read_only:
                outcome = hold(model, vector)
            if not read_only.was_hit:
                return outcome
        except RuntimeError:
            if not read_only.was_hit:
                raise
        with restore_module_on_exit(holder):
            return hold(model, vector)
