"""What a copy of a model cannot vouch for: tensors that the file lacks and the copy merely inherited."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lightning_devguard.parity.record.eval_record import OutputKey
from lightning_devguard.parity.replay.target import Override, Replay, Target, changes
from lightning_devguard.state import modules, tree
from lightning_devguard.state.unsaved import StateKey, unsaved_state


def _is_shuffled(value: Any) -> bool:
    is_integers = type(value) in (list, tuple) and len(value) > 4 and all(type(item) is int for item in value)
    return is_integers and len(set(value)) == len(value) and sorted(value) not in (list(value), list(value)[::-1])


def _is_pattern(mask: Tensor) -> bool:
    """A causal or banded mask is constant along its diagonals, and a plain one has at most one edge."""
    if mask.dim() > 1 and min(mask.shape[-2:]) > 1:
        return torch.equal(mask[..., 1:, 1:], mask[..., :-1, :-1])
    return int((mask.flatten()[1:] != mask.flatten()[:-1]).sum()) <= 1


def _scramble(value: Any) -> Any:
    if _is_shuffled(value):
        return value[1:] + value[:1]
    for _, leaf in tree.walk(value, "").leaves:
        for item in leaf.parameters() if isinstance(leaf, nn.Module) else (leaf,):
            if _may_be_random(item):
                tensor = torch.as_tensor(item).detach()
                mixed = tensor.flatten().roll(1).view(tensor.shape)
                tensor.copy_(mixed * 1.5 if tensor.is_floating_point() else mixed)
    return value


def _may_be_random(value: Any) -> bool:
    """Constants, regular masks and progressions, such as a ladder of frequencies, are the same in every process."""
    if not (isinstance(value, Tensor) or getattr(getattr(value, "dtype", None), "kind", "O") in "fiu"):
        return False
    tensor = torch.as_tensor(value).detach()
    if tensor.layout != torch.strided or tensor.is_complex():
        return False
    values = tensor.flatten().double()
    if len(values) == 1:
        return tensor.is_floating_point() and bool(values * 1000 != (values * 1000).round()) and tensor.dim() > 0
    if len(values.unique()) <= 2:
        return not _is_pattern(tensor)
    return not (_is_evenly_spaced(values) or _is_evenly_spaced(values.log()))


def _is_evenly_spaced(values: Tensor) -> bool:
    steps = values.diff()
    return torch.allclose(steps, steps.mean(), rtol=1e-4, atol=0)


def inherited_unsaved_tensors(target: Target, as_loaded: Replay, skip: Callable[[StateKey], bool]) -> list[StateKey]:
    """The unsaved tensors that the output depends on. A copy of the model has them right; a rebuilt one might not."""
    model, batches = target.module, as_loaded.record.batches
    own, saved = set(model.modules()), {id(tensor) for tensor in modules.saved_tensors(model).values()}

    def holds_one(value: Any) -> bool:
        leaves = [leaf for _, leaf in tree.walk(value, "").leaves]
        stray = [p for leaf in leaves if isinstance(leaf, nn.Module) and leaf not in own for p in leaf.parameters()]
        return _is_shuffled(value) or any(id(leaf) not in saved and _may_be_random(leaf) for leaf in (*leaves, *stray))

    def scrambled(key: StateKey) -> Any:
        return _scramble(unsaved_state(model)[key])  # inside a run it is a copy, and may be written to

    def matters(keys: list[StateKey]) -> bool:
        replay = target.run([Override(key, functools.partial(scrambled, key)) for key in keys], batches)
        steps = plain.record.by_position()
        changed = changes(plain, replay).keys() - unsteady
        return bool(replay.error) or any(
            isinstance(key, OutputKey) and steps[loader, batch].outputs[key].shape for loader, batch, key in changed
        )

    state = unsaved_state(model)
    candidates = [
        key for key in state if key.place in ("attribute", "buffer") and not skip(key) and holds_one(state[key])
    ]
    if not candidates:
        return []
    plain = target.run((), batches)
    unsteady = changes(plain, target.run((), batches))
    return ([key for key in candidates[:16] if matters([key])] or candidates) if matters(candidates) else []
