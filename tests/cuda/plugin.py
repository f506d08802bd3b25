"""A pytest plugin that installs the CUDA stand-in, and keeps only the tests that run on CUDA."""

from pathlib import Path

import pytest

from tests.cuda import stand_in

_FOLDER = Path(__file__).parent


def pytest_configure(config):
    if reason := stand_in.obstacle():
        raise pytest.UsageError(reason)
    stand_in.install()


def _runs_on_cuda(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return parameters.get("accelerator") == "cuda" or item.path.is_relative_to(_FOLDER)


def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if not _runs_on_cuda(item)])
    items[:] = filter(_runs_on_cuda, items)
