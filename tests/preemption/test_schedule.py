"""When a fit saves, and what those files' checks say."""

import time
from datetime import timedelta

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch.utils.data import DataLoader, IterableDataset

from lightning_devguard import DeviceGuard
from lightning_devguard.save.schedule import Schedule
from tests.preemption.jobs import saved_steps
from tests.resume.runs import Noisy, plateau, portable, same_weights, seed
from tests.resume.stops import unbroken
from tests.toys import Classifier, X, Y, loader, make_trainer, problems

BY_STEPS = {"max_epochs": None, "max_steps": 10, "val_check_interval": 3, "check_val_every_n_epoch": None}


class Endless(IterableDataset):
    def __iter__(self):
        while True:
            yield from zip(X, Y, strict=True)


def steps_saved(arguments, *callbacks, train=None, model=None, ckpt_path=None, folder="run", **options):
    guard = DeviceGuard(folder, keep_last=-1, parity_batches=0, **arguments)
    train = loader() if train is None else train
    make_trainer(guard, *callbacks, **options).fit(model or Classifier(), train, loader(), ckpt_path=ckpt_path)
    assert not problems(guard.findings)
    return saved_steps(folder)


def test_steps_count_in_multiples_and_time_from_the_last_save():
    schedule = Schedule(1, 5, timedelta(seconds=60))
    schedule.restart(7, now=100.0)
    assert [schedule.due(*at) for at in [(9, 159.0), (10, 101.0), (11, 101.0), (8, 160.0)]] == [False, True, True, True]
    schedule.restart(11, now=160.0)
    assert [schedule.due(*at) for at in [(14, 219.0), (15, 161.0)]] == [False, True]


@pytest.mark.parametrize(
    ("arguments", "options", "steps"),
    [
        ({}, {"max_epochs": 2, "val_check_interval": 0.5}, [4, 8]),
        ({"every_n_epochs": 2}, {"max_epochs": 3}, [8, 12]),
        ({"every_n_train_steps": 3}, {"max_epochs": 2}, [3, 4, 6, 8]),
        ({"every_n_train_steps": 2}, {"max_epochs": 2}, [2, 4, 6, 8]),
        ({"every_n_train_steps": 3, "every_n_epochs": 0}, {"max_epochs": 2}, [3, 6, 8]),
        ({"every_n_train_steps": 1}, {"max_epochs": 2, "accumulate_grad_batches": 2}, [1, 2, 3, 4]),
        ({}, BY_STEPS, [3, 4, 6, 8, 9, 10]),
        ({"train_time_interval": None}, BY_STEPS, [3, 4, 6, 8, 9, 10]),
        ({"every_n_epochs": 2}, BY_STEPS, [8, 10]),
        ({"every_n_epochs": 0}, BY_STEPS, []),
        ({"every_n_epochs": 0, "train_time_interval": timedelta(microseconds=1)}, {}, [1, 2, 3, 4]),
    ],
)
def test_the_steps_that_get_a_file(arguments, options, steps):
    assert steps_saved(arguments, **options) == steps


def test_a_loader_without_a_length_is_saved_after_each_validation():
    options = {"max_epochs": None, "max_steps": 7, "val_check_interval": 3}
    assert steps_saved({}, train=DataLoader(Endless(), 8), **options) == [3, 6, 7]


def test_a_slow_step_is_followed_by_a_file(monkeypatch):
    clock, ahead = time.monotonic, []
    monkeypatch.setattr(time, "monotonic", lambda: clock() + sum(ahead))
    slow = LambdaCallback(on_train_batch_start=lambda trainer, *_: ahead.append(1801 * (trainer.global_step == 1)))
    assert steps_saved({}, slow) == [2, 4]


def test_a_resumed_run_keeps_the_multiples():
    arguments = {"every_n_train_steps": 3, "every_n_epochs": 0}
    steps_saved(arguments)
    assert steps_saved(arguments, ckpt_path=portable(0), folder="more", max_epochs=2) == [6, 8]


class TwoOptimizers(Classifier):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        for optimizer in self.optimizers():
            optimizer.zero_grad()
            self.manual_backward(super().training_step(batch, batch_idx))
            optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.SGD([parameter], 0.1) for parameter in self.parameters()]


def test_a_multiple_that_two_optimizers_pass_over_is_not_missed():
    assert steps_saved({"every_n_train_steps": 3}, model=TwoOptimizers()) == [4, 6, 8]


def test_saving_at_every_step_leaves_the_run_as_it_is():
    options = {"max_epochs": 2, "val_check_interval": 0.5}
    seed(0)
    model, guard = Noisy(schedule=plateau), DeviceGuard(every_n_train_steps=1, parity_batches=0)
    make_trainer(guard, **options).fit(model)
    assert same_weights(model, unbroken(lambda: Noisy(schedule=plateau), **options))


@pytest.mark.parametrize(("accumulate", "steps"), [(1, [3, 6, 9]), (2, [1, 3, 4, 6])])
def test_each_validation_of_a_run_by_steps_gets_a_full_check(accumulate, steps):
    guard, options = DeviceGuard(), BY_STEPS | {"max_steps": steps[-1], "accumulate_grad_batches": accumulate}
    make_trainer(guard, **options).fit(Classifier(), DataLoader(Endless(), 8), loader())
    assert [(report.step, report.verdict) for report in guard.reports] == [(step, "pass") for step in steps]
    assert all(one.metrics["parity/val_acc/live"] == one.metrics["parity/val_acc/cpu_reload"] for one in guard.reports)
    assert guard.findings == []


@pytest.mark.parametrize("sanity_steps", [0, 2])
def test_files_between_validations_are_checked_without_noise(sanity_steps, capsys):
    guard = DeviceGuard(every_n_train_steps=1)
    make_trainer(guard, max_epochs=2, num_sanity_val_steps=sanity_steps).fit(Classifier(), loader(), loader())
    assert [report.verdict for report in guard.reports][3:] == ["pass"] * 5
    assert not problems(guard.findings)
    err = capsys.readouterr().err
    assert "epoch 0: unverified" not in err, err
    assert "Note:" not in err, err


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("every_n_train_steps", 0, ValueError),
        ("every_n_train_steps", -5, ValueError),
        ("every_n_train_steps", 0.5, TypeError),
        ("every_n_train_steps", True, TypeError),
        ("every_n_train_steps", "100", TypeError),
        ("train_time_interval", 1800, TypeError),
        ("train_time_interval", "00:30:00", TypeError),
        ("train_time_interval", timedelta(0), ValueError),
        ("train_time_interval", timedelta(minutes=-1), ValueError),
    ],
)
def test_a_wrong_interval_fails_in_the_constructor(name, value, error):
    with pytest.raises(error, match=f"expected `{name}` to be .*, but got"):
        DeviceGuard(**{name: value})
