"""Questions 1 and 2 for a model that has been reloaded, whoever runs it: a Trainer or `compare`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from lightning_devguard.findings import Finding, format_error, format_names
from lightning_devguard.parity.layer_outputs import LayerRecord
from lightning_devguard.parity.report import unverified
from lightning_devguard.parity.state_copies import ModelState, resolver
from lightning_devguard.parity.worker.causes import Witnesses, explain_culprits, is_bookkeeping
from lightning_devguard.parity.worker.check_layers import compare_layers
from lightning_devguard.parity.worker.overrides import find_differences, investigate
from lightning_devguard.parity.worker.target import Observation, Override, Probe
from lightning_devguard.state import modules
from lightning_devguard.state.tree import is_ignored
from lightning_devguard.state.unsaved import slots


@dataclass(frozen=True)
class Diagnosis:
    """What the two questions found.

    Attributes:
        base: The run of the model as it was loaded.
        restored: The run with the live state transplanted; `transplants` made it.
        lent: Ignored values, and those without which the step's own accounting raises.
        layer_error: The worst layer's error in strict precision, if any layer was compared.
    """

    findings: list[Finding]
    base: Observation
    restored: Observation
    transplants: list[Override] = field(default_factory=list)
    lent: list[Override] = field(default_factory=list)
    layer_error: float | None = None


def _crash(run: Observation, state: ModelState) -> Finding:
    assert run.error is not None
    fix = "code that needs the live run can skip itself when the variable LIGHTNING_DEVGUARD_REPLAY is set."
    if state.device != "cpu":
        fix = f"look for a hard-coded device, such as .cuda(); other {fix}"
    where = "forward" if run.error_in_layer else "validation_step"
    return unverified(
        where,
        f"{where} raised {format_error(run.error)} on the CPU, also with the live state",
        fix,
        expected=not run.error_in_layer,
    )


def _train_mode(model: nn.Module, state: ModelState, base: Observation) -> list[Finding]:
    """Layers that the model's own hooks keep in train mode agree here, but not for whoever calls `.eval()`."""
    layers = modules.layers(model)
    training = [p for p, on in state.modes.items() if on and base.modes.get(p) and p in layers]
    if norms := [path for path in training if getattr(layers[path], "track_running_stats", False)]:
        message = (
            f"{format_names(norms)} is validated in train mode, so it normalises with each validation batch's own "
            "statistics and saves them. After a reload and .eval() the model computes something else."
        )
        return [Finding("error", "mode-differs", norms[0], message, "leave it in eval mode during validation.")]
    if leaves := [path for path in training if path and not list(layers[path].children())]:
        message = f"{format_names(leaves)} is validated in train mode; a plain .eval() after loading changes that."
        return [Finding("note", "mode-differs", leaves[0], message, "call on_validation_model_eval() after loading.")]
    return []


def diagnose(
    state: ModelState,
    layers: LayerRecord | str,
    probe: Probe,
    witnesses: Witnesses,
    definitions: Sequence[Any] = (),
    responds: Callable[[str, Sequence[Override]], bool] = lambda name, transplants: True,
    ignore: Sequence[str] = (),
) -> Diagnosis:
    """Look for lost state, then for layers that differ. `responds` tells whether a metric depends on the output."""
    model = witnesses.model
    base = probe()
    differences = find_differences(model, state, resolver(model, definitions), base)
    found = investigate(probe, base, differences.suspects)
    if found.restored.error is not None:
        return Diagnosis([_crash(found.restored, state)], base, found.restored)
    own = slots(model)
    ignored = [c.transplant for c in found.culprits if is_ignored(c.transplant.slot.path, ignore)]
    culprits = [culprit for culprit in found.culprits if culprit.transplant not in ignored]
    minor = [c for c in culprits if is_bookkeeping(c, base, own, lambda name: responds(name, found.applied))]
    culprits = [culprit for culprit in culprits if not any(culprit is other for other in minor)]
    findings = [*explain_culprits(culprits, found.restored, witnesses), *_train_mode(model, state, base)]
    if minor:
        paths = [culprit.transplant.slot.path for culprit in minor]
        message = (
            f"{format_names(paths)} is not saved. It enters validation_step's own accounting, not the model's output."
        )
        findings.append(Finding("note", "unsaved-bookkeeping", paths[0], message))
    transplants, layer_error = [*found.applied, *differences.minor], None
    if isinstance(layers, LayerRecord):
        diverged, layer_error = compare_layers(model, state, layers, transplants, lambda m: resolver(m, definitions))
        findings += diverged
    lent = [*ignored, *(culprit.transplant for culprit in minor if culprit.effect.error is not None)]
    return Diagnosis(findings, base, found.restored, transplants, lent, layer_error)
