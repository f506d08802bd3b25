"""Tell a fault of the model from a failure that the check's confinement has caused. The second is never a "fail"."""

import dataclasses
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from lightning_devguard.findings import Finding
from lightning_devguard.parity.environment import is_withheld
from lightning_devguard.parity.protocol import REPLAY_VARIABLE, CheckResult
from lightning_devguard.parity.report import unverified

# Native libraries raise types of their own, so only their text shows that the kernel refused a write.
_REFUSED_WRITE = re.compile(
    r"permission denied|os error 13|errno.{0,3}13\b|operation not permitted|read-?only (database|file)"
    r"|unable to (open database|create)|cannot be opened|(open|opened) for writing",
    re.IGNORECASE,
)
_HELD_BY_TRAINING = re.compile(
    r"address already in use|resource temporarily unavailable|(unable to|could not) (set )?lock|database is locked",
    re.IGNORECASE,
)
USE_THE_NETWORK = "use the network in a step"
WRITE_FILES = "change files outside its scratch folder"
SKIP_IT = (
    f"skip that code when the environment variable {REPLAY_VARIABLE} is set, "
    "or move it out of the model, into a callback or the script."
)


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def restriction_behind(error: BaseException, dropped: Sequence[str]) -> str | None:
    """What the check may not do, if that can explain `error`. `dropped` are the paths whose changes were dropped."""
    text = " ".join(map(str, _chain(error)))
    if withheld := [word for word in re.findall(r"\w+", text) if is_withheld(word)]:
        return f"see the launcher's environment variable {withheld[0]}"
    if USE_THE_NETWORK in text:
        return USE_THE_NETWORK
    if _HELD_BY_TRAINING.search(text):
        return "take a port or a lock that training holds"
    if "CUDA" in text:  # the driver's device files are refused too, but a model must load without them
        return None
    return WRITE_FILES if _REFUSED_WRITE.search(text) or _misses_a_change(error, text, dropped) else None


def _misses_a_change(error: BaseException, text: str, dropped: Sequence[str]) -> bool:
    """Whether the code may have looked for the effect of a dropped change, such as an empty folder or a new file."""
    names = {os.path.basename(path) for path in dropped} - {""}
    if names and isinstance(error, (OSError, AssertionError)):
        return True
    return any(re.search(rf"(?<!\w){re.escape(name)}(?!\w)", text) for name in names)


def restrictions_in_log(log: Path) -> list[str]:
    """A program or a native library may print that it was refused, and carry on."""
    return [WRITE_FILES] if _REFUSED_WRITE.search(log.read_text(errors="replace")) else []


def excuse_errors(result: CheckResult, refused: Sequence[str]) -> CheckResult:
    """After a refusal the model may not be the one that its owner would load, so what differs proves nothing."""
    if not refused:
        return result
    reason = f"the check is not allowed to {refused[0]}. That may be why it found this"
    return doubt_errors(result, reason, SKIP_IT)


def doubt_errors(result: CheckResult, reason: str, fix: str) -> CheckResult:
    """Turn each error that depends on the model's code into an "unverified" warning that quotes it after `reason`."""

    def is_in_doubt(finding: Finding) -> bool:
        return finding.severity == "error" and finding.kind != "non-finite"  # that one is about the file alone

    def doubted(finding: Finding) -> Finding:
        return unverified(finding.path, f"{reason}: {finding.message.rstrip('.')}", fix)

    if not any(map(is_in_doubt, result.findings)):
        return result
    findings = [doubted(one) if is_in_doubt(one) else one for one in result.findings]
    return dataclasses.replace(result, findings=findings, scalars={})
