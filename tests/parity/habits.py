"""Ordinary habits of model code, and a recipe from each seed that mixes a few of them into one LightningModule.

Each habit is a mixin over `Plain`. None changes what the model computes after the last epoch, so the model that `fit`
leaves behind is the model that was saved. Nothing here imports the guard.
"""

import copy
import functools
import logging
import random
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import lightning.pytorch as pl
import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

from tests.toys import X, Y, loader

EPOCHS, WIDTH, CLASSES, OUTLIER = 2, 12, 8, 30.0
HEALTHY, FAULTY, DEBATABLE = "healthy", "faulty", "debatable"

# What one habit needs and another spoils. Such a pair would crash, or differ between runs, without any guard.
COPY, PICKLE, PURE = "deepcopy works", "pickling works", "forward is a pure function"

calls_in_module = 0
steps_in_module = 0


@dataclass(frozen=True)
class Habit:
    mixin: type
    health: str
    needs: frozenset
    spoils: frozenset
    callback: type | None

    @property
    def name(self):
        return self.mixin.__name__

    def goes_with(self, other):
        return self is not other and not (self.needs & other.spoils or self.spoils & other.needs)


HABITS = {}


def habit(health, *, needs=(), spoils=(), callback=None):
    def register(mixin):
        HABITS[mixin.__name__] = Habit(mixin, health, frozenset(needs), frozenset(spoils), callback)
        return mixin

    return register


