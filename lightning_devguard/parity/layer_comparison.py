"""With the same state and inputs, in plain float32, does every layer return on the CPU what it did on its device?

The worker asks this of the reloaded model. The training process asks it of a CPU copy, before it stops a fit.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from lightning_devguard.findings import Finding, format_error
from lightning_devguard.parity.checks.layers import layer_errors, layer_findings, non_finite_output, not_compared
from lightning_devguard.parity.checks.limits import MARGIN, OUTPUT_LIMIT, UNCHANGED
from lightning_devguard.parity.record.eval_record import OutputCollector, OutputKey
from lightning_devguard.parity.record.layer_outputs import LayerOutputs, Outputs, run_layers
from lightning_devguard.parity.record.noise import ROUNDING_NOISE, OtherDraws, layer_noise
from lightning_devguard.parity.report import Skipped, unverified
from lightning_devguard.state import modules

_FLOAT64_MARGIN = 10
_NOISE_SEEDS = (1, 2, 3)

Errors = dict[OutputKey, float]
Run = Callable[..., OutputCollector]


def _without_seeded_draws(run: Run, here: Outputs, errors: Errors) -> Errors:
    """Leave out the outputs that depend on seeded noise. It repeats on the device, but is other noise on the CPU."""
    with OtherDraws(seed=1):
        moved = layer_errors(here, run().sketches())
    return {key: error for key, error in errors.items() if moved.get(key, math.inf) <= UNCHANGED}


def _limits(run: Run, here: Outputs, errors: Errors) -> Errors:
    """Each output's limit, raised by further runs for as long as an error is beyond it.

    The CPU's own rounding, against float64, sets the limit for a chaotic model. Noise sets it where rounding flips a
    discrete choice, as in a quantiser.
    """
    trials: list[tuple[float, dict[str, Any]]] = [(_FLOAT64_MARGIN, {"dtype": torch.float64})]
    trials += [(MARGIN, {"hook": functools.partial(_noise_hook, seed)}) for seed in _NOISE_SEEDS]
    limits = dict.fromkeys(errors, OUTPUT_LIMIT)
    for margin, options in trials:
        if all(error <= limits[key] for key, error in errors.items()):
            break
        with contextlib.suppress(Exception):  # many models cannot run in float64
            for key, moved in layer_errors(here, run(**options).sketches()).items():
                if key in limits and moved < math.inf:
                    limits[key] = max(limits[key], margin * moved)
    return limits


def _noise_hook(seed: int, paths: Any) -> Any:
    return layer_noise(ROUNDING_NOISE, seed)


def check_layers(
    model: nn.Module, live: LayerOutputs | Skipped, device: str, definitions: Sequence[Any]
) -> tuple[list[Finding], Errors]:
    """Return what diverges, and each output's error. `model` must have the state that the live one had."""
    if isinstance(live, Skipped):
        return [not_compared(live)], {}
    if non_finite := non_finite_output(model, live):
        return [non_finite], {}
    strict = modules.strict_dtype(modules.float_dtype(model))
    run = functools.partial(run_layers, model, live.calls, live.modes, definitions, dtype=strict)
    try:
        here = run().sketches()
    except Exception as error:
        return [unverified("forward", f"the model's layers raised {format_error(error)} on the CPU")], {}
    errors = layer_errors(live.outputs, here)
    if device != "cpu" and max(errors.values(), default=0.0) > OUTPUT_LIMIT:
        errors = _without_seeded_draws(run, here, errors)
    return layer_findings(model, live, errors, _limits(run, here, errors), device), errors
