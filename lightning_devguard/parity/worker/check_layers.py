"""Question 2: with the same state and inputs, in strict precision, does every layer return the same?"""

import contextlib
import math
from collections.abc import Callable, Sequence

import torch
from torch import nn

from lightning_devguard.findings import Finding, format_error, format_names
from lightning_devguard.parity.layer_outputs import LayerRecord, Point, Trace, trace
from lightning_devguard.parity.report import unverified
from lightning_devguard.parity.state_copies import ModelState, Resolver
from lightning_devguard.parity.worker.overrides import overridden
from lightning_devguard.parity.worker.target import Override
from lightning_devguard.state import modules
from lightning_devguard.state.sketches import distance

THRESHOLD = 1e-4
# The CPU's own rounding sets the bar for a chaotic model, and jitter does so where rounding flips a discrete choice,
# as in a quantiser. Each row is a margin, a dtype, a seed and a jitter.
_NOISE_RUNS = ((10, torch.float64, 1, 0.0), (3, None, 1, 1e-6), (3, None, 2, 1e-6), (3, None, 3, 1e-6))


def _name(model: nn.Module, path: str) -> tuple[str, str]:
    """The layer's path for a finding, and how to call it in a sentence."""
    kind = type(modules.layers(model)[path]).__name__
    return (path, f"{path} ({kind})") if path else ("forward", f"{kind}.forward")


def _errors(a: Trace, b: Trace) -> dict[Point, float]:
    return {at: distance(sketch, b[at]) for at, sketch in a.items() if at in b}


def _broken_output(model: nn.Module, record: LayerRecord) -> list[Finding]:
    for index, call in enumerate(record.calls):
        broken = [at for at, sketch in record.trace.items() if at.call == index and sketch.broken]
        clean = all(bool(t.isfinite().all()) for t in call.inputs.tensors if t.layout == torch.strided)
        if clean and any(at.layer == call.layer and record.trace[at].shape for at in broken):
            path, name = _name(model, broken[0].layer)
            message = f"{name} is the first layer to return NaN or infinity on a validation batch, in float32 too."
            return [
                Finding("error", "non-finite", path, message, "look for a division by zero, a log or a root there.")
            ]
    return []


def _divergence(model: nn.Module, state: ModelState, record: LayerRecord, at: Point, figures: str) -> Finding:
    path, name = _name(model, at.layer)
    unseen = [slot.path for slot in state.uncopied if slot.place != "global"]
    if record.draws_on_device:
        reason = f"{name} differs ({figures}), but the model draws random numbers on {state.device}"
        return unverified(path, reason, "turn sampling off in validation.", expected=True)
    if state.device != "cpu" and not unseen:
        message = (
            f"{name} computes differently on {state.device} than on the CPU: {figures}, in strict precision with the "
            "same state and inputs. The file and the loading are right."
        )
        fix = "look in that layer for a branch on the device, a custom kernel or a cast to half precision."
        return Finding("error", "device-divergence", path, message, fix)
    message = (
        f"{name} is the first layer whose output differs after a reload ({figures}), although its saved state and "
        "inputs are the same. The cause is unexplained."
    )
    fix = "look for what it reads from outside the model: a file, an environment variable, a closure, hash()."
    if unseen:
        fix = f"start with {format_names(unseen)}, which could not be copied for comparison."
    return Finding("error", "unexplained", path, message, fix)


def compare_layers(
    model: nn.Module,
    state: ModelState,
    record: LayerRecord,
    transplants: Sequence[Override],
    resolver: Callable[[nn.Module], Resolver],
) -> tuple[list[Finding], float | None]:
    """Return what diverges, and the worst layer's error. The transplants rule out the state as a cause."""
    if broken := _broken_output(model, record):
        return broken, None
    dtype = modules.strict_dtype(state.dtype)

    def run(dtype: torch.dtype = dtype, seed: int = 1, jitter: float = 0.0) -> Trace:
        with overridden(model, transplants):
            cpu = torch.device("cpu")
            return trace(model, record.calls, resolver, state.modes, dtype, device=cpu, seed=seed, jitter=jitter)[0]

    try:
        here = run()
    except Exception as error:
        return [unverified("forward", f"the recorded calls do not run on the CPU ({format_error(error)})")], None
    errors = _errors(record.trace, here)
    limits = dict.fromkeys(errors, THRESHOLD)
    for margin, wider, seed, jitter in _NOISE_RUNS:
        if all(error <= limits[at] for at, error in errors.items()):
            break
        with contextlib.suppress(Exception):  # many models cannot run in float64
            noise = _errors(here, run(wider or dtype, seed, jitter))
            limits |= {at: max(limits[at], margin * noise[at]) for at in limits if noise.get(at, math.inf) < math.inf}
    worst = max(errors.values(), default=None)
    if (first := next((at for at, error in errors.items() if error > limits[at]), None)) is None:
        return [], worst
    figures = f"relative error {errors[first]:.2g} against a limit of {limits[first]:.2g}"
    return [_divergence(model, state, record, first, figures)], worst