class Plain(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(16, WIDTH)
        self.head = nn.Linear(WIDTH, CLASSES)

    def features(self, x):
        return self.body(x).tanh()

    def forward(self, x):
        return self.head(self.features(x))

    def run(self, x):
        return self(x)

    def validation_scores(self, x, batch_idx):
        return self.run(x)

    def training_step(self, batch, batch_idx):
        loss = functional.cross_entropy(self.run(batch[0]), batch[1])
        self.log("train_loss", loss, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        scores = self.validation_scores(batch[0], batch_idx)
        self.log("val_loss", functional.cross_entropy(scores, batch[1]))
        self.log("val_acc", (scores.argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self):
        return torch.optim.Adam([weight for weight in self.parameters() if weight.requires_grad], 0.02)


def ramp(size):
    """A shift that differs by position, since an even one would cancel in a softmax."""
    return torch.linspace(-1, 1, size)


# Copies


@habit(HEALTHY, needs=[COPY])
class CopiesItselfInAStep(Plain):
    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        pruned = copy.deepcopy(self)
        with torch.no_grad():
            pruned.head.weight[:, ::2] = 0
        self.log("val_pruned_loss", functional.cross_entropy(pruned(batch[0]), batch[1]))
        return super().validation_step(batch, batch_idx, dataloader_idx)


class KeepFirstModel(pl.Callback):
    def on_validation_batch_end(self, trainer, model, outputs, batch, batch_idx, dataloader_idx=0):
        if not model.earlier and not trainer.sanity_checking:
            model.earlier.append(copy.deepcopy(model))

    def on_train_end(self, trainer, model):
        with torch.inference_mode():
            model.earlier_scores = model.earlier[0](X[:4])


@habit(HEALTHY, needs=[COPY], callback=KeepFirstModel)
class KeepsACopy(Plain):
    def __init__(self):
        super().__init__()
        self.earlier = []


@habit(HEALTHY, needs=[PICKLE])
class SavesItselfInAStep(Plain):
    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        if batch_idx == 0:
            torch.save(self, f"whole_{self.current_epoch}.pt")
        return super().validation_step(batch, batch_idx, dataloader_idx)


def follow(teacher, student):
    with torch.no_grad():
        for slow, fast in zip(teacher.parameters(), student.parameters(), strict=True):
            slow.lerp_(fast, 0.3)


@habit(HEALTHY)
class AveragedTeacher(Plain):
    def __init__(self):
        super().__init__()
        self.teacher = copy.deepcopy(self.head).requires_grad_(False)

    def on_train_batch_end(self, *args):
        super().on_train_batch_end(*args)
        follow(self.teacher, self.head)

    def validation_scores(self, x, batch_idx):
        return super().validation_scores(x, batch_idx) + self.teacher(self.features(x))


@habit(FAULTY)
class AveragedTeacherInAList(Plain):
    def __init__(self):
        super().__init__()
        self.teachers = [copy.deepcopy(self.head).requires_grad_(False)]

    def on_train_batch_end(self, *args):
        super().on_train_batch_end(*args)
        follow(self.teachers[0], self.head)

    def validation_scores(self, x, batch_idx):
        return super().validation_scores(x, batch_idx) + self.teachers[0](self.features(x))


# Counters


@habit(HEALTHY, spoils=[PURE])
class CountsCalls(Plain):
    calls_in_class = 0

    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        global calls_in_module
        self.calls += 1
        CountsCalls.calls_in_class += 1
        calls_in_module += 1
        return super().forward(x)


@habit(FAULTY, spoils=[PURE])
class WarmsUpByInstanceCounter(Plain):
    def __init__(self):
        super().__init__()
        self.warmth = 0

    def forward(self, x):
        self.warmth += 1
        return super().forward(x) * (1 + self.warmth / 50)


# The next two count in training only. Otherwise a process that checks many files could reach the live count by luck.
@habit(FAULTY, spoils=[PURE])
class WarmsUpByClassCounter(Plain):
    steps_in_class = 0

    def forward(self, x):
        WarmsUpByClassCounter.steps_in_class += self.training
        return super().forward(x) * (1 + self.steps_in_class / 10)


@habit(FAULTY, spoils=[PURE])
class WarmsUpByGlobalCounter(Plain):
    def forward(self, x):
        global steps_in_module
        steps_in_module += self.training
        return super().forward(x) * (1 + steps_in_module / 10)


def shared_counters():
    return calls_in_module, steps_in_module, CountsCalls.calls_in_class, WarmsUpByClassCounter.steps_in_class


def reset_shared_counters():
    """As in a new process."""
    global calls_in_module, steps_in_module
    calls_in_module = steps_in_module = CountsCalls.calls_in_class = WarmsUpByClassCounter.steps_in_class = 0


class OpenLogFile(pl.Callback):
    def on_fit_start(self, trainer, model):
        self.handler = logging.FileHandler("calls.log")
        logging.getLogger(__name__).setLevel(logging.INFO)
        logging.getLogger(__name__).addHandler(self.handler)

    def teardown(self, trainer, model, stage):
        logging.getLogger(__name__).setLevel(logging.NOTSET)
        logging.getLogger(__name__).removeHandler(self.handler)
        self.handler.close()

    def on_exception(self, trainer, model, exception):
        self.teardown(trainer, model, "fit")


@habit(HEALTHY, spoils=[PURE], callback=OpenLogFile)
class LogsEachCall(Plain):
    def forward(self, x):
        logging.getLogger(__name__).info("%d samples", len(x))
        return super().forward(x)


# Caches


@habit(HEALTHY, spoils=[PURE])
class LazyTable(Plain):
    def features(self, x):
        if not hasattr(self, "waves"):
            self.waves = torch.arange(WIDTH).sin()
        return super().features(x) + self.waves


@habit(FAULTY, spoils=[PURE])
class LazyTableFromFirstBatch(Plain):
    def __init__(self):
        super().__init__()
        self.centre = None

    def features(self, x):
        if self.centre is None:
            self.centre = x[:3].mean(0) + torch.randn(16)
        return super().features(x - self.centre)


@habit(HEALTHY, spoils=[PURE])
class MemoryBankInABuffer(Plain):
    def __init__(self):
        super().__init__()
        self.register_buffer("memory", torch.zeros(4, WIDTH))

    def features(self, x):
        features = super().features(x)
        if self.training:
            self.memory.copy_(torch.cat([features.detach()[:1].float(), self.memory[:-1]]))
        return features - self.memory.mean(0)


class Bank:
    def __init__(self):
        self.rows = torch.zeros(64, WIDTH)
        self.filled = 0

    def add(self, row):
        self.rows[self.filled % len(self.rows)] = row
        self.filled += 1


@habit(FAULTY, spoils=[PURE])
class MemoryBankInAHelper(Plain):
    def __init__(self):
        super().__init__()
        self.bank = Bank()

    def features(self, x):
        features = super().features(x)
        self.bank.add(features.detach()[0])
        return features - self.bank.rows[:8].mean(0)


@habit(HEALTHY)
class CollectsOutputs(Plain):
    def __init__(self):
        super().__init__()
        self.collected = []

    def validation_scores(self, x, batch_idx):
        self.collected.append(super().validation_scores(x, batch_idx))
        return self.collected[-1]

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        super().validation_step(batch, batch_idx, dataloader_idx)
        return {"scores": self.collected[-1]}

    def on_validation_epoch_end(self):
        super().on_validation_epoch_end()
        self.log("val_spread", torch.cat(self.collected).float().std())
        self.collected.clear()


# Threads


class AskBetweenBatches(pl.Callback):
    """Waits for its thread, so the order of calls is fixed and the model may do anything in them."""

    def on_validation_batch_start(self, trainer, model, batch, batch_idx, dataloader_idx=0):
        with ThreadPoolExecutor(1) as pool:
            model.last_answer = pool.submit(torch.inference_mode()(model), X[:4]).result()


@habit(HEALTHY, callback=AskBetweenBatches)
class CalledByAThreadInTurn(Plain):
    pass


class Background(pl.Callback):
    """Repeats `work` in a thread for as long as the model trains."""

    def on_train_start(self, trainer, model):
        self.stopping, self.pool = threading.Event(), ThreadPoolExecutor(1)
        self.job = self.pool.submit(self.repeat, model)

    def repeat(self, model):
        results = [self.work(model)]
        while not self.stopping.wait(0.002):
            results.append(self.work(model))
        return results

    def stop(self):
        self.stopping.set()
        self.pool.shutdown()
        return self.job.result()

    def on_train_end(self, trainer, model):
        self.stop()

    def on_exception(self, trainer, model, exception):
        if hasattr(self, "stopping"):
            self.stopping.set()


class Serve(Background):
    def work(self, model):
        with torch.no_grad():
            model(X[:2])


@habit(HEALTHY, needs=[PURE], callback=Serve)
class CalledByAThreadAtAnyTime(Plain):
    pass


class Draw(Background):
    def work(self, model):
        return torch.rand((), generator=model.dice).item()

    def on_train_end(self, trainer, model):
        # How many were drawn depends on timing. That none was skipped or repeated does not.
        drawn = self.stop()
        model.dice.manual_seed(3)
        model.drew_in_order = drawn == [self.work(model) for _ in drawn]
        model.dice.manual_seed(3)


# A copy or a pickle would hold the generator at a moment that depends on timing.
@habit(HEALTHY, spoils=[COPY, PICKLE], callback=Draw)
class ThreadDrawsFromItsOwnGenerator(Plain):
    def __init__(self):
        super().__init__()
        self.dice = torch.Generator().manual_seed(3)


# Hooks


def soften(layer, inputs, output):
    return output / 2


@habit(HEALTHY)
class ForwardHookFromTheConstructor(Plain):
    def __init__(self):
        super().__init__()
        self.body.register_forward_hook(soften)


class WatchActivations(pl.Callback):
    def on_fit_start(self, trainer, model):
        self.peaks = []
        self.handle = model.body.register_forward_hook(self.watch)

    def watch(self, layer, inputs, output):
        self.peaks.append(output.max().item())

    def on_fit_end(self, trainer, model):
        self.handle.remove()
        model.peaks = self.peaks


@habit(HEALTHY, spoils=[PURE], callback=WatchActivations)
class WatchedByACallbackHook(Plain):
    pass


class SoftenScores(pl.Callback):
    def on_fit_start(self, trainer, model):
        model.head.register_forward_hook(soften)


@habit(FAULTY, callback=SoftenScores)
class ChangedByACallbackHook(Plain):
    pass


@habit(HEALTHY)
class CarriesStateFromAStartHook(Plain):
    def on_validation_epoch_start(self):
        super().on_validation_epoch_start()
        self.carried = torch.zeros(CLASSES)

    def validation_scores(self, x, batch_idx):
        scores = super().validation_scores(x, batch_idx) + self.carried
        self.carried = scores[0].float() / 4
        return scores


@habit(FAULTY)
class CalibratedInTheLastEndHook(Plain):
    def __init__(self):
        super().__init__()
        self.tilt = 0.0

    def on_validation_epoch_end(self):
        super().on_validation_epoch_end()
        if self.current_epoch == EPOCHS - 1:
            self.tilt = 2.0

    def forward(self, x):
        return super().forward(x) + self.tilt * ramp(CLASSES)


# Sampling


@habit(HEALTHY, spoils=[PURE])
class DropoutKeptOn(Plain):
    def features(self, x):
        return functional.dropout(super().features(x), 0.2, training=True)


@habit(HEALTHY, spoils=[PURE])
class NoiseFromTorch(Plain):
    def features(self, x):
        return super().features(x + 0.3 * torch.randn_like(x))


@habit(HEALTHY, spoils=[PURE])
class NoiseFromNumpy(Plain):
    def features(self, x):
        return super().features(x + torch.from_numpy(np.random.normal(0, 0.3, x.shape)).float())


@habit(HEALTHY, spoils=[PURE])
class NoiseFromItsOwnGenerator(Plain):
    def __init__(self):
        super().__init__()
        self.noise_source = torch.Generator().manual_seed(5)

    def features(self, x):
        return super().features(x + 0.3 * torch.randn(x.shape, generator=self.noise_source))


# Modes


@habit(HEALTHY, spoils=[PURE])  # for a moment within train(), the layer does count
class FrozenBatchNorm(Plain):
    def __init__(self):
        super().__init__()
        self.frozen_norm = nn.BatchNorm1d(WIDTH).requires_grad_(False).eval()
        self.frozen_norm.running_mean.normal_(0, 0.2)

    def train(self, mode=True):
        super().train(mode)
        self.frozen_norm.eval()
        return self

    def features(self, x):
        return self.frozen_norm(super().features(x))


@habit(HEALTHY, spoils=[PURE])
class ValidatesDropoutInTrainMode(Plain):
    def __init__(self):
        super().__init__()
        self.dropout = nn.Dropout(0.2)

    def on_validation_model_eval(self):
        super().on_validation_model_eval()
        self.dropout.train()

    def features(self, x):
        return self.dropout(super().features(x))


# It validates the same after a reload, but a plain eval() gives other scores. Either verdict can be defended.
@habit(DEBATABLE, spoils=[PURE])
class ValidatesBatchNormInTrainMode(Plain):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(WIDTH)

    def on_validation_model_eval(self):
        super().on_validation_model_eval()
        self.norm.train()

    def features(self, x):
        return self.norm(super().features(x))


class Adapter(nn.Linear):
    """Holds its low-rank part inside the weight while it is in eval mode."""

    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.left = nn.Parameter(torch.randn(WIDTH, 2) / 4)
        self.right = nn.Parameter(torch.randn(2, WIDTH) / 4)
        self.merged = False

    def train(self, mode=True):
        if self.merged != (not mode):
            self.merged = not mode
            self.weight.data.addmm_(self.left.data, self.right.data, alpha=1 if self.merged else -1)
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) if self.merged else super().forward(x) + x @ self.right.T @ self.left.T


@habit(HEALTHY)
class MergesWeightsInEval(Plain):
    def __init__(self):
        super().__init__()
        self.adapter = Adapter()

    def on_validation_model_train(self):
        self.train()  # by default Lightning restores the flags without calling train()

    def features(self, x):
        return self.adapter(super().features(x))


# Wrappers


@habit(HEALTHY, spoils=[COPY, PICKLE, PURE])  # each call leaves a weight with a graph on the layer
class WeightNorm(Plain):
    def __init__(self):
        super().__init__()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # deprecated, and still common
            self.normed = nn.utils.weight_norm(nn.Linear(WIDTH, WIDTH))

    def features(self, x):
        return self.normed(super().features(x))


@habit(HEALTHY, spoils=[PICKLE, PURE])
class Parametrized(Plain):
    def __init__(self):
        super().__init__()
        self.bounded = parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH))

    def features(self, x):
        return self.bounded(super().features(x))


