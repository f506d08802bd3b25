"""Code that names CUDA: it either runs on the simulated device, or is told how to."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_devguard.compat.cuda_alias import CudaAlias, cuda_as, cuda_type_dtype
from lightning_devguard.compat.patching import patched, wrap_method
from lightning_devguard.findings import echo
from lightning_devguard.simulation.accelerator import as_lightnings_cuda
from lightning_devguard.simulation.cuda_functions import Generator, cuda_functions, tensor_types
from lightning_devguard.simulation.storage import NAME
from lightning_devguard.state.modules import HALF
from lightning_devguard.state.tree import map_plain

_DEVICE = f"{NAME}:0"  # with the index, so that torch.device("cuda") equals a tensor's device
_NOTICE = (
    f'rehearsal(cuda=True): for the rest of this process, "cuda" names the simulated device, {_DEVICE}.\n'
    "  Not simulated: half precision under autocast (it computes in float32), TF32, cuDNN, CUDA extensions, "
    "torch.compile, several GPUs, speed and memory.\n"
    f'  A device\'s type is "{NAME}", so test tensor.is_cuda and not device.type == "cuda".'
)
_NEEDS_THE_NAME = (
    f"This code asks for CUDA by name, but under rehearsal() the simulated device is called {NAME}.\n"
    '  Fix: call rehearsal(cuda=True) before the model is built, so that .cuda() and "cuda" mean the simulated device.'
)
_NOT_SIMULATED = (
    "This call needs a real GPU: rehearsal(cuda=True) does not simulate it.\n"
    "  Fix: skip it while you rehearse. If you import it from torch.cuda, call rehearsal(cuda=True) before that. "
    'If it is tensor.to("cuda") in a thread of your own, write tensor.cuda().'
)
# The functions that take half precision beside float32 under CUDA's autocast, and refuse that without it.
_RECONCILED = re.compile(
    r"linear|bilinear|conv(_transpose)?\dd|matmul|__r?matmul__|b?mm|addmm|baddbmm|einsum|prelu|(layer|group)_norm"
    r"|scaled_dot_product_attention|multi_head_attention_forward|(lstm|gru)(_cell)?|grid_sample"
)
_for_good = contextlib.ExitStack()


def is_answering() -> bool:
    """Whether the simulated device answers to the name "cuda"."""
    return Tensor.cuda is _to_the_device


def answer_to_cuda() -> None:
    """Let the simulated device answer to "cuda" for the rest of the process, and say so the first time."""
    if not is_answering():
        _for_good.enter_context(answering_to_cuda())
        echo(_NOTICE)


@contextlib.contextmanager
def answering_to_cuda() -> Iterator[None]:
    """Device arguments are rewritten on this thread. The rest holds for every thread."""
    replacements: dict[Any, dict[str, Any]] = {
        torch: {"Generator": Generator},
        torch.cuda: cuda_functions() | tensor_types(),
        Tensor: {
            "cuda": _to_the_device,
            "is_cuda": property(lambda tensor: tensor.device.type == NAME),
            "record_stream": lambda tensor, stream: None,
        },
        nn.DataParallel: {"forward": _forward_on_one_device},
    }
    with contextlib.ExitStack() as stack:
        for owner, attributes in replacements.items():
            for name, value in attributes.items():
                stack.enter_context(patched(owner, name, value))
        stack.enter_context(as_lightnings_cuda())
        stack.enter_context(wrap_method(torch, "set_default_tensor_type", _set_default_tensor_type))
        # Every backward pass goes through this private function, and no public hook surrounds one.
        stack.enter_context(wrap_method(torch.autograd, "_engine_run_backward", _run_backward))
        stack.enter_context(torch.compiler.set_stance("force_eager"))  # Inductor would build kernels for CUDA
        stack.enter_context(cuda_as(_DEVICE))
        stack.enter_context(_AutocastInFloat32())
        yield


class _AutocastInFloat32(TorchFunctionMode):
    """Accepts what CUDA's autocast would, such as the half-precision inputs that Fabric makes."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.is_autocast_enabled("cuda") and _RECONCILED.fullmatch(getattr(func, "__name__", "")):
            args, kwargs = map_plain(_without_half, (args, kwargs))
        return func(*args, **(kwargs or {}))


def _without_half(value: Any) -> Any:
    is_half = isinstance(value, Tensor) and value.dtype in HALF
    return value.float() if is_half else value


def _to_the_device(
    tensor: Tensor, device: Any = None, non_blocking: bool = False, memory_format: Any = torch.preserve_format
) -> Tensor:
    return tensor.to(NAME, memory_format=memory_format)


def _forward_on_one_device(wrapper: nn.DataParallel, /, *inputs: Any, **kwargs: Any) -> Any:
    """`nn.DataParallel` on one device only moves its inputs there. Torch does that in C++ that needs CUDA."""
    inputs, kwargs = map_plain(lambda value: value.to(NAME) if isinstance(value, Tensor) else value, (inputs, kwargs))
    return wrapper.module(*inputs, **kwargs)


def _set_default_tensor_type(set_type: Callable[[Any], None], kind: Any) -> None:
    if dtype := cuda_type_dtype(kind):
        torch.set_default_dtype(dtype)
        torch.set_default_device(_DEVICE)
    else:
        set_type(kind)
        torch.set_default_device(None)


def _run_backward(run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Torch leaves a function mode for the whole of `backward`, where hooks and recomputed layers name CUDA too."""
    with CudaAlias(_DEVICE):
        return run(*args, **kwargs)


@functools.cache
def explain_missing_cuda() -> None:
    """From now on, say what to do in a rehearsal where torch would say that it has no driver or no CUDA build."""
    # Every use of CUDA, also from C++, starts it through this private function. No public hook sees that.
    start_cuda = torch.cuda._lazy_init

    def _lazy_init() -> None:
        try:
            start_cuda()
        except (AssertionError, RuntimeError) as error:
            raise type(error)(_NOT_SIMULATED if is_answering() else _NEEDS_THE_NAME) from None

    torch.cuda._lazy_init = _lazy_init
