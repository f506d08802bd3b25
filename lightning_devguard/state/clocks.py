"""Recognise a value that was read from a clock during this run. No other run can use it."""

import datetime
import time
from collections.abc import Callable
from typing import Any

import numpy as np

CLOCKS: dict[str, Callable[[], Any]] = {
    "time": time.time,
    "monotonic": time.monotonic,
    "perf_counter": time.perf_counter,
    "datetime": datetime.datetime.now,
    "datetime_utc": lambda: datetime.datetime.now(datetime.timezone.utc),
}
# This module is imported when the first fit is set up.
_EARLIEST = {name: read() for name, read in CLOCKS.items()}


def _counts_nanoseconds(value: float) -> bool:
    """A clock that starts with the machine shows small numbers, and a sum of losses may lie in the same range."""
    return round(value, 9) == value != round(value, 6) and float(np.float32(value)) != value


def clock_of(value: Any) -> str | None:
    """The name of the clock in `CLOCKS` that showed `value` during this run, if one did."""
    if type(value) is datetime.datetime:
        names = ["datetime" if value.tzinfo is None else "datetime_utc"]
    elif type(value) is float:
        names = ["time", "monotonic", "perf_counter"] if _counts_nanoseconds(value) else ["time"]
    else:
        return None
    return next((name for name in names if _EARLIEST[name] <= value <= CLOCKS[name]()), None)
