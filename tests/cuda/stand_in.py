"""A stand-in for a GPU: tensors that really are on cuda:0, computed by the kernels of the simulated device.

Code takes its CUDA branches, under torch's own CUDA autocast and GradScaler. There is no cuDNN, TF32, NCCL, Triton or
fused attention, and nothing runs asynchronously. The stand-in edits a C++ vtable, so it is tied to one build of torch.
"""

import contextlib
import ctypes
import functools
import importlib
import os
import platform
import warnings
from pathlib import Path

import torch
from torch import _C

from lightning_devguard.simulation import kernels, storage
from lightning_devguard.simulation.cuda_functions import Generator, cuda_functions
from tests.cuda import meters

TORCH = "2.14.1"
DEVICE = torch.device("cuda", 0)
# The vtable of `at::CUDAHooksInterface`. The two words before it belong to C++'s run-time type information.
_HEADER_WORDS = 2
_TABLE_WORDS = 96
_IS_BUILT = 2
_HAS_PRIMARY_CONTEXT = 4
_NAMESPACES = ("aten", "torchvision")
_libraries = []


def obstacle():
    """Why the stand-in cannot run in this process. Empty if it can."""
    if platform.system() != "Linux" or torch.__version__.partition("+")[0] != TORCH or not torch.version.cuda:
        return f"the CUDA stand-in needs Linux and the CUDA build of torch {TORCH}, not {torch.__version__}"
    if torch.cuda.is_available() and not is_installed():
        return "this machine has a real GPU: hide it with CUDA_VISIBLE_DEVICES= to use the CUDA stand-in"
    return ""


def is_installed():
    return bool(_libraries)


def install():
    """Put the stand-in in place for the rest of the process. Call it before any code asks whether there is a GPU."""
    if reason := obstacle():
        raise RuntimeError(reason)
    if is_installed():
        return
    _C._ensureCUDADeviceGuardSet()  # a device guard that needs no driver, which torch has for its fake tensors
    _claim_a_cuda_context()
    _replace_cuda_functions()
    _label_memory_as_cuda()
    _libraries.extend(_replace_cuda_kernels())
    meters.attach()
    torch.autograd.set_multithreading_enabled(False)
    os.environ["USE_HUB_KERNELS"] = "NO"  # transformers would download native CUDA kernels
    torch.backends.cudnn.enabled = False
    torch.backends.mkldnn.enabled = False  # oneDNN lacks many half-precision kernels on most processors


def _claim_a_cuda_context():
    """Before a backward pass, autograd asks C++ whether CUDA has a context. Let `isBuilt`, which says yes, answer."""
    get_hooks = ctypes.CDLL(str(Path(torch.__file__).parent / "lib/libtorch_cpu.so"))._ZN2at6detail12getCUDAHooksEv
    get_hooks.restype = ctypes.POINTER(ctypes.c_void_p)
    vtable_pointer = get_hooks()
    word = ctypes.sizeof(ctypes.c_void_p)
    # The table is read-only, so the object gets a copy. C++ uses it until the very end, so Python must not own it.
    malloc = ctypes.CDLL(None).malloc
    malloc.restype = ctypes.c_void_p
    copy = malloc(_TABLE_WORDS * word)
    ctypes.memmove(copy, vtable_pointer[0] - _HEADER_WORDS * word, _TABLE_WORDS * word)
    methods = ctypes.cast(copy + _HEADER_WORDS * word, ctypes.POINTER(ctypes.c_void_p))
    methods[_HAS_PRIMARY_CONTEXT] = methods[_IS_BUILT]
    vtable_pointer[0] = copy + _HEADER_WORDS * word


class _DefaultGenerator:
    """The part of a CUDA generator that swaps its state for another, and back."""

    def clone_state(self):
        return kernels.RNG.clone_state()

    graphsafe_get_state = clone_state

    def graphsafe_set_state(self, other):
        kernels.RNG.set_state(other.get_state())


