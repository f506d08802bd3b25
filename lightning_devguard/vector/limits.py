"""How far an output may lie from the recorded one, and still count as the same."""

import torch

# The relative error that float32 may have with another library's kernels: on a CPU, and on any other device. A
# synthetic input can be ten times less sensitive to an edit than a real one, which is why the first is no wider.
_CPU_LIMIT = 3e-5
OUTPUT_LIMIT = 1e-4
# An output that needs a wider limit than this in float32 would let real changes through, so it is not recorded.
WIDEST_LIMIT = 1e-3
# The relative error that rounding gives the output of one layer.
FLOAT32_NOISE = 1e-6
_NOISE = {torch.float16: 2**-11, torch.bfloat16: 2**-8}
_MARGIN = 3


def output_limit(gain: float, dtype: torch.dtype = torch.float32, *, on_cpu: bool = False) -> float:
    """The limit for a model in `dtype`, whose rounding errors grow by `gain` on their way to the output."""
    return max(_CPU_LIMIT if on_cpu else OUTPUT_LIMIT, _MARGIN * gain * _NOISE.get(dtype, FLOAT32_NOISE))
