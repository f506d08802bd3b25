"""A file of each format version opens whole. Never rewrite a sample: add one for a new version."""

from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from lightning_devguard import DeviceGuard, check_inputs, latest_checkpoint, load_model
from lightning_devguard.checkpoint.manifest import FORMAT_VERSION, Manifest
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
