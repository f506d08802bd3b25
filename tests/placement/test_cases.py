"""The benchmark's faults and healthy cases, through a real Trainer."""

import inspect
import re
import traceback

import pytest

from benchmarks.placement.faults import FAULTS
from benchmarks.placement.harness import run
from benchmarks.placement.healthy import HEALTHY
from lightning_devguard import DeviceGuard
from tests.toys import problems


@pytest.mark.parametrize("case", FAULTS, ids=lambda case: case.name)
def test_a_fault_is_named_with_its_line_and_fix(case, accelerator):
    guard = DeviceGuard(every_n_epochs=0)
    _, error = run(case, accelerator, guard)
    (finding,) = [finding for finding in guard.findings if finding.severity == "error"]
    assert finding.path == case.path
    assert case.fix in finding.fix
    assert str(finding) in "".join(traceback.format_exception(error))
    assert type(error).__module__ == "builtins"
    if finding.kind != "frozen-batch":
        file, line = re.search(r"\n  at (\S+):(\d+)", finding.message).groups()
        ours = [frame for frame in traceback.extract_tb(error.__traceback__) if "benchmarks" in frame.filename][-1]
        assert (file, int(line)) == (inspect.getmodulename(ours.filename) + ".py", ours.lineno)
        assert ours.line in finding.message


@pytest.mark.parametrize("case", HEALTHY, ids=lambda case: case.name)
def test_healthy_code_gets_no_warning(case, accelerator, capsys):
    guard = DeviceGuard(every_n_epochs=0, on_mismatch="raise")
    assert run(case, accelerator, guard)[1] is None
    assert problems(guard.findings) == []
    assert "DeviceGuard warning" not in capsys.readouterr().err
