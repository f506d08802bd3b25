import copy
import dataclasses
import io
import os
import pickle
import weakref
import zipfile

import numpy as np
import pytest
import torch
import torchmetrics
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

from lightning_devguard.save.snapshot import take_snapshot
from tests.save.savers import Gate, make_saver, manifest

pytestmark = pytest.mark.filterwarnings("ignore:.*(beta state|prototype stage|quantiz|TypedStorage|Sparse invariant)")


class Tagged(torch.Tensor):
    pass


@dataclasses.dataclass(frozen=True)
class Holder:
    value: object


class CountsConstructions:
    made = 0

    def __init__(self):
        type(self).made += 1

    def __reduce__(self):
        return type(self), ()


def save(value):
    saver, _ = make_saver()
    return saver.save({"value": value}, manifest()).result()


def reloaded(value):
    return torch.load(save(value), weights_only=False)["value"]


def made_in_inference_mode():
    with torch.inference_mode():
        return torch.randn(3)


TENSORS = {
    "scalar": lambda: torch.tensor(3),
    "empty": lambda: torch.empty(0, 3),
    "bool": lambda: torch.rand(5) > 0.5,
    "bfloat16": lambda: torch.randn(3).bfloat16(),
    "float8": lambda: torch.randn(3).to(torch.float8_e4m3fn),
    "uint16": lambda: torch.arange(3).to(torch.uint16),
    "conjugate": lambda: torch.randn(3, dtype=torch.complex64).conj(),
    "expanded": lambda: torch.randn(3).expand(4, 3),
    "channels-last": lambda: torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
    "parameter": lambda: nn.Parameter(torch.randn(3)),
    "non-leaf": lambda: torch.randn(3, requires_grad=True) * 2,
    "inference": made_in_inference_mode,
    "coo": lambda: torch.eye(3).to_sparse(),
    "csr": lambda: torch.eye(3).to_sparse_csr(),
    "quantised": lambda: torch.quantize_per_tensor(torch.randn(4), 0.1, 3, torch.qint8),
    "per-channel": lambda: torch.quantize_per_channel(
        torch.randn(2, 3), torch.rand(2), torch.arange(2), 0, torch.qint8
    ),
    "nested": lambda: torch.nested.nested_tensor([torch.randn(2), torch.randn(3)]),
    "meta": lambda: torch.empty(3, device="meta"),
    "subclass": lambda: torch.randn(3).as_subclass(Tagged),
    "wrapper-subclass": lambda: TwoTensor(torch.randn(3), torch.randn(3)),
}


def records(file):
    with zipfile.ZipFile(file) as archive:
        names = [name for name in archive.namelist() if "/data/" in name or name.endswith("data.pkl")]
        return {name.split("/", 1)[1]: archive.read(name) for name in names}


@pytest.mark.parametrize("kind", TENSORS)
def test_each_kind_of_tensor_loads_as_from_torch_save(kind):
    tensor, stock = TENSORS[kind](), io.BytesIO()
    ours = save(tensor)
    torch.save({"value": tensor, "lightning_devguard": manifest().to_dict()}, stock)
    stock.seek(0)
    expected, found = (torch.load(file, weights_only=False)["value"] for file in (stock, ours))
    assert (type(found), repr(found), found.requires_grad) == (type(expected), repr(expected), expected.requires_grad)
    assert records(ours).keys() == records(stock).keys()
    assert all(data == records(stock)[name] for name, data in records(ours).items() if name != "data.pkl")


def test_the_pickle_is_torchs_own_but_for_its_memo():
    def calls(file):
        unpickler = Recording(io.BytesIO(records(file)["data.pkl"]))
        unpickler.persistent_load = tuple
        return unpickler.load()["value"]

    class Recording(pickle.Unpickler):
        def find_class(self, module, name):
            return (lambda *arguments: (name, arguments)) if "rebuild" in name else super().find_class(module, name)

    kinds = ("scalar", "empty", "bool", "bfloat16", "uint16", "conjugate", "channels-last", "parameter", "non-leaf")
    value, stock = [TENSORS[kind]() for kind in kinds] + [torch.ones(size)[1:] for size in range(300)], io.BytesIO()
    torch.save({"value": value}, stock)
    assert calls(save(value)) == calls(stock)


def test_a_tensor_stays_one_object_with_its_attributes():
    plain, noted = torch.ones(2), torch.ones(2)
    noted.note = "kept"
    first, second, third = reloaded([plain, plain, noted])
    assert first is second
    assert third.note == "kept"


