"""Operators of the simulated device: check devices as CUDA does, then run the CPU's kernel on the same memory.

The dispatcher's tables and guards have no public interface, hence the private names.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import _C, Tensor
from torch._ops import OpOverload

from lightning_devguard.simulation.storage import CPU_KEYS, NAME, NESTED_LAYOUT, as_device, as_host, set_storage

# Ops that touch only sizes and strides, so their CPU kernels suit device tensors as they are.
_METADATA = "as_strided view _reshape_alias unfold view_as_real view_as_complex is_set_to _nested_view_from_buffer"
# Arguments that CUDA accepts on the CPU whatever their shape.
_CPU_OK = {
    "copy_": {"self", "src"},
    "_to_copy": {"self"},
    "_ctc_loss": {"input_lengths", "target_lengths"},
    "index": {"indices"},
    "_index_put_impl_": {"indices"},
}
# Arguments that TF32 rounds.
_TF32 = {
    "mm": {"self", "mat2"},
    "bmm": {"self", "mat2"},
    "addmm": {"mat1", "mat2"},
    "baddbmm": {"batch1", "batch2"},
    "convolution": {"input", "weight"},
    "convolution_backward": {"grad_output", "input", "weight"},
    "_native_multi_head_attention": {"qkv_weight", "proj_weight"},
    "_transformer_encoder_layer_fwd": {"qkv_weight", "proj_weight", "ffn_weight_1", "ffn_weight_2"},
}


@dataclass
class DeviceState:
    """What the device remembers between operators."""

    tf32: bool = False
    rng: torch.Generator = field(default_factory=torch.Generator)


STATE = DeviceState()


def _tf32_is_on() -> bool:
    # As on a GPU, whoever turns torch's TF32 switch off gets plain float32.
    return STATE.tf32 and torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]


def _round_tf32(tensor: Tensor) -> Tensor:
    rounded = ((tensor.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)
    return torch.where(tensor.isnan(), tensor, rounded)


@contextlib.contextmanager
def _device_rng() -> Iterator[None]:
    """Use the device's own RNG state, leaving the CPU's untouched."""
    with torch.random.fork_rng(devices=[]):
        torch.set_rng_state(STATE.rng.get_state())
        yield
        STATE.rng.set_state(torch.get_rng_state())


def _each(func: Callable[..., Any], value: Any, *extra: Any) -> Any:
    return [_each(func, item, *extra) for item in value] if isinstance(value, (list, tuple)) else func(value, *extra)


class _Call:
    """One call of an operator: its arguments go to the host, and its results come back."""

    def __init__(self, kernel: "_Kernel", args: tuple[Any, ...], target: torch.device) -> None:
        self.kernel, self.args, self.target = kernel, args, target
        self.mutated: dict[int, tuple[Tensor, Tensor]] = {}

    def to_host(self, value: Any, key: str) -> Any:
        kernel = self.kernel
        if isinstance(value, torch.device) and value.type == NAME:
            if value.index:
                raise RuntimeError(f"invalid device ordinal: {value}")
            return torch.device("cpu")
        if key in kernel.boxed and isinstance(value, (int, float, complex)):  # a number passed for a tensor
            other = next(arg for arg in self.args if isinstance(arg, Tensor))
            return torch.tensor(value, dtype=torch.result_type(other, value), device="cpu")
        if not isinstance(value, Tensor):
            return value
        on_device = value.device.type == NAME
        if not on_device and key not in _CPU_OK.get(kernel.name, ()) and (value.dim() or key in kernel.written):
            raise RuntimeError(
                "Expected all tensors to be on the same device, but found at least two devices, "
                f"{NAME}:0 and {value.device}! (when checking argument {key} of {kernel.op})"
            )
        host = as_host(value) if on_device else value
        if key in kernel.written:
            self.mutated[id(host)] = host, value
        rounded = _tf32_is_on() and key in _TF32.get(kernel.name, ()) and host.dtype == torch.float32
        return _round_tf32(host) if rounded else host

    def from_host(self, value: Any) -> Any:
        if id(value) in self.mutated:
            return self.mutated[id(value)][1]
        return as_device(value) if isinstance(value, Tensor) and self.target.type == NAME else value


class _Kernel:
    """The device's kernel for one operator."""

    def __init__(self, op: OpOverload) -> None:
        self.op, self.name, schema = op, op.overloadpacket.__name__, op._schema.arguments
        self.keys = [arg.name for arg in schema]
        self.written = {arg.name for arg in schema if arg.alias_info and arg.alias_info.is_write}
        takes_numbers = _C._should_allow_numbers_as_tensors(self.name)
        self.boxed = {arg.name for arg in schema if str(arg.type) == "Tensor" and not takes_numbers}
        self.random = torch.Tag.nondeterministic_seeded in op.tags

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call = _Call(self, args, kwargs.get("device") or torch.device(NAME))
        # Like a native kernel, this is invisible to the user's modes, CPU autocast and autograd.
        with (
            _C.DisableTorchFunction(),
            _C._DisableTorchDispatch(),
            _C._DisableAutocast(),
            _C._AutoDispatchBelowADInplaceOrView(),
            _device_rng() if self.random else contextlib.nullcontext(),
        ):
            host_args = [_each(call.to_host, value, key) for key, value in zip(self.keys, args, strict=False)]
            result = self.op(*host_args, **{key: _each(call.to_host, value, key) for key, value in kwargs.items()})
            for host, tensor in call.mutated.values():
                if host is not tensor:
                    as_device(host, into=tensor)  # the op may have resized it
            return _each(call.from_host, result)


