"""Call a module, and sketch what it and its layers return."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lightning_devguard.findings import subscript
from lightning_devguard.state import modules, tree
from lightning_devguard.vector import inputs
from lightning_devguard.vector.format import Output
from lightning_devguard.vector.numbers import LAYER_WIDTH, OUTPUT_WIDTH, Sketch, distance, sketch

_MOST_OUTPUTS = 8


@dataclass(frozen=True)
class Trace:
    """`layer_outputs` has the first tensor of each layer's first call, in the order in which the layers finished."""

    outputs: dict[str, Output]
    layer_outputs: dict[str, Sketch]


def _in_containers(value: Any, place: str) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield place, value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _in_containers(item, place + subscript(key))
    elif isinstance(value, (list, tuple)):
        for index, item in enumerate(value):
            yield from _in_containers(item, f"{place}[{index}]")
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        for field in dataclasses.fields(value):
            yield from _in_containers(getattr(value, field.name, None), place + subscript(field.name))


def result_tensors(value: Any) -> list[tuple[str, Tensor]]:
    """The tensors of measurements in a returned value, with their places. Rounding may flip an integer.

    Other objects than containers are searched only if nothing else was returned, as with a distribution. Beside a
    tensor they are bookkeeping, such as a cache, whose insides change with each release of a library.
    """
    found = list(_in_containers(value, "")) or tree.tensors(value, "", budget=200)
    return [
        (place, tensor)
        for place, tensor in found
        if (tensor.is_floating_point() or tensor.is_complex()) and tensor.layout is torch.strided
        if not tensor.is_nested and tensor.numel()
    ]


def sketch_outputs(value: Any) -> dict[str, Output]:
    tensors = result_tensors(value)[:_MOST_OUTPUTS]
    return {place: Output(tuple(tensor.shape), sketch([tensor], OUTPUT_WIDTH)) for place, tensor in tensors}


@contextlib.contextmanager
def hooked(layers: Mapping[str, nn.Module], hook: Callable[[str, Any], Any]) -> Iterator[None]:
    """Call `hook(path, output)` after each call of these layers. A scripted layer takes no hooks."""

    def call(path: str, layer: nn.Module, args: Any, output: Any) -> Any:
        return hook(path, output)

    with contextlib.ExitStack() as stack:
        for path, layer in layers.items():
            if not isinstance(layer, torch.jit.ScriptModule):
                stack.enter_context(layer.register_forward_hook(functools.partial(call, path)))
        yield


def trace(module: nn.Module, arguments: inputs.Description, layers: Mapping[str, nn.Module]) -> Trace:
    """Call `module` with synthetic arguments, on its device and in its dtype, and watch these `layers`."""
    device = next((parameter.device for parameter in module.parameters()), torch.device("cpu"))
    args, kwargs = inputs.build(arguments, device, modules.float_dtype(module))
    layer_outputs: dict[str, Sketch] = {}

    def keep(path: str, output: Any) -> None:
        if path not in layer_outputs and (tensors := result_tensors(output)):
            layer_outputs[path] = sketch([tensors[0][1]], LAYER_WIDTH)

    with hooked(layers, keep):
        returned = module(*args, **kwargs)
    return Trace(sketch_outputs(returned), layer_outputs)


def output_error(recorded: Mapping[str, Output], now: Mapping[str, Output]) -> float:
    """The largest relative error of a recorded output.

    An output may have moved, as from a tuple into a dict, and is then known by its shape. A model may also stop
    returning a by-product, such as its hidden states, but not its first output that is more than one number.
    """
    main = next((place for place, output in recorded.items() if output.shape), next(iter(recorded)))
    moved = [output for place, output in now.items() if place not in recorded]
    errors = []
    for place, output in recorded.items():
        if place in now:
            errors.append(_closest(output, [now[place]]))
        elif place == main or any(other.shape == output.shape for other in moved):
            errors.append(_closest(output, moved))
    return max(errors)


def _closest(output: Output, candidates: list[Output]) -> float:
    alike = [one for one in candidates if one.shape == output.shape]
    return min((distance(output.sketch, one.sketch) for one in alike), default=math.inf)
