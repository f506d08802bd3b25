"""The user's own metrics in the middle of a validation. Torchmetrics are only copied here, and computed later."""

import contextlib
import numbers
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection

from lightning_devguard.compat.lightning import logged_by_steps
from lightning_devguard.parity.record.pickling import ModelReferences, Pickled, Resolver, TooLargeError, dumps
from lightning_devguard.state import modules

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


class MetricValue(NamedTuple):
    """Two values are of the same samples only if their `count`, of samples or of updates, is equal."""

    value: float
    count: float  # type: ignore[assignment]  # hides the tuple's method of that name


class MetricCopy(NamedTuple):
    """A torchmetric under its logged names, with the one that holds its state. None if that was too large to copy."""

    names: list[str]
    updates: int
    pickled: Pickled | None


def _scalars(name: str, value: Any) -> Iterator[tuple[str, float]]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _scalars(f"{name}/{key}", item)
    elif isinstance(value, numbers.Real) or (isinstance(value, Tensor) and value.numel() == 1):
        yield name, float(value)


def logged_values(trainer: "Trainer") -> dict[str, MetricValue]:
    """The running values of the numbers that the steps have logged so far."""
    logged = (entry for entry in logged_by_steps(trainer) if isinstance(entry.value, Tensor))
    return {name: MetricValue(value, one.count) for one in logged for name, value in _scalars(one.name, one.value)}


class _Watched(NamedTuple):
    """A metric, and its `leader`, which holds its state: in a collection, one member updates for its whole group."""

    path: str
    metric: Any
    leader: Any
    earlier_updates: int


def _updates(metric: Any) -> int:
    return max(part.update_count for part in metric.modules() if isinstance(part, Metric))


def _torchmetrics(model: nn.Module) -> Iterator[_Watched]:
    """Each metric that is not a part of another."""
    outer = None
    for path, module in modules.layers(model).items():
        if not modules.is_torchmetric(module) or (outer is not None and modules.is_under(path, outer)):
            continue
        outer = path
        if isinstance(module, MetricCollection):
            members = dict(module.named_children())
            leaders = {name: group[0] for group in module.compute_groups.values() for name in group}
            for name, member in members.items():
                leader = members.get(leaders.get(name, name), member)
                yield _Watched(modules.join(path, name), member, leader, _updates(leader))
        else:
            yield _Watched(path, module, module, _updates(module))


class MetricCopier:
    """Copies the torchmetrics that a validation has updated. Make it before that validation's first step."""

    def __init__(self, trainer: "Trainer", definitions: Sequence[Any]) -> None:
        self._trainer = trainer
        self._definitions = definitions
        self._metrics = list(_torchmetrics(trainer.lightning_module))

    def not_reset(self) -> list[tuple[str, Metric, int]]:
        """The path of each metric that the steps have added to earlier updates, itself, and the number of those."""
        return [(path, metric, first) for path, metric, leader, first in self._metrics if _updates(leader) > first > 0]

    def copy(self, limit: float) -> list[MetricCopy]:
        updated = [one for one in self._metrics if _updates(one.leader) != one.earlier_updates]
        if not updated:
            return []
        references = ModelReferences(self._trainer.lightning_module, self._definitions, with_layers=False)
        logged = logged_by_steps(self._trainer)
        copies = []
        for path, metric, leader, _ in updated:
            pickled = None
            with contextlib.suppress(TooLargeError):
                pickled = dumps((metric, leader), references, limit)
                limit -= pickled.nbytes
            names = [entry.name for entry in logged if entry.value is metric] or [path]
            copies.append(MetricCopy(names, _updates(leader), pickled))
        return copies


def computed_values(copies: Sequence[MetricCopy], resolve: Resolver) -> dict[str, MetricValue]:
    """Compute each copy, on its own process's samples alone."""
    values: dict[str, MetricValue] = {}
    for names, updates, pickled in copies:
        if pickled is None:
            continue
        with contextlib.suppress(Exception):  # many metrics are undefined on a few samples
            metric, leader = pickled.load(resolve)
            vars(metric).update(leader.metric_state)
            for part in (part for part in metric.modules() if isinstance(part, Metric)):
                part.distributed_available_fn = lambda: False
                part.dist_sync_fn = None
            result = metric.compute()
            values |= {tag: MetricValue(value, updates) for name in names for tag, value in _scalars(name, result)}
    return values
