"""The reload check for a plain `nn.Module`, in this process."""

import contextlib
import io
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_devguard.findings import Finding, format_names
from lightning_devguard.parity.clone import is_torch_code, twin
from lightning_devguard.parity.constructor import Constructor, read_constructor, takes_no_arguments
from lightning_devguard.parity.layer_outputs import Call, record_layers
from lightning_devguard.parity.precision import seeded
from lightning_devguard.parity.predictions import predictions
from lightning_devguard.parity.report import ParityReport, unverified
from lightning_devguard.parity.serialization import Pickled, pack
from lightning_devguard.parity.state_copies import record_state, references, resolver
from lightning_devguard.parity.worker.causes import Witnesses, stray_layers, unregistered_layer
from lightning_devguard.parity.worker.check_layers import THRESHOLD
from lightning_devguard.parity.worker.check_unsaved_state import diagnose
from lightning_devguard.parity.worker.check_weights import compare_saved, non_finite
from lightning_devguard.parity.worker.inherited import unproven_tensors
from lightning_devguard.parity.worker.overrides import overridden
from lightning_devguard.parity.worker.scalars import agreeing
from lightning_devguard.parity.worker.target import Observation, Override, StepWatcher
from lightning_devguard.parity.writes import redirect_writes
from lightning_devguard.state import modules
from lightning_devguard.state.checksums import digests
from lightning_devguard.state.shared_variables import shared_generators
from lightning_devguard.state.sketches import distance, sketches
from lightning_devguard.state.unsaved import slots


