"""Run recorded calls on a clone in strict precision, and sketch what every layer returns.

In the training process this happens only once training is over.
"""

import contextlib
import dataclasses
import functools
import io
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_devguard.compat.stopping import handlers_deferred
from lightning_devguard.compat.torch import holds_no_values, no_collectives
from lightning_devguard.findings import format_error
from lightning_devguard.parity.record.clone import temporary_clone
from lightning_devguard.parity.record.dropped_writes import redirect_writes
from lightning_devguard.parity.record.eval_record import OutputCollector, OutputKey
from lightning_devguard.parity.record.intercept import Arguments, OutputHook, every_output
from lightning_devguard.parity.record.memory import is_out_of_memory, missing_room
from lightning_devguard.parity.record.pickling import Pickled, TooLargeError, dumps, resolver
from lightning_devguard.parity.record.precision import strict_precision
from lightning_devguard.parity.report import Skipped
from lightning_devguard.state import modules
from lightning_devguard.state.rng import fork_rng, get_rng_state
from lightning_devguard.state.sketches import Sketch, distance

CALL_BYTES = 4 << 20
_MOST_LEAF_CALLS = 16
# Calls whose layers return more elements than this in all are cut to fewer rows. It bounds the CPU's time and memory.
_MOST_ELEMENTS = 1 << 27
# Atomic adds on a GPU make two runs differ by rounding, which is no sampling.
_REPEATS_WITHIN = 1e-5
_CPU = torch.device("cpu")

Outputs = dict[OutputKey, Sketch]


@dataclass(frozen=True)
class Call:
    """One outermost call: the layer's path, its `(args, kwargs)`, and whether those were cut to their first rows."""

    layer: str
    inputs: Pickled
    cut: bool = False


@dataclass(frozen=True)
class LayerOutputs:
    """What the live model's layers return, in the order in which they finish.

    Attributes:
        sampled: The layers whose output does not repeat. They are not among the `outputs`.
        left_out: The layers whose inputs or outputs did not fit in the budget.
    """

    calls: list[Call]
    modes: Mapping[str, bool]
    outputs: Outputs
    sampled: list[str]
    left_out: list[str]
    draws: bool


@contextlib.contextmanager
def no_side_effects(device: torch.device) -> Iterator[None]:
    """Keep code that runs a second time from writing files or log lines, printing, and using up random numbers."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(handlers_deferred())  # its file must not be among the writes that are dropped
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable()
        with (
            redirect_writes(),
            contextlib.redirect_stdout(io.StringIO()),
            fork_rng(device, watch_s=0.1),
            no_collectives(),
        ):
            yield


def run_layers(
    model: nn.Module,
    calls: Sequence[Call],
    modes: Mapping[str, bool],
    definitions: Sequence[Any],
    dtype: torch.dtype,
    *,
    device: torch.device = _CPU,
    seed: int = 1,
    weights: Mapping[str, Tensor] | None = None,
    hook: Callable[[Mapping[int, str]], OutputHook] | None = None,
) -> OutputCollector:
    """Run `calls` on a clone of `model`, with `weights` in place of its own. `hook` is made from the clone's paths."""
    collector = OutputCollector()

    def collect(module: nn.Module, arguments: Arguments, output: Any, is_leaf: bool) -> None:
        if id(module) in paths and not holds_no_values():
            collector.add(paths[id(module)], output)

    with temporary_clone(model, dtype, seed) as clone, strict_precision(device, dtype):
        modules.set_modes(clone, modes)
        layers = modules.layers(clone)
        paths = modules.module_paths(clone)
        resolve = resolver(clone, definitions)
        for key, tensor in modules.stored_tensors(clone).items():
            if weights is not None and key in weights and weights[key].shape == tensor.shape:
                tensor.copy_(weights[key])
        with every_output(hook(paths)) if hook else contextlib.nullcontext(), every_output(collect):
            for call in calls:
                args, kwargs = call.inputs.load(resolve, functools.partial(modules.upcast, dtype=dtype), device)
                layers[call.layer](*args, **kwargs)
    return collector


def cpu_copy(model: nn.Module) -> nn.Module:
    """A copy of `model` with every tensor on the CPU, in float32 at least."""
    with temporary_clone(model) as clone:
        return dumps(clone).load(convert=modules.upcast)


class _HostOnly(TorchFunctionMode):
    """Stops code that moves its tensors to a device of its own choosing, such as with `.cuda()`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        results = result if isinstance(result, (tuple, list)) else (result,)
        if any(isinstance(one, Tensor) and not (one.is_cpu or one.is_meta) for one in results):
            raise RuntimeError("it left the CPU")
        return result


def _without_unsafe_cuts(
    model: nn.Module, calls: Sequence[Call], run: Callable[..., Any], dtype: torch.dtype
) -> list[Call]:
    """A cut call is tried on the CPU first: on a GPU, an index past the cut would destroy the process's context."""
    has_cuts = any(call.cut for call in calls)
    if not has_cuts or missing_room(model, dtype, copies=2, on=_CPU):  # a copy on the CPU, and its clone that runs
        return [call for call in calls if not call.cut]
    on_cpu = cpu_copy(model)
    safe = []
    for call in calls:
        with contextlib.suppress(Exception):
            if call.cut:
                with _HostOnly():
                    run(on_cpu, [call], device=_CPU)
            safe.append(call)
    return safe


