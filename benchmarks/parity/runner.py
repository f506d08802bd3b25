"""Train one case under the guard, and judge what it says."""

import contextlib
import io
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import lightning.pytorch as pl
import torch

from benchmarks.parity.controls import CONTROLS
from benchmarks.parity.faults import FAULTS
from benchmarks.parity.models import Case, loaders
from lightning_devguard import DeviceGuard, rehearsal
from lightning_devguard.parity.report import ParityReport
from lightning_devguard.parity.worker_process import Worker

CASES = FAULTS | CONTROLS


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


class LiveLogits(pl.Callback):
    def on_validation_start(self, trainer, model):
        self.logits = []

    def on_validation_batch_end(self, trainer, model, outputs, *args):
        self.logits.append(outputs.detach().cpu())


@dataclass
class Row:
    name: str
    arch: str
    precision: str
    checkpoint: str
    live: torch.Tensor
    alarm: bool
    named: bool
    verdict: str
    layer_error: float


def trainer_options(precision):
    """The simulated device has no autocast, so without a GPU the mixed precisions run on the CPU."""
    torch.set_float32_matmul_precision("high" if precision == "tf32" else "highest")
    options = {"precision": "32-true" if precision == "tf32" else precision}
    return options if "mixed" in precision and not torch.cuda.is_available() else options | rehearsal()


@contextlib.contextmanager
def noted_layer_errors():
    """The worst layer's error in each check, which no report holds."""
    errors = []
    ask = Worker.ask

    def noting(*arguments):
        result = ask(*arguments)
        errors.append(result.layer_error or 0.0)
        return result

    with mock.patch.object(Worker, "ask", noting):
        yield errors


def judge_case(name, arch, precision, folder):
    """Run a case by name, and print what the guard missed. None if the case needs a device and has none."""
    case, live, options = CASES[name], LiveLogits(), trainer_options(precision)
    if case.needs_device and "accelerator" not in options:
        return None
    with contextlib.redirect_stderr(io.StringIO()), noted_layer_errors() as layer_errors:
        guard = run_case(case, arch, Path(tempfile.mkdtemp(dir=folder)), live, **options)
    (report,) = guard.reports
    warned = any(finding.severity != "note" for finding in guard.findings)
    alarm = report.verdict == "fail" if case.kind else warned or report.verdict != "pass"
    named = bool(case.kind) and is_named(case, report)
    if (alarm and not case.kind) or (case.kind and not named):
        print(f"MISSED: {name}, {arch}, {precision}", *guard.findings, sep="\n", flush=True)
    worst = max(layer_errors, default=0.0)
    return Row(name, arch, precision, report.checkpoint, torch.cat(live.logits), alarm, named, report.verdict, worst)
