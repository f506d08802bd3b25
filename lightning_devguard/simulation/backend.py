"""The simulated device as a torch backend, named "simgpu"."""

import contextlib
import copyreg
import ctypes
import functools
import types
from typing import Any

import torch
from torch.torch_version import TorchVersion
from torch.utils import backend_registration

from lightning_devguard.simulation.kernels import RNG, register_kernels
from lightning_devguard.simulation.storage import NAME, new_storage

_OLDEST_TORCH = "2.11.0.dev0"
# The only way to add a backend without compiling C++.
_SET_UP_BACKEND = "_setup_privateuseone_for_python_backend"
# As on CUDA, one seed gives other numbers than on the CPU.
SEED_MASK = 0x5EED


def register() -> torch.device:
    """Make the device available for the rest of this process, and return it. Safe to call repeatedly."""
    _refuse_if_impossible()
    _install()
    # Autograd has no worker thread for the device if any backward ran before this call.
    torch.autograd.set_multithreading_enabled(False)
    return torch.device(NAME, 0)


def _refuse_if_impossible() -> None:
    if TorchVersion(torch.__version__) < _OLDEST_TORCH or not hasattr(backend_registration, _SET_UP_BACKEND):
        raise RuntimeError(
            f"rehearsal() cannot simulate a device on torch {torch.__version__}: it needs the Python backends of torch "
            "2.11 or later.\n  Fix: rehearse in an environment with `pip install 'torch>=2.11'`. "
            "DeviceGuard itself works on this version."
        )
    if (owner := torch._C._get_privateuse1_backend_name()) not in ("privateuseone", NAME):
        raise RuntimeError(
            f"rehearsal() needs torch's one slot for an extra device, but the backend {owner!r} has taken it.\n"
            "  Fix: rehearse in a process that does not load that backend (set TORCH_DEVICE_BACKEND_AUTOLOAD=0)."
        )


@functools.cache  # also keeps the libraries, and so the kernels, alive
def _install() -> list[torch.library.Library]:
    module = types.ModuleType(f"torch.{NAME}")
    stream = types.SimpleNamespace(synchronize=lambda: None)
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        _initialized=True,  # or else activation checkpointing recomputes with other random numbers
        _is_in_bad_fork=lambda: False,
        device_count=lambda: 1,
        current_device=lambda: 0,
        synchronize=lambda device=None: None,
        device=contextlib.nullcontext,
        # `torch.distributed.checkpoint.save` copies on a stream. On a synchronous device, that does nothing.
        current_stream=lambda device=None: stream,
        stream=contextlib.nullcontext,
        get_amp_supported_dtype=lambda: [],
        manual_seed_all=_seed,
        get_rng_state=lambda device=None: RNG.get_state(),
        set_rng_state=lambda state, device=None: RNG.set_state(state),
    )
    _seed(torch.initial_seed())
    getattr(backend_registration, _SET_UP_BACKEND)(NAME, module, device_guard=_device_guard())
    storage_class: Any = torch.UntypedStorage
    storage_class.__new__ = staticmethod(new_storage)
    copyreg.pickle(torch.device, _reduce_device)
    return register_kernels()


@functools.cache  # keeps it alive, which C++ does not
def _device_guard() -> Any:
    """The object that C++ asks for the device's type. It also carries an error out of a gradient hook.

    C++ asks while such an error is still pending, and would abort the process on getting it in place of an answer. So
    the error is set aside, and raised where the backward pass ends. Torch has no public names for either place.
    """
    set_aside: list[BaseException] = []
    run_backward = torch.autograd._engine_run_backward
    # It is looked up here, because Python may drop a pending error when it looks up an attribute.
    raise_pending_error = ctypes.pythonapi.PyErr_Occurred

    class Guard(torch._C._acc.DeviceGuard):
        def type_(self) -> Any:
            try:
                raise_pending_error()
            except BaseException as error:
                set_aside.append(error)
            return torch._C._autograd.DeviceType.PrivateUse1

    def run_and_raise(*args: Any, **kwargs: Any) -> Any:
        try:
            return run_backward(*args, **kwargs)
        except SystemError as error:  # about a failure that has no error
            raise (set_aside.pop() if set_aside else error) from None

    torch.autograd._engine_run_backward = run_and_raise
    return Guard()


def _reduce_device(device: torch.device) -> tuple[Any, ...]:
    """Like `torch.device("cuda")`, a pickled device must load in any process, so it gets torch's name for the slot."""
    kind = "privateuseone" if device.type == NAME else device.type
    return torch.device, (kind,) if device.index is None else (kind, device.index)


def _seed(seed: int) -> None:
    RNG.manual_seed(int(seed) ^ SEED_MASK)
