"""The lines of JSON between the training process and the worker."""

import dataclasses
import json
from dataclasses import dataclass, field
from typing import Any, Literal

from lightning_devguard.findings import Finding

REPLAY_VARIABLE = "LIGHTNING_DEVGUARD_REPLAY"
# In the server's folder, each caller keeps a folder of its own under this name for as long as it needs the server.
CALLERS_FOLDER = "callers"
# The exit code of a check that has ended itself for taking too much memory.
MEMORY_EXIT_CODE = 75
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
    """One file to check. `Worker.ask` takes URLs too, and sends local paths on.

    Attributes:
        load_spec: The whole `LoadSpec`, where the sidecar may hold only a part of it.
        project: The user's folder, in a check that comes later than the run.
        passed_in: The file with the weights that were passed to the constructor, and that the checkpoint lacks.
        is_portable: Whether the checkpoint's manifest must name the sidecar's run.
        earlier_sources: The text that each of the user's files had when the fit started, if it has been edited since.
        checked: The digests of files that have been checked. A file with one of them is not replayed.
        test_vector: From the file's record, if it has one. The reloaded model is held against it.
    """

    checkpoint: str
    sidecar: str
    load_spec: str | None = None
    project: str | None = None
    passed_in: str | None = None
    is_portable: bool = True
    checked: list[str] = field(default_factory=list)
    earlier_sources: dict[str, str] = field(default_factory=dict)
    budget: Budget = Budget()
    test_vector: dict[str, Any] | None = None


@dataclass
class CheckResult:
    """`batches` of each loader were replayed, which is the `whole` validation set or its beginning.

    Attributes:
        layer_error: The largest of `layer_errors`, if those are from the comparison in strict precision.
        layer_errors: The relative error of the few layers that differ most, the largest first.
        digest: Two files with the same one load as the same model.
        depth: How much was replayed.
        rows: How many rows of each batch were replayed, if not all.
        evidence: For the stored report, as `Evidence.to_plain` makes it.
        batch_rows: How many rows the first batch has.
    """

    findings: list[Finding] = field(default_factory=list)
    scalars: dict[str, float] = field(default_factory=dict)
    batches: int = 0
    whole: bool = False
    layer_error: float | None = None
    layer_errors: dict[str, float] = field(default_factory=dict)
    digest: str = ""
    depth: Depth = "batches"
    rows: int | None = None
    evidence: dict[str, Any] = field(default_factory=dict)
    batch_rows: int = 0


@dataclass(frozen=True)
class Job:
    """A request, with the limits at which the server stops its check.

    Attributes:
        memory_limit: How many bytes the check's process may add to what it starts with.
        caller: The caller's folder. Removing it cancels the check.
    """

    request: CheckRequest
    timeout_s: float
    memory_limit: int
    caller: str


@dataclass(frozen=True)
class Order:
    """One message to the server. It imports `libraries`, and runs the job if there is one.

    The environment and the import path come with each order, since the server outlives a fit and they may change.
    """

    environment: dict[str, str]
    sys_path: list[str]
    libraries: list[str]
    job: Job | None = None


Ending = Literal["done", "timeout", "memory", "crash", "cancelled"]


@dataclass(frozen=True)
class Answer:
    """How an order ended. `text` is the encoded result of a job that is done, or what is known about a crash."""

    ending: Ending
    text: str = ""


def encode(message: Order | Answer | CheckResult) -> str:
    return json.dumps(dataclasses.asdict(message)) + "\n"


def decode_order(line: str) -> Order:
    order = json.loads(line)
    if (job := order["job"]) is not None:
        request = job["request"] | {"budget": Budget(**job["request"]["budget"])}
        order["job"] = Job(**job | {"request": CheckRequest(**request)})
    return Order(**order)


def decode_answer(line: str) -> Answer:
    return Answer(**json.loads(line))


def decode_result(line: str) -> CheckResult:
    data = json.loads(line)
    return CheckResult(**{**data, "findings": [Finding(**finding) for finding in data["findings"]]})
