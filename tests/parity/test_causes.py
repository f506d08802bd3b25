"""Every planted fault is named and every healthy control passes. The benchmark runs them on all architectures."""

import pytest

from benchmarks.parity.controls import CONTROLS
from benchmarks.parity.faults import FAULTS
from benchmarks.parity.runner import is_named, run_case
from tests.toys import problems

pytestmark = pytest.mark.usefixtures("_one_worker")


@pytest.mark.parametrize("name", FAULTS)
def test_fault_is_named(name, tmp_path, accelerator, capsys):
    case = FAULTS[name]
    guard = run_case(case, "mlp", tmp_path, **accelerator)
    (report,) = guard.reports
    assert report.verdict == "fail", report
    assert is_named(case, report), report
    (error,) = [finding for finding in report.findings if finding.severity == "error"]
    assert error in guard.findings
    assert error.fix
    assert str(error) in capsys.readouterr().err


@pytest.mark.parametrize("name", CONTROLS)
def test_healthy_model_passes(name, tmp_path, accelerator):
    guard = run_case(CONTROLS[name], "mlp", tmp_path, **accelerator)
    assert [report.verdict for report in guard.reports] == ["pass"], guard.reports[0]
    assert problems(guard.findings) == []
