"""Decide which validation to record, and put together the evidence for each checkpoint."""

import contextlib
import dataclasses
import itertools
import shutil
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning_devguard.compat.lightning import is_last_validation_batch, logger_step, step_that_fetches
from lightning_devguard.findings import FindingLog, format_error
from lightning_devguard.inputs.statistics import InputStatistics
from lightning_devguard.parity.eval_record import ValidationRecord
from lightning_devguard.parity.live_model import LiveModel, Look
from lightning_devguard.parity.load_spec import make_recipe
from lightning_devguard.parity.reference import EVIDENCE, RECIPE, Reference, Run, add_entry
from lightning_devguard.parity.serialization import Pickled, pack, script_definitions
from lightning_devguard.parity.state_copies import code_references, copy_slots, references
from lightning_devguard.settings import Settings
from lightning_devguard.state.checksums import TensorChecksum, changed_keys, swapped_keys
from lightning_devguard.state.unsaved import StateKey

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


class Recorder:
    """The training process's part of the reload check, on rank 0. It never calls the live model."""

    def __init__(self, trainer: "Trainer", settings: Settings, log: FindingLog, scratch: Path) -> None:
        self.inputs: dict[str, Any] = {}
        self.by_time = settings.parity_batches == "auto"
        self.limit = float("inf") if isinstance(settings.parity_batches, str) else settings.parity_batches
        self._trainer, self._log, self._scratch = trainer, log, scratch
        self._model = trainer.lightning_module
        self._names = itertools.count()
        self._definitions: list[Any] = []
        self._failure = ""
        self._recording: ValidationRecord | None = None
        self._latest: ValidationRecord | None = None
        self._is_last = False
        self._seen: dict[str, TensorChecksum] = {}
        self._swapped: list[str] = []
        self._at_start: dict[StateKey, Any] = {}
        self._validated: Look | None = None
        self._validation_step: int | None = None
        self._statistics_complete = False
        if self.limit:
            datamodule = getattr(trainer, "datamodule", None)
            self._recipe, self._definitions = make_recipe(self._model, datamodule, settings)
        self._live = LiveModel(trainer, self._definitions)

    def expect_last_validation(self) -> None:
        """Only the validation that ends an epoch sees the weights that get saved. Any other can lend its batches."""
        self._is_last = bool(self.limit)

    @contextlib.contextmanager
    def around_validation(self) -> Iterator[None]:
        """Surrounds all of a validation's hooks, so it sees weights that one swaps in and another swaps out."""
        trainer = self._trainer
        statistics = None if self._statistics_complete or trainer.sanity_checking else InputStatistics()
        trained, self._seen = {}, {}
        if self._is_last or statistics is not None or (self.limit and self._latest is None):
            path = self._scratch / f"{next(self._names)}.zip"
            with self._giving_up_on_error():
                trained = self._live.digests() if self.limit and not trainer.sanity_checking else {}
                known = references(self._model, self._definitions)
                self._recording = ValidationRecord(
                    trainer, self._log, path, known, self.limit, self.by_time, statistics
                )
        yield
        self._give_up(self._failure)  # a validation without batches leaves its record open
        with self._giving_up_on_error():
            if trained and self._seen:
                differ = changed_keys(trained, self._seen)
                self._swapped = swapped_keys(trained, self._seen, self._live.digests()) if differ else []

    def on_validation_batch_start(self, batch: Any, loader: int) -> None:
        if self._recording is None:
            return
        if step_that_fetches(self._model, "val"):
            self._give_up("validation_step fetches its own batches from `dataloader_iter`, so none can be kept")
            return
        with self._giving_up_on_error():
            if self._is_last and not self._recording.loaders:
                self._at_start, _ = copy_slots(self._model, self._definitions)
            self._recording.batch_start(batch, loader)

    def on_validation_batch_end(self) -> None:
        if (record := self._recording) is None:
            return
        with self._giving_up_on_error():
            record.batch_end()
            if is_last_validation_batch(self._trainer):
                self._complete(record)

    def on_validation_epoch_end(self) -> None:
        """A loader that ends sooner than its length says never shows a last batch."""
        if (record := self._recording) is not None:
            with self._giving_up_on_error():
                self._complete(record)

    def _complete(self, record: ValidationRecord) -> None:
        record.finish()
        if self._latest is not None:
            self._latest.discard()
        self._recording, self._latest, self._failure = None, record, ""
        if record.statistics is not None:
            self.inputs, self._statistics_complete = record.statistics.summary(), True
        self._seen = self._live.digests() if self.limit and not self._trainer.sanity_checking else {}
        if self._is_last:
            look = self._live.look(self._seen, record)
            self._validated = Look(dataclasses.replace(look.state, at_start=self._at_start), look.layers)
            self._validation_step = logger_step(self._trainer)

    @contextlib.contextmanager
    def _giving_up_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._give_up(f"the validation batches could not be kept ({format_error(error)})")

    def _give_up(self, reason: str) -> None:
        if self._recording is not None:
            self._recording.discard()
        self._recording, self._failure = None, reason

    def write_companion(self, checkpoint: Mapping[str, Any], run_id: str) -> tuple[Path, int]:
        """Write the evidence for this checkpoint. Return the file, and the logger's step for its scalars."""
        trainer, record = self._trainer, self._latest
        look, validated, swapped = self._live.as_saved(checkpoint, record, self._validated, self._swapped)
        run = Run(
            run_id,
            trainer.current_epoch,
            trainer.global_step,
            trainer.max_epochs,
            trainer.max_steps,
            str(trainer.precision),
            trainer.world_size,
            self._live.sharded,
            [[float(group.get("lr") or 0) for group in optimizer.param_groups] for optimizer in trainer.optimizers],
        )
        absent = "no validation has run yet" if trainer.enable_validation else "the fit has no validation loader"
        evidence = Reference(
            run=run,
            state=look.state,
            layers=look.layers,
            loaders=record.loaders if record else [],
            validated=validated,
            swapped=swapped,
            no_batches=self._failure or absent,
            definitions=self._script_definitions(checkpoint),
            by_time=self.by_time,
        )
        path = self._scratch / f"{next(self._names)}.zip"
        if record is not None:
            shutil.copyfile(record.path, path)
        with zipfile.ZipFile(path, "a") as archive:
            add_entry(archive, RECIPE, self._recipe)
            add_entry(archive, EVIDENCE, evidence)
        return path, max(0, logger_step(trainer) - 1) if self._validation_step is None else self._validation_step

    def _script_definitions(self, checkpoint: Mapping[str, Any]) -> Pickled:
        bulk = ("state_dict", "optimizer_states", "loops")
        return pack(
            script_definitions({key: value for key, value in checkpoint.items() if key not in bulk}),
            code_references(self._definitions),
        )

    def on_epoch_done(self) -> None:
        self._is_last, self._at_start = False, {}
        self._validated = self._validation_step = None

    def close(self) -> None:
        if self._recording is not None:
            self._recording.close()
