"""Read, set and restore the state of the global random number generators."""

import contextlib
import random
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from lightning_devguard.state.modules import is_user_code

_PACKAGE = "lightning_devguard."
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


def _user_threads_are_running() -> bool:
    # Python has no public way to see what another thread is running.
    frames = sys._current_frames()
    others = [
        frames.get(thread.ident or 0) for thread in threading.enumerate() if thread.ident != threading.get_ident()
    ]
    stack = (frame for top in others if top for frame, _ in traceback.walk_stack(top))
    return any(is_user_code(f.f_code) and not f.f_globals.get("__name__", "").startswith(_PACKAGE) for f in stack)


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
    before, shared = get_rng_state(device), _user_threads_are_running()
    try:
        with (
            _drawing_from_a_copy(device)
            if device and device.type == "cuda" and not shared
            else contextlib.nullcontext()
        ):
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
