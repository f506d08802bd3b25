import itertools
import multiprocessing
import random

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from lightning.pytorch.utilities import CombinedLoader
from torch.optim.lr_scheduler import StepLR
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    Sampler,
    random_split,
)
from torchdata.stateful_dataloader import StatefulDataLoader

from lightning_devguard import DeviceGuard
from lightning_devguard.resume.data import dealing
from lightning_devguard.resume.data.place import LoaderFacts
from tests.resume.runs import LOGS, Noisy, Samples, batches, cosine, noise, plateau, same_weights, seed
from tests.resume.stops import Kill, Logging, assert_same_run, in_parts, joined, run_part, unbroken
from tests.resume.test_exact import OwnGenerators, Shards, Stream, own_generator, weighted
from tests.toys import X, Y, make_trainer, problems

pytestmark = pytest.mark.filterwarnings("ignore:.*set_vital", "ignore:This DataLoader will create")


def small(augment=None, **options):
    """Eight batches."""
    return batches(augment, batch_size=4, **options)


def stateful(dataset, **options):
    return StatefulDataLoader(dataset, 4, **options)


class ShuffleBuffer(IterableDataset):
    """Each sample depends on every earlier draw, from a generator of its own unless it is `shared` with the model."""

    def __init__(self, samples=32, shared=False):
        self.samples = samples
        self.draw = noise if shared else OwnGenerators()

    def __iter__(self):
        buffer = list(range(6))
        for index in itertools.islice(itertools.count(6), self.samples):
            at = int(self.draw() * 1e4) % 6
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


class Passes(IterableDataset):
    """Counts its passes, and takes up a loaded state only when it is next read."""

    def __init__(self):
        self.at, self.passes, self.loaded = 0, 0, None

    def __len__(self):
        return 32

    def __iter__(self):
        (self.at, self.passes), self.loaded = self.loaded or (0, self.passes + 1), None
        while self.at < 32:
            self.at += 1
            yield Samples()[self.at * (2 * self.passes + 1) % 32]

    def state_dict(self):
        return {"place": (self.at, self.passes)}

    def load_state_dict(self, state):
        self.loaded = state["place"]


class Batches:
    def __init__(self, augment=None):
        self.augment = augment

    def __iter__(self):
        yield from small(self.augment)


class Shuffled(IterableDataset):
    """Shuffles once, with the generator that the model draws from too."""

    def __init__(self, augment=None):
        self.augment = augment

    def __iter__(self):
        return (Samples(self.augment)[index] for index in torch.randperm(32).tolist())


class Pools(Sampler):
    """Shuffles each pool of samples only when it gets there, and moves on by itself from epoch to epoch."""

    def __init__(self, shared=False):
        self.epoch = 0
        self.generator = None if shared else torch.Generator().manual_seed(random.randrange(1000))

    def __len__(self):
        return 8

    def __iter__(self):
        self.epoch += 1
        for start in range(0, 32, 12):
            pool = torch.randperm(min(12, 32 - start), generator=self.generator) + start + self.epoch
            yield from (batch.tolist() for batch in (pool % 32).split(4))


class SeededInEachWorker:
    """Draws from a generator that the guard cannot find."""

    def __call__(self):
        return HIDDEN["generator"].random()

    @staticmethod
    def seed(worker):
        HIDDEN["generator"].seed(torch.initial_seed())


HIDDEN = {"generator": random.Random()}


class RarelyNoisy(Samples):
    """Noise for one sample alone, so that most batches do not show it."""

    def __getitem__(self, index):
        return Samples(noise if index % 16 == 9 else None)[index]


def in_a_closure():
    generator = random.Random(random.random())
    return small(lambda: generator.random())


def split():
    return DataLoader(random_split(Samples(), [30, 2])[0], 4, shuffle=True)


class SumsItsLosses(Logging):
    def __init__(self):
        super().__init__(small)
        self.outputs, self.count = [], 0

    def training_step(self, batch, batch_idx):
        self.outputs.append(loss := super().training_step(batch, batch_idx))
        self.count += 1
        return loss

    def on_train_epoch_end(self):
        self.log("mean", torch.stack(self.outputs).sum() / self.count)
        self.outputs.clear()
        self.count = 0
        super().on_train_epoch_end()


