"""The reload is faithful, but will the logged scores hold on the next machine? This never changes the verdict."""

import contextlib
from collections.abc import Sequence

from lightning_devguard.findings import Finding, FindingLog
from lightning_devguard.parity.protocol import Budget
from lightning_devguard.parity.replay.check_batch_average import check_batch_average
from lightning_devguard.parity.replay.check_batch_norm import check_batch_norm
from lightning_devguard.parity.replay.check_repeats import check_repeats
from lightning_devguard.parity.replay.experiments import Replayed
from lightning_devguard.parity.replay.splits import NoScoresError, splitters

# With these faults the model's own answers change from one replay to the next, and its scores merely follow.
_ANSWERS_CHANGE = ("batch-dependent", "dropout-in-eval")


def check_scores(
    replayed: Replayed, budget: Budget, ignore: Sequence[str], earlier: Sequence[Finding]
) -> list[Finding]:
    """At most one finding of each kind. `earlier` are the findings on how the model will do when it is served."""
    reference = replayed.reference
    is_due = reference.is_last or reference.batch_size
    if not is_due or any(finding.kind in _ANSWERS_CHANGE for finding in earlier):
        return []
    faults = FindingLog()
    found: dict[str, Finding] = {}
    with faults.warn_on_error("trying the scores on other batches"):
        for splitter in splitters(replayed, budget, ignore):
            for check in (check_batch_norm, check_batch_average, check_repeats):
                with contextlib.suppress(NoScoresError):
                    if (finding := check(splitter, reference)) is not None:
                        found.setdefault(finding.kind, finding)
    return [*found.values(), *faults.findings]
