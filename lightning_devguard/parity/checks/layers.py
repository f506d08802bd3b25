"""With the same state and inputs, in strict precision, does every layer return here what it did on its device?"""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from lightning_devguard.findings import Finding, format_error, format_names
from lightning_devguard.parity.record.eval_record import OutputKey
from lightning_devguard.parity.record.layer_outputs import LayerOutputs, Outputs, run_layers
from lightning_devguard.parity.replay.noise import layer_noise
from lightning_devguard.parity.report import Skipped, unverified
from lightning_devguard.state import modules
from lightning_devguard.state.sketches import distance

# The relative error that float32 may have anywhere, and how many times the effect of noise is allowed beyond that.
OUTPUT_LIMIT, MARGIN = 1e-4, 3
ROUNDING_NOISE = 1e-6
# The CPU's own rounding sets the limit for a chaotic model, and noise does so where rounding flips a discrete choice,
# as in a quantiser. Each row is a margin, a dtype and a seed for the noise.
_NOISE_RUNS = ((10, torch.float64, 0), (MARGIN, None, 1), (MARGIN, None, 2), (MARGIN, None, 3))


def _name(model: nn.Module, path: str) -> tuple[str, str]:
    """The layer's path for a finding, and how to call it in a sentence."""
    kind = type(modules.layers(model)[path]).__name__
    return (path, f"{path} ({kind})") if path else ("forward", f"{kind}.forward")


def _errors(a: Outputs, b: Outputs) -> dict[OutputKey, float]:
    return {key: distance(sketch, b[key]) for key, sketch in a.items() if key in b}


def non_finite_layer(model: nn.Module, layer: str) -> Finding:
    path, name = _name(model, layer)
    message = f"{name} is the first layer to return NaN or infinity on a validation batch, in float32 too."
    return Finding("error", "non-finite", path, message, "look for a division by zero, a log or a root there.")


def _non_finite(model: nn.Module, live: LayerOutputs) -> list[Finding]:
    non_finite = [key for key, sketch in live.outputs.items() if sketch.non_finite]
    inputs = [tensor for call in live.calls for tensor in call.inputs.tensors if tensor.layout is torch.strided]
    reaches_output = any(
        key.layer == call.layer and live.outputs[key].shape for call in live.calls for key in non_finite
    )
    if reaches_output and all(bool(tensor.isfinite().all()) for tensor in inputs):
        return [non_finite_layer(model, non_finite[0].layer)]
    return []


def _divergence(model: nn.Module, layer: str, figures: str, device: str, draws: bool) -> Finding:
    path, name = _name(model, layer)
    if draws:
        reason = f"{name} differs ({figures}), but the model draws random numbers"
        return unverified(path, reason, "turn sampling off in validation.", expected=True)
    if device != "cpu":
        message = (
            f"{name} computes differently on {device} than on the CPU: {figures}, in strict precision with the "
            "same state and inputs. The file and the loading are right."
        )
        fix = "look in that layer for a branch on the device, a custom kernel or a cast to half precision."
        return Finding("error", "device-divergence", path, message, fix)
    message = (
        f"{name} is the first layer whose output differs after a reload ({figures}), although its saved state and "
        "inputs are the same. The cause is unexplained."
    )
    fix = "look for what it reads from outside the model: a file, an environment variable, a closure, hash()."
    return Finding("error", "unexplained", path, message, fix)


def _not_compared(skipped: Skipped, path: str = "forward") -> Finding:
    reason = f"the layers were not compared one by one, because {skipped.reason}"
    if skipped.short_of_room or not skipped.expected:
        fix = "run lightning_devguard.compare(model, inputs) where there is room, with a small batch."
        return unverified(path, reason, fix if skipped.short_of_room else "", expected=skipped.expected)
    return Finding("note", "layers-not-compared", path, f"T{reason[1:]}.")


def _left_out(model: nn.Module, layers: list[str]) -> list[Finding]:
    """A loss that is given a language model's logits has no weights to vouch for, and its output has been compared."""
    by_path = modules.layers(model)
    if not (
        layers := [path for path in layers if path in by_path and not type(by_path[path]).__name__.endswith("Loss")]
    ):
        return []
    reason = f"the inputs or outputs of {format_names(path or 'forward' for path in layers)} did not fit in the record"
    weighted = any(list(by_path[path].parameters()) for path in layers)
    return [_not_compared(Skipped(reason, expected=True, short_of_room=weighted), layers[0] or "forward")]


def check_layers(
    model: nn.Module, live: LayerOutputs | Skipped, device: str, definitions: Sequence[Any]
) -> tuple[list[Finding], dict[OutputKey, float]]:
    """Return what diverges, and each output's error. `model` must have the state that the live one had."""
    if isinstance(live, Skipped):
        return [_not_compared(live)], {}
    if non_finite := _non_finite(model, live):
        return non_finite, {}
    strict = modules.strict_dtype(modules.float_dtype(model))

    def run(dtype: torch.dtype | None = None, seed: int = 0) -> Outputs:
        hook = (lambda paths: layer_noise(ROUNDING_NOISE, seed)) if seed else None
        return run_layers(model, live.calls, live.modes, definitions, dtype or strict, hook=hook).sketches()

    try:
        here = run()
    except Exception as error:
        return [unverified("forward", f"the recorded calls do not run on the CPU ({format_error(error)})")], {}
    errors = _errors(live.outputs, here)
    limits = dict.fromkeys(errors, OUTPUT_LIMIT)
    for margin, dtype, seed in _NOISE_RUNS:
        if all(error <= limits[key] for key, error in errors.items()):
            break
        with contextlib.suppress(Exception):  # many models cannot run in float64
            noise = _errors(here, run(dtype, seed))
            limits |= {k: max(limits[k], margin * noise[k]) for k in limits if noise.get(k, math.inf) < math.inf}
    if (first := next((key for key, error in errors.items() if error > limits[key]), None)) is None:
        return _left_out(model, live.left_out), errors
    figures = f"relative error {errors[first]:.2g} against a limit of {limits[first]:.2g}"
    return [_divergence(model, first.layer, figures, device, live.draws)], errors
