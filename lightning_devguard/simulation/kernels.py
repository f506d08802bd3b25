"""Operators of the simulated device: check devices as CUDA does, then run the CPU's kernel on the same memory.

The dispatcher's tables and guards have no public interface, hence the private names.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import _C, Tensor
from torch._ops import OpOverload

from lightning_devguard.simulation import storage
from lightning_devguard.simulation.storage import CPU_KEYS, NESTED_LAYOUT, as_device, as_host, set_storage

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
RNG = torch.Generator()  # the device's own random stream


@contextlib.contextmanager
def _device_rng() -> Iterator[None]:
    """Use the device's own RNG state, leaving the CPU's untouched."""
    with torch.random.fork_rng(devices=[]):
        torch.set_rng_state(RNG.get_state())
        yield
        RNG.set_state(torch.get_rng_state())


def _each(func: Callable[..., Any], value: Any, *extra: Any) -> Any:
    return [_each(func, item, *extra) for item in value] if isinstance(value, (list, tuple)) else func(value, *extra)


class _Kernel:
    """The device's kernel for one operator."""

    def __init__(self, op: OpOverload) -> None:
        self.op = op
        self.name = op.overloadpacket.__name__
        schema = op._schema.arguments
        self.keys = [arg.name for arg in schema]
        self.written = {arg.name for arg in schema if arg.alias_info and arg.alias_info.is_write}
        takes_numbers = _C._should_allow_numbers_as_tensors(self.name)
        self.boxed = {arg.name for arg in schema if str(arg.type) == "Tensor" and not takes_numbers}
        self.random = torch.Tag.nondeterministic_seeded in op.tags

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        target = kwargs.get("device") or torch.device(storage.NAME)
        mutated: dict[int, tuple[Tensor, Tensor]] = {}  # each written argument, on the host and as it was given

        def send(value: Any, key: str) -> Any:
            host = self.to_host(value, key, args)
            if key in self.written and isinstance(value, Tensor):
                mutated[id(host)] = host, value
            return host

        def receive(value: Any) -> Any:
            if id(value) in mutated:
                return mutated[id(value)][1]
            return as_device(value) if isinstance(value, Tensor) and target.type == storage.NAME else value

        # Like a native kernel, this is invisible to the user's modes, CPU autocast and autograd.
        with (
            _C.DisableTorchFunction(),
            _C._DisableTorchDispatch(),
            _C._DisableAutocast(),
            _C._AutoDispatchBelowADInplaceOrView(),
            _device_rng() if self.random else contextlib.nullcontext(),
        ):
            host_args = [_each(send, value, key) for key, value in zip(self.keys, args, strict=False)]
            result = self.op(*host_args, **{key: _each(send, value, key) for key, value in kwargs.items()})
            _follow_resizes(mutated.values())
            return _each(receive, result)

    def to_host(self, value: Any, key: str, args: tuple[Any, ...]) -> Any:
        """The argument named `key` as the CPU's kernel takes it. Raises where CUDA would refuse its device."""
        if isinstance(value, Tensor):
            return self._tensor_to_host(value, key)
        if isinstance(value, torch.device) and value.type == storage.NAME:
            if value.index:
                raise RuntimeError(f"invalid device ordinal: {value}")
            return torch.device("cpu")
        if key in self.boxed and isinstance(value, (int, float, complex)):  # a number passed for a tensor
            other = next(arg for arg in args if isinstance(arg, Tensor))
            return torch.tensor(value, dtype=torch.result_type(other, value), device="cpu")
        return value

    def _tensor_to_host(self, tensor: Tensor, key: str) -> Tensor:
        if tensor.device.type == storage.NAME:
            return as_host(tensor)
        is_scalar_input = not tensor.dim() and key not in self.written
        if is_scalar_input or key in _CPU_OK.get(self.name, ()):
            return tensor
        raise RuntimeError(
            "Expected all tensors to be on the same device, but found at least two devices, "
            f"{storage.NAME}:0 and {tensor.device}! (when checking argument {key} of {self.op})"
        )


def _follow_resizes(written: Iterable[tuple[Tensor, Tensor]]) -> None:
    """Point each written device tensor at its host tensor's memory again, which the operator may have replaced."""
    for host, tensor in written:
        if host is not tensor:
            as_device(host, into=tensor)


