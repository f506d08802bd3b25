"""A script under `@hydra.main`, which changes the working folder and builds the guard from a config."""

import sys
from pathlib import Path

import pytest

from tests.end_to_end.processes import run_new_python

pytestmark = pytest.mark.ecosystem
SCRIPT = Path(__file__).parent / "projects" / "configured.py"


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="Hydra 1.3's own argument parser raises on Python 3.14")
def test_the_fit_and_the_test_of_the_best_file_pass_in_a_few_lines():
    pytest.importorskip("hydra")
    _, err = run_new_python(SCRIPT, "width=24")
    fit, test = (part[part.find("DeviceGuard") :].splitlines() for part in err.split("The fit has ended."))
    # A slow machine adds a line while it waits, and Lightning has lines of its own.
    fit, test = (
        [s for s in lines if s.startswith(("DeviceGuard", "  ")) and "waiting" not in s] for lines in (fit, test)
    )
    assert "the CPU reload of epoch 1: pass" in fit[0], err
    assert "weights_only=False" in fit[0]
    assert len(fit) <= 4, err
    assert ["pass" in line for line in test] == [True], err
    assert list(Path("outputs/run").rglob("portable/epoch=1-*.ckpt"))
