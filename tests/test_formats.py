"""A file of each format version opens whole. Never rewrite a sample: add one for a new version."""

from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from lightning_devguard import DeviceGuard, check_inputs, latest_checkpoint, load_model
from lightning_devguard.files.manifest import FORMAT_VERSION, Manifest
from tests.data.formats import jobs
from tests.end_to_end.processes import run_python
from tests.toys import Classifier, X, Y, loader, make_trainer, problems

SAMPLES = Path(__file__).parent / "data" / "formats"


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_sample_of_each_version_loads_and_resumes(version):
    """The samples are `Classifier` after two epochs of `loader(shuffle=True)`, from seed 0, on the CPU."""
    path = latest_checkpoint(SAMPLES / f"v{version}")
    manifest = Manifest.of(torch.load(path))
    assert (manifest.format_version, manifest.epoch, manifest.step) == (version, 1, 8)
    assert (load_model(Classifier, path)(X).argmax(1) == Y).float().mean() > 0.7
    assert check_inputs(path, X[0]) == []
    assert check_inputs(path, X * 255) != []

    def weights(seed, **fit):
        torch.manual_seed(seed)
        model, guard = Classifier(), DeviceGuard(every_n_epochs=0)
        make_trainer(guard, max_epochs=3).fit(model, loader(shuffle=True), loader(), **fit)
        assert problems(guard.findings) == []
        return model.state_dict()

    assert_close(weights(1, ckpt_path=path), weights(0), atol=1e-4, rtol=1e-4)


def draws_dropout_as_the_samples_did():
    torch.manual_seed(0)
    kept = torch.nn.functional.dropout(torch.ones(12), 0.3).bool().int()
    return kept.tolist() == [0, 0, 1, 0, 1, 0, 1, 1, 1, 1, 1, 1]


@pytest.mark.parametrize("name", jobs.JOBS)
def test_a_released_file_from_inside_an_epoch_resumes_to_the_unbroken_weights(name):
    if name == "two-processes":  # torch cannot fork ranks from a process that has run a backward pass on a device
        run_python("-c", f"from tests.data.formats import jobs; jobs.resume_sample({name!r})")
    else:
        jobs.resume_sample(name)
    if not draws_dropout_as_the_samples_did():
        pytest.skip("it resumed, but this build of torch draws other masks than the one that began the sample's run")
    assert_close(torch.load("resumed.pt"), torch.load("unbroken.pt"), atol=1e-5, rtol=1e-5)


def test_a_released_report_opens_whole():
    path = latest_checkpoint(SAMPLES / "v1-report")
    report = DeviceGuard().report_for(path)
    assert (report.verdict, report.epoch, report.step, report.findings) == ("pass", 0, 4, [])
    assert report.metrics["parity/val_acc/live"] == report.metrics["parity/val_acc/cpu_reload"] == 0.1484375
