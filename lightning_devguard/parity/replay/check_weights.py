"""Compare the reloaded model's saved tensors, allowing for what its own `eval()` and start hooks do to them."""

import dataclasses

import torch
from torch import Tensor

from lightning_devguard.findings import Finding, format_names
from lightning_devguard.parity.checks.weights import (
    Expected,
    WeightsResult,
    compare_weights,
    expected_weights,
    matches,
)
from lightning_devguard.parity.record.reference import LiveWeights
from lightning_devguard.parity.replay.target import START_HOOKS_ONLY, Target
from lightning_devguard.state import modules
from lightning_devguard.state.checksums import WeightSnapshot


def _is_reproduced(live: Tensor, before: Tensor, after: Tensor) -> bool:
    """Whether the change from `before` to `after` has come close to the live sample of a tensor."""
    rounding = torch.finfo(live.dtype).eps if live.is_floating_point() else 0.0
    live = live.double()
    distance_before = (before[: len(live)].double() - live).norm()
    distance_after = (after[: len(live)].double() - live).norm()
    return bool(distance_after <= 0.05 * distance_before + rounding * live.norm())


def _not_swapped_by_the_model(live: LiveWeights, expected: Expected, target: Target) -> list[str]:
    """Leave out the tensors that `eval()` and the start hooks change here too, as a layer that merges weights does."""
    prepared = target.plain((), START_HOOKS_ONLY).weights if expected.swapped else None
    if prepared is None:
        return expected.swapped
    loaded = WeightSnapshot(modules.saved_tensors(target.module))
    before = loaded.values(expected.swapped)
    after = prepared.values(loaded.changed_keys(prepared))
    return [
        key
        for key in expected.swapped
        if key not in after or (expected.validated and not _is_reproduced(live.swapped[key], before[key], after[key]))
    ]


def changed_again(live: LiveWeights, target: Target) -> list[Finding]:
    """Name the tensors that the file holds as they were validated, and that `eval()` or a start hook then changes."""
    prepared = target.plain((), START_HOOKS_ONLY).weights
    if prepared is None:
        return []
    changed = WeightSnapshot(modules.saved_tensors(target.module)).changed_keys(prepared)
    keys = [key for key in changed if matches(live.validated or {}, target.saved, key, live)]
    if not keys:
        return []
    message = (
        f"{format_names(keys)} was saved as eval() or a start hook had left it, such as with an adapter merged in. "
        "After a reload that change is made a second time, so the outputs are not the validated ones."
    )
    fix = (
        "undo the change in on_validation_epoch_end, which comes before ModelCheckpoint saves. For a layer that merges "
        "in eval(), call its train() there."
    )
    return [Finding("error", "saved-merged", keys[0], message, fix)]


def _was_only_rounded(saved: Tensor, loaded: Tensor) -> bool:
    return saved.dtype == torch.float64 and loaded.dtype == torch.float32 and torch.equal(saved.float(), loaded)


def _restore_float64(target: Target) -> list[Finding]:
    """Loading a float64 file builds a float32 model. Give it the file's values, if rounding is all that it lost."""
    loaded = modules.saved_tensors(target.module)
    rounded = [key for key in loaded if key in target.saved and _was_only_rounded(target.saved[key], loaded[key])]
    if not rounded:
        return []
    widened = modules.saved_tensors(target.module.to(torch.float64))
    for key in rounded:
        widened[key].data = target.saved[key].clone()
    message = "The file is float64, but loading it builds a float32 model. It was checked in float64."
    return [Finding("note", "precision", rounded[0], message, "load it with load_model.")]


def check_weights(live: LiveWeights, target: Target) -> WeightsResult:
    notes = _restore_float64(target)
    expected = expected_weights(live, target.saved)
    expected = dataclasses.replace(expected, swapped=_not_swapped_by_the_model(live, expected, target))
    reloaded = modules.saved_tensors(target.module)
    scrambled = set(map(id, target.scrambled))
    made_up = {key for key, tensor in reloaded.items() if id(tensor) in scrambled}
    result = compare_weights(live, expected, reloaded, target.saved, made_up)
    return dataclasses.replace(result, findings=[*notes, *result.findings])
