"""Ordinary habits of data and control, mixed at random into one job."""

import itertools
import random
import signal
import sys
from collections import Counter, deque
from dataclasses import dataclass, field

import lightning.pytorch as pl
import numpy as np
import torch
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler, WeightedRandomSampler, random_split
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.toys import X, Y

SAMPLES, BATCH_SIZE, EPOCHS = 24, 4, 3
# What the user's code has done in this process. It lies outside every object, so that a resume cannot put it back.
TRACE = {"batches": [], "calls": Counter()}


def called(name):
    TRACE["calls"][name] += 1


class Rows(Dataset):
    def __init__(self, noise=0.0):
        self.noise = noise

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        noise = self.noise * (torch.randn(16) + random.random()) if self.noise else 0
        return X[index] + noise, Y[index], index


class CountsAtTheEnd(Sampler):
    def __init__(self):
        self.epoch = 0

    def __len__(self):
        return SAMPLES

    def __iter__(self):
        yield from np.random.default_rng(self.epoch).permutation(SAMPLES).tolist()
        self.epoch += 1


class TakesItsEpoch(CountsAtTheEnd):
    def set_epoch(self, epoch):
        called("set_epoch")
        self.epoch = np.int64(epoch)

    def __iter__(self):
        return iter(np.random.default_rng(self.epoch).permutation(SAMPLES).tolist())


class DrawsLazily(CountsAtTheEnd):
    def __iter__(self):
        return (int(torch.randint(SAMPLES, ())) for _ in range(SAMPLES))


class Buckets:
    """Shuffles its batches in place, so that each epoch's order follows from the last one's."""

    def __init__(self):
        self.batches = [list(range(start, start + BATCH_SIZE)) for start in range(0, SAMPLES, BATCH_SIZE)]

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        random.shuffle(self.batches)
        yield from self.batches


class Stream(IterableDataset):
    def __init__(self):
        self.rng = random.Random(5)

    def __iter__(self):
        return (Rows()[self.rng.randrange(SAMPLES)] for _ in range(SAMPLES))


class Reseeded(IterableDataset):
    """Makes a new generator for each pass."""

    passes = 0

    def __iter__(self):
        self.passes += 1
        self.rng = np.random.default_rng(self.passes)
        return (Rows()[int(self.rng.integers(SAMPLES))] for _ in range(SAMPLES))


class SharesItsGenerator(IterableDataset):
    def __iter__(self):
        return (Rows()[int(torch.randint(SAMPLES, ()))] for _ in range(SAMPLES))


class Cursor(IterableDataset):
    at = 0

    def __iter__(self):
        while self.at < SAMPLES:
            self.at += 1
            yield Rows()[self.at - 1]
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class Scaling(DataLoader):
    def __iter__(self):
        called("__iter__")
        for x, y, index in super().__iter__():
            yield x * 0.5, y, index


def indexed(workers, **options):
    return DataLoader(Rows(0.1), BATCH_SIZE, num_workers=workers, **options)


def two(mode, workers):
    short = DataLoader(Rows(0.1), 2 * BATCH_SIZE + 1, shuffle=True)
    return CombinedLoader({"long": indexed(workers, shuffle=True), "short": short}, mode)


LOADERS = {
    "in order": indexed,
    "shuffled": lambda workers: indexed(workers, shuffle=True, drop_last=True),
    "own generator": lambda workers: indexed(workers, shuffle=True, generator=torch.Generator().manual_seed(3)),
    "weighted": lambda workers: indexed(workers, sampler=WeightedRandomSampler(torch.ones(SAMPLES), SAMPLES)),
    "split": lambda workers: DataLoader(random_split(Rows(), [22, 2])[0], BATCH_SIZE, True, num_workers=workers),
    "sampler that counts": lambda workers: indexed(workers, sampler=CountsAtTheEnd()),
    "sampler with set_epoch": lambda workers: indexed(workers, sampler=TakesItsEpoch()),
    "buckets": lambda workers: DataLoader(Rows(0.1), batch_sampler=Buckets(), num_workers=workers),
    "persistent": lambda workers: DataLoader(Rows(), BATCH_SIZE, True, num_workers=1, persistent_workers=True),
    "subclass": lambda workers: Scaling(Rows(), BATCH_SIZE, shuffle=True, num_workers=workers),
    "stream": lambda workers: DataLoader(Stream(), BATCH_SIZE, num_workers=workers),
    "reseeded stream": lambda workers: DataLoader(Reseeded(), BATCH_SIZE, num_workers=workers),
    "stateful": lambda workers: StatefulDataLoader(Rows(), BATCH_SIZE, shuffle=True, num_workers=workers),
    "stateful stream": lambda workers: StatefulDataLoader(Cursor(), BATCH_SIZE, num_workers=workers),
    "cycling": lambda workers: two("max_size_cycle", workers),
    "to the shortest": lambda workers: two("min_size", workers),
    "lazy sampler": lambda workers: indexed(workers, sampler=DrawsLazily()),
    "stream that shares": lambda workers: DataLoader(SharesItsGenerator(), BATCH_SIZE, num_workers=workers),
    "persistent, augmenting": lambda workers: indexed(1, shuffle=True, persistent_workers=True),
}
# A resume may be inexact for these, and must then say so.
RARE = {"lazy sampler", "stream that shares", "persistent, augmenting"}


