"""Planted faults and healthy controls under the guard, beside two simpler checks on the same files.

    python -m benchmarks.parity
    python -m benchmarks.parity --controls-only --precisions tf32 16-mixed     # on a GPU

The baselines reload each file with load_from_checkpoint in one new process. They raise an alarm if it does not load
or run, if accuracy is over one point from the live one, or if `torch.testing.assert_close` rejects the logits.
"""

import argparse
import logging
import os
import subprocess
import sys
import tempfile
import warnings
from collections import Counter

import torch

from benchmarks.parity.controls import CONTROLS
from benchmarks.parity.faults import FAULTS
from benchmarks.parity.models import BODIES, X, Y
from benchmarks.parity.runner import CASES, judge_case
from lightning_devguard.parity.checks.limits import OUTPUT_LIMIT


def reload_all(listing):
    """In the new process: each file's logits, or None."""
    outputs = []
    for name, path in torch.load(listing):
        case = CASES[name]
        try:
            model = case.model.load_from_checkpoint(path, **({} if case.kind else case.arguments)).eval()
            with torch.no_grad():
                outputs.append(torch.cat([model.validation_step([x.clone(), y]) for x, y in batches()]))
        except Exception:
            outputs.append(None)
    torch.save(outputs, listing)


def batches():
    return zip(X[256:].split(64), Y[256:].split(64), strict=True)


def baseline_alarms(rows, folder):
    torch.save([(row.name, row.checkpoint) for row in rows], listing := f"{folder}/listing.pt")
    env = {**os.environ, "PYTHONHASHSEED": "12345", "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([sys.executable, "-m", "benchmarks.parity", "--reload", listing], env=env, check=True)
    for row, logits in zip(rows, torch.load(listing), strict=True):
        if logits is None:
            yield True, True
            continue
        live, reloaded = ((side.argmax(1) == Y[256:]).float().mean() for side in (row.live, logits))
        try:
            torch.testing.assert_close(logits.to(row.live.dtype), row.live)
        except AssertionError:
            yield bool(abs(live - reloaded) > 0.01), True
        else:
            yield bool(abs(live - reloaded) > 0.01), False


def print_table(rows, alarms):
    counts = Counter()
    for row, (accuracy, close) in zip(rows, alarms, strict=True):
        for precision in (row.precision, "all"):
            marks = {"n": True, "guard": row.alarm, "named": row.named, "accuracy": accuracy, "close": close}
            counts.update((precision, row.name in FAULTS, mark) for mark, on in marks.items() if on)
    print(f"{'':12}{'faults caught':^52}|{'false alarms':^44}")
    heads = (
        "faults",
        "guard",
        "named",
        "accuracy gap",
        "assert_close",
        "controls",
        "guard",
        "accuracy gap",
        "assert_close",
    )
    print(f"{'precision':12}" + "".join(f"{head:>{len(head) + 2}}" for head in heads) + "  worst healthy layer")
    for precision in [*dict.fromkeys(row.precision for row in rows), "all"]:
        cells = [counts[precision, True, mark] for mark in ("n", "guard", "named", "accuracy", "close")]
        cells += [counts[precision, False, mark] for mark in ("n", "guard", "accuracy", "close")]
        worst = max(r.layer_error for r in rows if r.name in CONTROLS and precision in (r.precision, "all"))
        line = "".join(f"{cell:>{len(head) + 2}}" for cell, head in zip(cells, heads, strict=True))
        print(f"{precision:12}{line}  {worst:.1e} (limit {OUTPUT_LIMIT:.0e})")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--precisions", nargs="+", default=["32-true", "bf16-mixed", "bf16-true"])
    parser.add_argument("--architectures", nargs="+", choices=BODIES, default=list(BODIES))
    parser.add_argument("--controls-only", action="store_true")
    parser.add_argument("--reload", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    torch.backends.mkldnn.enabled = False  # oneDNN has no bfloat16 LSTM on many processors
    if arguments.reload:
        return reload_all(arguments.reload)
    if {"tf32", "16-mixed"} & set(arguments.precisions) and not torch.cuda.is_available():
        parser.error("tf32 and 16-mixed need a CUDA device")
    print(torch.cuda.get_device_name() if torch.cuda.is_available() else "Simulated device; the CPU for bf16-mixed")
    with tempfile.TemporaryDirectory() as folder:
        names = CONTROLS if arguments.controls_only else CASES
        grid = [(name, arch, p) for p in arguments.precisions for arch in arguments.architectures for name in names]
        rows = [row for cell in grid if (row := judge_case(*cell, folder))]
        return print_table(rows, list(baseline_alarms(rows, folder)))


if __name__ == "__main__":
    main()
