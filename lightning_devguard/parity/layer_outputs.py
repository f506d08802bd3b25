"""Replay recorded calls in strict precision, and keep a sketch of what every layer returns."""

import contextlib
import functools
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode  # documented, but it has no public home

from lightning_devguard.parity.clone import temporary_clone
from lightning_devguard.parity.intercept import Proceed, every_call
from lightning_devguard.parity.precision import device_random_state, seeded, strict_precision
from lightning_devguard.parity.predictions import MOST_CALLS
from lightning_devguard.parity.serialization import Pickled, pack
from lightning_devguard.parity.state_copies import Resolver
from lightning_devguard.parity.writes import redirect_writes
from lightning_devguard.state import modules
from lightning_devguard.state.shared_variables import shared_generators
from lightning_devguard.state.sketches import Sketch, distance, sketches

_ROWS = 8
_RUNS_PER_LAYER = 4


@dataclass(frozen=True)
class Call:
    """One outermost call: the layer's path, its `(args, kwargs)`, and how many leading rows of them to replay."""

    layer: str
    inputs: Pickled
    rows: int | None = None


class Point(NamedTuple):
    """One tensor that one run of one layer returned."""

    call: int
    layer: str
    run: int
    output: str


Trace = dict[Point, Sketch]


@dataclass(frozen=True)
class LayerRecord:
    """What the live model's layers return, in the order in which they finish, without those that sample."""

    calls: list[Call]
    trace: Trace
    sampled: list[str]
    draws_on_device: bool


class _NoCollectives(TorchDispatchMode):
    """Only one rank runs a twin, so a collective in `forward` would wait for the others for ever."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace:
            raise RuntimeError("its forward talks to other processes")
        return func(*args, **(kwargs or {}))


def trace(
    model: nn.Module,
    calls: Sequence[Call],
    resolver: Callable[[nn.Module], Resolver],
    modes: dict[str, bool],
    dtype: torch.dtype,
    *,
    device: torch.device,
    seed: int = 1,
    jitter: float = 0.0,
    prepare: Callable[[nn.Module], None] | None = None,
    leaf_calls: list[Call] | None = None,
) -> tuple[Trace, bool]:
    """Run `calls` on a twin of `model`. Return the trace, and whether the device's random stream was used.

    `jitter` adds that much relative noise to each layer's output, to show how far rounding alone can carry.
    `leaf_calls` is filled with the first calls to layers that have parameters and no children.
    """
    found: Trace = {}
    runs: Counter[tuple[int, str]] = Counter()
    noise = torch.Generator().manual_seed(seed)

    def watch(module: nn.Module, real: Proceed, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (path := paths.get(id(module))) is None:
            return real(module, *args, **kwargs)
        if leaf_calls is not None and len(leaf_calls) < MOST_CALLS and _is_weighted_leaf(module):
            leaf_calls.append(Call(path, pack((args, kwargs))))
        output = real(layers[path], *args, **kwargs)  # a global name may still lead to the original layer
        if jitter and isinstance(output, Tensor) and output.is_floating_point():
            output = output * (1 + jitter * torch.randn(output.shape, generator=noise)).to(output.dtype)
        if (run := runs[index, path]) < _RUNS_PER_LAYER:
            found.update({Point(index, path, run, name): one for name, one in sketches(output).items()})
        runs[index, path] += 1
        return output

    with contextlib.ExitStack() as stack:
        copy = stack.enter_context(temporary_clone(model, dtype, seed))
        modules.set_modes(copy, modes)
        if prepare is not None:
            prepare(copy)
        layers = modules.layers(copy)
        paths = {id(layer): path for path, layer in [*modules.layers(model).items(), *layers.items()]}
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        stack.enter_context(redirect_writes())
        stack.enter_context(seeded(seed, device, shared_generators(model)))
        stack.enter_context(strict_precision(device, dtype))
        stack.enter_context(every_call(watch))
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            stack.enter_context(_NoCollectives())
        before = device_random_state(device)
        for index, call in enumerate(calls):  # noqa: B007
            args, kwargs = call.inputs.open(resolver(copy), _cut_and_widen(call.rows, dtype), device)
            layers[call.layer](*args, **kwargs)
        return found, device_random_state(device) != before


def _is_weighted_leaf(module: nn.Module) -> bool:
    return not list(module.children()) and bool(list(module.parameters()))


def _cut_and_widen(rows: int | None, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    return lambda tensor: modules.widen(tensor[:rows] if tensor.dim() and rows else tensor, dtype)


def _can_cut(call: Call, large_model: bool) -> bool:
    """Both sides get the same rows, so any cut that runs is fair. But an index past it would kill a GPU context."""
    batched = [tensor for tensor in call.inputs.tensors if tensor.dim()]
    alike = (
        len({(len(t), t.is_floating_point(), t.layout) for t in batched}) == 1 and batched[0].layout == torch.strided
    )
    return alike and (large_model or call.inputs.nbytes > 1 << 20)


def record_layers(
    model: nn.Module,
    calls: Sequence[Call],
    resolver: Callable[[nn.Module], Resolver],
    modes: dict[str, bool],
    device: torch.device,
    prepare: Callable[[nn.Module], None] | None = None,
) -> LayerRecord:
    """Trace the live model twice, under two seeds, to tell which layers sample."""
    dtype = modules.strict_dtype(modules.float_dtype(model))

    run = functools.partial(trace, model, resolver=resolver, modes=modes, dtype=dtype, device=device, prepare=prepare)

    large = sum(tensor.numel() for tensor in modules.saved_tensors(model).values()) > 1_000_000
    chosen = [replace(call, rows=_ROWS) if _can_cut(call, large) else call for call in calls]
    try:
        first, draws = run(chosen)
    except Exception:
        if not any(call.rows for call in chosen):
            raise
        chosen = list(calls)
        first, draws = run(chosen)
    steady = _steady(first, run(chosen, seed=2)[0])
    sampled = list(dict.fromkeys(at.layer for at in first if at not in steady))
    if sampled and not steady:
        # The noise comes first, and reaches every output. But a layer that is given the same inputs can be compared.
        run(chosen, leaf_calls=(leaves := list[Call]()))
        first, draws = run(leaves)
        chosen, steady = leaves, _steady(first, run(leaves, seed=2)[0])
        sampled = [layer for layer in sampled if layer not in {at.layer for at in steady}]
    return LayerRecord(chosen, steady, sampled, draws)


def _steady(first: Trace, second: Trace) -> Trace:
    # Atomic adds on a GPU make two runs differ by rounding, which is no sampling.
    return {at: one for at, one in first.items() if at in second and distance(one, second[at]) < 1e-5}
