"""The private names of torch's and torchdata's DataLoader. `tests/resume/test_inside_epoch.py` exercises them."""

import collections
import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, IterableDataset, dataloader

from lightning_devguard.compat.patching import patched

IndexWatcher = Callable[[Callable[[], Any]], Any]


def is_torchdata(value: Any) -> bool:
    """Whether `value` is one of torchdata's loaders or samplers, or derives from one."""
    return any(base.__module__.startswith("torchdata.stateful_dataloader.") for base in type(value).__mro__)


def reads_by_index(loader: Any) -> bool:
    """Whether `loader` looks up its sampler's indices in a dataset, in torch's own way."""
    is_own = isinstance(loader, DataLoader) and type(loader).__iter__.__module__.startswith(("torch.", "torchdata."))
    return is_own and not isinstance(loader.dataset, IterableDataset)


def has_persistent_workers(loader: Any) -> bool:
    return getattr(loader, "persistent_workers", False) is True


def workers_running(loader: Any) -> bool:
    """Whether the next `iter()` reuses workers. Otherwise it starts them, which draws a seed."""
    return has_persistent_workers(loader) and getattr(loader, "_iterator", None) is not None


def reset_workers(loader: Any, *, running: bool) -> None:
    """End a loader's persistent workers, and start new ones if they are to be `running`."""
    if has_persistent_workers(loader):
        loader._iterator = None
        if running:
            iter(loader)


def is_iterator_state(state: Any) -> bool:
    """Whether a loader's state is torchdata's, which describes one pass. At its end, it would empty the next one."""
    return "_iterator_finished" in state


def iterate_watching_indices(loader: Any, watcher: IndexWatcher) -> Any:
    """`iter(loader)`, with each batch's indices taken through `watcher(take)`. A sampler cannot be swapped for that.

    With workers, the iterator's constructor already takes the first indices, so its class is patched meanwhile.
    """
    take, sampler = dataloader._BaseDataLoaderIter._next_index, loader._index_sampler

    def take_first(iterator: Any) -> Any:
        return watcher(lambda: take(iterator)) if iterator._index_sampler is sampler else take(iterator)

    if workers_running(loader):
        vars(loader._iterator).pop("_next_index", None)
    with patched(dataloader._BaseDataLoaderIter, "_next_index", take_first):
        iterator: Any = iter(loader)
    # Workers end when their iterator is freed, which a reference cycle would put off.
    take_next = type(iterator)._next_index.__get__(weakref.proxy(iterator))
    iterator._next_index = lambda: watcher(take_next)
    return iterator


def batches_ahead(loader: Any) -> int:
    """How many batches the workers have been asked for beyond those that were fetched."""
    return loader.num_workers * (loader.prefetch_factor or 0)


def skip_unit(loader: Any) -> int:
    """Skipping a multiple of this keeps each batch with its worker, and torchdata's snapshots in step."""
    return loader.num_workers * (getattr(loader, "snapshot_every_n_steps", None) or 1) or 1


def skip_indices(iterator: Any, batches: int, *, watched: bool) -> None:
    """Drop the indices of some batches without loading them. Unless `watched`, they bypass the watcher, for speed."""
    if watched:
        for _ in range(batches):
            iterator._next_index()
    else:
        collections.deque(itertools.islice(iterator._sampler_iter, batches), maxlen=0)
        if hasattr(iterator, "_sampler_iter_yielded"):
            iterator._sampler_iter_yielded += batches
    iterator._num_yielded += batches


@contextlib.contextmanager
def next_pass_reads(loader: Any, batches: BatchSampler) -> Iterator[None]:
    """Make an iterator that is started in the block read these batches of indices, in place of the sampler's."""

    def use(batch_sampler: Any) -> None:
        vars(loader)["batch_sampler"] = batch_sampler  # a DataLoader refuses `setattr` for it
        if workers_running(loader):
            loader._iterator._index_sampler = batch_sampler

    own = loader.batch_sampler
    use(batches)
    try:
        yield
    finally:
        use(own)
