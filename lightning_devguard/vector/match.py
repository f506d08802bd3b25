"""Find out which part of the recorded model a given model is: the whole, or a bare network from inside it."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from torch import nn

from lightning_devguard.state import modules
from lightning_devguard.vector.format import Probe, TestVector
from lightning_devguard.vector.layers import ancestors, count_parameters

# A model with less than this share of a part's layer names is that part only if it has as many parameters.
_LEAST_SHARE = 0.5


@dataclass(frozen=True)
class Subject:
    """A probe, and the module that is to answer it, which lies at `path` in the given model."""

    probe: Probe
    module: nn.Module
    path: str

    def own_name(self, recorded_path: str) -> str:
        """What the given model calls a layer inside the probed module."""
        return modules.join(self.path, relative(recorded_path, self.probe.path))


class _Given(NamedTuple):
    names: Collection[str]
    parameters: int
    class_name: str


class _Likeness(NamedTuple):
    """The fields are in the order of their weight."""

    share_of_names: float
    is_same_size: bool
    is_same_class: bool


def relative(path: str, parent: str) -> str:
    return path.removeprefix(parent).removeprefix(".") if parent else path


def matching_parts(model: nn.Module, vector: TestVector) -> list[str]:
    """The paths of the recorded parts that `model` resembles most: by layer names, then by size, then by class.

    There are several if they are alike, as a student and its teacher are.
    """
    given = _Given(modules.layers(model).keys(), count_parameters(model), type(modules.unwrap_module(model)).__name__)
    parts = dict.fromkeys(part for probe in vector.probes for part in (probe.path, *ancestors(probe.path)))
    likeness = {part: _likeness(given, vector, part) for part in parts if part in vector.layers}
    best = max(likeness.values())
    if not best.share_of_names and not best.is_same_size:
        return []
    return sorted(part for part, value in likeness.items() if value == best)


def _likeness(given: _Given, vector: TestVector, part: str) -> _Likeness:
    inside = [relative(path, part) for path in vector.layers if path != part and modules.is_under(path, part)]
    share = sum(name in given.names for name in inside) / max(1, len(inside))
    recorded = vector.layers[part]
    return _Likeness(
        share_of_names=share if share >= _LEAST_SHARE else 0.0,
        is_same_size=recorded.parameters == given.parameters,
        is_same_class=recorded.kind.partition("(")[0] == given.class_name,
    )


def outermost_probes(vector: TestVector, part: str) -> list[Probe]:
    """The probes that cover `part`, without those that another of them includes."""
    inside = [probe for probe in vector.probes if modules.is_under(probe.path, part)]
    return [probe for probe in inside if not any(runs(other, probe.path) for other in inside)]


def runs(probe: Probe, path: str) -> bool:
    """Whether the probe calls the network at `path`, or any of its layers, as a part of a larger one."""
    is_inside = probe.path in ancestors(path)
    return is_inside and any(modules.is_under(layer, path) for layer in probe.layer_outputs)


def find_subject(layers: Mapping[str, nn.Module], vector: TestVector, part: str, probe: Probe) -> Subject | None:
    """The module among the given model's `layers` that `probe` is for. One that was renamed is known by its size."""
    path = relative(probe.path, part)
    if path in layers:
        return Subject(probe, layers[path], path)
    parameters = vector.layers[probe.path].parameters
    taken = {relative(other, part) for other in vector.layers}
    alike = [name for name, layer in layers.items() if name not in taken and count_parameters(layer) == parameters]
    outermost = [name for name in alike if set(alike).isdisjoint(ancestors(name))]
    return Subject(probe, layers[outermost[0]], outermost[0]) if len(outermost) == 1 else None
