import pytest

from benchmarks.parity.runner import run_case
from tests.cuda.idioms import IDIOMS
from tests.toys import problems

# Their draws on CUDA cannot be repeated on the CPU, so the check may find too little to compare.
SEEDED = {"SeededNoise", "SeededSampling", "OwnGenerator"}


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
@pytest.mark.parametrize("name", IDIOMS)
def test_common_cuda_code_gets_no_alarm(name, precision, tmp_path):
    guard = run_case(IDIOMS[name], "mlp", tmp_path, accelerator="cuda", precision=precision)
    assert problems(guard.findings) == []
    (report,) = guard.reports
    assert report.verdict in (("pass", "unverified") if name in SEEDED else ("pass",)), report
