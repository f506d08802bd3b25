"""Load the checkpoint the way its owner will."""

import contextlib
import functools
import os
import re
import sys
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from lightning_devguard.checkpoint.manifest import SIDECAR_SUFFIX, Manifest
from lightning_devguard.compat.lightning import forget_run
from lightning_devguard.findings import Finding, format_error, format_names
from lightning_devguard.parity.load_spec import Code, LoadSpec, scrambler
from lightning_devguard.parity.precision import seeded
from lightning_devguard.parity.reference import Reference
from lightning_devguard.parity.report import unverified
from lightning_devguard.parity.worker.sandbox import RefusedError
from lightning_devguard.state import modules


class NotLoadedError(Exception):
    def __init__(self, finding: Finding) -> None:
        super().__init__(finding.message)
        self.finding = finding


@dataclass(frozen=True)
class Loaded:
    """`missing_arguments` is empty unless the model is a copy, whose `invented` tensors were scrambled."""

    model: nn.Module
    invented: list[Tensor]
    missing_arguments: list[str]


def _new_seed() -> int:
    return int.from_bytes(os.urandom(4), "little")


class Loader:
    """Unpacks a recipe, which runs the user's imports, and builds models from it."""

    def __init__(self, recipe: LoadSpec, evidence: Reference, path: str) -> None:
        self._recipe, self._path, self._run = recipe, path, evidence.run
        self._invented: list[Tensor] = []
        (code, _), self.definitions = recipe.code.open_with_definitions(scrambler([], self._invented))
        self.code: Code = code
        self.resolve = scrambler(self.definitions, self._invented)
        # The checkpoint names the script's classes, and the script must never run here.
        for definition in evidence.definitions.open(self.resolve):
            setattr(sys.modules["__main__"], definition.__qualname__.partition(".")[0], definition)

    @functools.cached_property
    def checkpoint(self) -> dict[str, Any]:
        return torch.load(self._path, map_location="cpu", weights_only=False, mmap=True)

    @functools.cached_property
    def file_tensors(self) -> dict[str, Tensor]:
        state = self.checkpoint["state_dict"]
        return {modules.plain_name(key): value for key, value in state.items() if isinstance(value, Tensor)}

    def require_same_run(self) -> None:
        manifest = Manifest.of(self.checkpoint)
        if manifest is None or (manifest.run_id, manifest.step) != (self._run.id, self._run.step):
            reason = "the companion file beside it belongs to another checkpoint"
            raise NotLoadedError(unverified(SIDECAR_SUFFIX, reason, "copy and rename the two files together."))

    def untrained(self) -> nn.Module | None:
        with contextlib.suppress(Exception):
            return None if self._recipe.blank is None else self._recipe.blank.open(self.resolve)
        return None

    def load_again(self) -> nn.Module | None:
        with contextlib.suppress(NotLoadedError):
            return self.load().model
        return None

    def load(self) -> Loaded:
        """Raises NotLoadedError with the finding that says why."""
        # This run wrote the file. What `weights_only=True` refuses in it is reported when it is saved.
        with mock.patch.dict(os.environ, TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD="1"), seeded(_new_seed()):
            try:
                loaded = self._load()
            except NotLoadedError:
                raise
            except Exception as error:
                raise NotLoadedError(self._explain(error)) from error
        if not (isinstance(loaded.model, nn.Module) and hasattr(loaded.model, "validation_step")):
            reason = f"load_fn returned {type(loaded.model).__name__}, where a LightningModule was expected"
            raise NotLoadedError(unverified("load_fn", reason, "return the module that has the validation_step."))
        forget_run(loaded.model)
        return loaded

    def _load(self) -> Loaded:
        if self.code.load_fn is not None:
            return Loaded(self.code.load_fn(self._path), self._invented, [])
        try:
            return Loaded(self.code.model_class.load_from_checkpoint(self._path), self._invented, [])
        except TypeError as error:
            if not (missing := re.search(r"__init__\(\) missing \d+ required .*?: (.*)", str(error))):
                raise
            arguments = re.findall(r"'(\w+)'", missing[1])
        if (model := self.untrained()) is None:
            reason = f"the constructor needs {format_names(arguments)}, which the checkpoint lacks, and the model cannot be copied"
            raise NotLoadedError(unverified(arguments[0], reason, "pass DeviceGuard(load_fn=...)."))
        copy: Any = model
        copy.configure_model()
        copy.on_load_checkpoint(checkpoint := torch.load(self._path, map_location="cpu", weights_only=False, mmap=True))
        copy.load_state_dict(checkpoint["state_dict"], strict=copy.strict_loading)
        return Loaded(model, self._invented, arguments)

    def _explain(self, error: Exception) -> Finding:
        loader = "load_fn" if self.code.load_fn else f"{self.code.model_class.__name__}.load_from_checkpoint"
        if "loading state_dict" in str(error):
            return self._key_error(loader, str(error))
        if isinstance(error, (MemoryError, ImportError, RefusedError)) or self._run.sharded:
            return unverified(loader, f"{loader} raised {format_error(error)}", "pass a load_fn that works on one CPU.")
        message = f"{loader} raised {format_error(error)} in a new process without a GPU."
        fix = "save every constructor argument and name no device there; if you load another way, pass it as load_fn."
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
        elif self.code.load_fn is None and (arguments := self._recipe.constructor.arguments_for(path)):
            message += f" The constructor argument {' or '.join(f'`{name}`' for name in arguments)} was not saved."
            kind, fix = "unsaved-argument", "call self.save_hyperparameters() in __init__."
            path = arguments[0] if len(arguments) == 1 else path
        return Finding("error", kind, path, message, fix)
