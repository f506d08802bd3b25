"""Find out whether a DataLoader's workers draw random numbers. If so, their state depends on every batch so far."""

import contextlib
import multiprocessing
from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader, get_worker_info

from lightning_devguard.compat.patching import patched
from lightning_devguard.resume.rng_state import GLOBAL_GENERATORS, change_marker, generators_under

# Which generators the workers drew from. A dataset's `state_dict` can hold its own, but hardly the global ones.
GLOBAL, OWN = "global", "own"
_KINDS = (GLOBAL, OWN)


def worker_count(loader: Any) -> int:
    return loader.num_workers if isinstance(loader, DataLoader) else 0


class _WatchingCollate:
    """Runs in each worker as its `collate_fn`, and sets a shared flag once a generator has moved.

    It compares with the state after the worker's first batch, which a resume loads in any case.
    """

    def __init__(self, collate: Callable[[Any], Any], flags: Any) -> None:
        self._collate, self._flags = collate, flags
        self._first: list[tuple[int, Callable[[], Any], Any]] | None = None

    def __call__(self, samples: Any) -> Any:
        batch = self._collate(samples)
        if self._first is None:
            self._first = []
            with contextlib.suppress(Exception):  # a resume still has the batch's checksum to go by
                self._first = self._marks()
        for kind, marker, first in self._first:
            if not self._flags[kind] and marker() != first:
                self._flags[kind] = 1
        return batch

    def _marks(self) -> list[tuple[int, Callable[[], Any], Any]]:
        own = generators_under({"dataset": getattr(get_worker_info(), "dataset", None), "collate": self._collate})
        groups = enumerate((GLOBAL_GENERATORS, own))
        markers = [(kind, change_marker(generator)) for kind, group in groups for generator in group.values()]
        return [(kind, marker, marker()) for kind, marker in markers]


class WorkerDraws:
    """What the workers of one loader have drawn from, over all epochs."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self._flags = multiprocessing.RawArray("b", len(_KINDS)) if worker_count(loader) else None

    def watching(self) -> contextlib.AbstractContextManager[None]:
        """Watch the workers that are started in the block. Their batches stay as they are."""
        if self._flags is None:
            return contextlib.nullcontext()
        return patched(self._loader, "collate_fn", _WatchingCollate(self._loader.collate_fn, self._flags))

    def kinds(self) -> list[str]:
        return [kind for kind, flag in zip(_KINDS, self._flags or (), strict=False) if flag]
