"""Say where the curves are not the numbers that Lightning logged, and why."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor

from lightning_devguard.compat.lightning import logged_by_steps
from lightning_devguard.findings import Finding, format_names
from lightning_devguard.parity.protocol import CheckResult
from lightning_devguard.parity.record.metric_values import MetricCopier
from lightning_devguard.parity.replay.attribute_usage import attribute_uses

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

# The hook that logged each name, and the value at the evaluation's end.
LoggedValues = Mapping[str, tuple[str, Any]]


def metrics_not_reset(trainer: "Trainer", metrics: MetricCopier, stage: str) -> list[Finding]:
    """Warn of torchmetrics whose value for this evaluation has other batches in it. Call it after the last step."""
    if not (candidates := metrics.not_reset()):
        return []
    model, logged = trainer.lightning_module, logged_by_steps(trainer)
    at_end, in_training = (attribute_uses(model, [hook]) for hook in (f"on_{stage}_epoch_end", "training_step"))
    findings = []
    for path, metric, updates in candidates:
        attribute = "", path.partition(".")[0]
        names = [entry.name for entry in logged if entry.value is metric and entry.on_epoch]
        if not names and attribute not in at_end.reads:
            continue  # only each batch's own value is used, which earlier updates do not enter
        why, fix = "it was not reset", f"call self.{attribute[1]}.reset() in on_{stage}_epoch_start."
        if attribute in in_training.reads | in_training.writes:
            why, fix = "it is shared with training_step", "give each stage its own metric, such as with .clone()."
        message = (
            f"{path} began the {stage} with {updates} earlier update{'s' * (updates > 1)} in it: {why}. So "
            f"{format_names(names) or 'its value'} has other batches in it, and the checkpoint will give another value."
        )
        findings.append(Finding("warning", "metric-not-reset", path, message, fix))
    return findings


def curve_notes(result: CheckResult, logged: LoggedValues, *, one_process: bool) -> list[Finding]:
    """Notes on the logged metrics that have no curve, or whose live curve shows another value."""
    if not any(tag.endswith("/live") or tag == "output_error" for tag in result.scalars):
        return []
    live = {tag.removesuffix("/live"): value for tag, value in result.scalars.items() if tag.endswith("/live")}
    values = {name: float(value) for name, (_, value) in logged.items() if isinstance(value, Tensor)}

    def shows(name: str, plotted: float) -> bool:
        return math.isclose(plotted, values[name], rel_tol=1e-2, abs_tol=1e-4) or math.isnan(values[name])

    notes = []
    by_end_hook = [name for name in values if not logged[name][0].endswith("_step") and name not in live]
    if missing := [name for name in by_end_hook if not any(shows(name, value) for value in live.values())]:
        message = (
            f"{format_names(missing)} has no curve: {logged[missing[0]][0]} computes it, and end hooks are not "
            "replayed, since they often write files or publish results."
        )
        fix = "log it from the step, as a number or a torchmetric."
        notes.append(Finding("note", "metric-not-compared", missing[0], message, fix))
    if result.whole and one_process:
        for name in [name for name in values if name in live and not shows(name, live[name])][:1]:
            message = (
                f"{name} was logged as {values[name]:.4g}, and its live curve shows {live[name]:.4g}: the curve is "
                "what the steps gave, and a hook has changed the metric or logged that name since."
            )
            notes.append(Finding("note", "logged-differs", name, message, "log the later value under another name."))
    return notes
