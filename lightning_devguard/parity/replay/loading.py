"""Load the checkpoint the way its owner will."""

import contextlib
import dataclasses
import os
import re
import secrets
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
from lightning_devguard.findings import Finding, format_error, format_names
from lightning_devguard.parity.protocol import CheckRequest
from lightning_devguard.parity.record.load_spec import Code, LoadSpec, scrambler
from lightning_devguard.parity.record.reference import Reference
from lightning_devguard.parity.replay.cpu_only import move_variables_to_cpu
from lightning_devguard.parity.replay.exports import replaced_layers
from lightning_devguard.parity.replay.sandbox import RefusedError, Sandbox
from lightning_devguard.parity.report import unverified
from lightning_devguard.state import modules
from lightning_devguard.state.rng import seed_host


def is_lightning_module(value: Any) -> bool:
    return isinstance(value, nn.Module) and lightning_home(type(modules.unwrap_module(value))) is not None


class NotLoadedError(Exception):
    def __init__(self, finding: Finding) -> None:
        super().__init__(finding.message)
        self.finding = finding


class ModelLoader:
    """Unpickles a spec, which runs the user's imports, and builds models from it.

    `scrambled` collects the tensors that were made up in place of saved ones.
    """

    def __init__(self, spec: LoadSpec, reference: Reference, request: CheckRequest, sandbox: Sandbox) -> None:
        assert reference.run is not None
        self.spec, self._run, self._path, self._sandbox = spec, (run := reference.run), request.checkpoint, sandbox
        self._is_portable = request.is_portable
        self._passed_in_file, self._passed_in_keys = request.passed_in, reference.weights.passed_in
        self.scrambled: list[Tensor] = []
        code, self.definitions = spec.code.load(scrambler([], self.scrambled))
        self.code: Code = code
        self.device_variables = move_variables_to_cpu(self.definitions, reference.device, spec.device_variables)
        self.resolve = scrambler(self.definitions, self.scrambled)
        # The checkpoint, or a step that pickles the model, names the script's classes. The script must never run here.
        for definition in (*self.definitions, *run.definitions.load(self.resolve)):
            if definition.__module__ == "__main__" and "." not in definition.__qualname__:
                setattr(sys.modules["__main__"], definition.__qualname__, definition)
        self.checkpoint = self._read()
        self.file_tensors = modules.state_dict_tensors(self.checkpoint["state_dict"])
        manifest = Manifest.of(self.checkpoint)
        if request.is_portable and (manifest is None or (manifest.run_id, manifest.step) != (run.id, run.step)):
            reason = "the sidecar beside it belongs to another checkpoint"
            raise NotLoadedError(unverified(SIDECAR_SUFFIX, reason, "copy and rename the two files together."))

    def _read(self) -> dict[str, Any]:
        return torch.load(self._path, map_location="cpu", weights_only=False, mmap=zipfile.is_zipfile(self._path))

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
        with contextlib.suppress(Exception), self._sandbox.loading(self.spec.cwd):
            return self.spec.untrained_model.load(self.resolve) if self.spec.untrained_model else None
        return None

    def load_again(self) -> nn.Module | None:
        with contextlib.suppress(NotLoadedError), self._sandbox.loading(self.spec.cwd):
            return self.load()[0]
        return None

    def load(self) -> tuple[Any, list[str]]:
        """The model or export, and the arguments for lack of which it is a copy. Raises NotLoadedError."""
        seed_host(secrets.randbits(32))
        # This run wrote the file. What `weights_only=True` refuses in it is reported when it is saved.
        with mock.patch.dict(os.environ, TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD="1"):
            try:
                model, missing_arguments = self._load()
            except NotLoadedError:
                raise
            except Exception as error:
                raise NotLoadedError(self._explain(error)) from error
        if is_lightning_module(model):
            forget_run(model)
        return model, missing_arguments

    def _link(self) -> str:
        """The checkpoint under its own name in a new scratch folder, where files that are put beside it do no harm."""
        with self._sandbox.lifted() as scratch:
            os.symlink(self._path, link := os.path.join(scratch, os.path.basename(self._path)))
        return link

    def _call_load_fn(self, load_fn: Callable[[str], Any], path: str) -> Any:
        """Its writes are dropped, unless it needs them: a runtime reads an exported file past Python's `open`."""
        try:
            loaded = load_fn(path)
            is_plain = is_lightning_module(loaded) and not replaced_layers(loaded, self.spec.layer_classes)
            if is_plain or not self._sandbox.dropped_writes():
                return loaded
        except Exception:
            if not self._sandbox.dropped_writes():
                raise
        with self._sandbox.replaying(self.spec.cwd), self._sandbox.lifted():
            return load_fn(self._link())

    def _load(self) -> tuple[Any, list[str]]:
        if self.code.load_fn is not None and not self._is_portable:
            with contextlib.suppress(Exception):  # the real path follows, for code that reads a file nearby
                return self._call_load_fn(self.code.load_fn, self._link()), []
        if self.code.load_fn is not None:
            return self._call_load_fn(self.code.load_fn, self._path), []
        try:
            return self.code.model_class.load_from_checkpoint(self._path), []
        except TypeError as error:
            if not (missing := re.search(r"__init__\(\) missing \d+ required .*?: (.*)", str(error))):
                raise
            arguments = re.findall(r"'(\w+)'", missing[1])
        copy: Any = self.untrained()
        if copy is None:
            needs = f"the constructor needs {format_names(arguments)}, which the checkpoint lacks"
            reason = f"{needs}, and there is no copy of the untrained model"
            raise NotLoadedError(unverified(arguments[0], reason, "pass DeviceGuard(load_fn=...)."))
        copy.configure_model()
        self._supply_passed_in(copy)
        copy.on_load_checkpoint(checkpoint := self._read())
        copy.load_state_dict(checkpoint["state_dict"], strict=copy.strict_loading)
        return copy, arguments

    def _supply_passed_in(self, model: nn.Module) -> None:
        """Give a copy the weights that its owner passes to the constructor, and that training has left alone."""
        if self._passed_in_file is None:
            return
        values, supplied = torch.load(self._passed_in_file, map_location="cpu", mmap=True), set()
        for key, tensor in modules.stored_tensors(model).items():
            if key in self._passed_in_keys and key in values and values[key].shape == tensor.shape:
                tensor.data = values[key].to(tensor.dtype, copy=True)
                supplied.add(id(tensor))
        self.scrambled[:] = [tensor for tensor in self.scrambled if id(tensor) not in supplied]

    def _explain(self, error: Exception) -> Finding:
        loader = "load_fn" if self.code.load_fn else f"{self.code.model_class.__name__}.load_from_checkpoint"
        if "loading state_dict" in str(error):
            return self._key_error(loader, str(error))
        if isinstance(error, (MemoryError, ImportError, RefusedError)) or self._run.sharded:
            return unverified(loader, f"{loader} raised {format_error(error)}", "pass a load_fn that works on one CPU.")
        message = f"{loader} raised {format_error(error)} in a new process without a GPU."
        fix = "save every constructor argument and name no device there; if you load another way, pass it as load_fn."
        if self.code.load_fn is not None:
            fix = 'call load_fn(path) in a new Python process to see the traceback, and load with map_location="cpu".'
        return Finding("error", "load-error", loader, message, fix)

    def _key_error(self, loader: str, text: str) -> Finding:
        def keys(label: str) -> list[str]:
            return [key for line in text.splitlines() if label in line for key in re.findall(r'"([^"]+)"', line)]

        missing, extra = keys("Missing key"), keys("Unexpected key")
        reshaped = re.findall(r"size mismatch for (\S+):", text)
        kinds = (
            ("key-changed", reshaped, "of another shape than in the rebuilt model"),
            ("key-ignored", extra, "in the checkpoint but not in the rebuilt model"),
            ("key-missing", missing, "in the rebuilt model but not in the checkpoint"),
        )
        problems = [(kind, names, where) for kind, names, where in kinds if names]
        if not problems:
            return Finding("error", "load-error", loader, f"{loader} refuses the file: {' '.join(text.split())}")
        kind, (path, *_), _ = problems[0]
        message = (
            f"{loader} refuses the file: "
            + "; ".join(f"{format_names(names)} is {at}" for _, names, at in problems)
            + "."
        )
        fix = "build every layer in __init__ (or configure_model), from arguments that are saved."
        if any("_orig_mod." in key or key.startswith("module.") or ".module." in key for key in (*missing, *extra)):
            fix = "compile in place with layer.compile(), which keeps the keys, or load it with load_model."
        elif self.code.load_fn is None and (arguments := self.spec.constructor.arguments_for(path)):
            message += f" The constructor argument {' or '.join(f'`{name}`' for name in arguments)} was not saved."
            kind, fix = "unsaved-argument", "call self.save_hyperparameters() in __init__."
            path = arguments[0] if len(arguments) == 1 else path
        return Finding("error", kind, path, message, fix)
