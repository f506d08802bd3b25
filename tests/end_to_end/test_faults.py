"""A worker that crashes or hangs, and a run that is stopped: training is not harmed, and nothing stays behind."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from lightning.pytorch.callbacks import LambdaCallback

from lightning_devguard import DeviceGuard, latest_checkpoint
from lightning_devguard.files.integrity import require_intact
from tests.end_to_end.processes import SCRIPTS, is_gone, run_python, wait_until
from tests.toys import Classifier, loader, make_trainer


def test_a_crash_and_a_hang_are_unverified_and_the_next_check_works():
    def load(path):
        if "epoch=0" in path:
            os.kill(os.getpid(), signal.SIGKILL)
        if "epoch=1" in path:
            time.sleep(600)
        return Classifier.load_from_checkpoint(path)

    def wait_for_the_last_check(trainer, model):
        """A timeout makes the queue skip to its newest file, so each check must end before the next save."""
        wait_until(
            lambda: guard.on_train_batch_start(trainer, model, None, 0) or len(guard.reports) == model.current_epoch
        )

    make_trainer(DeviceGuard("first")).fit(Classifier(), loader(), loader())  # the server outlives a fit
    before = set(psutil.Process().children(recursive=True))
    guard = DeviceGuard(load_fn=load, timeout_s=4)
    trainer = make_trainer(guard, LambdaCallback(on_train_epoch_start=wait_for_the_last_check), max_epochs=3)
    trainer.fit(Classifier(), loader(), loader())
    assert [report.verdict for report in guard.reports] == ["unverified", "unverified", "pass"]
    assert "killed by signal 9" in str(guard.reports[0])
    assert "timed out after 4 s" in str(guard.reports[1])
    assert trainer.global_step == 12
    assert set(psutil.Process().children(recursive=True)) <= before


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda stop: stop.name)
def test_a_stopped_run_leaves_whole_files_and_no_process(stop):
    def may_be_stopped():
        assert not run.done(), run.result()
        return Path("may be stopped").exists()

    with ThreadPoolExecutor() as thread:
        run = thread.submit(run_python, SCRIPTS / "stopped.py", may_fail=True)
        wait_until(may_be_stopped)
        process = psutil.Process(int(Path("pid").read_text()))
        children = process.children(recursive=True)
        process.send_signal(stop)
        try:
            wait_until(lambda: is_gone(process), 120)
        except AssertionError:
            process.kill()  # the thread would go on waiting for it
            raise
        assert children
        wait_until(lambda: all(is_gone(child) for child in children), 60)
    assert not list(Path("tmp").glob("devguard*"))
    for path in Path("portable").glob("*.ckpt"):
        require_intact(str(path))
    assert latest_checkpoint("portable") is not None
    if stop != signal.SIGKILL:
        assert not list(Path("portable").glob(".*"))
