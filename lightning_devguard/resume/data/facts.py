"""Read how a loader forms its batches, without iterating over it."""

import os
from typing import TYPE_CHECKING, Any

from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, SequentialSampler

from lightning_devguard.compat import fetching, loaders
from lightning_devguard.compat.loops import TRAIN, fit_loaders
from lightning_devguard.resume.data.place import LoaderFacts, Share

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


def length_of(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return None


def dataset_length(loader: Any) -> int | None:
    return length_of(getattr(loader, "dataset", None))


def batch_size(loader: Any) -> int | None:
    size = getattr(getattr(loader, "batch_sampler", None), "batch_size", None) or getattr(loader, "batch_size", None)
    return size if type(size) is int else None


def plain_sampler(loader: Any) -> Any:
    """The sampler of a loader that cuts its indices into equal batches, as torch's own does. Otherwise None."""
    if not loaders.reads_by_index(loader):
        return None
    batches = loader.batch_sampler
    return batches.sampler if type(batches) is BatchSampler or loaders.is_torchdata(batches) else None


def _order(sampler: Any, length: int | None) -> Any:
    if type(sampler) in (SequentialSampler, DistributedSampler):
        return "sequential"
    takes_each_once = type(sampler) is RandomSampler and not sampler.replacement and sampler.num_samples == length
    return "random" if takes_each_once else "other"


def _share(sampler: Any) -> Share | None:
    if not isinstance(sampler, DistributedSampler):
        return None
    numbers = (int(sampler.num_replicas), int(sampler.rank), int(sampler.seed))
    return Share(*numbers, shuffle=bool(sampler.shuffle), drop_last=bool(sampler.drop_last))


def loader_facts(loader: Any) -> LoaderFacts:
    """Call it before the pass starts."""
    sampler = plain_sampler(loader)
    length = dataset_length(loader)
    return LoaderFacts(
        length=length,
        batch_size=batch_size(loader),
        workers=loaders.worker_count(loader),
        reused_workers=loaders.workers_running(loader),
        drop_last=sampler is not None and bool(loader.batch_sampler.drop_last),
        order=_order(sampler, length),
        share=_share(sampler),
    )


def cycle_lengths(trainer: "Trainer") -> list[int]:
    """The numbers of fetches after which a loader starts again, where they are known."""
    if not fetching.cycles(trainer):
        return []
    return [length for loader in fit_loaders(trainer)[TRAIN] if (length := length_of(loader))]


def injected_samplers(trainer: "Trainer") -> list[DistributedSampler]:
    """The samplers that Lightning has put into the loaders. It gives them the seed of `seed_everything`."""
    if not trainer.distributed_sampler_kwargs:
        return []
    found = [loader for of_hook in fit_loaders(trainer).values() for loader in of_hook]
    holders = [*found, *(getattr(loader, "batch_sampler", None) for loader in found)]
    samplers = (getattr(holder, "sampler", None) for holder in holders)
    seed = int(os.environ.get("PL_GLOBAL_SEED", "0"))
    return [sampler for sampler in samplers if isinstance(sampler, DistributedSampler) and sampler.seed == seed]
