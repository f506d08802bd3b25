"""Save sharded state that cannot be gathered. Each rank writes its own part, in the layout that Lightning resumes."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from lightning_devguard.compat import lightning as internals
from lightning_devguard.compat.fsdp import flattened_parameters
from lightning_devguard.state import tree
from lightning_devguard.state.memory import available_bytes

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

# Gathering makes copies on the way, and training needs memory too.
_HEADROOM = 1.5


def _tensors(trainer: "Trainer") -> Iterator[Tensor]:
    yield from trainer.lightning_module.parameters()
    yield from trainer.lightning_module.buffers()
    for optimizer in trainer.optimizers:
        yield from (tensor for _, tensor in tree.tensors(list(optimizer.state.values()), "", budget=10**9))


def gathered_bytes(trainer: "Trainer") -> int:
    """The size of the weights and the optimizers' state in one piece, without gathering them. Call it on every rank."""
    nbytes = sum(tensor.numel() * tensor.element_size() for tensor in _tensors(trainer))
    if not internals.has_flat_shards(trainer):
        return nbytes  # a DTensor has the shape of the whole
    total = torch.tensor(nbytes, device=trainer.strategy.root_device)
    torch.distributed.all_reduce(total)
    return int(total) // internals.shard_replicas(trainer)


def has_flat_parameters(trainer: "Trainer") -> bool:
    """Whether FSDP runs with `use_orig_params=False`, under which asking for a whole state can raise."""
    return bool(flattened_parameters(trainer.lightning_module.modules()))


def size_if_saved_in_shards(trainer: "Trainer") -> int:
    """The size of a sharded state that rank 0 cannot gather, else 0. Call it on every rank."""
    if not internals.is_sharded(trainer) or trainer.world_size == 1:
        return 0
    nbytes = gathered_bytes(trainer)
    fits = _HEADROOM * nbytes <= available_bytes()
    return trainer.strategy.broadcast(0 if fits and not has_flat_parameters(trainer) else nbytes)


def write_shards(trainer: "Trainer", checkpoint: dict[str, Any], path: str) -> tuple[dict[str, Any], set[str]]:
    """Write the weights and the optimizers. Return the rest of `checkpoint`, and the names of all ranks' files.

    Call it on every rank. If one of them fails, each raises.
    """
    import torch.distributed.checkpoint as dcp  # slow to import

    rest = dict(checkpoint)
    state = {internals.sharded_weights_key(trainer): rest.pop("state_dict")}
    state |= {f"optimizer_{index}": saved for index, saved in enumerate(rest.pop("optimizer_states", ()))}
    try:
        index: Any = dcp.save(state, checkpoint_id=path)
    except dcp.CheckpointException as error:  # which is no `Exception`
        cause, _ = error.failures[min(error.failures)]
        raise cause from None
    return rest, {place.relative_path for place in index.storage_data.values()}
