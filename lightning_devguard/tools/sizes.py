"""Where a checkpoint's bytes are: in the weights, in the optimizer's state, or elsewhere."""

import sys
from collections.abc import Mapping
from typing import Any

import torch

from lightning_devguard.files.find_weights import Weights
from lightning_devguard.files.placeholders import contents
from lightning_devguard.state import tree


def divide_bytes(content: Any, chosen: list[Weights], total: int) -> tuple[dict[str, int], str | None]:
    """The bytes of each part, and the top-level entry whose tensors are most of the rest, if the rest is large."""
    counted: set[int] = set()
    weights = _new_bytes([each.state for each in chosen], counted)
    optimizer = _new_bytes(_optimizers(content, depth=3), counted)
    # Tensors can add up to more than a file that is compressed, or that has tensors without data.
    if not chosen or weights + optimizer > total:
        return {}, None
    rest = total - weights - optimizer
    others = {key: _new_bytes(value, counted) for key, value in content.items()} if isinstance(content, Mapping) else {}
    largest = max(others, key=others.__getitem__, default=None)
    is_notable = largest is not None and 2 * others[largest] > rest > total / 10
    return {"weights": weights, "optimizer": optimizer, "rest": rest}, str(largest) if is_notable else None


def _optimizers(value: Any, depth: int) -> list[Any]:
    value = contents(value)
    if isinstance(value, Mapping) and "param_groups" in value:
        return [value]
    inner = value.values() if isinstance(value, Mapping) else value if isinstance(value, (list, tuple)) else ()
    return [found for item in inner for found in _optimizers(item, depth - 1)] if depth else []


def _new_bytes(value: Any, counted: set[int]) -> int:
    """The bytes under `value` that were not counted yet. Tied weights and views share a storage, stored once."""
    sizes = {}
    for _, tensor in tree.tensors(value, "", budget=sys.maxsize):
        if tensor.layout is not torch.strided:
            continue
        if tensor.is_meta:
            sizes[id(tensor)] = tensor.nbytes
        else:
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
    total = sum(size for identity, size in sizes.items() if identity not in counted)
    counted.update(sizes)
    return total
