"""See a model's module calls through torch's global hooks, which leave nothing on the model.

A hook on a layer would be carried along by every copy of the model, and would turn off the fused transformer path.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from threading import get_ident
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from lightning_devguard.compat.patching import patched, wrap_method
from lightning_devguard.compat.torch import (
    COMPILED_CALL,
    PARAMETERS,
    add_global_hooks,
    compiled_module_class,
    holds_no_values,
    under_function_transform,
)
from lightning_devguard.state.modules import is_torchmetric, named_layers

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
# It is given a module, its arguments, its output, and whether it called no other module. It may return another output.
OutputHook = Callable[[nn.Module, Arguments, Any, bool], Any]
_MOST_REPEATS = 128
_SMALL = 1 << 12
# These call no other layer, and return no view that would keep a larger tensor alive. So they are cheaper to watch.
_SIMPLE_LAYERS = frozenset({nn.GRUCell, nn.LSTMCell, nn.RNNCell, nn.Linear, nn.Embedding})


def is_small(output: Any) -> bool:
    """Whether `output` is a small dense tensor that is no scalar, or a tuple of such tensors."""
    if type(output) is Tensor:
        return 1 < output.numel() <= _SMALL and output.layout is torch.strided
    return (
        type(output) is tuple and 0 < len(output) <= 4 and all(type(one) is Tensor and is_small(one) for one in output)
    )


@contextlib.contextmanager
def every_output(hook: OutputHook) -> Iterator[None]:
    """Pass what each module returns on this thread to `hook`. This is for models that are not compiled."""
    thread = get_ident()
    entered: list[nn.Module] = []  # the module that was entered last, until any module returns

    def before(module: nn.Module, args: Any) -> None:
        if get_ident() == thread:
            entered[:] = [module]

    def after(module: nn.Module, args: Any, *rest: Any) -> Any:
        if get_ident() != thread or len(rest) != 2:  # after an error, the keyword arguments are left out
            return None
        is_leaf = bool(entered) and entered.pop() is module
        return hook(module, (args, rest[0]), rest[1], is_leaf)

    remove = add_global_hooks(before, after)
    try:
        yield
    finally:
        remove()


class CallWatcher:
    """Reports the outermost calls that a step makes to a model or its layers. Calls to metrics are left out.

    Attributes:
        dtypes: The dtypes of the layers' weights, and of the autocast regions in which any layer was called.
        raised: The layer whose call last ended in an error, if the step has made no other call since.
    """

    def __init__(self, model: nn.Module, device: torch.device, *, wrapped: bool = False) -> None:
        """A `wrapped` model, as under DDP, is first called to run the step itself."""
        self.raised: str | None = None
        layers = named_layers(model)
        self.dtypes = {p.dtype for _, module in layers for p in getattr(module, PARAMETERS).values() if p is not None}
        self._paths = {id(module): path for path, module in layers}
        self._simple = {id(module) for _, module in layers if type(module) in _SIMPLE_LAYERS}
        self._compiled_in_place = [module for _, module in layers if vars(module).get(COMPILED_CALL)]
        self._has_compiled = compiled_module_class() in {type(module) for _, module in layers}
        self._device_types = [kind for kind in {"cpu", device.type} if torch.amp.is_autocast_available(kind)]
        self._first_depth = -int(wrapped)
        self._depth = 0
        self._thread = 0
        self._remove_hooks: Callable[[], None] | None = None

    @contextlib.contextmanager
    def watching(
        self,
        on_output: Callable[[str, Arguments, Any], None],
        on_input: Callable[[str, Any], None] | None = None,
        repeats: Mapping[str, list[Tensor]] | None = None,
        on_inner: Callable[[str, Any], None] | None = None,
    ) -> Iterator[None]:
        """Call `on_input(layer, args)` before each outermost call of this thread, and `on_output` after it.

        While a layer has a list with room in `repeats`, its small outputs are only put there. That keeps a loop
        over a thousand tokens fast. Just before `on_output`, `on_inner(layer, output)` gets the last output with
        several axes that a layer returned inside that call.
        """
        self._depth = self._first_depth
        self._thread = get_ident()
        self.raised = None
        # Inside a compiled function, torch would otherwise compile these as well.
        self._on_output = torch.compiler.disable(on_output)
        self._on_input = on_input and torch.compiler.disable(on_input)
        self._on_inner = on_inner and torch.compiler.disable(on_inner)
        self._last_inner: tuple[str, Tensor] | None = None
        self._uncounted = set() if on_input else self._simple  # their calls do not count towards the depth
        self._repeats = {} if repeats is None else repeats
        with contextlib.ExitStack() as stack:
            self._step_around_compiled_modules(stack)
            # They lead back to this watcher, and the cycle would keep the step's tensors alive.
            stack.callback(vars(self).update, _on_output=None, _on_input=None, _on_inner=None, _last_inner=None)
            stack.callback(self._unhook)
            self._remove_hooks = add_global_hooks(self._before, self._after)
            yield

    def _unhook(self) -> None:
        remove, self._remove_hooks = self._remove_hooks, None
        if remove is not None:
            remove()

    def _before(self, module: nn.Module, args: Any) -> None:
        if id(module) in self._uncounted or is_dynamo_compiling() or get_ident() != self._thread:
            return
        if id(module) in self._paths:
            self._depth += 1
            if self._on_input and self._depth == 1 and not (is_torchmetric(module) or holds_no_values()):
                self._on_input(self._paths[id(module)], args)

    def _after(self, module: nn.Module, args: Any, *rest: Any) -> None:
        """`rest` is the keyword arguments and the output; after an error, the keyword arguments are left out."""
        if is_dynamo_compiling() or get_ident() != self._thread:
            return
        path = self._paths.get(id(module))
        if path is not None and id(module) not in self._uncounted:
            self._depth -= 1
        if not self._depth and path is not None and self._hold(path, module, rest[-1]):
            return
        self._note_autocast()
        if path is None:
            return
        if self._depth > 0:
            self._keep_inner(path, rest[-1])
        elif self._depth == 0:
            self._report(path, module, args, rest)

    def _keep_inner(self, path: str, output: Any) -> None:
        if self._on_inner and type(output) is Tensor and output.dim() > 1 and not under_function_transform():
            self._last_inner = path, output

    def _hold(self, path: str, module: nn.Module, output: Any) -> bool:
        """Put a looped layer's small output aside, if there is room."""
        held = self._repeats.get(path)
        if held is None or len(held) >= _MOST_REPEATS or not is_small(output) or under_function_transform():
            return False
        tensors = output if type(output) is tuple else (output,)
        held += tensors if type(module) in _SIMPLE_LAYERS else [tensor.clone() for tensor in tensors]
        self._last_inner = None
        return True

    def _note_autocast(self) -> None:
        for kind in self._device_types:
            if torch.is_autocast_enabled(kind):
                self.dtypes.add(torch.get_autocast_dtype(kind))

    def _report(self, path: str, module: nn.Module, args: Any, rest: tuple[Any, ...]) -> None:
        inner = self._last_inner
        self._last_inner = None
        if is_torchmetric(module):
            return
        self.raised = path if len(rest) == 1 else None
        if self.raised is not None or holds_no_values():
            return
        if inner is not None and self._on_inner:
            self._on_inner(*inner)
        self._on_output(path, (args, rest[0]), rest[1])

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
            if is_dynamo_compiling() or get_ident() != self._thread or self._remove_hooks is None:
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
