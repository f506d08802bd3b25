"""Train one case under the guard."""

from pathlib import Path
from typing import Any

import lightning.pytorch as pl

from benchmarks.parity.models import Case, loaders
from lightning_devguard import DeviceGuard
from lightning_devguard.parity.report import ParityReport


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
