"""The rule for what a resume puts back: plain functions first, and then whole fits."""

import copy
import io
import itertools
import re
import signal
import time
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Subset

from lightning_devguard import DeviceGuard, latest_checkpoint
from lightning_devguard.resume.put_back import PutBack
from lightning_devguard.state import inventory as inventories
from lightning_devguard.state.clocks import clock_of
from lightning_devguard.state.digests import digest
from lightning_devguard.state.inventory import Inventory, Owner
from lightning_devguard.state.plain_values import Encoder, decode
from tests.resume.runs import Noisy, Samples, fit, found, portable, same_weights, seed
from tests.resume.stops import in_parts, unbroken
from tests.toys import Classifier, X, loader, make_trainer, problems

CPU = torch.device("cpu")
VALUES = [
    *(signal.Signals.SIGTERM, re.IGNORECASE | re.DOTALL),
    *(3, -0.5, float("inf"), True, None, "text \udc80", [1, 2.0, "a"], (1, (2, [3])), {1, 2}, {(1, 2): [3]}),
    *(deque([1], maxlen=4), Counter(a=2), OrderedDict(b=1), defaultdict(list, a=[1]), Path("a/b"), torch.Size([2])),
    *(torch.arange(3), torch.ones(2, dtype=torch.bfloat16), torch.tensor(True), np.arange(3.0), np.int64(4)),
]


@pytest.mark.parametrize("value", VALUES, ids=ascii)
def test_a_plain_value_comes_back_as_itself_under_weights_only(value):
    torch.save(Encoder(10_000).encode(value), "value.pt")
    back = decode(torch.load("value.pt", weights_only=True), CPU)
    assert (type(back), digest(back), repr(back)) == (type(value), digest(value), repr(value))


def test_digests_tell_values_apart():
    big = torch.zeros(2**19)
    edited = big.clone()
    edited[1000:3000] = 1
    many = {index: [index] for index in range(200)}
    others = [1.0, "3", [1, 2], [2, 1], {(1, 2): [4]}, big, edited, many, many | {7: [8]}, lambda: 0]
    assert len({digest(value) for value in (*VALUES, *others)}) == len(VALUES) + len(others)


def test_a_container_that_holds_itself_has_a_digest_and_is_not_plain():
    (cyclic := []).append(cyclic)
    assert digest(cyclic).startswith("<list 1")
    with pytest.raises(ValueError, match=r"too large|recursion"):
        Encoder(10**9).encode(cyclic)


def inventory_of(node):
    inventory = Inventory(lambda: {"model": Owner(node, vars(node))})
    inventory.note_start()
    return inventory


def resume(start, train, now):
    """The object after a resume, the paths put back, and the findings by kind."""
    inventory = inventory_of(node := SimpleNamespace(**start))
    train(node)
    changes = inventory.changes()
    put_back = PutBack(inventory_of(resumed := SimpleNamespace(**now)), [changes], CPU)
    put_back.apply(changes)
    return vars(resumed), put_back.restored(), {finding.kind: finding for finding in put_back.findings()}


def sets(**values):
    return lambda node: vars(node).update(values)


def test_what_training_changed_is_put_back_and_what_the_user_changed_is_kept():
    start = {"count": 0, "alpha": 0.1, "temperature": 1.0}
    now = {"count": 0, "alpha": 0.9, "temperature": 2.0}
    values, restored, findings = resume(start, sets(count=7, temperature=0.5, added=[1]), now)
    assert values == now | {"count": 7, "added": [1]}
    assert restored == ["model.added", "model.count"]
    assert (findings["attribute-kept"].severity, findings["attribute-kept"].path) == ("warning", "model.temperature")
    assert "alpha" not in str(findings["attribute-kept"])


def test_a_value_that_the_user_has_restored_needs_no_word():
    assert resume({"count": 0}, sets(count=7), {"count": 7}) == ({"count": 7}, [], {})


