"""What a copy of a model cannot vouch for: tensors that the file lacks and the copy merely inherited."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lightning_devguard.parity.replay.influence import influential
from lightning_devguard.parity.replay.target import Override, Scope, Target
from lightning_devguard.state import modules, tree
from lightning_devguard.state.scramble import scramble
from lightning_devguard.state.unsaved import StateKey, unsaved_state


def _is_shuffled(value: Any) -> bool:
    if type(value) not in (list, tuple) or len(value) <= 4 or any(type(item) is not int for item in value):
        return False
    items = list(value)
    return len(set(items)) == len(items) and sorted(items) not in (items, items[::-1])


def _is_pattern(mask: Tensor) -> bool:
    """A causal or banded mask is constant along its diagonals, and a plain one has at most one edge."""
    if mask.dim() > 1 and min(mask.shape[-2:]) > 1:
        return torch.equal(mask[..., 1:, 1:], mask[..., :-1, :-1])
    return int((mask.flatten()[1:] != mask.flatten()[:-1]).sum()) <= 1


def _is_evenly_spaced(values: Tensor) -> bool:
    steps = values.diff()
    return torch.allclose(steps, steps.mean(), rtol=1e-4, atol=0)


def _may_be_random(tensor: Tensor) -> bool:
    """Constants, regular masks and progressions, such as a ladder of frequencies, are the same in every process."""
    if tensor.layout != torch.strided or tensor.is_complex():
        return False
    values = tensor.detach().flatten().double()
    if len(values) == 1:
        is_round = bool(values * 1000 == (values * 1000).round())
        return tensor.dim() > 0 and not is_round
    if len(values.unique()) <= 2:
        return not _is_pattern(tensor)
    return not (_is_evenly_spaced(values) or _is_evenly_spaced(values.log()))


def _unsaved_tensors(value: Any, model: nn.Module) -> list[Tensor]:
    """The tensors, arrays and layers' weights in `value` that are none of the model's saved ones, sharing memory."""
    found: list[Tensor] = []
    for _, leaf in tree.walk(value, "").leaves:
        if isinstance(leaf, nn.Module):
            found += leaf.parameters()
        elif isinstance(leaf, Tensor) or getattr(getattr(leaf, "dtype", None), "kind", "O") in "fiu":
            found.append(torch.as_tensor(leaf))
    saved = set(map(id, modules.stored_tensors(model).values())) if found else set()
    return [tensor for tensor in found if id(tensor) not in saved]


def looks_random(value: Any, model: nn.Module) -> bool:
    return _is_shuffled(value) or any(map(_may_be_random, _unsaved_tensors(value, model)))


def _scrambled(model: nn.Module, key: StateKey) -> Any:
    value = unsaved_state(model)[key]  # inside a run it is a copy, and may be written to
    if _is_shuffled(value):
        return value[1:] + value[:1]
    for tensor in filter(_may_be_random, _unsaved_tensors(value, model)):
        scramble(tensor)
    return value


def as_if_drawn_again(model: nn.Module, key: StateKey) -> Override:
    """An override with other numbers wherever the value looks random."""
    return Override(key, functools.partial(_scrambled, model, key))


def inherited_unsaved_tensors(target: Target, scope: Scope, skip: Callable[[StateKey], bool]) -> list[StateKey]:
    """The unsaved tensors that the output depends on. A copy of the model has them right; a rebuilt one might not."""
    model = target.module
    trials = [
        as_if_drawn_again(model, key)
        for key, value in unsaved_state(model).items()
        if key.place in ("attribute", "buffer") and not skip(key) and looks_random(value, model)
    ]
    return [trial.key for trial in influential(target, (), trials, scope)]
