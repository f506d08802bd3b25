"""See a model's module calls without registering hooks, which would turn off fused paths and change its numbers."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from lightning_devguard.compat.patching import patched
from lightning_devguard.state.modules import plain_name

Proceed = Callable[..., Any]
Watcher = Callable[[nn.Module, Proceed, tuple[Any, ...], dict[str, Any]], Any]
LayerWatcher = Callable[[str, Callable[[], Any], tuple[Any, ...], dict[str, Any]], Any]


class _Switchboard:
    """Replaces `nn.Module.__call__` for as long as any thread has a watcher, in whatever order they come and go."""

    def __init__(self) -> None:
        self._watchers: dict[int, Watcher] = {}
        self._lock = threading.Lock()
        self._patch = contextlib.ExitStack()

    def connect(self, watcher: Watcher | None) -> Watcher | None:
        """Give this thread a watcher, or none. Return the one that it had."""
        watchers, thread = self._watchers, threading.get_ident()
        with self._lock:
            was_idle, previous = not watchers, watchers.pop(thread, None)
            if watcher is not None:
                watchers[thread] = watcher
            if not watchers:
                self._patch.close()
            elif was_idle:
                self._patch.enter_context(patched(nn.Module, "__call__", self._routing(nn.Module.__call__)))
        return previous

    def _routing(self, real: Proceed) -> Proceed:
        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or (watcher := self._watchers.get(threading.get_ident())) is None:
                return real(module, *args, **kwargs)
            return watcher(module, real, args, kwargs)

        return call


_SWITCHBOARD = _Switchboard()


@contextlib.contextmanager
def every_call(watcher: Watcher | None) -> Iterator[None]:
    """Route this thread's module calls through `watcher(module, real_call, args, kwargs)`, or through nothing."""
    previous = _SWITCHBOARD.connect(watcher)
    try:
        yield
    finally:
        _SWITCHBOARD.connect(previous)


def is_metric(module: nn.Module) -> bool:
    return any(cls.__module__.startswith("torchmetrics.") for cls in type(module).__mro__)


@contextlib.contextmanager
def outermost_calls(model: nn.Module, watcher: LayerWatcher, *, wrapped: bool = False) -> Iterator[None]:
    """Route the calls that a step makes to `model` or its layers through `watcher(path, run, args, kwargs)`.

    `model.forward(...)` counts as one. Inside such a call torch is untouched.
    A `wrapped` model, as under DDP, is first called to run the step itself.
    """
    paths = {id(module): plain_name(name) for name, module in model.named_modules()}
    pending, forward = [model] if wrapped else [], model.forward

    def watched(module: nn.Module, call: Callable[[], Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        def run() -> Any:
            with every_call(None), patched(model, "forward", forward):
                return call()

        return run() if is_metric(module) else watcher(paths[id(module)], run, args, kwargs)

    def route(module: nn.Module, real: Proceed, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if pending and module is model:
            return real(pending.pop(), *args, **kwargs)
        if id(module) not in paths:
            return real(module, *args, **kwargs)
        return watched(module, lambda: real(module, *args, **kwargs), args, kwargs)

    @functools.wraps(forward)
    def forward_called_directly(*args: Any, **kwargs: Any) -> Any:
        return watched(model, lambda: forward(*args, **kwargs), args, kwargs)

    with every_call(route), patched(model, "forward", forward_called_directly):
        yield
