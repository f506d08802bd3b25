"""Does the model that a fit resumes with still compute what the saved one did? Asked of a copy, never of the model."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from lightning_devguard.compat.torch import FORWARD_HOOKS
from lightning_devguard.findings import Finding
from lightning_devguard.parity.record.clone import temporary_clone
from lightning_devguard.parity.record.layer_outputs import no_side_effects
from lightning_devguard.parity.record.memory import is_out_of_memory, missing_room
from lightning_devguard.parity.record.precision import strict_precision
from lightning_devguard.parity.report_files import StoredReport
from lightning_devguard.state import modules
from lightning_devguard.state.ownership import is_users
from lightning_devguard.vector.explain import CODE_CHANGED
from lightning_devguard.vector.format import TestVector, VectorError, from_plain
from lightning_devguard.vector.hold import Outcome, hold

# Making a vector takes about six calls of the model, so this keeps a resume from waiting more than a few seconds.
_MOST_VECTOR_SECONDS = 30.0


def changes_since_the_save(model: nn.Module, weights: Mapping[str, Any], record: StoredReport) -> list[Finding]:
    """A warning if the function has changed. `weights` is the file's `state_dict`."""
    if record.test_vector is None:
        return []
    if obstacle := _obstacle(model, record):
        return [_not_checked(obstacle)]
    try:
        outcome = _hold_a_copy(model, weights, from_plain(record.test_vector))
    except VectorError as error:
        return [_not_checked(f"the test vector in {record.location} {error}")]
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        return [_not_checked("there is no memory for a copy of the model")]
    lead = f"The run resumes from {record.report.checkpoint} with a model that computes something else."
    return [
        dataclasses.replace(
            error,
            severity="warning",
            message=f"{lead} {error.message}",
            fix="unless that is meant, restore the code and settings that the file was trained with.",
        )
        for error in outcome.errors
        if error.kind == CODE_CHANGED
    ]


def _not_checked(reason: str) -> Finding:
    message = f"Whether today's code computes what the resumed file's did was not checked: {reason}."
    return Finding("note", "code-not-checked", "forward", message)


def _obstacle(model: nn.Module, record: StoredReport) -> str:
    if record.evidence.vector_seconds > _MOST_VECTOR_SECONDS:
        return "the model is too slow on the CPU"
    hooks = [hook for layer in model.modules() for table in FORWARD_HOOKS for hook in getattr(layer, table).values()]
    if any(map(is_users, hooks)):
        return "the model has forward hooks, which must not be called more often than without the guard"
    return missing_room(model, torch.float32)


def _hold_a_copy(model: nn.Module, weights: Mapping[str, Any], vector: TestVector) -> Outcome:
    """The copy gets the file's `state_dict`, since a callback may have swapped the live weights for others."""
    device = next((parameter.device for parameter in model.parameters()), torch.device("cpu"))
    dtype = modules.strict_dtype(modules.float_dtype(model))
    saved = modules.state_dict_tensors(weights)
    with no_side_effects(device), temporary_clone(model) as copy, strict_precision(device, dtype):
        for key, tensor in modules.stored_tensors(copy).items():
            if key in saved and saved[key].shape == tensor.shape:
                tensor.copy_(saved[key])
        copy.eval()
        return hold(copy, vector)
