"""Does an export give the model's outputs and metrics? Its weights and insides are its own business."""

import dataclasses
from collections.abc import Collection, Sequence

from lightning_devguard.findings import Finding, format_error, format_names
from lightning_devguard.parity.checks import scalars
from lightning_devguard.parity.checks.weights import check_weights
from lightning_devguard.parity.protocol import CheckResult
from lightning_devguard.parity.record.eval_record import INPUTS, RETURNED, EvalRecord
from lightning_devguard.parity.record.precision import Precision
from lightning_devguard.parity.record.reference import Reference
from lightning_devguard.parity.replay.check_outputs import check_outputs
from lightning_devguard.parity.replay.check_unsaved_state import StateResult, check_unsaved_state
from lightning_devguard.parity.replay.experiments import batches_to_replay, check_function
from lightning_devguard.parity.replay.target import Replay, Target
from lightning_devguard.parity.report import NOT_VALIDATED, Skipped, unverified
from lightning_devguard.state import modules

_PUT_BACK = "return the LightningModule from load_fn, with the export in place of the layer that it was made from."
_FIX = (
    "export the model that load_fn loads from its path, after .eval(), with a dynamic batch size; look for a branch "
    "that tracing froze, a cast, or an adapter that was merged twice or not at all."
)


def answers_the_step(replay: Replay, original: Replay, path: str) -> bool:
    """Whether an export at `path` was called, and every call gave results of the kind that the original's did."""
    if replay.error is not None or not replay.record.batches or original.error is not None:
        return False
    ours, theirs = (next(iter(run.record.by_position().values())) for run in (replay, original))
    called = {key for key in ours.outputs if key.layer not in (INPUTS, RETURNED)}
    return any(key.layer in (path, "<forward>") for key in called) and called <= theirs.outputs.keys()


def no_place_for(name: str, step: str, error: Exception | None) -> Finding:
    reason = f"load_fn returned a {name}, which stands for no single call that {step} makes"
    if error is not None:
        reason = f"load_fn returned a {name}, and {step} raised {format_error(error)} with it"
    return unverified("load_fn", reason, f"make it take and return what forward does, or {_PUT_BACK}")


def _crash(replay: Replay, reference: Reference) -> Finding:
    assert replay.error is not None
    if not replay.record.batches:
        return unverified("load_fn", f"{reference.step_name} raised {format_error(replay.error)} with the export", _FIX)
    message = f"The export answers the first batch, but raises {format_error(replay.error)} on a later one."
    return Finding("error", "export-differs", "load_fn", message, "export it with dynamic shapes.")


def _against(baseline: Reference, original: Target, state: StateResult, replay: Replay) -> list[Finding]:
    """The limits come from the original, whose layers take noise. State that it has lost explains a gap."""
    findings = check_outputs(baseline, original, dataclasses.replace(state, with_live_state=replay))
    if not (gaps := [finding for finding in findings if finding.kind == "unexplained"]):
        return findings
    message = (
        f"The export that load_fn returns is not the validated model. {gaps[0].message.rpartition('. Neither')[0]}."
    )
    causes = [finding for finding in state.findings if finding.severity == "error"]
    return [Finding("error", "export-differs", gaps[0].path, message, _FIX), *causes]


def check_export(
    reference: Reference,
    export: Target,
    original: Target,
    paths: Collection[str],
    batches: int | None,
    ignore: Sequence[str],
) -> CheckResult:
    """Hold `export`, a model with exports at `paths`, against the live steps.

    Where `original`, the plainly loaded file, agrees with those steps, its own replay takes their place: that is in
    float32 on the CPU, and exists for weights that no validation has seen.
    """
    live, weights = reference.record, check_weights(reference.weights, original)
    if diverged := [finding for finding in weights.findings if finding.kind == "non-finite"]:
        return CheckResult(diverged)
    if isinstance(live, Skipped):
        reason = f"{live.reason}, and an export can only be judged by its outputs"
        return CheckResult([unverified("validation", reason, live.fix, expected=live.expected)])
    batches = batches_to_replay(reference, live, original, batches)
    validated = weights.validated or reference.weights.were_validated
    state = check_unsaved_state(reference, original, batches, validated, ignore)
    is_sound = not (
        weights.unknown or state.with_live_state.error or any(f.severity != "note" for f in weights.findings)
    )
    result = check_function(reference, original, state, validated) if is_sound else CheckResult()
    is_sound = is_sound and all(
        finding.kind == NOT_VALIDATED or finding.severity == "note" for finding in result.findings
    )
    outside = [
        one for one in state.harmless if not any(path and modules.is_under(one.key.path, path) for path in paths)
    ]
    replay = export.run(outside, batches)
    if replay.error is not None:
        result.findings = [_crash(replay, reference)]
    elif is_sound:
        on_cpu = dataclasses.replace(
            reference, record=state.with_live_state.record, precision=Precision("float32", 0.0), device="cpu"
        )
        result.findings += [one for one in _against(on_cpu, original, state, replay) if one not in result.findings]
    elif validated:
        result = CheckResult(_against(reference, original, state, replay))
    else:
        causes = format_names(finding.path for finding in (*weights.findings, *result.findings)) or "the model"
        reason = f"no validation ran on these weights, and without load_fn {causes} does not reload"
        result = CheckResult([unverified("load_fn", reason, expected=True)])
    if replay.error is None and isinstance(live, EvalRecord):
        result.scalars = scalars.compare_metrics(live, replay.record, export, validated)
    result.batches, result.whole = batches, reference.whole and batches == live.batches
    return result
