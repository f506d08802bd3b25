import pytest
import torch

from lightning_devguard.rehearsal.device import register


@pytest.fixture(autouse=True)
def dev():
    if torch.cuda.is_available():
        pytest.skip("hide the GPU with CUDA_VISIBLE_DEVICES= to run on the simulated device")
    try:
        return register()
    except RuntimeError as refusal:
        pytest.skip(str(refusal))
