"""Does a logged score cover one process's share of the samples?

Only rank 0 records batches, so no replay can show this. Each process has its own value of such a score, though, and
they compare their values once, when the Trainer's call ends.
"""

import contextlib
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch.distributed
from torch import Tensor

from lightning_devguard.compat.events import Event, Events
from lightning_devguard.compat.lightning import dataloader_index, logged_by_evaluation
from lightning_devguard.compat.reductions import Reduction, log_calls
from lightning_devguard.findings import Finding, FindingLog, format_names, printable
from lightning_devguard.parity.checks.score_gaps import SMALL_GAP, batch_values, relative_gap, variance
from lightning_devguard.parity.checks.score_names import is_diagnostic
from lightning_devguard.parity.record.metric_values import MetricValue, logged_values
from lightning_devguard.parity.record.rows import row_count
from lightning_devguard.state.tree import is_ignored

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_ACTIVITY = "comparing the scores of the processes"
# Reading a logged value waits for the device, so only this many steps of each dataloader are read.
_MOST_STEPS = 16
_STANDARD_ERRORS = 3


@dataclass(frozen=True)
class Share:
    """One process's value of a score.

    Attributes:
        samples: How many samples the process has validated.
        variance: That of `value`, going by how its batches differ. 0 if that is not known.
    """

    value: float
    reduction: Reduction
    samples: int
    variance: float = 0.0


def _overall(shares: Sequence[Share]) -> float:
    values = [share.value for share in shares]
    return sum(values) if shares[0].reduction == "sum" else statistics.fmean(values)


def stands_apart(shares: Sequence[Share]) -> bool:
    """Whether rank 0's value is further from that of all processes than the luck of the deal explains."""
    own = shares[0]
    if not all(math.isfinite(share.value) for share in shares):
        return False
    if own.reduction == "sum":  # if all are equal, each process may have validated every sample
        return any(share.value != own.value for share in shares) and own.value != _overall(shares)
    overall = _overall(shares)
    # A few batches may agree by chance. So samples are taken to differ by at least the size of the score. A small score
    # may also come from a few wrong samples, as an error rate does, and then varies as much as such a rate.
    size = abs(overall)
    least_variance = size * max(size, 1 - size) / max(own.samples, 1)
    share_variance = max(least_variance, statistics.fmean(share.variance for share in shares))
    noise = math.sqrt(share_variance * (1 - 1 / len(shares)))
    return abs(own.value - overall) > _STANDARD_ERRORS * noise and relative_gap(own.value, overall) > SMALL_GAP


def findings_on_shares(ranks: Sequence[dict[str, Share]]) -> list[Finding]:
    """`ranks` has each process's scores. One finding names all that cover rank 0's share."""
    in_all = {name: [rank[name] for rank in ranks] for name in ranks[0] if all(name in rank for rank in ranks)}
    names = [name for name, shares in in_all.items() if stands_apart(shares)]
    if not names:
        return []
    name = names[0]
    shares = in_all[name]
    how = "sum" if shares[0].reduction == "sum" else "mean"
    message = (
        f"{printable(name)} covers only one process's share of the samples. Rank 0 logged {shares[0].value:.4g}, but "
        f"the {how} over all {len(ranks)} processes is {_overall(shares):.4g}. So the score will change with the "
        "number of processes."
    )
    if names[1:]:
        message += f" The same holds for {format_names(names[1:])}."
    fix = "pass sync_dist=True to self.log. For a score that cannot be averaged, such as F1, log a torchmetric instead."
    if shares[0].reduction == "torchmetric":
        fix = "create the metric with sync_on_compute=True, and give each add_state call a dist_reduce_fx."
    return [Finding("warning", "score-of-one-process", name, message, fix)]


class _Steps:
    """The steps that this process has run of one dataloader, and the running means after the leading ones."""

    def __init__(self) -> None:
        self.count = 0
        self.samples = 0
        self.running: list[dict[str, MetricValue]] = []


class ProcessShares:
    """Follows the evaluations of one Trainer call. Make it on every rank."""

    def __init__(self, trainer: "Trainer", events: Events, log: FindingLog, ignore: Sequence[str]) -> None:
        self._trainer = trainer
        self._events = events
        self._log = log
        self._ignore = ignore
        self._loaders: dict[int, _Steps] = {}
        events.around(Event.VALIDATION if trainer.state.fn == "fit" else Event.EVALUATION, self._evaluation, _ACTIVITY)

    def compare(self) -> None:
        """Every rank must call this. Rank 0 reports."""
        if not torch.distributed.is_initialized():
            return
        own: dict[str, Share] = {}
        with self._log.warn_on_error(_ACTIVITY):  # a rank with a fault must still join the others
            own = self._shares()
        with self._log.warn_on_error(_ACTIVITY):
            ranks: list[Any] = [None] * self._trainer.world_size
            torch.distributed.all_gather_object(ranks, own)
            for finding in findings_on_shares(ranks) if self._trainer.is_global_zero else ():
                self._log.add(finding)

    @contextlib.contextmanager
    def _evaluation(self) -> Iterator[None]:
        self._loaders = {}
        if self._trainer.sanity_checking:
            yield
            return
        step = Event.TEST_STEP if self._trainer.state.fn == "test" else Event.VALIDATION_STEP
        with self._events.through(step, self._step, _ACTIVITY):
            yield

    def _step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        steps = self._loaders.setdefault(dataloader_index(self._trainer), _Steps())
        steps.count += 1
        steps.samples += row_count(args[0])
        returned = step(*args, **kwargs)
        if steps.count <= _MOST_STEPS:
            steps.running.append(logged_values(self._trainer))
        return returned

    def _is_a_score(self, name: str) -> bool:
        return not is_diagnostic(name) and not is_ignored(name, self._ignore)

    def _shares(self) -> dict[str, Share]:
        if not self._loaders:
            return {}
        variances: dict[str, float] = {}
        for steps in self._loaders.values():
            for name, values in batch_values(steps.running).items():
                variances.setdefault(name, variance(values) / steps.count)
        samples = min(steps.samples for steps in self._loaders.values())
        logged = logged_by_evaluation(self._trainer)
        shares = {}
        for name, call in log_calls(self._trainer).items():
            _, value = logged.get(name, ("", None))
            is_meant_for_all = not call.rank_zero_only and call.reduction != "extreme" and self._is_a_score(name)
            if is_meant_for_all and isinstance(value, Tensor):
                shares[name] = Share(float(value), call.reduction, samples, variances.get(name, 0.0))
        return shares
