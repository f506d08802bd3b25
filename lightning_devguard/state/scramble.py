"""Give a tensor other values, to see whether a result depends on it or whether a load brings its values back."""

from collections.abc import Sequence

import torch
from torch import Tensor


def made_up(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Small positive values, which suit a variance too. No global random generator is used."""
    generator = torch.Generator().manual_seed(0)
    return (torch.rand(tuple(shape), generator=generator) * 0.1).to(dtype)


def scramble(tensor: Tensor) -> None:
    """Change the values in place. Integers are only moved, so that indices stay in range."""
    tensor = tensor.detach()
    moved = tensor.flatten().roll(1).view(tensor.shape)
    if tensor.is_floating_point():
        moved = 1.5 * moved + made_up(tensor.shape, tensor.dtype)
    tensor.copy_(moved)
