"""One checkpoint's whole check, from the file and its companion to findings and scalars."""

import dataclasses
import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lightning_devguard.findings import Finding, format_error, format_names
from lightning_devguard.parity.load_spec import LoadSpec
from lightning_devguard.parity.protocol import CheckRequest, CheckResult
from lightning_devguard.parity.reference import EVIDENCE, RECIPE, Reference, read_entry
from lightning_devguard.parity.report import unverified
from lightning_devguard.parity.state_copies import resolver
from lightning_devguard.parity.worker import check_outputs
from lightning_devguard.parity.worker import scalars as metrics
from lightning_devguard.parity.worker.causes import Witnesses
from lightning_devguard.parity.worker.check_data import compare_data
from lightning_devguard.parity.worker.check_unsaved_state import Diagnosis, diagnose
from lightning_devguard.parity.worker.check_weights import compare_saved, non_finite, rounded_keys
from lightning_devguard.parity.worker.checkpoint_target import Replay
from lightning_devguard.parity.worker.closing_notes import remarks
from lightning_devguard.parity.worker.inherited import unproven_tensors
from lightning_devguard.parity.worker.loading import Loaded, Loader, NotLoadedError
from lightning_devguard.parity.worker.sandbox import Sandbox
from lightning_devguard.parity.worker.target import Observation
from lightning_devguard.state import modules
from lightning_devguard.state.tree import is_ignored
from lightning_devguard.state.unsaved import slots


