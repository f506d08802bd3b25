"""`DeviceGuard()`, with no arguments, on models that were not written for it."""

import importlib

import lightning.pytorch as pl
import pytest
import torch

from lightning_devguard import DeviceGuard
from tests.toys import problems

pytestmark = pytest.mark.ecosystem

LIBRARIES = {
    "text": "transformers",
    "text_passed_in": "transformers",
    "graphs": "torch_geometric",
    "forecasts": "pytorch_forecasting",
    "molecules": "chemprop",
    "series": "darts",
    "configured": "hydra",
    "boxes": "torchvision",
}


def open_project(name):
    if name == "boxes":
        pytest.importorskip("pycocotools")
    pytest.importorskip(LIBRARIES[name])
    return importlib.import_module(f"tests.ecosystem.projects.{name}")


@pytest.fixture(params=LIBRARIES)
def project(request):
    return open_project(request.param)


def seeded_run(project, *callbacks, seed=0, **options):
    pl.seed_everything(seed, verbose=False)
    return project.train(list(callbacks), **options)


def assert_same_weights(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0, check_device=False)


def assert_passed(guard, epochs):
    assert [report.verdict for report in guard.reports] == ["pass"] * epochs, "\n".join(map(str, guard.reports))
    assert problems(guard.findings) == []
    assert all(report.compared_metrics() for report in guard.reports)


def test_the_run_passes_and_is_unchanged(project):
    guard = DeviceGuard()
    guarded = seeded_run(project, guard)
    assert_passed(guard, 2)
    assert_same_weights(guarded, seeded_run(project))
    for report in guard.reports:
        assert {report.metrics[f"parity/{name}/gap"] for name in report.compared_metrics()} == {0}, report


def test_the_library_loads_and_resumes_the_file(project):
    first, second = DeviceGuard(), DeviceGuard()
    unbroken = seeded_run(project, first)
    earlier, last = (report.checkpoint for report in first.reports)
    assert_same_weights(project.load(last), unbroken)
    resumed = seeded_run(project, second, seed=1, resume_from=earlier)
    assert_passed(second, 1)
    assert_same_weights(resumed, unbroken)


def test_mixed_precision_passes(project, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # oneDNN has no bf16 LSTM for most processors
    guard = DeviceGuard()
    seeded_run(project, guard, epochs=1, precision="bf16-mixed")
    assert_passed(guard, 1)


def test_a_second_device_passes(project, accelerator, monkeypatch):
    if accelerator["accelerator"] != "cuda":
        monkeypatch.setenv("USE_HUB_KERNELS", "NO")  # transformers refuses to look up kernels for an unknown device
    guard = DeviceGuard()
    model = seeded_run(project, guard, epochs=1, **accelerator)
    assert_passed(guard, 1)
    assert_same_weights(project.load(guard.reports[0].checkpoint), model)


@pytest.mark.parametrize("accelerator", ["cuda"], indirect=True)
@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
def test_mixed_precision_on_cuda_passes(project, precision, accelerator):
    if precision == "16-mixed" and project.__name__.endswith("forecasts"):
        pytest.skip("its attention mask of -1e9 does not fit float16, with or without the guard")
    guard = DeviceGuard()
    seeded_run(project, guard, epochs=1, precision=precision, **accelerator)
    assert_passed(guard, 1)


def test_darts_saves_and_loads_a_model_that_holds_the_guard():
    series, guard = open_project("series"), DeviceGuard()
    model = series.fit(series.forecaster([guard], epochs=1))
    assert_passed(guard, 1)
    model.save("wave.pt")
    loaded = type(model).load("wave.pt")
    assert loaded.predict(4) == model.predict(4)
    again = DeviceGuard(ignore=["pred*"])  # `predict` has left its arguments on the model
    loaded.trainer_params["callbacks"].append(again)
    series.fit(loaded)
    assert_passed(again, 1)


class ShiftPositions(pl.Callback):
    def on_train_start(self, trainer, model):
        model.encoder.bert.embeddings.position_ids = model.encoder.bert.embeddings.position_ids + 7


class AnnealSlope(pl.Callback):
    def on_train_epoch_start(self, trainer, model):
        model.stem[2].negative_slope *= 4


class DeepenMessagePassing(pl.Callback):
    def on_train_start(self, trainer, model):
        model.message_passing.depth += 2


class RaiseScoreThreshold(pl.Callback):
    def on_train_start(self, trainer, model):
        model.network.roi_heads.score_thresh = 0.9


class HalveOutputLayer(pl.Callback):
    def on_save_checkpoint(self, trainer, model, checkpoint):
        checkpoint["state_dict"]["output_layer.weight"] = model.output_layer.weight.detach().half()


@pytest.mark.parametrize(
    ("name", "fault", "kind", "path"),
    [
        ("text", ShiftPositions, "non-persistent-buffer", "encoder.bert.embeddings.position_ids"),
        ("graphs", AnnealSlope, "changed-by-training", "stem.module_2.negative_slope"),
        ("molecules", DeepenMessagePassing, "changed-by-training", "message_passing.depth"),
        ("boxes", RaiseScoreThreshold, "changed-by-training", "network.roi_heads.score_thresh"),
        ("forecasts", HalveOutputLayer, "key-changed", "output_layer.weight"),
    ],
)
def test_a_planted_fault_is_named(name, fault, kind, path):
    guard = DeviceGuard()
    seeded_run(open_project(name), fault(), guard, epochs=1)
    assert [report.verdict for report in guard.reports] == ["fail"]
    assert [(finding.kind, finding.path) for finding in problems(guard.findings)] == [(kind, path)]
