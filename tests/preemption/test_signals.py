"""Real signals to a fit in this process."""

import os
import signal
import socket
import sys
import threading
import time
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, LearningRateFinder
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lightning_devguard import DeviceGuard, latest_checkpoint
from lightning_devguard.parity.record.layer_outputs import no_side_effects
from lightning_devguard.save import points as save_points
from lightning_devguard.save import saver, signals, validation
from lightning_devguard.state.gradients import PendingGradients
from tests.preemption.jobs import Send, preempted, saved_steps, slurm_variables, start
from tests.resume.runs import LOGS, Noisy, batches, noise, plateau, same_weights, seed
from tests.resume.stops import Logging, assert_same_run, joined, unbroken
from tests.save.savers import Gate, of_kind
from tests.toys import Classifier, loader, make_trainer, problems

pytestmark = pytest.mark.filterwarnings("ignore:.*sampler has shuffling enabled")
LOOP = {"max_epochs": 2, "val_check_interval": 0.5, "num_sanity_val_steps": 0}


@pytest.fixture(autouse=True)
def _handlers_are_put_back():
    # Lightning installs no requeue handler for a signal that is ignored, as one may be by the program that runs pytest.
    before = {number: signal.signal(number, signal.SIG_DFL) for number in (signal.SIGUSR1, signal.SIGUSR2)}
    before[signal.SIGTERM] = signal.getsignal(signal.SIGTERM)
    yield
    for number, handler in before.items():
        signal.signal(number, handler)


@pytest.fixture
def _long_validations(monkeypatch):
    monkeypatch.setattr(validation, "_POLL_S", 0.0)


def build():
    return Logging(lambda: batches(noise), schedule=plateau)


@pytest.mark.parametrize(
    ("hook", "call", "step"),
    [
        ("on_train_start", 1, 1),
        ("on_train_batch_start", 3, 3),
        ("on_after_backward", 5, 5),
        ("on_train_batch_end", 4, 4),
        ("on_validation_batch_start", 2, 2),
        ("on_validation_end", 2, 4),
        ("on_train_epoch_end", 1, 4),
        ("on_save_checkpoint", 1, 4),
        ("on_train_epoch_start", 2, 5),
        ("on_train_batch_start", 8, 8),
    ],
)
def test_sigterm_at_any_moment_loses_no_step(hook, call, step, capsys):
    parts = preempted(build, [Send(hook, call)], **LOOP)
    assert len(parts[0].seen) == step
    assert f"SIGTERM at step {step}. Saved {os.path.abspath('run')}" in capsys.readouterr().err
    assert_same_run(unbroken(build, **LOOP), parts)


def test_a_job_that_is_preempted_after_every_step(accelerator):
    parts = preempted(build, [Send("on_train_batch_start") for _ in range(7)], **LOOP, **accelerator)
    assert [len(part.seen) for part in parts] == [1] * 8
    assert_same_run(unbroken(build, **LOOP, **accelerator), parts)


@pytest.mark.usefixtures("_long_validations")
@pytest.mark.parametrize("accumulate", [1, 4])
def test_a_long_validation_is_left_and_repeated(accumulate):
    options = LOOP | {"accumulate_grad_batches": accumulate}
    parts = preempted(build, [sender := Send("on_validation_batch_end", 2)], **options)
    assert (sender.calls, parts[0].validations) == (2, [])
    assert_same_run(unbroken(build, **options), parts)


@pytest.mark.usefixtures("_long_validations")
@pytest.mark.skipif(not hasattr(pl.callbacks, "EMAWeightAveraging"), reason="needs Lightning 2.6")
def test_a_validation_with_averaged_weights_swapped_in_is_finished_first():
    def average():
        return [pl.callbacks.EMAWeightAveraging(decay=0.5)]

    parts = preempted(build, [sender := Send("on_validation_batch_end", 1)], average, **LOOP)
    assert sender.calls == 4
    assert_same_run(unbroken(build, average, **LOOP), parts)


