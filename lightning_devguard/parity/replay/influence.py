"""Which of some values has a part in what a model predicts?"""

import re
from collections.abc import Sequence

from torch import nn

from lightning_devguard.parity.checks.gaps import Place, sketch_at
from lightning_devguard.parity.checks.layers import is_loss
from lightning_devguard.parity.record.eval_record import RETURNED, OutputKey
from lightning_devguard.parity.replay.target import Override, Replay, Scope, Target, changes
from lightning_devguard.state import modules

LOSS_NAME = re.compile(r"loss|elbo|nll|objective|penalty|(?<![a-z])(kld?|reg)(?![a-z])", re.IGNORECASE)
_MOST_TRIED_ALONE = 16


def is_prediction(place: Place, replay: Replay, model: nn.Module) -> bool:
    """Whether this result is a tensor that the model answers with, unlike a metric or a loss."""
    key = place.key
    if not isinstance(key, OutputKey) or not sketch_at(replay.record, place).shape:
        return False
    if key.layer == RETURNED:
        return not LOSS_NAME.search(key.path)
    return not is_loss(modules.layers(model).get(key.layer))


def influential(target: Target, base: Sequence[Override], trials: list[Override], scope: Scope) -> list[Override]:
    """The `trials` that change a prediction, or make the step raise. If none does, that takes one run to learn."""
    if not trials:
        return []
    plain = target.plain(base, scope)

    def changed_by(overrides: list[Override]) -> set[Place]:
        moved = changes(plain, replay := target.run([*base, *overrides], scope))
        if replay.error is not None:
            return {Place(0, 0, "raises")}
        return {place for place in moved if is_prediction(place, plain, target.module)}

    if plain.error is not None or not (together := changed_by(trials)):
        return []
    unsteady = changed_by([])
    if together <= unsteady:
        return []
    alone = [trial for trial in trials[:_MOST_TRIED_ALONE] if len(trials) > 1 and changed_by([trial]) - unsteady]
    return alone or trials
