"""The pause of `benchmarks.save_pause` at 336M parameters, and the device memory that the guard takes in it."""

import argparse
import gc
import statistics
import threading

from benchmarks.gpu.job import Job
from benchmarks.gpu.table import MOST_EXTRA_MB, MOST_PAUSE
from benchmarks.save_pause import COPY, GUARD, measure

MILLIONS = 336
TIMED_SAVES = 2


def main():
    job = Job()
    job.prepare()
    millions, epochs = (2, 1) if job.simulated else (MILLIONS, TIMED_SAVES)
    options = argparse.Namespace(
        millions=millions, epochs=epochs, accelerator=job.accelerator, parity_batches=None, warm_memory=False
    )
    copy = measure("large", COPY, options, threading.Lock())
    gc.collect()  # the first model and its Trainer hold each other

    def report(pause_s, extra_bytes, ending, met=None):
        ratio = pause_s / copy.median_s
        extra_mb = (extra_bytes - copy.extra_device_bytes) / 1e6
        text = f"{ratio:.2f}x: {pause_s:.3f} s to {copy.median_s:.3f} s at {millions}M, {ending}"
        if job.simulated:
            job.report("pause", None if met else met, f"simulated {text}", final=met is not None)
            job.report("pause memory", None, "only a GPU can tell")
        else:
            job.report("pause", met and ratio <= MOST_PAUSE, text, final=met is not None)
            job.report("pause memory", extra_mb <= MOST_EXTRA_MB, f"{extra_mb:.0f} MB")

    def so_far(pauses, extra_bytes):
        """Each epoch waits for the write and the check of 4 GB, so a slow disk may leave time for only some."""
        later = pauses[1:]
        report(
            statistics.median(later or pauses),
            extra_bytes,
            f"{len(later)} of {epochs} saves" if later else "first save",
        )

    guard = measure("large", GUARD, options, threading.Lock(), on_pause=so_far)
    ending = f"first {guard.first_s:.2f} s, {guard.verdict}"
    report(guard.median_s, guard.extra_device_bytes, ending, met=guard.verdict == "pass")


if __name__ == "__main__":
    main()
