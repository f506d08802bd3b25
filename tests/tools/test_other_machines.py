"""Classes and hyperparameters that were written for the author's machine."""

import os
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from torch import nn

from lightning_devguard import load_model
from lightning_devguard.files.manifest import CheckpointError
from tests.files.samples import lightning, saved

without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU the constructor runs as written")


class SaysCuda(pl.LightningModule):
    def __init__(self, target="cuda:0", fail=False):
        super().__init__()
        self.save_hyperparameters()
        torch.cuda.set_device(0)
        self.where = "cuda"
        self.layers = nn.Sequential(nn.Linear(2, 2).cuda(), nn.Linear(2, 2, device="cuda"), nn.Linear(2, 2).to(target))
        self.offset = torch.ones(2).to(0) + torch.ones(2, device=torch.device("cuda", 0)) + torch.cuda.FloatTensor([1])
        self.pretrained = torch.load(Path(__file__).parents[1] / "data/gpu/state_dict.pt")
        self.gpu = torch.cuda.get_device_name(0)
        self.stream = torch.cuda.Stream()
        with torch.cuda.device(0):
            self.offset = self.offset.pin_memory().type("torch.cuda.FloatTensor")
        self.cuda()
        assert not fail

    def forward(self, x):
        return self.layers(x.to(self.where).to(self.hparams.target).to(self.device)) + self.offset


def assert_torch_has_no_cuda(functions):
    assert {name: vars(torch.cuda)[name] for name in functions} == functions
    assert not torch.overrides.has_torch_function((torch.ones(1),))
    with pytest.raises((AssertionError, RuntimeError)):
        torch.ones(1).cuda()


@without_gpu
def test_a_constructor_that_says_cuda_is_built_on_the_cpu_and_torch_is_left_as_it_was():
    layers = nn.Sequential(*(nn.Linear(2, 2) for _ in range(3)))
    state = layers.state_dict(prefix="layers.")
    functions = {name: value for name, value in vars(torch.cuda).items() if callable(value)}
    model = load_model(SaysCuda, saved(lightning(state, hyper_parameters={"target": "cuda:1"})))
    assert torch.equal(model(torch.ones(2)), layers(torch.ones(2)) + 3)
    assert_torch_has_no_cuda(functions)
    with pytest.raises(CheckpointError, match="AssertionError"):
        load_model(SaysCuda, saved(lightning(state, hyper_parameters={"fail": True})))
    assert_torch_has_no_cuda(functions)


def reading(read):
    class Net(pl.LightningModule):
        def __init__(self, source, width, output_dir):
            super().__init__()
            read(source)

    return Net


def insist(path):
    if not os.path.exists(path):
        raise AssertionError


@pytest.mark.parametrize(
    ("source", "read", "name"),
    [
        ("/authors/disk/stage1.pt", torch.load, "source"),
        ("./words", lambda path: Path(path).read_text(), "source"),
        (Path("/authors/disk"), lambda path: (path / "words.txt").read_text(), "source"),
        ({"files": ["C:\\authors\\a.pt"]}, lambda source: torch.load(source["files"][0]), 'source["files"][0]'),
        ("/authors/disk/stage1.pt", insist, "source"),
    ],
)
def test_the_hyperparameter_that_names_an_absent_file_is_named(source, read, name):
    path = saved(lightning({"w": torch.ones(1)}, hyper_parameters={"source": source, "width": 8, "output_dir": "out"}))
    with pytest.raises(CheckpointError, match="does not exist on this machine") as caught:
        load_model(reading(read), path)
    assert f"its hyperparameter {name} is" in caught.value.cause
    assert "width" not in str(caught.value)
    assert "output_dir" not in str(caught.value)


def test_an_absent_path_is_not_blamed_for_another_error():
    values = {"source": "gelu2", "width": 8, "output_dir": "/authors/disk"}
    with pytest.raises(CheckpointError, match=r"with the saved hyperparameters .*KeyError: 'gelu2'"):
        load_model(reading({}.__getitem__), saved(lightning({"w": torch.ones(1)}, hyper_parameters=values)))
