"""Every healthy control passes; `test_fixes.py` has the faults. The benchmark runs both on all architectures."""

import pytest

from benchmarks.parity.controls import CONTROLS
from benchmarks.parity.runner import run_case
from tests.toys import problems


@pytest.mark.parametrize("name", CONTROLS)
def test_healthy_model_passes(name, tmp_path, accelerator):
    guard = run_case(CONTROLS[name], "mlp", tmp_path, **accelerator)
    assert [report.verdict for report in guard.reports] == ["pass"], guard.reports[0]
    assert problems(guard.findings) == []