def compare(model: nn.Module, *inputs: Any) -> ParityReport:
    """Check `model(*inputs)` on the model's device against the CPU, before against after a save and load.

    The model, the inputs and the random streams are left as they were. A model in train mode is compared in eval
    mode. A part whose constructor takes no arguments is built anew; the rest is copied with its saved tensors
    scrambled, and if the output depends on a tensor that such a copy merely inherited, the verdict is "unverified".

    Raises:
        TypeError: `model` is no `nn.Module`, or there are no inputs. What the model raises on `inputs` passes through.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"compare expected an nn.Module as `model`, but got {type(model).__name__}.")
    if not inputs:
        raise TypeError("compare expected the model's inputs after the model, as in compare(model, batch).")
    device = next((t.device for t in itertools.chain(model.parameters(), model.buffers())), torch.device("cpu"))
    with (
        seeded(0, device, shared_generators(model)),
        redirect_writes(),
        torch.no_grad(),
        torch.compiler.set_stance("force_eager"),
    ):
        return _compare(model, pack((inputs, {}), references(model)), device)


def _compare(model: nn.Module, inputs: Pickled, device: torch.device) -> ParityReport:
    modes = {path: on and not model.training for path, on in modules.modes(model).items()}
    model = twin(model)  # without the user's hooks, which must not run again
    live = twin(model)
    modules.set_modes(live, modes)
    output = live(*inputs.open(resolver(live), device=device)[0])
    state = record_state(model, digests(modules.saved_tensors(model)), modes, device)
    layers = record_layers(model, [Call("", inputs)], resolver, modes, device)
    torch.save(model.state_dict(), file := io.BytesIO())

    def load(seed: int) -> tuple[nn.Module, list[str]]:
        with seeded(seed):
            blank, rebuilt = _blank(model)
        blank.load_state_dict(_read(file), strict=False)
        return blank.eval(), rebuilt

    reloaded, rebuilt = load(1)
    in_file = {key: value for key, value in _read(file).items() if isinstance(value, Tensor)}
    findings = [*non_finite(state), *compare_saved(reloaded, state, in_file)]
    probe = _PlainProbe(reloaded, inputs)
    constructor = Constructor(from_sets=read_constructor(type(model), ()).from_sets)
    witnesses = Witnesses(reloaded, lambda: load(2)[0], lambda: None, constructor)
    diagnosis = diagnose(state, "" if findings else layers, probe, witnesses)
    findings += diagnosis.findings
    base = diagnosis.base
    if base.error is None and not any(finding.severity == "error" for finding in findings):
        findings += _inherited(reloaded, rebuilt, probe, base)
    errors = [distance(s, base.outputs[0, k]) for k, s in sketches(output, "0:").items() if (0, k) in base.outputs]
    scalars = {"output_error": max(errors)} if errors else {}
    ours, theirs = predictions(output), base.predictions.get(0, [None])[0]
    if ours and theirs and ours.values.shape == theirs.values.shape:
        scalars["agreement"] = float(agreeing(ours, theirs).float().mean())
    if not findings and diagnosis.layer_error is None:
        findings.append(unverified("forward", "no layer returns floating-point tensors that repeat", expected=True))
    elif not findings and not layers.sampled and scalars.get("output_error", 0) > THRESHOLD:
        message = f"Only precision: the outputs are {max(errors):.1g} (relative) apart, but agree in strict float32."
        findings.append(Finding("note", "precision", str(state.dtype), message))
    if model.training:
        message = "The model is in train mode; it was compared in eval mode."
        findings.append(Finding("note", "mode-differs", "training", message, "call .eval() before you serve it."))
    return ParityReport.of(findings, scalars)


def _read(file: io.BytesIO) -> dict[str, Any]:
    file.seek(0)
    return torch.load(file, map_location="cpu", weights_only=False)  # written a moment ago, by this process


def _blank(model: nn.Module) -> tuple[nn.Module, list[str]]:
    """A CPU model that knows none of the saved values, and the paths of its parts that were built anew."""
    blank = pack(model).open(convert=lambda tensor: modules.widen(tensor, torch.float32))
    for tensor in modules.stored_tensors(blank).values():
        if tensor.layout == torch.strided and not tensor.is_quantized:
            tensor.copy_(torch.rand(tensor.shape) * 0.1)
    rebuilt: list[str] = []
    for path, original in modules.layers(model).items():
        cls = type(original)
        if is_torch_code(cls) or not takes_no_arguments(cls) or any(_is_under(path, done) for done in rebuilt):
            continue
        with contextlib.suppress(Exception):  # the copy stays, and `_inherited` says what that leaves open
            new = cls().to("cpu", modules.strict_dtype(modules.float_dtype(model)))
            if _shapes(new) == _shapes(original):
                new = twin(new)
                blank.set_submodule(path, new) if path else (blank := new)
                rebuilt.append(path)
    return blank, rebuilt


def _shapes(module: nn.Module) -> dict[str, torch.Size]:
    return {key: tensor.shape for key, tensor in modules.stored_tensors(module).items()}


def _is_under(path: str, parent: str) -> bool:
    return not parent or f"{path}.".startswith(f"{parent}.")


def _inherited(model: nn.Module, rebuilt: list[str], probe: "_PlainProbe", base: Observation) -> list[Finding]:
    found = unproven_tensors(model, probe, base, lambda slot: any(_is_under(slot.owner, done) for done in rebuilt))
    values = slots(model)
    if stray := [slot for slot in found if stray_layers(values[slot], model)]:
        return [unregistered_layer(slot, values[slot], "The output depends on them.") for slot in stray]
    if not found:
        return []
    reason = f"the output depends on {format_names(slot.path for slot in found)}, which is not in the state_dict"
    return [unverified(found[0].path, reason, "unless __init__ always gives it the same values, use register_buffer.")]


class _PlainProbe:
    def __init__(self, model: nn.Module, inputs: Pickled) -> None:
        self._model, self._inputs = model, inputs

    def __call__(self, transplants: Sequence[Override] = (), /) -> Observation:
        model, seen = self._model, Observation()
        args, _ = self._inputs.open(resolver(model), lambda tensor: modules.widen(tensor, torch.float32))
        with overridden(model, transplants) as modes, seeded(1):
            modules.set_modes(model, modes)
            watcher = StepWatcher(seen, model, 0, first=True)
            try:
                watcher("", lambda: model(*args), args, {})
            except Exception as error:
                seen.error = error
            seen.predictions[0], seen.slots_after = [watcher.predictions], slots(model)
        return seen
