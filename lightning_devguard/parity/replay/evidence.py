"""The last part of a check: gather what the stored report keeps, and hold the model against an earlier test vector."""

import contextlib
import dataclasses
import math
import time
import traceback
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from lightning_devguard.findings import Finding, format_error
from lightning_devguard.parity import data_summary
from lightning_devguard.parity.evidence import Evidence
from lightning_devguard.parity.protocol import CheckRequest, CheckResult, Depth
from lightning_devguard.parity.record.eval_record import INPUTS
from lightning_devguard.parity.record.precision import strict_precision
from lightning_devguard.parity.record.reference import Reference
from lightning_devguard.parity.replay.checkpoint_target import CheckpointTarget
from lightning_devguard.parity.replay.rows import has_long_sequences
from lightning_devguard.parity.replay.target import Scope
from lightning_devguard.parity.report import ParityReport, unverified
from lightning_devguard.state import modules, tree
from lightning_devguard.state.unsaved import unsaved_state
from lightning_devguard.vector.calls import CallCollector
from lightning_devguard.vector.format import TestVector, VectorError, from_plain, to_plain
from lightning_devguard.vector.hold import hold
from lightning_devguard.vector.layers import count_parameters
from lightning_devguard.vector.make import make_test_vector, without_probes

# A model is probed with one row. It gets several up to this much work for each, and a shortened one beyond the second.
_CHEAP = 2e8
_DEAR = 3e10
_ROWS_IF_CHEAP = 16
_MOST_LIVE_OUTPUTS = 16


def with_evidence(
    result: CheckResult,
    target: CheckpointTarget,
    reference: Reference,
    request: CheckRequest,
    *,
    ignore: Sequence[str],
    has_load_fn: bool,
) -> CheckResult:
    """Call this last, since it uses the reloaded model up. A fault in here costs only the evidence."""
    model_class = type(modules.unwrap_module(target.module))
    evidence = Evidence(
        model_class="" if has_load_fn else f"{model_class.__module__}:{model_class.__qualname__}",
        rounding=reference.precision.eps,
    )
    findings: list[Finding] = []
    with _optional():
        evidence = dataclasses.replace(evidence, data=_data(target, reference), live_outputs=_norms(target, reference))
    if request.test_vector is not None:
        findings, held = _hold(target.module, request.test_vector)
        evidence = dataclasses.replace(evidence, held=held)
    elif ParityReport.of(result.findings).verdict == "pass" and result.batches and request.project is None:
        with _optional():
            started = time.process_time()
            vector = to_plain(_make(target, ignore, result.depth, request.budget.seconds))
            evidence = dataclasses.replace(evidence, test_vector=vector, vector_seconds=time.process_time() - started)
    return dataclasses.replace(result, findings=[*findings, *result.findings], evidence=evidence.to_plain())


@contextlib.contextmanager
def _optional() -> Iterator[None]:
    try:
        yield
    except Exception:
        traceback.print_exc()  # into the worker's log


def _in_float32(model: nn.Module) -> contextlib.AbstractContextManager[None]:
    return strict_precision(torch.device("cpu"), modules.strict_dtype(modules.float_dtype(model)))


def _data(target: CheckpointTarget, reference: Reference) -> dict[str, Any] | None:
    """None with several processes, since the recorded samples are then only one process's share."""
    if reference.is_example or not target.live.steps or (reference.run and reference.run.world_size > 1):
        return None
    count = min(len(target.live.steps[0]), data_summary.SAMPLES)
    batches = (target.batch(0, index, as_recorded=True) for index in range(count))
    return data_summary.summarize(batches, reference.lengths[0])


def _norms(target: CheckpointTarget, reference: Reference) -> list[list[float]] | None:
    """None unless the live model ran the first step with the file's weights."""
    first = target.live.by_position().get((0, 0))
    if first is None or not (reference.weights.were_validated or reference.weights.from_file):
        return None
    sketches = [sketch for key, sketch in first.outputs.items() if sketch.is_float and key.layer != INPUTS]
    return [[sketch.count, sketch.norm] for sketch in sketches[:_MOST_LIVE_OUTPUTS]]


def _hold(model: nn.Module, plain_vector: dict[str, Any]) -> tuple[list[Finding], str]:
    """The findings, and the value for `Evidence.held`."""
    try:
        vector = from_plain(plain_vector)
        model.eval()
        if modules.float_dtype(model) in modules.HALF:
            model.float()
        with _in_float32(model):
            outcome = hold(model, vector)
    except VectorError as error:
        return [unverified("test vector", f"the test vector in the file's record {error}")], ""
    except Exception as error:
        return [unverified("test vector", f"the test vector could not be run ({format_error(error)})")], ""
    if outcome.errors:
        return outcome.errors, "fail"
    if outcome.obstacle:
        message = f"The test vector says nothing on whether the code has changed: {outcome.obstacle}."
        return [Finding("note", "code-not-checked", "forward", message)], ""
    return [finding for finding in outcome.findings if finding.kind != "coverage"], "pass"


def _make(target: CheckpointTarget, ignore: Sequence[str], depth: Depth, most_seconds: float) -> TestVector:
    model = target.module
    lent = [key.path for key in unsaved_state(model) if tree.is_ignored(key.path, ignore)] if ignore else []
    if lent:
        return without_probes(model, f"the file lacks {lent[0]}, which the guard was told to ignore")
    wall_start = time.monotonic()
    cpu_start = time.process_time()
    collector = _watch_a_step(target, depth)
    if collector is None:
        return without_probes(model, "the step does not run on a few samples, and a whole batch is too large")
    # The first clock runs on while training takes the processor, and the second adds up the threads.
    if (seconds := min(time.monotonic() - wall_start, time.process_time() - cpu_start)) > most_seconds:
        return without_probes(model, f"one sample takes {seconds:.0f} s on the CPU, and a vector needs several passes")
    with _in_float32(model):
        return make_test_vector(model, collector)


def _watch_a_step(target: CheckpointTarget, depth: Depth) -> CallCollector | None:
    """Replay the first few rows, or the whole first batch if the step needs that and the check could afford it."""
    leaves = [leaf for _, leaf in tree.walk(target.batch(0, 0), "").leaves]
    keep_text = not any(isinstance(leaf, str) for leaf in leaves)
    work = _work_per_row(target.module, leaves)
    scopes = [Scope(rows=_ROWS_IF_CHEAP if work <= _CHEAP else 1), Scope()] if depth == "batches" else [Scope(rows=1)]
    if work > _DEAR and has_long_sequences(leaves):
        scopes.insert(0, Scope(rows=1, first_tokens=True))
    for scope in scopes:
        collector = CallCollector(target.module, keep_text=keep_text)
        with collector.watching():
            error = target.run(scope=scope, dataloaders=1).error
        if error is None:
            return collector
    return None


def _work_per_row(model: nn.Module, leaves: list[Any]) -> int:
    """A rough measure: the model's parameters times the values in one row of a batch with these leaves."""
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.dim()]
    values_per_row = sum(math.prod(tensor.shape[1:]) for tensor in tensors)
    return count_parameters(model) * values_per_row