class Average(nn.Module):
    def __init__(self):
        super().__init__()
        self.updates = 0
        self.register_buffer("mean", torch.zeros(8))


@dataclass
class Meter:
    total: float = 0.0
    recent: deque = field(default_factory=lambda: deque(maxlen=3))


class Model(pl.LightningModule):
    temperature = 1.0

    def __init__(self, habits):
        super().__init__()
        self.save_hyperparameters({"strength": 1.0})
        self.habits = habits
        self.head = nn.Linear(16, 8)
        self.dropout = nn.Dropout(0.2)
        self.average = Average()
        self.meter = Meter()
        self.best = 10.0
        self.register_buffer("memory", torch.zeros(16), persistent=False)
        self.automatic_optimization = "manual" not in habits

    def forward(self, x):
        logits = self.head(self.dropout(x + self.memory)) / self.temperature + self.average.mean
        return logits * self.hparams.strength * (1 + 0.01 * (self.best + sum(self.meter.recent) + self.meter.total))

    def training_step(self, batch, batch_idx):
        parts = list(batch.values()) if isinstance(batch, dict) else [batch]
        x, y, index = (torch.cat(column) for column in zip(*parts, strict=True))
        TRACE["batches"].append(index.tolist())
        loss = nn.functional.cross_entropy(self(x), y)
        if "running values" in self.habits:
            self.meter.total += 0.1 * loss.item()
            self.meter.recent.append(loss.item())
            self.memory = 0.1 * x.mean(0)
        if self.automatic_optimization:
            return loss
        self.manual_backward(loss)
        if batch_idx % 2:
            self.optimizers().step()
            self.optimizers().zero_grad()
        return None

    def on_train_batch_end(self, *args):
        if "counter on a child" in self.habits:
            self.average.updates += 1
            self.average.mean.lerp_(self.head.bias.detach(), 1 / self.average.updates)
        if "own scheduler" in self.habits:
            self.warmup.step()

    def on_train_epoch_start(self):
        if "annealing" in self.habits:
            self.temperature *= 0.9
            self.dropout.p += 0.1
            self.hparams.strength *= 1.1
        if "running values" in self.habits:
            self.meter = Meter()
        if "freezing" in self.habits and self.current_epoch == 1:
            self.head.bias.requires_grad_(False)
            self.dropout.eval()
        if "curriculum" in self.habits and hasattr(getattr(self.trainer.train_dataloader, "dataset", None), "noise"):
            self.trainer.train_dataloader.dataset.noise *= 2

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", nn.functional.cross_entropy(self(batch[0]), batch[1]))

    def on_validation_epoch_end(self):
        if "best so far" in self.habits:
            self.best = min(self.best, self.trainer.callback_metrics["val_loss"].item())

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.02)
        self.warmup = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.95**step)
        return optimizer


class Data(pl.LightningDataModule):
    def __init__(self, recipe):
        super().__init__()
        self.make = lambda: LOADERS[recipe.loader](recipe.workers)
        self.kept = self.make() if "kept loader" in recipe.habits else None
        self.requests = 0

    def train_dataloader(self):
        called("train_dataloader")
        self.requests += 1
        torch.rand(self.requests)
        return self.make() if self.kept is None else self.kept

    def val_dataloader(self):
        called("val_dataloader")
        return DataLoader(Rows(), 12)


class Nudging(pl.Callback):
    """Keeps a count, and has no `state_dict`."""

    def __init__(self):
        self.steps = Counter()

    def on_train_batch_start(self, trainer, model, *args):
        self.steps[trainer.current_epoch] += 1
        model.head.weight.data += 1e-3 * self.steps.total()


class Exporting(pl.Trainer):
    def save_checkpoint(self, *args, **kwargs):
        called("save_checkpoint")
        super().save_checkpoint(*args, **kwargs)


def count_signal(*_):
    called("handler")


def exit_on_signal(*_):
    called("handler")
    sys.exit(99)


HABITS = (
    *("annealing", "counter on a child", "own scheduler", "running values", "freezing", "curriculum", "best so far"),
    *("manual", "stateful callback", "kept loader", "ModelCheckpoint"),
)
OPTIONS = (
    {"reload_dataloaders_every_n_epochs": 1},
    {"reload_dataloaders_every_n_epochs": 2},
    {"accumulate_grad_batches": 4},
    {"limit_train_batches": 4},
    {"val_check_interval": 2},
    {"check_val_every_n_epoch": 2},
    {"num_sanity_val_steps": 0},
    {"max_steps": 100},
)


@dataclass(frozen=True)
class Recipe:
    loader: str
    workers: int
    habits: frozenset
    options: dict
    handler: object
    stop: int

    @classmethod
    def drawn(cls, seed):
        rng = random.Random(seed)
        habits = frozenset(habit for habit in HABITS if rng.random() < 0.35)
        options = dict(itertools.chain(*(one.items() for one in OPTIONS if rng.random() < 0.25)))
        if "manual" in habits:
            options.pop("accumulate_grad_batches", None)
        handler = rng.choice([signal.SIG_DFL, count_signal, exit_on_signal])
        loader = list(LOADERS)[seed % len(LOADERS)]
        return cls(loader, int(rng.random() < 0.3), habits, options, handler, stop=rng.randrange(1, 9 + 8 * (seed % 2)))
