"""The CUDA branches of saving, against stand-ins that hold them to CUDA's and torch's rules."""

import contextlib
import ctypes
import threading
import types

import pytest
import torch
from torch import nn

from lightning_devguard.findings import FindingLog
from lightning_devguard.resume.cudnn import cudnn_dropout
from lightning_devguard.save import saver as saver_module
from lightning_devguard.save.capture import capture
from lightning_devguard.save.host_buffer import HostBuffer
from lightning_devguard.save.snapshot import take_snapshot
from tests.save.savers import manifest, of_kind
from tests.toys import Classifier, loader, make_trainer, problems

GPU = torch.device("cuda", 1)
_OUT_OF_MEMORY = 2


class Runtime:
    """CUDA's host side. The device and the last error belong to a thread, and a copy is done only after a sync."""

    def __init__(self, monkeypatch):
        self.pinned, self.attempts, self.queued, self.broken_rules = {}, 0, [], []
        self.refuses, self.is_capturing, self.thread = False, False, threading.local()
        monkeypatch.setattr(torch.cuda, "device", self.device)
        monkeypatch.setattr(torch.cuda, "cudart", lambda: self)
        monkeypatch.setattr(torch.cuda, "current_stream", self.current_stream)
        copy = torch.UntypedStorage.copy_

        def copy_(target, source, non_blocking=False):
            if not isinstance(source, DeviceStorage):
                return copy(target, source, non_blocking)
            if non_blocking:
                at = target.data_ptr()
                self.require(any(start <= at < start + size for start, size in self.pinned.items()), "not pinned")
                return self.queued.append((at, source.host))
            return copy(target, source.host)

        monkeypatch.setattr(torch.UntypedStorage, "copy_", copy_)

    def require(self, condition, otherwise):
        if not condition:
            self.broken_rules.append(otherwise)

    @contextlib.contextmanager
    def device(self, device):
        self.thread.device = device
        yield
        self.thread.device = None

    def current_stream(self, device):
        self.require(device == GPU, "another GPU's stream")
        return self

    def synchronize(self):
        while self.queued:
            at, source = self.queued.pop()
            ctypes.memmove(at, source.data_ptr(), source.nbytes())

    def host_call(self):
        self.require(not self.is_capturing, "a call during a graph's capture")
        self.require(getattr(self.thread, "device", None) == GPU, "a context on another GPU")

    def cudaHostRegister(self, start, size, flags):
        self.host_call()
        self.attempts += 1
        self.require(start not in self.pinned, "pinned twice")
        if self.refuses:
            self.thread.last_error = _OUT_OF_MEMORY
            return _OUT_OF_MEMORY
        self.pinned[start] = size
        return 0

    def cudaHostUnregister(self, start):
        self.host_call()
        self.require(self.pinned.pop(start, None), "was not pinned")
        return 0


class DeviceStorage:
    device = GPU

    def __init__(self, host):
        self.host = host

    def cpu(self):
        return self.host


def on_gpu(value):
    snapshot = take_snapshot(value)
    snapshot.storages[:] = map(DeviceStorage, snapshot.storages)
    return snapshot


@pytest.fixture
def cuda(monkeypatch):
    runtime = Runtime(monkeypatch)
    monkeypatch.setattr(saver_module, "take_snapshot", on_gpu)
    monkeypatch.setattr(saver_module, "HostBuffer", lambda _: HostBuffer(GPU))
    yield runtime
    assert runtime.broken_rules == []
    assert runtime.pinned == {}
    assert not hasattr(runtime.thread, "last_error"), "the next kernel of training would raise it"


def started_saver(signalled_at=lambda: None):
    trainer, log = make_trainer(), FindingLog()
    trainer.strategy.connect(Classifier())
    saver = saver_module.Saver(trainer, "out", -1, log, signalled_at)
    saver.start()
    return saver, log