class Shifted(Samples):
    shift = 0

    def __getitem__(self, index):
        x, y, index = super().__getitem__(index)
        return x + self.shift, y, index


class Curriculum(Logging):
    def __init__(self, workers):
        super().__init__(lambda: DataLoader(Shifted(), 4, shuffle=True, num_workers=workers))

    def on_train_epoch_start(self):
        self.trainer.train_dataloader.dataset.shift = self.current_epoch + 1
        self.dropout.p = random.random() / 2


def combined(mode, short=lambda: batches(noise, batch_size=12), augment=noise):
    return lambda: CombinedLoader({"long": small(augment), "short": short()}, mode)


def seeded_stream(dataset):
    """Without a generator of its own, a loader draws a seed from the model's each time it starts again."""
    return DataLoader(dataset, 12, generator=torch.Generator().manual_seed(0))


def script_seeded():
    return small(sampler=DistributedSampler(Samples(), num_replicas=1, rank=0, seed=random.randrange(1000)))


def step_plateau(optimizer, model):
    return plateau(optimizer, model) | {"interval": "step", "frequency": 3}


BY_STEPS = {"max_epochs": None, "max_steps": 20}
# The loader, and whether a resume says that it had to load the earlier batches again. None: at some stops.
LOADERS = {
    "in order": (lambda: small(shuffle=False), False),
    "shuffling and augmentation": (lambda: small(noise), False),
    "loader generator": (lambda: own_generator(batch_size=4), False),
    "dataset generators": (lambda: small(OwnGenerators()), False),
    "generator in a closure": (in_a_closure, False),
    "split in train_dataloader": (split, False),
    "with replacement": (lambda: DataLoader(Samples(), 4, sampler=RandomSampler(Samples(), True)), False),
    "weighted": (lambda: DataLoader(Samples(), 4, sampler=weighted().sampler), False),
    "sampler with the script's seed": (script_seeded, False),
    "batch sampler that draws as it goes": (lambda: DataLoader(Samples(noise), batch_sampler=Pools()), False),
    "workers": (lambda: small(num_workers=2, prefetch_factor=1), False),
    "persistent workers": (lambda: small(num_workers=1, persistent_workers=True), False),
    "workers with a batch sampler": (lambda: DataLoader(Samples(), batch_sampler=Pools(), num_workers=1), False),
    "workers with augmentation": (lambda: small(noise, num_workers=2), None),
    "workers with a hidden generator": (
        lambda: small(SeededInEachWorker(), num_workers=1, worker_init_fn=SeededInEachWorker.seed),
        None,
    ),
    "workers that rarely draw": (lambda: DataLoader(RarelyNoisy(), 2, num_workers=1), None),
    "iterable": (lambda: DataLoader(Shuffled(OwnGenerators()), 4), True),
    "iterable in a worker": (lambda: DataLoader(Stream(), 4, num_workers=1), True),
    "shuffle buffer": (lambda: DataLoader(ShuffleBuffer(), 4), True),
    "no DataLoader": (Batches, True),
    "StatefulDataLoader": (lambda: stateful(Samples(noise), shuffle=True), False),
    "StatefulDataLoader, torch's sampler": (lambda: stateful(Samples(), sampler=RandomSampler(Samples())), False),
    "StatefulDataLoader, workers": (lambda: stateful(Samples(), shuffle=True, num_workers=2, prefetch_factor=1), False),
    "StatefulDataLoader, augmenting workers": (lambda: stateful(Samples(noise), shuffle=True, num_workers=1), None),
    "StatefulDataLoader, stream": (lambda: stateful(Cursor()), False),
    "StatefulDataLoader, stream in a worker": (lambda: stateful(Cursor(), num_workers=1), False),
    "StatefulDataLoader, stream without a state": (lambda: stateful(ShuffleBuffer()), True),
    "combined, cycling": (combined("max_size_cycle"), False),
    "combined, to the longest": (combined("max_size"), False),
    "combined, to the shortest": (combined("min_size", lambda: batches(batch_size=2)), False),
    "combined with a stream": (combined("max_size_cycle", lambda: seeded_stream(ShuffleBuffer()), None), True),
    "combined with a stream that ends": (combined("max_size", lambda: DataLoader(Shuffled(), 12), None), True),
    "combined with a stateful stream": (
        combined("max_size_cycle", lambda: StatefulDataLoader(Cursor(), 6), None),
        None,
    ),
}


