import itertools
import random

import pytest
import torch
from lightning.pytorch.utilities import CombinedLoader
from torch.optim.lr_scheduler import StepLR
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, RandomSampler, Sampler
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.resume.runs import Samples, batches, cosine, noise, plateau
from tests.resume.stops import Kill, Logging, assert_same_run, in_parts, unbroken
from tests.resume.test_exact import OwnGenerators, Shards, Stream, own_generator, weighted
from tests.toys import problems

pytestmark = pytest.mark.filterwarnings("ignore:.*set_vital", "ignore:This DataLoader will create")


def small(augment=None, **options):
    """Eight batches."""
    return batches(augment, batch_size=4, **options)


def stateful(dataset, **options):
    return StatefulDataLoader(dataset, 4, **options)


class ShuffleBuffer(IterableDataset):
    """Each sample depends on every earlier draw from generators that the model draws from too."""

    def __init__(self, samples=32):
        self.samples = samples

    def __iter__(self):
        buffer = list(range(6))
        for index in itertools.islice(itertools.count(6), self.samples):
            at = int(noise() * 1e4) % 6
            yield Samples()[buffer[at]]
            buffer[at] = index


class Cursor(IterableDataset):
    """A stream that saves its own place."""

    def __init__(self, augment=None):
        self.at, self.augment = 0, augment

    def __iter__(self):
        while self.at < 32:
            self.at += 1
            yield Samples(self.augment)[self.at - 1]
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class Batches:
    def __iter__(self):
        yield from small(noise)


class Pools(Sampler):
    """Shuffles each pool of samples only when it gets there, and moves on by itself from epoch to epoch."""

    def __init__(self):
        self.epoch = 0

    def __len__(self):
        return 8

    def __iter__(self):
        self.epoch += 1
        for start in range(0, 32, 12):
            pool = torch.randperm(min(12, 32 - start)) + start + self.epoch
            yield from (batch.tolist() for batch in (pool % 32).split(4))


class SeededInEachWorker:
    """Draws from a generator that the guard cannot find."""

    def __call__(self):
        return HIDDEN.random()

    @staticmethod
    def seed(worker):
        HIDDEN.seed(torch.initial_seed())


HIDDEN = random.Random()


def rarely():
    """Noise for one sample alone, so that most batches do not show it."""

    class Rare(Samples):
        def __getitem__(self, index):
            return Samples(noise if index % 16 == 9 else None)[index]

    return DataLoader(Rare(), 2, num_workers=1)


def combined(mode, short=lambda: batches(noise, batch_size=12)):
    return lambda: CombinedLoader({"long": small(noise), "short": short()}, mode)


def script_seeded():
    return small(sampler=DistributedSampler(Samples(), num_replicas=1, rank=0, seed=random.randrange(1000)))


def step_plateau(optimizer, model):
    return plateau(optimizer, model) | {"interval": "step", "frequency": 3}


BY_STEPS = {"max_epochs": None, "max_steps": 20}
# The loader, and whether a resume has to load its earlier batches again.
LOADERS = {
    "in order": (lambda: small(shuffle=False), False),
    "shuffling and augmentation": (lambda: small(noise), False),
    "loader generator": (lambda: own_generator(batch_size=4), False),
    "dataset generators": (lambda: small(OwnGenerators()), False),
    "with replacement": (lambda: DataLoader(Samples(), 4, sampler=RandomSampler(Samples(), True)), False),
    "weighted": (lambda: DataLoader(Samples(), 4, sampler=weighted().sampler), False),
    "sampler with the script's seed": (script_seeded, False),
    "batch sampler that draws as it goes": (lambda: DataLoader(Samples(noise), batch_sampler=Pools()), False),
    "workers": (lambda: small(num_workers=2, prefetch_factor=1), False),
    "persistent workers": (lambda: small(num_workers=1, persistent_workers=True), False),
    "workers with a batch sampler": (lambda: DataLoader(Samples(), batch_sampler=Pools(), num_workers=1), False),
    "workers with augmentation": (lambda: small(noise, num_workers=2), True),
    "workers with a hidden generator": (
        lambda: small(SeededInEachWorker(), num_workers=1, worker_init_fn=SeededInEachWorker.seed),
        True,
    ),
    "workers that rarely draw": (rarely, True),
    "iterable": (lambda: DataLoader(Stream(), 4), True),
    "iterable in a worker": (lambda: DataLoader(Stream(), 4, num_workers=1), True),
    "shuffle buffer": (lambda: DataLoader(ShuffleBuffer(), 4), True),
    "no DataLoader": (Batches, True),
    "StatefulDataLoader": (lambda: stateful(Samples(noise), shuffle=True), False),
    "StatefulDataLoader, torch's sampler": (lambda: stateful(Samples(), sampler=RandomSampler(Samples())), False),
    "StatefulDataLoader, workers": (lambda: stateful(Samples(), shuffle=True, num_workers=2, prefetch_factor=1), False),
    "StatefulDataLoader, augmenting workers": (lambda: stateful(Samples(noise), shuffle=True, num_workers=1), True),
    "StatefulDataLoader, stream": (lambda: stateful(Cursor(noise)), False),
    "StatefulDataLoader, stream in a worker": (lambda: stateful(Cursor(), num_workers=1), False),
    "StatefulDataLoader, stream without a state": (lambda: stateful(ShuffleBuffer()), True),
    "combined, cycling": (combined("max_size_cycle"), False),
    "combined, to the longest": (combined("max_size"), False),
    "combined, to the shortest": (combined("min_size", lambda: batches(batch_size=2)), False),
    "combined with a stream": (combined("max_size_cycle", lambda: DataLoader(Stream(), 12)), True),
    "combined with a stream that ends": (combined("max_size", lambda: DataLoader(Stream(), 12)), True),
    "combined with a stateful stream": (combined("max_size_cycle", lambda: StatefulDataLoader(Cursor(), 6)), None),
}


