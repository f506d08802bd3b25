"""Recognise the values through which a script chooses its device."""

import re
from typing import Any

import torch

_SWITCH = re.compile(r"(?:^|_)(?:cuda|gpu|mps)(?:$|_)", re.IGNORECASE)


def names_a_device(value: Any, trained_on: str) -> bool:
    """Whether `value` is an accelerator, such as "cuda:0". `trained_on` adds the run's own kind."""
    kinds = {"cuda", "mps", "xpu", trained_on.partition(":")[0]} - {"cpu"}
    return isinstance(value, (str, torch.device)) and re.sub(r":\d+$", "", str(value)) in kinds


def is_device_switch(name: str, value: Any) -> bool:
    """Whether this is a variable like `USE_CUDA = torch.cuda.is_available()`, and is on."""
    return value is True and _SWITCH.search(name) is not None
