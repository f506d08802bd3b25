"""Adds the culprit, the line and the fix to a device or dtype error."""

import contextlib
from collections.abc import Iterator

from torch import nn

from lightning_devguard.compat.lightning import batch_in_frames
from lightning_devguard.findings import Finding, FindingError, FindingLog
from lightning_devguard.placement.explain.causes import Failure
from lightning_devguard.placement.explain.cuda_questions import missing_cuda
from lightning_devguard.placement.explain.diagnose import find_cause, may_be_placement
from lightning_devguard.placement.explain.fixes import Run, fix_for
from lightning_devguard.placement.explain.frames import traceback_frames, user_frame
from lightning_devguard.placement.explain.messages import finding_for
from lightning_devguard.placement.explain.objects import index_objects
from lightning_devguard.placement.model import placement_of

_HEADING = "DeviceGuard: "


@contextlib.contextmanager
def explain(model: nn.Module) -> Iterator[list[Finding]]:
    """Explain device and dtype errors raised in a plain PyTorch loop. It costs nothing until one is raised.

    The exception keeps its type and gains the explanation. `with explain(model) as findings` also collects it.

    Args:
        model: The model that the block runs. Its layers and attributes give the culprit its name.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"explain expected `model` to be a torch.nn.Module, but got {type(model).__name__}.")
    log = FindingLog()
    try:
        yield log.findings
    except Exception as error:
        explain_error(error, model, log)
        raise


def explain_error(error: BaseException, model: nn.Module, log: FindingLog, run: Run | None = None) -> None:
    """If `error` is about placement, attach the explanation to it and record that in `log`.

    Args:
        error: Any exception, with its traceback.
        model: The model that was running.
        log: Receives the finding.
        run: The Trainer's call, if there is one.
    """
    with log.warn_on_error("explaining an error"):
        if isinstance(error, FindingError):
            return
        if finding := missing_cuda(error, run.root_device if run else placement_of(model).device):
            _attach(error, finding)
            log.add(finding, quiet=True)
            return
        if not may_be_placement(error):
            return
        failure, dataloader_name = _read_failure(error, model, run)
        if (cause := find_cause(failure)) is not None:
            finding = finding_for(cause, user_frame(failure.frames), dataloader_name, fix_for(cause, failure, run))
            _attach(error, finding)
            log.add(finding, key=dataloader_name, quiet=True)


def _read_failure(error: BaseException, model: nn.Module, run: Run | None) -> tuple[Failure, str | None]:
    """What is known about `error`, and the name of the dataloader whose batch was running."""
    frames = traceback_frames(error)
    if run is None:
        return Failure(error, frames, index_objects(model, None, frames), placement_of(model), None), None
    batch, index = batch_in_frames([(frame.module, frame.variables) for frame in frames])
    objects = index_objects(model, batch, frames)
    failure = Failure(error, frames, objects, placement_of(model, run.root_device), run.chosen_dtype)
    return failure, name_dataloader(run.stage, index)


def name_dataloader(stage: str, index: int) -> str:
    """Name a dataloader after its hook. Training has no index, as its dataloaders are combined into one batch."""
    return "train_dataloader" if stage == "train" else f"{stage}_dataloader {index}"


def _attach(error: BaseException, finding: Finding) -> None:
    note = f"{_HEADING}{finding}"
    if any(_HEADING in str(part) for part in (*getattr(error, "__notes__", ()), error)):
        return  # already explained by a nested `explain` block
    if hasattr(error, "add_note"):
        error.add_note(note)
    else:  # Python 3.10 prints only the message
        error.args = (f"{error}\n{note}",)
