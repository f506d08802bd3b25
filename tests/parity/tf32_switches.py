"""Print how torch's TF32 switches read with and without a strict comparison, as JSON.

It is a process of its own, which forks for each case: once set, some switches cannot be put back.
"""

import contextlib
import json
import multiprocessing

import torch

from lightning_devguard.parity.record.precision import _turn_off_tf32

SET_UPS = [
    "pass",
    "torch.backends.cuda.matmul.allow_tf32 = True",
    "torch.backends.cudnn.allow_tf32 = False",
    "torch.backends.cudnn.allow_tf32 = True",
    "torch.set_float32_matmul_precision('high')",
    "torch.set_float32_matmul_precision('medium')",
]
LATER = ["pass"]
if hasattr(torch.backends.cudnn, "conv"):
    SET_UPS += [f"torch.backends.{owner}fp32_precision = 'tf32'" for owner in ("", "cudnn.", "cuda.matmul.")]
    SET_UPS += [f"torch.backends.{owner}fp32_precision = 'ieee'" for owner in ("", "cudnn.conv.")]
    LATER = [f"torch.backends.fp32_precision = '{value}'" for value in ("ieee", "tf32")]


def switches():
    owners = ("", "cuda.matmul.", "cudnn.", "cudnn.conv.", "cudnn.rnn.", "mkldnn.matmul.", "mkldnn.conv.")
    names = [f"backends.{owner}fp32_precision" for owner in owners]
    names += ["backends.cudnn.allow_tf32", "backends.cuda.matmul.allow_tf32", "get_float32_matmul_precision()"]
    readings = {}
    for name in names:
        try:
            readings[name] = eval(f"torch.{name}")
        except (RuntimeError, AttributeError):  # an old getter raises where it disagrees with the new switches
            readings[name] = "raises"
    return readings


def readings(set_up, later, compared):
    exec(set_up)
    found = {}
    if compared:
        with contextlib.ExitStack() as stack:
            _turn_off_tf32(stack)
            torch.conv1d(torch.ones(1, 1, 2), torch.ones(1, 1, 1))  # it asks for cuDNN's switch on any device
            found["inside"] = switches()
    found["after"] = switches()
    exec(later)
    return found | {"later": switches()}


if __name__ == "__main__":
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        cases = [(set_up, later) for set_up in SET_UPS for later in LATER]
        found = {"; ".join(case): [pool.apply(readings, (*case, on)) for on in (True, False)] for case in cases}
    print(json.dumps(found))
