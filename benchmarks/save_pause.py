"""What the default guard costs the training thread per epoch, beside the stock ways of saving.

    python -m benchmarks.save_pause
    python -m benchmarks.save_pause --models large tensors-1k logits
    python -m benchmarks.save_pause --models large --accelerator cuda --millions 336

The pause runs from an epoch's last training step to the next epoch's first, and holds a validation of one batch. Each
epoch then waits, untimed, until the file is written and checked, as an epoch of ordinary length would. Each row is a
process of its own on one thread, and a model's rows take turns epoch by epoch, so that a machine whose speed varies
slows them alike. "Bare" is the row without saving, and extra memory is the trainer's peak less that
row's, without the guard's worker. Every callback has its default arguments, but for its folder and where the row says
"monitor". The monitored value improves in every epoch, so each epoch saves. Linux only.

Some virtual machines hand free memory back to their host, and are slow to get it again. A save that allocates memory
then takes up to twice as long, depending on which row ran just before it. `--warm-memory` takes that effect away.
"""

import argparse
import contextlib
import multiprocessing
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO

from benchmarks.saving import LargeTensors, Logits, ManyTensors, TokenLoop, Volume, fit
from lightning_devguard import DeviceGuard

BARE = "no saving"
COPY = "bare copy"
STOCK = "ModelCheckpoint"
ASYNC = "AsyncCheckpointIO"
GUARD = "DeviceGuard"
BOTH = "both"
STOCK_BEST = "ModelCheckpoint, monitor"
GUARD_BEST = "DeviceGuard, monitor"
QUIET_S = 0.25
LONGEST_WAIT_S = 600
WARM_BYTES = 2 << 30


@dataclass(frozen=True)
class Target:
    """The pause of `way` is at most `most` times that of `against`."""

    way: str
    against: str
    most: float


MODELS = {
    "large": (
        lambda options: LargeTensors(max(1, round(options.millions * 1e6 / 2**20))),
        [
            Target(GUARD_BEST, STOCK_BEST, 1 / 10),
            Target(BOTH, STOCK, 1.1),
            Target(GUARD, STOCK, 1 / 10),
            Target(GUARD, ASYNC, 1 / 1.5),
        ],
    ),
    "tensors-1k": (lambda _: ManyTensors(1), [Target(GUARD, STOCK, 1 / 2)]),
    "tensors-5k": (lambda _: ManyTensors(5), [Target(GUARD, STOCK, 1 / 2)]),
    "tensors-20k": (lambda _: ManyTensors(20), [Target(GUARD, STOCK, 1 / 2)]),
    "logits": (lambda _: Logits(), [Target(GUARD, BARE, 1.5)]),
    "volume": (lambda _: Volume(200), [Target(GUARD, BARE, 2)]),
    "volume-10x": (lambda _: Volume(431), [Target(GUARD, BARE, 2)]),
    "gru": (lambda _: TokenLoop(), [Target(GUARD, BARE, 1.5)]),
}


@dataclass(frozen=True)
class Row:
    first_s: float
    median_s: float
    parameters: int
    peak_bytes: int
    extra_device_bytes: int
    verdict: str


def activity():
    """The CPU seconds of this process and its children so far, and whether a child is ready to run."""
    seconds, running = time.process_time() - time.thread_time(), False
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            seconds += sum(child.cpu_times()[:2])
            running |= child.status() in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)
    return seconds, running


def wait_for_background(folder, expected):
    """Return once a file matches `expected`, none is half written, and other threads and processes are idle."""
    deadline = time.monotonic() + LONGEST_WAIT_S
    while time.monotonic() < deadline:
        written = (not expected or any(folder.glob(expected))) and not any(folder.glob(".*.tmp"))
        before, _ = activity()
        time.sleep(QUIET_S)
        after, running = activity()
        if written and not running and after - before < 0.005:
            return
    raise TimeoutError(f"the work in the background did not end within {LONGEST_WAIT_S} s")


def warm_memory(*_):
    """Fill some memory and free it. Another process does so, since this one's peak memory is measured."""
    subprocess.run([sys.executable, "-c", f"b'x' * {WARM_BYTES}"], check=True)


class Stopwatch(Callback):
    """Goes before the other callbacks, and `stop` after them, so that all their hooks count."""

    def __init__(self, folder, saves, turn, on_pause):
        self.folder = Path(folder)
        self.saves = saves
        self.turn = turn
        self.on_pause = on_pause
        self.pauses = []
        self.extra_device_bytes = 0

    def on_train_batch_end(self, trainer, module, *_):
        if module.on_gpu:
            torch.cuda.synchronize()
            torch.cuda.reset_peak_memory_stats()
            self.allocated = torch.cuda.memory_allocated()
        self.started = time.perf_counter()

    def stop(self, trainer, module, *_):
        if epoch := trainer.current_epoch:
            if module.on_gpu:
                torch.cuda.synchronize()
                extra = torch.cuda.max_memory_allocated() - self.allocated
                self.extra_device_bytes = max(self.extra_device_bytes, extra)
            self.pauses.append(time.perf_counter() - self.started)
            self.on_pause(self.pauses, self.extra_device_bytes)
        wait_for_background(self.folder, f"epoch={epoch - 1}-*.ckpt" if epoch and self.saves else None)
        self.turn.release()
        time.sleep(0.01)
        self.turn.acquire()


