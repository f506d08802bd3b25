"""Is there memory for copies of a model, and did an error come from the lack of it?"""

import math
import re
from collections import Counter

import torch
from torch import Tensor, nn

from lightning_devguard.parity.record.state_copies import tensors_in
from lightning_devguard.state.memory import available_bytes
from lightning_devguard.state.unsaved import SHARED_PLACES, is_immutable, unsaved_state

# Only CUDA's own allocator raises `OutOfMemoryError`. Its libraries, MPS and the CPU raise a plain RuntimeError.
_OUT_OF_MEMORY = re.compile(r"out of memory|_STATUS_ALLOC_FAILED|can't allocate memory|not enough memory")


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, (torch.OutOfMemoryError, MemoryError)):
        return True
    return isinstance(error, RuntimeError) and _OUT_OF_MEMORY.search(str(error)) is not None


def free_bytes(device: torch.device) -> float:
    """What new tensors can take there, with the blocks that torch's allocator holds and does not use."""
    if device.type == "cpu":
        return available_bytes()
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    if device.type == "mps":  # it shares the host's memory
        host = available_bytes() + torch.mps.driver_allocated_memory()
        return min(host, torch.mps.recommended_max_memory()) - torch.mps.current_allocated_memory()
    return math.inf  # it cannot be asked, so running out is caught instead


def _all_tensors(model: nn.Module) -> list[Tensor]:
    """Each tensor that a copy of the model would have, once: parameters, buffers and unsaved state."""
    tensors = [*model.parameters(), *model.buffers()]
    for key, value in unsaved_state(model).items():
        if key.place not in SHARED_PLACES and not is_immutable(value):
            tensors += (tensors_in(value) or {}).values()
    return list({id(tensor): tensor for tensor in tensors if not nn.parameter.is_lazy(tensor)}.values())


def copy_bytes(model: nn.Module) -> int:
    return sum(tensor.numel() * tensor.itemsize for tensor in _all_tensors(model))


def missing_room(model: nn.Module, dtype: torch.dtype, copies: int = 1, on: torch.device | None = None) -> str:
    """Why copies at least as wide as `dtype` do not fit, if they do not. A quarter of one is allowed for running it.

    Each tensor's copies lie on its own device, unless `on` is given.
    """
    sizes: Counter[torch.device] = Counter()
    for tensor in _all_tensors(model):
        itemsize = max(tensor.itemsize, dtype.itemsize) if tensor.is_floating_point() else tensor.itemsize
        sizes[on or tensor.device] += tensor.numel() * itemsize
    subject = "a copy of the model needs" if copies == 1 else f"{copies} copies of the model need"
    for device, size in sizes.items():
        needed = (copies + 0.25) * size
        free = free_bytes(device)
        if needed > free:
            return f"{subject} {needed / 1e6:,.0f} MB on {device}, and {free / 1e6:,.0f} MB are free"
    return ""
