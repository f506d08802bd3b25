"""Note which validation samples the distributed sampler repeats, to give each process the same number."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch.utils.data import DistributedSampler

from lightning_devguard.compat.lightning import evaluation_loop
from lightning_devguard.compat.reductions import log_calls

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


@dataclass(frozen=True)
class Repeats:
    """A dataloader of `samples` whose first `count` are validated twice. The very first is rank 0's first.

    Attributes:
        unsynced: The logged names that cover rank 0's share alone, which holds no sample twice.
    """

    dataloader_idx: int
    samples: int
    count: int
    unsynced: frozenset[str]


def _pads(sampler: Any) -> bool:
    """A subclass of the user's may deal the samples in another way. Lightning's own wraps a custom sampler."""
    return type(sampler) is DistributedSampler or type(sampler).__name__ == "DistributedSamplerWrapper"


def repeated_samples(trainer: "Trainer", lengths: list[float]) -> tuple[Repeats, ...]:
    """For the latest evaluation, which ran `lengths` batches of its dataloaders."""
    if trainer.world_size == 1:
        return ()
    calls = log_calls(trainer).items()
    unsynced = frozenset(name for name, call in calls if not call.sync_dist and call.reduction != "torchmetric")
    loaders = evaluation_loop(trainer)._combined_loader.flattened  # the public properties keep the user's nesting
    found = []
    for index, (loader, length) in enumerate(zip(loaders, lengths, strict=False)):
        sampler: Any = getattr(loader, "sampler", None)
        if not _pads(sampler) or not getattr(loader, "batch_size", None):
            continue
        samples = len(sampler.dataset)
        reaches_the_end = length * loader.batch_size >= sampler.num_samples
        if reaches_the_end and sampler.total_size > samples:
            found.append(Repeats(index, samples, sampler.total_size - samples, unsynced))
    return tuple(found)