class BareCopy(Callback):
    """The floor: the same tensors copied into reused host memory, pinned on a GPU, and never written."""

    buffers = None

    def on_train_epoch_end(self, trainer, module):
        moments = trainer.optimizers[0].state_dict()["state"].values()
        tensors = [*module.state_dict().values(), *(t for each in moments for t in each.values())]
        self.buffers = self.buffers or [torch.empty(t.shape, dtype=t.dtype, pin_memory=module.on_gpu) for t in tensors]
        for buffer, tensor in zip(self.buffers, tensors, strict=True):
            buffer.copy_(tensor, non_blocking=True)


def savers(way, folder, options):
    """The row's callbacks. The last of them to finish its file writes into `folder` itself."""
    checking = {} if options.parity_batches is None else {"parity_batches": options.parity_batches}
    best = {"monitor": "progress", "mode": "max"}
    return {
        BARE: lambda: [Callback()],
        COPY: lambda: [BareCopy()],
        STOCK: lambda: [ModelCheckpoint(folder)],
        ASYNC: lambda: [ModelCheckpoint(folder, save_top_k=-1)],  # it would delete on the training thread
        GUARD: lambda: [DeviceGuard(folder, **checking)],
        BOTH: lambda: [DeviceGuard(folder, **checking), ModelCheckpoint(f"{folder}/stock")],
        STOCK_BEST: lambda: [ModelCheckpoint(folder, **best)],
        GUARD_BEST: lambda: [DeviceGuard(folder, **best, **checking)],
    }[way]()


def measure(name, way, options, turn, on_pause=lambda pauses, extra_device_bytes: None):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = MODELS[name][0](options)
    with tempfile.TemporaryDirectory() as folder:
        saving = savers(way, folder, options)
        watch = Stopwatch(folder, saves=way not in (BARE, COPY), turn=turn, on_pause=on_pause)
        callbacks = [watch, *saving, LambdaCallback(on_train_batch_start=watch.stop)]
        if options.warm_memory:
            callbacks.insert(0, LambdaCallback(on_train_batch_end=warm_memory))
        plugins = [AsyncCheckpointIO()] if way == ASYNC else []
        with open(f"{folder}/output", "w") as output, contextlib.redirect_stderr(output), turn:
            fit(model, callbacks, options.epochs + 2, options.accelerator, plugins=plugins, num_sanity_val_steps=0)
    reports = getattr(saving[0], "reports", [])
    return Row(
        first_s=watch.pauses[0],
        median_s=statistics.median(watch.pauses[1:]),
        parameters=len(list(model.parameters())),
        peak_bytes=resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
        extra_device_bytes=watch.extra_device_bytes,
        verdict=reports[-1].verdict if reports else "none",
    )


def side_by_side(name, options):
    compared = (way for target in MODELS[name][1] for way in (target.against, target.way))
    ways = list(dict.fromkeys([BARE, COPY, *compared]))
    context = multiprocessing.get_context("spawn" if options.accelerator == "cuda" else "fork")
    with context.Manager() as manager, ProcessPoolExecutor(len(ways), context) as pool:
        turn = manager.Lock()
        futures = {way: pool.submit(measure, name, way, options, turn) for way in ways}
        return {way: future.result() for way, future in futures.items()}


def against_targets(name, rows):
    for target in MODELS[name][1]:
        row = rows[target.way]
        ratio = row.median_s / rows[target.against].median_s
        outcome = "met" if ratio <= target.most else "MISSED"
        figures = f"{ratio:.3f}, at most {target.most:.3g}: {outcome}"
        yield f"({target.way}) / ({target.against}) = {figures}; verdict {row.verdict}"
    if name.startswith("tensors"):
        yield f"{rows[GUARD].median_s / rows[GUARD].parameters * 1e6:.0f} us per parameter tensor"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--accelerator", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--millions", type=float, default=26, help="of parameters in the large model")
    parser.add_argument("--epochs", type=int, default=9, help="timed, after the first")
    parser.add_argument("--parity-batches", type=int, help="for the guard, in place of its default")
    parser.add_argument("--warm-memory", action="store_true", help="fill and free 2 GB just before each pause")
    options = parser.parse_args()
    on_gpu = options.accelerator == "cuda"
    if on_gpu and not torch.cuda.is_available():
        parser.error("this machine has no CUDA device")
    print(f"{torch.cuda.get_device_name() if on_gpu else 'CPU'}, torch {torch.__version__}")
    heads = ["first (s)", "median (s)", "x bare", "x guard", "extra MB", *["GPU MB"] * on_gpu]
    print(f"{'':37}", *(f"{head:>10}" for head in heads), flush=True)
    for name in options.models:
        rows = side_by_side(name, options)
        for way, row in rows.items():
            cells = [f"{seconds:10.3f}" for seconds in (row.first_s, row.median_s)]
            cells += [f"{row.median_s / rows[other].median_s:10.2f}" for other in (BARE, GUARD)]
            cells += [f"{(row.peak_bytes - rows[BARE].peak_bytes) / 1e6:10.0f}"]
            cells += [f"{(row.extra_device_bytes - rows[BARE].extra_device_bytes) / 1e6:10.0f}"] * on_gpu
            print(f"{name:12} {way:24}", *cells)
        for line in against_targets(name, rows):
            print(f"{'':12} {line}", flush=True)


if __name__ == "__main__":
    main()
