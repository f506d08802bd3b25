"""Tell whether an attribute's tensors are views or copies of a model's weights."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from lightning_devguard.compat.torch import BUFFERS, PARAMETERS, UNSAVED_BUFFERS
from lightning_devguard.state import tree
from lightning_devguard.state.digests import digest


def _is_dense(tensor: Tensor | None) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and tensor.numel() > 0  # type: ignore[union-attr]


def _held(value: Any) -> list[Tensor]:
    # The walk of any other class would call its methods.
    is_open = type(value).__module__ in ("builtins", "collections", "torch")
    return [tensor for tensor in (tree.bare_tensors(value) if is_open else None) or () if _is_dense(tensor)]


class Weights:
    """The parameters and saved buffers of some layers. They are read only once an attribute holds tensors."""

    def __init__(self, layers: Iterable[Any]) -> None:
        self._layers = layers

    @functools.cached_property
    def _tensors(self) -> list[Tensor]:
        found: list[Tensor] = []
        for state in (vars(layer) for layer in self._layers if issubclass(type(layer), nn.Module)):
            buffers = [buffer for name, buffer in state[BUFFERS].items() if name not in state[UNSAVED_BUFFERS]]
            found += filter(_is_dense, (*state[PARAMETERS].values(), *buffers))
        return found

    @functools.cached_property
    def _addresses(self) -> set[int]:
        return {tensor.untyped_storage().data_ptr() for tensor in self._tensors}

    @functools.cached_property
    def _is_trained(self) -> dict[str, bool]:
        """By the digest of each weight."""
        return {digest(tensor.detach()): tensor.requires_grad for tensor in self._tensors}

    def are_viewed_by(self, value: Any) -> bool:
        return any(tensor.untyped_storage().data_ptr() in self._addresses for tensor in _held(value))

    def are_copied_by(self, value: Any) -> bool:
        """Whether every tensor in `value` equals a weight, and one of those is being trained."""
        held = _held(value)
        shapes = {tensor.shape for tensor in self._tensors} if held else set()
        if not held or any(tensor.shape not in shapes for tensor in held) or self.are_viewed_by(value):
            return False
        found = [self._is_trained.get(digest(tensor.detach())) for tensor in held]
        return None not in found and any(found)