@pytest.mark.parametrize(("can_be_saved", "trained"), [(False, 4), (True, 1)])
def test_accumulated_gradients_are_saved_or_else_get_their_step(can_be_saved, trained, monkeypatch):
    monkeypatch.setattr(PendingGradients, "can_be_saved", lambda _: can_be_saved)
    monkeypatch.setattr(save_points, "_ACCUMULATION_S", 60)
    monkeypatch.setattr(signals, "_DEADLINE_S", 60)
    options = {"max_epochs": 2, "accumulate_grad_batches": 4}
    parts = preempted(build, [Send("on_train_batch_start")], **options)
    assert len(parts[0].seen) == trained
    assert_same_run(unbroken(build, **options), parts)


class Manual(Noisy):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(super().training_step(batch, batch_idx))
        if batch_idx % 2:
            self.optimizers().step()
            self.optimizers().zero_grad()


class TwoPaces(Manual):
    """One optimizer steps in every batch. The other accumulates over three, also across an epoch's end."""

    def training_step(self, batch, batch_idx):
        self.manual_backward(Noisy.training_step(self, batch, batch_idx))
        for optimizer, pace in zip(self.optimizers(), (1, 3), strict=True):
            if (self.trainer.fit_loop.total_batch_idx + 1) % pace == 0:
                optimizer.step()
                optimizer.zero_grad()

    def configure_optimizers(self):
        return [torch.optim.Adam([parameter], 0.02) for parameter in self.parameters()]


@pytest.mark.parametrize("model", [Manual, TwoPaces])
@pytest.mark.parametrize("batch", [1, 4])
def test_gradients_that_manual_optimization_holds_are_saved(model, batch):
    options = {"max_epochs": 2, "limit_val_batches": 0}
    parts = preempted(model, [Send("on_train_batch_start", batch)], **options)
    assert len(parts[0].seen) == batch
    assert same_weights(unbroken(model, **options), parts[-1])


def test_gradients_that_could_not_be_saved_in_time_are_said_to_be_lost(monkeypatch):
    monkeypatch.setattr(PendingGradients, "can_be_saved", lambda _: False)
    monkeypatch.setattr(save_points, "_ACCUMULATION_S", 0)
    assert start(Noisy(), Send("on_train_batch_start"), accumulate_grad_batches=4)[1]
    guard, _ = start(Noisy(), accumulate_grad_batches=4)
    assert [finding.kind for finding in problems(guard.findings)] == ["gradients-lost"]


class TunesEachEpoch(LearningRateFinder):
    def on_fit_start(self, *_):
        pass

    def on_train_epoch_start(self, trainer, pl_module):
        self.lr_find(trainer, pl_module)


def test_sigterm_before_training_or_in_a_tuner_saves_nothing():
    assert start(Noisy(), Send("on_sanity_check_start"))[1]
    model = Noisy()
    model.lr = 0.02
    model.on_train_batch_end = lambda *_: signal.raise_signal(signal.SIGTERM)
    assert start(model, TunesEachEpoch(num_training_steps=20))[1]
    assert len(model.seen) == 1
    assert saved_steps() == []


def test_sigterm_after_the_last_step_waits_for_the_last_file(monkeypatch):
    gate = Gate(monkeypatch)
    opener = LambdaCallback(on_train_end=lambda *_: threading.Timer(0.2, gate.opened.set).start())
    assert not start(Noisy(), Send("on_train_end"), opener)[1]  # Lightning makes no exit for it either
    assert saved_steps() == [4]


def test_the_users_handler_runs_at_once_for_each_signal_and_is_put_back():
    seen = []

    def handler(number, frame):
        seen.append((number, saved_steps()))

    signal.signal(signal.SIGTERM, handler)
    assert start(Noisy(), Send("on_train_batch_start", 2), Send("on_after_backward", 2))[1]
    assert seen == [(signal.SIGTERM, [])] * 2
    assert saved_steps() == [2]
    assert signal.getsignal(signal.SIGTERM) is handler


@pytest.mark.parametrize("error", [SystemExit(99), TimeoutError("preempted"), KeyError("preempted")], ids=repr)
@pytest.mark.parametrize(("hook", "step"), [("on_after_backward", 2), ("on_train_epoch_end", 8)])
def test_what_a_handler_raises_waits_for_the_save_and_then_ends_the_fit(error, hook, step):
    def handler(*_):
        raise error

    signal.signal(signal.SIGTERM, handler)
    guard = DeviceGuard("run", parity_batches=0, every_n_epochs=9)
    with pytest.raises(type(error)) as raised:
        make_trainer(guard, Send(hook, 2), max_epochs=3).fit(Noisy())
    assert raised.value is error
    assert (saved_steps(), problems(guard.findings)) == ([step], [])


