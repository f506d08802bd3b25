"""Find a point inside a long validation at which every rank can stop for a signal."""

import contextlib
import math
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from lightning_devguard.compat import lightning as internals
from lightning_devguard.compat.ranks import max_over_ranks
from lightning_devguard.save.signals import HeldSignals
from lightning_devguard.state.checksums import WeightSnapshot
from lightning_devguard.state.modules import stored_tensors

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

# A validation is left to finish until it has taken this long. Ranks ask each other about signals this often.
_POLL_S = 0.25


class ValidationPolls:
    """Ranks may have different numbers of batches. So each polls once more at a loader's end, which ends the polls."""

    def __init__(self, trainer: "Trainer", signals: HeldSignals) -> None:
        self._trainer, self._signals = trainer, signals
        self._started, self._last_duration = 0.0, math.inf
        self._weights: WeightSnapshot | None = None
        self._batches, self._polled_at = 0, 0.0
        self._first_poll = self._next_poll = 1.0  # in batches

    @contextlib.contextmanager
    def validation(self) -> Iterator[None]:
        # Reading a sharded tensor may start a collective.
        if self._last_duration >= _POLL_S and not (
            self._trainer.sanity_checking or internals.is_sharded(self._trainer)
        ):
            with contextlib.suppress(Exception):  # without a snapshot, `must_finish` goes by the hooks
                self._weights = self._snapshot()
        self._started = time.monotonic()
        # A rank with an empty loader would never reach that loader's end.
        sources = (self._trainer.lightning_module, getattr(self._trainer, "datamodule", None))
        may_be_empty = any(getattr(one, "allow_zero_length_dataloader_with_multiple_devices", False) for one in sources)
        self._first_poll = math.inf if may_be_empty else 1.0
        self._restart_polls(self._first_poll)
        try:
            yield
        finally:
            self._weights = None
            if not self._trainer.sanity_checking:
                self._last_duration = time.monotonic() - self._started

    def after_batch(self) -> list[int]:
        """The signals that any rank has, if every rank is now between two batches and knows of them."""
        numbers, pending = self._signals.numbers, self._signals.pending
        if self._trainer.world_size == 1:
            return [number for number in numbers if number in pending]
        self._batches += 1
        if self._batches < self._next_poll:
            return []
        seconds = (time.monotonic() - self._polled_at) / self._batches
        ended, seconds, *flags = max_over_ranks(self._trainer, [False, seconds, *(n in pending for n in numbers)])
        self._restart_polls(math.inf if ended else _POLL_S / max(seconds, 1e-4))
        return [] if ended else [number for number, flag in zip(numbers, flags, strict=True) if flag]

    def before_loader_end(self) -> None:
        if self._next_poll != math.inf:
            max_over_ranks(self._trainer, [True, 0.0, *(False for _ in self._signals.numbers)])
        self._restart_polls(self._first_poll)

    def must_finish(self) -> bool:
        """Whether this validation may end soon anyway, or has changed the weights, as swapping in an average does."""
        trainer = self._trainer
        if time.monotonic() - self._started < _POLL_S or internals.is_last_evaluation_batch(trainer):
            return True
        if self._weights is None:
            return internals.may_change_model(trainer, "validation", set(map(type, trainer.lightning_module.modules())))
        now = self._snapshot()
        return now.keys != self._weights.keys or bool(now.changed_keys(self._weights))

    def _snapshot(self) -> WeightSnapshot:
        return WeightSnapshot(stored_tensors(self._trainer.lightning_module))

    def _restart_polls(self, batches: float) -> None:
        self._batches, self._next_poll, self._polled_at = 0, batches, time.monotonic()
