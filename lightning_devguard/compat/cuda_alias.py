"""Let another device answer to the name "cuda", by rewriting the device arguments of torch's functions."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

# The functions that take a device by position, and that position. `nn.Module.to` reads its arguments with
# `_parse_to`, which has no public name.
_DEVICE_POSITIONS: dict[Any, int] = {Tensor.to: 1, torch._C._nn._parse_to: 0, torch.device: 0}


def names_cuda(device: Any) -> bool:
    """Whether this device argument means a CUDA device. Torch takes a bare index for one."""
    if isinstance(device, (str, torch.device)):
        return re.fullmatch(r"cuda(:\d+)?", str(device)) is not None
    return type(device) is int


class CudaAlias(TorchFunctionMode):
    """While it is entered, what this thread would put on a CUDA device goes to `target`."""

    def __init__(self, target: str) -> None:
        super().__init__()
        self.target = target

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func is Tensor.cuda:
            return args[0].to(self.target, memory_format=kwargs.get("memory_format", torch.preserve_format))
        if names_cuda(kwargs.get("device")):
            kwargs["device"] = self.target
        position = _DEVICE_POSITIONS.get(func, len(args))
        if position < len(args) and names_cuda(args[position]):
            args = (*args[:position], self.target, *args[position + 1 :])
        return func(*args, **kwargs)
