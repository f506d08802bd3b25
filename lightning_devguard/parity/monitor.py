"""The reload check of one fit, on rank 0: from each saved checkpoint to its report and its points."""

import contextlib
import shutil
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning_devguard.checkpoint.manifest import Manifest
from lightning_devguard.checkpoint.saving.saver import Saver
from lightning_devguard.findings import FindingLog, echo, format_error
from lightning_devguard.parity.loggers import Curves
from lightning_devguard.parity.queue import CheckQueue, Job, Outcome
from lightning_devguard.parity.recorder import Recorder
from lightning_devguard.parity.report import ParityReport, unverified
from lightning_devguard.settings import Settings

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


class Monitor:
    """Built in `Callback.setup`, while the model is still as its constructor left it."""

    def __init__(
        self, trainer: "Trainer", settings: Settings, log: FindingLog, saver: Saver, reports: list[ParityReport]
    ) -> None:
        self.outcomes: list[Outcome] = []
        self._trainer, self._settings, self._log, self._saver, self._reports = trainer, settings, log, saver, reports
        self._curves = Curves(trainer.loggers)
        self._scratch = Path(tempfile.mkdtemp(prefix="devguard-"))
        self._checks: CheckQueue | None = None
        self._no_recorder = ""
        self.recorder: Recorder | None = None
        try:
            self.recorder = Recorder(trainer, settings, log, self._scratch)
        except Exception as error:
            self._no_recorder = (
                f"the model's class or load_fn cannot be sent to another process ({format_error(error)})"
            )
        self._always = []
        if settings.rebuild_data and settings.parity_batches and getattr(trainer, "datamodule", None) is None:
            reason = "rebuild_data=True needs a LightningDataModule, and this fit has none"
            self._always = [unverified("rebuild_data", reason, "pass datamodule= to fit, or drop rebuild_data.")]

    def start(self) -> None:
        """The worker imports its libraries while the first epoch trains."""
        if self._settings.parity_batches and self._checks is None:
            self._checks = CheckQueue(self._settings.timeout_s, self._saver.release, self._scratch)

    def save(self, checkpoint: dict[str, Any], manifest: Manifest) -> None:
        """Save `checkpoint` with its evidence beside it, and queue its check."""
        if self._checks is None:
            self._saver.save(checkpoint, manifest)
            return
        companion, logger_step, trouble = None, 0, self._no_recorder
        if self.recorder is not None:
            try:
                companion, logger_step = self.recorder.write_companion(checkpoint, manifest.run_id)
            except Exception as error:
                trouble = f"the live model could not be recorded ({format_error(error)})"
        sidecar = None if companion is None else lambda file: file.write(companion.read_bytes())
        written = self._saver.save(checkpoint, manifest, sidecar)
        known = [*self._always, *([unverified("recording", trouble)] if companion is None else [])]
        self._checks.submit(
            Job(written, companion, manifest.epoch, manifest.step, logger_step, _bytes(checkpoint), known)
        )

    def collect(self) -> bool:
        """Publish the checks that have finished, from the main thread. Return whether there were any."""
        if self._checks is None or not self._checks.outcomes:
            return False
        while self._checks.outcomes:
            outcome = self._checks.outcomes.popleft()
            report = outcome.report
            if not self.outcomes or self.outcomes[-1].report.verdict != report.verdict:
                echo(f"DeviceGuard: the CPU reload of epoch {report.epoch}: {report.headline()}")
            self.outcomes.append(outcome)
            self._reports.append(report)
            if (
                self.recorder is not None
                and self.recorder.by_time
                and outcome.answer.batches
                and not outcome.answer.whole
            ):
                self.recorder.limit = outcome.answer.batches
            for finding in report.findings:
                self._log.add(finding)
            with self._log.warn_on_error("logging the parity curves"):
                self._curves.log_report(report, outcome.logger_step)
            self.show_findings(outcome.logger_step)
        return True

    def show_findings(self, step: int) -> None:
        with self._log.warn_on_error("logging findings"):
            self._curves.log_findings(list(self._log.findings), step)

    def wait(self) -> None:
        """Wait for every open check. Progress comes in lines, since under a rich bar every redraw is printed."""
        started, next_line = time.monotonic(), 0.0
        while self._checks is not None and (left := self._checks.wait(0.5)):
            self.collect()
            if (waited := time.monotonic() - started) >= next_line:
                so_far = f", {waited:.0f} s so far" if next_line else ""
                echo(f"DeviceGuard: waiting for the CPU reload of {left} file{'s' * (left > 1)}{so_far}.")
                next_line = max(5.0, 2 * waited)
        self.collect()

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            stack.callback(shutil.rmtree, self._scratch, ignore_errors=True)
            for part in (self._checks, self.recorder):
                if part is not None:
                    stack.callback(part.close)


def _bytes(checkpoint: Mapping[str, Any]) -> int:
    """The model's size once it is reloaded, which is in float32 at least."""
    tensors = [value for value in checkpoint["state_dict"].values() if hasattr(value, "element_size")]
    return sum(tensor.numel() * max(4, tensor.element_size()) for tensor in tensors)
