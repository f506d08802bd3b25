import pytest

from benchmarks.parity.runner import shared_worker


@pytest.fixture(scope="session")
def _worker_patch():
    with shared_worker() as patch:
        yield patch


@pytest.fixture
def _one_worker(_worker_patch):
    """A real worker process, started once for all the tests that do not watch it start or end."""
    with _worker_patch:
        yield
