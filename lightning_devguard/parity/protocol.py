"""The lines of JSON between the training process and the worker."""

import dataclasses
import json
from dataclasses import dataclass, field
from typing import Literal

from lightning_devguard.findings import Finding

REPLAY_VARIABLE = "LIGHTNING_DEVGUARD_REPLAY"
READY = "ready"
# How much of the recorded validation a check replays: whole batches, a few rows of each, or none.
Depth = Literal["batches", "rows", "state"]


@dataclass(frozen=True)
class Budget:
    """What a check plans for. The limits at which it is stopped are wider.

    Attributes:
        memory_bytes: On top of what the process holds once the model is loaded.
        depth: The most that the check may replay.
    """

    seconds: float = 10.0
    memory_bytes: int = 1 << 30
    depth: Depth = "batches"


@dataclass(frozen=True)
class CheckRequest:
    """One file to check. All paths are local.

    Attributes:
        load_spec: The whole `LoadSpec`, where the sidecar may hold only a part of it.
        batches: How many batches an earlier check found time for.
        project: The user's folder, if it is not the one that training ran in.
        passed_in: The file with the weights that were passed to the constructor, and that the checkpoint lacks.
        is_portable: Whether the checkpoint's manifest must name the sidecar's run.
        checked: The digests of files that have been checked. A file with one of them is not replayed.
    """

    checkpoint: str
    sidecar: str
    load_spec: str | None = None
    batches: int | None = None
    project: str | None = None
    passed_in: str | None = None
    is_portable: bool = True
    checked: list[str] = field(default_factory=list)
    budget: Budget = Budget()


@dataclass
class CheckResult:
    """`batches` of each loader were replayed, which is the `whole` validation set or its beginning.

    Attributes:
        layer_error: The largest of `layer_errors`, if those are from the comparison in strict precision.
        layer_errors: The relative error of the few layers that differ most, the largest first.
        draws: Whether the replayed steps draw random numbers.
        digest: Two files with the same one load as the same model.
        depth: How much was replayed.
        rows: How many rows of each batch were replayed, if not all.
    """

    findings: list[Finding] = field(default_factory=list)
    scalars: dict[str, float] = field(default_factory=dict)
    batches: int = 0
    whole: bool = False
    layer_error: float | None = None
    layer_errors: dict[str, float] = field(default_factory=dict)
    draws: bool = False
    digest: str = ""
    depth: Depth = "batches"
    rows: int | None = None


def encode(message: CheckRequest | CheckResult) -> str:
    return json.dumps(dataclasses.asdict(message)) + "\n"


def decode_request(line: str) -> CheckRequest:
    data = json.loads(line)
    return CheckRequest(**{**data, "budget": Budget(**data["budget"])})


def decode_result(line: str) -> CheckResult:
    data = json.loads(line)
    return CheckResult(**{**data, "findings": [Finding(**finding) for finding in data["findings"]]})
