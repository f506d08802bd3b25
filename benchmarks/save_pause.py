"""How long the training loop stands still for each save, beside the stock ways of saving.

    python -m benchmarks.save_pause
    python -m benchmarks.save_pause --accelerator cuda --millions 336

The pause runs from the end of an epoch's last batch to the start of the next epoch. Each epoch waits, untimed, until
the previous file is on disk, as an epoch of ordinary length would. With `--validate` the pause holds a validation of
one batch, and so all that the guard records for its check.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO

from benchmarks.saving import Stack, fit
from lightning_devguard import DeviceGuard


class Stopwatch(Callback):
    def __init__(self, folder, written):
        self.folder, self.written = Path(folder), written
        self.pauses, self.extra_device_bytes = [], 0

    def on_train_batch_end(self, trainer, module, *_):
        if module.on_gpu:
            torch.cuda.synchronize()
            torch.cuda.reset_peak_memory_stats()
            self.allocated = torch.cuda.memory_allocated()
        self.stopped = time.perf_counter()

    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch:
            if module.on_gpu:
                torch.cuda.synchronize()
                extra = torch.cuda.max_memory_allocated() - self.allocated
                self.extra_device_bytes = max(self.extra_device_bytes, extra)
            self.pauses.append(time.perf_counter() - self.stopped)
            while self.written and not any(self.folder.glob(self.written.format(trainer.current_epoch - 1))):
                time.sleep(0.05)
        # Time to prune and, before the first epoch, to prepare a buffer.
        time.sleep(1 if trainer.current_epoch else 5)


class Validated(Stack):
    def validation_step(self, batch):
        self.log("loss", self.layers(batch).square().mean())

    val_dataloader = Stack.train_dataloader


def state_of(trainer):
    return {"model": trainer.lightning_module.state_dict(), "optimizer": trainer.optimizers[0].state_dict()["state"]}


class BareCopy(Callback):
    """The floor: the same tensors copied into reused host memory, pinned on a GPU, and never written."""

    buffers = None

    def on_train_epoch_end(self, trainer, module):
        state = state_of(trainer)
        tensors = [*state["model"].values(), *(t for each in state["optimizer"].values() for t in each.values())]
        self.buffers = self.buffers or [torch.empty(t.shape, dtype=t.dtype, pin_memory=module.on_gpu) for t in tensors]
        for buffer, tensor in zip(self.buffers, tensors, strict=True):
            buffer.copy_(tensor, non_blocking=True)


class DistributedAsyncSave(Callback):
    def __init__(self, folder):
        self.folder = folder

    def on_train_epoch_end(self, trainer, module):
        target = f"{self.folder}/{trainer.current_epoch}"
        self.pending = dcp.async_save(state_of(trainer), checkpoint_id=target, no_dist=True)

    def on_train_end(self, trainer, module):
        self.pending.result()


def ways(folder):
    """Each way's callback, its plugins, and the file that shows an epoch to be written."""
    file = "epoch={}-*.ckpt"
    return {
        "DeviceGuard": (DeviceGuard(folder), [], file),
        "parity_batches=0": (DeviceGuard(folder, parity_batches=0), [], file),
        "ModelCheckpoint": (ModelCheckpoint(folder), [], file),
        "AsyncCheckpointIO": (ModelCheckpoint(folder, save_top_k=-1), [AsyncCheckpointIO()], file),
        "dcp.async_save": (DistributedAsyncSave(folder), [], "{}/.metadata"),
        "bare copy": (BareCopy(), [], None),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--accelerator", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--millions", type=float, default=26, help="of parameters")
    parser.add_argument("--width", type=int, default=1024, help="of each square layer")
    parser.add_argument("--saves", type=int, default=9, help="timed, after the first")
    parser.add_argument("--validate", action="store_true", help="validate one batch inside each pause")
    arguments = parser.parse_args()
    on_gpu = arguments.accelerator == "cuda"
    if on_gpu and not torch.cuda.is_available():
        parser.error("this machine has no CUDA device")
    torch.set_num_threads(1)
    print(f"{torch.cuda.get_device_name() if on_gpu else 'CPU'}, {arguments.millions:g}M parameters with Adam")
    print(f"{'':18} {'first (s)':>10} {'median (s)':>11} {'x guard':>8} {'extra GPU MB':>13}")
    medians = {}
    for name in ways("."):
        with tempfile.TemporaryDirectory() as folder:
            callback, plugins, written = ways(folder)[name]
            watch = Stopwatch(folder, written)
            model = (Validated if arguments.validate else Stack)(arguments.millions * 1e6, arguments.width)
            fit(model, [watch, callback], arguments.saves + 2, arguments.accelerator, plugins=plugins)
        medians[name] = statistics.median(watch.pauses[1:])
        extra = f"{watch.extra_device_bytes / 1e6:.0f}" if on_gpu else "not measured"
        ratio = medians[name] / medians["DeviceGuard"]
        print(f"{name:18} {watch.pauses[0]:10.3f} {medians[name]:11.3f} {ratio:8.2f} {extra:>13}", flush=True)


if __name__ == "__main__":
    main()
