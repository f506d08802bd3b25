"""The private names of torch's and torchdata's DataLoader. `tests/resume/test_inside_epoch.py` exercises them."""

import collections
import contextlib
import inspect
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset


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


def batches_ahead(loader: Any) -> int:
    """How many batches the workers have been asked for beyond those that were fetched."""
    return loader.num_workers * (loader.prefetch_factor or 0)


def skip_unit(loader: Any) -> int:
    """Skipping a multiple of this keeps each batch with its worker, and torchdata's snapshots in step."""
    return loader.num_workers * (getattr(loader, "snapshot_every_n_steps", None) or 1) or 1


def worker_count(loader: Any) -> int:
    return loader.num_workers if isinstance(loader, DataLoader) else 0


def is_stateful(loader: Any) -> bool:
    """Whether Lightning saves this dataloader's state."""
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")


def needs_own_state(loader: Any) -> bool:
    """Whether the loader's state says more than a count of batches. Torchdata's does only with a stateful part."""
    if not is_torchdata(loader):
        return is_stateful(loader)
    dataset = loader.dataset
    if isinstance(dataset, IterableDataset) and not inspect.isgeneratorfunction(type(dataset).__iter__):
        return True  # the iterator that it returns may have a state
    parts = (dataset, loader.sampler, loader.batch_sampler)
    return any(is_stateful(part) and not is_torchdata(part) for part in parts)


def skip_indices(iterator: Any, batches: int) -> None:
    """Drop the indices of some batches without loading them."""
    collections.deque(itertools.islice(iterator._sampler_iter, batches), maxlen=0)
    if hasattr(iterator, "_sampler_iter_yielded"):  # torchdata's own count
        iterator._sampler_iter_yielded += batches
    iterator._num_yielded += batches


@contextlib.contextmanager
def next_pass_reads(loader: Any, batches: Iterable[Any]) -> Iterator[None]:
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
