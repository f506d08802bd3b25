"""The fit of `benchmarks.resnet_fit` with and without the guard, and the peak device memory of each."""

import argparse
import gc
import itertools
import statistics
import time

import torch
from lightning.pytorch.callbacks import LambdaCallback

from benchmarks.gpu.job import Job
from benchmarks.gpu.table import MOST_COPIES, MOST_FIT
from benchmarks.resnet_fit import ResNet50, timed_fit
from lightning_devguard import DeviceGuard

PRECISION = "bf16-mixed"
IMAGE = 224
BATCH = 64
EPOCHS = 3
EPOCH_S = 20
SHORTEST_EPOCH_S = 3
# For building the models, the validations and saves, and the checks that the guarded fit waits for at its end.
OTHER_S = 70


def steps_per_epoch(job, sizes, precision):
    """Warm up, and choose the steps that make an epoch last `EPOCH_S`, or less if the time is short."""
    times = []
    clock = LambdaCallback(on_train_batch_end=lambda *_: times.append(time.perf_counter()))
    timed_fit(argparse.Namespace(**sizes, steps=2 if job.simulated else 40, epochs=1), precision, clock)
    # Each batch's copy from pageable memory waits for the device, so the host's clock keeps pace with it.
    step_s = statistics.median(later - earlier for earlier, later in itertools.pairwise(times))
    epoch_s = min(EPOCH_S, max(SHORTEST_EPOCH_S, (job.seconds_left() - OTHER_S) / (2 * EPOCHS)))
    return min(2 if job.simulated else 5000, max(2, round(epoch_s / step_s)))


def peak_bytes(job):
    return 0 if job.simulated else torch.cuda.max_memory_allocated()


def forget_last_fit(job):
    gc.collect()  # a model and its Trainer hold each other
    if not job.simulated:
        torch.cuda.reset_peak_memory_stats()


def main():
    job = Job()
    job.prepare()
    precision, image, batch, epochs = ("32-true", 32, 8, 1) if job.simulated else (PRECISION, IMAGE, BATCH, EPOCHS)
    sizes = {"accelerator": job.accelerator, "image": image, "batch": batch}
    arguments = argparse.Namespace(**sizes, steps=steps_per_epoch(job, sizes, precision), epochs=epochs)
    model_bytes = sum(tensor.nbytes for tensor in ResNet50().state_dict().values())
    guard = DeviceGuard()
    forget_last_fit(job)
    stock_s, _ = timed_fit(arguments, precision)
    stock_bytes = peak_bytes(job)
    forget_last_fit(job)

    def report_checks(ending, final):
        verdicts = [report.verdict for report in guard.reports]
        findings = "\n".join(map(str, guard.findings))
        met = verdicts == ["pass"] * epochs if final else None
        job.report("resnet verdicts", met, f"{' '.join(verdicts) or 'none'}{ending}", detail=findings, final=final)
        extra = peak_bytes(job) - stock_bytes
        text = f"{extra / 1e6:.0f} MB, or {extra / model_bytes:.2f} copies of the model"
        judged = (None, "only a GPU can tell") if job.simulated else (extra <= MOST_COPIES * model_bytes, text)
        job.report("resnet memory", *judged, final=final)

    def report_time(guarded_s):
        """Called before the wait for the last checks, which may outlast the deadline."""
        ratio = guarded_s / stock_s
        text = f"{ratio:.3f}x: {guarded_s:.1f} s to {stock_s:.1f} s, {epochs} x {arguments.steps} steps, {precision}"
        job.report("resnet", *((None, f"simulated {text}") if job.simulated else (ratio <= MOST_FIT, text)))
        report_checks(" so far", final=False)

    _, wait_s = timed_fit(arguments, precision, guard, on_trained=report_time)
    report_checks("" if job.simulated else f", after a wait of {wait_s:.0f} s", final=True)


if __name__ == "__main__":
    main()
