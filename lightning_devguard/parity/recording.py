"""Record one live validation as its steps run. This only copies and counts: it calls nothing of the user's."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from lightning_devguard.compat.lightning import dataloader_index, has_compiled_steps
from lightning_devguard.inputs.statistics import InputStatistics
from lightning_devguard.parity.eval_record import EvalRecord, StepCollector, StepRecord
from lightning_devguard.parity.intercept import Arguments, CallWatcher
from lightning_devguard.parity.layer_outputs import CALL_BYTES, Call
from lightning_devguard.parity.metric_values import MetricCopier, logged_values
from lightning_devguard.parity.serialization import TooLargeError, dumps, model_references, unimportable_by_value
from lightning_devguard.parity.spool import BatchSpool
from lightning_devguard.state import modules, tree

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_CALLS_PER_LAYER = 2
_MOST_CALLS = 64
_METRIC_BYTES = 4 << 20
_CUT_ROWS = 8


class CallRecorder:
    """Keeps the inputs of the first steps' outermost calls, for the layer-by-layer comparison after training."""

    def __init__(self, references: dict[int, Any]) -> None:
        self.calls: list[Call] = []
        self.left_out: dict[str, None] = {}
        self._references, self._room = references, CALL_BYTES

    def add(self, layer: str, arguments: Arguments, batch_copies: dict[Tensor, Tensor]) -> None:
        """The batch's own tensors have been copied already, and cost nothing more."""
        if len(self.calls) < _MOST_CALLS:
            for inputs in self._whole_then_cut(arguments):
                with contextlib.suppress(TooLargeError):
                    pickled = dumps(inputs, self._references, self._room, copies := dict(batch_copies))
                    new = [copy for key, copy in copies.items() if key not in batch_copies]
                    self._room -= len(pickled.data) + sum(copy.numel() * copy.element_size() for copy in new)
                    self.calls.append(Call(layer, pickled, cut=inputs is not arguments))
                    return
        self.left_out[layer] = None

    @staticmethod
    def _whole_then_cut(arguments: Arguments) -> Iterator[Any]:
        """Both sides of the comparison get the same rows, so any cut that runs is fair."""
        yield arguments
        batched = [tensor for _, tensor in tree.tensors(arguments, "") if tensor.dim()]
        if len({len(tensor) for tensor in batched}) == 1 and all(t.layout is torch.strided for t in batched):
            for rows in (rows for rows in (_CUT_ROWS, 2, 1) if rows < len(batched[0])):
                yield tree.replace(arguments, [(tensor, tensor[:rows]) for tensor in batched])


