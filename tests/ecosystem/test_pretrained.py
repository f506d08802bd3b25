"""`DeviceGuard()`, with no arguments, on real pretrained networks and real data."""

import importlib
import shutil
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lightning_devguard import DeviceGuard
from tests.toys import make_trainer, problems

pytestmark = pytest.mark.ecosystem
in_each_precision = pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])

LIBRARIES = {"digits": "sklearn", "manual": "peft"}
EPOCHS = 2
BUDGET_BYTES = 64 * 2**20


@pytest.fixture(params=LIBRARIES)
def project(request, tmp_path):
    pytest.importorskip("transformers")
    pytest.importorskip(LIBRARIES[request.param])
    yield importlib.import_module(f"tests.ecosystem.projects.{request.param}")
    for folder in list(tmp_path.rglob("portable")):
        shutil.rmtree(folder)  # pytest would keep gigabytes of checkpoints


def fine_tune(project, model_class, precision, *callbacks):
    pl.seed_everything(0, verbose=False)
    model = model_class()
    options = {"max_epochs": EPOCHS, "precision": precision, "num_sanity_val_steps": 1}
    make_trainer(*callbacks, logger=TensorBoardLogger("logs"), **options).fit(model, *project.loaders())
    return model


def curves(folder):
    events = EventAccumulator(folder).Reload()
    return {tag: [(point.step, point.value) for point in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


def steps(curve):
    return [step for step, _ in curve]


@in_each_precision
def test_a_healthy_run_passes_is_plotted_and_is_unchanged(project, precision):
    guard = DeviceGuard()
    guarded = fine_tune(project, project.Healthy, precision, guard)
    assert [report.verdict for report in guard.reports] == ["pass"] * EPOCHS, "\n".join(map(str, guard.reports))
    assert problems(guard.findings) == []

    logged = curves(guarded.logger.log_dir)
    for metric in "val_loss", "val_acc":
        assert len(logged[metric]) == EPOCHS
        for tag in f"parity/{metric}/live", f"parity/{metric}/cpu_reload":
            assert steps(logged[tag]) == steps(logged[metric]), tag
            assert [value for _, value in logged[tag]] == pytest.approx([one.metrics[tag] for one in guard.reports])

    batch_bytes = sum(tensor.nbytes for tensor in next(iter(project.loaders()[1])))
    for report in guard.reports:
        assert Path(f"{report.checkpoint}.parity").stat().st_size <= BUDGET_BYTES + batch_bytes

    unguarded = fine_tune(project, project.Healthy, precision)
    torch.testing.assert_close(guarded.state_dict(), unguarded.state_dict(), rtol=0, atol=0)


@in_each_precision
def test_a_planted_fault_fails_by_name(project, precision):
    guard = DeviceGuard()
    fine_tune(project, project.Faulty, precision, guard)
    assert [report.verdict for report in guard.reports] == ["fail"] * EPOCHS, "\n".join(map(str, guard.reports))
    for report in guard.reports:
        culprits = [finding.path for finding in report.findings if finding.severity == "error"]
        assert all(project.CULPRIT in path for path in culprits), report
        assert culprits


@pytest.mark.parametrize("accelerator", ["cuda"], indirect=True)
@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
def test_a_healthy_run_on_cuda_passes(project, precision, accelerator):
    guard = DeviceGuard()
    make_trainer(guard, precision=precision, **accelerator).fit(project.Healthy(), *project.loaders())
    assert [report.verdict for report in guard.reports] == ["pass"], "\n".join(map(str, guard.reports))
    assert problems(guard.findings) == []
