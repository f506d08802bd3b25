"""Pins the private names in `compat/stopping.py`, by what a save inside an epoch needs from each."""

import contextlib
import signal

import pytest
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.plugins.environments import SLURMEnvironment

from lightning_devguard.compat import stopping
from tests.toys import Classifier, loader, make_trainer


def test_each_action_has_its_place_among_the_hooks():
    events = []

    def note(name):
        return lambda *_: events.append(name)

    hooks = ("on_train_epoch_start", "on_validation_batch_end", "on_validation_end", "on_train_end")
    callback = LambdaCallback(**{hook: note(hook) for hook in hooks})
    trainer = make_trainer(callback, limit_train_batches=1, limit_val_batches=1, num_sanity_val_steps=0)
    expected = [
        "after_signal_handlers_are_set",
        "on_train_epoch_start",
        "before_first_batches",
        "on_validation_batch_end",
        "after_each_validation_batch",
        "before_each_loader_end",
        "on_validation_end",
        "after_each_batch",
        "on_train_end",
        "after_training",
    ]
    with contextlib.ExitStack() as patches:
        for name in set(expected) - set(hooks):
            patches.enter_context(getattr(stopping, name)(trainer, note(name)))
        trainer.fit(Classifier(), loader(), loader())
    assert events == expected


def test_what_is_known_after_each_batch():
    trainer, seen = make_trainer(accumulate_grad_batches=3), []
    with stopping.after_each_batch(
        trainer, lambda: seen.append((stopping.is_accumulating(trainer), stopping.epoch_is_ending(trainer)))
    ):
        trainer.fit(Classifier(), loader())
    assert seen == [(True, False), (True, False), (False, False), (False, True)]
    assert stopping.optimizer_wrappers(trainer)[0].optimizer is trainer.optimizers[0]


def test_the_modes_that_a_validation_will_put_back():
    seen = []
    note = LambdaCallback(on_validation_batch_start=lambda one, *_: seen.append(stopping.modes_before_validation(one)))
    make_trainer(note, num_sanity_val_steps=0).fit(Classifier(), loader(), loader())
    assert seen[0] == {"": True, "head": True}


def test_the_requeue_signal():
    assert stopping.requeue_signal(make_trainer()) is None
    assert stopping.requeue_signal(make_trainer(plugins=[SLURMEnvironment(True, signal.SIGHUP)])) == signal.SIGHUP


@pytest.mark.parametrize(("strategy", "spawned"), [("auto", False), ("ddp", False), ("ddp_spawn", True)])
def test_whether_a_main_process_waits(strategy, spawned):
    assert stopping.is_spawned(make_trainer(strategy=strategy)) == spawned


def test_a_lightning_without_the_sigterm_broadcast_needs_no_patch(monkeypatch):
    trainer = make_trainer()
    monkeypatch.delattr(type(trainer.fit_loop.epoch_loop), "_broadcast_sigterm_tensor", raising=False)
    with stopping.without_sigterm_broadcast(trainer):
        assert "_broadcast_sigterm_tensor" not in vars(trainer.fit_loop.epoch_loop)
