"""The lines of JSON between the training process and the worker."""

import dataclasses
import json
from dataclasses import dataclass, field

from lightning_devguard.findings import Finding

REPLAY_VARIABLE = "LIGHTNING_DEVGUARD_REPLAY"
READY = "ready"


@dataclass(frozen=True)
class CheckRequest:
    """One file to check. All paths are local.

    Attributes:
        load_spec: The whole `LoadSpec`, where the sidecar may hold only a part of it.
        batches: How many batches an earlier check found time for.
        project: The user's folder, if it is not the one that training ran in.
    """

    checkpoint: str
    sidecar: str
    load_spec: str | None = None
    batches: int | None = None
    project: str | None = None


@dataclass
class CheckResult:
    """`batches` of each loader were replayed, which is the `whole` validation set or its beginning."""

    findings: list[Finding] = field(default_factory=list)
    scalars: dict[str, float] = field(default_factory=dict)
    batches: int = 0
    whole: bool = False
    layer_error: float | None = None


def encode(message: CheckRequest | CheckResult) -> str:
    return json.dumps(dataclasses.asdict(message)) + "\n"


def decode_request(line: str) -> CheckRequest:
    return CheckRequest(**json.loads(line))


def decode_result(line: str) -> CheckResult:
    data = json.loads(line)
    return CheckResult(**{**data, "findings": [Finding(**finding) for finding in data["findings"]]})
