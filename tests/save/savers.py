"""What the tests of the writing side share."""

import os
import threading
from pathlib import Path

from lightning_devguard import DeviceGuard
from lightning_devguard.files.manifest import Manifest
from lightning_devguard.findings import FindingLog
from lightning_devguard.save import saver
from tests.toys import Classifier, loader, make_trainer


def fit(model=None, *callbacks, dirpath="out", keep_last=2, ckpt_path=None, **options):
    guard = DeviceGuard(dirpath, keep_last=keep_last, parity_batches=0)
    make_trainer(guard, *callbacks, **options).fit(model or Classifier(), loader(), loader(), ckpt_path=ckpt_path)
    return guard


def manifest(epoch=0):
    return Manifest("run", epoch, epoch, 4 * (epoch + 1), "Classifier", "cpu", "32-true", 1, {})


def make_saver(dirpath="out", keep_last=2):
    log = FindingLog()
    return saver.Saver(make_trainer(), dirpath, keep_last, log), log


def listing(folder="out"):
    return sorted(os.listdir(folder))


def epochs(paths):
    return [int(Path(path).name.split("-")[0].removeprefix("epoch=")) for path in paths]


def of_kind(source, kind):
    return [finding for finding in source.findings if finding.kind == kind]


def fail_for(monkeypatch, epoch, code):
    replace = os.replace

    def failing(source, target):
        if f"/epoch={epoch}-" in str(target):
            raise OSError(code, os.strerror(code))
        replace(source, target)

    monkeypatch.setattr(os, "replace", failing)


class Gate:
    """Stops every write of a checkpoint until it is opened."""

    def __init__(self, monkeypatch):
        self.reached, self.opened = threading.Semaphore(0), threading.Event()
        write = saver.write_archive

        def gated(*args, **kwargs):
            self.reached.release()
            assert self.opened.wait(60)
            write(*args, **kwargs)

        monkeypatch.setattr(saver, "write_archive", gated)
