"""Train one case under the guard. Many fits share one worker, since starting it costs more than any of them."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import lightning.pytorch as pl

from benchmarks.parity.models import Case, loaders
from lightning_devguard import DeviceGuard
from lightning_devguard.parity import worker_process
from lightning_devguard.parity.protocol import CheckRequest, CheckResult
from lightning_devguard.parity.report import ParityReport


class SharedWorker(worker_process.Worker):
    """Outlives each fit, and notes the worst layer's error in each answer."""

    def __init__(self, scratch: Path) -> None:
        super().__init__(scratch)
        self.layer_errors: list[float] = []

    def ask(self, request: CheckRequest, timeout_s: float) -> CheckResult:
        answer = super().ask(request, timeout_s)
        self.layer_errors.append(answer.layer_error or 0.0)
        return answer

    def stop(self) -> None:
        pass

    def really_stop(self) -> None:
        super().stop()

    def in_use(self) -> contextlib.AbstractContextManager[Any]:
        """Every guard inside this context is given this worker."""
        return mock.patch.object(worker_process, "Worker", return_value=self)


@contextlib.contextmanager
def shared_worker() -> Iterator[SharedWorker]:
    with tempfile.TemporaryDirectory() as scratch:
        shared = SharedWorker(Path(scratch))
        try:
            yield shared
        finally:
            shared.really_stop()


def run_case(case: Case, arch: str, folder: Path, *callbacks: pl.Callback, **options: Any) -> DeviceGuard:
    pl.seed_everything(0, verbose=False)
    guard = DeviceGuard(folder, every_n_epochs=2)
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    options = {"accelerator": "cpu", "max_epochs": 2, **quiet, **case.trainer, **options}
    trainer = pl.Trainer(callbacks=[*case.callbacks(), *callbacks, guard], **options)
    trainer.fit(case.model(arch, **case.arguments), *loaders())
    return guard


def is_named(case: Case, report: ParityReport) -> bool:
    """The first error, which is the one that a user acts on, has the planted kind and path."""
    first = next((finding for finding in report.findings if finding.severity == "error"), None)
    return first is not None and first.kind == case.kind and first.path.startswith(case.path)