def test_each_save_has_its_own_values_and_shapes(device):
    saver, _ = make_saver()
    for epoch, sizes in enumerate([(3, 100_000), (3, 100_000), (100_000, 3), (5,), (5, 0, 2_000_000)]):
        live = [torch.randn(size).to(device) for size in sizes]
        found = torch.load(saver.save({"value": live}, manifest(epoch)).result())["value"]
        assert all(torch.equal(a, b.cpu()) for a, b in zip(found, live, strict=True))


def test_ties_views_and_metadata_stay(device):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4)).to(device)
    model[2].weight = model[0].weight
    state = model.state_dict()
    state["row"] = state["0.weight"][1]
    found = torch.load(save(state), mmap=True)["value"]
    assert found._metadata == state._metadata
    assert all(found[key].device.type == "cpu" and torch.equal(found[key], state[key].cpu()) for key in state)
    found["0.weight"].fill_(7)
    assert (found["2.weight"] == 7).all()
    assert (found["row"] == 7).all()


def test_objects_come_to_the_cpu_and_the_live_ones_stay(device):
    metric = torchmetrics.MeanMetric().to(device)
    metric.update(torch.ones(2, device=device))
    loss = nn.CrossEntropyLoss(torch.ones(3)).to(device)
    found = reloaded(Holder([metric, loss, device])).value
    assert [found[0].device.type, found[1].weight.device.type, found[2].type] == ["cpu"] * 3
    assert found[0].to("cpu").compute() == 1
    assert metric.device == loss.weight.device == metric.mean_value.device == device


def test_changes_after_save_returns_do_not_reach_the_file(monkeypatch):
    gate, (saver, _) = Gate(monkeypatch), make_saver()
    live = {"tensor": torch.zeros(3), "array": np.zeros(3), "object": Holder([torch.zeros(1)])}
    future = saver.save(live, manifest())
    live["tensor"] += 1
    live["array"] += 1
    live["object"].value[0] += 1
    live["object"].value.append("late")
    gate.opened.set()
    found = torch.load(future.result(), weights_only=False)
    assert not found["tensor"].any()
    assert not found["array"].any()
    assert found["object"].value == [0]
    assert "lightning_devguard" not in live


def test_saving_builds_none_of_the_users_objects_and_keeps_none_alive():
    value, tensor = CountsConstructions(), torch.ones(3)
    made, alive = CountsConstructions.made, weakref.ref(tensor)
    saver, _ = make_saver()
    saver.save({"value": value, "tensor": tensor}, manifest()).result()
    del tensor
    assert CountsConstructions.made == made
    assert alive() is None


@pytest.mark.parametrize(
    "cut",
    [
        lambda big: [big[500, 3:9]],
        lambda big: [big[:, 7], big[:, 7]],
        lambda big: [big[10:12], big[11, 2:], big[10:12].t()],
        lambda big: [nn.Parameter(big[3])],
    ],
    ids=["slice", "column", "overlapping", "parameter"],
)
def test_a_small_view_does_not_bring_its_huge_storage(cut, device):
    views = cut(torch.randn(1000, 1000).to(device))
    path = save(views)
    found = torch.load(path)["value"]
    assert os.path.getsize(path) < 20_000
    assert all(torch.equal(a, b.cpu()) and type(a) is type(b) for a, b in zip(found, views, strict=True))
    assert len({tensor.untyped_storage().data_ptr() for tensor in found}) == 1


def test_a_view_stays_tied_to_a_whole_that_is_saved_too():
    whole = torch.zeros(1000, 1000)
    view, found = reloaded([whole[5], whole.as_subclass(Tagged)])
    found.fill_(1)
    assert view.all()


def test_one_storage_under_two_dtypes_keeps_both_readings():
    floats = torch.randn(4)
    found = reloaded([floats, floats.view(torch.int32)])
    assert torch.equal(found[0], floats)
    assert torch.equal(found[1], floats.view(torch.int32))


def test_a_generator_continues_its_stream():
    generator = torch.Generator().manual_seed(3)
    assert torch.rand(1, generator=reloaded(generator)) == torch.rand(1, generator=copy.deepcopy(generator))


def test_checksums_are_written_even_if_torch_is_told_not_to():
    torch.serialization.set_crc32_options(False)
    try:
        path = save(torch.randn(100))
    finally:
        torch.serialization.set_crc32_options(True)
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None


def test_tied_tensors_count_once():
    weight = torch.zeros(1000)
    assert 4000 < take_snapshot([weight, weight.detach(), weight[:900]]).nbytes < 5000
