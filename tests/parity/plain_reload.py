"""A second opinion on a checkpoint, from plain Lightning. As a program, it reloads many files in one new process."""

import json
import random
import sys
from pathlib import Path

import numpy as np
import torch

from tests.parity.habits import Recipe, reset_shared_counters
from tests.toys import make_trainer


def seed_globally(seed):
    """Unlike `seed_everything`, this leaves nothing in the environment for a new process to inherit."""
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def float32_scores(model, recipe):
    """The scores of every validation batch. A Trainer prepares the model, and each batch gets the same seed."""
    scores = []

    def step(batch, batch_idx, dataloader_idx=0):
        seed_globally(7)
        for value in vars(model).values():
            if isinstance(value, torch.Generator):
                value.manual_seed(7)
        scores.append(model.validation_scores(batch[0], batch_idx))

    model.validation_step = step
    make_trainer(inference_mode=True).validate(model, recipe.validation_data(), verbose=False)
    return torch.cat(scores)


def main(request, answer):
    scores = {}
    for seed, path in json.loads(Path(request).read_text()):
        recipe = Recipe.from_seed(seed)
        reset_shared_counters()
        seed_globally(1_000_000 + seed)
        try:
            scores[seed] = float32_scores(recipe.model_class().load_from_checkpoint(path), recipe)
        except Exception as error:
            scores[seed] = repr(error)
    assert "lightning_devguard" not in sys.modules
    torch.save(scores, answer)


if __name__ == "__main__":
    main(*sys.argv[1:])
