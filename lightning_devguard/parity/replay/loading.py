"""Load the checkpoint the way its owner will."""

import contextlib
import dataclasses
import os
import secrets
import shutil
import sys
import zipfile
from collections.abc import Callable
from copy import copy as shallow_copy
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from lightning_devguard.compat.lightning import forget_run, lightning_home, lightning_package
from lightning_devguard.files.manifest import SIDECAR_SUFFIX, Manifest
from lightning_devguard.findings import Finding, format_names
from lightning_devguard.parity.protocol import CheckRequest
from lightning_devguard.parity.record.load_spec import Code, LoadSpec, scrambler
from lightning_devguard.parity.record.reference import Reference
from lightning_devguard.parity.replay import blame, load_errors
from lightning_devguard.parity.replay.cpu_only import device_note, move_variables_to_cpu
from lightning_devguard.parity.replay.exports import replaced_layers
from lightning_devguard.parity.replay.local_files import local_file_notes
from lightning_devguard.parity.replay.sandbox import Sandbox
from lightning_devguard.parity.replay.stand_ins import redirect_exports
from lightning_devguard.parity.replay.todays_code import todays_code
from lightning_devguard.parity.report import unverified
from lightning_devguard.state import modules
from lightning_devguard.state.rng import seed_host

_HYPERPARAMETERS = "hyper_parameters"


def is_lightning_module(value: Any) -> bool:
    return isinstance(value, nn.Module) and lightning_home(type(modules.unwrap_module(value))) is not None


class NotLoadedError(Exception):
    def __init__(self, finding: Finding) -> None:
        super().__init__(finding.message)
        self.finding = finding


