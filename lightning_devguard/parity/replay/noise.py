"""Replays with noise in every layer. They show what rounding may cost, and which results the model has a part in."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import nn

from lightning_devguard.parity.checks.gaps import ResultKey, gaps, is_layer_output
from lightning_devguard.parity.record.noise import layer_noise, perturbed, rounding_every_result
from lightning_devguard.parity.record.precision import no_fused_transformer
from lightning_devguard.parity.replay.target import Override, Replay, Scope, Target, changes, weight_override
from lightning_devguard.state import modules

_RUINOUS = 2.0
_FUSED_LAYERS = (nn.TransformerEncoderLayer, nn.MultiheadAttention)


def run_unfused(target: Target, overrides: Sequence[Override], scope: Scope) -> Replay:
    """What a disturbed replay is held against. Torch's fused transformer path takes no noise, so neither uses it."""
    if not any(isinstance(layer, _FUSED_LAYERS) for layer in target.module.modules()):
        return target.plain(overrides, scope)
    with no_fused_transformer():
        return target.run(overrides, scope)


def _noisy_parameters(model: nn.Module, eps: float, seed: int) -> list[Override]:
    generator = np.random.default_rng(seed)
    return [
        weight_override(modules.plain_name(key), perturbed(parameter.detach(), eps, generator))
        for key, parameter in model.named_parameters()
        if parameter.is_floating_point()
    ]


def run_with_noise(target: Target, overrides: Sequence[Override], scope: Scope, eps: float, seed: int) -> Replay:
    """A replay under `layer_noise`. If its steps call no module, the parameters get the noise instead."""
    add_noise = layer_noise(eps, seed)
    calls_a_layer = False

    def hook(module: nn.Module, *rest: Any) -> Any:
        nonlocal calls_a_layer
        calls_a_layer |= not modules.is_torchmetric(module)
        return add_noise(module, *rest)

    with no_fused_transformer():
        replay = target.run(overrides, scope, hook=hook)
    if calls_a_layer:
        return replay
    return target.run([*overrides, *_noisy_parameters(target.module, eps, seed)], scope)


def run_rounded(target: Target, overrides: Sequence[Override], scope: Scope, eps: float) -> Replay:
    with no_fused_transformer(), rounding_every_result(eps):
        return target.run(overrides, scope)


def unsteady_results(target: Target, overrides: Sequence[Override], scope: Scope) -> set[ResultKey]:
    """The results that differ between two equal runs, as a clock does. Empty if the model's own outputs differ too."""
    plain = target.plain(overrides, scope)
    unsteady = {place.key for place in changes(plain, target.run(overrides, scope), tolerance=0)}
    return set() if any(map(is_layer_output, unsteady)) else unsteady


def results_of_the_model(target: Target, overrides: Sequence[Override], scope: Scope) -> set[ResultKey]:
    """The outputs and metrics that depend on what the model computes, unlike a counter, a clock or a learning rate."""
    plain = target.plain(overrides, scope)
    found: set[ResultKey] = set()
    for seed in (1, 2):
        ruined = run_with_noise(target, overrides, scope, _RUINOUS, seed)
        # A step that checks its numbers and raises can tell nothing more, so then every result counts.
        moved = changes(plain, ruined) if ruined.error is None else gaps(plain.record, plain.record)
        found |= {place.key for place in moved}
    return found - unsteady_results(target, overrides, scope)