@pytest.mark.parametrize("case", LOADERS)
def test_each_kind_of_loader_goes_on_exactly(case):
    train, replays = LOADERS[case]
    whole = unbroken(lambda: Logging(train), max_epochs=3)
    parts, findings = in_parts(lambda: Logging(train), [6, 10, 15], max_epochs=3)
    assert_same_run(whole, parts)
    assert problems(findings) == []
    assert replays in (None, any(finding.kind == "data-replayed" for finding in findings))


RUNS = {
    "endless": (
        lambda: Logging(lambda: DataLoader(ShuffleBuffer(None), 4)),
        BY_STEPS | {"val_check_interval": 3},
        [3, 4, 11],
    ),
    "endless, in epochs": (
        lambda: Logging(lambda: DataLoader(ShuffleBuffer(None), 4)),
        {"limit_train_batches": 5},
        [3, 7],
    ),
    "state that counts passes": (lambda: Logging(Shards), {}, [2, 7, 9]),
    "every batch": (lambda: Logging(small), {"max_epochs": 1}, [1, 2, 3, 4, 5, 6, 7]),
    "accumulation": (lambda: Logging(small, schedule=cosine), {"accumulate_grad_batches": 3}, [3, 6, 11]),
    "inside an accumulation": (lambda: Logging(small), {"accumulate_grad_batches": 3}, [4, 13]),
    "epoch scheduler": (lambda: Logging(small, schedule=lambda optimizer, _: StepLR(optimizer, 1, 0.5)), {}, [7, 9]),
    "plateau": (lambda: Logging(small, schedule=plateau), {"val_check_interval": 3}, [3, 7, 14]),
    "plateau by steps": (lambda: Logging(small, schedule=step_plateau), {"val_check_interval": 3}, [3, 4, 14]),
    "validation by steps": (
        lambda: Logging(small, schedule=plateau),
        BY_STEPS | {"val_check_interval": 5, "check_val_every_n_epoch": None},
        [5, 10, 11],
    ),
    "late validation loaders": (
        lambda: Logging(small, own_generator),
        {"num_sanity_val_steps": 0, "check_val_every_n_epoch": 2},
        [3, 12, 18],
    ),
    "reloaded loaders": (
        lambda: Logging(own_generator, own_generator),
        {"reload_dataloaders_every_n_epochs": 1, "val_check_interval": 2},
        [1, 5, 7],
    ),
    "persistent validation workers": (
        lambda: Logging(small, lambda: batches(num_workers=1, persistent_workers=True)),
        {"val_check_interval": 4},
        [5],
    ),
    "limit_train_batches": (lambda: Logging(small), {"limit_train_batches": 5}, [4, 6]),
    "float64": (lambda: Logging(small), {"precision": "64-true"}, [4, 9]),
}


@pytest.mark.parametrize("case", RUNS)
def test_each_kind_of_run_goes_on_exactly(case, recwarn):
    build, options, stops = RUNS[case]
    options = {"max_epochs": 3} | options
    parts, findings = in_parts(build, stops, **options)
    assert_same_run(unbroken(build, **options), parts)
    assert problems(findings) == []
    assert [warning for warning in recwarn if "resuming from a checkpoint" in str(warning.message)] == []


@pytest.mark.parametrize("train", [small, lambda: DataLoader(Stream(), 4), Shards], ids=["sized", "stream", "stateful"])
def test_a_validation_that_was_interrupted_is_run_again(train, monkeypatch):
    monkeypatch.setattr("lightning_devguard.preemption.validation._POLL_S", 0)  # a short one is left to finish

    def build():
        return Logging(train, lambda: own_generator(augment=noise), schedule=step_plateau)

    options = {"max_epochs": 3, "val_check_interval": 2}
    stops = [Kill(batch, validating=True) for batch in (2, 2, 4, 8, 10)]
    parts, findings = in_parts(build, stops, **options)
    assert_same_run(unbroken(build, **options), parts)
    assert problems(findings) == []