class Recording:
    """Up to `limit` leading steps of each dataloader, within `budget` bytes beside each one's first batch.

    Make it just before the first step. Its own errors never reach a step: the first one is kept in `error`.
    """

    def __init__(
        self,
        trainer: "Trainer",
        definitions: Sequence[Any],
        limit: float,
        budget: float,
        statistics: InputStatistics | None,
    ) -> None:
        model, device = trainer.lightning_module, trainer.strategy.root_device
        self.record, self.spool, self.statistics = EvalRecord(modes=modules.modes(model)), BatchSpool(), statistics
        self.lengths = list(trainer.num_sanity_val_batches if trainer.sanity_checking else trainer.num_val_batches)
        self.whole = True
        self.error: Exception | None = None
        self.watcher = CallWatcher(model, device, wrapped=trainer.model is not model)
        self._references = model_references(model, definitions)
        self.calls = CallRecorder(self._references)
        self._trainer, self._limit, self._metrics = trainer, limit, MetricCopier(trainer, definitions)
        self._room = [budget / max(1, len(self.lengths))] * len(self.lengths)
        self._seen = [0] * len(self.lengths)
        self._last: tuple[int, StepRecord] | None = None

    def _safely(self, action: Callable[..., Any], *args: Any) -> Any:
        try:
            return None if self.error else action(*args)
        except Exception as error:
            self.error = error.with_traceback(None)  # its frames would keep the batch alive
            return None

    def step(self, run: Callable[[], Any], batch: Any) -> Any:
        """Run one validation step, and record it if there is room."""
        index = dataloader_index(self._trainer)
        copies = self._safely(self._keep_batch, index, batch)
        if copies is None and (self.statistics is None or self.error):
            return run()
        collector = None if copies is None else StepCollector()
        watch = _StepWatch(self, collector, copies if self._seen[index] == 1 else None)
        with contextlib.ExitStack() as stack:
            if not has_compiled_steps(vars(self._trainer.lightning_module)):
                on_input = functools.partial(self._safely, watch.on_input) if self.statistics else None
                watching = self.watcher.watching(functools.partial(self._safely, watch.on_output), on_input)
                self._safely(stack.enter_context, watching)
            returned = run()
        if collector is not None:
            self._safely(self._keep_step, index, collector, returned)
        return returned

    def _keep_batch(self, index: int, batch: Any) -> dict[Tensor, Tensor] | None:
        """Return the host copies of its tensors, or None if the batch is not kept."""
        if self.statistics is not None:
            self.statistics.add_batch(batch, index)
        position, self._seen[index] = self._seen[index], self._seen[index] + 1
        last_index, last = self._last or (None, None)
        if position < self._limit and (position == 0 or (last_index == index and last is not None)):
            room = (
                self._room[index] - last.nbytes - _METRIC_BYTES * bool(last.torchmetrics) if position and last else None
            )
            with contextlib.suppress(TooLargeError), unimportable_by_value([type(batch)]):
                pickled = dumps(
                    batch, self._references, float("inf") if room is None else room, copies := dict[Tensor, Tensor]()
                )
                if position == 0:
                    self.finish()
                self._room[index] -= pickled.nbytes + 512 * len(pickled.tensors) if position else 0
                self.spool.add(index, pickled)
                return copies
        self.whole = False
        self.finish()
        return None

    def _keep_step(self, index: int, collector: StepCollector, returned: Any) -> None:
        step = collector.finish(returned)
        step.metrics = logged_values(self._trainer)
        self.record.add(index, step)
        self._room[index] -= step.nbytes
        self._last = index, step
        # The worker may have time for only 1, 2, 4... batches, and needs the metrics of just those.
        if len(self.record.steps[index]).bit_count() == 1:
            self._copy_torchmetrics(index, step)

    def _copy_torchmetrics(self, index: int, step: StepRecord) -> None:
        step.torchmetrics = self._metrics.copy(min(_METRIC_BYTES, max(self._room[index], 1 << 16)))
        self._room[index] -= sum(copy.pickled.nbytes for copy in step.torchmetrics if copy.pickled)

    def finish(self) -> None:
        """Copy the torchmetrics for the last kept step, before another step updates them or an end hook resets them."""
        last, self._last = self._last, None
        if last is not None and last[1].torchmetrics is None:
            self._copy_torchmetrics(*last)


class _StepWatch:
    """Hands one step's outermost calls to those who want them."""

    def __init__(
        self, recording: Recording, collector: StepCollector | None, copies: dict[Tensor, Tensor] | None
    ) -> None:
        self._statistics, self._calls = recording.statistics, recording.calls
        self._collector, self._copies, self._is_first = collector, copies, True

    def on_input(self, layer: str, args: tuple[Any, ...]) -> None:
        if self._is_first and self._statistics is not None:
            self._statistics.add_call(layer, args, {})

    def on_output(self, layer: str, arguments: Arguments, output: Any) -> None:
        if self._is_first and self._statistics is not None:  # a global hook sees keyword arguments only now
            self._statistics.add_call(layer, (), arguments[1])
        self._is_first = False
        if self._collector is not None:
            self._collector.add_call(layer, arguments, output)
            if self._copies is not None and self._collector.outputs.calls[layer] <= _CALLS_PER_LAYER:
                self._calls.add(layer, arguments, self._copies)
