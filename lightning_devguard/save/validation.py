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
        self._trainer = trainer
        self._signals = signals
        self._started = 0.0
        self._last_duration = math.inf
        self._weights: WeightSnapshot | None = None
        self._batches = 0
        self._polled_at = 0.0
        self._first_poll = self._next_poll = 1.0  # in batches

    @contextlib.contextmanager
    def validation(self) -> Iterator[None]:
        # Reading a sharded tensor may start a collective.
        is_readable = not (self._trainer.sanity_checking or internals.is_sharded(self._trainer))
        if self._last_duration >= _POLL_S and is_readable and self._may_swap_weights():
            with contextlib.suppress(Exception):  # without a snapshot, `must_finish` goes by the hooks
                self._weights = self._snapshot()
        self._started = time.monotonic()
        # A rank with an empty loader would never reach that loader's end.
        sources = (self._trainer.lightning_module, getattr(self._trainer, "datamodule", None))
        may_be_empty = any(getattr(one, "allow_zero_length_dataloader_with_multiple_devices", False) for one in sources)
        self._first_poll = math.inf if may_be_empty or self._trainer.sanity_checking else 1.0
        self._restart_polls(self._first_poll)
        try:
            yield
        finally:
            self._weights = None
            if not self._trainer.sanity_checking:
                self._last_duration = time.monotonic() - self._started

    def after_batch(self) -> bool:
        """Whether any rank has a signal, and every rank is now between two batches and knows of it."""
        has_signal = bool(self._signals.pending)
        if self._trainer.world_size == 1:
            return has_signal
        self._batches += 1
        if self._batches < self._next_poll:
            return False
        seconds = (time.monotonic() - self._polled_at) / self._batches
        ended, seconds, anywhere = max_over_ranks(self._trainer, [False, seconds, has_signal])
        self._restart_polls(math.inf if ended else _POLL_S / max(seconds, 1e-4))
        return bool(anywhere and not ended)

    def before_loader_end(self) -> None:
        if self._next_poll != math.inf:
            max_over_ranks(self._trainer, [True, 0.0, False])
        self._restart_polls(self._first_poll)

    def must_finish(self) -> bool:
        """Whether this validation may end soon anyway, or has changed the weights, as swapping in an average does."""
        trainer = self._trainer
        if time.monotonic() - self._started < _POLL_S or internals.is_last_evaluation_batch(trainer):
            return True
        if self._weights is None:
            return self._may_swap_weights()
        now = self._snapshot()
        return now.keys != self._weights.keys or bool(now.changed_keys(self._weights))

    def _may_swap_weights(self) -> bool:
        classes = set(map(type, self._trainer.lightning_module.modules()))
        return internals.may_change_model(self._trainer, "validation", classes)

    def _snapshot(self) -> WeightSnapshot:
        return WeightSnapshot(stored_tensors(self._trainer.lightning_module))

    def _restart_polls(self, batches: float) -> None:
        self._batches = 0
        self._next_poll = batches
        self._polled_at = time.monotonic()
