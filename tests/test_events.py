"""One module patches the Trainer, and a fault in a subscriber never ends a fit."""

import contextlib
import re
import signal
import threading
import types

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.tuner import Tuner

from lightning_devguard import DeviceGuard
from lightning_devguard.checkpointer import Checkpointer
from lightning_devguard.compat.events import Event, Events
from lightning_devguard.findings import FindingError, FindingLog
from lightning_devguard.parity.checker import ParityChecker
from lightning_devguard.resume.data.tracker import DataTracker
from lightning_devguard.resume.resumer import Resumer
from lightning_devguard.resume.tracker import RunTracker
from lightning_devguard.resume.training_changes import TrainingChanges
from lightning_devguard.save.points import SavePoints
from lightning_devguard.save.saver import Saver
from tests.end_to_end.processes import ROOT
from tests.test_patching import events_of, marking
from tests.toys import Classifier, loader, make_trainer, problems

EVENT = Event.SANITY_CHECK


@pytest.fixture
def run():
    """Events on a stand-in whose one method notes its calls."""
    calls, log = [], FindingLog()

    def method(*args, **kwargs):
        calls.append((args, kwargs))
        if "fail" in args:
            raise KeyError("the user's")
        return "result"

    owner = types.SimpleNamespace(**{EVENT.value: method})
    return types.SimpleNamespace(
        events=Events(owner, log),
        call=lambda *args, **kwargs: getattr(owner, EVENT.value)(*args, **kwargs),
        is_patched=lambda: getattr(owner, EVENT.value) is not method,
        calls=calls,
        log=log,
    )


def fault(*args, **kwargs):
    raise ZeroDivisionError


@contextlib.contextmanager
def fault_on_exit():
    yield
    fault()


FAULTS = {
    "before": lambda events: events.before(EVENT, fault, "testing"),
    "after": lambda events: events.after(EVENT, fault, "testing"),
    "on entry": lambda events: events.around(EVENT, fault, "testing"),
    "on exit": lambda events: events.around(EVENT, fault_on_exit, "testing"),
    "in place of the call": lambda events: events.through(EVENT, fault, "testing"),
}


@pytest.mark.parametrize("where", FAULTS)
def test_after_a_fault_the_method_has_run_once_with_all_its_arguments(run, where):
    FAULTS[where](run.events)
    assert run.call(1, method=2) == "result"
    assert run.calls == [((1,), {"method": 2})]
    assert [(finding.kind, finding.path) for finding in run.log.findings] == [("guard-fault", "testing")]


def test_the_methods_own_error_and_a_stop_on_purpose_pass_through(run):
    def stop():
        raise FindingError("on purpose")

    run.events.around(EVENT, contextlib.nullcontext, "testing")
    with pytest.raises(KeyError, match="the user's"):
        run.call("fail")
    run.events.after(EVENT, stop, "testing")
    with pytest.raises(FindingError):
        run.call()
    assert run.log.findings == []


def test_a_method_is_patched_only_while_it_has_subscribers(run):
    order = []
    first = run.events.around(EVENT, marking(order, "first"), "testing")
    run.events.around_next(EVENT, marking(order, "once"), "testing")
    run.call()
    run.call()
    assert order == ["<once", "<first", "first>", "once>", "<first", "first>"]
    first.close()
    assert not run.is_patched()


def test_each_event_has_its_place_among_the_hooks():
    seen = []

    def note(name):
        return lambda *_: seen.append(name)

    hooks = (
        "on_train_epoch_start",
        "on_validation_batch_end",
        "on_validation_end",
        "on_train_epoch_end",
        "on_train_end",
    )
    callback = LambdaCallback(**{hook: note(hook) for hook in hooks})
    trainer = make_trainer(callback, limit_train_batches=1, limit_val_batches=1, num_sanity_val_steps=0)
    expected = [
        *(
            Event.TRAIN_LOADERS_READY,
            "on_train_epoch_start",
            Event.EPOCH_START,
            Event.BATCHES_RESET,
            Event.BATCHES_START,
        ),
        *("on_validation_batch_end", Event.VALIDATION_BATCH, Event.VALIDATION_LOADER_END, "on_validation_end"),
        *(Event.VALIDATION, Event.BATCH_END, Event.BATCHES, "on_train_epoch_end", Event.EPOCH_COUNT),
        *("on_train_end", Event.TRAINING_END, Event.TEARDOWN),
    ]
    events = events_of(trainer)
    for event in set(expected) - set(hooks):
        events.after(event, note(event), "testing")
    trainer.fit(Classifier(), loader(), loader())
    assert seen == expected