@habit(HEALTHY, spoils=[PURE])  # torch.func refuses it
class CheckpointsActivations(Plain):
    def __init__(self):
        super().__init__()
        self.block = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU())

    def features(self, x):
        features = super().features(x)
        return features + checkpoint(self.block, features, use_reentrant=False)


@habit(HEALTHY)
class DataParallelOnTheCpu(Plain):
    def __init__(self):
        super().__init__()
        self.parallel = nn.DataParallel(nn.Linear(WIDTH, WIDTH)).cpu()
        self.parallel.device_ids = []  # also on a machine with GPUs

    def features(self, x):
        return self.parallel(super().features(x))


@habit(HEALTHY)
class CallsForwardDirectly(Plain):
    def run(self, x):
        return self.forward(x)


@habit(HEALTHY, needs=[PURE])
class GradientsPerSample(Plain):
    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        slopes = torch.func.vmap(torch.func.grad(lambda row: self(row[None]).logsumexp(1).sum()))(batch[0])
        self.log("val_slope", slopes.abs().mean())
        return super().validation_step(batch, batch_idx, dataloader_idx)


@habit(HEALTHY, spoils=[PURE])  # threads share autocast's cache of weights
class AutocastInForward(Plain):
    def __init__(self):
        super().__init__()
        self.coarse = nn.Linear(WIDTH, WIDTH)

    def features(self, x):
        features = super().features(x)
        with torch.autocast("cpu", torch.bfloat16):
            return self.coarse(features).float()


