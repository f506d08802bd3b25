"""The lines of JSON between the training process and the worker."""

import dataclasses
import json
from dataclasses import dataclass, field

from lightning_devguard.findings import Finding

REPLAY_VARIABLE = "LIGHTNING_DEVGUARD_REPLAY"
READY = "ready"


@dataclass(frozen=True)
class CheckRequest:
    """Local paths; how many batches an earlier check found time for; the user's folder, if not the training run's."""

    checkpoint: str
    companion: str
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


def decode_answer(line: str) -> CheckResult:
    data = json.loads(line)
    return CheckResult(**{**data, "findings": [Finding(**finding) for finding in data["findings"]]})
