"""The private names of Lightning's data fetcher and CombinedLoader, for the training loaders of a fit.

A fetch takes one batch from each loader. Where the epoch has no length, Lightning stays one fetch ahead of training.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from lightning_devguard.compat.patching import patched

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

# One batch from each training loader.
Fetch = list[Any]


def _fetcher(trainer: "Trainer") -> Any:
    return trainer.fit_loop._data_fetcher


def _combined(trainer: "Trainer") -> Any:
    return trainer.fit_loop._combined_loader


def fetch_count(trainer: "Trainer") -> int:
    """How many fetches the present iterators have served."""
    return trainer.fit_loop._combined_loader._iterator._idx  # type: ignore[union-attr]


def iterator_reference(trainer: "Trainer") -> Callable[[], Any]:
    """A weak reference to the present iterators. A strong one would keep their workers alive."""
    return weakref.ref(_combined(trainer)._iterator)


def split_by_loader(trainer: "Trainer", batch: Any) -> Fetch:
    """Undo the user's nesting of the loaders in a batch that Lightning has fetched."""
    return _combined(trainer)._spec.flatten_up_to(batch)


def prefetched(trainer: "Trainer") -> Fetch | None:
    """The fetch that waits for the next step, if there is one."""
    waiting = getattr(_fetcher(trainer), "batches", ())
    return split_by_loader(trainer, waiting[0][0]) if waiting else None


def cycles(trainer: "Trainer") -> bool:
    """Whether a loader that ends before the others starts again."""
    combined = _combined(trainer)
    return combined._mode == "max_size_cycle" and len(combined.flattened) > 1


def ends_with_shortest_loader(trainer: "Trainer") -> bool:
    return _combined(trainer)._mode == "min_size"


def used_up(trainer: "Trainer") -> list[bool]:
    """Which loaders have ended once, and now cycle."""
    return list(getattr(_combined(trainer)._iterator, "_consumed", ()))


def start_iterators(trainer: "Trainer") -> None:
    """Make the iterators anew, and fetch nothing."""
    iter(_combined(trainer))


def iterators(trainer: "Trainer") -> list[Iterator[Any]]:
    return _combined(trainer)._iterator.iterators


def fetch(trainer: "Trainer") -> Fetch:
    batches, _, _ = next(_combined(trainer)._iterator)
    return batches


def restart_fetcher(trainer: "Trainer") -> None:
    """Make the iterators anew as Lightning does, which may fetch ahead, and count on from the batches trained."""
    iter(_fetcher(trainer)).fetched += trainer.fit_loop.epoch_loop.batch_progress.current.ready


@dataclass(frozen=True)
class Progress:
    """Where Lightning is to go on with iterators that a resume has moved.

    Attributes:
        fetches: How many fetches the iterators have served.
        batches_done: How many batches of the epoch count as trained. It differs once samples were dealt out anew.
        waiting: The last fetch, if it has not been trained on.
    """

    fetches: int
    batches_done: int
    used_up: Sequence[bool] = ()
    waiting: Fetch | None = None


def go_on(trainer: "Trainer", progress: Progress) -> None:
    fetcher = _fetcher(trainer)
    combined = _combined(trainer)
    fetcher.iterator = combined
    fetcher.reset()
    combined._iterator._idx = progress.fetches
    fetcher.fetched = progress.batches_done
    if len(progress.used_up) == len(used_up(trainer)) > 0:
        combined._iterator._consumed = list(progress.used_up)
    if progress.waiting is not None and hasattr(fetcher, "batches"):
        fetcher.batches.append((combined._spec.unflatten(progress.waiting), progress.fetches - 1, 0))
        fetcher.fetched += 1


class _Unread:
    """Has a loader's length, and gives no batch."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        return iter(())


def loaders_unread(trainer: "Trainer") -> contextlib.AbstractContextManager[None]:
    """Leave the iterators that are made in the block empty. Real ones start workers and use up a stream's batches."""
    combined = _combined(trainer)
    return patched(combined, "_flattened", [_Unread(loader) for loader in combined.flattened])