class ModelLoader:
    """Unpickles a spec, which runs the user's imports, and builds models from it.

    Attributes:
        definitions: The classes and functions that were sent by value, which other pickles refer to.
        scrambled: The tensors that were made up in place of saved ones.
        script_findings: In a later check, which form of each script's code is being checked.
    """

    def __init__(self, spec: LoadSpec, reference: Reference, request: CheckRequest, sandbox: Sandbox) -> None:
        assert reference.run is not None
        self.spec = spec
        self.scrambled: list[Tensor] = []
        self.script_findings: list[Finding] = []
        self._run = reference.run
        self._request = request
        self.sandbox = sandbox
        self._passed_in_keys = reference.weights.passed_in
        self._opened: list[str] = []
        code, self.definitions = spec.code.load(scrambler([], self.scrambled))
        self.code: Code = code
        self._device_variables = move_variables_to_cpu(self.definitions, reference.device, spec.device_variables)
        if request.load_spec is None:  # the spec comes from the sidecar, and may be older than the script
            self._use_todays_code()
        self.resolve = scrambler(self.definitions, self.scrambled)
        # The checkpoint, or a step that pickles the model, names the script's classes. The script must never run here.
        for definition in (*self.definitions, *self._run.definitions.load(self.resolve)):
            if definition.__module__ == "__main__" and "." not in definition.__qualname__:
                setattr(sys.modules["__main__"], definition.__qualname__, definition)
        self.checkpoint = self._read()
        self.file_tensors = modules.state_dict_tensors(self.checkpoint["state_dict"])
        if request.is_portable:
            self._require_same_run()

    def _use_todays_code(self) -> None:
        entry_points = [self.code.model_class, self.code.load_fn, self.code.data_class]
        for script in self.spec.scripts:
            today = todays_code(script, self.definitions, entry_points, self.spec.cwd)
            self.script_findings.append(today.finding)
            self.definitions[:] = map(today.replace, self.definitions)
            entry_points = [today.replace(one) for one in entry_points]
        self.code = Code(*entry_points)

    def _require_same_run(self) -> None:
        manifest = Manifest.of(self.checkpoint)
        if manifest is None or (manifest.run_id, manifest.step) != (self._run.id, self._run.step):
            reason = "the .parity file beside it belongs to another checkpoint"
            raise NotLoadedError(unverified(SIDECAR_SUFFIX, reason, "copy and rename the two files together."))

    def _read(self) -> dict[str, Any]:
        path = self._request.checkpoint
        return torch.load(path, map_location="cpu", weights_only=False, mmap=zipfile.is_zipfile(path))

    def notes(self) -> list[Finding]:
        """What loading has shown about the user's code. Call this before the replay starts."""
        notes = [device_note(self._device_variables)] if self._device_variables else []
        not_inputs = {self._request.checkpoint, *map(os.path.abspath, self.sandbox.writes.dropped)}
        return notes + local_file_notes(self.checkpoint.get(_HYPERPARAMETERS), set(self._opened) - not_inputs)

    def without_load_fn(self) -> "ModelLoader":
        """A loader of the model that `load_fn` has made an export of."""
        plain = shallow_copy(self)
        plain.code = dataclasses.replace(self.code, load_fn=None)
        return plain

    def detached_datamodule(self) -> Any:
        """The DataModule as it was before its `setup`, without its Trainer and its large attributes."""
        if self.code.data_class is None:
            return None
        datamodule = object.__new__(self.code.data_class)
        vars(datamodule).update(vars(lightning_package(datamodule).LightningDataModule()))  # Lightning's own attributes
        vars(datamodule).update({name: pickled.load(self.resolve) for name, pickled in self.spec.data_state.items()})
        return datamodule

    def untrained(self) -> nn.Module | None:
        if (pickled := self.spec.untrained_model) is not None:
            with contextlib.suppress(Exception):
                return self.sandbox.load(lambda: pickled.load(self.resolve))
        return None

    def load_again(self) -> nn.Module | None:
        with contextlib.suppress(NotLoadedError):
            return self.sandbox.load(self.load)[0]
        return None

    def load(self) -> tuple[Any, list[str]]:
        """The model or export, and the arguments for lack of which it is a copy. Raises NotLoadedError."""
        seed_host(secrets.randbits(32))
        already_opened = len(self.sandbox.opened)
        # This run wrote the file. What `weights_only=True` refuses in it is reported when it is saved.
        with mock.patch.dict(os.environ, TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD="1"):
            try:
                model, missing_arguments = self._load()
            except NotLoadedError:
                raise
            except Exception as error:
                raise NotLoadedError(self._explain(error)) from error
        self._opened = self.sandbox.opened[already_opened:]
        if is_lightning_module(model):
            forget_run(model)
        return model, missing_arguments

    def _load(self) -> tuple[Any, list[str]]:
        if self.code.load_fn is not None:
            return self._load_with(self.code.load_fn), []
        try:
            return self.code.model_class.load_from_checkpoint(self._request.checkpoint), []
        except Exception as error:
            saved = self.checkpoint.get(_HYPERPARAMETERS, ())
            if not (arguments := load_errors.missing_arguments(error, self.code.model_class, saved)):
                raise
        return self._load_into_copy(arguments), arguments

    def _load_with(self, load_fn: Callable[[str], Any]) -> Any:
        if not self._request.is_portable and not self.sandbox.is_enforced:
            # Native code could write beside the user's file. The real path follows, for code that reads a file nearby.
            with contextlib.suppress(Exception):
                return self._call(load_fn, self._path_in_scratch())
        return self._call(load_fn, self._request.checkpoint)

    def _is_export(self, loaded: Any) -> bool:
        return not is_lightning_module(loaded) or bool(replaced_layers(loaded, self.spec.layer_classes))

    def _call(self, load_fn: Callable[[str], Any], path: str) -> Any:
        """Call `load_fn` in the project's folder. If it needs its writes, call it again in the scratch folder."""
        writes = self.sandbox.writes
        earlier_writes = len(writes.dropped)
        earlier_refusals = len(self.sandbox.refused)
        redirect_exports(writes)
        try:
            loaded = load_fn(path)
            # A runtime reads an exported file past Python, and may have found an old one in place of the dropped one.
            if not self._is_export(loaded) or len(writes.dropped) == earlier_writes:
                return loaded
        except Exception as error:
            was_hindered = len(writes.dropped) > earlier_writes or len(self.sandbox.refused) > earlier_refusals
            if not was_hindered and not blame.restriction_behind(error, ()):
                raise
        del writes.dropped[earlier_writes:]
        del self.sandbox.refused[earlier_refusals:]
        return self._call_in_scratch(load_fn)

    def _call_in_scratch(self, load_fn: Callable[[str], Any]) -> Any:
        writes = self.sandbox.writes
        writes.unread.clear()
        redirect_exports(writes)  # the first call may have imported a runtime
        with self.sandbox.in_scratch():
            loaded = load_fn(self._path_in_scratch())
        if writes.unread and self._is_export(loaded):
            reason = f"load_fn writes {format_names(sorted(writes.unread))}, which the check is not allowed to change"
            fix = "write the export to a relative path, or beside the path that load_fn is given."
            raise NotLoadedError(unverified("load_fn", reason, fix))
        return loaded

    def _path_in_scratch(self) -> str:
        """The checkpoint under its own name in a new scratch folder, where files may be put beside it."""
        path = os.path.join(self.sandbox.new_folder(), os.path.basename(self._request.checkpoint))
        try:
            os.symlink(self._request.checkpoint, path)
        except OSError:  # an ordinary Windows account may make no links
            shutil.copyfile(self._request.checkpoint, path)
        return path

    def _load_into_copy(self, missing_arguments: list[str]) -> Any:
        copy: Any = self.untrained()
        if copy is None:
            needs = f"the constructor needs {format_names(missing_arguments)}, which the checkpoint lacks"
            reason = f"{needs}, and the untrained model could not be copied"
            fix = "call self.save_hyperparameters() in __init__, or pass DeviceGuard(load_fn=...)."
            raise NotLoadedError(unverified(missing_arguments[0], reason, fix))
        copy.configure_model()
        self._supply_passed_in(copy)
        checkpoint = self._read()
        copy.on_load_checkpoint(checkpoint)
        copy.load_state_dict(checkpoint["state_dict"], strict=copy.strict_loading)
        return copy

    def _supply_passed_in(self, model: nn.Module) -> None:
        """Give a copy the weights that its owner passes to the constructor, and that training has left alone."""
        if self._request.passed_in is None:
            return
        values = torch.load(self._request.passed_in, map_location="cpu", mmap=True)
        supplied = set()
        for key, tensor in modules.stored_tensors(model).items():
            if key in self._passed_in_keys and key in values and values[key].shape == tensor.shape:
                tensor.data = values[key].to(tensor.dtype, copy=True)
                supplied.add(id(tensor))
        self.scrambled[:] = [tensor for tensor in self.scrambled if id(tensor) not in supplied]

    def _explain(self, error: Exception) -> Finding:
        loader = "load_fn" if self.code.load_fn else f"{self.code.model_class.__name__}.load_from_checkpoint"
        if load_errors.is_about_keys(error):
            return load_errors.key_error(loader, str(error), self.spec.constructor)
        restriction = blame.restriction_behind(error, self.sandbox.writes.dropped)
        if restriction := restriction or next(iter(self.sandbox.refused), None):
            reason = f"the check is not allowed to {restriction}, and {loader} raised {load_errors.describe(error)}"
            return unverified(loader, reason, blame.SKIP_IT, expected=True)
        return load_errors.load_error(loader, error, is_sharded=self._run.sharded)