def patched_methods(trainer):
    loop = trainer.fit_loop
    owners = [trainer, trainer.strategy, trainer.precision_plugin, trainer._checkpoint_connector]
    owners += [trainer._signal_connector, loop, loop.epoch_progress, loop.epoch_loop, loop.epoch_loop.val_loop]
    return {name for owner in owners for name in vars(owner) if callable(getattr(type(owner), name, None))}


def test_a_guard_that_does_not_save_leaves_the_loops_and_the_signals_alone():
    seen = []
    worker_loop = torch.utils.data._utils.worker._worker_loop

    def note(trainer, *_):
        is_stock = torch.utils.data._utils.worker._worker_loop is worker_loop
        seen.append((patched_methods(trainer), type(signal.getsignal(signal.SIGTERM)).__name__, is_stock))

    trainer = make_trainer(DeviceGuard(every_n_epochs=0), LambdaCallback(on_train_batch_end=note))
    trainer.fit(Classifier(), loader(), loader())
    assert seen == [({"_teardown"}, "_HandlersCompose", True)] * 4


def test_a_tuner_that_fails_leaves_no_patch_and_no_thread():
    class Fails(Classifier):
        lr = 0.1

        def training_step(self, batch, batch_idx):
            raise KeyError

    trainer = make_trainer(DeviceGuard(parity_batches=0))
    worker_loop, threads = torch.utils.data._utils.worker._worker_loop, set(threading.enumerate())
    with pytest.raises(KeyError):
        Tuner(trainer).lr_find(Fails(), loader())
    assert patched_methods(trainer) == set()
    assert torch.utils.data._utils.worker._worker_loop is worker_loop
    assert [thread.name for thread in set(threading.enumerate()) - threads if "devguard" in thread.name] == []


FEATURE_METHODS = [
    (cls, name)
    for cls in (Checkpointer, SavePoints, Saver, ParityChecker, Resumer, RunTracker, DataTracker, TrainingChanges)
    for name, member in vars(cls).items()
    if isinstance(member, types.FunctionType) and (name == "__init__" or not name.startswith("_"))
]


def test_a_fault_in_any_method_of_a_feature_is_a_warning(monkeypatch):
    def weights(*guards):
        torch.manual_seed(0)
        trainer = make_trainer(*guards, max_epochs=2, limit_train_batches=2, limit_val_batches=1)
        trainer.fit(model := Classifier(), loader(shuffle=True), loader())
        return model.head.weight

    def failing(*args, **kwargs):
        reached.append(True)
        raise ZeroDivisionError

    expected = weights()
    for number, (cls, name) in enumerate(FEATURE_METHODS):
        reached, guard = [], DeviceGuard(str(number), parity_batches=0)
        # What a feature closes must still be closed, or it would stay for later tests.
        method = vars(cls)[name] if name == "close" else lambda self, *args, **kwargs: None
        with monkeypatch.context() as patch:
            patch.setattr(cls, name, lambda *args, method=method, **kwargs: failing(method(*args, **kwargs)))
            assert torch.equal(weights(guard), expected), (cls, name)
        assert {finding.kind for finding in problems(guard.findings)} == ({"guard-fault"} if reached else set()), name


def test_the_manual_gives_a_reason_for_each_event():
    listed = re.findall(r"^\| `([A-Z_]+)`", (ROOT / "docs" / "architecture.md").read_text(), flags=re.MULTILINE)
    assert sorted(listed) == sorted(event.name for event in Event)


def test_no_other_module_patches_a_trainer():
    patchers = re.compile(r"\b(patched|wrap_method|setattr)\(\s*(self\._)?trainer\b")
    package = ROOT / "lightning_devguard"
    # The worker replays steps on a Trainer of its own.
    paths = [path for path in package.rglob("*.py") if "replay" not in path.relative_to(package).parts]
    assert [path.name for path in paths if patchers.search(path.read_text())] == ["events.py"]
