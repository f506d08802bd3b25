"""SIGKILL at a random moment inside a save, for the guard and for stock Lightning.

    python -m benchmarks.kills

Each run is forked from this warm process and is killed in its third save or later, so pruning is under way. Kills that
land between saves are not counted. Runs share a folder, so each meets the leftovers of the one before. Linux only.
"""

import argparse
import ctypes
import functools
import multiprocessing
import os
import random
import signal
import tempfile
import time
import zipfile
from dataclasses import dataclass
from pathlib import Path

import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from benchmarks.saving import Stack, fit
from lightning_devguard import DeviceGuard
from lightning_devguard.save.saver import Saver


class Progress(ctypes.Structure):
    """What a run tells its parent through shared memory."""

    _fields_ = (
        ("saves", ctypes.c_int),
        ("inside", ctypes.c_bool),
        ("files_before", ctypes.c_int),
        ("seconds", ctypes.c_double),
    )


@dataclass
class Tally:
    kills: int = 0
    damaged: int = 0
    fewer: int = 0
    nothing: int = 0
    left: int = 0
    never_cleared: int = 0


def train(make_callback, folder, scratch, progress, epochs=-1):
    def watched(save):
        @functools.wraps(save)
        def run(*arguments):
            progress.files_before = len(list(folder.glob("*.ckpt")))
            started = time.perf_counter()
            progress.inside = True
            save(*arguments)
            progress.inside = False
            progress.seconds = time.perf_counter() - started
            progress.saves += 1

        return run

    Saver._write = watched(Saver._write)
    ModelCheckpoint.on_train_epoch_end = watched(ModelCheckpoint.on_train_epoch_end)
    tempfile.tempdir = str(scratch)
    fit(Stack(0, width=512), [make_callback(folder)], epochs)


def is_good(path):
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None and "state_dict" in torch.load(path)
    except (zipfile.BadZipFile, RuntimeError, EOFError, OSError):
        return False


def run(make_callback, folder, scratch, epochs=-1):
    context = multiprocessing.get_context("fork")
    progress = context.RawValue(Progress)
    process = context.Process(target=train, args=(make_callback, folder, scratch, progress, epochs))
    process.start()
    return process, progress


def tally(make_callback, folder, scratch, kills):
    def leftovers():
        return {path for place in (folder, scratch) for path in place.iterdir() if path.suffix != ".ckpt"}

    result, chance = Tally(), random.Random(0)
    while result.kills < kills:
        before = leftovers()
        process, progress = run(make_callback, folder, scratch)
        while not (progress.saves >= 2 and progress.inside):
            if not process.is_alive():
                raise SystemExit("A run ended before it was killed.")
            time.sleep(0.0005)
        time.sleep(chance.uniform(0, progress.seconds))
        os.kill(process.pid, signal.SIGKILL)
        process.join()
        files = list(folder.glob("*.ckpt"))
        if progress.inside:
            good = sum(map(is_good, files))
            result.kills += 1
            result.damaged += good < len(files)
            result.fewer += good < progress.files_before
            result.nothing += good == 0
            result.left += bool(leftovers() - before)
        for file in files:
            file.unlink()
        # Only their names matter from here on, and they may be filling memory.
        for path in leftovers():
            os.truncate(path, 0)
    run(make_callback, folder, scratch, epochs=1)[0].join()
    result.never_cleared = len(leftovers())
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--other-filesystem", default="/dev/shm", help="a folder on another filesystem than TMPDIR")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    guard = functools.partial(DeviceGuard, parity_batches=0, keep_last=1)
    fixed = functools.partial(ModelCheckpoint, filename="model", enable_version_counter=False)
    with tempfile.TemporaryDirectory() as folder:
        fit(Stack(0, width=512), [guard(folder), ModelCheckpoint(folder)], 1)
    columns = ("kills", "damaged", "fewer good", "none good", "left a file", "never cleared")
    print(f"{'':46}", *(f"{column:>13}" for column in columns))
    for name, make_callback, elsewhere in (
        ("DeviceGuard(keep_last=1), TMPDIR elsewhere", guard, arguments.other_filesystem),
        ("ModelCheckpoint, defaults", ModelCheckpoint, None),
        ("ModelCheckpoint, one name, TMPDIR elsewhere", fixed, arguments.other_filesystem),
    ):
        with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory(dir=elsewhere) as scratch:
            result = tally(make_callback, Path(folder), Path(scratch), arguments.kills)
        print(f"{name:46}", *(f"{count:13}" for count in vars(result).values()), flush=True)


if __name__ == "__main__":
    main()
