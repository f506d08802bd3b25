"""The records that the check of one file passes through: what training saw, the job in the queue, and the outcome."""

import dataclasses
import enum
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import IO, Any

from torch import Tensor

from lightning_devguard.findings import Finding
from lightning_devguard.parity.protocol import CheckResult
from lightning_devguard.parity.recorded_scores import Score
from lightning_devguard.parity.report import ParityReport
from lightning_devguard.parity.report_files import StoredReport


class Origin(enum.Enum):
    """Who wrote a file, which decides where its sidecar is and where its report goes."""

    PORTABLE = "the guard, in this fit; the sidecar lies beside the file"
    EARLIER_RUN = "the guard, in a run that ended before the check; the sidecar lies beside the file"
    MODEL_CHECKPOINT = "ModelCheckpoint, in this fit; the sidecar is still in memory"
    CKPT_PATH = "anyone; `validate` or `test` has loaded it, and the sidecar is still in memory"


@dataclass(frozen=True)
class LiveFacts:
    """What the training process knew of a file when it was saved or evaluated.

    Attributes:
        findings: These go into the report whatever the worker says.
        logged: The hook and the value of each metric that the validation of these weights logged.
        inputs: The statistics of the validation data.
        between_validations: Whether the file was saved while training went on towards its next validation.
        stage: Whose steps were recorded: "validation" or "test".
        file_scores: The scores that ModelCheckpoint wrote into a `ckpt_path`.
    """

    epoch: int | None
    step: int | None
    logger_step: int = 0
    findings: tuple[Finding, ...] = ()
    logged: Mapping[str, tuple[str, Any]] = field(default_factory=dict)
    inputs: Mapping[str, Any] = field(default_factory=dict)
    between_validations: bool = False
    stage: str = "validation"
    file_scores: Mapping[str, Score] = field(default_factory=dict)

    def with_findings(self, *findings: Finding) -> "LiveFacts":
        return dataclasses.replace(self, findings=(*self.findings, *findings))


@dataclass(frozen=True)
class Reload:
    """What the worker needs beside the file.

    Attributes:
        model_bytes: The model's size when it is reloaded.
        left_out: The live tensors that were passed to the constructor, and that the file lacks.
        write_sidecar: None if the sidecar lies beside the file.
    """

    model_bytes: int = 0
    left_out: Mapping[str, Tensor] = field(default_factory=dict)
    write_sidecar: Callable[[IO[bytes]], None] | None = None


@dataclass(frozen=True, eq=False)
class CheckJob:
    """A file that waits for its check.

    Attributes:
        written: The file's path, once it is on disk.
        reload: None if the worker is not to be asked. `live.findings` then says why.
        label: What a file that is not `PORTABLE` is to the user, such as "ModelCheckpoint's best file".
        fixes: Fixes that suit this file better than the worker's, by the kind of finding.
        is_best: Whether the file had the best monitored score when it was saved.
        record: The stored report that a `CKPT_PATH` is held against.
    """

    origin: Origin
    written: Future[str]
    live: LiveFacts
    reload: Reload | None
    label: str = ""
    fixes: Mapping[str, str] = field(default_factory=dict)
    is_best: bool = False
    record: StoredReport | None = None

    @property
    def path(self) -> str:
        return self.written.result()

    def about_this_file(self, finding: Finding) -> Finding:
        """A warning or error is printed by itself, so it must name a file that is not the newest portable one."""
        if self.origin is Origin.PORTABLE or finding.severity == "note":
            return finding
        message = f"{self.label} {self.path}: {finding.message}"
        return dataclasses.replace(finding, message=message, fix=self.fixes.get(finding.kind, finding.fix))


@dataclass(frozen=True)
class FinishedCheck:
    """The outcome of a `CheckJob`.

    Attributes:
        result: The worker's answer, from which the report was made.
        fingerprint: Of the file's content. Empty if the file could not be read.
        sidecar: The name in the guard's folder of the sidecar, unless that lies beside the file.
    """

    origin: Origin
    label: str
    live: LiveFacts
    path: str
    result: CheckResult
    report: ParityReport
    fingerprint: str = ""
    sidecar: str | None = None

    @property
    def is_portable(self) -> bool:
        return self.origin is Origin.PORTABLE


def already_written(path: str) -> Future[str]:
    written: Future[str] = Future()
    written.set_result(path)
    return written
