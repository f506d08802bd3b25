"""Pins the private names in `compat/stopping.py`, by what a save inside an epoch needs from each."""

import signal

import pytest
from lightning.pytorch.plugins.environments import SLURMEnvironment

from lightning_devguard.compat import stopping
from tests.toys import make_trainer


def test_the_requeue_signal():
    assert stopping.requeue_signal(make_trainer()) is None
    assert stopping.requeue_signal(make_trainer(plugins=[SLURMEnvironment(True, signal.SIGHUP)])) == signal.SIGHUP


@pytest.mark.parametrize(("strategy", "spawned"), [("auto", False), ("ddp", False), ("ddp_spawn", True)])
def test_whether_a_main_process_waits(strategy, spawned):
    assert stopping.is_spawned(make_trainer(strategy=strategy)) == spawned


def test_a_lightning_without_the_sigterm_broadcast_needs_no_patch(monkeypatch):
    trainer = make_trainer()
    monkeypatch.delattr(type(trainer.fit_loop.epoch_loop), "_broadcast_sigterm_tensor", raising=False)
    assert not stopping.broadcasts_sigterm(trainer)


def test_a_handler_waits_for_the_end_of_a_block():
    seen = []
    previous = signal.signal(signal.SIGTERM, lambda *_: seen.append("handler"))
    try:
        with stopping.handlers_deferred():
            signal.raise_signal(signal.SIGTERM)
            seen.append("block")
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert seen == ["block", "handler"]
