import gc
import importlib.metadata
import multiprocessing

import pytest
import torch
from lightning.pytorch import callbacks
from packaging.version import Version

from lightning_devguard import rehearsal
from lightning_devguard.save import saver

torch.set_num_threads(1)
# From Python 3.14, dataloader workers come from a fork server, and each would import torch and Lightning again.
multiprocessing.set_forkserver_preload(["lightning_devguard.callback", "pytest"])
if not hasattr(callbacks, "EMAWeightAveraging"):
    callbacks.EMAWeightAveraging = lambda **options: pytest.skip("needs Lightning 2.6")


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(saver, "_SLOW_AFTER_S", 120)  # a busy test machine is not a slow disk
    torch.manual_seed(0)


def pytest_collection_finish():
    # Each full collection would otherwise go through all the objects of torch and Lightning, which takes 0.2 s.
    gc.freeze()


def pytest_runtest_setup(item):
    for marker in item.iter_markers("needs"):
        name, least = marker.args
        if Version(importlib.metadata.version(name)) < Version(least):
            pytest.skip(f"needs {name} {least}")


@pytest.fixture
def simulated():
    """Trainer arguments for the simulated device."""
    if torch.cuda.is_available():
        pytest.skip("hide the GPU with CUDA_VISIBLE_DEVICES= to run on the simulated device")
    try:
        return rehearsal()
    except RuntimeError as refusal:
        pytest.skip(str(refusal))


@pytest.fixture(params=["simulated", "cuda"])
def accelerator(request):
    """Trainer arguments for a second device. A process has one or the other, since the simulation displaces CUDA."""
    if request.param == "cuda":
        if not torch.cuda.is_available():
            pytest.skip("needs CUDA")
        return {"accelerator": "cuda", "devices": 1}
    return request.getfixturevalue("simulated")


@pytest.fixture
def device(accelerator):
    return accelerator["strategy"].root_device if "strategy" in accelerator else torch.device("cuda", 0)