def test_a_removed_attribute_is_removed_again():
    assert resume({"warm": True}, lambda node: delattr(node, "warm"), {"warm": True})[0] == {}


@pytest.mark.parametrize("data", [object(), torch.zeros(1000), itertools.count()], ids=["object", "large", "iterator"])
def test_a_flag_does_not_return_without_its_data(data, monkeypatch):
    monkeypatch.setattr(inventories, "BUDGET_BYTES", 3000)
    start = {"ready": False, "data": None}
    values, restored, findings = resume(start, sets(ready=True, data=data), start)
    assert (values, restored) == (start, [])
    assert findings["attribute-lost"].severity == "warning"
    assert "changed model.data" in findings["attribute-lost"].message
    assert "Therefore model.ready" in findings["attribute-lost"].message


def test_a_container_is_edited_in_place_only_if_training_did_that():
    def train(node):
        node.edited.reverse()
        node.replaced = node.replaced[::-1]

    edited, replaced = [1, 2], [1, 2]
    values, _, _ = resume({"edited": [1, 2], "replaced": [1, 2]}, train, {"edited": edited, "replaced": replaced})
    assert values == {"edited": [2, 1], "replaced": [2, 1]}
    assert (edited, replaced) == ([2, 1], [1, 2])


class Seeded(Samples):
    def __init__(self, seed):
        super().__init__()
        self.seed = seed


def test_a_seed_and_an_argument_that_the_user_changed_are_kept():
    def model(seed, alpha):
        built = Noisy(lambda: DataLoader(Seeded(seed), 8))
        built.alpha = alpha
        return built

    fit(model(1, 0.1), max_epochs=None, max_steps=6)
    guard = fit(resumed := model(2, 0.9), ckpt_path=latest_checkpoint("run"), max_epochs=3)
    assert (resumed.alpha, resumed.trainer.train_dataloader.dataset.seed) == (0.9, 2)
    assert problems(guard.findings) == []


def test_what_on_train_start_sets_is_the_codes():
    class Planning(Noisy):
        def on_train_start(self):
            self.total = self.trainer.max_epochs

    fit(Planning(), max_epochs=1)
    guard = fit(resumed := Planning(), ckpt_path=portable(0), max_epochs=2)
    assert (resumed.total, guard.findings) == (2, [])


def test_one_line_lists_what_was_put_back(capsys):
    class Counting(pl.callbacks.ModelCheckpoint):
        epochs = 0

        def on_train_epoch_start(self, trainer, model):
            self.epochs += 1
            model.dropout.p = 0.1

    fit(Noisy(), callbacks=[Counting()], enable_checkpointing=True)
    guard = fit(Noisy(), ckpt_path=portable(0), callbacks=[Counting()], enable_checkpointing=True, max_epochs=2)
    assert "  Put back: model.dropout.p, Counting#0.epochs, as training left them.\n" in capsys.readouterr().err
    assert problems(guard.findings) == []


def test_a_validation_sample_stays_out_of_the_file_and_a_history_of_scores_goes_in():
    class Showing(Noisy):
        def __init__(self):
            super().__init__()
            self.history = []

        def on_validation_batch_end(self, outputs, batch, *args):
            self.example = X[:2].clone()

    class Scoring(pl.Callback):
        def on_validation_end(self, trainer, model):
            self.history = [*getattr(self, "history", []), {"step": trainer.global_step}]

    fit(Showing(), callbacks=[Scoring()], num_sanity_val_steps=0)
    assert X[0].numpy().tobytes() not in Path(portable(0)).read_bytes()
    options = {"num_sanity_val_steps": 0, "max_epochs": 2}
    guard = fit(Showing(), ckpt_path=portable(0), callbacks=[scoring := Scoring()], **options)
    assert scoring.history == [{"step": 4}, {"step": 8}]
    assert [(one.severity, one.path) for one in found(guard, "attribute-lost")] == [("note", "model.example")]


