import shutil
import tempfile
import types

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_devguard import DeviceGuard
from lightning_devguard.parity.record import batch_store
from lightning_devguard.parity.record.batch_store import BatchStore
from lightning_devguard.parity.record.pickling import TooLargeError, dumps
from lightning_devguard.parity.record.reference import REFERENCE_ENTRY, from_bytes, read_entry
from tests.toys import Classifier, X, Y, loader, make_trainer, problems


@pytest.fixture
def store(monkeypatch):
    """It keeps only the first batch in memory."""
    monkeypatch.setattr(batch_store, "SIDECAR_BYTES", 0)
    store = BatchStore(spare_bytes=10**6)
    store.add(0, dumps(torch.zeros(9)))
    return store


def test_batches_come_back_from_the_disk(store):
    for value in (1, 2):
        store.add(0, dumps(torch.full([9], value)))
    assert {name: int(from_bytes(data).load()[0]) for name, data in store.entries()} == {
        "batches/0/1": 1,
        "batches/0/2": 2,
    }


def test_batches_leave_room_on_the_disk(store, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=10**6 + 2000))
    store.add(0, dumps(torch.zeros(9)))
    with pytest.raises(TooLargeError):
        store.add(0, dumps(torch.zeros(1000)))
    assert len(store.batches[0]) == 2


def test_without_a_temporary_file_the_batches_in_memory_are_checked(monkeypatch):
    def full(*args, **kwargs):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(batch_store, "SIDECAR_BYTES", 0)
    monkeypatch.setattr(
        batch_store, "tempfile", types.SimpleNamespace(TemporaryFile=full, gettempdir=tempfile.gettempdir)
    )
    guard = DeviceGuard("out", parity_batches="all")
    make_trainer(guard).fit(Classifier(), loader(), loader())
    assert [report.verdict for report in guard.reports] == ["pass"]
    assert not problems(guard.findings)
    reference = read_entry("out/epoch=0-step=4.ckpt.parity", REFERENCE_ENTRY)
    assert (len(reference.batches[0]), reference.whole) == (1, False)


class EditsItsArgument(nn.Sequential):
    def forward(self, sample):
        for layer in self:
            sample["x"] = layer(sample["x"])
        return sample["x"]


class OnDicts(Classifier):
    def __init__(self):
        super().__init__()
        self.head = EditsItsArgument(nn.Linear(16, 5), nn.Linear(5, 8))

    def training_step(self, batch, batch_idx):
        return nn.functional.cross_entropy(self.head(batch), batch["y"])

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.training_step(batch, batch_idx))


def test_a_layer_that_edits_its_argument_is_compared_on_what_it_was_given(accelerator):
    data = DataLoader([{"x": x, "y": y} for x, y in zip(X, Y, strict=True)], 64)
    guard = DeviceGuard("out")
    make_trainer(guard, max_epochs=2, **accelerator).fit(OnDicts(), data, data)
    assert guard.reports[-1].verdict == "pass"
    assert [finding.kind for finding in guard.reports[-1].findings] == []
