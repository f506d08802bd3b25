"""Torch's TransformerEncoder has two paths, which return other values at padded positions.

In eval mode it drops the padding and returns zeros there. Under CUDA's autocast it does not. So a model that is
validated in mixed precision, and that reads those positions, computes something else on the CPU.
"""

import dataclasses
from typing import Any

from torch import nn

from lightning_devguard.findings import Finding
from lightning_devguard.parity.checks.gaps import Place, output_errors, sketch_at
from lightning_devguard.parity.checks.limits import METRIC_LIMIT
from lightning_devguard.parity.record.intercept import Arguments
from lightning_devguard.parity.replay.judge import Comparison
from lightning_devguard.parity.replay.target import Override, Replay, changes
from lightning_devguard.state import modules
from lightning_devguard.state.unsaved import StateKey


def _worst_error(comparison: Comparison) -> float:
    return max(output_errors(comparison.live, comparison.replay.record).values(), default=0.0)


def _is_by_position(place: Place, replay: Replay, grids: set[tuple[int, ...]]) -> bool:
    """Whether the result has an entry for each position, of which the padded ones may well be ignored later."""
    if isinstance(place.key, str):
        return False
    shape = sketch_at(replay.record, place).shape
    return any(shape[:2] in (grid, grid[::-1]) or shape[:1] == (grid[0] * grid[1],) for grid in grids)


def _finding(path: str, reaches_results: bool, error: float) -> Finding:
    message = (
        f"{path} (TransformerEncoder) returns zeros at padded positions on the CPU, but returned other values there "
        "in the live validation, as it does under CUDA's autocast"
    )
    if not reaches_results:
        return Finding("note", "padded-positions", path, f"{message}. Nothing that the step logs depends on them.")
    message += f". The model reads those positions, so its reloaded output differs by {error:.2g} (relative)."
    fix = "pass it enable_nested_tensor=False, or mask the padded positions of its output before you pool them."
    return Finding("error", "device-divergence", path, message, fix)


def on_the_live_path(comparison: Comparison) -> tuple[Comparison, list[Finding]]:
    """If the live encoders kept their padding, the comparison with a replay that does so too, and what that means."""
    layers = modules.layers(comparison.target.module)
    paths = [path for path, layer in layers.items() if getattr(layer, "use_nested_tensor", False)]
    if not paths:
        return comparison, []
    grids: set[tuple[int, ...]] = set()

    def note_grid(module: nn.Module, arguments: Arguments, output: Any, is_leaf: bool) -> None:
        if isinstance(module, nn.TransformerEncoder):
            grids.add(tuple(output.shape[:2]))

    keep_padding = [Override(StateKey("attribute", path, "use_nested_tensor"), bool) for path in paths]
    overrides = [*comparison.overrides, *keep_padding]
    replay = comparison.target.run(overrides, comparison.scope, hook=note_grid)
    padded = dataclasses.replace(comparison, replay=replay, overrides=overrides)
    error = _worst_error(comparison)
    moved = changes(replay, comparison.replay, METRIC_LIMIT)
    if replay.error is not None or not moved or 2 * _worst_error(padded) >= error:
        return comparison, []
    reaches_results = not all(_is_by_position(place, replay, grids) for place in moved)
    return padded, [_finding(paths[0] or "the model", reaches_results, error)]
