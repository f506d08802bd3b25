"""Words the cause of a placement error: what is wrong, and the user's line."""

from lightning_devguard.findings import Finding
from lightning_devguard.placement.explain.causes import Cause, Problem
from lightning_devguard.placement.explain.dataflow import Origin
from lightning_devguard.placement.explain.frames import Frame
from lightning_devguard.placement.model import label

# For each problem: the kind of its finding, and why the culprit cannot be as it is, in words that follow "but".
_WORDING = {
    Problem.WRONG_DEVICE: ("wrong-device", "{other} is {expected}"),
    Problem.NEEDS_CPU: ("needs-cpu", "{role} needs it on the CPU"),
    Problem.WRONG_DTYPE: ("wrong-dtype", "{other} is {expected}"),
    Problem.NO_FLOAT64: ("wrong-dtype", "MPS has no float64"),
    Problem.HALF_WEIGHTS: ("wrong-dtype", "the gradient scaler needs every trainable parameter to be float32"),
    Problem.OVERFLOW: ("wrong-dtype", "this line writes a number into it that is too large for that dtype"),
    Problem.NOT_A_TENSOR: ("not-a-tensor", "this operation needs a tensor"),
    Problem.FROZEN_BATCH: ("frozen-batch", "Lightning moves and casts a batch by assigning to its fields"),
}


def finding_for(cause: Cause, frame: Frame | None, dataloader_name: str | None, fix: str) -> Finding:
    """The finding for `cause`, quoting the user's `frame`. `dataloader_name` is None outside a Trainer."""
    culprit = cause.culprit
    kind, _ = _WORDING[cause.problem]
    lines = [f"{_subject(culprit, dataloader_name)} is {label(culprit.found)}, but {_clash(cause, dataloader_name)}."]
    if frame is not None and cause.problem is not Problem.FROZEN_BATCH:
        lines.append(f"  at {frame.quote(frame.line)}")
    if culprit.made_at and culprit.made_at not in lines[-1]:
        lines.append(f"  {'converted' if culprit.source == 'converted' else 'made'} at {culprit.made_at}")
    if culprit.discarded:
        lines.append(f"  result thrown away at {culprit.discarded.frame.quote(culprit.discarded.line)}")
    return Finding("error", kind, culprit.path, "\n".join(lines), fix)


def _subject(origin: Origin, dataloader_name: str | None) -> str:
    name = f"{origin.path} of {origin.owner}" if origin.owner else origin.path
    if origin.source == "batch" and dataloader_name:
        name += f" from {dataloader_name}"
    if origin.alias not in ("", origin.path) and origin.source in ("batch", "attribute", "made", "variable"):
        name += f" (used as {origin.alias})"
    return name


def _clash(cause: Cause, dataloader_name: str | None) -> str:
    if cause.problem is Problem.WRONG_DTYPE and cause.role:
        return f"{cause.role} must be {label(cause.expected)}"
    other = _subject(cause.other, dataloader_name) if cause.other and cause.other.named else "the model"
    _, words = _WORDING[cause.problem]
    return words.format(other=other, role=cause.role, expected=label(cause.expected))
