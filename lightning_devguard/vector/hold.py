"""Hold a model against a test vector. The outputs decide, and layers and weights only explain a difference.

This calls the model and may switch it to eval mode, so give it a copy, or a model whose state is put back afterwards.
"""

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass

from torch import nn

from lightning_devguard.findings import Finding, dtype_name, format_error, format_names
from lightning_devguard.state import modules
from lightning_devguard.vector import explain
from lightning_devguard.vector.format import Probe, TestVector
from lightning_devguard.vector.limits import output_limit
from lightning_devguard.vector.match import Subject, find_subject, matching_parts, outermost_probes, relative, runs
from lightning_devguard.vector.trace import Trace, output_error, trace

# In half precision, a sensitive model's limit can grow so wide that agreement within it proves nothing.
_MEANINGLESS_LIMIT = 0.25


@dataclass(frozen=True)
class Outcome:
    """What a test vector has shown.

    Attributes:
        findings: An error for each module that computes something else, and notes.
        obstacle: Why all or part of the model could not be checked. Empty if all of it was.
        error: The largest relative error of an output, if any module ran.
    """

    findings: tuple[Finding, ...] = ()
    obstacle: str = ""
    error: float | None = None

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "error"]

    @property
    def passed(self) -> bool:
        return not self.errors and not self.obstacle


def hold(model: nn.Module, vector: TestVector) -> Outcome:
    """`model` may be the whole recorded model, or a bare network from inside it."""
    if not vector.probes:
        return Outcome(obstacle=_gap(vector, "", []) or "validation called no network with parameters")
    outcomes = []
    alike = matching_parts(model, vector)
    # A model that resembles no part can still pass by its outputs. If it does not, it may just be another model.
    for part in alike or [probe.path for probe in vector.probes]:
        outcomes.append(_hold_as(model, vector, part))
        if outcomes[-1].passed:
            return outcomes[-1]
    if alike:
        return outcomes[0]
    known = format_names(f"{one.path or 'the whole model'} ({vector.layers[one.path].kind})" for one in vector.probes)
    return Outcome(obstacle=f"the test vector is for {known}, and this {type(model).__name__} is none of these")


def _gap(vector: TestVector, part: str, probes: list[Probe]) -> str:
    """Why these probes leave some of `part` unchecked, if they do."""
    for path, reason in sorted(vector.gaps.items()):
        if modules.is_under(path, part) and not any(runs(probe, path) for probe in probes):
            return f"no test vector could be made for {relative(path, part) or 'the forward of the model'}: {reason}"
    return ""


def _hold_as(model: nn.Module, vector: TestVector, part: str) -> Outcome:
    layers = modules.layers(model)
    probes = outermost_probes(vector, part)
    probed = [probe.path for probe in probes]
    gap = _gap(vector, part, probes)
    outcomes = []
    for probe in probes:
        if (subject := find_subject(layers, vector, part, probe)) is None:
            gap = f"the model has no {relative(probe.path, part)}, which the test vector is for"
        else:
            outcomes.append(_hold_subject(subject, vector))
    if not _joined(outcomes).errors:
        outcomes.append(Outcome(explain.change_beyond_the_probes(layers, vector, part)))
    # Beside a forward that was checked, a network that it does not call is mostly a loss, and only worth a note.
    outcome = _joined([*outcomes, Outcome(obstacle="" if part in probed else gap)])
    if outcome.passed:
        return _joined([outcome, Outcome(_notes_on_a_pass(vector, part, probed, gap))])
    return outcome


def _joined(outcomes: Iterable[Outcome]) -> Outcome:
    outcomes = list(outcomes)
    return Outcome(
        findings=tuple(dict.fromkeys(finding for outcome in outcomes for finding in outcome.findings)),
        obstacle=next((outcome.obstacle for outcome in outcomes if outcome.obstacle), ""),
        error=max((outcome.error for outcome in outcomes if outcome.error is not None), default=None),
    )


def _notes_on_a_pass(vector: TestVector, part: str, probed: list[str], gap: str) -> tuple[Finding, ...]:
    notes = []
    if gap:
        message = f"Validation also ran a network outside forward, which was not checked: {gap}."
        notes.append(Finding("note", "coverage", "forward", message))
    if part not in probed:
        names = format_names((relative(path, part) for path in probed), 6)
        message = f"The test vector covers {names}, which validation called directly, and no code around that."
        notes.append(Finding("note", "coverage", relative(probed[0], part), message))
    elif part:
        message = f"The model was checked as {vector.layers[''].kind}.{part}, without the code that called it."
        notes.append(Finding("note", "coverage", part, message))
    if versions := explain.versions_sentence(vector):
        message = f"{versions} The test vector still gives the same outputs."
        notes.append(Finding("note", "versions-changed", "versions", message))
    return tuple(notes)


def _limit(subject: Subject) -> float:
    on_cpu = all(parameter.is_cpu for parameter in subject.module.parameters())
    return output_limit(subject.probe.gain, modules.float_dtype(subject.module), on_cpu=on_cpu)


def _trace(subject: Subject) -> Trace:
    layers = modules.layers(subject.module)
    names = {path: relative(path, subject.probe.path) for path in subject.probe.layer_outputs}
    watched = {path: layers[name] for path, name in names.items() if name in layers}
    return trace(subject.module, subject.probe.arguments, watched)


def _hold_subject(subject: Subject, vector: TestVector) -> Outcome:
    modes = modules.modes(subject.module)
    training = [modules.join(subject.probe.path, name) for name, is_training in modes.items() if is_training]
    if not training:
        return _hold_in_its_mode(subject, vector)
    # Eval mode comes first, because a call in train mode changes running statistics.
    subject.module.eval()
    in_eval = _hold_in_its_mode(subject, vector)
    if not in_eval.passed:
        return in_eval
    subject.module.train(modes[""])
    modules.set_modes(subject.module, modes)
    now = error = None
    with contextlib.suppress(Exception):  # BatchNorm refuses a single row in train mode
        now = _trace(subject)
        error = output_error(subject.probe.outputs, now.outputs)
    if error is not None and error <= _limit(subject):
        return in_eval
    return Outcome((explain.explain_train_mode(subject, training, now),), error=error)


def _hold_in_its_mode(subject: Subject, vector: TestVector) -> Outcome:
    name = subject.path or "the model"
    try:
        now = _trace(subject)
    except Exception as raised:
        return Outcome(obstacle=f"{name} does not run on the test vector ({format_error(raised)})")
    dtype = modules.float_dtype(subject.module)
    error = output_error(subject.probe.outputs, now.outputs)
    limit = _limit(subject)
    if error > limit:
        return Outcome((explain.explain_difference(subject, vector, now, error, limit),), error=error)
    if (embedding := explain.other_embeddings(subject, vector)) is not None:
        return Outcome((embedding,), error=error)
    if dtype not in modules.HALF:
        return Outcome(explain.swapped_activations(subject, vector), error=error)
    if limit > _MEANINGLESS_LIMIT:
        return Outcome(
            obstacle=f"in {dtype_name(dtype)}, rounding alone may change all of {name}'s output", error=error
        )
    message = (
        f"In {dtype_name(dtype)} the output is off by {error:.2g} (relative). Rounding may explain up to {limit:.2g}, "
        "so a smaller change of the code would not show."
    )
    fix = "for a strict check, verify the model before you cast it."
    return Outcome((Finding("note", "precision", subject.path or "forward", message, fix),), error=error)
