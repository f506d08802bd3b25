"""Flip one bit of tensor data in the newest portable checkpoint, 200 times, and see who notices."""

import contextlib
import io
import logging
import random
import tempfile
from collections import Counter

import torch

from lightning_devguard import DeviceGuard, latest_checkpoint, load_model
from lightning_devguard.files.manifest import CheckpointError
from tests.data.gpu.digits_model import DigitsModel, make_loaders
from tests.files.samples import flip, tensor_bytes
from tests.toys import make_trainer

TRIALS = 200


def raises(kind, action, *arguments):
    try:
        action(*arguments)
    except kind:
        return True
    return False


def resume(path):
    make_trainer(DeviceGuard(every_n_epochs=0), max_epochs=2).fit(DigitsModel(), make_loaders()[0], ckpt_path=path)


def falls_back(folder, damaged):
    with contextlib.redirect_stderr(io.StringIO()) as said:
        chosen = latest_checkpoint(folder)
    return chosen not in (None, damaged) and damaged in said.getvalue()


def main():
    logging.disable(logging.INFO)
    chance, noticed = random.Random(0), Counter()
    with tempfile.TemporaryDirectory() as folder:
        with contextlib.redirect_stderr(io.StringIO()):
            make_trainer(DeviceGuard(folder, parity_batches=0), max_epochs=2).fit(DigitsModel(), make_loaders()[0])
        newest = latest_checkpoint(folder)
        for offset in chance.sample(tensor_bytes(newest), TRIALS):
            bit = chance.randrange(8)
            flip(newest, offset, bit)
            noticed["torch.load raises"] += raises(Exception, torch.load, newest)
            noticed["load_model raises"] += raises(CheckpointError, load_model, DigitsModel, newest)
            with contextlib.redirect_stderr(io.StringIO()):
                noticed["fit(ckpt_path=...) with the guard raises"] += raises(CheckpointError, resume, newest)
            noticed["latest_checkpoint falls back and says so"] += falls_back(folder, newest)
            flip(newest, offset, bit)
        refused = raises(CheckpointError, load_model, DigitsModel, newest) or raises(CheckpointError, resume, newest)
        control = latest_checkpoint(folder) == newest and not refused
    print(f"| Of {TRIALS} single flipped bits | Noticed |\n|---|---|")
    for who, count in noticed.items():
        print(f"| {who} | {count} |")
    print(f"\nThe undamaged file is accepted: {control}")


if __name__ == "__main__":
    main()