@pytest.mark.parametrize("refuses", [False, True])
def test_memory_is_pinned_only_while_training_waits(cuda, refuses):
    cuda.refuses, cuda.is_capturing = refuses, True
    saver, log = started_saver()
    saver.wait()
    for epoch, size in enumerate([9, 9, 2**20]):
        cuda.is_capturing = False
        written = saver.save({"weight": torch.full([size], epoch + 1.0)}, manifest(epoch))
        cuda.is_capturing = True
        assert (len(cuda.pinned), cuda.queued) == (not refuses, [])
        assert torch.equal(torch.load(written.result())["weight"], torch.full([size], epoch + 1.0))
        saver.wait()
    cuda.is_capturing = False
    saver.close()
    assert cuda.attempts == 2, "once for each size of the buffer"
    assert log.findings == []


def test_a_save_for_a_signal_spends_no_time_on_pinning(cuda):
    saver, _ = started_saver(lambda: float("inf"))
    assert torch.load(saver.save({"weight": torch.ones(9)}, manifest()).result())["weight"].all()
    saver.close()
    assert cuda.attempts == 0


def test_a_state_that_was_gathered_on_the_host_is_not_pinned(cuda):
    buffer = HostBuffer(GPU)
    assert buffer.stage(take_snapshot(torch.ones(9))) is not None
    assert cuda.attempts == 0


def test_without_room_the_stream_is_drained_before_another_thread_reads(cuda, monkeypatch):
    monkeypatch.setattr("lightning_devguard.save.host_buffer.available_bytes", lambda: 0)
    saver, log = started_saver()
    weight, update = torch.zeros(9), torch.ones(9)
    cuda.queued.append((weight.data_ptr(), update.untyped_storage()))
    assert torch.load(saver.save({"weight": weight}, manifest()).result())["weight"].all()
    assert of_kind(log, "synchronous-save")
    assert not problems(log.findings)


class CudaGenerator:
    """Its state is an object that generators can share. Setting its value makes cuDNN reseed its RNN dropout."""

    def __init__(self, state=None):
        self.state, self.reseeds_rnn = state or types.SimpleNamespace(offset=0), False

    def draw(self):
        self.state.offset += 4
        return self.state.offset

    def clone_state(self):
        return CudaGenerator(types.SimpleNamespace(offset=self.state.offset))

    def graphsafe_get_state(self):
        return CudaGenerator(self.state)

    def graphsafe_set_state(self, other):
        self.state = other.state

    def get_state(self):
        return torch.tensor([self.state.offset], dtype=torch.uint8)

    def set_state(self, value):
        self.state.offset, self.reseeds_rnn = int(value), True


def test_the_stand_in_has_torchs_methods():
    names = ("clone_state", "graphsafe_get_state", "graphsafe_set_state", "get_state", "set_state")
    assert [name for name in names if not hasattr(torch.Generator, name)] == []


@pytest.mark.parametrize("hook_draws", [False, True])
def test_a_save_does_not_reseed_the_dropout_of_cudnn(hook_draws, monkeypatch):
    trainer, model, generator = make_trainer(), Classifier(), CudaGenerator()
    trainer.fit(model, loader(), loader())
    model.on_save_checkpoint = lambda checkpoint: checkpoint.update(drawn=hook_draws and generator.draw())
    monkeypatch.setattr(type(trainer.strategy), "root_device", GPU)
    monkeypatch.setattr(torch.cuda, "init", lambda: None)
    monkeypatch.setattr(torch.cuda, "default_generators", (None, generator))
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda device: generator.get_state())
    monkeypatch.setattr(torch.cuda, "set_rng_state", lambda state, device: generator.set_state(state))
    known_to_graphs = generator.state
    assert capture(trainer)["drawn"] == 4 * hook_draws
    assert (generator.draw(), generator.reseeds_rnn) == (4, False)
    assert generator.state is known_to_graphs


def test_a_resume_names_the_dropout_that_it_cannot_repeat():
    model = nn.ModuleDict({"encoder": nn.LSTM(2, 2, num_layers=2, dropout=0.1), "decoder": nn.GRU(2, 2, num_layers=2)})
    assert "the dropout in encoder to itself" in str(cudnn_dropout(model, GPU))
    assert cudnn_dropout(model["decoder"], GPU) is cudnn_dropout(model, torch.device("cpu")) is None
    with torch.backends.cudnn.flags(enabled=False):
        assert cudnn_dropout(model, GPU) is None
