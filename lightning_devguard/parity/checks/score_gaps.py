"""When do two values of one score differ by enough to tell the user?"""

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence

from lightning_devguard.parity.record.metric_values import MetricValue

# A smaller part of a score is not worth a warning, however certain it is.
SMALL_GAP = 0.05


def batch_values(running: Iterable[Mapping[str, MetricValue]]) -> dict[str, list[float]]:
    """What each step has logged, from the running means after each step."""
    values: dict[str, list[float]] = {}
    before: dict[str, MetricValue] = {}
    for metrics in running:
        for name, now in metrics.items():
            last = before.get(name, MetricValue(0.0, 0.0))
            if now.count > last.count:
                added = now.value * now.count - last.value * last.count
                values.setdefault(name, []).append(added / (now.count - last.count))
            before[name] = now
    return values


def variance(values: Sequence[float]) -> float:
    """0 for a single value, and infinite if one of them is not finite."""
    if not all(map(math.isfinite, values)):
        return math.inf
    return statistics.variance(values) if len(values) > 1 else 0.0


def relative_gap(a: float, b: float, batches: Sequence[float] = ()) -> float:
    """The gap as a part of the score's size. For a score near zero, the size is that of its values in `batches`."""
    size = max(abs(a), abs(b), statistics.fmean(map(abs, batches or [0.0])))
    return abs(a - b) / size if size and math.isfinite(a - b) else 0.0
