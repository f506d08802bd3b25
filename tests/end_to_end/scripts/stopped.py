"""Trains until it is stopped, while its worker hangs in a check."""

import signal
import time

from lightning_devguard import DeviceGuard
from tests.toys import Classifier, loader, make_trainer


class Slow(Classifier):
    def on_train_batch_end(self, *args):
        time.sleep(0.02)


def hang(path):
    print("hanging in the check", flush=True)
    time.sleep(600)


signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits "ignore"
make_trainer(DeviceGuard("portable", load_fn=hang), max_epochs=-1).fit(Slow(), loader(), loader())
