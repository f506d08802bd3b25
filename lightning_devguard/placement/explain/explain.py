"""Adds the culprit, the line and the fix to a device or dtype error."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

from lightning_devguard.compat.lightning import batch_in_frames
from lightning_devguard.findings import Finding, FindingError, FindingLog
from lightning_devguard.placement.explain.diagnose import Failure, find_misplaced_operand, may_be_placement
from lightning_devguard.placement.explain.frames import scopes, users_scope
from lightning_devguard.placement.explain.messages import finding_for
from lightning_devguard.placement.explain.origins import index_objects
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


def explain_error(
    error: BaseException,
    model: nn.Module,
    log: FindingLog,
    stage: str | None = None,
    home: torch.device | None = None,
    chosen_dtype: torch.dtype | None = None,
) -> None:
    """If `error` is about placement, attach the explanation to it and record that in `log`.

    Args:
        error: Any exception, with its traceback.
        model: The model that was running.
        log: Receives the finding.
        stage: "train", "val", "test" or "predict" under a Trainer.
        home: The Trainer's device.
        chosen_dtype: The dtype of the Trainer's true precision. Whatever has it is right, however few layers do.
    """
    with log.warn_on_error("explaining an error"):
        if isinstance(error, FindingError) or not may_be_placement(error):
            return
        frames = scopes(error)
        batch, index = batch_in_frames([(f.module, f.variables) for f in frames]) if stage else (None, 0)
        known = index_objects(model, batch, frames)
        fault = find_misplaced_operand(Failure(error, frames, known, placement_of(model, home), chosen_dtype))
        if fault is not None:
            loader = loader_name(stage, index) if stage else None
            finding = finding_for(fault, None if fault.kind == "frozen-batch" else users_scope(frames), loader)
            _attach(error, finding)
            log.add(finding, key=loader, quiet=True)


def loader_name(stage: str, index: int) -> str:
    """The loader as the hook that returns it is named. Several training loaders make up one batch."""
    return "train_dataloader" if stage == "train" else f"{stage}_dataloader {index}"


def _attach(error: BaseException, finding: Finding) -> None:
    note = f"{_HEADING}{finding}"
    if any(_HEADING in str(part) for part in (*getattr(error, "__notes__", ()), error)):
        return  # `explain` inside a guarded step, or inside itself
    if hasattr(error, "add_note"):
        error.add_note(note)
    else:  # Python 3.10 prints only the message
        error.args = (f"{error}\n{note}",)
