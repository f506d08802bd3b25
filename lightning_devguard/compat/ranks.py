"""Let the ranks agree. Every rank must make the same calls in the same order."""

import contextlib
import functools
import threading
import time
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

# How often rank 0 tells the others that it is still at work.
_HEARTBEAT_S = 1.0
_HOST_GROUP_TIMEOUT = timedelta(minutes=2)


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


@contextlib.contextmanager
def other_ranks_waiting(trainer: "Trainer") -> Iterator[None]:
    """Hold the other ranks for as long as rank 0 is in the block, where it must start no collective.

    In a single collective they would run into the process group's timeout.
    """
    if trainer.world_size == 1 or not dist.is_initialized():
        yield
        return
    if not trainer.is_global_zero:
        while max_over_ranks(trainer, [False])[0]:
            pass
        yield
        return
    done = threading.Event()

    def beat() -> None:
        # If a rank is gone, the main thread learns of it in its own next collective.
        with contextlib.suppress(RuntimeError):
            while max_over_ranks(trainer, [not done.wait(_HEARTBEAT_S)])[0]:
                pass

    thread = threading.Thread(target=beat, name="devguard-heartbeat", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
    thread.join()


@functools.lru_cache(maxsize=1)
def _host_group(world: Any) -> Any:
    """A group that sends through host memory. Under NCCL, objects would pass through rank 0's GPU."""
    if "gloo" in dist.get_backend(world) or not dist.is_gloo_available():
        return world
    try:
        return dist.new_group(backend="gloo", timeout=_HOST_GROUP_TIMEOUT)
    except RuntimeError:  # the hosts can reach each other only through the accelerators' own network
        return world


def gather_on_first_rank(trainer: "Trainer", value: Any) -> list[Any]:
    """Every rank's value on rank 0, and an empty list on the others."""
    if trainer.world_size == 1:
        return [value]
    if not dist.is_initialized():
        return []
    gathered: list[Any] = [None] * trainer.world_size if trainer.is_global_zero else []
    dist.gather_object(value, gathered or None, dst=0, group=_host_group(dist.group.WORLD))
    return gathered