def test_a_hook_sees_the_flag_and_makes_its_own_exit():
    def requeue(trainer, *_):
        if trainer.received_sigterm:
            trainer.save_checkpoint("mine.ckpt")
            sys.exit(99)

    with pytest.raises(SystemExit) as raised:
        start(Noisy(), Send("on_train_batch_start", 2), LambdaCallback(on_train_batch_end=requeue))
    assert (raised.value.code, torch.load("mine.ckpt")["global_step"]) == (99, 2)


@pytest.mark.parametrize("exits", [False, True])
def test_a_fit_that_waits_for_data_ends_as_its_handler_says(exits, monkeypatch):
    monkeypatch.setattr(signals, "_DEADLINE_S", 0.2)
    stop = threading.Event()

    def waiting():
        yield from batches()
        os.kill(os.getpid(), signal.SIGTERM)
        assert stop.wait(60)

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(7) if exits else stop.set())
    with pytest.raises(SystemExit) as raised:
        make_trainer(DeviceGuard("run", parity_batches=0)).fit(Noisy(waiting))
    assert raised.value.code == 7 if exits else isinstance(raised.value, SIGTERMException)
    assert saved_steps() == ([] if exits else [4])


def test_the_exit_is_lightnings_own_whatever_its_arguments(monkeypatch):
    """On Lightning's master the exception takes no argument, and has a status."""
    monkeypatch.setattr(SIGTERMException, "__init__", lambda self: SystemExit.__init__(self, 143))
    with pytest.raises(SIGTERMException) as raised:
        make_trainer(DeviceGuard("run", parity_batches=0), Send("on_train_batch_start")).fit(Noisy())
    assert (raised.value.code, saved_steps()) == (143, [1])


@pytest.mark.parametrize("passes_on", [True, False])
def test_a_handler_from_a_start_hook_decides_whether_the_fit_ends(passes_on):
    seen = []

    def set_handler(*_):
        def handler(number, frame):
            seen.append(saved_steps())
            if passes_on:
                previous(number, frame)

        previous = signal.signal(signal.SIGTERM, handler)

    seed(0)
    _, ended = start(model := Noisy(), LambdaCallback(on_train_start=set_handler), Send("on_train_batch_start", 2))
    assert (seen, ended, saved_steps()[0]) == ([[]], passes_on, 2)
    assert passes_on or same_weights(model, unbroken(Noisy))


def test_a_crash_does_not_swallow_a_waiting_signal():
    seen = []
    signal.signal(signal.SIGTERM, lambda number, _: seen.append(number))
    with pytest.raises(ZeroDivisionError):
        start(Noisy(), Send("on_train_batch_start"), LambdaCallback(on_after_backward=lambda *_: 1 / 0))
    assert seen == [signal.SIGTERM]


def test_an_event_loops_wakeup_descriptor_is_left_alone():
    reader, writer = socket.socketpair()
    with reader, writer:
        writer.setblocking(False)
        signal.set_wakeup_fd(writer.fileno())
        try:
            assert start(Noisy(), Send("on_train_batch_start"))[1]
        finally:
            assert signal.set_wakeup_fd(-1) == writer.fileno()
        assert reader.recv(9) == bytes([signal.SIGTERM])


def test_a_fit_on_another_thread_saves_as_usual():
    thread = threading.Thread(target=start, args=(Noisy(),))
    thread.start()
    thread.join()
    assert saved_steps() == [4]


@pytest.mark.parametrize("second_signal", [False, True])
def test_a_dead_disk_does_not_keep_the_process(second_signal, monkeypatch):
    gate, guard = Gate(monkeypatch), DeviceGuard("run", parity_batches=0, ignore=LOGS)
    monkeypatch.setattr(saver, "_GRACE_S", 0.3)
    if second_signal:
        monkeypatch.setattr(signals, "_DUPLICATE_S", 0.0)
        monkeypatch.setattr(signals, "_LAST_CHANCE_S", 0.05)
        threading.Thread(target=lambda: gate.reached.acquire(timeout=60) and os.kill(os.getpid(), 15)).start()
    else:
        monkeypatch.setattr(saver, "_SIGNAL_GRACE_S", 0.05)
    started = time.monotonic()
    try:
        with pytest.raises(SIGTERMException):
            make_trainer(guard, Send("on_train_batch_start", 2)).fit(Noisy())
    finally:
        gate.opened.set()
    for writer in (thread for thread in threading.enumerate() if thread.name == "devguard-writer"):
        writer.join()
    assert time.monotonic() - started < 15
    assert "step=2.ckpt was dropped" in str(*of_kind(guard, "save-failed"))
    assert saved_steps() == []


