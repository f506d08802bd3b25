"""The reload check for a plain `nn.Module`, in this process."""

import contextlib
import itertools
import math
from typing import Any

import torch
from torch import nn

from lightning_devguard.compat.fabric import unwrap_fabric
from lightning_devguard.findings import Finding, format_error
from lightning_devguard.parity.record.clone import temporary_clone
from lightning_devguard.parity.record.eval_record import EvalRecord
from lightning_devguard.parity.record.intercept import Arguments, CallWatcher
from lightning_devguard.parity.record.layer_outputs import Call, no_side_effects, record_layers
from lightning_devguard.parity.record.memory import is_out_of_memory, missing_room
from lightning_devguard.parity.record.pickling import ModelReferences, Pickled, dumps, resolver
from lightning_devguard.parity.record.precision import live_precision
from lightning_devguard.parity.record.reference import LiveState, LiveWeights, Reference
from lightning_devguard.parity.record.state_copies import StateCopier
from lightning_devguard.parity.replay.experiments import check
from lightning_devguard.parity.replay.module_target import ModuleTarget, record_call
from lightning_devguard.parity.report import ParityReport, unverified
from lightning_devguard.state import modules
from lightning_devguard.state.checksums import WeightSnapshot


class _ModelRaised(Exception):
    def __init__(self, error: Exception) -> None:
        self.error = error


def compare(model: nn.Module, /, *inputs: Any, **keyword_inputs: Any) -> ParityReport:
    """Check `model(*inputs, **keyword_inputs)` on its device against the CPU, before against after a save and load.

    The model, the inputs and the RNG state are left as they were. A model in train mode is compared in eval mode, and
    one that Fabric has wrapped runs in Fabric's precision. A part whose constructor takes no arguments is built anew;
    the rest is copied with its saved tensors scrambled. If the output depends on a tensor that such a copy merely
    inherited, or on a number that has been changed, the verdict is "unverified".

    Raises:
        TypeError: `model` is no `nn.Module`, or there are no inputs. What the model raises on them passes through.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"compare expected an nn.Module as `model`, but got {type(model).__name__}.")
    if not inputs and not keyword_inputs:
        raise TypeError("compare expected the model's inputs after the model, as in compare(model, batch).")
    try:
        return _compare(model, (inputs, keyword_inputs))
    except _ModelRaised as raised:
        raise raised.error from None
    except Exception as error:
        if is_out_of_memory(error):
            return _short_of_memory(f"the copies of the model ran out of memory ({format_error(error)})")
        reason = f"{type(model).__name__} cannot be copied and reloaded ({format_error(error)})"
        return ParityReport.of([unverified("model", reason, "compare the module that it was made from.")])


def _short_of_memory(reason: str) -> ParityReport:
    fix = "use a smaller batch or a device with more memory, or compare the model's parts one at a time."
    return ParityReport.of([unverified("model", reason, fix)])


def _compare(wrapped: nn.Module, arguments: Arguments) -> ParityReport:
    model, plugin = unwrap_fabric(wrapped)
    device = next((one.device for one in itertools.chain(model.parameters(), model.buffers())), torch.device("cpu"))
    # One copy stands for the live model throughout, and each run is made on a copy of that.
    if reason := missing_room(model, modules.float_dtype(model), copies=2):
        return _short_of_memory(reason)
    inputs = dumps(plugin.convert_input(arguments) if plugin else arguments, ModelReferences(model))
    modes = {path: training and not model.training for path, training in modules.modes(model).items()}
    # The clone has none of the user's forward hooks, which must not run again.
    with (
        no_side_effects(device),
        torch.no_grad(),
        torch.compiler.set_stance("force_eager"),
        temporary_clone(model) as live,
    ):
        reference = _reference(live, inputs, modes, device, plugin)
        target = ModuleTarget(live, inputs, reference)
        result = check(reference, target, None, lambda replayed: target.inherited())
    findings = list(result.findings)
    if model.training:
        message = "The model is in train mode; it was compared in eval mode."
        findings.append(Finding("note", "mode-differs", "training", message, "call .eval() before you serve it."))
    return ParityReport.of(findings, result.scalars)


def _reference(
    model: nn.Module, inputs: Pickled, modes: dict[str, bool], device: torch.device, plugin: Any
) -> Reference:
    checksums = WeightSnapshot(modules.saved_tensors(model), exact=True).checksums()
    state = StateCopier(model).copy(math.inf)
    with temporary_clone(model) as clone, plugin.forward_context() if plugin else contextlib.nullcontext():
        modules.set_modes(clone, modes)
        arguments = inputs.load(resolver(clone), device=device)
        watcher = CallWatcher(clone, device)
        try:
            step = record_call(clone, arguments, watcher)
        except Exception as error:
            if is_out_of_memory(error):  # the copies took the memory, so the model is not to blame
                raise
            raise _ModelRaised(error) from None
    return Reference(
        weights=LiveWeights(saved=checksums, validated=checksums),
        state=LiveState(at_start=state, at_save=state),
        device=str(device),
        dtype=modules.float_dtype(model),
        precision=live_precision("32-true", {modules.float_dtype(model), *watcher.dtypes}, device),
        record=EvalRecord([[step]], modes),
        layers=record_layers(model, [Call("", inputs)], modes, device),
    )
