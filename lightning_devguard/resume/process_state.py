"""Capture and restore the per-process state that Lightning's own checkpoints omit."""

import contextlib
import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from lightning_devguard.compat import loops
from lightning_devguard.findings import dtype_name
from lightning_devguard.resume.rng_state import capture_rng_state, restore_rng_state

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


@dataclass(frozen=True)
class ProcessState:
    """Stored in checkpoints under these field names, so plain data only.

    `streams` holds the RNG states. `workers` says, by hook, whether each dataloader had persistent workers running.
    """

    streams: dict[str, Any]
    workers: dict[str, list[bool]]
    reload_epochs: tuple[float, float]
    metrics: dict[str, tuple[float, str]]


def has_persistent_workers(dataloader: Any) -> bool:
    return getattr(dataloader, "persistent_workers", False) is True


def is_stateful(dataloader: Any) -> bool:
    """Whether Lightning saves this dataloader's state."""
    return hasattr(dataloader, "state_dict") and hasattr(dataloader, "load_state_dict")


def _workers_running(dataloader: Any) -> bool:
    # Only the private iterator tells whether the next `iter()` starts workers, which draws a seed for them.
    return has_persistent_workers(dataloader) and getattr(dataloader, "_iterator", None) is not None


def capture_process(trainer: "Trainer") -> ProcessState:
    metrics = loops.latest_metrics(trainer)
    return ProcessState(
        streams=capture_rng_state(trainer),
        workers={hook: list(map(_workers_running, found)) for hook, found in loops.fit_loaders(trainer).items()},
        reload_epochs=loops.reload_epochs(trainer),
        metrics={
            str(name): (value.item(), dtype_name(value.dtype))
            for name, value in metrics.items()
            if isinstance(value, torch.Tensor) and value.ndim == 0
        },
    )


def _restart_workers(trainer: "Trainer", state: ProcessState) -> None:
    """Start the persistent workers that the saved process had, so that the next epoch draws no seed for them.

    Their seed comes from the saved RNG state. Workers that are running already have the script's seed, and would repeat
    the augmentations of epoch 0 after every restart.
    """
    restore_rng_state(trainer, state.streams)
    for hook, dataloaders in loops.fit_loaders(trainer).items():
        for dataloader, was_running in zip(dataloaders, state.workers.get(hook, ()), strict=False):
            if was_running and has_persistent_workers(dataloader):
                dataloader._iterator = None
                iter(dataloader)


def _restore_loaders(trainer: "Trainer", states: Sequence[Any]) -> None:
    """Give stateful dataloaders their state from an epoch's end, which Lightning does only inside an epoch."""
    dataloaders = list(filter(is_stateful, loops.fit_loaders(trainer)["train_dataloader"]))
    if len(dataloaders) == len(states):
        for dataloader, state in zip(dataloaders, states, strict=True):
            # Torch's stateful DataLoader saves its iterator: at an epoch's end, that would make the next epoch empty.
            if "_iterator_finished" not in state:
                dataloader.load_state_dict(copy.deepcopy(state))


def restore_process(trainer: "Trainer", state: ProcessState, position: loops.Position) -> None:
    """Restore a saved process. The RNG state is set last, because the other steps may draw random numbers."""
    if "val_dataloader" in state.workers and "val_dataloader" not in loops.fit_loaders(trainer):
        loops.request_val_loaders(trainer)
    if position.between_epochs:
        _restart_workers(trainer, state)
        _restore_loaders(trainer, position.loader_states)
        loops.forget_restart(trainer, new_iterator=True)
    loops.set_reload_epochs(trainer, *state.reload_epochs)
    for name, (value, dtype) in state.metrics.items():
        metric = torch.tensor(value, dtype=getattr(torch, dtype))
        loops.latest_metrics(trainer).setdefault(name, metric)
    restore_rng_state(trainer, state.streams)


def prefetched_wrong_epoch(trainer: "Trainer") -> bool:
    """Whether workers have already fetched batches in the order of epoch 0, since `set_epoch` comes after them."""
    for dataloader in loops.fit_loaders(trainer)["train_dataloader"]:
        owners = (dataloader, getattr(dataloader, "batch_sampler", None))
        samplers = (getattr(owner, "sampler", None) for owner in owners)
        if getattr(dataloader, "num_workers", 0) and any(hasattr(sampler, "set_epoch") for sampler in samplers):
            return True
    return False


@contextlib.contextmanager
def restore_buffers_on_exit(model: nn.Module) -> Iterator[None]:
    """Undo changes to saved buffers. A resume repeats the sanity check, in which quantisation observers update."""
    buffers = dict(model.named_buffers())
    before = {name: buffers[name].to("cpu", copy=True) for name in buffers.keys() & model.state_dict().keys()}
    yield
    with torch.no_grad():
        for name, buffer in model.named_buffers():
            if name in before and before[name].shape == buffer.shape and not torch.equal(before[name], buffer.cpu()):
                buffer.copy_(before[name])
