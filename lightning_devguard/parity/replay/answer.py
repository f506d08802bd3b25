"""Answer one request: load a checkpoint with its sidecar, in the sandbox, and check it."""

import dataclasses
import sys
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lightning_devguard.compat.lightning import overrides
from lightning_devguard.files.manifest import SIDECAR_SUFFIX
from lightning_devguard.parity.protocol import CheckRequest, CheckResult
from lightning_devguard.parity.record.load_spec import LoadSpec
from lightning_devguard.parity.record.reference import (
    LOAD_SPEC_ENTRY,
    REFERENCE_ENTRY,
    Reference,
    from_bytes,
    read_entry,
)
from lightning_devguard.parity.replay import blame
from lightning_devguard.parity.replay.check_checkpoint import check_checkpoint, check_copy
from lightning_devguard.parity.replay.check_data import check_data
from lightning_devguard.parity.replay.check_export import (
    answers_the_step,
    check_export,
    no_place_for,
    was_merged_in_place,
    ways_to_try,
)
from lightning_devguard.parity.replay.checkpoint_target import CheckpointTarget
from lightning_devguard.parity.replay.digest import content_digest
from lightning_devguard.parity.replay.evidence import with_evidence
from lightning_devguard.parity.replay.exports import as_callable, put_export, replaced_layers
from lightning_devguard.parity.replay.loading import ModelLoader, NotLoadedError, is_lightning_module
from lightning_devguard.parity.replay.sandbox import Sandbox
from lightning_devguard.parity.report import UNVERIFIED, unverified
from lightning_devguard.parity.sources import import_from
from lightning_devguard.state.unsaved import StateKey


def _read(request: CheckRequest) -> tuple[LoadSpec, Reference]:
    try:
        reference = read_entry(request.sidecar, REFERENCE_ENTRY)
    except (ImportError, AttributeError):  # it names classes that this release does not have
        reference = None
    if reference is None:
        reason = "its .parity file was written by another release of lightning-devguard"
        fix = "verify it with the release that wrote it."
        raise NotLoadedError(unverified(SIDECAR_SUFFIX, reason, fix, expected=True))
    if request.load_spec is not None:
        return from_bytes(Path(request.load_spec).read_bytes()), reference
    if (spec := read_entry(request.sidecar, LOAD_SPEC_ENTRY)) is None:
        reason = "the script's classes and the data that they name were too large for its .parity file"
        raise NotLoadedError(unverified(SIDECAR_SUFFIX, reason, "define the model in a module that can be imported."))
    return spec, reference


def _act_as_the_script(spec: LoadSpec, project: str | None, sandbox: Sandbox) -> None:
    """Take on the folder, import path and arguments of the training script. Code in a `project` comes first."""
    sys.path += [entry for entry in spec.sys_path if entry not in sys.path]
    if project is not None:
        sys.path.insert(0, project)
    sys.argv = list(spec.argv)
    sandbox.enter_project(project or spec.cwd)


