"""The one host copy of a checkpoint's tensor data, reused from save to save."""

import contextlib
import ctypes
import dataclasses
import itertools
import mmap
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch.optim import Optimizer

from lightning_devguard.save.snapshot import Snapshot
from lightning_devguard.state.memory import available_bytes, below_peak_bytes

_ALIGNMENT = 64
_COPYING_THREADS = 2
_SLACK = 2**20
_PORTABLE_PINNING = 1  # cudaHostRegisterPortable
_CPU = torch.device("cpu")
# For small storages, where torch's own copy has too much overhead. Unlike `ctypes.memmove` it keeps the GIL: getting
# that back from a busy thread would take 5 ms at every call.
_memmove = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
    ctypes.cast(ctypes.memmove, ctypes.c_void_p).value or 0
)
_SMALL = 2**18


def expected_bytes(model: nn.Module, optimizers: Iterable[Optimizer]) -> int:
    """A guess at a checkpoint's size, from before the optimizers have made their state."""
    total = _nbytes(itertools.chain(model.parameters(), model.buffers()))
    for group in (group for optimizer in optimizers for group in optimizer.param_groups):
        moments = 2 + bool(group.get("amsgrad")) if "betas" in group else bool(group.get("momentum"))
        total += moments * _nbytes(parameter for parameter in group["params"] if parameter.requires_grad)
    return total


def _nbytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors if not nn.parameter.is_lazy(tensor))


def _is_mostly_on_gpus(live: Snapshot, devices: list[torch.device]) -> bool:
    """FSDP gathers its state on the host, and a copy from there gains nothing from pinned memory."""
    on_host = sum(size for size, device in zip(live.sizes, devices, strict=True) if device == _CPU)
    return 2 * on_host <= sum(live.sizes)


class HostBuffer:
    """One block of host memory, pinned when the tensors come from CUDA. One thread uses it at a time.

    Only `stage` and `free` call CUDA, and training must wait for both: it may be capturing a CUDA graph, and a capture
    fails if any thread pins memory meanwhile.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._block: Tensor | None = None
        self._pinned: bool | None = None  # None until it has been tried
        self._sizes: list[int] = []
        self._slices: list[UntypedStorage] = []  # of the block, with those sizes
        self._addresses: list[int] = []  # of those slices

    def prepare(self, nbytes: int) -> None:
        """Allocate ahead of the first save. What training needs is unknown yet, so only if memory is plentiful."""
        if self._block is None and 10 * nbytes <= available_bytes():
            self._allocate(nbytes)
            if self._block is not None:
                self._block[:: mmap.PAGESIZE].zero_()  # the kernel supplies a page when it is first written

    def stage(self, live: Snapshot, *, pin: bool = True) -> Snapshot | None:
        """A snapshot that training can no longer change, valid until the next. None if the host has no room for it.

        Pinning takes longer than it saves in one copy, so `pin` is for a buffer that will be used again.
        """
        self._make_slices(live.sizes)
        devices = [storage.device for storage in live.storages]
        gpus = [device for device in set(devices) if device.type == "cuda"]
        if self._block is not None:
            if pin and gpus and _is_mostly_on_gpus(live, devices):
                self._pin(self._block)
            self._copy(live, devices)
        # Without a copy this matters too: the thread that reads the live tensors has a stream of its own.
        for gpu in gpus:
            torch.cuda.current_stream(gpu).synchronize()
        return None if self._block is None else dataclasses.replace(live, storages=self._slices)

    def _make_slices(self, sizes: list[int]) -> None:
        """Cut the block into these sizes. It is replaced if it is too small or large, and freed if memory is short."""
        needed = sum(sizes) + _ALIGNMENT * len(sizes)
        capacity = 0 if self._block is None else len(self._block)
        if needed + max(needed, below_peak_bytes()) > available_bytes() + capacity:
            self.free()
        elif self._block is None or not needed <= capacity <= needed + needed // 8 + 2 * _SLACK:
            self._allocate(needed)
        if self._block is not None and sizes != self._sizes:
            whole = self._block.untyped_storage()
            starts = [0, *itertools.accumulate(size + -size % _ALIGNMENT for size in sizes)][:-1]
            self._slices = [whole[start : start + size] for start, size in zip(starts, sizes, strict=True)]
            self._addresses = [whole.data_ptr() + start for start in starts]
            self._sizes = sizes

    def _copy(self, live: Snapshot, devices: list[torch.device]) -> None:
        large = []
        places = zip(self._slices, self._addresses, strict=True)
        for (target, address), storage, size, device in zip(places, live.storages, live.sizes, devices, strict=True):
            if device == _CPU and (source := storage.data_ptr()):
                if size < _SMALL:
                    _memmove(address, source, size)
                else:
                    large.append((address, source, size))
            elif size:
                target.copy_(storage, non_blocking=bool(self._pinned) and device.type == "cuda")
        # One core cannot use all of the memory's bandwidth. Unlike `_memmove`, this one releases the GIL.
        with ThreadPoolExecutor(_COPYING_THREADS, thread_name_prefix="devguard-copy") as threads:
            list(threads.map(lambda move: ctypes.memmove(*move), large))

    def _pin(self, block: Tensor) -> None:
        """Page-lock the block. If CUDA refuses, copies are slower but just as right.

        `pin_memory=True` would round the size up to a power of two and never give the memory back.
        """
        if self._device.type == "cuda" and self._pinned is None:
            arguments = block.data_ptr(), len(block), _PORTABLE_PINNING
            self._pinned = self._call_cuda(lambda runtime: runtime.cudaHostRegister(*arguments))

    def free(self) -> None:
        block = self._block
        pinned = self._pinned
        self._block = None
        self._pinned = None
        self._sizes = []
        self._slices = []
        self._addresses = []
        if block is not None and pinned:
            self._call_cuda(lambda runtime: runtime.cudaHostUnregister(block.data_ptr()))

    def _call_cuda(self, call: Callable[[Any], Any]) -> bool:
        """Wait for `call` on a new thread. A failure stays with its thread, whose next kernel launch would raise it."""

        def on_device() -> bool:
            with torch.cuda.device(self._device):
                return int(call(torch.cuda.cudart())) == 0

        with ThreadPoolExecutor(1, thread_name_prefix="devguard-pin") as thread:
            return thread.submit(on_device).result()

    def _allocate(self, nbytes: int) -> None:
        self.free()
        # A shared mapping: private memory would be duplicated, page by page, after each fork of a DataLoader worker.
        with contextlib.suppress(OSError, MemoryError):
            self._block = torch.frombuffer(mmap.mmap(-1, nbytes + nbytes // 64 + _SLACK), dtype=torch.uint8)