def test_a_full_disk_is_reported_and_the_exit_still_happens(monkeypatch):
    def full(*args, **kwargs):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(saver, "write_archive", full)
    guard, ended = start(Noisy(), Send("on_train_batch_start", 2))
    assert ended
    assert "No space left" in str(*of_kind(guard, "save-failed"))


def test_the_check_of_a_preempted_runs_last_file_is_made_up_for():
    with pytest.raises(SIGTERMException):
        make_trainer(DeviceGuard("run"), Send("on_train_epoch_end")).fit(Classifier(), loader(), loader())
    guard = DeviceGuard("run", on_unverified="raise")
    make_trainer(guard).fit(Classifier(), loader(), loader(), ckpt_path=(path := latest_checkpoint("run")))
    assert guard.report_for(path).verdict == "pass"
    assert not problems(guard.findings)


@pytest.fixture
def _slurm(monkeypatch, tmp_path):
    for name, value in slurm_variables(tmp_path).items():
        monkeypatch.setenv(name, value)


class KilledByTheScheduler(Exception):
    pass


def until_requeued(model, *callbacks, **options):
    def kill(*_):
        if Path("requeued").exists():
            raise KilledByTheScheduler

    with pytest.raises(KilledByTheScheduler):
        start(model, *callbacks, LambdaCallback(on_before_zero_grad=kill), **options)


@pytest.mark.usefixtures("_slurm")
@pytest.mark.parametrize(
    ("hook", "call"),
    [("on_after_backward", 3), ("on_validation_batch_start", 2), ("on_train_epoch_end", 1), ("on_save_checkpoint", 1)],
)
def test_a_requeued_job_resumes_exactly_from_lightnings_own_file(hook, call):
    whole = unbroken(build, **LOOP)
    seed(0)
    until_requeued(first := build(), Send(hook, call, signal.SIGUSR1), **LOOP)
    assert Path("requeued").read_text() == "requeue 77\n"
    assert torch.load("hpc_ckpt_1.ckpt")["global_step"] == saved_steps()[-1] == first.global_step
    seed(1)
    first.seen.pop()
    make_trainer(guard := DeviceGuard("elsewhere", parity_batches=0, ignore=LOGS), **LOOP).fit(second := build())
    assert_same_run(whole, [first, second])
    assert not problems(guard.findings)


@pytest.mark.usefixtures("_slurm")
def test_the_sigterm_that_follows_a_requeue_saves_the_steps_since():
    def both():
        return [Send("on_train_batch_start", 1, signal.SIGUSR2), Send("on_train_batch_start", 3)]

    plugins = {"plugins": [SLURMEnvironment(requeue_signal=signal.SIGUSR2)]}
    seed(0)
    assert start(first := build(), *both(), **LOOP, **plugins)[1]
    assert (saved_steps(), Path("requeued").read_text()) == ([1, 3], "requeue 77\n")
    seed(1)
    start(second := build(), **LOOP)
    os.remove("hpc_ckpt_1.ckpt")
    assert joined([first, second], "seen") == unbroken(build, **LOOP).seen


@pytest.mark.usefixtures("_slurm")
@pytest.mark.parametrize("stage", ["fit", "validate"])
def test_a_requeue_keeps_its_file_while_the_guard_is_dropping_writes(stage):
    def signal_inside(*_):
        if not Path("requeued").exists():
            with no_side_effects(torch.device("cpu")):  # as when the layers are compared on the device
                signal.raise_signal(signal.SIGUSR1)

    trainer = make_trainer(
        DeviceGuard("run", parity_batches=0, ignore=LOGS), LambdaCallback(on_validation_end=signal_inside), **LOOP
    )
    getattr(trainer, stage)(Noisy())
    assert Path("requeued").read_text() == "requeue 77\n"
    assert "state_dict" in torch.load("hpc_ckpt_1.ckpt")
