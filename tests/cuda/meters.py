"""What the work on the CUDA stand-in would cost on a GPU: waits for the device, and device memory."""

import contextlib
import threading
import weakref
from dataclasses import dataclass

import torch

from lightning_devguard.compat.patching import patched
from lightning_devguard.simulation import kernels, storage

_RETURN_TO_THE_HOST = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


@dataclass(frozen=True)
class Operation:
    """One operator or explicit wait on the device. `waits` means that on a GPU the host would wait for the device."""

    name: str
    thread: threading.Thread
    waits: bool


def _waits(kernel, args, kwargs):
    """As `torch.cuda.set_sync_debug_mode` has it: a blocking copy, or a value or a shape that the host must read."""
    if kernel.name == "_to_copy":
        target = kwargs.get("device") or args[0].device
        return target.type != args[0].device.type and not kwargs.get("non_blocking")
    if kernel.name == "copy_":
        return args[0].device != args[1].device and not any(args[2:])
    if kernel.name == "index":
        return any(index is not None and (index.dtype == torch.bool or index.is_cpu) for index in args[1])
    return not _RETURN_TO_THE_HOST.isdisjoint(kernel.op.tags)


@contextlib.contextmanager
def operations():
    """Collect what any thread asks of the device during the block."""
    seen = []
    run = kernels._Kernel.__call__

    def note_and_run(kernel, /, *args, **kwargs):
        seen.append(Operation(kernel.name, threading.current_thread(), _waits(kernel, args, kwargs)))
        return run(kernel, *args, **kwargs)

    def synchronize(device=None):
        seen.append(Operation("synchronize", threading.current_thread(), waits=True))

    with patched(kernels._Kernel, "__call__", note_and_run), patched(torch.cuda, "synchronize", synchronize):
        yield seen


class _Memory:
    """The bytes that device tensors hold. What a kernel needs only while it runs is not counted."""

    def __init__(self):
        self.sizes = {}  # by the id of the host storage behind a device storage
        self.allocated = 0
        self.peak = 0

    def hold(self, host):
        if id(host) not in self.sizes:
            weakref.finalize(host, self._release, id(host))
        self.allocated += host.nbytes() - self.sizes.get(id(host), 0)
        self.sizes[id(host)] = host.nbytes()
        self.peak = max(self.peak, self.allocated)

    def _release(self, key):
        self.allocated -= self.sizes.pop(key)

    def reset_peak(self, device=None):
        self.peak = self.allocated


def attach():
    """Make torch's own figures of CUDA memory count the stand-in's tensors."""
    memory = _Memory()
    label = storage._device_storage

    def count_and_label(host):
        memory.hold(host)
        return label(host)

    storage._device_storage = count_and_label
    torch.cuda.memory_allocated = torch.cuda.memory_reserved = lambda device=None: memory.allocated
    torch.cuda.max_memory_allocated = lambda device=None: memory.peak
    torch.cuda.reset_peak_memory_stats = memory.reset_peak
