"""Torch is imported inside the functions, since the process that only hands out the tests loads this file too."""

import functools
import gc
import importlib.metadata
import multiprocessing

import pytest
from packaging.version import Version


def _skip_moves_from_cpu_to_cpu():
    """Each `self.log` searches its running value for tensors to move, which is most of a tiny step's time."""
    import torch
    from lightning.pytorch.trainer.connectors.logger_connector.result import _ResultMetric

    move = _ResultMetric.to

    def move_if_needed(result, *args, **kwargs):
        is_on_cpu = all(value.is_cpu for value in vars(result).values() if isinstance(value, torch.Tensor))
        if result.is_tensor and is_on_cpu and args == (torch.device("cpu"),):
            return result
        return move(result, *args, **kwargs)

    _ResultMetric.to = move_if_needed


def pytest_collection():
    gc.disable()  # collections would take a quarter of the imports' time
    import torch
    from lightning.fabric.utilities import registry
    from lightning.pytorch import callbacks

    torch.set_num_threads(1)
    _skip_moves_from_cpu_to_cpu()
    # Each Trainer would search every installed package for plugins again.
    registry.entry_points = functools.cache(importlib.metadata.entry_points)
    # From Python 3.14, dataloader workers come from a fork server, and each would import torch and Lightning again.
    multiprocessing.set_forkserver_preload(["lightning_devguard.callback", "pytest"])
    if not hasattr(callbacks, "EMAWeightAveraging"):
        callbacks.EMAWeightAveraging = lambda **options: pytest.skip("needs Lightning 2.6")


def pytest_collection_finish():
    # Each full collection would otherwise go through all the objects of torch and Lightning, which takes 0.2 s.
    gc.freeze()
    gc.set_threshold(10_000)
    gc.enable()


def pytest_runtest_setup(item):
    for marker in item.iter_markers("needs"):
        name, least = marker.args
        if Version(importlib.metadata.version(name)) < Version(least):
            pytest.skip(f"needs {name} {least}")


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    import torch

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr("lightning_devguard.save.saver._SLOW_AFTER_S", 120)  # a busy test machine is not a slow disk
    torch.manual_seed(0)


@pytest.fixture
def simulated():
    """Trainer arguments for the simulated device."""
    import torch

    from lightning_devguard import rehearsal

    if torch.cuda.is_available():
        pytest.skip("hide the GPU with CUDA_VISIBLE_DEVICES= to run on the simulated device")
    try:
        return rehearsal()
    except RuntimeError as refusal:
        pytest.skip(str(refusal))


@pytest.fixture(params=["simulated", "cuda"])
def accelerator(request):
    """Trainer arguments for a second device. A process has one or the other, since the simulation displaces CUDA."""
    import torch

    if request.param == "cuda":
        if not torch.cuda.is_available():
            pytest.skip("needs CUDA")
        return {"accelerator": "cuda", "devices": 1}
    return request.getfixturevalue("simulated")


@pytest.fixture
def device(accelerator):
    import torch

    return accelerator["strategy"].root_device if "strategy" in accelerator else torch.device("cuda", 0)
