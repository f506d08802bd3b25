"""When a fit saves a portable checkpoint."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Progress:
    """Where a fit stands at the end of an epoch."""

    epochs_done: int
    stopping: bool  # a stop has been asked for, or no epoch is left


@dataclass(frozen=True)
class Schedule:
    every_n_epochs: int

    def due(self, progress: Progress) -> bool:
        return progress.stopping or progress.epochs_done % self.every_n_epochs == 0
