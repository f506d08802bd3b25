"""Record one live evaluation as its steps run. This only copies and counts: it calls nothing of the user's."""

import contextlib
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from lightning_devguard.compat.lightning import callbacks_run_between_steps, dataloader_index, has_compiled_steps
from lightning_devguard.parity.record.batch_store import BatchStore
from lightning_devguard.parity.record.call_recorder import CallRecorder
from lightning_devguard.parity.record.eval_record import EvalRecord, StepCollector, StepRecord
from lightning_devguard.parity.record.intercept import Arguments, CallWatcher
from lightning_devguard.parity.record.layer_outputs import Call
from lightning_devguard.parity.record.metric_values import MetricCopier, logged_values
from lightning_devguard.parity.record.pickling import ModelReferences, TooLargeError, dumps, unimportable_by_value
from lightning_devguard.state import modules
from lightning_devguard.state.input_statistics import InputStatistics
from lightning_devguard.state.unsaved import MISSING, StateKey, is_immutable, unsaved_state

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_METRIC_BYTES = 4 << 20
_LEAST_METRIC_BYTES = 64 << 10
_BYTES_PER_TENSOR = 512  # its headers in a file


@dataclass(frozen=True)
class Limits:
    """How much to record.

    Attributes:
        batches: Of each dataloader.
        nbytes: For all dataloaders together, beside each one's first batch.
        spare_disk_bytes: What must stay free if batches go to disk.
    """

    batches: float
    nbytes: float
    spare_disk_bytes: int


@dataclass(frozen=True)
class RecordedSteps:
    """The steps of a finished evaluation.

    Attributes:
        lengths: The number of batches in each dataloader; `whole` if all of them were recorded.
        batch_size: That of the first dataloader, or 0 if the dataset makes the batches.
        dtypes: Those of the weights, and of the autocast regions that the steps entered.
        calls: The outermost calls of each dataloader's first step; those of the layers in `calls_left_out` did not fit.
    """

    record: EvalRecord
    store: BatchStore
    lengths: list[float]
    whole: bool
    batch_size: int
    dtypes: frozenset[torch.dtype]
    calls: list[Call]
    calls_left_out: list[str]


@dataclass
class _Loader:
    """The dataloader that is being run.

    Attributes:
        room: The bytes that are left for its steps.
        steps: How many it has begun.
        last: Its latest recorded step. None once one has not been recorded, since only leading steps are kept.
    """

    index: int
    room: float
    steps: int = 0
    last: StepRecord | None = None


def _batch_size(trainer: "Trainer") -> int:
    loaders: Any = trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders
    while isinstance(loaders, (list, tuple, dict)) and loaders:
        loaders = next(iter(loaders.values() if isinstance(loaders, dict) else loaders))
    size = getattr(getattr(loaders, "batch_sampler", None), "batch_size", 0)
    return size if isinstance(size, int) else 0


def _lengths(trainer: "Trainer") -> list[float]:
    if trainer.sanity_checking:
        return list(trainer.num_sanity_val_batches)
    return list(trainer.num_test_batches if trainer.testing else trainer.num_val_batches)


def _identities(model: nn.Module) -> dict[StateKey, Any]:
    """Enough of the unsaved state to see that a value was set anew."""
    state = unsaved_state(model)
    return {key: value if is_immutable(value) else id(value) for key, value in state.items() if key.place != "hook"}


