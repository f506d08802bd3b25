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
from lightning_devguard.parity.replay.cpu_only import device_note
from lightning_devguard.parity.replay.digest import content_digest
from lightning_devguard.parity.replay.exports import as_callable, put_export, replaced_layers
from lightning_devguard.parity.replay.loading import ModelLoader, NotLoadedError, is_lightning_module
from lightning_devguard.parity.replay.sandbox import Sandbox
from lightning_devguard.parity.report import unverified
from lightning_devguard.state.unsaved import StateKey


def _read(request: CheckRequest) -> tuple[LoadSpec, Reference]:
    if (reference := read_entry(request.sidecar, REFERENCE_ENTRY)) is None:
        reason = "its sidecar was written by another release of lightning-devguard"
        raise NotLoadedError(unverified(SIDECAR_SUFFIX, reason, "verify it with the release that wrote it."))
    spec = from_bytes(Path(request.load_spec).read_bytes()) if request.load_spec else None
    if (spec := spec or read_entry(request.sidecar, LOAD_SPEC_ENTRY)) is None:
        reason = "the script's classes and the data that they name were too large for the sidecar"
        raise NotLoadedError(unverified(SIDECAR_SUFFIX, reason, "define the model in a module that can be imported."))
    if request.project is not None:
        spec = dataclasses.replace(spec, cwd=request.project, sys_path=[request.project, *spec.sys_path])
    return spec, reference


class _FileChecker:
    """Chooses the check that suits what loading the file gives: the model, a copy of it, or an export."""

    def __init__(self, request: CheckRequest, sandbox: Sandbox) -> None:
        self._request, self._sandbox = request, sandbox
        self._spec, self._reference = spec, reference = _read(request)
        assert reference.run is not None
        sys.path += [entry for entry in spec.sys_path if entry not in sys.path]
        sys.argv = list(spec.argv)
        torch.set_default_dtype(reference.run.default_dtype)
        with sandbox.loading(spec.cwd):
            self._loader = ModelLoader(spec, reference, request, sandbox)

    def _target(self, module: nn.Module, loader: ModelLoader) -> CheckpointTarget:
        with self._sandbox.loading(self._spec.cwd):
            return CheckpointTarget(module, loader, self._reference, self._request.sidecar)

    def digest(self) -> str:
        code = self._loader.code
        users_loading = code.load_fn is not None or overrides(code.model_class, "on_load_checkpoint")
        return content_digest(self._loader.checkpoint, users_loading=users_loading)

    def check(self) -> CheckResult:
        spec, reference, loader = self._spec, self._reference, self._loader
        with self._sandbox.loading(spec.cwd):
            loaded, missing_arguments = loader.load()
        with self._sandbox.replaying(spec.cwd):
            if not is_lightning_module(loaded):
                target, result = self._check_bare_export(as_callable(loaded))
            elif loader.code.load_fn is not None:
                target, result = self._check_users_model(loaded)
            elif missing_arguments:
                target = self._target(loaded, loader)
                result = check_copy(reference, target, self._request.budget, spec.ignore, missing_arguments)
            else:
                target = self._target(loaded, loader)
                result = check_checkpoint(reference, target, self._request.budget, spec.ignore)
        if loader.device_variables:
            result.findings.append(device_note(loader.device_variables))
        if spec.data_arguments is not None and result.batches and not reference.is_example:
            with self._sandbox.loading(spec.cwd):
                result.findings += check_data(loader, target, reference)
        return result

    def _original(self) -> CheckpointTarget:
        """The file as it loads without `load_fn`, or failing that, the untrained model."""
        plain = self._loader.without_load_fn()
        if (model := plain.load_again() or plain.untrained()) is None:
            reason = "the model whose step is to call the export cannot be built"
            raise NotLoadedError(unverified("load_fn", reason, "call self.save_hyperparameters() in __init__."))
        return self._target(model, plain)

    def _check_export(self, export: CheckpointTarget, original: CheckpointTarget, paths: list[str]) -> CheckResult:
        return check_export(self._reference, export, original, paths, self._request.budget, self._spec.ignore)

    def _check_users_model(self, model: nn.Module) -> tuple[CheckpointTarget, CheckResult]:
        reference = self._reference
        exports = replaced_layers(model, self._spec.layer_classes, reference.weights.saved)
        # What the live model had as well, such as a patched `forward`, is no export.
        exports = {
            path: one
            for path, one in exports.items()
            if StateKey("attribute", path, "forward") not in reference.state.at_save
        }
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
    try:
        return dataclasses.replace(checker.check(), digest=digest)
    except NotLoadedError as error:
        return CheckResult([error.finding], digest=digest)
