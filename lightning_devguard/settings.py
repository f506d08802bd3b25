"""The guard's arguments, checked."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal

import cloudpickle

DEFAULT_INTERVAL = timedelta(minutes=30)


@dataclass(frozen=True)
class Settings:
    """The arguments of `DeviceGuard`, which documents them."""

    dirpath: str | os.PathLike[str] | None
    on_mismatch: Literal["warn", "raise", "repair"]
    on_divergence: Literal["warn", "raise"]
    on_unverified: Literal["warn", "raise"]
    every_n_epochs: int
    every_n_train_steps: int | None
    train_time_interval: timedelta | None
    keep_last: int
    parity_batches: Literal["auto", "all"] | int
    load_fn: Callable[[str], Any] | None
    rebuild_data: bool
    timeout_s: float
    ignore: tuple[str, ...]
    monitor: str | None = None
    mode: Literal["min", "max"] = "min"

    def __post_init__(self) -> None:
        self._expect("dirpath", "a path, an fsspec URL or None", (str, os.PathLike, type(None)), lambda v: v != "")
        self._expect("on_mismatch", '"warn", "raise" or "repair"', str, lambda v: v in ("warn", "raise", "repair"))
        self._expect("on_divergence", '"warn" or "raise"', str, lambda v: v in ("warn", "raise"))
        self._expect("on_unverified", '"warn" or "raise"', str, lambda v: v in ("warn", "raise"))
        self._expect("every_n_epochs", "a whole number, 0 (save nothing) or more", int, lambda v: v >= 0)
        self._expect(
            "every_n_train_steps", "a whole number from 1, or None", (int, type(None)), lambda v: v is None or v >= 1
        )
        self._expect(
            "train_time_interval",
            "a datetime.timedelta above zero, or None",
            (timedelta, type(None)),
            lambda v: v is None or v > timedelta(0),
        )
        self._expect("keep_last", "a whole number from 1, or -1 (keep all)", int, lambda v: v >= 1 or v == -1)
        self._expect(
            "parity_batches",
            '"auto", "all" or a whole number, 0 (no check) or more',
            (str, int),
            lambda v: v in ("auto", "all") if isinstance(v, str) else v >= 0,
        )
        self._expect("load_fn", "a function from a checkpoint's path to a model, or None", (Callable, type(None)))
        self._expect("rebuild_data", "True or False", bool)
        self._expect("timeout_s", "a number of seconds above 0", (int, float), lambda v: v > 0)
        self._expect(
            "ignore", 'a list of globs, such as ["batch.meta*"]', tuple, lambda v: all(isinstance(g, str) for g in v)
        )
        self._expect("monitor", "the name of a logged value, or None", (str, type(None)), lambda v: v != "")
        self._expect("mode", '"min" or "max"', str, lambda v: v in ("min", "max"))
        if self.monitor and not self.saves:
            raise ValueError(
                f"DeviceGuard(monitor={self.monitor!r}) cannot go with every_n_epochs=0, which saves nothing."
            )
        if self.on_unverified == "raise" and not (self.saves and self.parity_batches):
            raise ValueError('DeviceGuard(on_unverified="raise") cannot go with every_n_epochs=0 or parity_batches=0.')

    @property
    def saves(self) -> bool:
        """False if only placement is to be checked."""
        return bool(self.every_n_epochs or self.every_n_train_steps or self.train_time_interval)

    def __getstate__(self) -> dict[str, Any]:
        # `load_fn` is often a lambda, which plain pickle refuses.
        return {**vars(self), "load_fn": cloudpickle.dumps(self.load_fn)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, load_fn=cloudpickle.loads(state["load_fn"]))

    def __deepcopy__(self, memo: dict[int, Any]) -> "Settings":
        return self

    def _expect(self, name: str, expected: str, types: Any, valid: Callable[[Any], bool] = lambda v: True) -> None:
        value = getattr(self, name)
        right_type = isinstance(value, types) and (types is bool or not isinstance(value, bool))
        if not (right_type and valid(value)):
            error = ValueError if right_type else TypeError
            raise error(f"DeviceGuard expected `{name}` to be {expected}, but got {value!r}.")
