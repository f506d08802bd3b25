"""Let another device answer to the name "cuda", by rewriting the device arguments of torch's functions."""

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_devguard.compat.patching import patched

# The functions that take a device by position, and that position. `nn.Module.to` reads its arguments with
# `_parse_to`, which has no public name.
_DEVICE_POSITIONS: dict[Any, int] = {Tensor.to: 1, torch._C._nn._parse_to: 0}


def names_cuda(device: Any) -> bool:
    """Whether this device argument means a CUDA device. Torch takes a bare index for one."""
    if isinstance(device, (str, torch.device)):
        return re.fullmatch(r"cuda(:\d+)?", str(device)) is not None
    return type(device) is int


def cuda_type_dtype(kind: Any) -> torch.dtype | None:
    """The dtype of a type such as `torch.cuda.FloatTensor`, or of its name. None for anything else."""
    name = f"{kind.__module__}.{kind.__name__}" if isinstance(kind, type) else str(kind)
    found = re.fullmatch(r"torch\.cuda\.(\w+Tensor)", name)
    return getattr(torch, found[1]).dtype if found else None


class CudaAlias(TorchFunctionMode):
    """While it is entered, what this thread would put on a CUDA device goes to `target`."""

    def __init__(self, target: str) -> None:
        super().__init__()
        self.target = target

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func is torch.device and names_cuda(args[0] if args else kwargs.get("type")):
            return torch.device(self.target)
        if func is Tensor.cuda:
            return args[0].to(self.target, memory_format=kwargs.get("memory_format", torch.preserve_format))
        if func is Tensor.type and (dtype := cuda_type_dtype(args[1] if args[1:] else kwargs.get("dtype"))):
            return args[0].to(self.target, dtype)
        if func is Tensor.pin_memory:
            return args[0]
        kwargs.pop("pin_memory", None)
        if names_cuda(kwargs.get("device")):
            kwargs["device"] = self.target
        position = _DEVICE_POSITIONS.get(func, len(args))
        if position < len(args) and names_cuda(args[position]):
            args = (*args[:position], self.target, *args[position + 1 :])
        return func(*args, **kwargs)


@contextlib.contextmanager
def cuda_as(target: str) -> Iterator[None]:
    """Enter a `CudaAlias`, and extend it to `torch.load`, which puts each storage on its device by another way."""
    restore = torch.serialization.default_restore_location

    def restore_on_target(storage: Any, location: str) -> Any:
        return restore(storage, target if names_cuda(location) else location)

    with patched(torch.serialization, "default_restore_location", restore_on_target), CudaAlias(target):
        yield