def test_ignore_is_the_fix_for_a_cache():
    class Keeping(Noisy):
        scale = 1.0

        def on_train_batch_end(self, *args):
            self.cache = object()
            self.scale *= 0.9
            self.head.bias.data *= self.scale

    def job(folder, epochs, **arguments):
        seed(0)
        guard = DeviceGuard(folder, parity_batches=0, **arguments)
        make_trainer(guard, max_epochs=epochs).fit(model := Keeping(), ckpt_path=latest_checkpoint(folder))
        return model, problems(guard.findings)

    job("plain", 1)
    (finding,) = job("plain", 2)[1]
    assert 'ignore=["*.cache"]' in finding.fix
    job("ignoring", 1, ignore=["*.cache"])
    resumed, findings = job("ignoring", 2, ignore=["*.cache"])
    assert same_weights(resumed, job("whole", 2)[0])
    assert findings == []


def test_a_hook_that_gives_the_next_shard_is_called_once_for_each():
    class Shards(pl.LightningDataModule):
        next_shard = 0

        def train_dataloader(self):
            asked.append(self.next_shard)
            self.next_shard += 1
            return DataLoader(Samples(), 8)

        def state_dict(self):
            return {"next_shard": self.next_shard}

        def load_state_dict(self, state):
            self.next_shard = state["next_shard"]

    asked = []
    for steps in (2, 8, 10, 16):
        options = {"max_epochs": 9, "max_steps": steps, "reload_dataloaders_every_n_epochs": 1, "limit_val_batches": 0}
        make_trainer(DeviceGuard("run", parity_batches=0), **options).fit(
            Noisy(), Shards(), ckpt_path=latest_checkpoint("run")
        )
    assert asked == [0, *(0, 1), 2, *(2, 3)]


@pytest.mark.filterwarnings("ignore")
def test_a_tuner_that_discards_the_progress_is_named():
    def job(epochs):
        model = Noisy()
        model.lr = 0.02
        finder = pl.callbacks.LearningRateFinder(num_training_steps=3, update_attr=False)
        return model, fit(model, ckpt_path=latest_checkpoint("run"), callbacks=[finder], max_epochs=epochs)

    job(1)
    model, guard = job(2)
    assert [finding.kind for finding in problems(guard.findings)] == ["resume-discarded"]
    assert len(model.seen) >= 8  # both epochs, from batches that were not left unread


def test_a_resume_without_the_validation_loader_is_no_fault():
    def job(*loaders, **options):
        guard = DeviceGuard("run", parity_batches=0)
        make_trainer(guard, **options).fit(Classifier(), *loaders, ckpt_path=latest_checkpoint("run"))
        return guard.findings

    job(loader(), loader())
    assert job(loader(), max_epochs=2) == []


def stopped_and_resumed(build, callbacks=tuple, stop=6):
    """Whether the resumed run ends with the unbroken one's weights, and its warnings."""
    parts, findings = in_parts(build, [stop], callbacks, max_epochs=3)
    return same_weights(unbroken(build, callbacks, max_epochs=3), parts[-1]), problems(findings)


class Averaging(pl.Callback):
    """Keeps a copy of the weights outside the module tree, and has no `state_dict`."""

    def on_fit_start(self, trainer, model):
        self.copy = copy.deepcopy(model.head)
        self.shadow = {name: value.clone() for name, value in model.state_dict().items()}

    def on_train_batch_end(self, trainer, model, *args):
        self.copy.weight.data.lerp_(model.head.weight.data, 0.1)
        self.shadow["head.bias"].lerp_(model.head.bias.data, 0.1)
        model.head.weight.data.lerp_(self.copy.weight.data, 0.1)
        model.head.bias.data.lerp_(self.shadow["head.bias"], 0.1)


def test_an_average_that_starts_as_a_copy_of_the_weights_is_put_back():
    assert stopped_and_resumed(Noisy, lambda: [Averaging()]) == (True, [])


