import itertools
import random
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import pytest
import pytorch_lightning
import torch
from torch.ao.quantization import FakeQuantize
from torch.optim.lr_scheduler import StepLR
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, WeightedRandomSampler

from lightning_devguard import DeviceGuard
from tests.resume.runs import (
    LOGS,
    Noisy,
    Samples,
    batches,
    cosine,
    fit,
    found,
    noise,
    plateau,
    portable,
    same_weights,
    seed,
    stock,
)
from tests.toys import Classifier, loader, make_trainer, problems


class Draws(pl.Callback):
    def __init__(self):
        self.own = random.Random()

    def on_train_epoch_start(self, trainer, pl_module):
        pl_module.head.bias.data += noise() + self.own.random()


class OwnGenerators:
    def __init__(self):
        start = random.randrange(1000)
        self.all = [np.random.default_rng(start), np.random.Generator(np.random.Philox(start))]
        self.all += [np.random.RandomState(start), random.Random(start)]

    def __call__(self):
        return sum(generator.random() for generator in self.all) / 10


class Stream(IterableDataset):
    def __iter__(self):
        return (Samples(noise)[index] for index in torch.randperm(32).tolist())


class Shards:
    """A loader that reads other batches in each epoch, and says so in its state."""

    def __init__(self):
        self.passes = 0

    def __iter__(self):
        self.passes += 1
        return iter(batches(generator=torch.Generator().manual_seed(self.passes)))

    def state_dict(self):
        return {"passes": self.passes}

    def load_state_dict(self, state):
        self.passes = state["passes"]


class Sampling(Noisy):
    def __init__(self):
        super().__init__()
        self.generator = torch.Generator().manual_seed(random.randrange(1000))
        self.head.jitter = OwnGenerators()

    def forward(self, x):
        return super().forward(x + self.head.jitter() + torch.randn(x.shape, generator=self.generator))


class Observing(Noisy):
    def __init__(self):
        super().__init__()
        self.dropout = FakeQuantize()


class ReadsMetrics(Noisy):
    def on_train_epoch_start(self):
        self.head.bias.data += self.trainer.callback_metrics.get("val_loss", 0)


class TwoOptimizers(Noisy):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        for optimizer in self.optimizers():
            optimizer.zero_grad()
            self.manual_backward(super().training_step(batch, batch_idx))
            optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.Adam([parameter], 0.02) for parameter in self.parameters()]


def own_generator(**options):
    return batches(generator=torch.Generator().manual_seed(random.randrange(1000)), **options)


def weighted():
    return batches(sampler=WeightedRandomSampler(torch.ones(32), 32, generator=torch.Generator().manual_seed(1)))


def distributed(**options):
    return batches(noise, sampler=DistributedSampler(Samples(), num_replicas=1, rank=0), **options)


def persistent(augment=None):
    return batches(augment, num_workers=1, persistent_workers=True)


BY_STEPS = {"max_epochs": None, "max_steps": 16}
CASES = {
    "dropout, shuffling and augmentation": (lambda: Noisy(lambda: batches(noise)), {}),
    "no validation": (lambda: Noisy(), {"limit_val_batches": 0}),
    "no validation, max_steps": (lambda: Noisy(), {"limit_val_batches": 0, **BY_STEPS}),
    "loader generators": (lambda: Noisy(own_generator, lambda: own_generator(augment=noise)), {}),
    "sampler generator": (lambda: Noisy(weighted), {}),
    "dataset generators": (lambda: Noisy(lambda: batches(OwnGenerators())), {}),
    "model generator": (Sampling, {}),
    "workers": (lambda: Noisy(lambda: batches(noise, num_workers=2)), {}),
    "DistributedSampler": (lambda: Noisy(distributed), {}),
    "DistributedSampler with workers": (lambda: Noisy(lambda: distributed(num_workers=1)), {}),
    "persistent workers": (lambda: Noisy(persistent, persistent), {}),
    "late validation": (
        lambda: Noisy(val=persistent),
        {"num_sanity_val_steps": 0, "check_val_every_n_epoch": 2, "val_check_interval": 0.5},
    ),
    "iterable dataset": (lambda: Noisy(lambda: DataLoader(Stream(), 8)), {}),
    "stateful loader": (lambda: Noisy(Shards), {}),
    "stateful loader, max_steps": (lambda: Noisy(Shards), BY_STEPS),
    "epoch scheduler": (lambda: Noisy(schedule=lambda optimizer, _: StepLR(optimizer, 1, 0.5)), {}),
    "step scheduler": (lambda: Noisy(schedule=cosine), {}),
    "plateau": (lambda: Noisy(schedule=plateau), {}),
    "plateau, max_steps": (lambda: Noisy(schedule=plateau), BY_STEPS),
    "accumulation": (lambda: Noisy(schedule=cosine), {"accumulate_grad_batches": 3}),
    "max_steps inside an epoch": (lambda: Noisy(schedule=cosine), {"max_epochs": None, "max_steps": 14}),
    "limit_train_batches": (lambda: Noisy(), {"limit_train_batches": 3}),
    "validation inside epochs": (lambda: Noisy(), {"val_check_interval": 0.5}),
    "validation by steps": (lambda: Noisy(), {"val_check_interval": 3, "check_val_every_n_epoch": None}),
    "reloaded loaders": (lambda: Noisy(own_generator, own_generator), {"reload_dataloaders_every_n_epochs": 1}),
    "loaders reloaded later": (lambda: Noisy(own_generator), {"reload_dataloaders_every_n_epochs": 3}),
    "float64": (lambda: Noisy(), {"precision": "64-true"}),
    "bfloat16": (lambda: Noisy(), {"precision": "bf16-true"}),
    "observers in the sanity check": (Observing, {}),
    "last epoch's metrics": (ReadsMetrics, {}),
    "manual optimization": (TwoOptimizers, {}),
}


