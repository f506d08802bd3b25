"""What is left to say when no fault was found: what could not be asked, and what precision costs."""

from collections.abc import Mapping

from lightning_devguard.findings import Finding, format_names
from lightning_devguard.parity.layer_outputs import LayerRecord
from lightning_devguard.parity.reference import Reference
from lightning_devguard.parity.report import unverified
from lightning_devguard.parity.worker.check_layers import THRESHOLD
from lightning_devguard.parity.worker.check_outputs import beyond_precision, reduced_precision
from lightning_devguard.parity.worker.check_unsaved_state import Diagnosis

Pairs = Mapping[str, tuple[float, float]]


def _without_layers(evidence: Reference, pairs: Pairs, error: float | None) -> Finding:
    """With no layer to compare, only results that agree can vouch for the function."""
    why = evidence.layers if isinstance(evidence.layers, str) else "every layer samples or returns no floats"
    if not pairs and error is None:
        return unverified("forward", f"{why}, and there is no live result to compare", expected=True)
    apart = [name for name, (live, reloaded) in pairs.items() if beyond_precision(live, reloaded, evidence)]
    if error is not None and error > (5e-2 if reduced_precision(evidence) else THRESHOLD):
        apart.append("the output")
    if apart:
        reason = f"{format_names(apart)} differs after a reload, and the layers cannot be compared because {why}"
        return unverified(apart[0], reason, expected=True)
    message = f"The layers were not compared one by one, because {why}. The state and the results agree."
    return Finding("note", "layers-not-compared", "forward", message)


def _overflow(evidence: Reference, diagnosis: Diagnosis) -> list[Finding]:
    for loader, record in enumerate(evidence.loaders):
        for key, live in record.outputs.items():
            here = diagnosis.restored.outputs.get((loader, key))
            if live.broken and live.shape and here is not None and not here.broken:
                path = key.partition(":")[2] or "forward"
                message = f"{path} returns NaN or infinity under {evidence.run.precision}, but not in float32."
                return [Finding("error", "non-finite", path, message, "use bf16, or run that part in float32.")]
    return []


def remarks(
    evidence: Reference, diagnosis: Diagnosis, pairs: Pairs, error: float | None, repeatable: bool
) -> list[Finding]:
    if evidence.validated and (overflow := _overflow(evidence, diagnosis)):
        return overflow
    found = []
    if diagnosis.layer_error is None:
        found.append(_without_layers(evidence, pairs, error))
    if not evidence.validated:
        message = (
            "The saved weights were not validated: they changed after the last validation. The file was checked "
            "against the model as it was saved, and has no live metrics."
        )
        found.append(Finding("note", "not-validated", "weights", message))
    if isinstance(evidence.layers, LayerRecord) and (sampled := [p or "forward" for p in evidence.layers.sampled]):
        message = f"{format_names(sampled)} samples during validation, so it was not compared and the curves may part."
        found.append(Finding("note", "sampling", sampled[0], message))
    elif repeatable and diagnosis.layer_error is not None and error is not None and error > THRESHOLD:
        cause = reduced_precision(evidence) or "autocast or a fused kernel"
        closeness = f"within {diagnosis.layer_error:.1g}" if diagnosis.layer_error else "exactly"
        message = (
            f"Only precision: under {cause} the outputs are {error:.1g} (relative) from the CPU's, but in strict "
            f"float32 every layer agrees {closeness}."
        )
        found.append(Finding("note", "precision", evidence.run.precision, message))
    return found