class Hooking(pl.Callback):
    hooked = False

    def on_train_batch_start(self, trainer, model, *args):
        if not self.hooked:
            model.head.weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
            self.hooked = True


def test_a_flag_does_not_return_without_its_hook_on_another_object():
    is_exact, (finding,) = stopped_and_resumed(Noisy, lambda: [Hooking()])
    assert is_exact
    assert "model.head.<hooks>" in finding.message


class Recurrent(Noisy):
    hidden = None

    def forward(self, x):
        self.hidden = x.mean(0) + (0 if self.hidden is None else 0.5 * self.hidden)
        return super().forward(x + self.hidden)

    def on_train_epoch_start(self):
        self.hidden = None


def test_a_state_that_training_has_set_since_the_validation_is_put_back():
    assert stopped_and_resumed(Recurrent) == (True, [])


class Caching(Samples):
    def __init__(self):
        super().__init__()
        self.cache, self.file = {}, None

    def __getitem__(self, index):
        self.file = self.file or io.BytesIO()
        return self.cache.setdefault(index, super().__getitem__(index))


@pytest.mark.parametrize("stop", [2, 3, 5])
def test_a_cache_that_validation_shares_stays_out_of_the_file_and_is_no_cause_for_a_warning(stop):
    def build():
        data = Caching()
        return Noisy(lambda: DataLoader(Subset(data, range(24)), 8, True), lambda: DataLoader(Subset(data, [30]), 8))

    assert stopped_and_resumed(build, stop=stop) == (True, [])
    assert not any(X[30].numpy().tobytes() in path.read_bytes() for path in Path("run").glob("*.ckpt"))


@pytest.mark.parametrize("clock", [time.time, time.monotonic, datetime.now])
def test_a_timer_starts_again(clock):
    saved = next(reading for reading in iter(clock, None) if clock_of(reading))
    values, _, findings = resume(
        {"lazy": None, "since": clock()}, sets(lazy=saved, since=saved), {"lazy": None, "since": 0}
    )
    assert values["lazy"] > saved
    assert (values["since"], findings) == (0, {})


def test_a_number_that_a_clock_could_have_shown_is_put_back():
    total = round(time.monotonic() - 0.002, 3)
    assert resume({"total": 0}, sets(total=total), {"total": 0})[0] == {"total": total}


@dataclass
class Meter:
    total: float = 0.0


@dataclass(slots=True)
class Settings:
    temperature: float = 1.0


Output = namedtuple("Output", "loss count")


def test_the_users_own_simple_objects_come_back():
    def train(node):
        node.meter = Meter(2.5)
        node.outputs.append(Output(0.5, 4))
        node.settings.temperature = 0.1

    start = {"meter": None, "outputs": [], "settings": Settings()}
    values, _, findings = resume(start, train, {"meter": None, "outputs": [], "settings": (own := Settings())})
    assert (values, findings) == ({"meter": Meter(2.5), "outputs": [Output(0.5, 4)], "settings": Settings(0.1)}, {})
    assert values["settings"] is own


def test_a_file_cannot_make_an_instance_of_a_librarys_class():
    with pytest.raises(ValueError, match="not a class of this project"):
        decode(("object", ("subprocess", "Popen", ("dict", []))), CPU)


def test_what_a_signal_handler_sets_is_not_put_back():
    class Graceful(pl.Callback):
        preempted = False

        def on_fit_start(self, *args):
            signal.signal(signal.SIGTERM, lambda *_: setattr(self, "preempted", True))

        def on_train_batch_end(self, trainer, *args):
            trainer.should_stop = self.preempted

    previous = signal.getsignal(signal.SIGTERM)
    try:
        assert stopped_and_resumed(Noisy, lambda: [Graceful()]) == (True, [])
    finally:
        signal.signal(signal.SIGTERM, previous)


