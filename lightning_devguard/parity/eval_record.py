"""Record one validation as it passes through the hooks: batches, outermost calls and metrics."""

import contextlib
import zipfile
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning_devguard.compat.lightning import has_compiled_steps
from lightning_devguard.findings import FindingLog
from lightning_devguard.inputs.statistics import InputStatistics
from lightning_devguard.parity.intercept import outermost_calls
from lightning_devguard.parity.layer_outputs import Call
from lightning_devguard.parity.metric_values import read_metrics, update_counts
from lightning_devguard.parity.predictions import MOST_CALLS, Predictions, predictions
from lightning_devguard.parity.reference import LoaderRecord, add_entry, batch_entry
from lightning_devguard.parity.serialization import Pickled, TooLargeError, pack, unimportable_by_value
from lightning_devguard.state import modules
from lightning_devguard.state.sketches import sketches

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_AUTO_BYTES = 64 << 20
_RETURNED_BYTES = 16 << 20


class ValidationRecord:
    """Keeps up to `limit` leading batches of each loader in the zip file `path`; with `by_size`, a bounded number."""

    def __init__(
        self,
        trainer: "Trainer",
        log: FindingLog,
        path: Path,
        references: dict[int, Hashable],
        limit: float,
        by_size: bool,
        statistics: InputStatistics | None,
    ) -> None:
        self.path, self.statistics = path, statistics
        self.loaders: list[LoaderRecord] = []
        self.calls: list[Call] = []
        self.modes: dict[str, bool] = {}
        self._trainer, self._log, self._references, self._limit = trainer, log, references, limit
        self._batch_counts: list[int | float] = []
        self._by_size = by_size
        self._spent = 0
        self._counts: dict[str, int] = {}
        self._archive = zipfile.ZipFile(path, "w")
        self._step = contextlib.ExitStack()
        self._unread: LoaderRecord | None = None
        self._keeping = False
        self._calls_seen = 0
        self._predictions: Predictions | None = None

    def batch_start(self, batch: Any, loader: int) -> None:
        if not self.loaders:  # the loaders are set up and the start hooks have run only now
            trainer = self._trainer
            self._batch_counts = trainer.num_sanity_val_batches if trainer.sanity_checking else trainer.num_val_batches
            self._counts = update_counts(trainer.lightning_module)
        if loader >= len(self.loaders):
            self._read()
            self.loaders += [LoaderRecord() for _ in range(loader + 1 - len(self.loaders))]
            self._spent = 0
        record = self.loaders[loader]
        is_full = self._by_size and self._spent >= _AUTO_BYTES / len(self._batch_counts)
        self._keeping = record.batches < self._limit and not is_full
        if self.statistics is not None:
            self.statistics.add_batch(batch, loader)
        if self._keeping:
            with unimportable_by_value([type(batch)]):
                parcel = pack(batch, self._references)
            add_entry(self._archive, batch_entry(loader, record.batches), parcel)
            self._spent += parcel.nbytes
        else:
            record.whole = False
            self._read()
        self._calls_seen, self._predictions = 0, None
        model = self._trainer.lightning_module
        if (self._keeping or self.statistics is not None) and not has_compiled_steps(model):
            self._step.enter_context(outermost_calls(model, self._watch, wrapped=self._trainer.model is not model))

    def _watch(self, layer: str, run: Callable[[], Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        record, index = self.loaders[-1], self._calls_seen
        self._calls_seen += 1
        detailed = self._keeping and record.batches == 0 and index < MOST_CALLS
        with self._log.warn_on_error("recording a validation step"):
            if index == 0 and self.statistics is not None:
                self.statistics.add_call(layer, args, kwargs)
            if detailed:
                self.modes = self.modes or modules.modes(self._trainer.lightning_module)
                self.calls.append(Call(layer, pack((args, kwargs), self._references)))
                record.inputs = record.inputs if index else sketches((args, kwargs), integers=True)
        output = run()
        with self._log.warn_on_error("recording a validation step"):
            if self._keeping:
                self._predictions = predictions(output) or self._predictions
            if detailed:
                record.outputs |= sketches(output, f"{index}:{layer}")
                record.returned.append(self._small_copy(output))
        return output

    def _small_copy(self, output: Any) -> Pickled | None:
        try:
            return pack(output, self._references, _RETURNED_BYTES)
        except TooLargeError:
            return None

    def batch_end(self) -> None:
        self._step.close()
        if not self._keeping:
            return
        self.modes = self.modes or modules.modes(self._trainer.lightning_module)
        record = self._unread = self.loaders[-1]
        record.batches += 1
        record.predictions.append(self._predictions)
        if record.batches.bit_count() == 1:
            self._read()

    def _read(self) -> None:
        if self._unread is not None:
            self._unread.readings[self._unread.batches] = read_metrics(self._trainer, self._counts)
            self._unread = None

    def finish(self) -> None:
        """Take the last reading, before any end hook can reset a metric."""
        self._read()
        # An empty last loader still decides the metrics' names.
        self.loaders += [LoaderRecord() for count in self._batch_counts[len(self.loaders) :] if not count]
        self.close()

    def close(self) -> None:
        self._step.close()
        self._archive.close()

    def discard(self) -> None:
        self.close()
        self.path.unlink(missing_ok=True)
