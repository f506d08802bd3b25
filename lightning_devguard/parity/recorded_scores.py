"""The scores that a file was given in training, and how far a later evaluation falls short of them."""

import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

_LOWER_IS_BETTER = re.compile(r"loss|error|(^|[^a-z])(err|mse|mae|rmse|nll|ppl|perplexity|wer|cer)($|[^a-z])")
_HIGHER_IS_BETTER = re.compile(r"accuracy|(^|[^a-z])(acc|f1|auc|auroc|iou|miou|dice|map|r2|psnr|bleu)($|[^a-z])")
# Near zero, a large relative change may be rounding.
_LEAST_DIFFERENCE = 1e-3


@dataclass(frozen=True)
class Score:
    value: float
    higher_is_better: bool


@dataclass(frozen=True)
class Drop:
    """A metric that is worse now than on record, by this `share` of the recorded value."""

    name: str
    recorded: float
    now: float
    share: float

    def __str__(self) -> str:
        return f"{self.name} is {self.now:.4g} now, and the file records {self.recorded:.4g}"


def model_checkpoint_scores(checkpoint: Mapping[str, Any], path: str) -> dict[str, Score]:
    """The score that each ModelCheckpoint gave this very file, by the metric's name."""
    scores = {}
    for key, state in (checkpoint.get("callbacks") or {}).items():
        if "ModelCheckpoint" in str(key) and _has_own_score(state, path):
            scores[state["monitor"]] = Score(float(state["current_score"]), "'mode': 'max'" in str(key))
    return scores


def _has_own_score(state: Mapping[str, Any], path: str) -> bool:
    """In a last file, the current score may be that of an earlier file. A renamed file could be a last file."""
    if not state.get("monitor") or state.get("current_score") is None:
        return False
    is_among_the_best = os.path.basename(path) in map(os.path.basename, state.get("best_k_models", ()))
    return is_among_the_best or not state.get("last_model_path")


def logged_numbers(logged: Mapping[str, tuple[str, Any]]) -> dict[str, float]:
    return {name: float(value) for name, (_, value) in logged.items() if isinstance(value, Tensor)}


def with_directions(values: Mapping[str, float]) -> dict[str, Score]:
    """The metrics whose names say whether higher is better."""
    scores = {}
    for name, value in values.items():
        if _LOWER_IS_BETTER.search(name.lower()):
            scores[name] = Score(value, higher_is_better=False)
        elif _HIGHER_IS_BETTER.search(name.lower()):
            scores[name] = Score(value, higher_is_better=True)
    return scores


def without_stage(name: str) -> str:
    """`acc` for both `val_acc` and `test/acc`."""
    return re.sub(r"^(val|valid|validation|test)[_/]|[_/](val|valid|validation|test)$", "", name)


def worst_drop(recorded: Mapping[str, Score], now: Mapping[str, float], *, any_stage: bool) -> Drop | None:
    """With `any_stage`, `test_acc` is held against `val_acc` too."""
    by_bare_name = {without_stage(name): score for name, score in recorded.items()} if any_stage else {}
    drops = []
    for name, value in now.items():
        score = recorded.get(name) or by_bare_name.get(without_stage(name))
        if score is None or not math.isfinite(score.value):
            continue
        loss = score.value - value if score.higher_is_better else value - score.value
        loss = math.inf if math.isnan(loss) else loss
        if loss > _LEAST_DIFFERENCE:
            drops.append(Drop(name, score.value, value, loss / max(abs(score.value), _LEAST_DIFFERENCE)))
    return max(drops, key=lambda drop: drop.share, default=None)
