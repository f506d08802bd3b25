"""Bring results together from the processes that Lightning starts."""

import os
import weakref
from typing import TYPE_CHECKING, Any

import torch.distributed

from lightning_devguard.findings import Finding, FindingLog
from lightning_devguard.parity.verdicts import Verdicts

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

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
    """A guard's findings and reports. Its copy in a spawned or forked rank can send its own back."""

    def __init__(self, findings: list[Finding], verdicts: Verdicts, origin: int | None = None) -> None:
        self.findings, self.verdicts = findings, verdicts
        self._origin, self._pid = origin or id(self), os.getpid()
        _INSTANCES[id(self)] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return Results, (self.findings, self.verdicts, id(self))

    def return_to_main_process(self, trainer: "Trainer") -> None:
        """Add these results to what rank 0 sends to the main process when the Trainer's call ends."""
        launcher: Any = trainer.strategy.launcher
        if hasattr(launcher, "get_extra_results"):
            origin = self._origin if self._pid == os.getpid() else id(self)  # a forked copy keeps the original's id
            collect = launcher.get_extra_results
            launcher.get_extra_results = lambda trainer: {**collect(trainer), "devguard": _ResultCarrier(origin, self)}


class _ResultCarrier:
    """Delivers the results as a side effect of being unpickled, since no callback hook runs in the main process."""

    def __init__(self, origin: int, results: Results) -> None:
        self._arguments = (origin, results.findings, results.verdicts)

    def __reduce__(self) -> tuple[Any, ...]:
        return _deliver, self._arguments


def _deliver(origin: int, findings: list[Finding], verdicts: Verdicts) -> None:
    if (results := _INSTANCES.get(origin)) is not None:
        results.findings[:], results.verdicts.reports[:] = findings, verdicts.reports
        results.verdicts.by_fingerprint.update(verdicts.by_fingerprint)
