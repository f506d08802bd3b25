"""Make the test vector of a reloaded model that has passed. This runs in the worker, and may change the model."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lightning_devguard.state import modules, tree
from lightning_devguard.vector import inputs
from lightning_devguard.vector import layers as layer_facts
from lightning_devguard.vector.calls import CallCollector, RealCall
from lightning_devguard.vector.format import MOST_PROBES, Layer, Probe, TestVector
from lightning_devguard.vector.limits import FLOAT32_NOISE, OUTPUT_LIMIT, WIDEST_LIMIT, output_limit
from lightning_devguard.vector.numbers import LAYER_WIDTH, sketch
from lightning_devguard.vector.trace import Trace, hooked, output_error, result_tensors, sketch_outputs, trace

# With these, a vector stays under 100 kB.
_MOST_LAYERS = 320
_MOST_NETWORKS_BESIDE_THE_MODEL = 4
# A `forward` that calls a network more often than this generates in a loop, and may take long.
_MOST_CALLS = 4
# Noise of this size in every layer must move an output beyond its limit. Otherwise the output proves nothing.
_LARGE_NOISE = 1e-2
_CLEAR_GAIN = 0.5
_USUAL_GAIN = 10.0
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


class _NoProbeError(Exception):
    """The text says why, in a clause about the module."""


def make_test_vector(model: nn.Module, collector: CallCollector) -> TestVector:
    """`collector` has watched a validation step of `model`. The vector has no probes if none proves anything."""
    model.eval()
    layers = modules.layers(model)
    calls = collector.calls
    gaps = _bypassed(layers, list(calls))
    # The whole model comes first, then the networks that its forward leaves out, then the others, each by size.
    by_size = sorted(calls, key=lambda path: -layer_facts.count_parameters(layers[path]))
    paths = sorted(by_size, key=lambda path: (bool(path), calls[path].is_in_forward))
    gaps |= dict.fromkeys(paths[MOST_PROBES:], f"a test vector covers at most {MOST_PROBES} networks")
    mismatches = _mismatches(layers, {path: calls[path] for path in paths[:MOST_PROBES]})
    if modules.float_dtype(model) in modules.HALF:
        model.float()
    probes: list[Probe] = []
    for path in paths[:MOST_PROBES]:
        if len(probes) > _MOST_NETWORKS_BESIDE_THE_MODEL and probes[0].path == "" and calls[path].is_in_forward:
            break
        try:
            probes.append(_probe(path, layers, calls[path].description, mismatches.get(path, "")))
        except _NoProbeError as error:
            gaps[path] = str(error)
    if "" not in calls and 0 < len(calls) < MOST_PROBES:
        with contextlib.suppress(_NoProbeError):
            probes.append(_probe_of_unused_forward(layers, calls))
    recorded = _choose_layers(layers, probes, collector.ran)
    probes = [_with_layers(probe, recorded) for probe in probes]
    return TestVector(probes, _describe_layers(model, recorded), gaps, layer_facts.library_versions(model))


def without_probes(model: nn.Module, reason: str) -> TestVector:
    """A vector that only says why it proves nothing."""
    return TestVector([], _describe_layers(model, [""]), {"": reason}, {})


def _probe_of_unused_forward(layers: Mapping[str, nn.Module], calls: Mapping[str, RealCall]) -> Probe:
    """A step may call the networks itself, and leave `forward` to serving. It often takes what the first one took."""
    first_path, first_call = next(iter(calls.items()))
    count = itertools.count(1)

    def stop_a_loop(path: str, output: Any) -> None:
        if next(count) > _MOST_CALLS * len(calls):
            raise _NoProbeError("it runs its networks in a loop")

    try:
        with hooked({path: layers[path] for path in calls}, stop_a_loop):
            trace(layers[""], first_call.description, {})
    except Exception as error:
        raise _NoProbeError(f"it does not run on the input of {first_path}") from error
    return _probe("", layers, first_call.description, "")


def _bypassed(layers: Mapping[str, nn.Module], called: list[str]) -> dict[str, str]:
    """The networks whose layers the step runs through another method than `forward`, as in `self.net.encode(x)`."""
    holders = {holder for path in called for holder in layer_facts.ancestors(path)}
    bypassed = [path for path in holders if path and path not in called and not isinstance(layers[path], _CONTAINERS)]
    return dict.fromkeys(sorted(bypassed), "validation runs its layers without calling its forward")


def _mismatches(layers: Mapping[str, nn.Module], calls: Mapping[str, RealCall]) -> dict[str, str]:
    """Why a module, as it was loaded, does not give the real sample the result that it gave inside the step.

    That it does is what ties the vector to training, since the check has held the step to the live model.
    """
    found = {}
    for path, call in calls.items():
        is_vouched_for = call.is_in_forward and "" not in found and not call.left_out  # by the whole model
        if not is_vouched_for and not _repeats(layers[path], call):
            found[path] = (
                f"it needs {call.left_out[0]}, for which there is no synthetic stand-in"
                if call.left_out
                else "called by itself, it gives another result than in validation, where a hook may prepare it"
            )
    return found


def _repeats(module: nn.Module, call: RealCall) -> bool:
    args, kwargs = call.arguments
    try:
        outputs = sketch_outputs(module(*args, **kwargs))
    except Exception:
        return False
    return not call.outputs or output_error(call.outputs, outputs) <= OUTPUT_LIMIT


def _probe(path: str, layers: Mapping[str, nn.Module], arguments: inputs.Description, mismatch: str) -> Probe:
    """A `mismatch` is the reason only if the module is not random, which would explain it better."""
    module = layers[path]
    inside = {name: layer for name, layer in layers.items() if name != path and modules.is_under(name, path)}
    if inputs.count_elements(arguments) > inputs.MOST_ELEMENTS:
        raise _NoProbeError("its input is too large")
    try:
        plain = trace(module, arguments, inside)
    except Exception as error:
        raise _NoProbeError(mismatch or f"it does not run on a synthetic input ({type(error).__name__})") from error
    _require_usable(plain)
    gain = _gain(module, arguments, plain)
    if mismatch:
        raise _NoProbeError(mismatch)
    return Probe(path, arguments, plain.outputs, plain.layer_outputs, gain)


def _gain(module: nn.Module, arguments: inputs.Description, plain: Trace) -> float:
    """By what factor rounding errors grow on their way to the outputs. Too much or too little proves nothing."""
    gain = _effect_of_noise(module, arguments, plain, FLOAT32_NOISE) / FLOAT32_NOISE
    if output_limit(gain) > WIDEST_LIMIT:
        raise _NoProbeError("it gives the same input another output at each call, or is very sensitive to rounding")
    # So small an effect may be nothing but the rounding of the output itself.
    if gain < _CLEAR_GAIN and _effect_of_noise(module, arguments, plain, _LARGE_NOISE) <= OUTPUT_LIMIT:
        raise _NoProbeError("its output for a synthetic input hardly depends on its layers")
    return float(f"{max(1.0, gain):.2g}")


def _require_usable(plain: Trace) -> None:
    if not plain.outputs:
        raise _NoProbeError("it returns no floating-point values for a synthetic input")
    if not all(output.sketch.is_finite for output in plain.outputs.values()):
        raise _NoProbeError("it returns NaN or infinity for a synthetic input")


def _effect_of_noise(module: nn.Module, arguments: inputs.Description, plain: Trace, size: float) -> float:
    """How far the outputs move if each layer with parameters is off by this relative `size`."""
    layers = {path: layer for path, layer in modules.layers(module).items() if list(layer.parameters(recurse=False))}
    generator = torch.Generator().manual_seed(0)
    disturbed = []

    def with_noise(tensor: Tensor) -> Tensor:
        noise = torch.randn(tensor.shape, generator=generator)
        return torch.addcmul(tensor, tensor, noise.to(tensor.dtype), value=size)

    def disturb(path: str, output: Any) -> Any:
        disturbed.append(path)
        if isinstance(output, Tensor):
            return with_noise(output) if output.is_floating_point() else output
        return tree.replace(output, [(tensor, with_noise(tensor)) for _, tensor in result_tensors(output)])

    try:
        with hooked(layers, disturb):
            effect = output_error(plain.outputs, trace(module, arguments, {}).outputs)
    except Exception as error:
        raise _NoProbeError(f"it does not run on a slightly changed input ({type(error).__name__})") from error
    # No hook sees a scripted layer, or one whose weights its parent uses directly.
    return effect if disturbed else max(effect, _USUAL_GAIN * size)


def _choose_layers(layers: Mapping[str, nn.Module], probes: list[Probe], ran: Iterable[str]) -> list[str]:
    """The paths to record, of the layers that the probes or the real step `ran`.

    Of a large model, layers that pass their input on are left out first, then the deepest.
    """
    needed = dict.fromkeys(
        ["", *(path for probe in probes for path in (probe.path, *layer_facts.ancestors(probe.path)))]
    )
    called = dict.fromkeys(path for probe in probes for path in probe.layer_outputs if path not in needed)
    ranked = sorted(called, key=lambda path: (isinstance(layers[path], (nn.Dropout, nn.Identity)), path.count(".")))
    ranked += [path for path in ran if path not in needed and path not in called]
    return [*needed, *ranked[:_MOST_LAYERS]]


def _with_layers(probe: Probe, recorded: list[str]) -> Probe:
    kept = set(recorded)
    outputs = {path: one for path, one in probe.layer_outputs.items() if path in kept and one.is_finite}
    return dataclasses.replace(probe, layer_outputs=outputs)


def _describe_layers(model: nn.Module, recorded: list[str]) -> dict[str, Layer]:
    layers = modules.layers(model)
    tensors = layer_facts.tensors_by_layer(model, set(recorded))
    return {
        path: Layer(
            kind=layer_facts.kind(layers[path]),
            parameters=layer_facts.count_parameters(layers[path]),
            weights=sketch(tensors[path], LAYER_WIDTH) if path in tensors else None,
        )
        for path in recorded
    }
