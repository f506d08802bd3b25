"""Build a model from its class and the settings that were saved with its weights."""

import contextlib
import importlib
import inspect
import pickle
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from lightning_devguard.compat.lightning import CLI_CLASS_PATH, CLI_INSTANTIATOR, lightning_home, overrides
from lightning_devguard.files import hub
from lightning_devguard.files.find_weights import is_lightning
from lightning_devguard.files.manifest import CheckpointError
from lightning_devguard.files.placeholders import contents, refused_entries
from lightning_devguard.findings import format_error
from lightning_devguard.state import tree
from lightning_devguard.tools.loading import pretrained

# Where Lightning has kept a model's hyperparameters, oldest first.
ARGUMENT_KEYS = ("hparams", "module_arguments", "hyper_parameters")
_FIX = "build the model yourself and pass the instance, or, if you trust the file to run code, weights_only=False."


def _build_with_own_classmethod(cls: Any, path: str) -> Any:
    """Some libraries rebuild a model only through their own `load_from_checkpoint`, which may run the file's code."""
    accepted = inspect.signature(cls.load_from_checkpoint).parameters
    options = {key: value for key, value in (("map_location", "cpu"), ("weights_only", False)) if key in accepted}
    try:
        return cls.load_from_checkpoint(path, **options)
    except pickle.UnpicklingError:
        # It only passes its arguments on to Lightning's loader, which refused an object.
        return cls.load_from_checkpoint(path, map_location="cpu", weights_only=False)


def build_model(cls: Callable[..., Any], content: Any, path: str, *, weights_only: bool) -> Any:
    """Call `cls` with those saved hyperparameters that it takes, as `load_from_checkpoint` would."""
    if isinstance(cls, type) and isinstance(content, cls):
        return content
    name, package = getattr(cls, "__name__", repr(cls)), lightning_home(cls)
    if package and not weights_only and is_lightning(content) and overrides(cls, "load_from_checkpoint"):
        return _build_with_own_classmethod(cls, path)
    saved = _saved_arguments(content, path) if is_lightning(content) else {}
    from_cli = saved.pop(CLI_INSTANTIATOR, None) is not None
    if from_cli and package and not weights_only:
        return importlib.import_module(f"{package}.cli").instantiate_module(cls, saved)
    saved.pop(CLI_CLASS_PATH, None)
    saved = _accepted_arguments(cls, saved, content, package)
    if refused := refused_entries(saved):
        raise _not_built(path, name, refused[0].path, refused[0].class_name)
    for key, value in saved.items() if from_cli else ():
        for where, leaf in tree.walk(value, key).leaves:
            if where.endswith('["class_path"]'):
                raise _not_built(path, name, where.removesuffix('["class_path"]'), leaf)
    given = f"the saved hyperparameters ({', '.join(saved)})" if saved else "no arguments, as none were saved"
    with _explaining_failure(cls, given, path):
        return cls(**saved)


def build_from_folder(cls: Callable[..., Any], folder: str) -> Any:
    """Build `cls` from the folder's `config.json`: as a config object, or as the arguments that `cls` names."""
    settings = hub.read_settings(folder, hub.CONFIG) or {}
    with _explaining_failure(cls, f"its {hub.CONFIG}" if settings else "no arguments, as none were saved", folder):
        if settings and pretrained.is_configurable(cls):
            return pretrained.build_from_config(cls, settings, folder)
        return cls(**{key: settings[key] for key in inspect.signature(cls).parameters if key in settings})


@contextlib.contextmanager
def _explaining_failure(cls: Any, given: str, path: str) -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:
        name = getattr(cls, "__name__", repr(cls))
        raise CheckpointError(
            f"{name} could not be built for {path} with {given}: {format_error(error)}.",
            f"build it yourself and pass the instance: load_model({name}(...), path).",
        ) from error


def _accepted_arguments(cls: Any, saved: dict[str, Any], content: Any, package: str | None) -> dict[str, Any]:
    """The saved hyperparameters that the constructor takes. It may take them all as one argument."""
    parameters = inspect.signature(cls).parameters
    named = {key for key, parameter in parameters.items() if parameter.kind is not parameter.VAR_KEYWORD}
    if saved and (whole := str(content.get("hparams_name") or ("" if "hparams" in saved else "hparams"))) in named:
        return {whole: importlib.import_module(f"{package}.utilities").AttributeDict(saved) if package else saved}
    takes_any = len(named) < len(parameters)
    return {key: value for key, value in saved.items() if takes_any or key in named}


def _saved_arguments(content: Mapping[str, Any], path: str) -> dict[str, Any]:
    saved: dict[str, Any] = {}
    for key in ARGUMENT_KEYS:
        values = contents(content.get(key, {}))
        if not isinstance(values, Mapping) and (refused := refused_entries({key: values})):
            raise _not_built(path, "the model", refused[0].path, refused[0].class_name)
        values = values if isinstance(values, Mapping) else getattr(values, "__dict__", {})
        saved.update((name, value) for name, value in values.items() if isinstance(name, str))
    return {key: torch.device("cpu") if isinstance(value, torch.device) else value for key, value in saved.items()}


def _not_built(path: str, model: str, argument: str, kind: str) -> CheckpointError:
    return CheckpointError(
        f"To build {model}, the hyperparameter {argument} in {path} needs {kind}, and a file may not call that.",
        _FIX,
    )
