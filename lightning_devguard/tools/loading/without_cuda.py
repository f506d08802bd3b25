"""Run a constructor that names CUDA on a machine that has none."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from lightning_devguard.compat.cuda_alias import cuda_as, names_cuda
from lightning_devguard.simulation.cuda_functions import driver_functions, tensor_types

# What a constructor may call in `torch.cuda`, where no torch function mode sees it.
_STAND_INS = driver_functions() | {name: getattr(torch, name) for name in tensor_types()}
# Two threads must not take each other's stand-ins for torch's own.
_LOCK = threading.RLock()


@contextlib.contextmanager
def cuda_as_cpu() -> Iterator[None]:
    """Put on the CPU what the block asks for on a CUDA device. Afterwards torch is as it was.

    With a GPU this does nothing. The code runs there as written, and a device that it remembers stays right for a
    user who moves the model back.
    """
    if torch.cuda.is_available():
        yield
        return
    with _LOCK, cuda_as("cpu"):
        originals = {name: getattr(torch.cuda, name) for name in _STAND_INS}
        vars(torch.cuda).update(_STAND_INS)
        try:
            yield
        finally:
            vars(torch.cuda).update(originals)


def usable_device(value: Any) -> Any:
    """The CPU in place of a CUDA device, or its name, that this machine lacks. Any other value as it is."""
    if not isinstance(value, (str, torch.device)) or not names_cuda(value) or torch.cuda.is_available():
        return value
    return "cpu" if isinstance(value, str) else torch.device("cpu")


def forget_cuda(model: nn.Module) -> None:
    """Change attributes such as `self.dev = "cuda"`, which `forward` would go on to use."""
    for module in model.modules():
        vars(module).update({name: usable_device(value) for name, value in vars(module).items()})
