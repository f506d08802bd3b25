"""Bring results together from the processes that Lightning starts."""

import os
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch.distributed

from lightning_devguard.compat.events import Event, Events
from lightning_devguard.findings import Finding, FindingLog
from lightning_devguard.parity.verdicts import Verdicts

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

    from lightning_devguard.save.best import BestFile

_INSTANCES: "weakref.WeakValueDictionary[int, Results]" = weakref.WeakValueDictionary()


def share_findings(trainer: "Trainer", log: FindingLog) -> None:
    """Give every rank the findings of all. Each has printed its own."""
    if trainer.world_size > 1 and torch.distributed.is_initialized():
        gathered: list[Any] = [None] * trainer.world_size
        torch.distributed.all_gather_object(gathered, list(log.findings))
        for finding in (finding for findings in gathered for finding in findings):
            if finding not in log.findings:
                log.add(finding, key=finding, quiet=finding.severity != "note")


class Results:
    """A guard's findings, reports and best file. Its copy in a spawned or forked rank can send its own back."""

    def __init__(
        self, findings: list[Finding], verdicts: Verdicts, origin: int | None = None, best: "BestFile | None" = None
    ) -> None:
        self.findings = findings
        self.verdicts = verdicts
        self.best = best
        self._origin = origin or id(self)
        self._pid = os.getpid()
        _INSTANCES[id(self)] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return Results, (self.findings, self.verdicts, id(self), self.best)

    def return_to_main_process(self, trainer: "Trainer") -> None:
        """Add these results to what rank 0 sends to the main process when the Trainer's call ends."""
        if not hasattr(trainer.strategy.launcher, "get_extra_results"):
            return
        origin = self._origin if self._pid == os.getpid() else id(self)  # a forked copy keeps the original's id

        def add_results(collect: Callable[..., dict[str, Any]], *args: Any, **kwargs: Any) -> dict[str, Any]:
            return {**collect(*args, **kwargs), "devguard": _ResultCarrier(origin, self)}

        Events(trainer, FindingLog(self.findings)).through(Event.RESULTS_RETURN, add_results, "returning the results")


class _ResultCarrier:
    """Delivers the results as a side effect of being unpickled, since no callback hook runs in the main process."""

    def __init__(self, origin: int, results: Results) -> None:
        self._arguments = (origin, results.findings, results.verdicts, results.best)

    def __reduce__(self) -> tuple[Any, ...]:
        return _deliver, self._arguments


def _deliver(origin: int, findings: list[Finding], verdicts: Verdicts, best: "BestFile | None") -> None:
    if (results := _INSTANCES.get(origin)) is not None:
        results.findings[:] = findings
        results.verdicts.reports[:] = verdicts.reports
        results.verdicts.by_fingerprint.update(verdicts.by_fingerprint)
        results.best = best