def _cut(call: Call, share: float) -> Call:
    """The call with this share of its rows, if its tensors agree on their number. Both sides get the same rows."""
    tensors = call.inputs.tensors
    lengths = {len(tensor) for tensor in tensors if tensor.dim()}
    if len(lengths) != 1 or any(tensor.layout is not torch.strided for tensor in tensors):
        return call
    rows = max(1, int(share * lengths.pop()))
    leading = [tensor[:rows].clone() if tensor.dim() else tensor for tensor in tensors]
    return Call(call.layer, dataclasses.replace(call.inputs, tensors=leading), cut=True)


def _lighter(
    model: nn.Module, calls: Sequence[Call], elements: int, run: Callable[..., Any], dtype: torch.dtype
) -> list[Call]:
    """The calls with fewer rows. One that does not run so stays whole."""
    cuts = [_cut(call, _MOST_ELEMENTS / elements) for call in calls]
    safe = _without_unsafe_cuts(model, cuts, run, dtype)
    return [cut if cut in safe else call for call, cut in zip(calls, cuts, strict=True)]


def _leaf_calls(run: Callable[..., Any], calls: Sequence[Call]) -> list[Call]:
    """The first calls that `calls` lead to of layers with parameters and no inner calls."""
    found: list[Call] = []

    def hook(paths: Mapping[int, str]) -> OutputHook:
        def keep(module: nn.Module, arguments: Arguments, output: Any, is_leaf: bool) -> None:
            if is_leaf and id(module) in paths and list(module.parameters()) and len(found) < _MOST_LEAF_CALLS:
                with contextlib.suppress(TooLargeError):
                    found.append(Call(paths[id(module)], dumps(arguments, limit=CALL_BYTES / _MOST_LEAF_CALLS)))

        return keep

    run(calls, hook=hook)
    return found


def _steady_outputs(
    first: OutputCollector, second: OutputCollector, calls: Sequence[Call], modes: Mapping[str, bool]
) -> LayerOutputs:
    """What repeats in two runs. Rounding may flip an index, so only floating-point outputs are kept."""
    outputs = {key: sketch for key, sketch in first.sketches().items() if sketch.is_float}
    again = second.sketches()
    steady = {key: one for key, one in outputs.items() if key in again and distance(one, again[key]) < _REPEATS_WITHIN}
    sampled = list(dict.fromkeys(key.layer for key in outputs if key not in steady))
    return LayerOutputs(list(calls), modes, steady, sampled, first.left_out, draws=False)


def _record(
    model: nn.Module,
    calls: Sequence[Call],
    modes: Mapping[str, bool],
    device: torch.device,
    run_any: Callable[..., OutputCollector],
    dtype: torch.dtype,
) -> LayerOutputs:
    run = functools.partial(run_any, model, device=device)
    safe = _without_unsafe_cuts(model, calls, run_any, dtype)
    unsafe = [call.layer for call in calls if call not in safe]
    rng = get_rng_state(device)
    first = run(safe)
    elements = sum(sketch.count for sketch in first.sketches().values())
    if elements > _MOST_ELEMENTS:
        safe = _lighter(model, safe, elements, run_any, dtype)
        first = run(safe)
    found = _steady_outputs(first, run(safe, seed=2), safe, modes)
    if found.sampled and not found.outputs:
        # The noise comes first and reaches every output. A layer that is given the same inputs still compares.
        leaves = _leaf_calls(run, safe)
        rng = get_rng_state(device)
        found = _steady_outputs(run(leaves), run(leaves, seed=2), leaves, modes)
    return dataclasses.replace(found, left_out=[*found.left_out, *unsafe], draws=get_rng_state(device) != rng)


def record_layers(
    model: nn.Module,
    calls: Sequence[Call],
    modes: Mapping[str, bool],
    device: torch.device,
    definitions: Sequence[Any] = (),
    weights: Mapping[str, Tensor] | None = None,
) -> LayerOutputs | Skipped:
    """Run the calls twice on `device`, which tells the layers that sample. `model` is left as it was."""
    dtype = modules.strict_dtype(modules.float_dtype(model))
    if reason := missing_room(model, dtype):
        return Skipped(reason, expected=True, short_of_room=True)
    run_any = functools.partial(run_layers, modes=modes, definitions=definitions, dtype=dtype, weights=weights)
    try:
        with no_side_effects(device):
            return _record(model, calls, modes, device, run_any, dtype)
    except Exception as error:
        if is_out_of_memory(error):
            reason = f"{device} ran out of memory for a float32 copy of the model"
            return Skipped(reason, expected=True, short_of_room=True)
        return Skipped(f"a float32 copy of the live model raised {format_error(error)}", expected=True)