# State that the first batch does not show


@habit(FAULTY)
class FittedDriftFromTheSecondBatchOn(Plain):
    def __init__(self):
        super().__init__()
        self.drift = torch.zeros(16)

    def on_fit_start(self):
        super().on_fit_start()
        self.drift = X.std(0) * ramp(16)

    def validation_scores(self, x, batch_idx):
        return super().validation_scores(x - batch_idx * self.drift, batch_idx)


@habit(FAULTY)
class UnregisteredHeadForOutliers(Plain):
    def __init__(self):
        super().__init__()
        self.experts = {"outlier": nn.Linear(16, CLASSES).requires_grad_(False)}

    def forward(self, x):
        return torch.where(x[:, :1] > OUTLIER / 2, self.experts["outlier"](x), super().forward(x))


# Recipes


@functools.cache
def mixed_class(name):
    return type(name, tuple(HABITS[part].mixin for part in name.split("_")[1:]), {"__module__": __name__})


def __getattr__(name):
    """Lets any process import, and so unpickle, a class such as `With_LazyTable_WeightNorm`."""
    if name.startswith("With_"):
        return mixed_class(name)
    raise AttributeError(name)


@dataclass(frozen=True)
class Recipe:
    seed: int
    habits: tuple
    precision: str
    validation_loaders: int
    sanity_steps: int
    accumulated_batches: int
    guard_first: bool

    @classmethod
    def from_seed(cls, seed):
        """The habits take turns to lead. The others are healthy in the first round, so that none hides the leader."""
        dice, everything = random.Random(seed), list(HABITS.values())
        rounds, leader = divmod(seed, len(everything))
        chosen = [everything[leader]]
        pool = everything if rounds % 2 else [other for other in everything if other.health == HEALTHY]
        for _ in range(dice.randint(0, 3)):
            chosen.append(dice.choice([other for other in pool if all(map(other.goes_with, chosen))]))
        dice.shuffle(chosen)
        return cls(
            seed,
            tuple(chosen),
            precision=dice.choice(["32-true", "bf16-mixed"]),
            validation_loaders=dice.choice([1, 2]),
            sanity_steps=dice.choice([0, 2]),
            accumulated_batches=dice.choice([1, 1, 2]),
            guard_first=dice.choice([False, True]),
        )

    def __str__(self):
        habits = " + ".join(one.name if one.health == HEALTHY else f"{one.name} ({one.health})" for one in self.habits)
        return f"seed {self.seed}: {habits}; {self.precision}, {self.validation_loaders} validation loader(s)"

    @property
    def healthy(self):
        return all(one.health == HEALTHY for one in self.habits)

    @property
    def faulty(self):
        return any(one.health == FAULTY for one in self.habits)

    def model_class(self):
        return mixed_class("_".join(["With", *(one.name for one in self.habits)]))

    def callbacks(self):
        return [one.callback() for one in self.habits if one.callback]

    def trainer_options(self):
        return {
            "max_epochs": EPOCHS,
            "precision": self.precision,
            "num_sanity_val_steps": self.sanity_steps,
            "accumulate_grad_batches": self.accumulated_batches,
            "inference_mode": HABITS["GradientsPerSample"] not in self.habits,
        }

    def training_data(self):
        return loader(shuffle=True)

    def validation_data(self):
        """The only outliers are in the short last batch of the last loader."""
        x = X[:80].clone()
        x[-4:, 0] = OUTLIER
        last = loader(x, Y[:80])
        return last if self.validation_loaders == 1 else [loader(X[80:], Y[80:], batch_size=24), last]
