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
from lightning_devguard.tools.loading.hooks import raise_if_converted
from lightning_devguard.tools.loading.hyperparameters import (
    ARGUMENT_KEYS,
    AbsentPath,
    absent_paths,
    absent_paths_in_error,
    saved_hyperparameters,
)
from lightning_devguard.tools.loading.without_cuda import usable_device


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
    if not is_lightning(content):
        with _explaining_failure(cls, {}, path):
            return cls()
    package = lightning_home(cls)
    may_run_code = package is not None and not weights_only
    saved = _saved_arguments(content, path)
    from_cli = saved.pop(CLI_INSTANTIATOR, None) is not None
    with _explaining_failure(cls, saved, path):
        if may_run_code and overrides(cls, "load_from_checkpoint"):
            return _build_with_own_classmethod(cls, path)
        if may_run_code and from_cli:
            return importlib.import_module(f"{package}.cli").instantiate_module(cls, saved)
    saved.pop(CLI_CLASS_PATH, None)
    arguments = _accepted_arguments(cls, saved, content, package)
    _require_plain(cls, arguments, path, from_cli=from_cli)
    with _explaining_failure(cls, arguments, path):
        return cls(**arguments)


def build_from_folder(cls: Callable[..., Any], folder: str) -> Any:
    """Build `cls` from the folder's `config.json`: as a config object, or as the arguments that `cls` names."""
    settings = hub.read_settings(folder, hub.CONFIG) or {}
    with _explaining_failure(cls, settings, folder, source=f"its {hub.CONFIG}"):
        if settings and pretrained.is_configurable(cls):
            return pretrained.build_from_config(cls, settings, folder)
        return cls(**{key: settings[key] for key in inspect.signature(cls).parameters if key in settings})


def _name_of(cls: Any) -> str:
    return getattr(cls, "__name__", repr(cls))


@contextlib.contextmanager
def _explaining_failure(cls: Any, arguments: Mapping[str, Any], path: str, source: str = "") -> Iterator[None]:
    """Turn the constructor's error into one that says where its arguments came from."""
    name = _name_of(cls)
    try:
        yield
    except Exception as error:
        if absent := _path_to_blame(arguments, error):
            raise CheckpointError(
                f"{name} could not be built for {path}: its hyperparameter {absent.name} is {absent.path!r}, "
                f"which does not exist on this machine ({format_error(error)}).",
                f"build the model with another value for {absent.name}, and pass the instance: "
                f"load_model({name}(...), path). If that file only gave the initial weights, it is not needed.",
            ) from error
        raise_if_converted(error, f"The constructor of {name}", path)
        source = source or f"the saved hyperparameters ({', '.join(arguments)})"
        given = source if arguments else "no arguments, as none were saved"
        raise CheckpointError(
            f"{name} could not be built for {path} with {given}: {format_error(error)}.",
            f"build it yourself and pass the instance: load_model({name}(...), path).",
        ) from error


def _path_to_blame(arguments: Mapping[str, Any], error: Exception) -> AbsentPath | None:
    named = absent_paths_in_error(arguments, error)
    if named:
        return max(named, key=lambda absent: len(absent.path))
    # A constructor's own check, such as `assert os.path.exists(path)`, may not say which path it means.
    absent = absent_paths(arguments)
    is_silent = isinstance(error, (AssertionError, FileNotFoundError)) and not str(error)
    return absent[0] if is_silent and len(absent) == 1 else None


def _accepted_arguments(cls: Any, saved: dict[str, Any], content: Any, package: str | None) -> dict[str, Any]:
    """The saved hyperparameters that the constructor takes. It may take them all as one argument."""
    parameters = inspect.signature(cls).parameters
    named = {key for key, parameter in parameters.items() if parameter.kind is not parameter.VAR_KEYWORD}
    whole = _name_for_all(saved, content)
    if saved and whole in named:
        return {whole: importlib.import_module(f"{package}.utilities").AttributeDict(saved) if package else saved}
    takes_any = len(named) < len(parameters)
    return {key: value for key, value in saved.items() if takes_any or key in named}


def _name_for_all(saved: Mapping[str, Any], content: Mapping[str, Any]) -> str:
    """The argument that may have taken all the hyperparameters at once. Old files do not record it."""
    if recorded := content.get("hparams_name"):
        return str(recorded)
    return "" if "hparams" in saved else "hparams"


def _saved_arguments(content: Mapping[str, Any], path: str) -> dict[str, Any]:
    for key in ARGUMENT_KEYS:
        values = contents(content.get(key, {}))
        if not isinstance(values, Mapping) and (refused := refused_entries({key: values})):
            raise _not_built(path, "the model", refused[0].path, refused[0].class_name)
    return {
        key: torch.device("cpu") if isinstance(value, torch.device) else usable_device(value)
        for key, value in saved_hyperparameters(content).items()
    }


def _require_plain(cls: Any, arguments: Mapping[str, Any], path: str, *, from_cli: bool) -> None:
    """Raise if an argument is an object that was not built, or a class that LightningCLI would build."""
    if refused := refused_entries(arguments):
        raise _not_built(path, _name_of(cls), refused[0].path, refused[0].class_name)
    if not from_cli:
        return
    for key, value in arguments.items():
        for where, leaf in tree.walk(value, key).leaves:
            if where.endswith('["class_path"]'):
                raise _not_built(path, _name_of(cls), where.removesuffix('["class_path"]'), leaf)


def _not_built(path: str, model: str, argument: str, kind: str) -> CheckpointError:
    return CheckpointError(
        f"To build {model}, the hyperparameter {argument} in {path} needs {kind}, "
        "and creating that would run code that the file names.",
        "build the model yourself and pass the instance, or pass weights_only=False if you trust the file.",
    )
