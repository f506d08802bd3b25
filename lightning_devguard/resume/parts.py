"""The parts of a process's state that Lightning's checkpoint lacks, apart from attributes and the place in the data.

Each part can be captured and restored. A resume restores them in the order of `PARTS`, just before training goes on.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_devguard.compat import loops, results
from lightning_devguard.compat.events import Events
from lightning_devguard.compat.metrics import latest_metrics
from lightning_devguard.findings import Finding, dtype_name
from lightning_devguard.resume.owners import all_generators, named_callbacks
from lightning_devguard.state.gradients import PendingGradients, restore_gradients
from lightning_devguard.state.modules import is_torchmetric, layers
from lightning_devguard.state.objects import attributes_of
from lightning_devguard.state.tree import map_plain

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

GENERATORS = "generators"
_NOT_SAVED = "not saved"
# At an epoch's end a torchmetric is saved only if it is this small, as the best accuracy so far is.
_MOST_METRIC_ELEMENTS = 1_024


@dataclass(frozen=True)
class Capturing:
    trainer: "Trainer"
    gradients: PendingGradients


@dataclass(frozen=True)
class Restoring:
    """`saved` has one part's data from each saved process. `has_batches_left` is about the saved epoch."""

    trainer: "Trainer"
    events: Events
    saved: Sequence[Any]
    has_batches_left: bool

    @property
    def own(self) -> Any:
        return self.saved[self.trainer.global_rank % len(self.saved)]

    @property
    def same_processes(self) -> bool:
        return len(self.saved) == self.trainer.world_size

    def on_device(self, data: Any) -> Any:
        device = self.trainer.strategy.root_device
        return map_plain(lambda value: value.to(device) if isinstance(value, Tensor) else value, data)


@dataclass(frozen=True)
class Part:
    """`name` is its key in a checkpoint. A part that validation changes is also captured before each validation."""

    name: str
    description: str
    capture: Callable[[Capturing], Any]
    restore: Callable[[Restoring], Finding | None]
    validation_changes_it: bool


def _capture_latest_metrics(run: Capturing) -> dict[str, Any]:
    values = latest_metrics(run.trainer).items()
    scalars = {str(name): value for name, value in values if isinstance(value, Tensor) and value.ndim == 0}
    return {name: (value.item(), dtype_name(value.dtype)) for name, value in scalars.items()}


def _restore_latest_metrics(run: Restoring) -> None:
    for name, (value, dtype) in run.own.items():
        results.set_default_metric(run.trainer, name, torch.tensor(value, dtype=getattr(torch, dtype)))


def _torchmetrics(trainer: "Trainer") -> dict[str, Metric]:
    found = dict(layers(trainer.lightning_module))
    for owner, callback in named_callbacks(trainer).items():
        for name, value in attributes_of(callback).items():
            if is_torchmetric(value):
                found |= dict(value.named_modules(prefix=f"{owner}.{name}"))
    return {path: layer for path, layer in found.items() if is_torchmetric(layer) and isinstance(layer, Metric)}


def _copied(value: Any) -> Any:
    """A list of a torchmetric's only grows, so the tensors in it need no copy."""
    if isinstance(value, Tensor):
        return value.detach().clone()
    return list(value) if type(value) is list else value


def _is_small(state: Mapping[str, Any]) -> bool:
    tensors = [value for value in state.values() if isinstance(value, Tensor)]
    has_lists = any(isinstance(value, list) for value in state.values())
    return not has_lists and sum(tensor.numel() for tensor in tensors) <= _MOST_METRIC_ELEMENTS


def _capture_torchmetrics(run: Capturing) -> dict[str, Any]:
    in_use = {path: metric for path, metric in _torchmetrics(run.trainer).items() if metric.update_count}
    states = {path: results.metric_state(metric) for path, metric in in_use.items()}
    if not loops.inside_epoch(run.trainer):
        states = {path: state for path, state in states.items() if _is_small(state)}
    return {path: {name: _copied(value) for name, value in state.items()} for path, state in states.items()}


def _goes_on_counting(run: Restoring) -> bool:
    """Another number of processes would count a share of the batches twice, or not at all.

    If the epoch has no batch left, its end hooks still need something to read.
    """
    return run.same_processes or (loops.inside_epoch(run.trainer) and not run.has_batches_left)


def _restore_torchmetrics(run: Restoring) -> None:
    if not _goes_on_counting(run):
        return
    for path, metric in _torchmetrics(run.trainer).items():
        state = run.own.get(path, {})
        if state.keys() == results.metric_state(metric).keys():
            for name, value in run.on_device(state).items():
                setattr(metric, name, value)


def _capture_logged(run: Capturing) -> dict[str, Any]:
    if not loops.inside_epoch(run.trainer):
        return {}
    return map_plain(_copied, results.logged_in_epoch(run.trainer))


def _restore_logged(run: Restoring) -> None:
    if loops.inside_epoch(run.trainer) and _goes_on_counting(run):
        results.restore_logged(run.trainer, run.events, run.on_device(run.own))


def _capture_gradients(run: Capturing) -> Any:
    if not run.gradients.exist():
        return []
    return run.gradients.copy() if run.gradients.can_be_saved() else _NOT_SAVED


def _restore_gradients(run: Restoring) -> Finding | None:
    if any(isinstance(one, str) for one in run.saved):
        message = (
            "The saved run was accumulating gradients that were sharded or too large to save. The next optimizer step "
            "lacks the batches before the save."
        )
        return Finding("warning", "gradients-lost", "optimizers", message)
    restore_gradients(run.trainer.optimizers, [run.own] if run.same_processes else run.saved)
    return None


def _restore_generators(run: Restoring) -> None:
    """With more processes than were saved, the user's own seeding decides each one's random state."""
    if len(run.saved) >= run.trainer.world_size:
        all_generators(run.trainer).restore(run.own)


# The generators come last, since restoring anything else may draw numbers.
PARTS = (
    Part("latest_metrics", "callback_metrics", _capture_latest_metrics, _restore_latest_metrics, True),
    Part("torchmetrics", "the torchmetrics", _capture_torchmetrics, _restore_torchmetrics, True),
    Part("logged", "the logged metrics", _capture_logged, _restore_logged, False),
    Part("gradients", "the accumulated gradients", _capture_gradients, _restore_gradients, False),
    Part(GENERATORS, "the random state", lambda run: all_generators(run.trainer).states(), _restore_generators, True),
)
