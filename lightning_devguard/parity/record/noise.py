"""Disturb a model as it runs, to learn how far rounding or other random numbers can move its results."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_devguard.compat.torch import EveryResult, TorchDispatchMode
from lightning_devguard.parity.record.intercept import Arguments, OutputHook
from lightning_devguard.state import modules, tree

# The noise that stands for float32's own rounding.
ROUNDING_NOISE = 1e-6


def perturbed(tensor: Tensor, eps: float, generator: np.random.Generator) -> Tensor:
    """About `tensor * (1 + eps * randn)`. NumPy draws, since torch's random functions are refused under `vmap`."""
    factor = np.asarray(generator.standard_normal(tuple(tensor.shape), np.float32))
    factor *= eps
    noisy = (tensor * torch.from_numpy(np.exp(factor, out=factor))).to(tensor.dtype)
    del factor  # a language model's logits are large
    was_probability = (tensor >= -1) & (tensor <= 1)  # it must stay one that losses accept
    return torch.where(was_probability, noisy.clamp(-1, 1), noisy)


def _takes_noise(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.layout is torch.strided and not tensor.is_nested


def layer_noise(eps: float, seed: int) -> OutputHook:
    """Adds relative noise to the output of each module that calls no other. A negative `eps` mirrors the noise."""
    generator = np.random.default_rng(seed)

    def add_noise(module: nn.Module, arguments: Arguments, output: Any, is_leaf: bool) -> Any:
        if not is_leaf or modules.is_torchmetric(module):
            return None
        tensors = [tensor for _, tensor in tree.tensors(output, "", budget=100) if _takes_noise(tensor)]
        return tree.replace(output, [(tensor, perturbed(tensor, eps, generator)) for tensor in tensors])

    return add_noise


def rounding_every_result(eps: float) -> contextlib.AbstractContextManager[Any]:
    """Every operator rounds its result to `eps`. Unlike `layer_noise`, this reaches the arithmetic between layers."""
    dropped_bits = 24 + round(math.log2(eps))

    def rounded(tensor: Tensor) -> Tensor:
        if tensor.dtype != torch.float32 or not tensor.dim() or not _takes_noise(tensor):
            return tensor
        bits = tensor.view(torch.int32) + (1 << (dropped_bits - 1))
        return (bits & -(1 << dropped_bits)).view(torch.float32)

    return EveryResult(rounded)


class OtherDraws(TorchDispatchMode):
    """Gives each operator that draws random numbers other ones, even where the code has just set a seed.

    This is what another device does to seeded noise: one seed gives other numbers on a GPU than on the CPU.
    """

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._seeds = np.random.default_rng(seed)

    def __torch_dispatch__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in getattr(func, "tags", ()):
            return func(*args, **kwargs)
        generator = kwargs.get("generator") or torch.default_generator
        before = generator.get_state()
        result = func(*args, **kwargs)
        if torch.equal(generator.get_state(), before):  # attention has the tag also without dropout
            return result
        generator.manual_seed(int(self._seeds.integers(1 << 31)))
        return func(*args, **kwargs)
