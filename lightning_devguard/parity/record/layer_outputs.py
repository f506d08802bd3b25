"""Run recorded calls on a clone in strict precision, and sketch what every layer returns.

In the training process this happens only once training is over.
"""

import contextlib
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

from lightning_devguard.compat.stopping import requeue_deferred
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
        stack.enter_context(requeue_deferred())  # its file must not be among the writes that are dropped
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
        layers, paths, resolve = modules.layers(clone), modules.module_paths(clone), resolver(clone, definitions)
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
    if not any(call.cut for call in calls):
        return list(calls)
    if missing_room(model, dtype, copies=2, on=_CPU):  # the copy on the CPU, and the clone of it that runs
        return [call for call in calls if not call.cut]
    on_cpu, safe = cpu_copy(model), []
    for call in calls:
        with contextlib.suppress(Exception):
            if call.cut:
                with _HostOnly():
                    run(on_cpu, [call], device=_CPU)
            safe.append(call)
    return safe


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


def _run_twice(
    run: Callable[..., OutputCollector], calls: Sequence[Call], modes: Mapping[str, bool], device: torch.device
) -> LayerOutputs:
    rng = get_rng_state(device)
    first, second = run(calls), run(calls, seed=2).sketches()
    # Rounding may flip an index, so only floating-point outputs are compared.
    outputs = {key: sketch for key, sketch in first.sketches().items() if sketch.is_float}
    steady = {
        key: one for key, one in outputs.items() if key in second and distance(one, second[key]) < _REPEATS_WITHIN
    }
    sampled = list(dict.fromkeys(key.layer for key in outputs if key not in steady))
    return LayerOutputs(list(calls), modes, steady, sampled, first.left_out, draws=get_rng_state(device) != rng)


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
    run = functools.partial(run_any, model, device=device)
    try:
        with no_side_effects(device):
            safe = _without_unsafe_cuts(model, calls, run_any, dtype)
            found = _run_twice(run, safe, modes, device)
            if found.sampled and not found.outputs:
                # The noise comes first and reaches every output. A layer that is given the same inputs still compares.
                found = _run_twice(run, _leaf_calls(run, safe), modes, device)
    except Exception as error:
        if is_out_of_memory(error):
            reason = f"{device} ran out of memory for a float32 copy of the model"
            return Skipped(reason, expected=True, short_of_room=True)
        return Skipped(f"a float32 copy of the live model does not run ({format_error(error)})", expected=True)
    found.left_out.extend(call.layer for call in calls if call not in safe)
    return found
