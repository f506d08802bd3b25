"""What the outputs of a model's layers, on its device and on the CPU, say about it."""

from collections.abc import Mapping

import torch
from torch import nn

from lightning_devguard.findings import Finding, format_names
from lightning_devguard.parity.checks.limits import WIDEST_FOR_ROUNDING
from lightning_devguard.parity.record.eval_record import OutputKey
from lightning_devguard.parity.record.layer_outputs import LayerOutputs, Outputs
from lightning_devguard.parity.report import Skipped, unverified
from lightning_devguard.state import modules
from lightning_devguard.state.sketches import distance

UNEXPLAINED_FIX = (
    "check whether the model's code or a library's version has changed since training. If not, look for something "
    "that it reads from outside the model: a file, an environment variable, a closure, hash()."
)
SENSITIVE_FIX = "run the sensitive part, or the validation, in plain float32."


def is_loss(layer: nn.Module | None) -> bool:
    return type(layer).__name__.endswith("Loss")


def _name(model: nn.Module, path: str) -> tuple[str, str]:
    """The layer's path for a finding, and how to call it in a sentence."""
    kind = type(modules.layers(model)[path]).__name__
    return (path, f"{path} ({kind})") if path else ("forward", f"{kind}.forward")


def layer_errors(a: Outputs, b: Outputs) -> dict[OutputKey, float]:
    return {key: distance(sketch, b[key]) for key, sketch in a.items() if key in b}


def non_finite_layer(model: nn.Module, layer: str) -> Finding:
    path, name = _name(model, layer)
    message = f"{name} is the first layer to return NaN or infinity on a validation batch, in float32 too."
    return Finding("error", "non-finite", path, message, "look for a division by zero, a log or a root there.")


def _has_finite_inputs(live: LayerOutputs) -> bool:
    inputs = (tensor for call in live.calls for tensor in call.inputs.tensors if tensor.layout is torch.strided)
    return all(bool(tensor.isfinite().all()) for tensor in inputs)


def non_finite_output(model: nn.Module, live: LayerOutputs) -> Finding | None:
    """The first layer that returned NaN or infinity, if that reached an outermost call's output."""
    non_finite = [key for key, sketch in live.outputs.items() if sketch.non_finite]
    outermost = {call.layer for call in live.calls}
    reaches_output = any(key.layer in outermost and live.outputs[key].shape for key in non_finite)
    if reaches_output and _has_finite_inputs(live):
        return non_finite_layer(model, non_finite[0].layer)
    return None


def not_compared(skipped: Skipped, path: str = "forward") -> Finding:
    reason = f"the layers were not compared one by one, because {skipped.reason}"
    if skipped.short_of_room:
        fix = "run lightning_devguard.compare(model, inputs) where there is more memory, with a small batch."
        return unverified(path, reason, fix, expected=skipped.expected)
    if not skipped.expected:
        return unverified(path, reason)
    message = f"The layers were not compared one by one, because {skipped.reason}."
    return Finding("note", "layers-not-compared", path, message)


def _left_out(model: nn.Module, paths: list[str]) -> list[Finding]:
    """A loss that is given a language model's logits has no weights to vouch for, and its output has been compared."""
    layers = modules.layers(model)
    paths = [path for path in paths if path in layers and not is_loss(layers[path])]
    if not paths:
        return []
    names = [path or "forward" for path in paths]
    reason = f"the inputs or outputs of {format_names(names)} were too large to be recorded"
    has_weights = any(list(layers[path].parameters()) for path in paths)
    return [not_compared(Skipped(reason, expected=True, short_of_room=has_weights), names[0])]


def _divergence(model: nn.Module, layer: str, figures: str, device: str, draws: bool) -> Finding:
    path, name = _name(model, layer)
    if draws:
        reason = f"{name} differs ({figures}), but the model draws random numbers"
        return unverified(path, reason, "turn sampling off in validation.", expected=True)
    if device != "cpu":
        message = (
            f"{name} computes differently on {device} than on the CPU: {figures}, in plain float32 with the "
            "same state and inputs. The file and the loading are right."
        )
        fix = "look in that layer for a branch on the device, a custom kernel or a cast to half precision."
        return Finding("error", "device-divergence", path, message, fix)
    message = (
        f"{name} is the first layer whose output differs after a reload ({figures}), although its saved state and "
        "inputs are the same."
    )
    return Finding("error", "unexplained", path, message, UNEXPLAINED_FIX)


def layer_findings(
    model: nn.Module,
    live: LayerOutputs,
    errors: Mapping[OutputKey, float],
    limits: Mapping[OutputKey, float],
    device: str,
) -> list[Finding]:
    """The first layer whose error is beyond its limit, or else what keeps the agreement from being proof."""
    for key, error in errors.items():
        if error > limits[key]:
            figures = f"relative error {error:.2g} against a limit of {limits[key]:.2g}"
            return [_divergence(model, key.layer, figures, device, live.draws)]
    outermost = {call.layer for call in live.calls}
    for key, error in errors.items():
        if key.layer in outermost and error > WIDEST_FOR_ROUNDING:
            path, name = _name(model, key.layer)
            reason = (
                f"the output of {name} differs by {error:.2g} (relative). Rounding alone can cause that much, so the "
                "check cannot tell whether there is a fault"
            )
            return [unverified(path, reason, expected=True)]
    return _left_out(model, live.left_out)