_kernel = functools.cache(_Kernel)


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def _lstm_cell(x: Tensor, h: Tensor, cell: Tensor, x_bias: Tensor | None = None, h_bias: Tensor | None = None) -> Any:
    """`x` and `h` are the gates from the input and from the hidden state. The last result stands for a workspace."""
    keep, forget, candidate, output = (_biased(x, x_bias) + _biased(h, h_bias)).chunk(4, 1)
    new_cell = forget.sigmoid() * cell + keep.sigmoid() * candidate.tanh()
    return output.sigmoid() * new_cell.tanh(), new_cell, x


def _gru_cell(x: Tensor, h: Tensor, hidden: Tensor, x_bias: Tensor | None = None, h_bias: Tensor | None = None) -> Any:
    x_reset, x_update, x_new = _biased(x, x_bias).chunk(3, 1)
    h_reset, h_update, h_new = _biased(h, h_bias).chunk(3, 1)
    new = (x_new + (x_reset + h_reset).sigmoid() * h_new).tanh()
    return new + (x_update + h_update).sigmoid() * (hidden - new), x


def _op(name: str) -> OpOverload:
    packet, _, overload = name.removeprefix("aten::").partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


def device_kernels() -> dict[OpOverload, Callable[..., Any]]:
    """The kernels that must be named one by one, because a fallback would not be reached or would not do."""
    # Generic implementations outrank the fallback, so name the ops that must reach the CPU kernel regardless.
    having = _C._dispatch_get_registrations_for_dispatch_key
    generic = {*having("CompositeExplicitAutograd"), *having("CompositeExplicitAutogradNonFunctional")}
    direct = {*generic.intersection(having("CPU")), "convolution", "convolution_backward", "copy_", "_to_copy"}
    kernels: dict[OpOverload, Callable[..., Any]] = {_op(name): _kernel(_op(name)) for name in direct}
    kernels |= {_op(name): functools.partial(_op(name).redispatch, CPU_KEYS) for name in _METADATA.split()}
    kernels |= dict.fromkeys((_op("set_.source_Storage"), _op("set_.source_Storage_storage_offset")), set_storage)
    kernels[_op("_efficientzerotensor")] = torch.zeros
    return kernels


def composite_kernels() -> dict[OpOverload, Callable[..., Any]]:
    """The kernels that are made of other operators, so that autograd differentiates them by itself."""
    return {
        _op("_thnn_fused_lstm_cell"): _lstm_cell,  # torch expects accelerators to provide these two
        _op("_thnn_fused_gru_cell"): _gru_cell,
        # Lets `Module.to` assign `param.data`, as on CUDA, so tied weights and optimizers stay attached.
        _op("_has_compatible_shallow_copy_type"): lambda a, b: a.layout == b.layout and not (a.is_meta or b.is_meta),
    }


def nested_layout_kernels() -> dict[OpOverload, Callable[..., Any]]:
    """The kernels that read a nested tensor's layout, which lies on the host."""
    nested_cpu = _C.DispatchKeySet(_C.DispatchKey.NestedTensorCPU)
    return {_op(name): functools.partial(_op(name).redispatch, nested_cpu) for name in NESTED_LAYOUT}


def register_kernels() -> list[torch.library.Library]:
    """Give the device its operators. They last as long as the returned libraries are kept."""
    fallback = torch.library.Library("_", "IMPL")
    for key in ("PrivateUse1", "NestedTensorPrivateUse1"):
        fallback.fallback(lambda func, *args, **kwargs: _kernel(func)(*args, **kwargs), key)
    tables = {
        "PrivateUse1": device_kernels() | composite_kernels(),
        "AutogradPrivateUse1": composite_kernels(),
        "NestedTensorPrivateUse1": nested_layout_kernels(),
    }
    aten = torch.library.Library("aten", "IMPL")
    for key, table in tables.items():
        for op, kernel in table.items():
            aten.impl(op, kernel, key)
    aten.impl("_pin_memory", lambda tensor, device=None: tensor.clone(), "CPU")
    return [fallback, aten]
