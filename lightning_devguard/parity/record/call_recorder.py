"""Keep the inputs of a step's outermost calls, for the layer-by-layer comparison after training."""

import contextlib
import inspect
import traceback
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lightning_devguard.parity.record.intercept import Arguments
from lightning_devguard.parity.record.layer_outputs import CALL_BYTES, Call
from lightning_devguard.parity.record.pickling import TooLargeError, dumps
from lightning_devguard.state import tree

_CALLS_PER_LAYER = 2
_MOST_CALLS = 256
_CUT_ROWS = (8, 2, 1)


def _whole_then_cut(arguments: Arguments) -> Iterator[Arguments]:
    """The arguments, and then fewer and fewer of their rows. Both sides of the comparison get the same rows."""
    yield arguments
    batched = [tensor for _, tensor in tree.tensors(arguments, "") if tensor.dim()]
    if len({len(tensor) for tensor in batched}) == 1 and all(tensor.layout is torch.strided for tensor in batched):
        for rows in (rows for rows in _CUT_ROWS if rows < len(batched[0])):
            yield tree.replace(arguments, [(tensor, tensor[:rows]) for tensor in batched])


def _direct_forward_arguments(model: nn.Module) -> Arguments | None:
    """The present arguments of `model.forward(...)` if the step is inside such a call, which no hook sees."""
    code = getattr(type(model).forward, "__code__", None)
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code is code:
            names, starred, keywords, values = inspect.getargvalues(frame)
            if not starred and not keywords and values.get(names[0]) is model and set(names).issubset(values):
                return (), {name: values[name] for name in names[1:]}
    return None


class CallRecorder:
    """`left_out` has the layers whose inputs did not fit in `CALL_BYTES`, even when cut to one row."""

    def __init__(self, model: nn.Module, references: Mapping[int, Hashable]) -> None:
        self.calls: list[Call] = []
        self.left_out: dict[str, None] = {}
        self._model = model
        self._references = references
        self._room = CALL_BYTES
        self._counts: Counter[str] = Counter()
        self._in_direct_forward = False
        self._copied_early: Call | None = None  # the call that is under way

    def before_call(self, layer: str, args: tuple[Any, ...], batch_copies: Mapping[Tensor, Tensor]) -> None:
        """Copy arguments that the layer may edit, as one that writes its features into a dict or a graph does."""
        self._copied_early = None
        if self._counts[layer] < _CALLS_PER_LAYER and not all(isinstance(arg, Tensor) for arg in args):
            self._copied_early = self._copy(layer, (args, {}), batch_copies)

    def add(self, layer: str, arguments: Arguments, batch_copies: Mapping[Tensor, Tensor]) -> None:
        """The batch's own tensors have been copied already, and cost nothing more."""
        if self._counts[layer] >= _CALLS_PER_LAYER:
            return
        direct = _direct_forward_arguments(self._model) if layer else None
        if direct is None:
            self._in_direct_forward = False
            self._keep(layer, arguments, batch_copies)
        elif not self._in_direct_forward:  # otherwise that call of `forward` is kept already
            # If its arguments are still the batch's tensors, `forward` itself can be called again with them.
            self._in_direct_forward = all(tensor in batch_copies for _, tensor in tree.tensors(direct, ""))
            if self._in_direct_forward:
                self._keep("", direct, batch_copies)
            else:
                self._keep(layer, arguments, batch_copies)

    def _keep(self, layer: str, arguments: Arguments, batch_copies: Mapping[Tensor, Tensor]) -> None:
        self._counts[layer] += 1
        call = self._copied_early
        self._copied_early = None
        if call is None or call.layer != layer or arguments[1]:  # keyword arguments show only after the call
            call = self._copy(layer, arguments, batch_copies)
        if call is None:
            self.left_out[layer] = None
            return
        new = set(call.inputs.tensors) - set(batch_copies.values())
        self._room -= len(call.inputs.data) + sum(copy.numel() * copy.element_size() for copy in new)
        self.calls.append(call)

    def _copy(self, layer: str, arguments: Arguments, batch_copies: Mapping[Tensor, Tensor]) -> Call | None:
        """None if it does not fit in half of the room, the rest of which is left for later calls."""
        if len(self.calls) >= _MOST_CALLS:
            return None
        for inputs in _whole_then_cut(arguments):
            with contextlib.suppress(TooLargeError):
                pickled = dumps(inputs, self._references, self._room / 2, dict(batch_copies))
                return Call(layer, pickled, cut=inputs is not arguments)
        return None
