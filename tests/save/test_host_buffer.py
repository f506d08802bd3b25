import mmap

import pytest
import torch

from lightning_devguard.save import host_buffer
from lightning_devguard.save.host_buffer import HostBuffer, expected_bytes
from lightning_devguard.save.snapshot import take_snapshot
from tests.save.savers import fit, listing, make_saver, manifest, of_kind
from tests.toys import Classifier, problems

CPU = torch.device("cpu")
MB = 2**20


def snapshot(megabytes, device=CPU):
    return take_snapshot(torch.ones(megabytes * MB, dtype=torch.uint8, device=device))


def test_the_same_memory_serves_each_save_and_grows_when_it_must(device):
    host = HostBuffer(device)
    host.prepare(4 * MB)
    first, second, larger = (host.stage(snapshot(size, device)).storages[0] for size in (4, 4, 9))
    assert first.data_ptr() == second.data_ptr()
    assert (larger.nbytes(), larger[9 * MB - 1]) == (9 * MB, 1)
    if device.type == "cuda":
        assert larger.is_pinned()
    host.free()


@pytest.mark.parametrize(
    "make",
    [torch.optim.AdamW, torch.optim.SGD, lambda p: torch.optim.SGD(p, momentum=0.9)],
    ids=["adam", "sgd", "momentum"],
)
def test_the_size_is_known_before_the_first_step(make):
    model = torch.nn.Linear(200, 200)
    optimizer = make(model.parameters())
    expected = expected_bytes(model, [optimizer])
    model(torch.ones(200)).sum().backward()
    optimizer.step()
    assert take_snapshot([model.state_dict(), optimizer.state_dict()]).nbytes == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize(("available", "below_peak", "copied"), [(9, 0, True), (7, 0, False), (20, 17, False)])
def test_the_copy_leaves_room_for_training(monkeypatch, available, below_peak, copied):
    monkeypatch.setattr(host_buffer, "available_bytes", lambda: available * MB)
    monkeypatch.setattr(host_buffer, "below_peak_bytes", lambda: below_peak * MB)
    assert (HostBuffer(CPU).stage(snapshot(4)) is not None) == copied


def test_without_room_the_run_saves_synchronously(monkeypatch, accelerator):
    monkeypatch.setattr(host_buffer, "available_bytes", lambda: 0)
    model = Classifier()
    guard = fit(model, max_epochs=2, **accelerator)
    assert "training pauses while each one is written" in str(*of_kind(guard, "synchronous-save"))
    assert not problems(guard.findings)
    assert torch.equal(torch.load(f"out/{listing()[-1]}")["state_dict"]["head.bias"], model.head.bias)


def test_a_refused_allocation_falls_back_too(monkeypatch):
    def refuse(*args):
        raise OSError(12, "Cannot allocate memory")

    monkeypatch.setattr(mmap, "mmap", refuse)
    saver, log = make_saver()
    assert saver.save({"weight": torch.ones(3)}, manifest()).done()
    assert of_kind(log, "synchronous-save")
    assert torch.load(*saver.files)["weight"].all()
