"""Does `validation_step` itself do the same, around the model's calls? And if so, what is left is precision."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch

from lightning_devguard.findings import Finding, dtype_name
from lightning_devguard.parity.metric_values import MetricValue
from lightning_devguard.parity.reference import Reference
from lightning_devguard.parity.state_copies import Resolver
from lightning_devguard.parity.worker.check_layers import THRESHOLD
from lightning_devguard.parity.worker.check_unsaved_state import Diagnosis
from lightning_devguard.parity.worker.checkpoint_target import RETURNED, Replay
from lightning_devguard.parity.worker.target import Override, differ, difference
from lightning_devguard.state.equality import same
from lightning_devguard.state.sketches import dense_tensors, distance
from lightning_devguard.state.unsaved import Missing, StateKey

_FIX = "look in validation_step for what comes from outside the model: a file, a closure, a branch on the device."


def reduced_precision(evidence: Reference) -> str | None:
    """The name of what makes the live numbers coarser than the CPU's float32, if anything may."""
    precision = evidence.run.precision
    if precision not in ("32-true", "64-true"):
        return precision
    if evidence.state.dtype.itemsize < 4:
        return dtype_name(evidence.state.dtype)
    return "TF32 or fused kernels" if evidence.state.device != "cpu" and precision == "32-true" else None


def beyond_precision(live: float, reloaded: float, evidence: Reference) -> bool:
    if reduced_precision(evidence):
        return differ(live, reloaded, 0.2) and not abs(live - reloaded) < 0.2
    return differ(live, reloaded, 1e-3) and not abs(live - reloaded) < 1e-5


def responds(replay: Replay, name: str, transplants: Sequence[Override]) -> bool:
    """Whether a metric depends on the model's output at all, unlike a counter or a timer."""

    def spoil(call: int, output: Any) -> Any:
        for _, tensor in dense_tensors(output):
            if tensor.is_floating_point():
                with contextlib.suppress(RuntimeError):  # an expanded tensor cannot be written
                    tensor.copy_(10 * torch.randn(tensor.shape, generator=generator))
        return output

    generator, plain = torch.Generator().manual_seed(0), replay(transplants)
    if all(RETURNED in name for _, name in plain.outputs):
        return True  # the step calls no layer, so there is nothing to tell by
    noise = difference(replay(transplants), plain)
    return any(name in difference(replay(transplants, substitute=spoil), plain, noise).metrics for _ in range(2))


def _gaps(live: dict[str, MetricValue], here: dict[str, MetricValue], evidence: Reference) -> list[str]:
    return [
        name
        for name, reading in live.items()
        if name in here and here[name].weight == reading.weight
        if beyond_precision(reading.value, here[name].value, evidence)
    ]


def is_repeatable(diagnosis: Diagnosis, own: dict[StateKey, Any]) -> bool:
    """Whether a step depends on its batch alone: it draws no random numbers, and carries no state to the next."""
    run = diagnosis.restored
    before = own | {t.slot: t.value() for t in diagnosis.transplants}
    # A list that only grows collects results for an end hook.
    carried = [s for s, v in run.slots_after.items() if not isinstance(v, list) and not same(v, before.get(s, Missing))]
    return not (run.draws or run.rewrites_saved_tensors or carried)


def compare_step_logic(evidence: Reference, replay: Replay, diagnosis: Diagnosis, resolve: Resolver) -> list[Finding]:
    """For a repeatable step whose layers agree: the first call's inputs, and the metrics given the live outputs."""
    record, run = evidence.loaders[0], diagnosis.restored
    tolerance = 5e-2 if reduced_precision(evidence) else THRESHOLD
    errors = {key: distance(live, run.inputs[0, key]) for key, live in record.inputs.items() if (0, key) in run.inputs}
    if moved := [key for key, error in errors.items() if error > tolerance]:
        again = replay(diagnosis.transplants).inputs
        if all(distance(again[0, key], run.inputs[0, key]) == 0 for key in moved):
            message = (
                "validation_step feeds the reloaded model other inputs than the live one, from the same batch "
                f"(relative error {errors[moved[0]]:.2g}). The cause is unexplained."
            )
            return [Finding("error", "unexplained", "validation_step", message, _FIX)]
    live = record.readings.get(1, {})
    if evidence.run.world_size > 1 or not all(record.returned) or not _gaps(live, run.first_metrics, evidence):
        return []

    def live_output(call: int, output: Any) -> Any:
        parcel = record.returned[call] if call < len(record.returned) else None
        return output if parcel is None else parcel.open(resolve, replay.cast)

    here = replay(diagnosis.transplants, substitute=live_output).first_metrics
    for name in _gaps(live, here, evidence):
        if record.returned and responds(replay, name, diagnosis.transplants):
            message = (
                f"{name} is {live[name].value:.4g} live and {here[name].value:.4g} reloaded on the first batch, even "
                "when validation_step is given the live model's own outputs. The cause is unexplained."
            )
            return [Finding("error", "unexplained", name, message, _FIX)]
    return []