def stop_and_resume(build, callbacks=tuple, **options):
    options = {"max_epochs": 4} | options
    seed(0)
    whole = build()
    fit(whole, callbacks=callbacks(), **options)
    seed(1)
    resumed = build()
    return whole, resumed, fit(resumed, "again", portable(1), callbacks(), **options)


@pytest.mark.parametrize("case", CASES)
def test_a_resumed_run_is_the_unbroken_run(case):
    build, options = CASES[case]
    whole, resumed, guard = stop_and_resume(build, **options)
    assert resumed.ended == [2, 3]
    assert same_weights(whole, resumed)
    assert problems(guard.findings) == []


@pytest.mark.parametrize(
    "callbacks",
    [
        lambda: (Draws(), Draws()),
        lambda: (pl.callbacks.GradientAccumulationScheduler({0: 4, 2: 2}),),
        lambda: (pl.callbacks.EMAWeightAveraging(decay=0.5),),
    ],
    ids=["drawing on both sides of the guard", "accumulation schedule", "weight averaging"],
)
def test_other_callbacks_do_not_disturb_it(callbacks):
    whole, resumed, guard = stop_and_resume(Noisy, callbacks)
    assert same_weights(whole, resumed)
    assert problems(guard.findings) == []


def test_the_devices_rng_state_is_restored(accelerator):
    whole, resumed, guard = stop_and_resume(Noisy, **accelerator)
    assert same_weights(whole, resumed)
    assert problems(guard.findings) == []


@pytest.mark.parametrize("limit", ["max_epochs", "max_steps"])
def test_a_job_restarted_each_epoch_sees_the_shuffles_of_an_unbroken_run(limit, capsys):
    def job(epochs, folder, ckpt_path=None):
        seed(0)
        model = Noisy(schedule=plateau)
        options = {"max_epochs": None} | {limit: epochs * (4 if limit == "max_steps" else 1)}
        fit(model, folder, ckpt_path, **options)
        return model

    whole = job(4, "whole")
    parts = [job(1, "parts"), *(job(epochs, "parts", portable(epochs - 2, "parts")) for epochs in (2, 3, 4))]
    assert [batch for part in parts for batch in part.seen] == whole.seen
    assert len({tuple(part.seen[0]) for part in parts}) == 4
    assert same_weights(whole, parts[-1])
    assert "at epoch 3, step 12, with its random state.\n" in capsys.readouterr().err


def test_a_job_restarted_from_its_stock_file_borrows_the_portable_ones_random_state():
    def job(epochs, ckpt_path=None):
        seed(0)
        model, guard = Noisy(), DeviceGuard(parity_batches=0, ignore=LOGS)
        trainer = make_trainer(guard, max_epochs=epochs)
        trainer.fit(model, ckpt_path=ckpt_path)
        trainer.save_checkpoint("model.ckpt", weights_only=False)
        return model, [finding.kind for finding in guard.findings if "random-state" in finding.kind]

    parts = [job(1), job(2, "model.ckpt"), job(3, "model.ckpt")]
    whole, _ = job(3)
    assert [batch for part, _ in parts for batch in part.seen] == whole.seen
    assert same_weights(whole, parts[-1][0])
    assert parts[-1][1] == ["random-state-borrowed"]
    seed(5)
    assert job(2, stock(Noisy(), "another-run.ckpt"))[1] == ["no-random-state"]


def test_loaders_that_are_rebuilt_between_two_reloads_are_said_to_be_inexact():
    _, _, guard = stop_and_resume(Noisy, reload_dataloaders_every_n_epochs=3)
    assert "called at epoch 2, between two of its reloads" in found(guard, "loader-rebuilt")[0].message


