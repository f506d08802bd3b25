"""Let the ranks agree. Every rank must make the same calls in the same order."""

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


def max_over_ranks(trainer: "Trainer", values: Sequence[float]) -> Sequence[float]:
    """The largest of each value, in one collective. For a flag, that says whether any rank has it set."""
    if trainer.world_size == 1:
        return values
    tensor = torch.tensor(values, dtype=torch.float32, device=trainer.strategy.root_device)
    if not dist.is_initialized():
        return trainer.strategy.all_gather(tensor).amax(0).tolist()
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return tensor.tolist()


def wait_for_ranks(trainer: "Trainer") -> None:
    """A barrier in which signal handlers still run, as they cannot inside a blocking collective."""
    if trainer.world_size > 1 and dist.is_initialized():
        work = dist.all_reduce(torch.zeros(1, device=trainer.strategy.root_device), async_op=True)
        while work is not None and not work.is_completed():
            time.sleep(0.002)
