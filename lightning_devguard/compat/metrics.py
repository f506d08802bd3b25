"""The private Lightning names behind `DeviceGuard(monitor=...)`. `tests/save/test_monitor.py` pins each one."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


def latest_metrics(trainer: "Trainer") -> Mapping[str, Any]:
    """`trainer.callback_metrics` as it stands. Reading that property may compute a metric, and start a collective.

    A value that is logged again is a new object.
    """
    return trainer._logger_connector._callback_metrics


def names_logged_by_training(trainer: "Trainer") -> set[str]:
    """The names that training has logged, also those that get their first value only when the epoch ends."""
    names = set()
    for result in trainer.fit_loop.epoch_loop._results.values():
        names |= {result.meta.name, result.meta.forked_name(on_step=True), result.meta.forked_name(on_step=False)}
    return names
