import pytest

from tests.cuda import stand_in


@pytest.fixture(autouse=True)
def _needs_the_stand_in():
    if not stand_in.is_installed():
        pytest.skip(stand_in.obstacle() or "run `python -m pytest -p tests.cuda.plugin` to use the CUDA stand-in")
