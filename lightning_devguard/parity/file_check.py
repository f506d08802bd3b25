"""The check of one file, from the save to the report."""

import dataclasses
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import IO, Any

from torch import Tensor

from lightning_devguard.findings import Finding
from lightning_devguard.parity.protocol import CheckResult
from lightning_devguard.parity.report import ParityReport


@dataclass
class FileCheck:
    """A portable file has its sidecar beside it. One of the user's has a `label`, and its sidecar is still in memory.

    Attributes:
        model_bytes: The model's size when it is reloaded.
        findings: These go into the report whatever the worker says.
        skipped: Whether the worker is not asked; `findings` then says why.
        written: The file's path, once it is on disk.
        left_out: The live tensors that were passed to the constructor, and that the file lacks.
        logged: The hook and the value of each metric that the validation of these weights logged.
        label: What the file is to the user, such as "ModelCheckpoint's best file".
        fixes: Fixes that suit this file better than the worker's, by the kind of finding.
        from_this_run: False for a portable file whose run ended before its check.
        between_validations: Whether the file was saved while training went on towards its next validation.
        result: The worker's answer, once the check has finished.
        sidecar: The name in the guard's folder of the sidecar that the file was held against.
    """

    epoch: int | None
    step: int | None
    logger_step: int = 0
    model_bytes: int = 0
    findings: list[Finding] = field(default_factory=list)
    skipped: bool = False
    written: Future[str] = field(default_factory=Future)
    write_sidecar: Callable[[IO[bytes]], None] | None = None
    left_out: dict[str, Tensor] = field(default_factory=dict)
    logged: Mapping[str, tuple[str, Any]] = field(default_factory=dict)
    label: str = ""
    fixes: Mapping[str, str] = field(default_factory=dict)
    from_this_run: bool = True
    between_validations: bool = False
    result: CheckResult = field(default_factory=CheckResult)
    fingerprint: str = ""
    sidecar: str | None = None

    @property
    def path(self) -> str:
        return self.written.result()

    @property
    def report(self) -> ParityReport:
        findings = [self._about_this_file(finding) for finding in (*self.result.findings, *self.findings)]
        return ParityReport.of(findings, self.result.scalars, self.path, self.epoch, self.step)

    def _about_this_file(self, finding: Finding) -> Finding:
        if not self.label or finding.severity == "note":
            return finding
        message = f"{self.label} {self.path}: {finding.message}"
        return dataclasses.replace(finding, message=message, fix=self.fixes.get(finding.kind, finding.fix))
