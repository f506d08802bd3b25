"""Turn an attribute's value into data that `weights_only=True` accepts, and back, without losing its type."""

import json
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

_JSON = frozenset({bool, int, float, str, type(None)})
_CONTAINERS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "dict": dict}
# Only the kind of a generator is kept here. Its state is restored with all other random state.
_GENERATORS: dict[type, Callable[[], Any]] = {
    torch.Generator: torch.Generator,
    random.Random: random.Random,
    np.random.RandomState: np.random.RandomState,
    np.random.Generator: np.random.default_rng,
}


class Encoder:
    """Encodes values until they add up to `budget` bytes. It raises ValueError beyond that, and for other types."""

    def __init__(self, budget: int) -> None:
        self._left = budget

    def encode(self, value: Any) -> tuple[str, Any]:
        kind = type(value)
        self._spend(100)  # each value takes time to write and read
        if kind in _JSON or (kind is list and _JSON.issuperset(map(type, value))):
            self._spend(len(text := json.dumps(value)))
            return "json", text
        if kind is torch.Tensor:
            self._spend(value.nbytes)
            return "tensor" if value.device.type == "cpu" else "device", value.detach().to("cpu", copy=True)
        if isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "biuf":
            self._spend(value.nbytes)
            return "array" if isinstance(value, np.ndarray) else "scalar", torch.from_numpy(np.array(value))
        if kind in _CONTAINERS.values():
            return kind.__name__, [self.encode(item) for item in (value.items() if kind is dict else value)]
        if kind in _GENERATORS:
            return "generator", f"{kind.__module__}.{kind.__name__}"
        raise ValueError(f"{kind.__name__} is not plain data")

    def _spend(self, nbytes: int) -> None:
        if nbytes > self._left:
            raise ValueError("the values are too large")
        self._left -= nbytes


def decode(encoded: tuple[str, Any], device: torch.device) -> Any:
    """A tensor that was not on the CPU goes to `device`."""
    kind, data = encoded
    if kind in _CONTAINERS:
        return _CONTAINERS[kind](decode(item, device) for item in data)
    if kind == "json":
        return json.loads(data)
    if kind == "generator":
        return next(make() for cls, make in _GENERATORS.items() if data == f"{cls.__module__}.{cls.__name__}")
    if kind in ("array", "scalar"):
        return data.numpy() if kind == "array" else data.numpy()[()]
    return data.to(device) if kind == "device" else data
