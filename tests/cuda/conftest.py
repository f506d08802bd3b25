import pytest
import torch

from tests.cuda import stand_in


@pytest.fixture(autouse=True)
def _needs_cuda():
    if not torch.cuda.is_available():
        pytest.skip(stand_in.obstacle() or "run `python -m pytest -p tests.cuda.plugin` to use the CUDA stand-in")


@pytest.fixture
def only_the_stand_in():
    if not stand_in.is_installed():
        pytest.skip("only the CUDA stand-in can show this")
