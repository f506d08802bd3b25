"""The private names behind the running values of logged metrics. `tests/resume/test_inside_epoch.py` exercises them."""

import contextlib
import importlib
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch
from torchmetrics import Metric

from lightning_devguard.compat.events import Event, Events
from lightning_devguard.compat.lightning import lightning_package

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_OPTIONS = ("fx", "name", "prog_bar", "logger", "on_step", "on_epoch", "metric_attribute")
_VALUES = ("value", "cumulated_batch_size", "_forward_cache")


def _result_module(lightning: ModuleType) -> Any:
    return importlib.import_module(f"{lightning.__name__}.trainer.connectors.logger_connector.result")


def never_move_logged_values(lightning: ModuleType) -> None:
    """For a process that has only the CPU. The search for tensors to move is most of what a `self.log` costs."""
    _result_module(lightning)._ResultMetric.to = lambda result, *args, **kwargs: result


def metric_state(metric: Metric) -> dict[str, Any]:
    """A torchmetric's live states and its count of updates, by attribute. Its `state_dict` is empty by default."""
    return {**metric.metric_state, "_update_count": metric.update_count}


def logged_in_epoch(trainer: "Trainer") -> dict[str, dict[str, Any]]:
    """What each training hook has logged in this epoch: its options and its live running values, not yet synced."""
    found = {}
    for key, result in trainer.fit_loop.epoch_loop._results.items():
        if not result.has_reset:
            meta = result.meta
            found[key] = {
                "options": {name: getattr(meta, name) for name in _OPTIONS} | {"reduce_fx": meta.reduce_fx.__name__},
                "sync": {"_should": bool(meta.sync.should), "rank_zero_only": meta.sync.rank_zero_only},
                "values": {
                    name: getattr(result, name) for name in _VALUES if result.is_tensor and name in vars(result)
                },
            }
    return found


def _set_values(result: Any, values: Mapping[str, Any]) -> None:
    vars(result).update(values, _update_count=1)


def restore_logged(trainer: "Trainer", events: Events, logged: Mapping[str, Mapping[str, Any]]) -> None:
    """Put back what `logged_in_epoch` gave, so that the epoch's end reduces over all of its batches.

    Lightning raises if a name is logged with other options than before, and the user's code may have changed. So each
    entry is made anew by its first `self.log`, and then gets the saved values.
    """
    module = _result_module(lightning_package(trainer))
    results: Any = trainer.fit_loop.epoch_loop._results
    metrics = dict(trainer.lightning_module.named_modules())
    waiting = {}
    patches = contextlib.ExitStack()
    for key, saved in logged.items():
        meta = module._Metadata(**saved["options"])
        meta.sync = module._Sync(trainer.strategy.reduce, **saved["sync"])
        if saved["values"] or meta.metric_attribute in metrics:
            results[key] = waiting[key] = module._ResultMetric(meta, is_tensor=bool(saved["values"]))
            _set_values(results[key], saved["values"] or {"value": metrics[meta.metric_attribute]})
    # Otherwise the next batch counts as the epoch's first, whose `self.log` starts from zero.
    trainer._logger_connector._first_loop_iter = False

    @torch.compiler.disable
    def log(own: Callable[..., None], fx: str, name: str, *args: Any, **kwargs: Any) -> None:
        if f"{fx}.{name}" in waiting:
            del results[f"{fx}.{name}"]
        own(fx, name, *args, **kwargs)

    @torch.compiler.disable
    def update(own: Callable[..., None], key: str, value: Any, *args: Any, **kwargs: Any) -> None:
        old = waiting.pop(key, None)
        new = results[key]
        is_running = old is not None and old.is_tensor and not old.has_reset
        if is_running and new.is_tensor and old.meta.reduce_fx is new.meta.reduce_fx:
            _set_values(new, logged[key]["values"])
            new.to(value.device)
        if not waiting:
            patches.close()
        own(key, value, *args, **kwargs)

    if waiting:
        patches.enter_context(events.through(Event.METRIC_LOG, log, "restoring the logged metrics"))
        patches.enter_context(events.through(Event.METRIC_UPDATE, update, "restoring the logged metrics"))


def set_default_metric(trainer: "Trainer", name: str, value: torch.Tensor) -> None:
    """Put a value into `callback_metrics`, unless this run has logged that name already."""
    trainer._logger_connector._callback_metrics.setdefault(name, value)
