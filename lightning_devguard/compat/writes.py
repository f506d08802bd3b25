"""Stop an operator before it writes into certain tensors. Only an operator's private schema says what it writes to."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from lightning_devguard.compat.torch import TorchDispatchMode


def _address(value: Any) -> int | None:
    is_plain = type(value) in (Tensor, torch.nn.Parameter) and value.layout is torch.strided
    return value.untyped_storage().data_ptr() if is_plain else None


class ReadOnly(TorchDispatchMode):
    """Raises in place of any write into the memory of `tensors`, through whichever view. `was_hit` tells of one."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        super().__init__()
        self.was_hit = False
        self._addresses = {_address(tensor) for tensor in tensors} - {None, 0}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func._schema.is_mutable and any(_address(one) in self._addresses for one in _written(func, args, kwargs)):
            self.was_hit = True
            raise RuntimeError("the model writes into its own weights")
        return func(*args, **kwargs)


def _written(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    written: list[Any] = []
    for position, argument in enumerate(func._schema.arguments):
        if argument.alias_info is not None and argument.alias_info.is_write:
            value = args[position] if position < len(args) else kwargs.get(argument.name)
            written += value if isinstance(value, (list, tuple)) else [value]
    return written