@pytest.mark.parametrize("case", LOADERS)
def test_each_kind_of_loader_goes_on_exactly(case):
    train, replays = LOADERS[case]
    options = {"max_epochs": 2, "limit_val_batches": 1, "num_sanity_val_steps": 0}
    whole = unbroken(lambda: Logging(train), **options)
    parts, findings = in_parts(lambda: Logging(train), [6, 10, 15], **options)
    assert_same_run(whole, parts)
    assert problems(findings) == []
    assert replays in (None, any(finding.kind == "data-replayed" for finding in findings))


# These draw for each batch from a generator that the model draws from too, in the training process.
SHARING = {
    "batch sampler": lambda: DataLoader(Samples(), batch_sampler=Pools(shared=True)),
    "shuffle buffer": lambda: DataLoader(ShuffleBuffer(shared=True), 4),
    "stream that shuffles each time it cycles": combined("max_size_cycle", lambda: DataLoader(Shuffled(), 12), None),
    "stream that draws a seed each time it cycles": combined(
        "max_size_cycle", lambda: DataLoader(ShuffleBuffer(), 12), None
    ),
    "augmented stream": lambda: DataLoader(Stream(), 4),
    "augmented stateful stream": lambda: stateful(Cursor(noise)),
}


@pytest.mark.parametrize("case", SHARING)
def test_data_that_shares_the_models_generator_is_said_to_differ(case):
    _, findings = resumed_with(SHARING[case], SHARING[case], 7, limit_val_batches=0)
    assert findings["data-differs"].severity == "warning"
    assert "a generator of their own" in findings["data-differs"].fix


class Counted(Dataset):
    """Notes in shared memory which of its samples are loaded, in any process."""

    def __init__(self, augment=None):
        self.samples = Samples(augment)
        self.loaded = multiprocessing.RawArray("b", 320)

    def __len__(self):
        return 320

    def __getitem__(self, index):
        self.loaded[index] = 1
        x, y, _ = self.samples[index % 32]
        return x, y, index


class CountedStream(IterableDataset):
    def __init__(self):
        self.at = 0
        self.samples = Counted()
        self.loaded = self.samples.loaded

    def __iter__(self):
        while self.at < 320:
            self.at += 1
            yield self.samples[self.at - 1]

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


# The loader, and whether it has to load its earlier batches again.
LONG = {
    "no workers": (lambda: DataLoader(Counted(noise), 4, shuffle=True), False),
    "workers": (lambda: DataLoader(Counted(), 4, shuffle=True, num_workers=2), False),
    "stateful stream": (lambda: stateful(CountedStream()), False),
    "stateful stream in a worker": (lambda: stateful(CountedStream(), num_workers=1), False),
    "augmenting workers": (lambda: DataLoader(Counted(noise), 4, shuffle=True, num_workers=2), True),
    "a hidden generator": (
        lambda: DataLoader(Counted(SeededInEachWorker()), 4, num_workers=1, worker_init_fn=SeededInEachWorker.seed),
        True,
    ),
}


