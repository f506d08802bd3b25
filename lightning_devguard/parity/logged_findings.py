"""Say where the curves are not the numbers that Lightning logged, and why."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor

from lightning_devguard.compat.lightning import logged_by_steps
from lightning_devguard.findings import Finding, format_count, format_names
from lightning_devguard.parity.protocol import CheckResult
from lightning_devguard.parity.record.metric_values import MetricCopier
from lightning_devguard.state.attribute_usage import attribute_uses

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

# The hook that logged each name, and the value at the evaluation's end.
LoggedValues = Mapping[str, tuple[str, Any]]


def metrics_not_reset(trainer: "Trainer", metrics: MetricCopier, stage: str) -> list[Finding]:
    """Warn of torchmetrics whose value for this evaluation has other batches in it. Call it after the last step."""
    candidates = metrics.not_reset()
    if not candidates:
        return []
    logged = [entry for entry in logged_by_steps(trainer) if entry.on_epoch]
    at_end = attribute_uses(trainer.lightning_module, [f"on_{stage}_epoch_end"])
    in_training = attribute_uses(trainer.lightning_module, ["training_step"])
    findings = []
    for path, metric, updates in candidates:
        attribute = path.partition(".")[0]
        names = [entry.name for entry in logged if entry.value is metric]
        if not names and ("", attribute) not in at_end.reads:
            continue  # only each batch's own value is used, which earlier updates do not enter
        if ("", attribute) in in_training.reads | in_training.writes:
            why = "it is shared with training_step"
            fix = "give each stage its own metric, such as with .clone()."
        else:
            why = "it was not reset"
            fix = f"call self.{attribute}.reset() in on_{stage}_epoch_start."
        message = (
            f"{path} began the {stage} with {format_count(updates, 'earlier update')} in it: {why}. So "
            f"{format_names(names) or 'its value'} also counts batches from before this {stage}, and the checkpoint "
            "will give another value."
        )
        findings.append(Finding("warning", "metric-not-reset", path, message, fix))
    return findings


def _shows(plotted: float, logged: float) -> bool:
    return math.isclose(plotted, logged, rel_tol=1e-2, abs_tol=1e-4) or math.isnan(logged)


def _without_curve(live: Mapping[str, float], values: Mapping[str, float], logged: LoggedValues) -> list[Finding]:
    """The values that an end hook has logged, and that no curve shows under any name."""
    by_end_hook = [name for name in values if not logged[name][0].endswith("_step") and name not in live]
    missing = [name for name in by_end_hook if not any(_shows(plotted, values[name]) for plotted in live.values())]
    if not missing:
        return []
    hook = logged[missing[0]][0]
    message = (
        f"{format_names(missing)} has no curve: {hook} computes it, and end hooks are not replayed, since they often "
        "write files or publish results."
    )
    fix = "log it from the step, as a number or a torchmetric."
    return [Finding("note", "metric-not-compared", missing[0], message, fix)]


def _logged_otherwise(live: Mapping[str, float], values: Mapping[str, float]) -> list[Finding]:
    for name, value in values.items():
        if name in live and not _shows(live[name], value):
            message = (
                f"{name} was logged as {value:.4g}, but its live curve shows {live[name]:.4g}. The curve has "
                "the value after the last step. A hook then changed the metric, or logged that name again."
            )
            return [Finding("note", "logged-differs", name, message, "log the later value under another name.")]
    return []


def curve_notes(result: CheckResult, logged: LoggedValues, *, one_process: bool) -> list[Finding]:
    """Notes on the logged metrics that have no curve, or whose live curve shows another value."""
    live = {tag.removesuffix("/live"): value for tag, value in result.scalars.items() if tag.endswith("/live")}
    if not live and "output_error" not in result.scalars:
        return []
    values = {name: float(value) for name, (_, value) in logged.items() if isinstance(value, Tensor)}
    notes = _without_curve(live, values, logged)
    if result.whole and one_process:
        notes += _logged_otherwise(live, values)
    return notes
