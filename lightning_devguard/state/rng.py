"""Give the global random streams their place back."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch


def device_module(device: torch.device | None) -> Any:
    """The torch module that holds this device's stream, or None if it has none of its own."""
    return None if device is None or device.type in ("cpu", "meta") else torch.get_device_module(device.type)


@contextlib.contextmanager
def fork_rng(device: torch.device | None) -> Iterator[None]:
    """Undo all draws on the host and `device`. Lightning's `isolate_rng` wakes all GPUs and misses other devices."""
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        if (module := device_module(device)) is not None:
            stack.callback(module.set_rng_state, module.get_rng_state(device), device)
        yield
