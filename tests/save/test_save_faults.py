import errno
import os
import resource
import signal
import threading

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lightning_devguard import DeviceGuard
from lightning_devguard.findings import FindingError
from lightning_devguard.save import saver as saver_module
from tests.save.savers import Gate, epochs, fail_for, fit, listing, make_saver, manifest, of_kind
from tests.toys import Classifier, loader, make_trainer, problems


def writers():
    found = [thread for thread in threading.enumerate() if thread.name == "devguard-writer"]
    assert found
    return found


@pytest.mark.parametrize(("code", "fix"), [(errno.ENOSPC, "free some space"), (errno.EACCES, "write access")])
def test_a_failed_write_is_loud_and_training_goes_on(monkeypatch, capsys, code, fix):
    fail_for(monkeypatch, 1, code)
    (finding,) = of_kind(fit(max_epochs=3), "save-failed")
    assert finding.severity == "error"
    assert f"epoch=1-step=8.ckpt could not be written: {os.strerror(code)}. The last good file is" in finding.message
    assert fix in finding.fix
    assert str(finding) in capsys.readouterr().err
    assert epochs(listing()) == [0, 2]


def test_a_failed_last_save_fails_the_fit_and_keeps_the_last_good_file(monkeypatch):
    fail_for(monkeypatch, 1, errno.EACCES)
    with pytest.raises(FindingError, match=r"last checkpoint is missing.*last good file is .*epoch=0-step=4"):
        fit(max_epochs=2, keep_last=1)
    assert listing() == ["epoch=0-step=4.ckpt"]


@pytest.mark.parametrize("room", [0, 100, 50_000, 400_300])
def test_space_that_ends_anywhere_in_the_file_gives_the_systems_own_error(room):
    saver, log = make_saver(keep_last=1)
    good = saver.save({}, manifest(0)).result()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    # The limit would also cut off a printed finding, where output is captured in a file.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("lightning_devguard.findings.echo", lambda text: None)
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            error = saver.save({"weight": torch.ones(100_000)}, manifest(1)).exception()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "File too large" in str(error)
    assert of_kind(log, "save-failed")
    assert listing() == [os.path.basename(good)]


def test_a_full_disk_fails_before_training(monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"out: No space left on device.\n  Fix: free some space"):
        fit()
    assert listing(".") == []


def test_on_a_slow_disk_the_next_save_waits_and_says_so(monkeypatch):
    gate, (saver, log) = Gate(monkeypatch), make_saver()
    monkeypatch.setattr(saver_module, "_SLOW_AFTER_S", 0)
    monkeypatch.setattr("lightning_devguard.findings.echo", lambda text: gate.opened.set())
    first = saver.save({}, manifest(0))
    assert not first.done()
    second = saver.save({}, manifest(1))
    assert first.done()
    assert "Training is waiting for" in str(*of_kind(log, "slow-disk"))
    assert epochs([second.result()]) == [1]


def open_when_the_saver_closes(gate, monkeypatch):
    close = saver_module.Saver.close
    monkeypatch.setattr(saver_module.Saver, "close", lambda self: (gate.opened.set(), close(self)))


def raise_error():
    raise ZeroDivisionError


@pytest.mark.parametrize(
    ("stop", "raised"),
    [
        (raise_error, ZeroDivisionError),
        (lambda: signal.raise_signal(signal.SIGINT), SystemExit),
    ],
    ids=["exception", "ctrl-c"],
)
def test_a_stopped_run_finishes_its_pending_write(monkeypatch, stop, raised):
    class Stopped(Classifier):
        def training_step(self, batch, batch_idx):
            if self.global_step == 5:
                assert gate.reached.acquire(timeout=60)
                stop()
            return super().training_step(batch, batch_idx)

    gate, model = Gate(monkeypatch), Stopped()
    open_when_the_saver_closes(gate, monkeypatch)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(raised):
            fit(model, max_epochs=3)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert listing() == ["epoch=0-step=4.ckpt"]
    assert torch.load("out/epoch=0-step=4.ckpt")["global_step"] == 4
    assert "save_checkpoint" not in vars(model.trainer.strategy)


def test_the_pending_write_of_a_stopped_run_keeps_its_sidecar(monkeypatch):
    gate, guard = Gate(monkeypatch), DeviceGuard("out")
    open_when_the_saver_closes(gate, monkeypatch)
    stop = LambdaCallback(on_train_epoch_start=lambda trainer, model: trainer.current_epoch and raise_error())
    with pytest.raises(ZeroDivisionError):
        make_trainer(guard, stop, max_epochs=2).fit(Classifier(), loader(), loader())
    assert listing() == [f"epoch=0-step=4.ckpt{suffix}" for suffix in ("", ".json", ".parity")]
    assert not problems(guard.findings)


def test_a_stuck_write_does_not_hang_the_exit_and_is_dropped_whole(monkeypatch):
    gate, (saver, _) = Gate(monkeypatch), make_saver()
    monkeypatch.setattr(saver_module, "_GRACE_S", 0.01)
    pending = saver.save({"weight": torch.ones(9)}, manifest())
    assert gate.reached.acquire(timeout=60)
    assert listing()
    saver.close()
    saver.close()
    assert all(thread.daemon for thread in writers())
    gate.opened.set()
    assert "was dropped, because the run was stopped" in str(pending.exception())
    assert listing() == []


def test_sigterm_ends_a_run_that_is_waiting_for_a_dead_disk(monkeypatch):
    gate = Gate(monkeypatch)
    monkeypatch.setattr(saver_module, "_SLOW_AFTER_S", 0)
    monkeypatch.setattr(saver_module, "_SIGNAL_GRACE_S", 0.01)
    monkeypatch.setattr(saver_module.Saver, "start", lambda self: None)
    trainer = make_trainer(DeviceGuard("out", parity_batches=0), max_epochs=2)

    def terminate(text):
        if "Training is waiting" in text:
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr("lightning_devguard.findings.echo", terminate)
    previous = signal.getsignal(signal.SIGTERM)
    try:
        with pytest.raises(SIGTERMException):
            trainer.fit(Classifier(), loader(), loader())
        assert gate.reached.acquire(timeout=60)
        assert listing()
        stuck = writers()
    finally:
        signal.signal(signal.SIGTERM, previous)
        gate.opened.set()
    for thread in stuck:
        thread.join()
    assert listing() == []
