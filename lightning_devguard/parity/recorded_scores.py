"""The scores that ModelCheckpoint wrote into a file, held against what that file gives now."""

import os
from collections.abc import Mapping
from typing import Any

from lightning_devguard.findings import Finding

_WORSE_BY = 0.05


def recorded_scores(checkpoint: Mapping[str, Any], path: str) -> dict[str, tuple[float, bool]]:
    """The score that ModelCheckpoint gave this very file, and whether higher is better, by the metric's name."""
    scores = {}
    for name, state in (checkpoint.get("callbacks") or {}).items():
        if "ModelCheckpoint" in str(name) and state.get("monitor") and state.get("current_score") is not None:
            # In a last file, the current score may be that of an earlier one. A renamed file could be a last file.
            is_scored = os.path.basename(path) in map(os.path.basename, state.get("best_k_models", ()))
            if is_scored or not state.get("last_model_path"):
                scores[state["monitor"]] = float(state["current_score"]), "'mode': 'max'" in str(name)
    return scores


def worse_than_recorded(
    scores: Mapping[str, tuple[float, bool]], logged: Mapping[str, tuple[str, Any]]
) -> list[Finding]:
    """A model that lost state in the save has lost it on both sides of a check. Only the recorded score shows that."""
    notes = []
    for name, (score, higher_is_better) in scores.items():
        if (value := logged.get(name, ("", None))[1]) is None:
            continue
        if (score - float(value)) * (1 if higher_is_better else -1) > _WORSE_BY * abs(score):
            message = (
                f"{name} is {float(value):.4g} now, and the file records {score:.4g}. If the data is the same, the "
                "trained model had state or weights that the file lacks, or the score belongs to other weights."
            )
            fix = "train for one epoch under DeviceGuard, which sees the trained model and names what is lost."
            notes.append(Finding("note", "worse-than-recorded", name, message, fix))
    return notes
