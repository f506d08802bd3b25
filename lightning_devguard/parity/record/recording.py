"""Record one live validation as its steps run. This only copies and counts: it calls nothing of the user's."""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from lightning_devguard.compat.lightning import callbacks_run_between_steps, dataloader_index, has_compiled_steps
from lightning_devguard.parity.record.batch_store import BatchSpool
from lightning_devguard.parity.record.call_recorder import CallRecorder
from lightning_devguard.parity.record.eval_record import EvalRecord, StepCollector, StepRecord
from lightning_devguard.parity.record.intercept import Arguments, CallWatcher
from lightning_devguard.parity.record.metric_values import MetricCopier, logged_values
from lightning_devguard.parity.record.pickling import ModelReferences, TooLargeError, dumps, unimportable_by_value
from lightning_devguard.state import modules
from lightning_devguard.state.input_statistics import InputStatistics
from lightning_devguard.state.unsaved import MISSING, StateKey, is_immutable, unsaved_state

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_METRIC_BYTES, _LEAST_METRIC_BYTES = 4 << 20, 64 << 10
_BYTES_PER_TENSOR = 512  # its headers in a file


def _batch_size(loaders: Any) -> int:
    """How many samples the first dataloader stacks. 0 if the dataset makes the batches, whose rows may be anything."""
    while isinstance(loaders, (list, tuple, dict)) and loaders:
        loaders = next(iter(loaders.values() if isinstance(loaders, dict) else loaders))
    size = getattr(getattr(loaders, "batch_sampler", None), "batch_size", 0)
    return size if isinstance(size, int) else 0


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
        lengths = trainer.num_test_batches if trainer.testing else trainer.num_val_batches
        self.lengths = list(trainer.num_sanity_val_batches if trainer.sanity_checking else lengths)
        self.whole, self.batch_size = (
            True,
            _batch_size(trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders),
        )
        self.error: Exception | None = None
        self.watcher = CallWatcher(model, device, wrapped=trainer.model is not model)
        self._references = ModelReferences(model, definitions)
        self.calls = CallRecorder(model, self._references)
        self._trainer, self._limit, self.metrics = trainer, limit, MetricCopier(trainer, definitions)
        # Of the dataloader that is being run: its index, the steps so far, the bytes left and its last recorded step.
        self._index, self._position, self._room = -1, 0, 0.0
        self._share = budget / max(1, len(self.lengths))
        self._last: StepRecord | None = None
        self._follows_callbacks = callbacks_run_between_steps(trainer)
        self._after_step: dict[StateKey, Any] = {}

    def _safely(self, action: Callable[..., Any], *args: Any) -> Any:
        try:
            return None if self.error else action(*args)
        except Exception as error:
            self.error = error.with_traceback(None)  # its frames would keep the batch alive
            return None

    def step(self, run: Callable[[], Any], batch: Any) -> Any:
        """Run one validation step, and record it if there is room."""
        copies = self._safely(self._keep_batch, batch)
        collector = None if copies is None else StepCollector()
        if collector is not None and self._after_step:
            self._safely(self._note_changes_since_last_step)
        with contextlib.ExitStack() as stack:
            if (collector or self.statistics) and not has_compiled_steps(vars(self._trainer.lightning_module)):
                self._safely(stack.enter_context, self._watching(collector, copies if self._position == 1 else None))
            returned = run()
        if collector is not None:
            self._safely(self._keep_step, collector, returned)
        return returned

    def _identities(self) -> dict[StateKey, Any]:
        state = unsaved_state(self._trainer.lightning_module)
        return {key: value if is_immutable(value) else id(value) for key, value in state.items() if key.place != "hook"}

    def _note_changes_since_last_step(self) -> None:
        changed = [key.path for key, value in self._identities().items() if self._after_step.get(key, MISSING) != value]
        self.record.set_by_callbacks = list(dict.fromkeys([*self.record.set_by_callbacks, *changed]))

    def _watching(self, collector: StepCollector | None, batch_copies: dict[Tensor, Tensor] | None) -> Any:
        statistics = self.statistics  # which take the step's first call only

        def on_input(layer: str, args: tuple[Any, ...]) -> None:
            if statistics is not None:
                statistics.add_call(layer, args, {})

        def on_output(layer: str, arguments: Arguments, output: Any) -> None:
            nonlocal statistics
            if statistics is not None:  # a global hook sees keyword arguments only now
                statistics.add_call(layer, (), arguments[1])
                statistics = None
            if collector is not None:
                collector.add_call(layer, arguments, output)
            if batch_copies is not None:
                self.calls.add(layer, arguments, batch_copies)

        return self.watcher.watching(
            functools.partial(self._safely, on_output),
            functools.partial(self._safely, on_input) if statistics else None,
            collector.outputs.repeats if collector else None,
        )

    def _keep_batch(self, batch: Any) -> dict[Tensor, Tensor] | None:
        """Return the host copies of its tensors, or None if the batch is not kept."""
        if (index := dataloader_index(self._trainer)) != self._index:
            self.finish()
            self._index, self._position, self._room = index, 0, self._share
        self._position += 1
        if self.statistics is not None:
            self.statistics.add_batch(batch, index)
        is_first, copies = self._position == 1, dict[Tensor, Tensor]()
        if self._position <= self._limit and (is_first or self._last is not None):
            # This step's record will be about as large as the last one's.
            room = math.inf if self._last is None else self._room - self._last.nbytes
            with contextlib.suppress(TooLargeError), unimportable_by_value([type(batch)]):
                self.spool.add(index, pickled := dumps(batch, self._references, room, copies))
                self._room -= 0 if is_first else pickled.nbytes + _BYTES_PER_TENSOR * len(copies)
                return copies
        self.whole = False
        self.finish()
        return None

    def _keep_step(self, collector: StepCollector, returned: Any) -> None:
        self._last = step = collector.finish(returned)
        step.metrics = logged_values(self._trainer)
        self.record.add(self._index, step)
        self._room -= step.nbytes
        self._after_step = self._identities() if self._follows_callbacks else {}
        if self._position.bit_count() == 1:  # the worker may have time for only 1, 2, 4... batches
            self._copy_torchmetrics(step)

    def _copy_torchmetrics(self, step: StepRecord) -> None:
        step.torchmetrics = self.metrics.copy(min(_METRIC_BYTES, max(self._room, _LEAST_METRIC_BYTES)))
        self._room -= sum(copy.pickled.nbytes for copy in step.torchmetrics if copy.pickled)

    def finish(self) -> None:
        """Copy the torchmetrics for the last kept step, before another step updates them or an end hook resets them."""
        last, self._last = self._last, None
        if last is not None and last.torchmetrics is None:
            self._copy_torchmetrics(last)
