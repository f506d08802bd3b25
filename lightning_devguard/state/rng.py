"""Read, set and restore the state of the global random number generators."""

import contextlib
import random
import sys
import threading
import traceback
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from lightning_devguard.state.modules import is_user_code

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
    """Set only the generators that differ. On CUDA, setting even the same state reseeds cuDNN's RNN dropout."""
    now = get_rng_state(device)
    if state.python != now.python:
        random.setstate(state.python)
    if state.numpy != now.numpy:
        kind, key, *position = state.numpy
        np.random.set_state((kind, np.frombuffer(key, np.uint32), *position))  # type: ignore[arg-type]
    if state.torch != now.torch:
        torch.set_rng_state(_as_tensor(state.torch))
    if now.device and state.device != now.device:
        _device_module(device).set_rng_state(_as_tensor(state.device), device)


def _other_threads_run_user_code() -> bool:
    # Python has no public way to see what another thread is running.
    others = [frame for thread, frame in sys._current_frames().items() if thread != threading.get_ident()]
    stacks = (traceback.walk_stack(frame) for frame in others)
    return any(
        is_user_code(frame.f_code) and not frame.f_globals.get("__name__", "").startswith("lightning_devguard.")
        for stack in stacks
        for frame, _ in stack
    )


@contextlib.contextmanager
def fork_rng(device: torch.device | None = None) -> Iterator[None]:
    """Undo the draws that the block makes on the host and on `device`.

    While the user has threads of their own running, nothing is undone: the draws may be theirs, and a generator that
    is set back would give them the same numbers again.
    """
    before, shared = get_rng_state(device), _other_threads_run_user_code()
    try:
        yield
    finally:
        if not (shared or _other_threads_run_user_code()):
            set_rng_state(before, device)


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
