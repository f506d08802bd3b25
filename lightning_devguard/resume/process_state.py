"""Capture and restore the per-process state that Lightning's own checkpoints omit."""

import contextlib
import copy
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from lightning_devguard.compat import loaders, loops
from lightning_devguard.findings import dtype_name
from lightning_devguard.resume.data.passes import is_stateful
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


def capture_process(trainer: "Trainer", generators: Mapping[str, Any]) -> ProcessState:
    metrics = loops.latest_metrics(trainer)
    return ProcessState(
        streams=capture_rng_state(trainer, generators),
        workers={hook: list(map(loaders.workers_running, found)) for hook, found in loops.fit_loaders(trainer).items()},
        reload_epochs=loops.reload_epochs(trainer),
        metrics={
            str(name): (value.item(), dtype_name(value.dtype))
            for name, value in metrics.items()
            if isinstance(value, torch.Tensor) and value.ndim == 0
        },
    )


def restart_workers(trainer: "Trainer", state: ProcessState, hooks: Container[str]) -> None:
    """Start the persistent workers that the saved process had, so that their next pass draws no seed for them.

    Their seed comes from the saved RNG state. Workers that are running already have the script's seed, and would repeat
    the augmentations of epoch 0 after every restart.
    """
    if any(any(running) for hook, running in state.workers.items() if hook in hooks):
        restore_rng_state(trainer, state.streams)
    for hook, dataloaders in loops.fit_loaders(trainer).items():
        for dataloader, was_running in zip(dataloaders, state.workers.get(hook, ()), strict=False):
            if was_running and hook in hooks:
                loaders.reset_workers(dataloader, running=True)


def loader_states(trainer: "Trainer") -> list[Any]:
    """This process's stateful dataloaders at an epoch's end. Lightning saves those of rank 0 alone."""
    return [loader.state_dict() for loader in loops.fit_loaders(trainer)["train_dataloader"] if is_stateful(loader)]


def restore_loaders(trainer: "Trainer", states: Sequence[Any]) -> None:
    """Give stateful dataloaders their state from an epoch's end, which Lightning does only inside an epoch."""
    dataloaders = list(filter(is_stateful, loops.fit_loaders(trainer)["train_dataloader"]))
    if len(dataloaders) == len(states):
        for dataloader, state in zip(dataloaders, states, strict=True):
            if not loaders.is_iterator_state(state):
                dataloader.load_state_dict(copy.deepcopy(state))


def restore_bookkeeping(trainer: "Trainer", state: ProcessState) -> None:
    """Restore which loaders have been asked for and when, and the latest metrics. This may draw random numbers."""
    if "val_dataloader" not in state.workers:
        loops.forget_val_loaders(trainer)
    elif "val_dataloader" not in loops.fit_loaders(trainer):
        loops.request_val_loaders(trainer)
    loops.set_reload_epochs(trainer, *state.reload_epochs)
    for name, (value, dtype) in state.metrics.items():
        metric = torch.tensor(value, dtype=getattr(torch, dtype))
        loops.latest_metrics(trainer).setdefault(name, metric)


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
