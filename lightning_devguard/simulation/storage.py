"""Tensors of the simulated device: host memory under another device's label.

Torch has no public way to relabel memory or to give a Python backend an allocator, hence the private names.
"""

from typing import Any

import torch
from torch import _C, Tensor, UntypedStorage

NAME = "simgpu"
CPU_KEYS = _C.DispatchKeySet(_C.DispatchKey.CPU)
NESTED_LAYOUT = ("_nested_tensor_size", "_nested_tensor_strides", "_nested_tensor_storage_offsets")


def _device_storage(host: UntypedStorage) -> UntypedStorage:
    storage: Any = _C._construct_storage_from_data_pointer(host.data_ptr(), torch.device(NAME, 0), host.nbytes())
    storage._host = host  # owns the memory; torch keeps the attribute for as long as the storage lives
    return storage


def _empty_tensor(dtype: torch.dtype) -> Tensor:
    return _C._acc.create_empty_tensor((0,), dtype)


def new_storage(cls: type, *args: Any, **kwargs: Any) -> UntypedStorage:
    """Replace the native allocator, which `torch.load` and `deepcopy` need and a Python backend lacks."""
    if torch.device(kwargs.get("device") or "cpu").type == NAME:
        return _device_storage(UntypedStorage(*args))
    return _C.StorageBase.__new__(cls, *args, **kwargs)


def set_storage(tensor: Tensor, storage: UntypedStorage, *geometry: Any) -> Tensor:
    """`Tensor.set_` for a device tensor."""
    geometry = geometry or (0, (storage.nbytes() // tensor.element_size(),))
    return torch.ops.aten.set_.source_Storage_storage_offset.redispatch(CPU_KEYS, tensor, storage, *geometry)


def _nested_like(like: Tensor, buffer: Tensor) -> Tensor:
    return torch._nested_view_from_buffer(buffer, *(getattr(like, name)() for name in NESTED_LAYOUT))


def as_host(tensor: Tensor) -> Tensor:
    """Return a CPU tensor over the memory of a device tensor."""
    host = torch.empty(0, dtype=tensor.dtype, device="cpu")
    storage = tensor.untyped_storage()
    if (memory := getattr(storage, "_host", None)) is None:  # pickling builds tensors from raw pointers
        memory = _C._construct_storage_from_data_pointer(storage.data_ptr(), host.device, storage.nbytes())
    if tensor.is_nested:
        return _nested_like(tensor, host.set_(memory))
    host.set_(memory, tensor.storage_offset(), tensor.size(), tensor.stride())  # lazy tensors refuse `.shape`
    _C._set_conj(host, tensor.is_conj())
    _C._set_neg(host, tensor.is_neg())
    return host


def as_device(host: Tensor, into: Tensor | None = None) -> Tensor:
    """Return a device tensor over the memory of a CPU tensor, re-pointing `into` if given."""
    if host.is_nested:
        return _nested_like(host, as_device(host.values().view(-1)))
    if into is None:
        into = _empty_tensor(host.dtype)
    memory = host.untyped_storage()
    storage = into.untyped_storage()
    if getattr(storage, "_host", None) is not memory or storage.nbytes() != memory.nbytes():
        storage = _device_storage(memory)
    _C._set_conj(into, host.is_conj())
    return set_storage(into, storage, host.storage_offset(), host.shape, host.stride())
