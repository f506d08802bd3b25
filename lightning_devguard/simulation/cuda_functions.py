"""The functions and classes of `torch.cuda` that would ask the driver, as the simulated device answers them."""

import contextlib
import functools
import time
import types
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_devguard.compat.cuda_alias import names_cuda
from lightning_devguard.simulation import backend, kernels, storage

_MEMORY = 80 * 2**30
_PROPERTIES = types.SimpleNamespace(
    name="Simulated GPU", major=8, minor=0, total_memory=_MEMORY, multi_processor_count=1
)
_CONSTANT_ANSWERS = {
    "is_bf16_supported": True,
    "is_current_stream_capturing": False,
    "current_device": 0,
    "get_device_name": _PROPERTIES.name,
    "get_device_capability": (_PROPERTIES.major, _PROPERTIES.minor),
    "get_device_properties": _PROPERTIES,
    "mem_get_info": (_MEMORY, _MEMORY),
    "memory_allocated": 0,
    "memory_reserved": 0,
    "max_memory_allocated": 0,
    "max_memory_reserved": 0,
    "memory_summary": "The simulated device does not count its memory.",
}
_WITHOUT_EFFECT = (
    "init",
    "set_device",
    "set_stream",
    "synchronize",
    "empty_cache",
    "ipc_collect",
    "reset_peak_memory_stats",
    "reset_accumulated_memory_stats",
    "reset_max_memory_allocated",
    "reset_max_memory_cached",
    "set_per_process_memory_fraction",
)
_TENSOR_TYPES = "Float Double Half BFloat16 Long Int Short Char Byte Bool"


class Event:
    """The device finishes each operator before it returns, so an event has happened as soon as it is recorded."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._time_s = 0.0

    def record(self, stream: Any = None) -> None:
        self._time_s = time.perf_counter()

    def elapsed_time(self, end_event: "Event") -> float:
        return 1000 * (end_event._time_s - self._time_s)

    def query(self) -> bool:
        return True

    def wait(self, stream: Any = None) -> None:
        pass

    def synchronize(self) -> None:
        torch.cuda.synchronize()


class Stream(contextlib.nullcontext):
    """A stream that never has work left to wait for."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(self)

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record()
        return event

    def query(self) -> bool:
        return True

    def wait_stream(self, stream: "Stream") -> None:
        pass

    def wait_event(self, event: Event) -> None:
        pass

    def synchronize(self) -> None:
        torch.cuda.synchronize()


class _StandsForGenerator(type):
    def __call__(cls, device: Any = "cpu") -> Any:
        if not (names_cuda(device) or torch.device(device).type == storage.NAME):
            return torch._C.Generator(device)
        return _DeviceGenerator()

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, torch._C.Generator)


class Generator(metaclass=_StandsForGenerator):
    """Takes the place of `torch.Generator`, whose constructor knows no device that is written in Python."""

    __module__ = "torch"


class _DeviceGenerator(torch.Generator):
    """A generator of the CPU, whose kernels do the drawing, that reports the device as its own."""

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return torch.device(storage.NAME, 0)

    def manual_seed(self, seed: int) -> torch.Generator:
        return super().manual_seed(seed ^ backend.SEED_MASK)

    def initial_seed(self) -> int:
        return super().initial_seed() ^ backend.SEED_MASK


class _TensorType(type):
    """The class of a type such as `torch.cuda.FloatTensor`, with which older code makes and tests tensors."""

    dtype: torch.dtype

    def __call__(cls, *args: Any, device: Any = None) -> Tensor:
        on_host = [arg.cpu() if isinstance(arg, Tensor) else arg for arg in args]
        return getattr(torch, cls.__name__)(*on_host).cuda()

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, Tensor) and instance.is_cuda and instance.dtype == cls.dtype


@functools.cache
def tensor_types() -> dict[str, _TensorType]:
    """The replacements of `torch.cuda.FloatTensor` and its kin, by name."""
    names = [f"{kind}Tensor" for kind in _TENSOR_TYPES.split()]
    return {
        name: _TensorType(name, (), {"__module__": "torch.cuda", "dtype": getattr(torch, name).dtype}) for name in names
    }


def _always(answer: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: answer


def driver_functions() -> dict[str, Any]:
    """The replacements that only do without the driver, and so suit the CPU as well."""
    answers = _CONSTANT_ANSWERS | dict.fromkeys(_WITHOUT_EFFECT)
    return {name: _always(answer) for name, answer in answers.items()} | {
        "memory_stats": lambda device=None: defaultdict(int),
        "Event": Event,
        "Stream": Stream,
        "current_stream": Stream,
        "default_stream": Stream,
        "stream": contextlib.nullcontext,
        "device": contextlib.nullcontext,
        "device_of": contextlib.nullcontext,
    }


def cuda_functions() -> dict[str, Any]:
    """All the replacements, by their names in `torch.cuda`."""
    functions = driver_functions() | {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "manual_seed": lambda seed: backend._seed(seed),
        "manual_seed_all": lambda seed: backend._seed(seed),
        "initial_seed": lambda: kernels.RNG.initial_seed() ^ backend.SEED_MASK,
        "get_rng_state": lambda device=None: kernels.RNG.get_state(),
        "set_rng_state": lambda new_state, device=None: kernels.RNG.set_state(new_state),
        "get_rng_state_all": lambda: [kernels.RNG.get_state()],
        "set_rng_state_all": lambda new_states: kernels.RNG.set_state(new_states[0]),
    }
    for name, function in functions.items():
        if isinstance(function, types.FunctionType):
            # Under torch's name, a script that imported one is pickled for the reload check with torch's own.
            function.__module__ = "torch.cuda"
            function.__qualname__ = name
    return functions