class Recording:
    """The leading steps of each dataloader. Make it just before the first step.

    Its own errors never reach a step. `finish` raises the first of them.
    """

    def __init__(
        self, trainer: "Trainer", definitions: Sequence[Any], limits: Limits, statistics: InputStatistics | None
    ) -> None:
        model = trainer.lightning_module
        self.statistics = statistics
        self.metrics = MetricCopier(trainer, definitions)
        self._trainer = trainer
        self._limits = limits
        self._references = ModelReferences(model, definitions)
        self._record = EvalRecord(modes=modules.modes(model))
        self._store = BatchStore(limits.spare_disk_bytes)
        self._watcher = CallWatcher(model, trainer.strategy.root_device, wrapped=trainer.model is not model)
        self._calls = CallRecorder(model, self._references)
        self._loader = _Loader(index=-1, room=0)
        self._is_whole = True
        # The unsaved state after the last step. None if no callback's hook runs between two steps.
        self._after_step: dict[StateKey, Any] | None = {} if callbacks_run_between_steps(trainer) else None
        self._error: Exception | None = None

    def step(self, run: Callable[[], Any], batch: Any) -> Any:
        """Run one step, and record it if there is room."""
        with contextlib.ExitStack() as watching:
            collector = self._safely(self._before_step, batch, watching)
            returned = run()
        if collector is not None:
            self._safely(self._keep_step, collector, returned)
        return returned

    def finish(self) -> RecordedSteps:
        """Call this before the end hooks, which reset the torchmetrics."""
        if self._error is not None:
            raise self._error
        self._close_loader()
        return RecordedSteps(
            record=self._record,
            store=self._store,
            lengths=_lengths(self._trainer),
            whole=self._is_whole,
            batch_size=_batch_size(self._trainer),
            dtypes=frozenset(self._watcher.dtypes),
            calls=self._calls.calls,
            calls_left_out=list(self._calls.left_out),
        )

    def _safely(self, action: Callable[..., Any], *args: Any) -> Any:
        try:
            return None if self._error else action(*args)
        except Exception as error:
            self._error = error.with_traceback(None)  # its frames would keep the batch alive
            return None

    def _before_step(self, batch: Any, watching: contextlib.ExitStack) -> StepCollector | None:
        """Return the step's collector, if the step is to be recorded."""
        loader = self._current_loader()
        loader.steps += 1
        if self.statistics is not None:
            self.statistics.add_batch(batch, loader.index)
        copies = self._keep_batch(batch)
        collector = None
        if copies is None:
            self._is_whole = False
            self._close_loader()
        else:
            self._note_changes_by_callbacks()
            collector = StepCollector(batch if loader.steps == 1 else None)
        if (collector or self.statistics) and not has_compiled_steps(vars(self._trainer.lightning_module)):
            watching.enter_context(self._watch(batch, collector, copies if loader.steps == 1 else None))
        return collector

    def _current_loader(self) -> _Loader:
        index = dataloader_index(self._trainer)
        if index != self._loader.index:
            self._close_loader()
            self._loader = _Loader(index, room=self._limits.nbytes / max(1, len(_lengths(self._trainer))))
        return self._loader

    def _keep_batch(self, batch: Any) -> dict[Tensor, Tensor] | None:
        """Return the host copies of its tensors, or None if the batch is not kept."""
        loader = self._loader
        if loader.steps > self._limits.batches or (loader.steps > 1 and loader.last is None):
            return None
        # This step's record will be about as large as the last one's.
        room = math.inf if loader.last is None else loader.room - loader.last.nbytes
        copies: dict[Tensor, Tensor] = {}
        try:
            with unimportable_by_value([type(batch)]):
                pickled = dumps(batch, self._references, room, copies)
            self._store.add(loader.index, pickled)
        except TooLargeError:
            return None
        if loader.steps > 1:
            loader.room -= pickled.nbytes + _BYTES_PER_TENSOR * len(copies)
        return copies

    def _note_changes_by_callbacks(self) -> None:
        if not self._after_step:
            return
        now = _identities(self._trainer.lightning_module)
        changed = [key.path for key, value in now.items() if self._after_step.get(key, MISSING) != value]
        self._record.set_by_callbacks = list(dict.fromkeys([*self._record.set_by_callbacks, *changed]))

    def _watch(
        self, batch: Any, collector: StepCollector | None, batch_copies: Mapping[Tensor, Tensor] | None
    ) -> contextlib.AbstractContextManager[None]:
        """With `batch_copies`, the inputs of the step's calls are kept too."""
        statistics = self.statistics  # which take the step's first call only
        # Seeing each call begin slows down a step that loops. It is needed where a layer may edit its argument.
        sees_inputs = statistics is not None or not (batch_copies is None or isinstance(batch, (Tensor, list, tuple)))

        def on_input(layer: str, args: tuple[Any, ...]) -> None:
            if statistics is not None:
                statistics.add_call(layer, args, {})
            if batch_copies is not None:
                self._calls.before_call(layer, args, batch_copies)

        def on_output(layer: str, arguments: Arguments, output: Any) -> None:
            nonlocal statistics
            if statistics is not None:  # a global hook sees keyword arguments only now
                statistics.add_call(layer, (), arguments[1])
                statistics = None
            if collector is not None:
                collector.add_call(layer, arguments, output)
            if batch_copies is not None:
                self._calls.add(layer, arguments, batch_copies)

        return self._watcher.watching(
            functools.partial(self._safely, on_output),
            functools.partial(self._safely, on_input) if sees_inputs else None,
            collector.outputs.repeats if collector else None,
            collector.add_inner if collector else None,
        )

    def _keep_step(self, collector: StepCollector, returned: Any) -> None:
        loader = self._loader
        step = collector.finish(returned)
        step.metrics = logged_values(self._trainer)
        self._record.add(loader.index, step)
        loader.last = step
        loader.room -= step.nbytes
        if self._after_step is not None:
            self._after_step = _identities(self._trainer.lightning_module)
        if loader.steps.bit_count() == 1:  # the worker may have time for only 1, 2, 4... batches
            self._copy_torchmetrics(step)

    def _copy_torchmetrics(self, step: StepRecord) -> None:
        step.torchmetrics = self.metrics.copy(min(_METRIC_BYTES, max(self._loader.room, _LEAST_METRIC_BYTES)))
        self._loader.room -= sum(copy.pickled.nbytes for copy in step.torchmetrics if copy.pickled)

    def _close_loader(self) -> None:
        """Record no more of its steps. The last one gets the torchmetrics, before another step updates them."""
        last = self._loader.last
        self._loader.last = None
        if last is not None and last.torchmetrics is None:
            self._copy_torchmetrics(last)
