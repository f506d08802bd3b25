"""Read, set and restore the state of random number generators."""

import contextlib
import random
import sys
import threading
import time
import traceback
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
import torch

from lightning_devguard.state.ownership import installed_package, is_users_frame

GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


class RngState(NamedTuple):
    """The state of the global generators of Python, NumPy and torch, and of one device. Equal states compare equal."""

    python: tuple[Any, ...]
    numpy: tuple[Any, ...]
    torch: bytes
    device: bytes


def _device_module(device: torch.device | None) -> Any:
    return None if device is None or device.type in ("cpu", "meta") else torch.get_device_module(device.type)


def _as_tensor(state: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)


def get_rng_state(device: torch.device | None = None) -> RngState:
    kind, key, *position = np.random.get_state()
    module = _device_module(device)
    return RngState(
        random.getstate(),
        (kind, np.asarray(key).tobytes(), *position),
        torch.get_rng_state().numpy().tobytes(),
        b"" if module is None else module.get_rng_state(device).numpy().tobytes(),
    )


def set_rng_state(state: RngState, device: torch.device | None = None) -> None:
    """Set only the generators that are given and differ. On CUDA, any setting reseeds cuDNN's RNN dropout."""
    now = get_rng_state(device)
    if state.python not in (None, now.python):
        random.setstate(state.python)
    if state.numpy not in (None, now.numpy):
        kind, key, *position = state.numpy
        np.random.set_state((kind, np.frombuffer(key, np.uint32), *position))  # type: ignore[arg-type]
    if state.torch not in (None, now.torch):
        torch.set_rng_state(_as_tensor(state.torch))
    if now.device and state.device not in (None, now.device):
        _device_module(device).set_rng_state(_as_tensor(state.device), device)


def _runs_users_code(frame: FrameType) -> bool:
    """Installed packages are left out: progress bars, loggers and notebooks all keep threads that draw nothing."""
    return is_users_frame(frame) and installed_package(frame.f_globals.get("__name__", "")) is None


def _user_threads_are_running() -> bool:
    # Python has no public way to see what another thread is running.
    frames = sys._current_frames()
    others = [
        frames.get(thread.ident or 0) for thread in threading.enumerate() if thread.ident != threading.get_ident()
    ]
    stack = (frame for top in others if top for frame, _ in traceback.walk_stack(top))
    return any(map(_runs_users_code, stack))


@contextlib.contextmanager
def _drawing_from_a_copy(device: torch.device) -> Iterator[None]:
    """Swap a CUDA generator's state for a copy. Unlike setting it back, that does not reseed cuDNN's RNN dropout."""
    torch.cuda.init()
    generator = torch.cuda.default_generators[torch.cuda.current_device() if device.index is None else device.index]
    own = generator.graphsafe_get_state()
    generator.graphsafe_set_state(generator.clone_state())
    try:
        yield
    finally:
        generator.graphsafe_set_state(own)


@contextlib.contextmanager
def fork_rng(device: torch.device | None = None, *, watch_s: float = 0.0) -> Iterator[None]:
    """Undo the draws that the block makes on the host and on `device`.

    While threads of the user's are running, the draws may be theirs, and a generator that is set back would give them
    the same numbers again. Then only a generator that stands still for `watch_s` seconds is set back; with 0, none.
    """
    before = get_rng_state(device)
    shared = _user_threads_are_running()
    try:
        with contextlib.ExitStack() as stack:
            if device and device.type == "cuda" and not shared:
                stack.enter_context(_drawing_from_a_copy(device))
            yield
    finally:
        if (after := get_rng_state(device)) != before:
            if not (shared or _user_threads_are_running()):
                set_rng_state(before, device)
            elif watch_s:
                time.sleep(watch_s)
                states = zip(before, after, get_rng_state(device), strict=True)
                set_rng_state(RngState._make(first if last == then else None for first, then, last in states), device)


