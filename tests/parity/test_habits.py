"""Whatever habits a model has, the guard leaves its run alone, and says "pass" only if a real reload agrees.

HABIT_SEEDS=0:400 tries more mixtures, and HABIT_SEEDS=17 repeats one.
"""

import json
import os
import random
import traceback
import warnings
from dataclasses import dataclass
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from torch import nn

from lightning_devguard import DeviceGuard
from tests.end_to_end.processes import run_python
from tests.parity.habits import HABITS, Bank, Recipe, reset_shared_counters, shared_counters
from tests.parity.plain_reload import float32_scores, seed_globally
from tests.toys import make_trainer, problems

DEFAULT_SEEDS = range(40)


def chosen_seeds():
    first, _, end = os.environ.get("HABIT_SEEDS", "").partition(":")
    return range(int(first or 0), int(end or int(first) + 1)) if first or end else DEFAULT_SEEDS


def exactly(value):
    """A value in a form that `==` compares bit for bit."""
    match value:
        case torch.Tensor():
            return value.dtype, value.shape, value.detach().double().numpy().tobytes()
        case np.ndarray():
            return value.tobytes()
        case torch.Generator():
            return exactly(value.get_state())
        case nn.Module():
            return describe(value)
        case Bank():
            return exactly(vars(value))
        case dict():
            return {key: exactly(item) for key, item in value.items()}
        case list() | tuple():
            return [exactly(item) for item in value]
    return value


def describe(model):
    return {
        "weights": exactly(model.state_dict()),
        "attribute names": {name: sorted(vars(layer)) for name, layer in model.named_modules()},
        "modes": [layer.training for layer in model.modules()],
        **{f"attribute {name}": exactly(value) for name, value in vars(model).items() if not name.startswith("_")},
    }


def read(path):
    return exactly(torch.load(path, weights_only=False)) if path.suffix == ".pt" else path.read_bytes()


class MetricHistory(pl.Callback):
    def __init__(self):
        self.epochs = []

    def on_train_epoch_end(self, trainer, model):
        self.epochs.append(exactly(trainer.callback_metrics))


@dataclass(frozen=True)
class Fit:
    model: pl.LightningModule
    traces: dict
    python_warnings: set


def fit(recipe, *guard):
    """Train in the current folder, and note everything that the run leaves behind."""
    reset_shared_counters()
    seed_globally(recipe.seed)
    model, history = recipe.model_class()(), MetricHistory()
    callbacks = [*guard, *recipe.callbacks()] if recipe.guard_first else [*recipe.callbacks(), *guard]
    trainer = make_trainer(*callbacks, history, **recipe.trainer_options())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.simplefilter("ignore", ResourceWarning)  # it may be about any earlier test's garbage
        trainer.fit(model, recipe.training_data(), recipe.validation_data())
    traces = {
        **describe(model),
        "logged metrics": [*history.epochs, exactly(trainer.callback_metrics)],
        "torch's random state": exactly(torch.get_rng_state()),
        "numpy's random state": exactly(np.random.get_state()),
        "Python's random state": random.getstate(),
        "class and global counters": shared_counters(),
        **{f"file {path}": read(path) for path in Path().iterdir()},
    }
    return Fit(model, traces, {str(warning.message) for warning in caught})


@dataclass(frozen=True)
class Trial:
    recipe: Recipe
    report: object
    changed: list
    alarms: list
    live_scores: torch.Tensor


def try_recipe(recipe, folder, monkeypatch):
    guard, fits = DeviceGuard(folder / "portable"), []
    for name, extra in ("unguarded", []), ("guarded", [guard]):
        (folder / name).mkdir(parents=True)
        monkeypatch.chdir(folder / name)
        fits.append(fit(recipe, *extra))
    plain, guarded = fits
    changed = [name for name in plain.traces | guarded.traces if plain.traces.get(name) != guarded.traces.get(name)]
    alarms = [*map(str, problems(guard.findings)), *(guarded.python_warnings - plain.python_warnings)]
    return Trial(recipe, guard.reports[-1], changed, alarms, float32_scores(guarded.model, recipe))


def reload_elsewhere(trials, folder):
    """By seed, the reloaded model's scores, or the text of the error that it raised."""
    request, answer = folder / "request.json", folder / "answer.pt"
    request.write_text(json.dumps([(trial.recipe.seed, trial.report.checkpoint) for trial in trials]))
    run_python("-m", "tests.parity.plain_reload", request, answer)
    return torch.load(answer)


def complaints_about(trial, reloaded):
    recipe, verdict = trial.recipe, trial.report.verdict
    if trial.changed:
        yield f"the guard changed the run: {', '.join(trial.changed)}"
    if recipe.healthy and (verdict != "pass" or trial.alarms):
        yield "\n".join([f"healthy code got {verdict!r} and {len(trial.alarms)} warning(s)", *trial.alarms[:2]])
    if isinstance(reloaded, str):
        yield f"the verdict is {verdict!r}, and a plain reload raised {reloaded}"
        return
    gap = ((reloaded - trial.live_scores).abs().max() / trial.live_scores.abs().max()).item()
    agrees = gap < 1e-5
    if verdict == "pass" and not agrees:
        yield f"the verdict is 'pass', but a plain reload is off by {gap:.2g} of the largest score"
    if agrees == recipe.faulty:  # or the check above would be empty
        yield f"a habit has the wrong label, or the file is wrong: a plain reload is off by {gap:.2g}"


def test_the_default_seeds_draw_every_habit_and_setting():
    recipes = [Recipe.from_seed(seed) for seed in DEFAULT_SEEDS]
    assert {habit.name for recipe in recipes for habit in recipe.habits} == set(HABITS)
    assert {len(recipe.habits) for recipe in recipes} == {1, 2, 3, 4}
    for health in "healthy", "faulty":
        settings = {(recipe.precision, recipe.validation_loaders) for recipe in recipes if getattr(recipe, health)}
        assert len(settings) == 4, health


# One test for all seeds, so that they share one reloading process however the tests are spread over workers.
def test_no_run_is_changed_and_no_verdict_is_wrong(tmp_path, monkeypatch):
    seeds, trials, complaints = chosen_seeds(), [], []
    for recipe in map(Recipe.from_seed, seeds):
        try:
            trials.append(try_recipe(recipe, tmp_path / str(recipe.seed), monkeypatch))
        except Exception:
            complaints.append((recipe, f"the {Path.cwd().name} run raised\n{traceback.format_exc(limit=-3)}"))
    reloaded = reload_elsewhere(trials, tmp_path)
    for trial in trials:
        complaints += [(trial.recipe, text) for text in complaints_about(trial, reloaded[trial.recipe.seed])]
    if complaints:
        complaints.sort(key=lambda complaint: complaint[0].seed)
        pytest.fail("\n\n".join(f"{recipe}\n  {text}" for recipe, text in complaints), pytrace=False)
    if set(DEFAULT_SEEDS) <= set(seeds):
        assert {"pass", "fail"} <= {trial.report.verdict for trial in trials}
