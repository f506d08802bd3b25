"""Run one shard of the tests that take the `accelerator` or `device` fixture."""

import ast
import os
import sys

import pytest

from benchmarks.gpu.job import Job
from benchmarks.gpu.launch import ROOT

SIMULATED_SAMPLE = 6


def files_with_device_tests():
    """Found without importing them, since other test files import packages that a GPU machine may lack."""

    def takes_device(path):
        nodes = ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        return any(isinstance(node, ast.arg) and node.arg in ("accelerator", "device") for node in nodes)

    files = sorted((ROOT / "tests").rglob("test_*.py"))
    return [path for path in files if path.parent.name != "ecosystem" and takes_device(path)]


class Shard:
    """A pytest plugin that picks this shard's tests, and reports each as it ends."""

    def __init__(self, job):
        self.job = job

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        index, count = map(int, self.job.arguments)
        wanted = [
            item
            for item in items
            if hasattr(item, "callspec") and item.callspec.params.get("accelerator") == self.job.accelerator
        ]
        # A stride gives each shard its part of the slow files.
        items[:] = wanted[index :: max(1, len(wanted) // SIMULATED_SAMPLE) if self.job.simulated else count]

    def pytest_collectreport(self, report):
        if report.failed:
            self.job.report("tests", False, case=report.nodeid, detail=report.longreprtext)

    def pytest_runtest_logreport(self, report):
        if report.failed or (report.passed and report.when == "call"):
            self.job.report("tests", report.passed, case=report.nodeid, detail=report.longreprtext)
        if report.failed:  # pytest's own summary is lost if this job runs out of time
            print(f"\n{report.nodeid}\n{report.longreprtext}\n{report.capstderr}", file=sys.__stdout__, flush=True)


def main():
    job = Job()
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    options = ["-q", "-rs", "--tb=short", "--continue-on-collection-errors", "-p", "no:cacheprovider"]
    status = pytest.main([*options, "--capture=sys", *map(str, files_with_device_tests())], plugins=[Shard(job)])
    return status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)


if __name__ == "__main__":
    sys.exit(main())
