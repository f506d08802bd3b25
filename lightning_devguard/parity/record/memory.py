"""Is there memory for copies of a model, and did an error come from the lack of it?"""

import math
import re

import torch
from torch import nn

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


def missing_room(model: nn.Module, dtype: torch.dtype, copies: int = 1, on: torch.device | None = None) -> str:
    """Why copies at least as wide as `dtype` do not fit, if they do not. A quarter of one is allowed for running it.

    Each tensor's copies lie on its own device, unless `on` is given.
    """
    unsaved = [v for key, v in unsaved_state(model).items() if key.place not in SHARED_PLACES and not is_immutable(v)]
    tensors = [*model.parameters(), *model.buffers(), *(t for v in unsaved for t in (tensors_in(v) or {}).values())]
    sizes: dict[torch.device, int] = {}
    for tensor in {id(tensor): tensor for tensor in tensors if not nn.parameter.is_lazy(tensor)}.values():
        device, itemsize = on or tensor.device, max(tensor.itemsize, dtype.itemsize * tensor.is_floating_point())
        sizes[device] = sizes.get(device, 0) + tensor.numel() * itemsize
    subject = "a copy of the model needs" if copies == 1 else f"{copies} copies of the model need"
    for device, size in sizes.items():
        if (needed := (copies + 0.25) * size) > (free := free_bytes(device)):
            return f"{subject} {needed / 1e6:,.0f} MB on {device}, and {free / 1e6:,.0f} MB are free"
    return ""
