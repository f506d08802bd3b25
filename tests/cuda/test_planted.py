"""The planted faults and healthy controls of `benchmarks.parity`, in each precision that CUDA users train in."""

import pytest

from benchmarks.parity.controls import CONTROLS
from benchmarks.parity.faults import FAULTS
from benchmarks.parity.models import BODIES
from benchmarks.parity.runner import is_named, run_case
from tests.toys import problems

PRECISIONS = ("32-true", "16-mixed", "bf16-mixed")


def grid(cases):
    """Each case in each precision. The architectures take turns, so that a case meets three of them."""
    bodies = list(BODIES)
    return [
        (name, precision, bodies[(row + column) % len(bodies)])
        for row, name in enumerate(cases)
        for column, precision in enumerate(PRECISIONS)
    ]


@pytest.mark.parametrize(("name", "precision", "arch"), grid(FAULTS))
def test_a_planted_fault_is_named(name, precision, arch, tmp_path):
    (report,) = run_case(FAULTS[name], arch, tmp_path, accelerator="cuda", precision=precision).reports
    assert report.verdict == "fail", report
    assert is_named(FAULTS[name], report), report


@pytest.mark.parametrize(("name", "precision", "arch"), grid(CONTROLS))
def test_a_healthy_control_passes_without_a_warning(name, precision, arch, tmp_path):
    guard = run_case(CONTROLS[name], arch, tmp_path, accelerator="cuda", precision=precision)
    assert problems(guard.findings) == []
    assert [report.verdict for report in guard.reports] == ["pass"]
