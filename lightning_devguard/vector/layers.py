"""What a test vector notes about a model beside its outputs, in order to explain a difference later."""

import platform
import sys
from collections.abc import Collection, Iterator, Mapping

import torch
from torch import Tensor, nn

from lightning_devguard.state import modules

_MOST_CHARACTERS = 120


def ancestors(path: str) -> Iterator[str]:
    """The paths of the modules that hold this one, from its parent up to the whole model."""
    while path:
        path = path.rpartition(".")[0]
        yield path


def kind(layer: nn.Module) -> str:
    """Such as `GELU(approximate='none')`. The user's own `extra_repr` is left out, since it may print anything."""
    is_from_torch = type(layer).extra_repr.__module__.startswith("torch.")
    settings = layer.extra_repr() if is_from_torch else ""
    text = f"{type(layer).__name__}({settings})" if settings else type(layer).__name__
    return text if len(text) <= _MOST_CHARACTERS else type(layer).__name__


def is_activation(class_name: str) -> bool:
    return class_name in nn.modules.activation.__all__ and class_name != "MultiheadAttention"


def count_parameters(layer: nn.Module) -> int:
    return sum(one.numel() for one in layer.parameters() if not nn.parameter.is_lazy(one))


def tensors_by_layer(model: nn.Module, recorded: Collection[str], prefix: str = "") -> dict[str, list[Tensor]]:
    """Each saved tensor under the innermost of the `recorded` paths that holds it. `model` lies at `prefix`."""
    found: dict[str, list[Tensor]] = {}
    for key, tensor in modules.saved_tensors(model).items():
        if tensor.is_floating_point() and tensor.layout is torch.strided:
            owner = next(path for path in ancestors(modules.join(prefix, key)) if path in recorded)
            found.setdefault(owner, []).append(tensor)
    return found


def _version(name: str) -> str | None:
    """The version of a package that is imported already. Nothing is imported for a name from a file."""
    if name == "python":
        return platform.python_version()
    version = getattr(sys.modules.get(name), "__version__", None)
    return str(version) if isinstance(version, str) else None


def library_versions(model: nn.Module) -> dict[str, str]:
    """Of Python, NumPy and each package that a class of the model's layers comes from."""
    classes = {base for cls in {type(layer) for layer in model.modules()} for base in cls.__mro__}
    names = {"python", "numpy", *(cls.__module__.partition(".")[0] for cls in classes)}
    return {name: version for name in sorted(names) if (version := _version(name))}


def changed_versions(recorded: Mapping[str, str]) -> list[str]:
    """Such as "timm from 1.0.9 to 1.0.22"."""
    now = {name: _version(name) for name in recorded}
    return [f"{name} from {old} to {now[name]}" for name, old in recorded.items() if now[name] not in (None, old)]
