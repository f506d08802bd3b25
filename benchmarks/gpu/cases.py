"""The healthy controls and planted faults of `benchmarks.parity`, in one precision on some architectures."""

import contextlib
import io
import itertools
import tempfile

import torch

from benchmarks.gpu.job import Job
from benchmarks.parity.controls import CONTROLS
from benchmarks.parity.faults import FAULTS
from benchmarks.parity.runner import judge_case

SIMULATED_STRIDE = 13


def rounding(job, precision):
    if not (job.simulated and precision == "tf32"):
        return contextlib.nullcontext()
    from tests.simulation.tf32 import tf32_rounding  # only a torch that can simulate a device imports this

    return tf32_rounding()


def main():
    job = Job()
    job.prepare()
    precision, *architectures = job.arguments
    torch.backends.mkldnn.enabled = False  # oneDNN has no bfloat16 LSTM on many processors
    stride = SIMULATED_STRIDE if job.simulated else 1
    # They take turns, so that both rows have a result if the time runs out.
    pairs = itertools.zip_longest(list(CONTROLS)[::stride], list(FAULTS)[::stride])
    names = [name for pair in pairs for name in pair if name]
    with tempfile.TemporaryDirectory() as folder, rounding(job, precision):
        for arch, name in itertools.product(architectures, names):
            is_fault = name in FAULTS
            row = f"{'faults' if is_fault else 'controls'} {precision}"
            case = f"{name}, {arch}"
            with job.attempt(row, case):
                with contextlib.redirect_stdout(io.StringIO()) as missed:
                    outcome = judge_case(name, arch, precision, folder)
                print(missed.getvalue(), end="")
                if outcome is not None:
                    met = outcome.alarm and outcome.named if is_fault else not outcome.alarm
                    job.report(row, met, case=case, detail=missed.getvalue())


if __name__ == "__main__":
    main()
