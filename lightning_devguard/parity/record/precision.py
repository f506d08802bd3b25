"""How coarsely the live run computed, and the switches that make a comparison compute in plain float32."""

import contextlib
import functools
import threading
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import torch

from lightning_devguard.compat.patching import patched
from lightning_devguard.compat.torch import cudnn_functions
from lightning_devguard.findings import dtype_name

# The relative rounding error of one operation. TF32 has the mantissa of float16.
EPS = {torch.bfloat16: 2**-8, torch.float16: 2**-11}
_TF32 = EPS[torch.float16]
_TF32_NAME = "TF32 or fused kernels"
_MEDIUM_NAME = 'float32 matmul precision "medium"'


class Precision(NamedTuple):
    """`eps` is 0 for plain float32 or float64 on the CPU."""

    name: str
    eps: float

    @property
    def is_half(self) -> bool:
        return self.eps > 0 and self.name not in (_TF32_NAME, _MEDIUM_NAME)


def _matmul_precision() -> str:
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:  # the old getter raises once the per-operator switches have been used
        return {"bf16": "medium", "tf32": "high"}.get(torch.backends.mkldnn.matmul.fp32_precision, "highest")  # type: ignore[attr-defined]


def live_precision(setting: str, dtypes: Collection[torch.dtype], device: torch.device) -> Precision:
    """From the Trainer's `precision`, and the dtypes of the weights and of every autocast region that was seen."""
    named = {"bf16": torch.bfloat16, "16": torch.float16, "transformer": torch.bfloat16}.get(setting.partition("-")[0])
    matmul = _matmul_precision() if torch.float32 in dtypes else "highest"
    found = [Precision(setting, EPS[named])] if named else []
    found += [Precision(dtype_name(dtype), EPS[dtype]) for dtype in dtypes if dtype in EPS]
    if torch.float32 in dtypes and (device.type != "cpu" or matmul != "highest"):
        found.append(Precision(_TF32_NAME, _TF32))
    if matmul == "medium" and device.type != "cuda":
        found.append(Precision(_MEDIUM_NAME, EPS[torch.bfloat16]))
    return max(found, key=lambda precision: precision.eps, default=Precision(setting, 0.0))


def _switch(stack: contextlib.ExitStack, get: Callable[[], Any], put: Callable[[Any], None], off: Any) -> None:
    try:
        before = get()
    except RuntimeError:  # the old TF32 getters raise once the new setters have been used
        return
    if before != off:
        stack.callback(put, before)
        put(off)


def _restore_precision(owner: Any, before: str) -> None:
    owner.fp32_precision = "none"  # if that gives the old value back, it was inherited and must stay so
    if owner.fp32_precision != before:
        owner.fp32_precision = before


def _switch_attribute(stack: contextlib.ExitStack, owner: Any, name: str, off: Any) -> None:
    _switch(stack, functools.partial(getattr, owner, name), functools.partial(setattr, owner, name), off)


def _turn_off_each_operators_tf32(stack: contextlib.ExitStack) -> None:
    """From torch 2.9 each operator has a switch, which inherits from its backend's until it is set.

    cuDNN's two cannot be put back into their first state. So this goes from the top down, and sets only a switch that
    is still on, which shows that it has been set before. Torch raises where an old switch disagrees with a new one.
    """
    backends: Any = torch.backends
    cudnn = backends.cudnn
    mkldnn = backends.mkldnn
    if _matmul_precision() != "highest":
        for owner in (backends.cuda.matmul, mkldnn.matmul):  # the old setter overwrites both, also as it is undone
            stack.callback(_restore_precision, owner, owner.fp32_precision)
    _switch(stack, torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "highest")
    _switch_attribute(stack, backends, "fp32_precision", "ieee")
    _switch_attribute(stack, cudnn, "fp32_precision", "ieee")
    if cudnn.conv.fp32_precision == cudnn.rnn.fp32_precision == "tf32":
        _switch_attribute(stack, cudnn, "allow_tf32", False)
    for owner in (cudnn.conv, cudnn.rnn, backends.cuda.matmul, mkldnn.matmul, mkldnn.conv, mkldnn.rnn):
        _switch_attribute(stack, owner, "fp32_precision", "ieee")


def _set_only_enabled(enabled: bool, *other_flags: Any) -> tuple[bool]:
    """Stands in for `cudnn.set_flags`, and returns the arguments that undo the call, as that does."""
    before = torch.backends.cudnn.enabled
    torch.backends.cudnn.enabled = enabled
    return (before,)


def _turn_off_tf32(stack: contextlib.ExitStack) -> None:
    if hasattr(torch.backends.cudnn, "conv"):
        _turn_off_each_operators_tf32(stack)
    else:
        _switch(stack, torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "highest")
        _switch_attribute(stack, torch.backends.cudnn, "allow_tf32", False)
    # A model's own `with cudnn.flags(...)` would raise on reading these switches, or else turn TF32 on again.
    stack.enter_context(patched(cudnn_functions(), "set_flags", _set_only_enabled))


def no_fused_transformer() -> contextlib.ExitStack:
    """Turn off the fused transformer path, which hides its layers and on a GPU approximates GELU."""
    stack = contextlib.ExitStack()
    mha = torch.backends.mha
    _switch(stack, mha.get_fastpath_enabled, mha.set_fastpath_enabled, False)
    return stack


@contextlib.contextmanager
def _no_autocast(device: torch.device) -> Iterator[None]:
    """Leave the autocast region that this thread is in, and make those that it enters do nothing."""
    thread = threading.get_ident()
    set_enabled: Any = torch.set_autocast_enabled

    def set_unless_ours(*args: Any) -> None:
        set_enabled(*args[:-1], args[-1] and threading.get_ident() != thread)

    with contextlib.ExitStack() as stack:
        for kind in {"cpu", device.type}:
            if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))
        stack.enter_context(patched(torch, "set_autocast_enabled", set_unless_ours))
        yield


@contextlib.contextmanager
def strict_precision(device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    """Compute in plain `dtype`: no autocast, TF32, fused transformer path, compilation or gradients."""
    with no_fused_transformer() as stack:
        _turn_off_tf32(stack)
        # Benchmarking the check's own shapes could change which kernel a later fit picks for them.
        _switch_attribute(stack, torch.backends.cudnn, "benchmark", False)
        _switch(stack, torch.get_default_dtype, torch.set_default_dtype, dtype)
        with _no_autocast(device), torch.compiler.set_stance("force_eager"), torch.no_grad():
            yield
