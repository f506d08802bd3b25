"""The one report that a resume prints."""

from dataclasses import dataclass, field

from lightning_devguard.findings import Finding, FindingLog, echo


@dataclass(frozen=True)
class Report:
    """What a resume found, gathered over several hooks."""

    changed: list[Finding] = field(default_factory=list)
    adapted: list[Finding] = field(default_factory=list)
    drift: list[Finding] = field(default_factory=list)

    def publish(self, headline: str, log: FindingLog, *, aloud: bool) -> None:
        """Record every item as a finding, and print them together."""
        lines = [f"DeviceGuard: {headline}"]
        for title, findings in (("Changed", self.changed), ("Adapted", self.adapted), ("Will drift", self.drift)):
            for finding in findings:
                if log.add(finding, quiet=True):
                    label = title if finding.severity == "note" else f"{title} ({finding.severity})"
                    lines.append(f"  {label}: {finding}".replace("\n", "\n  "))
        if aloud:
            echo("\n".join(lines))
