"""The user's own metrics, read in the middle of a validation without touching them."""

import copy
import numbers
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection

from lightning_devguard.compat.lightning import logged_by_validation_step
from lightning_devguard.parity.clone import temporary_clone
from lightning_devguard.parity.precision import seeded
from lightning_devguard.state import modules

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


@dataclass(frozen=True)
class MetricValue:
    """Two readings are of the same samples only if their `weight`, a count of samples or updates, is equal."""

    value: float
    weight: float


def _scalars(name: str, value: Any) -> Iterator[tuple[str, float]]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _scalars(f"{name}/{key}", item)
    elif isinstance(value, numbers.Real) or (isinstance(value, Tensor) and value.numel() == 1):
        yield name, float(value)


def _compute(metric: Metric) -> Any:
    """Compute on a copy, and on this process's samples alone: the other ranks are not here to sync with."""
    with temporary_clone(metric) as local, warnings.catch_warnings(), seeded(0, metric.device):
        for part in local.modules():
            if isinstance(part, Metric):
                part.distributed_available_fn = lambda: False
                part.dist_sync_fn = None
        warnings.simplefilter("ignore")
        return local.compute()  # type: ignore[operator]


def _metrics(module: nn.Module, path: str) -> Iterator[tuple[str, Metric, Metric]]:
    """Each outermost metric with the one that holds its state: in a collection, one member updates for its group."""
    if isinstance(module, MetricCollection):
        members = dict(module.named_children())
        leaders = {name: group[0] for group in module.compute_groups.values() for name in group}
        for name, member in members.items():
            yield modules.join(path, name), member, members.get(leaders.get(name, name), member)  # type: ignore[misc]
    elif isinstance(module, Metric):
        yield path, module, module
    else:
        for name, child in module.named_children():
            yield from _metrics(child, modules.join(path, name))


def update_counts(model: nn.Module) -> dict[str, int]:
    return {path: _updates(leader) for path, _, leader in _metrics(model, "")}


def _updates(metric: Metric) -> int:
    return max(part.update_count for part in metric.modules() if isinstance(part, Metric))


def read_metrics(trainer: "Trainer", counts_at_start: Mapping[str, int]) -> dict[str, MetricValue]:
    """What `validation_step` has logged so far, and the torchmetrics that it has updated."""
    logged = logged_by_validation_step(trainer)
    readings = {
        name: MetricValue(value, entry.weight)
        for entry in logged
        if isinstance(entry.value, Tensor)
        for name, value in _scalars(entry.name, entry.value)
    }
    for path, metric, leader in _metrics(trainer.lightning_module, ""):
        if _updates(leader) == counts_at_start.get(path, 0):
            continue
        names = [entry.name for entry in logged if entry.value is metric] or [modules.plain_name(path)]
        if leader is not metric:
            metric = copy.deepcopy(metric)
            vars(metric).update(leader.metric_state)
        try:
            value = _compute(metric)
        except Exception:  # many metrics are undefined on a few samples
            continue
        for name in names:
            for tag, number in _scalars(name, value):
                readings.setdefault(tag, MetricValue(number, _updates(leader)))
    return readings
