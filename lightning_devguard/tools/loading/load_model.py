"""Load any checkpoint into a model, building the model first if given a class."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar, overload

import torch
from torch import nn

from lightning_devguard.files.find_weights import all_weights, best_candidates, is_lightning
from lightning_devguard.files.limits import limited_recursion
from lightning_devguard.files.manifest import CheckpointError
from lightning_devguard.files.placeholders import contents, refused_entries
from lightning_devguard.files.read import FileContents, NeedsTrustError, read
from lightning_devguard.findings import echo, format_names, printable
from lightning_devguard.tools.loading import adapters, pretrained
from lightning_devguard.tools.loading.build_model import build_from_folder, build_model
from lightning_devguard.tools.loading.children import load_whole_or_child
from lightning_devguard.tools.loading.hooks import run_load_hooks
from lightning_devguard.tools.loading.load_weights import Allowance, load_weights, plan_load
from lightning_devguard.tools.loading.without_cuda import cuda_as_cpu, forget_cuda

M = TypeVar("M", bound=nn.Module)
_Path = str | os.PathLike[str]


@overload
def load_model(model_or_class: M, path: _Path, ignore: Iterable[str] = (), *, weights_only: bool = True) -> M: ...
@overload
def load_model(
    model_or_class: Callable[..., M], path: _Path, ignore: Iterable[str] = (), *, weights_only: bool = True
) -> M: ...
def load_model(model_or_class: Any, path: _Path, ignore: Iterable[str] = (), *, weights_only: bool = True) -> Any:
    """Load any checkpoint, and return the model on the CPU in eval mode, with every key accounted for.

    A bare network is filled from the file of a module that held it, if exactly one child of that module fits.

    Args:
        model_or_class: A model to load into, or a class to build from the saved hyperparameters or `config.json`.
        path: A path or fsspec URL of a Lightning checkpoint, a sharded folder, a state dict, a training dict, a pickled
            model, a safetensors file, a Hugging Face folder, a shard index or a PEFT adapter.
        ignore: Globs of keys that may be missing, extra or of another shape. Only `*` and `?` are special.
        weights_only: If False, the file may run code. That is needed only to rebuild the objects in it.

    Raises:
        CheckpointError: A ValueError that says why the file cannot be read, or how it differs from the model.
    """
    if not callable(model_or_class):
        raise TypeError(f"load_model expects a model or its class first, then the path; got {model_or_class!r}.")
    globs = _globs(ignore)
    path = os.fspath(path)
    loaded = read(path, weights_only=weights_only)
    content = contents(loaded.content)
    adapter = adapters.adapter_settings(path, loaded.layout, _first_weights(content, path))
    is_class = isinstance(model_or_class, type)
    if adapter and is_class and pretrained.is_configurable(model_or_class):
        raise adapters.needs_base_model(path)
    with cuda_as_cpu():
        model = _model(model_or_class, loaded, path, weights_only)
        content = run_load_hooks(model, content, path)
    state = _state_for(_on_cpu(model), content, path)
    if adapter is None or state.keys() == model.state_dict().keys():
        load_whole_or_child(model, state, path, globs)
    elif is_class and not adapters.adapter_name(model):
        raise adapters.needs_base_model(path)
    else:
        _load_adapter(model, state, adapter, path, globs)
    return model.eval()


def _first_weights(content: Any, path: str) -> Mapping[str, Any]:
    with limited_recursion(path):
        found = all_weights(content)
    if not found:
        raise CheckpointError(
            f"{path} holds no named weights, only a {type(content).__name__}.",
            "pass the file that the model's state_dict() was saved to.",
        )
    return found[0].state


def _model(model_or_class: Any, loaded: FileContents, path: str, weights_only: bool) -> nn.Module:
    if isinstance(model_or_class, nn.Module):
        return model_or_class
    content = contents(loaded.content)
    if loaded.layout and not is_lightning(content):
        model = build_from_folder(model_or_class, loaded.layout.folder)
    else:
        model = build_model(model_or_class, content, path, weights_only=weights_only)
    if not isinstance(model, nn.Module):
        raise TypeError(f"load_model expects an nn.Module or its class; got one that makes {type(model).__name__}.")
    forget_cuda(model)
    return model


def _globs(ignore: Any) -> tuple[str, ...]:
    globs = tuple(ignore) if isinstance(ignore, Iterable) and not isinstance(ignore, str) else (ignore,)
    if not all(isinstance(glob, str) for glob in globs):
        raise TypeError(f"load_model expects `ignore` to be globs of keys, such as ['head.*']; got {ignore!r}.")
    return globs


def _load_adapter(
    model: nn.Module, state: Mapping[str, Any], settings: Mapping[str, Any], path: str, ignore: Sequence[str]
) -> None:
    if name := adapters.adapter_name(model):
        state, of_base_model = adapters.for_adapter_layers(model, name, state, settings, path)
        load_weights(model, plan_load(model, state, path, Allowance(ignore, of_base_model)), path)
    else:
        state = adapters.merged(model, state, settings, path)
        load_weights(model, plan_load(model, state, path, Allowance(ignore, model.state_dict().keys())), path)
        echo(f"load_model: added the LoRA adapter {printable(path)} to the weights that {type(model).__name__} had.")


def _state_for(model: nn.Module, content: Any, path: str) -> Mapping[str, Any]:
    best, *rivals = best_candidates(all_weights(content), model.state_dict())
    if rivals:
        labels = format_names((weights.label for weights in (best, *rivals)), most=10)
        raise CheckpointError(
            f"{path} holds several sets of weights that fit {type(model).__name__} equally well or badly: {labels}.",
            "run `lightning-devguard convert` on it, and pass the entry that you want to load_state_dict.",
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
