"""When a fit saves a portable checkpoint."""

import math
from dataclasses import dataclass
from datetime import timedelta


@dataclass
class Schedule:
    """Counts steps and seconds from the last save. Times are those of `time.monotonic`."""

    every_n_epochs: int
    every_n_train_steps: int | None = None
    train_time_interval: timedelta | None = None
    next_step: float = math.inf
    next_time: float = math.inf
    validation_is_unsaved: bool = False

    def restart(self, step: int, now: float) -> None:
        """Call this when training starts, and at each save."""
        self.validation_is_unsaved = False
        if self.every_n_train_steps:
            self.next_step = (step // self.every_n_train_steps + 1) * self.every_n_train_steps
        if self.train_time_interval:
            self.next_time = now + self.train_time_interval.total_seconds()

    def due(self, step: int, now: float) -> bool:
        """With several optimizers `global_step` can pass over a multiple, so it need not equal one."""
        return step >= self.next_step or now >= self.next_time or self.validation_is_unsaved

    def due_after_epoch(self, epochs_done: int) -> bool:
        return bool(self.every_n_epochs) and epochs_done % self.every_n_epochs == 0

    def after_validation(self, *, counted_in_steps: bool) -> None:
        """Where epochs do not pace a run, its validations take their place, unless the user asked for fewer files."""
        self.validation_is_unsaved = counted_in_steps and self.every_n_epochs == 1