@dataclass
class _Check:
    """The steps of a check, each adding to `answer`."""

    request: CheckRequest
    recipe: LoadSpec
    evidence: Reference
    sandbox: Sandbox
    answer: CheckResult = field(default_factory=CheckResult)

    @property
    def failed(self) -> bool:
        return any(finding.severity == "error" for finding in self.answer.findings)

    def run(self) -> None:
        evidence, findings = self.evidence, self.answer.findings
        findings += non_finite(evidence.state)
        with self.sandbox.loading(self.recipe.cwd):
            loader = Loader(self.recipe, evidence, self.request.checkpoint)
            loader.require_same_run()
            loaded = loader.load()
            datamodule = self._detached_datamodule(loader)
            self._compare_saved(loader, loaded)
        if not evidence.loaders:
            reason = f"{evidence.no_batches}, so only the saved tensors were compared"
            findings.append(unverified("validation", reason, expected=True))
            return
        replay = Replay(loaded.model, datamodule, evidence, Path(self.request.companion), loader.definitions)
        with self.sandbox.replaying(self.recipe.cwd):
            self._replay(loader, loaded, replay)
        if self.recipe.data_arguments is not None:
            with self.sandbox.loading(self.recipe.cwd):
                self._compare_data(loader, loaded.model, replay)

    def _detached_datamodule(self, loader: Loader) -> Any:
        if loader.code.data_class is None:
            return None
        datamodule = object.__new__(loader.code.data_class)
        vars(datamodule).update({name: parcel.open(loader.resolve) for name, parcel in self.recipe.data_state.items()})
        return datamodule

    def _compare_saved(self, loader: Loader, loaded: Loaded) -> None:
        model, state, findings = loaded.model, self.evidence.state, self.answer.findings
        if loaded.missing_arguments:
            message = (
                f"load_from_checkpoint needs {format_names(loaded.missing_arguments)}, which the checkpoint lacks, so the "
                "file was loaded into a copy of the untrained model with its saved tensors scrambled."
            )
            fix = "call self.save_hyperparameters(), or pass the way you load it as DeviceGuard(load_fn=...)."
            findings.append(Finding("note", "loaded-into-copy", loaded.missing_arguments[0], message, fix))
        if rounded := rounded_keys(model, state):
            model.to(torch.float64)
            own = modules.saved_tensors(model)
            for key in own.keys() & loader.file_tensors.keys() & set(rounded):
                own[key].data = loader.file_tensors[key].clone()
            message = "The file is float64, but loading it builds a float32 model. It was checked in float64."
            findings.append(Finding("note", "precision", rounded[0], message, "load it with load_model."))
        findings += compare_saved(model, state, loader.file_tensors, self.evidence.swapped, loaded.invented)

    def _in_project(self, load: Callable[[], nn.Module | None]) -> Callable[[], nn.Module | None]:
        """A witness is built once, on demand, in the middle of a replay."""

        def build() -> nn.Module | None:
            with self.sandbox.loading(self.recipe.cwd):
                return load()

        return functools.cache(build)

    def _replay(self, loader: Loader, loaded: Loaded, replay: Replay) -> None:
        evidence, model, findings = self.evidence, loaded.model, self.answer.findings
        state_is_right = not self.failed and not any(finding.kind == "unverified" for finding in findings)
        witnesses = Witnesses(
            model, self._in_project(loader.load_again), self._in_project(loader.untrained), self.recipe.constructor
        )
        # With wrong weights every layer differs, and that would only bury the cause.
        layers = evidence.layers if state_is_right else ""
        responds = functools.partial(check_outputs.responds, replay)
        diagnosis = diagnose(
            evidence.state, layers, replay, witnesses, loader.definitions, responds, self.recipe.ignore
        )
        findings += diagnosis.findings
        self.answer.layer_error = diagnosis.layer_error
        if diagnosis.restored.error is not None:
            return
        if not self.failed and loaded.missing_arguments and diagnosis.base.error is None:
            findings += self._inherited(model, replay, diagnosis.base)
        seen = self._full_replay(replay, diagnosis)
        pairs = self._scalars(replay, seen) if seen.error is None else {}
        if seen.error is not None and not self.failed:
            findings.append(
                unverified("validation_step", f"a later batch raised {format_error(seen.error)} on the CPU")
            )
        if self.failed or not state_is_right:
            return
        repeatable = check_outputs.is_repeatable(diagnosis, slots(model))
        if evidence.validated and repeatable:
            findings += check_outputs.compare_step_logic(
                evidence, replay, diagnosis, resolver(model, loader.definitions)
            )
        if not self.failed:
            findings += remarks(evidence, diagnosis, pairs, self.answer.scalars.get("output_error"), repeatable)

    def _inherited(self, model: nn.Module, replay: Replay, base: Observation) -> list[Finding]:
        found = unproven_tensors(model, replay, base, lambda slot: is_ignored(slot.path, self.recipe.ignore))
        if not found:
            return []
        reason = f"the output depends on {format_names(slot.path for slot in found)}, which is unsaved and came with the copy"
        return [unverified(found[0].path, reason, "pass DeviceGuard(load_fn=...).", expected=True)]

    def _full_replay(self, replay: Replay, diagnosis: Diagnosis) -> Observation:
        loaders = self.evidence.loaders
        batches = max(record.batches for record in loaders)
        if self.evidence.by_time:
            batches = self.request.batches or metrics.affordable_batches(loaders, diagnosis.restored.seconds)
            if any(min(batches, record.batches) not in record.readings for record in loaders if record.batches):
                batches = max(record.batches for record in loaders)
        self.answer.batches = batches
        self.answer.whole = all(record.whole and record.batches <= batches for record in loaders)
        return diagnosis.base if batches == 1 and not diagnosis.lent else replay(diagnosis.lent, batches=batches)

    def _scalars(self, replay: Replay, seen: Observation) -> dict[str, tuple[float, float]]:
        loaders, scalars = self.evidence.loaders, self.answer.scalars
        pairs = metrics.paired_metrics(loaders, self.answer.batches, seen)
        if not any("acc" in name.lower() for name in pairs):
            pairs |= metrics.added_accuracy(loaders, seen, replay.batch)
        if not self.evidence.validated:  # the live values are of other weights
            names = {name: reading.value for name, reading in seen.metrics.items()}
            names |= {name: reloaded for name, (_, reloaded) in pairs.items()}
            scalars |= {f"{name}/cpu_reload": value for name, value in names.items()}
            return {}
        for name, (live, reloaded) in pairs.items():
            scalars |= {f"{name}/live": live, f"{name}/cpu_reload": reloaded, f"{name}/gap": live - reloaded}
        whole = {"agreement": metrics.agreement(loaders, seen), "output_error": metrics.output_error(loaders, seen)}
        scalars |= {name: value for name, value in whole.items() if value is not None}
        return pairs

    def _compare_data(self, loader: Loader, model: nn.Module, replay: Replay) -> None:
        cls, arguments = loader.code.data_class, self.recipe.data_arguments
        assert arguments is not None
        saved = loader.checkpoint.get(cls.__qualname__)
        make = lambda: cls(**arguments.open(loader.resolve))  # noqa: E731
        self.answer.findings += compare_data(make, saved, model, replay, self.evidence, self.recipe.ignore)


def check(request: CheckRequest, sandbox: Sandbox) -> CheckResult:
    companion = Path(request.companion)
    recipe: LoadSpec = read_entry(companion, RECIPE)
    if request.project is not None:
        recipe = dataclasses.replace(recipe, cwd=request.project, sys_path=[request.project, *recipe.sys_path])
    sys.path += [entry for entry in recipe.sys_path if entry not in sys.path]
    sys.argv = list(recipe.argv)
    job = _Check(request, recipe, read_entry(companion, EVIDENCE), sandbox)
    try:
        job.run()
    except NotLoadedError as error:
        job.answer.findings.append(error.finding)
    return job.answer