@pytest.mark.parametrize("case", LONG)
def test_earlier_batches_are_loaded_again_only_if_that_is_needed(case):
    train, replays = LONG[case]
    options = {"limit_val_batches": 1, "num_sanity_val_steps": 0}
    parts, findings = in_parts(lambda: Logging(train), [70], **options)
    assert_same_run(unbroken(lambda: Logging(train), **options), parts)
    assert problems(findings) == []
    assert any(finding.kind == "data-replayed" for finding in findings) == replays
    loaded = sum(parts[-1].trainer.train_dataloader.dataset.loaded)
    assert loaded == 320 if replays else loaded < 160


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
    "stream that counts passes": (lambda: Logging(lambda: stateful(Passes())), {}, [3, 8, 11, 16]),
    "list of losses": (SumsItsLosses, {}, [3, 12]),
    "curriculum": (lambda: Curriculum(0), {}, [3, 12]),
    "curriculum in a worker": (lambda: Curriculum(1), {"max_epochs": 2}, [3, 12]),
    "every batch": (lambda: Logging(small), {"max_epochs": 1}, [1, 2, 3, 4, 5, 6, 7]),
    "accumulation": (lambda: Logging(small, schedule=cosine), {"accumulate_grad_batches": 3}, [3, 4, 11]),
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


@pytest.mark.parametrize(
    "train", [small, lambda: DataLoader(Shuffled(), 4), Shards], ids=["sized", "stream", "stateful"]
)
def test_a_validation_that_was_interrupted_is_run_again(train, monkeypatch):
    monkeypatch.setattr("lightning_devguard.save.validation._POLL_S", 0)  # a short one is left to finish

    def build():
        return Logging(train, lambda: own_generator(augment=noise), schedule=step_plateau)

    options = {"max_epochs": 3, "val_check_interval": 2}
    stops = [Kill(batch, validating=True) for batch in (2, 2, 4, 8, 10)]
    parts, findings = in_parts(build, stops, **options)
    assert_same_run(unbroken(build, **options), parts)
    assert problems(findings) == []


class OutOfTime(pl.Callback):
    """Stops as `max_time` does, also while gradients are being accumulated."""

    def __init__(self, batches):
        self.batches = batches

    def on_train_batch_end(self, trainer, *args):
        trainer.should_stop = trainer.fit_loop.total_batch_idx + 1 >= self.batches


@pytest.mark.parametrize("by_steps", [True, False], ids=["max_steps", "should_stop"])
def test_a_run_that_ended_inside_an_epoch_can_be_made_longer(by_steps):
    def build():
        return Logging(small, schedule=plateau)

    options, parts, findings = {"max_epochs": 3, "accumulate_grad_batches": 3}, [], []
    for number, stop in enumerate([2, 4, 99]):
        seed(number)
        parts.append(build())
        callbacks, limit = ((), stop) if by_steps else ([OutOfTime(stop)], -1)
        findings += run_part(parts[-1], *callbacks, max_steps=limit, **options).findings
    whole = unbroken(build, **options)
    assert joined(parts, "seen") == whole.seen
    assert same_weights(whole, parts[-1])
    assert parts[-1].epochs == whole.epochs[-len(parts[-1].epochs) :]
    assert problems(findings) == []


def test_model_checkpoints_file_borrows_its_place_in_the_epoch():
    def job(start, ckpt_path=None):
        seed(start)
        model = Logging(small, schedule=step_plateau)
        guard = DeviceGuard("run", every_n_train_steps=3, keep_last=-1, parity_batches=0, ignore=LOGS)
        saver = pl.callbacks.ModelCheckpoint(f"own{start}", "{step}", every_n_train_steps=3, save_top_k=-1)
        make_trainer(guard, saver, enable_checkpointing=True, val_check_interval=3).fit(model, ckpt_path=ckpt_path)
        return model, {finding.kind: finding for finding in guard.findings}

    (whole, _), (resumed, findings) = job(0), job(1, "own0/step=3.ckpt")
    assert resumed.seen == whole.seen[3:]
    assert "validation, which schedulers and EarlyStopping miss" in findings["random-state-borrowed"].message


def resumed_with(before, after, stop=3, **options):
    """The batches of both parts, and the findings of the second by kind."""
    seed(0)
    run_part(first := Logging(before), Kill(stop), **options)
    seed(1)
    guard = run_part(second := Logging(after), **options)
    return first.seen + second.seen, {finding.kind: finding for finding in guard.findings}


def first_samples(count):
    return lambda: DataLoader(torch.utils.data.Subset(Samples(), range(count)), 4, shuffle=True)


