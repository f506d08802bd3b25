"""The training process's side of each check: record the live model, or say why that could not be done."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import IO, TYPE_CHECKING, Any

from torch import Tensor

from lightning_devguard.compat import lightning as internals
from lightning_devguard.compat.events import Events
from lightning_devguard.findings import Finding, format_error
from lightning_devguard.parity.file_check import LiveFacts, Reload
from lightning_devguard.parity.record.recorder import PendingSidecar, Recorder
from lightning_devguard.parity.report import unverified
from lightning_devguard.parity.report_files import CHECK_AGAIN
from lightning_devguard.settings import Settings

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


@dataclass(frozen=True)
class Recorded:
    """The live side of one file. Without a `sidecar` there is nothing to compare, and `live.findings` says why."""

    live: LiveFacts
    sidecar: PendingSidecar | None = None

    @property
    def write_sidecar(self) -> Callable[[IO[bytes]], None] | None:
        return self.sidecar.write if self.sidecar else None

    def wait(self) -> None:
        """Call this before training changes the weights again."""
        if self.sidecar is not None:
            self.sidecar.wait()

    def reload(self, *, is_beside_the_file: bool) -> Reload | None:
        if self.sidecar is None:
            return None
        return Reload(
            self.sidecar.model_bytes, self.sidecar.left_out, None if is_beside_the_file else self.sidecar.write
        )


def _not_recorded(error: Exception) -> Finding:
    return unverified("recording", f"the live model could not be recorded ({format_error(error)})")


def _on_the_host(logged: Mapping[str, tuple[str, Any]]) -> dict[str, tuple[str, Any]]:
    """The queue's thread reads these values, and only the main thread may use the device."""
    return {name: (hook, value.cpu() if isinstance(value, Tensor) else value) for name, (hook, value) in logged.items()}


def folder_of_shards(trainer: "Trainer", path: str) -> Recorded:
    """Stands in for the record of a folder that each rank writes a part of."""
    fix = f"join it with `lightning-devguard convert`, then {CHECK_AGAIN}"
    finding = unverified(path, "it is a folder of shards", fix, expected=True)
    return Recorded(LiveFacts(trainer.current_epoch, trainer.global_step, findings=(finding,)))


class LiveSide:
    """Make it while the model is still untrained. `recorder` is None if the model cannot be recorded."""

    def __init__(self, trainer: "Trainer", events: Events, settings: Settings, run_id: str) -> None:
        self.recorder: Recorder | None = None
        self._trainer = trainer
        self._run_id = run_id
        self._stage = "test" if trainer.state.fn == "test" else "validation"
        self._for_every_report: list[Finding] = []
        try:
            self.recorder = Recorder(trainer, events, settings, self._stage)
        except Exception as error:
            reason = f"the model's class or load_fn cannot be sent to another process ({format_error(error)})"
            self._for_every_report.append(unverified("recording", reason))
        if self.recorder and settings.rebuild_data and getattr(trainer, "datamodule", None) is None:
            reason = "rebuild_data=True needs a LightningDataModule, and this call has none"
            self._for_every_report.append(unverified("rebuild_data", reason, "pass datamodule=, or drop rebuild_data."))

    @property
    def weights_were_validated(self) -> bool:
        """Whether a validation has run since the last training step."""
        return self.recorder is not None and self.recorder.logger_step is not None

    def at_save(self, checkpoint: Mapping[str, Any], *, training_is_over: bool) -> Recorded:
        trainer = self._trainer
        recorder = self.recorder
        if recorder is None:
            return self._record(trainer.current_epoch, trainer.global_step, lambda: None)
        recorded = self._record(
            trainer.current_epoch,
            trainer.global_step,
            lambda: recorder.sidecar_for(checkpoint, self._run_id, training_is_over=training_is_over),
        )
        between_validations = trainer.enable_validation and not (self.weights_were_validated or training_is_over)
        return Recorded(dataclasses.replace(recorded.live, between_validations=between_validations), recorded.sidecar)

    def before_evaluating(self, checkpoint: Mapping[str, Any]) -> Callable[[], Recorded]:
        """For a model that has loaded `checkpoint`, of which nothing is kept. Call the result after the evaluation."""
        epoch = checkpoint.get("epoch")
        step = checkpoint.get("global_step")
        try:
            finish = self.recorder.before_evaluating(checkpoint, self._run_id) if self.recorder else lambda: None
        except Exception as error:
            self.recorder = None
            self._for_every_report.append(_not_recorded(error))
            return lambda: self._record(epoch, step, lambda: None)
        return lambda: self._record(epoch, step, finish)

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        with self.recorder.around_evaluation() if self.recorder else contextlib.nullcontext():
            yield

    def _record(self, epoch: int | None, step: int | None, copy: Callable[[], PendingSidecar | None]) -> Recorded:
        logger_step = max(0, internals.logger_step(self._trainer) - 1)
        live = LiveFacts(epoch, step, logger_step, tuple(self._for_every_report), stage=self._stage)
        try:
            sidecar = copy()
            return Recorded(self._with_the_latest_validation(live), sidecar)
        except Exception as error:
            return Recorded(live.with_findings(_not_recorded(error)))

    def _with_the_latest_validation(self, live: LiveFacts) -> LiveFacts:
        if self.recorder is None:
            return live
        live = dataclasses.replace(live, inputs=self.recorder.inputs)
        if self.recorder.logger_step is None:  # that validation saw other weights
            return live
        logged = _on_the_host(internals.logged_by_evaluation(self._trainer))
        live = dataclasses.replace(live, logger_step=self.recorder.logger_step, logged=logged)
        return live.with_findings(*self.recorder.findings)
