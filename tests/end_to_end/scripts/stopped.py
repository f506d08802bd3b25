"""Trains until it is stopped, while its worker hangs in a check."""

import os
import signal
import time
from pathlib import Path

from lightning_devguard import DeviceGuard
from tests.end_to_end.processes import wait_until
from tests.toys import Classifier, loader, make_trainer


def worker_hangs():
    return any("hanging in the check" in log.read_text() for log in Path("tmp").glob("devguard-*/*/worker.log"))


class Slow(Classifier):
    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            wait_until(worker_hangs)
        if self.current_epoch == 5:  # by now other files wait for their check
            Path("may be stopped").touch()

    def on_train_batch_end(self, *args):
        time.sleep(0.02)


def hang(path):
    print("hanging in the check", flush=True)
    time.sleep(600)


Path("pid").write_text(str(os.getpid()))
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits "ignore"
make_trainer(DeviceGuard("portable", load_fn=hang), max_epochs=-1).fit(Slow(), loader(), loader())
