"""Does `verify(model, path)` fail each edit that changes a network, name its layer, and pass each harmless one?

Each pretrained network goes through a guarded fit. Then its bare network is edited, and the table shows how far the
edit moves the outputs for real samples, what `verify` says, and what a strict `load_state_dict` says.

The upgrades of timm and transformers need a folder with older releases, under which the fits then run:

    pip install --no-deps --target old timm==1.0.9 transformers==4.57.1 tokenizers==0.22.1 huggingface_hub==0.35.3
    python -m benchmarks.vector --older old
"""

import argparse
import json
import logging
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections import Counter
from pathlib import Path

import torch
import transformers

from benchmarks.vector import models
from benchmarks.vector.edits import EDITS, Edit
from lightning_devguard import latest_checkpoint, verify

MUST_FAIL_ABOVE = 1e-3
MOST_FORWARD_PASSES = 3


def real_error(network, samples, expected):
    if samples.is_floating_point():
        samples = samples.to(next(network.parameters()).dtype)
    with torch.no_grad():
        output = models.main_output(network, samples)
    return float((output - expected).norm() / expected.norm()) if output.shape == expected.shape else math.inf


def loads_strictly(network, weights):
    """What `load_state_dict(strict=True)` checks, without undoing an edit of the weights."""
    return {key: one.shape for key, one in network.state_dict().items()} == {
        key: one.shape for key, one in weights.items()
    }


def saved_weights(path):
    state = torch.load(path, mmap=True)["state_dict"]
    return {key.removeprefix("network."): tensor for key, tensor in state.items()}


def judge(edit, network, samples, folder, tally):
    path = latest_checkpoint(folder)
    edited = edit.make(network)
    report = verify(edited, path)
    layer = next((error.path for error in report.errors()), "")
    strict = "loads" if loads_strictly(edited, saved_weights(path)) else "refuses"
    moved = real_error(edited, samples, torch.load(folder / "real_outputs.pt"))
    if edit.layer is None:
        group, is_right, is_strict_right = "harmless", report.verdict == "pass", strict == "loads"
    else:
        group = "real" if moved > MUST_FAIL_ABOVE else "slight"
        is_right, is_strict_right = f"{layer}.".startswith(f"{edit.layer}."), strict == "refuses"
    tally.update({(group, "all"): 1, (group, "verify"): is_right, (group, "strict"): is_strict_right})
    error = report.metrics.get("parity/output_error", math.nan)
    mark = "" if is_right or group == "slight" else "  WRONG"
    print(f"  {edit.title:36}{group:10}{moved:<9.1e}{error:<9.1e}{strict:9}{report.verdict:6}{layer}{mark}", flush=True)
    if mark or edit.title.startswith("upgrade"):
        print(*(f"    {finding.message}" for finding in report.findings if finding.kind != "coverage"), sep="\n")


def forward_passes(network, sample, path):
    """The time of `verify` over that of one forward pass on one sample. They take turns."""

    def seconds(call):
        started = time.perf_counter()
        call()
        return time.perf_counter() - started

    with torch.no_grad():
        pairs = [(seconds(lambda: verify(network, path)), seconds(lambda: network(sample))) for _ in range(9)]
    return statistics.median(a for a, _ in pairs) / statistics.median(b for _, b in pairs)


def run(name, folder, older_folder, tally):
    network, samples, path = models.build(name), models.real_samples(name), latest_checkpoint(folder)
    evidence = json.loads(Path(f"{path}.json").read_text())["evidence"]
    size = len(json.dumps(evidence["test_vector"], separators=(",", ":")))
    ratio = forward_passes(network, samples[:1], path)
    print(f"\n{name}: a vector of {size / 1e3:.0f} kB, made in {evidence['vector_seconds']:.1f} s of CPU time.")
    print(f"verify takes {ratio:.2f} forward passes.")
    print(f"  {'edit':36}{'kind':10}{'real':9}{'vector':9}{'strict':9}verify")
    for edit in EDITS[name]:
        judge(edit, network, samples, folder, tally)
    if older_folder.exists():
        upgrade = Edit(f"upgrade of {'timm' if name == models.RESNET else 'transformers'}", lambda same: same)
        judge(upgrade, network, samples, older_folder, tally)
    return ratio


def fit_all(folder, names):
    for name in names:
        if latest_checkpoint(folder / name) is None:
            models.fit(name, folder / name)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--older", help="a folder with older releases of timm and transformers")
    parser.add_argument("--keep", help="keep the fits in this folder, and reuse those that are there")
    parser.add_argument("--only", choices=list(EDITS), action="append")
    parser.add_argument("--fit-only", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    names, tally = options.only or list(EDITS), Counter()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(options.keep or scratch)
        fit_all(folder, names)
        if options.fit_only:
            return 0
        if options.older:
            path = os.pathsep.join([os.path.abspath(options.older), str(Path(__file__).parents[2])])
            command = [sys.executable, "-m", "benchmarks.vector", "--fit-only", "--keep", folder / "older"]
            subprocess.run(
                [*command, *(f"--only={name}" for name in names)], env=os.environ | {"PYTHONPATH": path}, check=True
            )
        ratios = [run(name, folder / name, folder / "older" / name, tally) for name in names]
    print()
    for group, title in (
        ("real", f"Edits that move real outputs by over {MUST_FAIL_ABOVE}, failed with their layer"),
        ("slight", "Slighter edits, failed with their layer"),
        ("harmless", "Harmless edits, passed"),
    ):
        print(
            f"{title}: verify {tally[group, 'verify']}, strict load {tally[group, 'strict']}, of {tally[group, 'all']}"
        )
    is_right = all(tally[group, "verify"] == tally[group, "all"] for group in ("real", "harmless"))
    return int(not is_right or max(ratios) > MOST_FORWARD_PASSES)


if __name__ == "__main__":
    sys.exit(main())