_kernel = functools.cache(_Kernel)


def _lstm_cell(x: Tensor, h: Tensor, cx: Tensor, bx: Tensor | None = None, bh: Tensor | None = None) -> Any:
    i, f, g, o = (x + h if bx is None or bh is None else (x + bx) + (h + bh)).chunk(4, 1)
    cy = f.sigmoid() * cx + i.sigmoid() * g.tanh()
    return o.sigmoid() * cy.tanh(), cy, x


def _gru_cell(x: Tensor, h: Tensor, hx: Tensor, bx: Tensor | None = None, bh: Tensor | None = None) -> Any:
    (xr, xz, xn), (hr, hz, hn) = (t.chunk(3, 1) for t in ((x, h) if bx is None or bh is None else (x + bx, h + bh)))
    new = (xn + (xr + hr).sigmoid() * hn).tanh()
    return new + (xz + hz).sigmoid() * (hx - new), x


def _op(name: str) -> OpOverload:
    packet, _, overload = name.removeprefix("aten::").partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


def register_kernels() -> list[torch.library.Library]:
    """Give the device its operators. They last as long as the returned libraries are kept."""
    fallback, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    for key in ("PrivateUse1", "NestedTensorPrivateUse1"):
        fallback.fallback(lambda func, *args, **kwargs: _kernel(func)(*args, **kwargs), key)
    # Generic implementations outrank the fallback, so name the ops that must reach the CPU kernel regardless.
    having = _C._dispatch_get_registrations_for_dispatch_key
    generic = {*having("CompositeExplicitAutograd"), *having("CompositeExplicitAutogradNonFunctional")}
    direct = {*generic.intersection(having("CPU")), "convolution", "convolution_backward", "copy_", "_to_copy"}
    kernels: dict[OpOverload, Callable[..., Any]] = {_op(name): _kernel(_op(name)) for name in direct}
    kernels |= {_op(name): functools.partial(_op(name).redispatch, CPU_KEYS) for name in _METADATA.split()}
    kernels |= dict.fromkeys((_op("set_.source_Storage"), _op("set_.source_Storage_storage_offset")), set_storage)
    kernels[_op("_efficientzerotensor")] = torch.zeros
    composites: dict[OpOverload, Callable[..., Any]] = {
        _op("_thnn_fused_lstm_cell"): _lstm_cell,  # torch expects accelerators to provide these two
        _op("_thnn_fused_gru_cell"): _gru_cell,
        # Lets `Module.to` assign `param.data`, as on CUDA, so tied weights and optimizers stay attached.
        _op("_has_compatible_shallow_copy_type"): lambda a, b: a.layout == b.layout and not (a.is_meta or b.is_meta),
    }
    for func, kernel in (kernels | composites).items():
        aten.impl(func, kernel, "PrivateUse1")
    for func, kernel in composites.items():
        aten.impl(func, kernel, "AutogradPrivateUse1")
    nested_cpu = _C.DispatchKeySet(_C.DispatchKey.NestedTensorCPU)
    for name in NESTED_LAYOUT:
        aten.impl(name, functools.partial(_op(name).redispatch, nested_cpu), "NestedTensorPrivateUse1")
    aten.impl("_pin_memory", lambda tensor, device=None: tensor.clone(), "CPU")
    return [fallback, aten]
