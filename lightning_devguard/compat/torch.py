"""The private torch names that the reload check relies on. `tests/test_compat.py` pins each one."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as module_globals
from torch.nn.utils import parametrize

# Importing this module must not fail. `self_check` keeps the guard from using a name that is missing.
TorchDispatchMode: Any = getattr(sys.modules.get("torch.utils._python_dispatch"), "TorchDispatchMode", object)
# The names under which torch.compile, FSDP and activation checkpointing keep the module that they wrap.
WRAPPER_NAMES = frozenset({"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"})
# Where `module.compile()` keeps its compiled function, and the method that runs a module's hooks and `forward`.
COMPILED_CALL, CALL_WITH_HOOKS = "_compiled_call_impl", "_call_impl"
# Torch offers no public list of a module's hooks.
FORWARD_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
BACKWARD_HOOKS = "_backward_hooks"  # a tensor has this table too
# A module's own tables. The public iterators over them cost several times as much, which shows with many layers.
PARAMETERS, BUFFERS, CHILDREN = "_parameters", "_buffers", "_modules"
# The public view of persistence is `state_dict`, which runs the user's hooks.
UNSAVED_BUFFERS = "_non_persistent_buffers_set"
MODULE_ATTRIBUTES = frozenset({*vars(nn.Module()), COMPILED_CALL})
# Whether this thread runs under `torch.func`, whose tensors are of no use outside it.
under_function_transform: Any = getattr(torch._C, "_are_functorch_transforms_active", None)


def flatten_together(tensors: Sequence[Tensor]) -> Tensor:
    """A flat copy of tensors of one dtype and device, three times faster than `cat` over flattened tensors."""
    flat = torch._utils._flatten_dense_tensors(tensors)
    return flat.clone() if len(tensors) == 1 else flat  # of a single tensor it returns a view


def holds_no_values() -> bool:
    """Whether this thread runs under `torch.func`, a tracer or CUDA graph capture, where tensors cannot be read."""
    return (
        under_function_transform()
        or torch.jit.is_tracing()
        or torch.compiler.is_compiling()  # as in `torch.export`
        or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
    )


def add_global_hooks(before: Callable[..., Any], after: Callable[..., Any]) -> Callable[[], None]:
    """Hook every module's call, and return the function that removes both hooks. `after` also runs on an error."""
    first = module_globals.register_module_forward_pre_hook(before)
    second = module_globals.register_module_forward_hook(after, with_kwargs=True, always_call=True)

    def remove() -> None:
        first.remove()
        second.remove()
        # The handle leaves this entry behind, and torch.compile would warn about global hooks for ever.
        module_globals._global_forward_hooks_with_kwargs.pop(second.id, None)

    return remove


def compiled_module_class() -> Any:
    """The class of what `torch.compile(module)` returns, or None if the compiler has not even been imported."""
    return getattr(sys.modules.get("torch._dynamo.eval_frame"), "OptimizedModule", None)


def cudnn_functions() -> Any:
    """The module in which `cudnn.flags` looks up `set_flags`. `torch.backends.cudnn` itself is a proxy for it."""
    return torch.backends.cudnn.m  # type: ignore[attr-defined]


def restore_parametrized(module: nn.Module, state: dict[str, Any]) -> None:
    """Torch refuses to pickle the class that it makes for a parametrized module, and has no public way to remake it."""
    vars(module).update(state)
    parametrize._inject_new_class(module)
    for name in state[CHILDREN]["parametrizations"]:
        parametrize._inject_property(module, name)


class EveryResult(TorchDispatchMode):
    """Passes each new tensor that an operator makes through `change`."""

    def __init__(self, change: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._change = change

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        is_new = type(result) is Tensor and func._schema.returns[0].alias_info is None
        return self._change(result) if is_new else result


class _NoCollectives(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace:
            raise RuntimeError("its forward talks to other processes")
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def no_collectives() -> Iterator[None]:
    """Raise on a collective operation, which would wait for ever where only one rank runs the code."""
    distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    with _NoCollectives() if distributed else contextlib.nullcontext():
        yield
