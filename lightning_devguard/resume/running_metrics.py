"""The running values of an epoch's metrics: what `self.log` has summed up so far, and the torchmetrics in use."""

import contextlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torchmetrics import Metric

from lightning_devguard.compat import results
from lightning_devguard.resume.rng_state import attributes_of, named_callbacks
from lightning_devguard.state.modules import is_torchmetric, layers
from lightning_devguard.state.tree import map_plain

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


def _metrics(trainer: "Trainer") -> dict[str, Metric]:
    found = dict(layers(trainer.lightning_module))
    for owner, callback in named_callbacks(trainer).items():
        for name, value in attributes_of(callback).items():
            if is_torchmetric(value):
                found |= dict(value.named_modules(prefix=f"{owner}.{name}"))
    return {path: layer for path, layer in found.items() if is_torchmetric(layer) and isinstance(layer, Metric)}


def copy_torchmetrics(trainer: "Trainer") -> dict[str, dict[str, Any]]:
    """The states of those that are in use, still on their device. A list only grows, so its tensors are not copied."""
    return {
        path: {
            name: value.detach().clone() if isinstance(value, Tensor) else value[:] if type(value) is list else value
            for name, value in results.metric_state(metric).items()
        }
        for path, metric in _metrics(trainer).items()
        if metric.update_count
    }


def capture_metrics(trainer: "Trainer", torchmetrics: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Plain data on the CPU. `torchmetrics` comes from `copy_torchmetrics`."""
    live = {"logged": results.logged_in_epoch(trainer), "torchmetrics": torchmetrics}
    return map_plain(lambda value: value.detach().to("cpu", copy=True) if isinstance(value, Tensor) else value, live)


def restore_metrics(trainer: "Trainer", saved: Mapping[str, Any]) -> contextlib.ExitStack:
    device = trainer.strategy.root_device
    saved = map_plain(lambda value: value.to(device) if isinstance(value, Tensor) else value, saved)
    for path, metric in _metrics(trainer).items():
        state = saved["torchmetrics"].get(path, {})
        if state.keys() == results.metric_state(metric).keys():
            for name, value in state.items():
                setattr(metric, name, value)
    return results.restore_logged(trainer, saved["logged"])
