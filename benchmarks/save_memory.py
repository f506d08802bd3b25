"""The host memory that saving adds to the trainer, in copies of the checkpoint, over many epochs and at two sizes.

    python -m benchmarks.save_memory

Each row is a forked process, less the same fit with no saving. Linux only.
"""

import argparse
import ctypes
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint

from benchmarks.saving import Stack, fit
from lightning_devguard import DeviceGuard

M_MMAP_THRESHOLD = -3
WAYS = {
    "no saving": lambda folder: [],
    "DeviceGuard": lambda folder: [DeviceGuard(folder, parity_batches=0)],
    "ModelCheckpoint": lambda folder: [ModelCheckpoint(folder)],
}


class Resident(Callback):
    def __init__(self):
        self.samples = []

    def on_train_batch_end(self, *_):
        self.samples.append(psutil.Process().memory_info().rss)


def measure(way, parameters, epochs):
    """Bytes at the third epoch, at the last and at the peak; the file's size; seconds an epoch."""
    with tempfile.TemporaryDirectory() as folder:
        resident, model, started = Resident(), Stack(parameters, width=512), time.perf_counter()
        fit(model, [resident, *WAYS[way](folder)], epochs)
        seconds = (time.perf_counter() - started) / epochs
        size = max((file.stat().st_size for file in Path(folder).glob("*.ckpt")), default=0)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return (resident.samples[2], resident.samples[-1], peak), size, seconds


def in_child(*arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(measure, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--millions", type=float, default=2.6, help="of parameters in the smaller model")
    parser.add_argument("--epochs", type=int, default=100, help="for the smaller model; the larger gets a tenth")
    arguments = parser.parse_args()
    # Freed tensors then go back to the system at once, so resident memory shows what is held.
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**17)
    measure("DeviceGuard", 0, 3)
    print(f"{'':16} {'file MB':>8} {'epochs':>7} {'epoch 3':>8} {'last':>6} {'peak':>6} {'s/epoch':>8}")
    for scale in (1, 10):
        setting = scale * arguments.millions * 1e6, max(3, arguments.epochs // scale)
        baseline, _, _ = in_child("no saving", *setting)
        for way in ("DeviceGuard", "ModelCheckpoint"):
            used, size, seconds = in_child(way, *setting)
            early, last, peak = ((ours - base) / size for ours, base in zip(used, baseline, strict=True))
            print(f"{way:16} {size / 1e6:8.0f} {setting[1]:7} {early:8.2f} {last:6.2f} {peak:6.2f} {seconds:8.2f}")


if __name__ == "__main__":
    main()
