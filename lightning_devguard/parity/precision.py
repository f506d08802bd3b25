"""Process-wide state that a check must set, and leave exactly as it was: random streams and precision switches."""

import contextlib
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from lightning_devguard.state.rng import device_module, fork_rng


def device_random_state(device: torch.device) -> bytes:
    module = device_module(device)
    return b"" if module is None else module.get_rng_state(device).numpy().tobytes()


def host_random_state() -> object:
    _, key, *position = np.random.get_state()
    return torch.get_rng_state().numpy().tobytes(), random.getstate(), np.asarray(key).tobytes(), position


def _seed_for_now(stack: contextlib.ExitStack, generator: Any, seed: int) -> None:
    if isinstance(generator, np.random.Generator):
        bits: Any = generator.bit_generator
        stack.callback(setattr, bits, "state", bits.state)
        bits.state = type(bits)(seed).state
    elif isinstance(generator, torch.Generator):
        stack.callback(generator.set_state, generator.get_state())
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.RandomState):
        stack.callback(generator.set_state, generator.get_state())
        generator.seed(seed)
    elif not isinstance(generator, random.SystemRandom):
        stack.callback(generator.setstate, generator.getstate())
        generator.seed(seed)


@contextlib.contextmanager
def seeded(seed: int, device: torch.device | None = None, generators: Iterable[Any] = ()) -> Iterator[None]:
    """Run under `seed`, then give every stream its place back. `torch.manual_seed` would reseed other GPUs too."""
    with fork_rng(device), contextlib.ExitStack() as stack:
        if (module := device_module(device)) is not None:
            (getattr(module, "manual_seed", None) or module.manual_seed_all)(seed)
        for generator in generators:
            _seed_for_now(stack, generator, seed)
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        yield


def _switch(stack: contextlib.ExitStack, get: Callable[[], Any], put: Callable[[Any], None], off: Any) -> None:
    try:
        before = get()
    except RuntimeError:  # the old TF32 getters raise once the new setters have been used
        return
    if before != off:
        stack.callback(put, before)
        put(off)


def _restore_precision(owner: Any, before: str) -> None:
    owner.fp32_precision = "none"  # if that gives the old value back, it was inherited and must stay so
    if owner.fp32_precision != before:
        owner.fp32_precision = before


def _reduced_backends() -> list[Any]:
    """The per-operator switches of torch 2.9 and later that now allow TF32 or bfloat16 for float32 work."""
    backends = torch.backends
    if not hasattr(backends.cudnn, "conv"):
        return []
    owners = [getattr(backends.cudnn, name) for name in ("conv", "rnn")]
    owners += [backends.cuda.matmul, *(getattr(backends.mkldnn, name) for name in ("matmul", "conv", "rnn"))]
    return [owner for owner in owners if owner.fp32_precision not in ("ieee", "none")]


@contextlib.contextmanager
def strict_precision(device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    """Compute in plain `dtype`: no autocast, TF32, fused transformer path, compilation or gradients."""
    backends = torch.backends
    with contextlib.ExitStack() as stack:
        for owner in _reduced_backends():  # undone last, since the old setters below overwrite these
            stack.callback(_restore_precision, owner, owner.fp32_precision)
        _switch(stack, torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "highest")
        _switch(stack, lambda: backends.cudnn.allow_tf32, lambda on: setattr(backends.cudnn, "allow_tf32", on), False)
        for owner in _reduced_backends():
            stack.callback(_restore_precision, owner, owner.fp32_precision)
            owner.fp32_precision = "ieee"
        # Benchmarking the check's own shapes could change which kernel training picks for them.
        _switch(stack, lambda: backends.cudnn.benchmark, lambda on: setattr(backends.cudnn, "benchmark", on), False)
        _switch(stack, backends.mha.get_fastpath_enabled, backends.mha.set_fastpath_enabled, False)
        _switch(stack, torch.get_default_dtype, torch.set_default_dtype, dtype)
        for kind in {"cpu", device.type}:
            if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(torch.no_grad())
        yield