def seed_host(seed: int) -> None:
    """Seed the global generators of the host. `torch.manual_seed` would reseed every GPU too."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


def new_generator(like: Any, seed: int) -> Any:
    """A newly seeded generator of the same kind as `like`."""
    if isinstance(like, torch.Generator):
        return torch.Generator(like.device).manual_seed(seed)
    return np.random.default_rng(seed) if isinstance(like, np.random.Generator) else type(like)(seed)


def is_generator(value: Any) -> bool:
    """`isinstance` would ask a proxy object for its `__class__`, which runs the user's code."""
    return issubclass(type(value), GENERATORS) and not issubclass(type(value), random.SystemRandom)


def kind_of_generator(generator: Any) -> str:
    """A state fits only a generator of the same kind."""
    if isinstance(generator, torch.Generator):
        return f"torch {generator.device.type}"
    if isinstance(generator, np.random.Generator):
        return f"numpy {type(generator.bit_generator).__name__}"
    return "python" if isinstance(generator, random.Random) else "numpy"


def _packed(state: Any) -> Any:
    """Arrays as text. A checkpoint is read value by value, and a state has hundreds of numbers."""
    if isinstance(state, dict):
        return {key: _packed(value) for key, value in state.items()}
    if isinstance(state, np.ndarray):
        return [state.dtype.str, state.tobytes().hex()]
    return state.item() if isinstance(state, np.generic) else state


def _unpacked(state: Any) -> Any:
    """Release 0.1 stored an array as a list of its numbers, which is left as it is."""
    if isinstance(state, dict):
        return {key: _unpacked(value) for key, value in state.items()}
    if isinstance(state, list) and isinstance(state[0], str):
        return np.frombuffer(bytearray.fromhex(state[1]), state[0])
    return state


def _plain_state(generator: Any) -> Any:
    if isinstance(generator, (torch.Generator, _DeviceGenerator)):
        return generator.get_state().numpy().tobytes().hex()
    if isinstance(generator, np.random.Generator):
        return _packed(generator.bit_generator.state)
    if generator is np.random or isinstance(generator, np.random.RandomState):
        return _packed(generator.get_state(legacy=False))
    version, numbers, next_gaussian = generator.getstate()
    return version, _packed(np.array(numbers, np.uint32)), next_gaussian


def _set_plain_state(generator: Any, state: Any) -> None:
    if isinstance(generator, (torch.Generator, _DeviceGenerator)):
        generator.set_state(_as_tensor(bytes.fromhex(state)))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = _unpacked(state)
    elif generator is np.random or isinstance(generator, np.random.RandomState):
        generator.set_state(_unpacked(state))
    else:
        version, numbers, next_gaussian = state
        generator.setstate((version, tuple(map(int, _unpacked(numbers))), next_gaussian))


@dataclass(frozen=True)
class _DeviceGenerator:
    """A device's default generator, which not every backend offers as an object."""

    device: torch.device

    def get_state(self) -> torch.Tensor:
        return _device_module(self.device).get_rng_state(self.device)

    def set_state(self, state: torch.Tensor) -> None:
        _device_module(self.device).set_rng_state(state, self.device)


# The state of each generator by its name, as values that a checkpoint can hold under `weights_only=True`.
States = dict[str, Any]


class Generators:
    """The global generators of the host, those in `others` by name, and the default one of `device`."""

    def __init__(self, others: Mapping[str, Any] | None = None, device: torch.device | None = None) -> None:
        # The two modules have the same methods as a `random.Random` and a `np.random.RandomState`.
        self._by_name = {"python": random, "numpy": np.random, "torch cpu": torch.default_generator, **(others or {})}
        if device is not None and _device_module(device) is not None:
            self._by_name[f"torch {device.type}"] = _DeviceGenerator(device)

    def states(self) -> States:
        """No random number is drawn."""
        return {name: _plain_state(generator) for name, generator in self._by_name.items()}

    def restore(self, states: States) -> None:
        """Set the generators that `states` names. It may name others too, such as those of another kind of device."""
        for name, generator in self._by_name.items():
            if name in states:
                _set_plain_state(generator, states[name])


def moved(before: States, after: States) -> set[str]:
    """The names of the generators that were drawn from between two readings."""
    return {name for name in before.keys() & after.keys() if before[name] != after[name]}
