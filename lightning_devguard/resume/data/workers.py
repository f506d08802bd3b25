"""Find out, in a resume, whether a DataLoader's workers draw random numbers. Then no batch can be skipped."""

import contextlib
import multiprocessing
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.utils.data import get_worker_info

from lightning_devguard.compat.loaders import worker_count
from lightning_devguard.compat.patching import patched
from lightning_devguard.state.objects import generators_under
from lightning_devguard.state.rng import Generators, States, moved

# The places of the flags that the workers share with the training process.
_GLOBAL, _OWN, _STOP = range(3)


class _WatchingCollate:
    """Runs in each worker as its `collate_fn`, and sets a shared flag once a generator has moved.

    It compares with the states after the worker's first batch, which a resume loads in any case.
    """

    def __init__(self, collate: Callable[[Any], Any], flags: Any) -> None:
        self._collate = collate
        self._flags = flags
        self._first: States | None = None

    def __call__(self, samples: Any) -> Any:
        batch = self._collate(samples)
        if not (self._flags[_STOP] or self._flags[_GLOBAL]):
            with contextlib.suppress(Exception):  # a resume still has the batches' checksums to go by
                self._compare()
        return batch

    def _compare(self) -> None:
        own = generators_under({"dataset": getattr(get_worker_info(), "dataset", None), "collate": self._collate})
        states = Generators(own).states()
        self._first = self._first or states
        for name in moved(self._first, states):
            self._flags[_OWN if name in own else _GLOBAL] = 1


class WorkerDraws:
    """What the workers of some loaders have drawn from."""

    def __init__(self, loaders: Iterable[Any]) -> None:
        self._loaders = [loader for loader in loaders if worker_count(loader)]
        self._flags: Any = multiprocessing.RawArray("b", 3) if self._loaders else [0, 0, 0]

    @property
    def from_global(self) -> bool:
        """A dataset's `state_dict` can hold its own generators, but hardly the global ones."""
        return bool(self._flags[_GLOBAL])

    @property
    def from_any(self) -> bool:
        return bool(self._flags[_GLOBAL] or self._flags[_OWN])

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Watch the workers that are started in the block. Their batches stay as they are."""
        with contextlib.ExitStack() as patches:
            for loader in self._loaders:
                patches.enter_context(patched(loader, "collate_fn", _WatchingCollate(loader.collate_fn, self._flags)))
            yield

    def stop(self) -> None:
        """Persistent workers keep their `collate_fn`, which from now on only passes the samples through."""
        self._flags[_STOP] = 1
