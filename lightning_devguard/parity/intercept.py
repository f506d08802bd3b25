"""See a model's module calls through torch's global hooks, which leave nothing on the model.

A hook on a layer would be carried along by every copy of the model, and would turn off the fused transformer path.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from lightning_devguard.compat.patching import patched, wrap_method
from lightning_devguard.compat.torch import COMPILED_CALL, add_global_hooks, compiled_module_class, holds_no_values
from lightning_devguard.state.modules import is_torchmetric, plain_name

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
# It is given a module, its arguments, its output, and whether it called no other module. It may return another output.
OutputHook = Callable[[nn.Module, Arguments, Any, bool], Any]


@contextlib.contextmanager
def every_output(hook: OutputHook) -> Iterator[None]:
    """Pass what each module returns on this thread to `hook`. This is for models that are not compiled."""
    thread, entered = threading.get_ident(), list[nn.Module]()

    def before(module: nn.Module, args: Any) -> None:
        if threading.get_ident() == thread:
            entered[:] = [module]

    def after(module: nn.Module, args: Any, *rest: Any) -> Any:
        if threading.get_ident() != thread or len(rest) != 2:  # after an error, the keyword arguments are left out
            return None
        is_leaf, entered[:] = bool(entered) and entered[0] is module, []
        return hook(module, (args, rest[0]), rest[1], is_leaf)

    remove = add_global_hooks(before, after)
    try:
        yield
    finally:
        remove()


class CallWatcher:
    """Reports the outermost calls that a step makes to a model or its layers. Calls to metrics are left out.

    Attributes:
        autocast_dtypes: The dtypes of the autocast regions in which any layer was called.
        raised: The layer whose call last ended in an error, if the step has made no other call since.
    """

    def __init__(self, model: nn.Module, device: torch.device, *, wrapped: bool = False) -> None:
        """A `wrapped` model, as under DDP, is first called to run the step itself."""
        self.autocast_dtypes: set[torch.dtype] = set()
        self.raised: str | None = None
        named = dict(model.named_modules())
        self._paths = {id(module): plain_name(name) for name, module in named.items()}
        self._compiled_in_place = [module for module in named.values() if vars(module).get(COMPILED_CALL)]
        self._has_compiled = any(type(module) is compiled_module_class() for module in named.values())
        self._device_types = [kind for kind in {"cpu", device.type} if torch.amp.is_autocast_available(kind)]
        self._first_depth, self._depth, self._thread = -int(wrapped), 0, 0
        self._remove_hooks: Callable[[], None] | None = None

    @contextlib.contextmanager
    def watching(
        self, on_output: Callable[[str, Arguments, Any], None], on_input: Callable[[str, Any], None] | None = None
    ) -> Iterator[None]:
        """Call `on_input(layer, args)` before each outermost call of this thread, and `on_output` after it."""
        self._depth, self._thread, self.raised = self._first_depth, threading.get_ident(), None
        # Inside a compiled function, torch would otherwise compile these as well.
        self._on_output = torch.compiler.disable(on_output)
        self._on_input = on_input and torch.compiler.disable(on_input)
        with contextlib.ExitStack() as stack:
            self._step_around_compiled_modules(stack)
            stack.callback(vars(self).update, _on_output=None, _on_input=None)  # they lead back to this watcher
            stack.callback(self._unhook)
            self._remove_hooks = add_global_hooks(self._before, self._after)
            yield

    def _unhook(self) -> None:
        remove, self._remove_hooks = self._remove_hooks, None
        if remove is not None:
            remove()

    def _before(self, module: nn.Module, args: Any) -> None:
        if torch.compiler.is_compiling() or threading.get_ident() != self._thread:
            return
        for kind in self._device_types:
            if torch.is_autocast_enabled(kind):
                self.autocast_dtypes.add(torch.get_autocast_dtype(kind))
        if id(module) in self._paths:
            self._depth += 1
            if self._depth == 1 and self._on_input and not (is_torchmetric(module) or holds_no_values()):
                self._on_input(self._paths[id(module)], args)

    def _after(self, module: nn.Module, args: Any, *rest: Any) -> None:
        if torch.compiler.is_compiling() or threading.get_ident() != self._thread or id(module) not in self._paths:
            return
        self._depth -= 1
        if self._depth == 0 and not is_torchmetric(module):
            failed = len(rest) != 2  # after an error, the keyword arguments are left out
            self.raised = self._paths[id(module)] if failed else None
            if not (failed or holds_no_values()):
                self._on_output(self._paths[id(module)], (args, rest[0]), rest[1])

    def _step_around_compiled_modules(self, stack: contextlib.ExitStack) -> None:
        """Take the hooks off for each call of a compiled module. Code compiled under them is compiled again later."""
        for module in self._compiled_in_place:
            stack.enter_context(wrap_method(module, COMPILED_CALL, self._unhooked_call(module)))
        if self._has_compiled:
            cls = compiled_module_class()
            real = cls.__call__

            def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
                return self._unhooked_call(module)(real.__get__(module), *args, **kwargs)

            stack.enter_context(patched(cls, "__call__", call))

    def _unhooked_call(self, module: nn.Module) -> Callable[..., Any]:
        def call(real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or threading.get_ident() != self._thread or self._remove_hooks is None:
                return real(*args, **kwargs)
            self._before(module, args)
            self._unhook()
            result: tuple[Any, ...] = (None,)
            try:
                result = kwargs, real(*args, **kwargs)
                return result[1]
            finally:
                self._remove_hooks = add_global_hooks(self._before, self._after)
                self._after(module, args, *result)

        return call
