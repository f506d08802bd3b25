import pytest


@pytest.fixture(autouse=True)
def dev(simulated):
    return simulated["strategy"].root_device