class _FileChecker:
    """Chooses the check that suits what loading the file gives: the model, a copy of it, or an export."""

    def __init__(self, request: CheckRequest, sandbox: Sandbox) -> None:
        self._request = request
        self._sandbox = sandbox
        self._is_export = False
        self._spec, self._reference = _read(request)
        assert self._reference.run is not None
        _act_as_the_script(self._spec, request.project, sandbox)
        if request.earlier_sources:
            import_from(request.earlier_sources)
        torch.set_default_dtype(self._reference.run.default_dtype)
        self._loader = ModelLoader(self._spec, self._reference, request, sandbox)

    def _target(self, module: nn.Module, loader: ModelLoader) -> CheckpointTarget:
        return self._sandbox.load(lambda: CheckpointTarget(module, loader, self._reference, self._request.sidecar))

    def digest(self) -> str:
        code = self._loader.code
        users_loading = code.load_fn is not None or overrides(code.model_class, "on_load_checkpoint")
        return content_digest(self._loader.checkpoint, users_loading=users_loading)

    def check(self) -> CheckResult:
        try:
            result = self._load_and_compare()
        except NotLoadedError as error:
            result = CheckResult([error.finding, *self._loader.script_findings])
        if stale := [one for one in self._loader.script_findings if one.kind == UNVERIFIED]:
            reason = "the check ran the code as training stored it, which may differ from today's, and found this"
            return blame.doubt_errors(result, reason, stale[0].fix)
        return result

    def _load_and_compare(self) -> CheckResult:
        loaded, missing_arguments = self._loader.load()
        notes = [*self._loader.script_findings, *self._loader.notes()]
        self._sandbox.start_replay()
        target, result = self._compare(loaded, missing_arguments)
        result.findings += notes
        if self._spec.data_arguments is not None and result.batches and not self._reference.is_example:
            result.findings += self._sandbox.load(lambda: check_data(self._loader, target, self._reference))
        if self._is_export:
            return result
        has_load_fn = self._loader.code.load_fn is not None
        return with_evidence(
            result, target, self._reference, self._request, ignore=self._spec.ignore, has_load_fn=has_load_fn
        )

    def _compare(self, loaded: Any, missing_arguments: list[str]) -> tuple[CheckpointTarget, CheckResult]:
        if not is_lightning_module(loaded):
            return self._check_bare_export(as_callable(loaded))
        if self._loader.code.load_fn is not None:
            return self._check_users_model(loaded)
        target = self._target(loaded, self._loader)
        budget = self._request.budget
        if missing_arguments:
            return target, check_copy(self._reference, target, budget, self._spec.ignore, missing_arguments)
        return target, check_checkpoint(self._reference, target, budget, self._spec.ignore)

    def _original(self) -> CheckpointTarget:
        """The file as it loads without `load_fn`, or failing that, the untrained model."""
        plain = self._loader.without_load_fn()
        if (model := plain.load_again() or plain.untrained()) is None:
            reason = "the export is checked inside your own step, but your LightningModule cannot be built"
            raise NotLoadedError(unverified("load_fn", reason, "call self.save_hyperparameters() in __init__."))
        return self._target(model, plain)

    def _check_export(self, export: CheckpointTarget, original: CheckpointTarget, paths: list[str]) -> CheckResult:
        self._is_export = True
        return check_export(self._reference, export, original, paths, self._request.budget, self._spec.ignore)

    def _exports_in(self, model: nn.Module) -> dict[str, Any]:
        replaced = replaced_layers(model, self._spec.layer_classes, self._reference.weights.saved)
        # What the live model had as well, such as a patched `forward`, is no export.
        live_state = self._reference.state.at_save
        return {path: one for path, one in replaced.items() if StateKey("attribute", path, "forward") not in live_state}

    def _check_users_model(self, model: nn.Module) -> tuple[CheckpointTarget, CheckResult]:
        reference = self._reference
        exports = self._exports_in(model)
        for path, export in exports.items():
            put_export(model, path, export)
        target = self._target(model, self._loader)
        if exports:
            return target, self._check_export(target, self._original(), list(exports))
        result = check_checkpoint(reference, target, self._request.budget, self._spec.ignore)
        errors = {finding.kind for finding in result.findings if finding.severity == "error"}
        if "key-ignored" in errors and was_merged_in_place(target):
            merged = self._check_export(target, self._original(), [])
            result = result if any(finding.severity != "note" for finding in merged.findings) else merged
        return target, result

    def _check_bare_export(self, export: Any) -> tuple[CheckpointTarget, CheckResult]:
        """It stands for `forward` or for the one layer with weights, whichever the step can call it as."""
        name = type(export).__name__
        if not callable(export):
            fix = "return the model, or a function that takes and returns what forward does."
            raise NotLoadedError(unverified("load_fn", f"load_fn returned a {name}, which cannot be called", fix))
        original = self._original()
        if not original.live.batches:
            return original, self._check_export(original, original, [])
        errors = []
        for scope, path in ways_to_try(original.module):
            host = self._original().module
            put_export(host, path, export)
            target = self._target(host, self._loader)
            replay = target.plain((), scope)
            if answers_the_step(replay, original.plain((), scope), path):
                return target, self._check_export(target, original, [path])
            errors += [replay.error] if replay.error and scope.rows is None else []
        raise NotLoadedError(no_place_for(name, self._reference.step_name, errors[0] if errors else None))


def check_file(request: CheckRequest, sandbox: Sandbox) -> CheckResult:
    try:
        checker = _FileChecker(request, sandbox)
    except NotLoadedError as error:
        return CheckResult([error.finding])
    if (digest := checker.digest()) in request.checked:
        return CheckResult(digest=digest)
    return dataclasses.replace(checker.check(), digest=digest)
