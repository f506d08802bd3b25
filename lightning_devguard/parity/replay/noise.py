"""Replays with noise in every layer. They show what rounding may cost, and which results the model has a part in."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_devguard.compat.torch import EveryResult
from lightning_devguard.parity.record.eval_record import RETURNED, OutputKey
from lightning_devguard.parity.record.intercept import Arguments, OutputHook
from lightning_devguard.parity.record.precision import no_fused_transformer
from lightning_devguard.parity.replay.target import Override, Replay, Target, changes
from lightning_devguard.state import modules, tree
from lightning_devguard.state.unsaved import StateKey

_RUINOUS = 2.0


def _perturbed(tensor: Tensor, eps: float, generator: np.random.Generator) -> Tensor:
    """About `tensor * (1 + eps * randn)`. NumPy draws, since torch's random functions are refused under `vmap`."""
    factor = np.exp(eps * generator.standard_normal(tuple(tensor.shape), np.float32))
    noisy = (tensor * torch.as_tensor(factor)).to(tensor.dtype)
    return torch.where(tensor.abs() <= 1, noisy.clamp(-1, 1), noisy)  # a probability must stay one that losses accept


def layer_noise(eps: float, seed: int) -> OutputHook:
    """Adds relative noise to the output of each module that calls no other. A negative `eps` mirrors the noise."""
    generator = np.random.default_rng(seed)

    def add_noise(module: nn.Module, arguments: Arguments, output: Any, is_leaf: bool) -> Any:
        if not is_leaf or modules.is_torchmetric(module):
            return None
        tensors = [t for _, t in tree.tensors(output, "", budget=100) if t.is_floating_point() and not t.is_nested]
        noisy = [(tensor, _perturbed(tensor, eps, generator)) for tensor in tensors if tensor.layout is torch.strided]
        return tree.replace(output, noisy)

    return add_noise


def run_with_noise(target: Target, overrides: Sequence[Override], batches: int, eps: float, seed: int) -> Replay:
    """A replay under `layer_noise`. If its steps call no module, the parameters get the noise instead."""
    calls, add_noise = [], layer_noise(eps, seed)

    def hook(module: nn.Module, *rest: Any) -> Any:
        calls.append(not modules.is_torchmetric(module))
        return add_noise(module, *rest)

    with no_fused_transformer():
        replay = target.run(overrides, batches, hook=hook)
    if any(calls):
        return replay
    generator = np.random.default_rng(seed)
    parameters = {
        modules.plain_name(k): p.detach() for k, p in target.module.named_parameters() if p.is_floating_point()
    }
    noisy = [Override(StateKey("weight", "", k), _perturbed(p, eps, generator).clone) for k, p in parameters.items()]
    return target.run([*overrides, *noisy], batches)


def run_rounded(target: Target, overrides: Sequence[Override], batches: int, eps: float) -> Replay:
    """A replay in which every operator rounds its result to `eps`. It sees the arithmetic between layers, too."""
    dropped = 24 + round(math.log2(eps))  # of float32's bits

    def rounded(tensor: Tensor) -> Tensor:
        if tensor.dtype != torch.float32 or tensor.layout is not torch.strided or not tensor.dim() or tensor.is_nested:
            return tensor
        return ((tensor.view(torch.int32) + (1 << dropped - 1)) & -(1 << dropped)).view(torch.float32)

    with no_fused_transformer(), EveryResult(rounded):
        return target.run(overrides, batches)


def results_of_the_model(target: Target, overrides: Sequence[Override], batches: int) -> set[OutputKey | str]:
    """The outputs and metrics that depend on what the model computes, unlike a counter, a clock or a learning rate."""
    plain = target.run(overrides, batches)
    found: set[OutputKey | str] = set()
    for seed in (1, 2):
        ruined = run_with_noise(target, overrides, batches, _RUINOUS, seed)
        found |= {place.key for place in changes(plain, ruined)}
        if ruined.error is not None:  # a step that checks its numbers can tell nothing more
            found |= {place.key for place in changes(plain, plain, tolerance=-1)}
    unsteady = {place.key for place in changes(plain, target.run(overrides, batches), tolerance=0)}
    model_is_unsteady = any(isinstance(key, OutputKey) and key.layer != RETURNED for key in unsteady)
    return found if model_is_unsteady else found - unsteady
