"""Load any checkpoint into a model."""

import os
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, overload

import torch
from torch import nn

from lightning_devguard.checkpoint.loading import build_model
from lightning_devguard.checkpoint.loading.find_weights import all_weights, best_candidates, is_lightning
from lightning_devguard.checkpoint.loading.load_weights import load_weights
from lightning_devguard.checkpoint.loading.placeholders import contents, first_placeholder
from lightning_devguard.checkpoint.loading.read import NeedsTrustError, read
from lightning_devguard.checkpoint.manifest import CheckpointError
from lightning_devguard.compat.lightning import HYPERPARAMETER_KEYS, HYPERPARAMETER_TYPE_KEYS, lightning_home, overrides

M = TypeVar("M", bound=nn.Module)
# Lightning's own entries, which a model's hook can do without.
_TRAINER_KEYS = frozenset(
    {*build_model.ARGUMENT_KEYS, *HYPERPARAMETER_KEYS, *HYPERPARAMETER_TYPE_KEYS}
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
    if not all_weights(content):
        raise CheckpointError(
            f"{path} holds no named weights, only a {type(content).__name__}.\n"
            "  Fix: pass the file that the model's state_dict() was saved to."
        )
    model = model_or_class
    if not isinstance(model, nn.Module):
        model = build_model.build(model, content, path, weights_only=weights_only)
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
    withheld = {key: found for key, value in content.items() if (found := first_placeholder(value, key))}
    content = {key: value for key, value in content.items() if key not in withheld}
    needed = [key for key in withheld if key not in _TRAINER_KEYS]
    if not needed:
        try:
            model.on_load_checkpoint(content)
        except KeyError as error:
            if not (needed := [key for key in error.args if key in withheld]):
                raise
    if needed:
        where, placeholder = withheld[needed[0]]
        raise NeedsTrustError(
            f"{type(model).__name__}.on_load_checkpoint may need {where} from {path}, which is a {placeholder.name}."
        )
    return content


def _state_for(model: nn.Module, content: Any, path: str) -> Mapping[str, Any]:
    best, *rivals = best_candidates(all_weights(content), model.state_dict())
    if rivals:
        labels = ", ".join(weights.label for weights in (best, *rivals))
        raise CheckpointError(
            f"{path} holds several sets of weights that fit {type(model).__name__} equally well or badly: {labels}.\n"
            "  Fix: run `lightning-devguard convert` on it, and pass the entry that you want to load_state_dict."
        )
    if found := first_placeholder(best.state, "state_dict"):
        raise NeedsTrustError(f"{found[0]} in {path} is a {found[1].name}, not a tensor.")
    return best.state


def _on_cpu(model: nn.Module) -> nn.Module:
    if name := next((name for name, parameter in model.named_parameters() if parameter.is_meta), None):
        raise ValueError(f"{name} is on the meta device and cannot hold values. Fix: build the model on the CPU.")
    for module in model.modules():
        # An unpickled torchmetric remembers its GPU in this attribute, and any move first makes a tensor there.
        if isinstance(vars(module).get("_device"), torch.device):
            vars(module)["_device"] = torch.device("cpu")
    return model.cpu()
