"""Watch a real validation step, to learn which networks it calls and with what kind of arguments."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from lightning_devguard.compat.patching import patched
from lightning_devguard.state import modules
from lightning_devguard.vector import inputs
from lightning_devguard.vector.format import Output
from lightning_devguard.vector.layers import count_parameters, is_activation
from lightning_devguard.vector.trace import sketch_outputs


@dataclass(frozen=True)
class RealCall:
    """A module's first call.

    Attributes:
        arguments: A copy of the real `(args, kwargs)`, which is never stored.
        left_out: The kinds of the values that became None in that copy and in the description.
        is_in_forward: Whether the model's own `forward` made the call.
    """

    description: inputs.Description
    arguments: Any
    left_out: list[str]
    outputs: dict[str, Output]
    is_in_forward: bool


class CallCollector:
    """Collects the first call of the model itself and of each outermost network with parameters inside it, by path.

    Attributes:
        ran: The paths of all the networks and activations that were called, at any depth.
    """

    def __init__(self, model: nn.Module, *, keep_text: bool) -> None:
        self.calls: dict[str, RealCall] = {}
        self.ran: dict[str, None] = {}
        layers = modules.layers(model)
        self._networks = {path for path, layer in layers.items() if count_parameters(layer)}
        self._watched = [
            one for path, one in layers.items() if path in self._networks or is_activation(type(one).__name__)
        ]
        self._paths = {id(layer): path for path, layer in layers.items()}
        self._dtype = modules.float_dtype(model)
        self._keep_text = keep_text
        self._running: list[str] = []

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """This patches the classes, since no hook sees a call such as `self.forward(x)`. It is for the worker alone."""
        classes = {type(layer) for layer in self._watched if not isinstance(layer, torch.jit.ScriptModule)}
        wrappers = {cls: self._wrapped(cls.forward) for cls in classes}
        with contextlib.ExitStack() as stack:
            for cls, wrapper in wrappers.items():
                stack.enter_context(patched(cls, "forward", wrapper))
            yield

    def _wrapped(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(forward)
        def wrapper(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            path = self._paths.get(id(module))
            if path is not None:
                self.ran[path] = None
            # The whole model has the path "", so the networks that it calls still count as outermost.
            if path not in self._networks or any(self._running):
                return forward(module, *args, **kwargs)
            is_first = path not in self.calls and path not in self._running
            self._running.append(path)
            try:
                run = functools.partial(forward, module, *args, **kwargs)
                return self._collect(path, (args, kwargs), run) if is_first else run()
            finally:
                self._running.pop()

        return wrapper

    def _collect(self, path: str, arguments: Any, run: Callable[[], Any]) -> Any:
        describer = inputs.Describer(self._dtype, keep_text=self._keep_text)
        description, copied = describer.describe(arguments)
        returned = run()
        is_in_forward = "" in self._running[:-1]
        self.calls[path] = RealCall(description, copied, describer.left_out, sketch_outputs(returned), is_in_forward)
        return returned
