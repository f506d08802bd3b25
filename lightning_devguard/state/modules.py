"""A model's layers and saved tensors, under names that do not depend on how it was wrapped for training."""

from typing import Any

import torch
from torch import Tensor, nn

from lightning_devguard.compat.lightning import has_compiled_steps

_WRAPPERS = {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}
_COMPILED_STEPS = {"forward", "training_step", "validation_step", "test_step", "predict_step"}
HALF = (torch.float16, torch.bfloat16)


def join(*parts: str) -> str:
    return ".".join(part for part in parts if part)


def plain_name(name: str) -> str:
    """`name` without the parts that `torch.compile` and sharding wrappers add."""
    return join(*(part for part in name.split(".") if part not in _WRAPPERS))


def unwrapped(module: nn.Module) -> nn.Module:
    inner = next((child for name, child in module.named_children() if name in _WRAPPERS), None)
    return module if inner is None else unwrapped(inner)


def layers(model: nn.Module) -> dict[str, nn.Module]:
    """Every module by path, the root under "". A wrapper gives way to what it wraps."""
    return {plain_name(name): module for name, module in model.named_modules()}


def own_state(module: nn.Module) -> dict[str, Any]:
    """`vars(module)` without the compiled functions, which are bound to this very object."""
    compiled = _COMPILED_STEPS if has_compiled_steps(module) else ()
    return {k: v for k, v in vars(module).items() if k not in compiled and k != "_compiled_call_impl"}


def unsaved_buffers(module: nn.Module) -> set[str]:
    # Torch's public view of persistence is `state_dict`, which runs the user's hooks.
    return set(getattr(module, "_non_persistent_buffers_set", ()))


def stored_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The parameters and persistent buffers themselves, whatever an overridden `state_dict` would leave out."""
    found: dict[str, Tensor] = {}
    for path, layer in layers(model).items():
        parameters = layer.named_parameters(recurse=False, remove_duplicate=False)
        buffers = layer.named_buffers(recurse=False, remove_duplicate=False)
        unsaved = unsaved_buffers(layer)
        found |= {join(path, name): tensor for name, tensor in (*parameters, *buffers) if name not in unsaved}
    return {key: tensor for key, tensor in found.items() if not nn.parameter.is_lazy(tensor)}


def saved_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The stored tensors, with a pruned weight as its product with the mask, which is how it is saved."""
    found = stored_tensors(model)
    for key in [key.removesuffix("_orig") for key in found if key.endswith("_orig")]:
        if f"{key}_mask" in found:
            weight = found.pop(f"{key}_orig").detach()
            found[key] = found.pop(f"{key}_mask").to(weight.dtype) * weight
    return found


def modes(model: nn.Module) -> dict[str, bool]:
    return {path: layer.training for path, layer in layers(model).items()}


def set_modes(model: nn.Module, training: dict[str, bool]) -> None:
    for path, layer in layers(model).items():
        layer.training = training.get(path, layer.training)


def float_dtype(model: nn.Module) -> torch.dtype:
    return next((p.dtype for p in model.parameters() if p.is_floating_point()), torch.float32)


def strict_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which a model of `dtype` is compared."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def widen(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast a floating tensor that is narrower than `dtype`; leave every other one alone."""
    return tensor.to(dtype) if tensor.is_floating_point() and tensor.element_size() < dtype.itemsize else tensor
