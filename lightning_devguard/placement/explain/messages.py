"""Words the cause of a placement error: what is wrong, and the user's line."""

from lightning_devguard.findings import Finding
from lightning_devguard.placement.explain.dataflow import Origin
from lightning_devguard.placement.explain.diagnose import PlacementCause
from lightning_devguard.placement.explain.frames import Frame
from lightning_devguard.placement.model import label


def finding_for(cause: PlacementCause, frame: Frame | None, dataloader_name: str | None, fix: str) -> Finding:
    """The finding for `cause`, quoting the user's `frame`. `dataloader_name` is None outside a Trainer."""
    culprit = cause.culprit
    lines = [f"{_subject(culprit, dataloader_name)} is {label(culprit.found)}, but {_clash(cause, dataloader_name)}."]
    if frame is not None:
        lines.append(f"  at {frame.quote(frame.line, frame.operation)}")
    if culprit.made_at and culprit.made_at not in lines[-1]:
        lines.append(f"  {'converted' if culprit.source == 'converted' else 'made'} at {culprit.made_at}")
    if culprit.discarded_at:
        lines.append(f"  result thrown away at {culprit.discarded_at}")
    return Finding("error", cause.kind, culprit.path, "\n".join(lines), fix)


def _subject(origin: Origin, dataloader_name: str | None) -> str:
    name = f"{origin.path} of {origin.owner}" if origin.owner else origin.path
    if origin.source == "batch" and dataloader_name:
        name += f" from {dataloader_name}"
    if origin.alias and origin.alias != origin.path and origin.source in ("batch", "attribute", "made", "variable"):
        name += f" (used as {origin.alias})"
    return name


def _clash(cause: PlacementCause, dataloader_name: str | None) -> str:
    """Why the culprit cannot be as it is, in words that follow "but"."""
    if cause.kind == "frozen-batch":
        return "Lightning moves and casts a batch by assigning to its fields"
    if cause.kind == "not-a-tensor":
        return "this operation needs a tensor"
    if cause.kind == "needs-cpu":
        return f"{cause.role} needs it on the CPU"
    if cause.unsupported:
        return "MPS has no float64"
    other = _subject(cause.other, dataloader_name) if cause.other and cause.other.named else "the model"
    return f"{cause.role} must be {label(cause.expected)}" if cause.role else f"{other} is {label(cause.expected)}"
