"""Does an export give the model's outputs and metrics? Its weights and insides are its own business."""

import dataclasses
from collections.abc import Collection, Sequence

import torch
from torch import nn

from lightning_devguard.findings import Finding, format_error, format_names
from lightning_devguard.parity.checks.gaps import DIRECT_FORWARD, is_layer_output
from lightning_devguard.parity.checks.weights import WeightsResult
from lightning_devguard.parity.protocol import Budget, CheckResult
from lightning_devguard.parity.record.precision import Precision
from lightning_devguard.parity.record.reference import Reference
from lightning_devguard.parity.replay.check_outputs import check_outputs
from lightning_devguard.parity.replay.check_weights import check_weights
from lightning_devguard.parity.replay.checkpoint_target import CheckpointTarget
from lightning_devguard.parity.replay.experiments import Replayed, check_function, completed, not_replayed, replay_state
from lightning_devguard.parity.replay.judge import Comparison
from lightning_devguard.parity.replay.plan import StateAlone
from lightning_devguard.parity.replay.target import FIRST_BATCH, Replay, Scope, Target, changes, weight_override
from lightning_devguard.parity.report import Skipped, unverified
from lightning_devguard.state import modules

_PUT_BACK = "return the LightningModule from load_fn, with the export in place of the layer that it was made from."
_FIX = (
    "export the model that load_fn loads from its path, after .eval(), with a dynamic batch size; look for a branch "
    "that tracing froze, a cast, or an adapter that was merged twice or not at all."
)
_MOST_TRIED = 64
_FEW_ROWS = Scope(rows=2)


def ways_to_try(model: nn.Module) -> list[tuple[Scope, str]]:
    """The paths that a bare export may stand for: on a few rows first, then on a whole batch, if its size is fixed."""
    weighted = [path for path, child in model.named_children() if list(child.parameters())]
    paths = ["", *weighted] if len(weighted) == 1 else [""]
    return [(scope, path) for scope in (_FEW_ROWS, FIRST_BATCH) for path in paths]


def answers_the_step(replay: Replay, original: Replay, path: str) -> bool:
    """Whether an export at `path` was called, and every call gave results of the kind that the original's did."""
    if replay.error is not None or not replay.record.batches or original.error is not None:
        return False
    ours, theirs = (next(iter(run.record.by_position().values())) for run in (replay, original))
    called = set(filter(is_layer_output, ours.outputs))
    return any(key.layer in (path, DIRECT_FORWARD) for key in called) and called <= theirs.outputs.keys()


def no_place_for(name: str, step: str, error: Exception | None) -> Finding:
    reason = f"load_fn returned a {name}, but {step} makes no single call of the model that it could replace"
    if error is not None:
        reason = f"load_fn returned a {name}, and {step} raised {format_error(error)} with it"
    return unverified("load_fn", reason, f"make it take and return what forward does, or {_PUT_BACK}")


def was_merged_in_place(target: CheckpointTarget) -> bool:
    """Whether loading has rewritten tensors, each of which changes the results if it gets the file's values back."""
    own = modules.stored_tensors(target.module)
    if not target.live.batches or not target.saved.keys() <= own.keys():
        return False
    rewritten = [key for key, saved in target.saved.items() if not torch.equal(saved.to(own[key].dtype), own[key])]
    scope = _FEW_ROWS if target.plain((), _FEW_ROWS).error is None else FIRST_BATCH
    plain = target.plain((), scope)
    restored = (target.run([weight_override(key, target.saved[key])], scope) for key in rewritten[:_MOST_TRIED])
    return bool(rewritten) and all(changes(plain, replay) for replay in restored)


def _crash(replay: Replay, reference: Reference) -> Finding:
    assert replay.error is not None
    if not replay.record.batches:
        return unverified("load_fn", f"{reference.step_name} raised {format_error(replay.error)} with the export", _FIX)
    message = f"The export answers the first batch, but raises {format_error(replay.error)} on a later one."
    return Finding("error", "export-differs", "load_fn", message, "export it with dynamic shapes.")


def _judged(comparison: Comparison, original: Replayed) -> list[Finding]:
    """The limits come from the original, whose layers take noise. State that it has lost explains a gap."""
    findings = check_outputs(comparison, original.reference, original.state)
    gap = next((finding for finding in findings if finding.kind == "unexplained"), None)
    if gap is None:
        return findings
    message = f"The export that load_fn returns is not the validated model. {gap.cause}."
    causes = [finding for finding in original.state.findings if finding.severity == "error"]
    return [Finding("error", "export-differs", gap.path, message, _FIX), *causes]


def _only_notes(findings: Sequence[Finding]) -> bool:
    return all(finding.severity == "note" for finding in findings)


def _check_replay(replay: Replay, original: Replayed, weights: WeightsResult) -> CheckResult:
    """Hold the export's replay against the original's if that is sound, and else against the live steps."""
    runs = not weights.unknown and _only_notes(weights.findings) and original.with_live_state().error is None
    result = check_function(original) if runs else CheckResult()
    if runs and _only_notes(result.findings):
        on_cpu = dataclasses.replace(
            original.comparison(replay),
            live=original.with_live_state().record,
            precision=Precision("float32", 0.0),
            device="cpu",
        )
        new = [finding for finding in _judged(on_cpu, original) if finding not in result.findings]
        return dataclasses.replace(result, findings=[*result.findings, *new])
    if original.validated:
        return CheckResult(_judged(original.comparison(replay), original))
    causes = format_names(finding.path for finding in (*weights.findings, *result.findings)) or "the model"
    reason = f"no validation ran on these weights, and without load_fn {causes} does not reload"
    return CheckResult([unverified("load_fn", reason, expected=True)])


def _is_inside(path: str, exports: Collection[str]) -> bool:
    return any(export and modules.is_under(path, export) for export in exports)


def check_export(
    reference: Reference,
    export: Target,
    original: Target,
    paths: Collection[str],
    budget: Budget,
    ignore: Sequence[str],
) -> CheckResult:
    """Hold `export`, a model with exports at `paths`, against the live steps.

    Where `original`, the plainly loaded file, agrees with those steps, its own replay takes their place: that is in
    float32 on the CPU, and exists for weights that no validation has seen.
    """
    weights = check_weights(reference.weights, original)
    if diverged := [finding for finding in weights.findings if finding.kind == "non-finite"]:
        return CheckResult(diverged)
    if isinstance(live := reference.record, Skipped):
        reason = f"{live.reason}, and an export can only be judged by its outputs"
        return CheckResult([unverified("validation", reason, live.fix, expected=live.expected)])
    validated = weights.validated or reference.weights.were_validated
    replayed = replay_state(reference, original, budget, validated, ignore)
    if isinstance(replayed, StateAlone):
        return CheckResult([not_replayed(replayed, reference)], depth="state")
    outside = [one for one in replayed.state.harmless if not _is_inside(one.key.path, paths)]
    replay = export.run(outside, replayed.plan.scope)
    if replay.error is not None:
        return completed(CheckResult([_crash(replay, reference)]), replayed, replay)
    return completed(_check_replay(replay, replayed, weights), replayed, replay)
