"""Load any checkpoint into a model, building the model from its saved hyperparameters if given a class."""

import importlib
import inspect
import os
import pickle
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, overload

import torch
from torch import nn

from lightning_devguard.checkpoint.loading.find_weights import all_weights, best_candidates, is_lightning
from lightning_devguard.checkpoint.loading.limits import limited_recursion
from lightning_devguard.checkpoint.loading.load_weights import load_weights
from lightning_devguard.checkpoint.loading.placeholders import contents, refused_entries
from lightning_devguard.checkpoint.loading.read import NeedsTrustError, read
from lightning_devguard.checkpoint.manifest import CheckpointError
from lightning_devguard.compat.lightning import (
    CLI_CLASS_PATH,
    CLI_INSTANTIATOR,
    HYPERPARAMETER_KEYS,
    HYPERPARAMETER_TYPE_KEYS,
    lightning_home,
    overrides,
)
from lightning_devguard.findings import format_error
from lightning_devguard.state import tree

M = TypeVar("M", bound=nn.Module)
# Where Lightning has kept a model's hyperparameters, oldest first.
_ARGUMENT_KEYS = ("hparams", "module_arguments", "hyper_parameters")
_FIX = "build the model yourself and pass the instance, or, if you trust the file to run code, weights_only=False."
# Lightning's own entries, which a model's hook can do without.
_TRAINER_KEYS = frozenset(
    {*_ARGUMENT_KEYS, *HYPERPARAMETER_KEYS, *HYPERPARAMETER_TYPE_KEYS}
    | {"callbacks", "loops", "lr_schedulers", "optimizer_states"}
)


@overload
def load_model(model_or_class: M, path: str | os.PathLike[str], *, weights_only: bool = True) -> M: ...
@overload
def load_model(model_or_class: Callable[..., M], path: str | os.PathLike[str], *, weights_only: bool = True) -> M: ...
def load_model(model_or_class: Any, path: str | os.PathLike[str], *, weights_only: bool = True) -> Any:
    """Load any checkpoint, and return the model on the CPU in eval mode, with every key accounted for.

    Args:
        model_or_class: A model to load into, or a class to build from the file's hyperparameters.
        path: A path or fsspec URL of a Lightning checkpoint, a sharded folder, a state dict, a training dict, a pickled
            model or a safetensors file.
        weights_only: If False, the file may run code. That is needed only to rebuild the objects in it.

    Raises:
        CheckpointError: A ValueError that says why the file cannot be read, or how it differs from the model.
    """
    if not callable(model_or_class):
        raise TypeError(f"load_model expects a model or its class first, then the path; got {model_or_class!r}.")
    path = os.fspath(path)
    content = contents(read(path, weights_only=weights_only).content)
    with limited_recursion(path):
        found = all_weights(content)
    if not found:
        raise CheckpointError(
            f"{path} holds no named weights, only a {type(content).__name__}.\n"
            "  Fix: pass the file that the model's state_dict() was saved to."
        )
    model = model_or_class
    if not isinstance(model, nn.Module):
        model = _build(model, content, path, weights_only=weights_only)
    if not isinstance(model, nn.Module):
        raise TypeError(f"load_model expects an nn.Module or its class; got one that makes {type(model).__name__}.")
    if lightning_home(type(model)):
        content = _run_hooks(model, content, path)
    load_weights(_on_cpu(model), _state_for(model, content, path), path)
    return model.eval()


def _run_hooks(model: Any, content: Any, path: str) -> Any:
    """Call what `load_from_checkpoint` calls before it loads the weights, and pass those hooks no placeholder."""
    model.configure_model()
    if not (is_lightning(content) and overrides(type(model), "on_load_checkpoint")):
        return content
    withheld = {entry.key: entry for entry in refused_entries(content)}
    content = {key: value for key, value in content.items() if key not in withheld}
    needed = [key for key in withheld if key not in _TRAINER_KEYS]
    if not needed:
        try:
            model.on_load_checkpoint(content)
        except KeyError as error:
            if not (needed := [key for key in error.args if key in withheld]):
                raise
    if needed:
        entry, hook = withheld[needed[0]], f"{type(model).__name__}.on_load_checkpoint"
        raise NeedsTrustError(f"{hook} may need {entry.path} from {path}, which is a {entry.class_name}.")
    return content


