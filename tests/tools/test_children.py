"""A bare network, filled from the file of a module that held it."""

import ast
import re

import pytest
import safetensors.torch
import torch
from torch import nn

from lightning_devguard import load_model
from lightning_devguard.files.manifest import CheckpointError
from tests.files.samples import assert_same_state, lightning, saved
from tests.tools.test_load import Tied


def network(classes=4):
    return nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.utils.spectral_norm(nn.Linear(16, classes)))


def file_of(**children):
    loss = nn.CrossEntropyLoss(torch.ones(4))
    return saved(lightning(nn.ModuleDict({**children, "loss": loss}).state_dict()))


@pytest.mark.parametrize(
    ("wrap", "prefix"),
    [
        (lambda net: net, "model."),
        (nn.DataParallel, "model."),
        (lambda net: torch.compile(net, backend="eager"), "model."),
        (lambda net: nn.ModuleDict({"body": net, "probe": nn.Linear(4, 2)}), "model.body."),
    ],
)
def test_the_one_child_that_fits_is_loaded_and_named(wrap, prefix, capsys):
    source = network()
    path = file_of(model=wrap(source).cpu(), other=network(classes=9))
    assert_same_state(load_model(network, path).state_dict(), source.state_dict())
    assert f'from the keys under "{prefix}" in file.pt, and left out' in capsys.readouterr().err


def test_a_child_with_ties_in_a_safetensors_file():
    source = Tied()
    safetensors.torch.save_model(nn.ModuleDict({"net": source}), "file.safetensors")
    assert_same_state(load_model(Tied, "file.safetensors").state_dict(), source.state_dict())


def test_two_children_that_fit_are_named_with_a_fix_that_works():
    student = network()
    path = file_of(student=student, teacher=network())
    model = network()
    before = {key: value.clone() for key, value in model.state_dict().items()}
    with pytest.raises(CheckpointError, match=r'prefixes "student\.", "teacher\."') as caught:
        load_model(model, path)
    assert_same_state(model.state_dict(), before)
    ignore = ast.literal_eval(re.search(r"ignore=(\[.*\])", caught.value.fix)[1])
    assert_same_state(load_model(model, path, ignore).state_dict(), student.state_dict())


@pytest.mark.parametrize("ignore", ["2.*", "model.2.*"])
def test_a_child_that_nearly_fits_is_named_with_its_differences_alone(ignore):
    source = network(classes=9)
    path = file_of(model=source)
    with pytest.raises(CheckpointError, match=r'(?s)prefix "model\.".*2\.bias \(9,\), but \(4,\)') as caught:
        load_model(network, path)
    assert "Missing" not in str(caught.value)
    assert torch.equal(load_model(network, path, ignore)[0].weight, source[0].weight)


def test_a_copy_inside_the_models_own_file_is_not_taken_for_it():
    state = network().state_dict() | network().state_dict(prefix="ema.")
    with pytest.raises(CheckpointError, match=r"Extra in the file \(11\):\n +ema"):
        load_model(network, saved(state))
