"""The answer to one check."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from lightning_devguard.findings import Finding, printable

Verdict = Literal["pass", "fail", "unverified"]
UNVERIFIED = "unverified"
NOT_VALIDATED = "not-validated"


@dataclass(frozen=True)
class ParityReport:
    """Whether one checkpoint, reloaded on the CPU, is the model that was validated.

    `metrics` holds the scalars under their logged tags, such as `parity/val_acc/live`. `basis` is a sentence on which
    code was held against which record. A report from `compare` has no checkpoint, epoch or step.
    """

    checkpoint: str | None
    epoch: int | None
    step: int | None
    verdict: Verdict
    metrics: dict[str, float] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    basis: str = ""

    @classmethod
    def of(
        cls,
        findings: Iterable[Finding],
        scalars: Mapping[str, float] | None = None,
        checkpoint: str | None = None,
        epoch: int | None = None,
        step: int | None = None,
        basis: str = "",
    ) -> "ParityReport":
        """Any error fails the check; otherwise anything left unchecked keeps it from passing."""
        found = list(findings)
        metrics = {f"parity/{name}": value for name, value in (scalars or {}).items()}
        verdict: Verdict = "pass"
        if any(finding.severity == "error" for finding in found):
            verdict = "fail"
        elif any(finding.kind == UNVERIFIED for finding in found):
            verdict = "unverified"
        if verdict != "unverified":
            metrics["parity/passed"] = float(verdict == "pass")
        return cls(checkpoint, epoch, step, verdict, metrics, found, basis)

    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "error"]

    def compared_metrics(self) -> list[str]:
        """The names of the user's metrics that have both a live and a reloaded value."""
        return [tag.removeprefix("parity/").removesuffix("/live") for tag in self.metrics if tag.endswith("/live")]

    def metric_lines(self) -> list[str]:
        return [
            f"{name} {self.metrics[f'parity/{name}/live']:.4g} live, "
            f"{self.metrics[f'parity/{name}/cpu_reload']:.4g} reloaded"
            for name in self.compared_metrics()
        ]

    def headline(self) -> str:
        """The verdict, with an accuracy if there is one."""
        lines = sorted(self.metric_lines(), key=lambda line: "acc" not in line.lower())
        return f"{self.verdict} ({lines[0]})" if lines else self.verdict

    def __str__(self) -> str:
        subject = self.checkpoint or "Parity"
        subject += "" if self.step is None else f" (epoch {self.epoch}, step {self.step})"
        details = [*self.metric_lines(), self.basis] if self.basis else self.metric_lines()
        findings = [f"{finding.severity}: {finding}" for finding in self.findings]
        return "\n".join(
            [printable(f"{subject}: {self.verdict}"), *(f"  {printable(one)}" for one in details), *findings]
        )


@dataclass(frozen=True)
class Skipped:
    """Why a part of a check did not run. A limit of the set-up is `expected`; a fault of the guard's never is."""

    reason: str
    expected: bool
    short_of_room: bool = False
    fix: str = ""


def unverified(path: str, reason: str, fix: str = "", *, expected: bool = False) -> Finding:
    """Why a check has no answer. An `expected` limit of the set-up is a note; anything else deserves a warning."""
    message = f"The reload is unverified: {reason}."
    return Finding("note" if expected else "warning", UNVERIFIED, path, message, fix, cause=reason)
