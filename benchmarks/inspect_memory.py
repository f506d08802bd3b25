"""Peak memory of `lightning-devguard inspect` as the file grows, beside `torch.load`. Each runs in a new process."""

import argparse
import os
import subprocess
import sys
import tempfile
import time

# A child's peak starts from its parent's size, so this process never imports torch.
WRITE = """
import sys, torch
state = {f"layers.{n}.weight": torch.full((2**24,), float(n)) for n in range(round(float(sys.argv[2]) * 16))}
torch.save({"state_dict": state}, sys.argv[1])
"""


def measure(*arguments):
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{arguments} ended with wait status {status}")
    return usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10), time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gibibytes", nargs="*", type=float, default=[0.0625, 1, 3])
    sizes = parser.parse_args().gibibytes
    floor, _ = measure("-c", "import torch")
    print(f"`import torch` alone peaks at {floor:.0f} MiB.\n")
    print("| File | inspect, peak | against import | torch.load, peak | against import | time, inspect / torch.load |")
    print("|---|---|---|---|---|---|")
    for size in sizes:
        with tempfile.TemporaryDirectory() as folder:
            path = os.path.join(folder, "big.ckpt")
            measure("-c", WRITE, path, str(size))
            ours, our_time = measure("-m", "lightning_devguard", "inspect", path)
            stock, stock_time = measure("-c", "import sys, torch; torch.load(sys.argv[1])", path)
        print(
            f"| {size:g} GiB | {ours:.0f} MiB | {ours / floor:.2f}x | {stock:.0f} MiB | {stock / floor:.2f}x "
            f"| {our_time / stock_time:.2f}x |"
        )


if __name__ == "__main__":
    main()