def test_the_other_namespace_resumes_exactly():
    class Model(pytorch_lightning.LightningModule):
        forward, training_step = Classifier.forward, Classifier.training_step
        configure_optimizers = Classifier.configure_optimizers

    def job(folder, ckpt_path=None):
        model, guard = Model(), DeviceGuard(folder, keep_last=-1, parity_batches=0, ignore=LOGS)
        model.head = torch.nn.Linear(16, 8)
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = pytorch_lightning.Trainer(accelerator="cpu", max_epochs=2, callbacks=[guard], **quiet)
        trainer.fit(model, loader(shuffle=True), ckpt_path=ckpt_path)
        return model

    assert same_weights(job("run"), job("again", portable(0)))


def test_a_run_from_scratch_and_its_own_files_are_unchanged():
    def job(*guards):
        seed(0)
        saver = pl.callbacks.ModelCheckpoint("own", "last", enable_version_counter=False)
        model = Noisy(lambda: own_generator(augment=noise), schedule=plateau)
        make_trainer(*guards, saver, max_epochs=3, enable_checkpointing=True).fit(model)
        return Path("own/last.ckpt").read_bytes(), noise()

    assert job() == job(DeviceGuard("run", parity_batches=0, ignore=LOGS))


@pytest.mark.parametrize("options", [{"max_epochs": 4}, BY_STEPS])
def test_stock_lightning_resumes_our_file_at_the_next_epoch(options):
    fit(Noisy(), **options)
    model = Noisy()
    make_trainer(**options).fit(model, ckpt_path=portable(1))
    assert model.ended == [2, 3]
    assert len(model.seen) == 8


def test_persistent_workers_are_said_to_be_inexact_and_do_not_repeat_their_augmentations(capsys):
    class Recording(Noisy):
        def on_train_batch_start(self, batch, batch_idx):
            self.shifts = [*getattr(self, "shifts", []), (batch[0][0] - Samples()[batch[2][0]][0]).mean().item()]

    first, second = Recording(lambda: persistent(noise)), Recording(lambda: persistent(noise))
    seed(0)
    fit(first)
    seed(0)
    Recording()
    guard = fit(second, "again", portable(0), max_epochs=2)
    assert first.shifts != pytest.approx(second.shifts, abs=1e-4)
    assert [finding.path for finding in found(guard, "persistent-workers")] == ["train_dataloader"]
    assert "random augmentation differs" in capsys.readouterr().err


def test_a_stock_file_says_what_it_lacks(monkeypatch):
    path = stock(Noisy(schedule=plateau))
    monkeypatch.setenv("PL_GLOBAL_SEED", "7")
    guard = fit(Noisy(schedule=plateau), ckpt_path=path, max_epochs=2)
    assert (
        "With seed_everything(7), every restart draws the same shuffles" in found(guard, "no-random-state")[0].message
    )
    assert "before ReduceLROnPlateau stepped for epoch 0" in found(guard, "plateau-step-lost")[0].message
    assert problems(guard.findings) == []


def test_a_stock_file_resumes_as_it_does_without_the_guard():
    path = stock(Noisy())
    seed(1)
    make_trainer(max_epochs=3).fit(plain := Noisy(), ckpt_path=path)
    seed(1)
    fit(guarded := Noisy(), ckpt_path=path, max_epochs=3)
    assert same_weights(plain, guarded)


def test_workers_do_not_replay_epoch_0_from_a_stock_file():
    path = stock(first := Noisy(lambda: distributed(num_workers=1)))
    fit(second := Noisy(lambda: distributed(num_workers=1)), ckpt_path=path, max_epochs=2)
    sampler = distributed().sampler
    sampler.set_epoch(1)
    assert list(itertools.chain(*second.seen)) == list(sampler) != list(itertools.chain(*first.seen))


def test_the_tuner_is_no_resume(capsys):
    def job(*guards):
        seed(0)
        model = Noisy()
        model.lr = 0.02
        trainer = make_trainer(*guards, max_epochs=2)
        pl.tuner.Tuner(trainer).lr_find(model, num_training=3, update_attr=False)
        trainer.fit(model)
        return model

    guard = DeviceGuard("run", parity_batches=0, ignore=LOGS)
    assert same_weights(job(), job(guard))
    assert guard.findings == []
    assert "resuming" not in capsys.readouterr().err


def test_no_patch_outlives_a_resume_that_fails():
    class Fails(Noisy):
        def on_train_start(self):
            raise ZeroDivisionError

    fit(Noisy())
    trainer = make_trainer(DeviceGuard(every_n_epochs=0), max_epochs=2)
    with pytest.raises(ZeroDivisionError):
        trainer.fit(Fails(), ckpt_path=portable(0))
    for owner in (trainer, trainer.strategy, trainer.strategy.checkpoint_io, trainer.fit_loop):
        assert [name for name in vars(owner) if callable(getattr(type(owner), name, None))] == []