class _Runtime:
    """Keeps account of the host memory that CUDA is asked to pin. Each call returns 0 for success."""

    def __init__(self):
        self._pinned = {}  # the sizes, by address

    def cudaHostRegister(self, start, size, flags):
        self._pinned[start] = size
        return 0

    def cudaHostUnregister(self, start):
        del self._pinned[start]
        return 0

    def is_pinned(self, address):
        return any(start <= address < start + size for start, size in self._pinned.items())


def _replace_cuda_functions():
    runtime = _Runtime()
    torch.UntypedStorage.is_pinned = lambda memory, device=None: runtime.is_pinned(memory.data_ptr())
    vars(torch.cuda).update(
        cuda_functions(),
        _initialized=True,
        _exchange_device=lambda index: -1,
        _maybe_exchange_device=lambda index: -1,
        cudart=lambda: runtime,
        default_generators=(_DefaultGenerator(),),
    )
    _C._cuda_clearCublasWorkspaces = lambda: None
    torch.Generator = Generator
    torch.cuda.manual_seed(torch.initial_seed())


def _label_memory_as_cuda():
    def empty_tensor(dtype):
        layout = {"size": (0,), "stride": (1,), "storage_offset": 0, "nbytes": 0, "data_ptr": 0}
        no_memory = torch.UntypedStorage(0, device=DEVICE)
        return _C._construct_CUDA_Tensor_From_Storage_And_Metadata(
            layout | {"dtype": dtype, "device": DEVICE}, no_memory
        )

    storage.NAME = DEVICE.type
    storage._empty_tensor = empty_tensor
    torch.UntypedStorage.__new__ = staticmethod(storage.new_storage)


def _kernels_for(key):
    """A replacement for each operator of torch and torchvision that has a kernel under this dispatch key."""
    table = {}
    for full_name in _C._dispatch_get_registrations_for_dispatch_key(key):
        namespace, _, name = full_name.partition("::")
        if namespace in _NAMESPACES:
            packet, _, overload = name.partition(".")
            op = getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")
            table[op] = kernels._kernel(op)
    return table


def _softmax(op, x, dim, half_to_float):
    """CUDA sums half precision in float32, and can return that. The CPU's kernel does neither."""
    result = kernels._kernel(op)(x.to(torch.promote_types(x.dtype, torch.float32)), dim, False)
    return result if half_to_float else result.to(x.dtype)


def _softmax_backward(op, grad, output, dim, input_dtype):
    return kernels._kernel(op)(grad, output, dim, grad.dtype).to(input_dtype)


def _cuda_only_kernels():
    aten = torch.ops.aten
    table = {aten._fused_sdp_choice.default: lambda *args, **kwargs: int(torch.nn.attention.SDPBackend.MATH)}
    for op in (aten._softmax.default, aten._log_softmax.default):
        table[op] = functools.partial(_softmax, op)
    for op in (aten._softmax_backward_data.default, aten._log_softmax_backward_data.default):
        table[op] = functools.partial(_softmax_backward, op)
    return table


def _replace_cuda_kernels():
    with contextlib.suppress(ImportError):
        importlib.import_module("torchvision")  # registers the operators of detectors
    composites = kernels.composite_kernels()
    tables = {
        "CUDA": _kernels_for("CUDA") | kernels.device_kernels() | composites | _cuda_only_kernels(),
        "AutogradCUDA": composites,
        "NestedTensorCUDA": _kernels_for("NestedTensorCUDA") | kernels.nested_layout_kernels(),
        "CPU": {torch.ops.aten._pin_memory.default: lambda tensor, device=None: tensor.clone()},
    }
    libraries = {name: torch.library.Library(name, "IMPL") for name in _NAMESPACES}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about each kernel that is replaced
        for key, table in tables.items():
            for op, kernel in table.items():
                libraries[op.namespace].impl(op, kernel, key, allow_override=True)
    return libraries.values()
