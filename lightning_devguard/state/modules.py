"""A model's layers and saved tensors, under names that do not depend on how it was wrapped for training."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torchmetrics import Metric, MetricCollection

from lightning_devguard.compat.lightning import has_compiled_steps
from lightning_devguard.compat.torch import BUFFERS, CHILDREN, COMPILED_CALL, PARAMETERS, UNSAVED_BUFFERS, WRAPPER_NAMES

HALF = (torch.float16, torch.bfloat16)
RUNNING_STATISTICS = ("running_mean", "running_var")
_PLAIN = (Tensor, nn.Parameter)
_COMPILED_STEPS = {"forward", "training_step", "validation_step", "test_step", "predict_step"}


def is_torch_code(value: Any) -> bool:
    return str(getattr(value, "__module__", "")).startswith("torch.")


def is_freed(tensor: Tensor) -> bool:
    """Whether the memory behind `tensor` has been given back, as sharding and offloading do. Reading it would crash."""
    is_plain = type(tensor) in _PLAIN and tensor.layout is torch.strided and not tensor.is_nested
    return is_plain and tensor.untyped_storage().nbytes() == 0 < tensor.numel()


def is_torchmetric(module: object) -> bool:
    bases = type(module).__mro__  # `isinstance` is slow for an abstract class
    return Metric in bases or MetricCollection in bases


def join(*parts: str) -> str:
    return ".".join(part for part in parts if part)


def is_under(path: str, parent: str) -> bool:
    """Whether `path` is the layer `parent` or lies inside it."""
    return not parent or f"{path}.".startswith(f"{parent}.")


def plain_name(name: str) -> str:
    """`name` without the parts that `torch.compile` and sharding wrappers add."""
    return ".".join(part for part in name.split(".") if part not in WRAPPER_NAMES) if "_mod" in name else name


def unwrap_module(module: nn.Module) -> nn.Module:
    inner = next((child for name, child in getattr(module, CHILDREN).items() if name in WRAPPER_NAMES), None)
    return module if inner is None else unwrap_module(inner)


def named_layers(model: nn.Module) -> list[tuple[str, nn.Module]]:
    """`named_modules` under plain names, several times faster. A wrapper comes before what it wraps, with its path."""
    found = {id(model): ("", model)}
    _add_children(found, "", getattr(model, CHILDREN))
    return list(found.values())


def _add_children(found: dict[int, tuple[str, nn.Module]], path: str, children: Mapping[str, Any]) -> None:
    prefix = f"{path}." if path else ""
    for name, child in children.items():
        if child is not None and id(child) not in found:
            found[id(child)] = entry = (path if name in WRAPPER_NAMES else prefix + name, child)
            if inner := getattr(child, CHILDREN):
                _add_children(found, entry[0], inner)


def module_paths(model: nn.Module) -> dict[int, str]:
    """The path of each module by its id."""
    return {id(module): path for path, module in named_layers(model)}


def layers(model: nn.Module) -> dict[str, nn.Module]:
    """Every module by path, the root under "". A wrapper gives way to what it wraps."""
    return dict(named_layers(model))


def own_state(module: nn.Module) -> dict[str, Any]:
    """`vars(module)` without the compiled functions, which are bound to this very object."""
    compiled = _COMPILED_STEPS if has_compiled_steps(vars(module)) else ()
    return {name: value for name, value in vars(module).items() if name not in compiled and name != COMPILED_CALL}


def stored_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The parameters and persistent buffers themselves, whatever an overridden `state_dict` would leave out."""
    found: dict[str, Tensor] = {}
    for path, layer in layers(model).items():
        unsaved, prefix = getattr(layer, UNSAVED_BUFFERS, ()), f"{path}." if path else ""
        for table in (getattr(layer, PARAMETERS), getattr(layer, BUFFERS)):
            for name, tensor in table.items():
                if tensor is not None and name not in unsaved and (type(tensor) in _PLAIN or not is_lazy(tensor)):
                    found[prefix + name] = tensor
    return found


def saved_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The stored tensors, with a pruned weight as its product with the mask, which is how it is saved."""
    found = stored_tensors(model)
    for key in [key.removesuffix("_orig") for key in found if key.endswith("_orig")]:
        if f"{key}_mask" in found:
            weight = found.pop(f"{key}_orig").detach()
            found[key] = found.pop(f"{key}_mask").to(weight.dtype) * weight
    return found


def constant_buffers(model: nn.Module) -> list[str]:
    """The saved floating-point buffers but for running statistics. A mask or an observer holds infinity on purpose."""
    buffers = (
        key for key, t in stored_tensors(model).items() if t.is_floating_point() and not isinstance(t, nn.Parameter)
    )
    return [key for key in buffers if not key.endswith(RUNNING_STATISTICS)]


def state_dict_tensors(state_dict: Mapping[str, Any]) -> dict[str, Tensor]:
    """The tensors of a `state_dict`, under the names that `saved_tensors` uses."""
    return {plain_name(key): value for key, value in state_dict.items() if isinstance(value, Tensor)}


def modes(model: nn.Module) -> dict[str, bool]:
    """Whether each layer is in train mode."""
    return {path: layer.training for path, layer in layers(model).items()}


def set_modes(model: nn.Module, training: Mapping[str, bool]) -> None:
    for path, layer in layers(model).items():
        layer.training = training.get(path, layer.training)


def float_dtype(model: nn.Module) -> torch.dtype:
    return next((p.dtype for p in model.parameters() if p.is_floating_point()), torch.float32)


def strict_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which a model of `dtype` is compared."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def upcast(tensor: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Cast a floating tensor that is narrower than `dtype`; leave every other one alone."""
    return tensor.to(dtype) if tensor.is_floating_point() and tensor.element_size() < dtype.itemsize else tensor
