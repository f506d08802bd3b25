"""Whatever habits a job has, the guard leaves it alone, and its resume is exact or has a warning.

HABIT_SEEDS=0:400 tries more mixtures, and HABIT_SEEDS=17 repeats one.
"""

import copy
import os
import random
import signal
import sys
from dataclasses import dataclass

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch.utils.data import DataLoader, dataloader

from lightning_devguard import DeviceGuard, latest_checkpoint
from tests.resume import habits
from tests.resume.habits import RARE, TRACE, Data, Exporting, Model, Nudging, Recipe
from tests.resume.runs import noise, seed
from tests.resume.stops import Kill
from tests.toys import Classifier, loader, make_trainer, problems

pytestmark = pytest.mark.filterwarnings("ignore")


def chosen_seeds():
    first, _, end = os.environ.get("HABIT_SEEDS", "").partition(":")
    return range(int(first or 0), int(end or int(first) + 1)) if first or end else range(2 * len(habits.LOADERS))


@dataclass(frozen=True)
class Outcome:
    weights: list
    batches: list
    calls: dict
    status: object
    next_draw: float


def run(recipe, guard=None, *, stop=None, ckpt_path=None):
    TRACE["batches"].clear()
    TRACE["calls"].clear()
    seed(0)
    model, status = Model(recipe.habits), None
    callbacks = [Nudging()] * ("stateful callback" in recipe.habits) + [guard] * bool(guard) + [Kill(stop)] * bool(stop)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    saves = "ModelCheckpoint" in recipe.habits
    trainer = Exporting(
        max_epochs=habits.EPOCHS, callbacks=callbacks, enable_checkpointing=saves, **quiet, **recipe.options
    )
    previous = signal.signal(signal.SIGTERM, recipe.handler)
    try:
        trainer.fit(model, Data(recipe), ckpt_path=ckpt_path)
    except SystemExit as exit_:
        status = (type(exit_), exit_.code)
    finally:
        signal.signal(signal.SIGTERM, previous)
    weights = [value.tolist() for value in model.state_dict().values()]
    return Outcome(weights, copy.copy(TRACE["batches"]), dict(TRACE["calls"]), status, noise())


@pytest.mark.parametrize("number", chosen_seeds())
def test_a_guarded_run_is_the_stock_run_and_resumes_as_it_would_have_gone_on(number):
    recipe = Recipe.drawn(number)
    print(recipe)
    stock = run(recipe)
    guard = DeviceGuard("whole", parity_batches=0, every_n_train_steps=5)
    assert run(recipe, guard) == stock
    assert problems(guard.findings) == []

    stop = min(recipe.stop, len(stock.batches) - 1)
    stock_stopped = run(recipe, stop=stop)
    stopped = run(recipe, DeviceGuard("parts", parity_batches=0), stop=stop)
    assert (stopped.status, stopped.batches) == (stock_stopped.status, stock_stopped.batches)
    assert stopped.calls.get("handler") == stock_stopped.calls.get("handler") or recipe.handler is habits.count_signal

    path = latest_checkpoint("parts")
    resumed = run(recipe, guard := DeviceGuard("parts", parity_batches=0), ckpt_path=path)
    is_exact = (resumed.weights, stopped.batches + resumed.batches) == (stock.weights, stock.batches)
    kinds = {finding.kind for finding in problems(guard.findings)}
    if recipe.loader in RARE:
        assert is_exact or kinds & {"data-differs", "persistent-workers"}
    else:
        assert (is_exact, kinds) == (True, set())
    if "reload_dataloaders_every_n_epochs" not in recipe.options:
        assert resumed.calls["train_dataloader"] == 1


SETTERS = {"seed", "setstate", "set_state", "manual_seed", "set_rng_state", "set_offset", "graphsafe_set_state"}


def test_a_plain_fit_sets_no_generator():
    setters = []

    def spy(frame, event, function):
        name = function.__name__ if event == "c_call" else frame.f_code.co_name if event == "call" else ""
        if name in SETTERS or name == "_set_plain_state":
            setters.append(name)

    def fit(*guards):
        setters.clear()
        trainer = make_trainer(*guards, max_epochs=2, val_check_interval=2)
        data = loader(shuffle=True, batch_size=8, generator=torch.Generator())
        sys.setprofile(spy)
        try:
            trainer.fit(Classifier(), data, loader())
        finally:
            sys.setprofile(None)
        return sorted(setters)

    fit(DeviceGuard("first", parity_batches=0))  # importing a library may seed a generator of its own
    stock = fit()
    assert "set_rng_state" in stock  # Lightning undoes the sanity check's draws, so the spy works
    assert fit(DeviceGuard("run", every_n_train_steps=3, parity_batches=0)) == stock


@pytest.mark.parametrize("name", ["shuffled", "buckets", "stream", "stateful stream", "cycling"])
def test_a_plain_fit_replaces_no_data_object(name):
    def identities(*owners):
        return [{key: id(value) for key, value in vars(owner).items() if callable(value)} for owner in owners]

    def describe(trainer):
        combined = trainer.fit_loop._combined_loader
        iterators = combined._iterator.iterators
        assert [id(one) for one in combined._iterator.iterables] == [id(one) for one in own]
        assert [id(one) for one in combined.flattened] == [id(one) for one in own]
        classes = (DataLoader, dataloader._BaseDataLoaderIter, dataloader._MultiProcessingDataLoaderIter)
        parts = [part for one in own for part in (one, one.dataset, one.batch_sampler)]
        collates = [iterator._collate_fn is one.collate_fn for iterator, one in zip(iterators, own, strict=True)]
        return (
            [type(one) for one in iterators],
            [sorted(vars(one)) for one in iterators],
            identities(*classes, *parts),
            collates,
        )

    def fit(*guards):
        seen = []
        note = LambdaCallback(on_train_batch_start=lambda trainer, *_: seen.append(describe(trainer)))
        make_trainer(note, *guards, max_epochs=2).fit(Model(frozenset()), data)
        return seen

    data = habits.LOADERS[name](1)
    own = getattr(data, "flattened", [data])
    assert fit(DeviceGuard("run", every_n_train_steps=2, parity_batches=0)) == fit()


def test_the_work_on_the_data_does_not_grow_with_each_fetch(monkeypatch):
    def readings(batches):
        calls = []
        with monkeypatch.context() as patch:
            patch.setattr(random, "getstate", lambda read=random.getstate: calls.append(1) or read())
            data = DataLoader(np.arange(batches), collate_fn=lambda _: next(iter(loader())))
            make_trainer(DeviceGuard(str(batches), parity_batches=0)).fit(Classifier(), data)
        return len(calls)

    assert 0 < readings(70) == readings(250)


def test_an_overridden_save_checkpoint_is_not_called():
    class Refusing(pl.Trainer):
        def save_checkpoint(self, *args, **kwargs):
            pytest.fail("the guard called the user's override")

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    Refusing(max_epochs=1, callbacks=[DeviceGuard("run", parity_batches=0)], **quiet).fit(Classifier(), loader())
    assert latest_checkpoint("run").endswith("step=4.ckpt")