def _state_for(model: nn.Module, content: Any, path: str) -> Mapping[str, Any]:
    best, *rivals = best_candidates(all_weights(content), model.state_dict())
    if rivals:
        labels = ", ".join(weights.label for weights in (best, *rivals))
        raise CheckpointError(
            f"{path} holds several sets of weights that fit {type(model).__name__} equally well or badly: {labels}.\n"
            "  Fix: run `lightning-devguard convert` on it, and pass the entry that you want to load_state_dict."
        )
    if refused := refused_entries({"state_dict": best.state}):
        raise NeedsTrustError(f"{refused[0].path} in {path} is a {refused[0].class_name}, not a tensor.")
    return best.state


def _on_cpu(model: nn.Module) -> nn.Module:
    if name := next((name for name, parameter in model.named_parameters() if parameter.is_meta), None):
        raise ValueError(f"{name} is on the meta device and cannot hold values. Fix: build the model on the CPU.")
    for module in model.modules():
        # An unpickled torchmetric remembers its GPU in this attribute, and any move first makes a tensor there.
        if isinstance(vars(module).get("_device"), torch.device):
            vars(module)["_device"] = torch.device("cpu")
    return model.cpu()


def _build_with_own_classmethod(cls: Any, path: str) -> Any:
    """Some libraries rebuild a model only through their own `load_from_checkpoint`, which may run the file's code."""
    accepted = inspect.signature(cls.load_from_checkpoint).parameters
    options = {key: value for key, value in (("map_location", "cpu"), ("weights_only", False)) if key in accepted}
    try:
        return cls.load_from_checkpoint(path, **options)
    except pickle.UnpicklingError:
        # It only passes its arguments on to Lightning's loader, which refused an object.
        return cls.load_from_checkpoint(path, map_location="cpu", weights_only=False)


def _build(cls: Callable[..., Any], content: Any, path: str, *, weights_only: bool) -> Any:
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
    try:
        return cls(**saved)
    except Exception as error:
        given = f"the saved hyperparameters ({', '.join(saved)})" if saved else "no arguments, as none were saved"
        raise CheckpointError(
            f"{name} could not be built for {path} with {given}: {format_error(error)}.\n"
            f"  Fix: build it yourself and pass the instance: load_model({name}(...), path)."
        ) from error


def _accepted_arguments(cls: Any, saved: dict[str, Any], content: Any, package: str | None) -> dict[str, Any]:
    """The saved hyperparameters that the constructor takes. It may take them all as one argument."""
    parameters = inspect.signature(cls).parameters
    named = {key for key, parameter in parameters.items() if parameter.kind is not parameter.VAR_KEYWORD}
    if saved and (whole := content.get("hparams_name") or (None if "hparams" in saved else "hparams")) in named:
        return {whole: importlib.import_module(f"{package}.utilities").AttributeDict(saved) if package else saved}
    takes_any = len(named) < len(parameters)
    return {key: value for key, value in saved.items() if takes_any or key in named}


def _saved_arguments(content: Mapping[str, Any], path: str) -> dict[str, Any]:
    saved: dict[str, Any] = {}
    for key in _ARGUMENT_KEYS:
        values = contents(content.get(key, {}))
        if not isinstance(values, Mapping) and (refused := refused_entries({key: values})):
            raise _not_built(path, "the model", refused[0].path, refused[0].class_name)
        values = values if isinstance(values, Mapping) else getattr(values, "__dict__", {})
        saved.update((name, value) for name, value in values.items() if isinstance(name, str))
    return {key: torch.device("cpu") if isinstance(value, torch.device) else value for key, value in saved.items()}


def _not_built(path: str, model: str, argument: str, kind: str) -> CheckpointError:
    return CheckpointError(
        f"To build {model}, the hyperparameter {argument} in {path} needs {kind}, and a file may not call that.\n"
        f"  Fix: {_FIX}"
    )
