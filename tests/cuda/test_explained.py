"""Autocast changes the dtypes that an error names, and must not change whom the guard blames."""

from dataclasses import replace

import pytest

from benchmarks.placement.faults import FAULTS
from benchmarks.placement.harness import run
from benchmarks.placement.healthy import HEALTHY
from lightning_devguard import DeviceGuard
from tests.toys import problems

CUDA = {"accelerator": "cuda", "devices": 1}
(UNSAFE_LOSS,) = [case for case in FAULTS if case.name == "integer targets for BCE"]


@pytest.mark.parametrize("case", [one for one in FAULTS if one is not UNSAFE_LOSS], ids=lambda case: case.name)
def test_a_placement_fault_is_named_under_autocast(case):
    guard = DeviceGuard(every_n_epochs=0)
    _, error = run(replace(case, precision="16-mixed"), CUDA, guard)
    found = [(finding.path, case.fix in finding.fix) for finding in guard.findings if finding.severity == "error"]
    assert found == [(case.path, True)], (error, guard.findings)


@pytest.mark.parametrize("case", [one for one in HEALTHY if one.precision == "32-true"], ids=lambda case: case.name)
def test_healthy_code_gets_no_warning_under_autocast(case):
    guard = DeviceGuard(every_n_epochs=0)
    _, error = run(replace(case, precision="bf16-mixed"), CUDA, guard)
    assert (error, problems(guard.findings)) == (None, [])


def test_autocasts_own_refusal_of_a_loss_is_left_alone():
    guard = DeviceGuard(every_n_epochs=0)
    _, error = run(replace(UNSAFE_LOSS, precision="16-mixed"), CUDA, guard)
    assert "unsafe to autocast" in str(error)
    assert guard.findings == []
