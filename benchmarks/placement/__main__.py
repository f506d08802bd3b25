"""How many placement faults stock Lightning names, and how many the guard does. It uses the GPU if there is one.

Stock Lightning names a fault if its error message holds the last word of the culprit's name. The guard names it only
if the path of its finding is the culprit exactly, and it advises the right fix.
"""

import argparse
import contextlib
import io
import logging
import re
import warnings

from benchmarks.placement.faults import FAULTS
from benchmarks.placement.harness import run
from benchmarks.placement.healthy import HEALTHY
from lightning_devguard import DeviceGuard, rehearsal


def guarded(case, accelerator):
    guard = DeviceGuard(every_n_epochs=0)
    with contextlib.redirect_stderr(io.StringIO()):
        _, error = run(case, accelerator, guard)
    return error, [finding for finding in guard.findings if finding.severity != "note"]


def judge_fault(case, accelerator, messages):
    """Print the fault's row. Returns whether stock Lightning names the culprit, and whether the guard does."""
    _, stock_error = run(case, accelerator)
    word = re.findall(r"[A-Za-z_]\w*", case.path)[-1]
    stock = stock_error is not None and bool(re.search(rf"\b{word}\b", str(stock_error)))
    _, findings = guarded(case, accelerator)
    guard = any(f.severity == "error" and f.path == case.path and case.fix in f.fix for f in findings)
    print(f"{case.name:46}{case.path:22}{'named' if stock else '-':7}{'named' if guard else 'MISSED'}")
    if messages:
        print(repr(stock_error), *findings, "", sep="\n")
    return stock, guard


def judge_healthy(case, accelerator):
    """Print the healthy case's row. Returns whether it failed or got a warning."""
    error, findings = guarded(case, accelerator)
    print(f"{case.name:75}{error or (findings[0] if findings else 'quiet')}")
    return bool(error or findings)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--messages", action="store_true", help="also print each error and its explanation")
    messages = parser.parse_args().messages
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    accelerator = rehearsal()
    print(f"Device: {accelerator['accelerator']}\n\n{'fault':46}{'culprit':22}{'stock':7}guard")
    by_stock, by_guard = zip(*(judge_fault(case, accelerator, messages) for case in FAULTS), strict=True)
    print(f"\n{'healthy case':75}guard")
    alarms = sum(judge_healthy(case, accelerator) for case in HEALTHY)
    print(f"\nOf {len(FAULTS)} faults, stock Lightning names {sum(by_stock)} and the guard {sum(by_guard)}.")
    print(f"Of {len(HEALTHY)} healthy cases, {alarms} fail or get a warning.")


if __name__ == "__main__":
    main()