@pytest.mark.parametrize("stop", [3, 7], ids=["inside an epoch", "at its end"])
def test_a_dataset_of_another_length_gets_both_numbers(stop):
    seen, findings = resumed_with(first_samples(28), first_samples(32), stop, max_epochs=1 + (stop == 7))
    finding = findings["dataset-length-changed"]
    assert finding.severity == "warning"
    assert finding.message == "The dataset of train_dataloader had 28 samples at the save and now has 32."
    assert sorted(itertools.chain(*seen[7 * (stop == 7) :])) == list(range(32))


def test_another_batch_size_finishes_the_epoch_with_each_remaining_sample_once():
    seen, findings = resumed_with(small, lambda: batches(batch_size=6))
    assert sorted(itertools.chain(*seen)) == list(range(32))
    assert "it had 4 samples in a batch and now has 6" in findings["samples-dealt-anew"].message


def test_another_number_of_workers_keeps_the_order():
    seen, findings = resumed_with(lambda: small(noise), lambda: small(noise, num_workers=1))
    assert seen == unbroken(lambda: Logging(lambda: small(noise))).seen
    assert findings["workers-changed"].fix == "pass num_workers=0."


def test_a_split_that_the_new_seed_has_changed_is_named():
    loaders = [split(), split()]
    _, findings = resumed_with(lambda: loaders[0], lambda: loaders[1])
    assert "moved between training and validation" in findings["split-changed"].message


def test_persistent_workers_that_augment_are_inexact_after_their_first_epoch():
    def train():
        return small(noise, num_workers=1, persistent_workers=True)

    seen, findings = resumed_with(train, train, 11, max_epochs=2)
    assert seen == unbroken(lambda: Logging(train), max_epochs=2).seen
    assert findings["persistent-workers"].severity == "warning"
    assert "persistent_workers=False" in findings["persistent-workers"].fix


@pytest.mark.parametrize("stop", [3, 4], ids=["at an epoch's end", "inside an epoch"])
@pytest.mark.parametrize("loader", [DataLoader, StatefulDataLoader])
def test_a_stream_that_runs_on_across_epochs_is_exact(loader, stop):
    def build():
        return Logging(lambda: loader(Cursor(), 4))

    options = {"max_epochs": 2, "limit_train_batches": 3}
    parts, findings = in_parts(build, [stop], **options)
    assert_same_run(unbroken(build, **options), parts)
    assert problems(findings) == []


def test_an_object_that_a_start_hook_made_is_said_to_be_lost():
    class Sampling(Logging):
        def on_train_epoch_start(self):
            self.prior = torch.distributions.Normal(0, self.current_epoch + 1)

    _, findings = in_parts(lambda: Sampling(small), [3])
    (finding,) = problems(findings)
    assert (finding.kind, finding.path) == ("attribute-lost", "model.prior")


@pytest.mark.parametrize(("size", "sizes"), [(4, [4, 4, 3, 2]), (2, [2] * 7), (1, [1] * 13)])
def test_no_batch_of_one_is_dealt_unless_every_batch_is_one(size, sizes):
    facts = LoaderFacts(16, size, 0, False, order="random", left_out=dealing.pack(np.arange(16) < 3))
    dealt = dealing.deal(np.arange(16), facts, epoch=0)
    assert [len(batch) for batch in dealt] == sizes
    assert set(itertools.chain(*dealt)) >= set(range(3, 16))


def test_a_stream_of_text_that_gives_other_lines_is_said_to_differ():
    class Lines(IterableDataset):
        def __iter__(self):
            return (str(index) for index in random.SystemRandom().sample(range(128), 32))

    class Tokenising(Noisy):
        def training_step(self, batch, batch_idx):
            rows = torch.tensor([int(line) for line in batch])
            return super().training_step((X[rows], Y[rows], rows), batch_idx)

    _, findings = in_parts(lambda: Tokenising(lambda: DataLoader(Lines(), 4)), [3])
    assert [finding.kind for finding in problems(findings)] == ["data-differs"]