def test_what_the_data_made_from_a_setting_does_not_outlast_a_change_of_it():
    class Lazy:
        def __init__(self, size):
            self.size, self.batches = size, None

        def __len__(self):
            return 32 // self.size

        def __iter__(self):
            self.batches = self.batches or [list(range(at, at + self.size)) for at in range(0, 32, self.size)]
            return iter(self.batches)

    fit(Noisy(lambda: DataLoader(Samples(), batch_sampler=Lazy(8))))
    model = Noisy(lambda: DataLoader(Samples(), batch_sampler=Lazy(4)))
    guard = fit(model, ckpt_path=portable(0), max_epochs=2)
    assert {len(batch) for batch in model.seen} == {4}
    assert found(guard, "attribute-kept")[0].path.endswith(".batches")


def test_class_weights_that_a_validation_updates_are_put_back():
    class Weighting(Noisy):
        def __init__(self):
            super().__init__()
            self.weights = torch.ones(8)

        def forward(self, x):
            return super().forward(x) * self.weights

        def on_validation_epoch_end(self):
            self.weights = self.weights * 0.9

    assert stopped_and_resumed(Weighting) == (True, [])


def test_an_average_that_is_too_large_for_the_file_is_named(monkeypatch):
    monkeypatch.setattr(inventories, "BUDGET_BYTES", 3000)
    is_exact, (finding,) = stopped_and_resumed(Noisy, lambda: [Averaging()])
    assert not is_exact
    assert "Averaging#0.copy" in finding.message


class Clipping(Noisy):
    views = None

    def on_train_batch_end(self, *args):
        self.views = self.views or [parameter.data for parameter in self.parameters()]
        for view in self.views:
            view.clamp_(-0.1, 0.1)


def test_views_of_the_weights_do_not_come_back_as_copies():
    assert stopped_and_resumed(Clipping)[0]


def test_a_nested_dict_that_two_objects_share_stays_shared():
    shared = {"noise": 1.0}
    values, _, _ = resume(
        {"all": {"data": {"noise": 1.0}}}, lambda node: node.all["data"].update(noise=0.5), {"all": {"data": shared}}
    )
    assert values["all"]["data"] is shared
    assert shared == {"noise": 0.5}


def test_a_validations_list_of_outputs_does_not_hold_back_its_best_score():
    class Collecting(Noisy):
        best = 9.0

        def forward(self, x):
            return super().forward(x) * self.best

        def on_validation_epoch_start(self):
            self.outputs = []

        def on_validation_batch_end(self, outputs, batch, *args):
            self.outputs.append(batch[0])
            self.best *= 0.9

    assert stopped_and_resumed(Collecting) == (True, [])


def test_a_copy_of_the_first_weights_is_said_to_differ():
    class Anchored(Noisy):
        def on_train_start(self):
            self.anchor = [parameter.detach().clone() for parameter in self.parameters()]

    _, (finding,) = stopped_and_resumed(Anchored)
    assert (finding.kind, finding.path) == ("attribute-kept", "model.anchor")


def test_a_shards_number_does_not_return_without_its_rows():
    class Sharded(Samples):
        shard, rows = None, None

        def __getitem__(self, index):
            if self.shard != index // 32:
                self.shard, self.rows = index // 32, {at: Samples()[at] for at in range(32)}
            return self.rows[index]

    assert stopped_and_resumed(lambda: Noisy(lambda: DataLoader(Sharded(), 8)), stop=4)[0]


@pytest.mark.parametrize("stop", [4, 6])
def test_pseudo_labels_that_a_hook_adds_are_no_cache(stop):
    class Labelled(Samples):
        def __init__(self):
            super().__init__()
            self.extra = {}

        def __getitem__(self, index):
            return self.extra.get(index) or super().__getitem__(index)

    class Labelling(Noisy):
        def on_train_epoch_end(self):
            self.trainer.train_dataloader.dataset.extra[self.current_epoch] = (torch.randn(16), torch.tensor(0), 0)

    assert stopped_and_resumed(lambda: Labelling(lambda: DataLoader(Labelled(), 8)), stop=stop) == (True, [])
