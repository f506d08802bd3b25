"""Check a loaded LightningModule, and then how it will do when it is served."""

import dataclasses
import functools
from collections.abc import Sequence

from lightning_devguard.compat.lightning import overrides
from lightning_devguard.findings import Finding, format_names
from lightning_devguard.parity.protocol import Budget, CheckResult
from lightning_devguard.parity.record.reference import Reference
from lightning_devguard.parity.replay.check_dropout import check_dropout
from lightning_devguard.parity.replay.check_pickled_layers import check_pickled_layers
from lightning_devguard.parity.replay.check_scores import check_scores
from lightning_devguard.parity.replay.check_single_sample import check_single_sample
from lightning_devguard.parity.replay.check_start_hooks import check_start_hooks
from lightning_devguard.parity.replay.checkpoint_target import CheckpointTarget
from lightning_devguard.parity.replay.experiments import FollowUp, Replayed, check
from lightning_devguard.parity.replay.inherited import inherited_unsaved_tensors
from lightning_devguard.parity.report import UNVERIFIED, unverified
from lightning_devguard.state import modules
from lightning_devguard.state.tree import is_ignored


def _serving_checks(replayed: Replayed, budget: Budget, ignore: Sequence[str]) -> list[Finding]:
    """What a faithful replay of the validation does not show. Each of these replays a part of it."""
    findings = check_start_hooks(replayed) + check_pickled_layers(replayed, ignore)
    draws = any(step.rng for step in replayed.state.as_loaded.record.by_position().values())
    dropout = check_dropout(replayed.target, replayed.plan.small_scope) if draws else []
    findings += dropout or check_single_sample(replayed)
    return findings + check_scores(replayed, budget, ignore, findings)


def _has_kind(result: CheckResult, *kinds: str) -> bool:
    return any(finding.kind in kinds for finding in result.findings)


def _check(
    reference: Reference,
    target: CheckpointTarget,
    budget: Budget,
    follow_up: FollowUp,
    ignore: Sequence[str],
    how_to_load: str = "",
) -> CheckResult:
    """The hook at a batch's end may clear what a step leaves behind. It runs only if the steps differ without it."""
    run = functools.partial(
        check, reference, budget=budget, follow_up=follow_up, ignore=ignore, how_to_load=how_to_load
    )
    result = run(target)
    hook = f"on_{reference.stage}_batch_end"
    has_hook = overrides(type(modules.unwrap_module(target.module)), hook)
    has_second_step = result.batches and len(target.live.by_position()) > 1
    if has_hook and has_second_step and _has_kind(result, "unexplained", UNVERIFIED):
        again = run(target.with_hooks(hook))
        result = result if _has_kind(again, UNVERIFIED) else again
    if _has_kind(result, "dropout-in-eval"):  # it says more
        result = dataclasses.replace(result, findings=[one for one in result.findings if one.kind != "sampling"])
    return result


def check_checkpoint(
    reference: Reference, target: CheckpointTarget, budget: Budget, ignore: Sequence[str]
) -> CheckResult:
    """Check a model that its constructor, or the user's `load_fn`, has built."""
    return _check(reference, target, budget, functools.partial(_serving_checks, budget=budget, ignore=ignore), ignore)


def check_copy(
    reference: Reference, target: CheckpointTarget, budget: Budget, ignore: Sequence[str], arguments: Sequence[str]
) -> CheckResult:
    """Check a target that is a copy of the untrained model, because its constructor needs these `arguments`."""
    keywords = ", ".join(f"{name}=..." for name in arguments)
    call = f"{type(target.module).__name__}.load_from_checkpoint(path, {keywords})"
    how_to_load = f"pass the way you load it: DeviceGuard(load_fn=lambda path: {call})."

    def follow_up(replayed: Replayed) -> list[Finding]:
        findings = _serving_checks(replayed, budget, ignore)
        keys = inherited_unsaved_tensors(replayed.target, replayed.plan.scope, lambda key: is_ignored(key.path, ignore))
        if keys:
            names = format_names(key.path for key in keys)
            reason = (
                f"the output depends on {names}, which is not saved. The file was loaded into a copy of the untrained "
                "model, so the check cannot tell whether a newly built model has the same value"
            )
            findings.append(unverified(keys[0].path, reason, how_to_load, expected=True))
        return findings

    result = _check(reference, target, budget, follow_up, ignore, how_to_load)
    message = (
        f"load_from_checkpoint needs {format_names(arguments)}, which the checkpoint lacks, so the file was loaded "
        "into a copy of the untrained model instead."
    )
    fix = f"call self.save_hyperparameters(), or {how_to_load}"
    note = Finding("note", "loaded-into-copy", arguments[0], message, fix)
    return dataclasses.replace(result, findings=[note, *result.findings])
