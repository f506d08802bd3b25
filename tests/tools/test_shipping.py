"""One file to ship: the guard's record is found beside ModelCheckpoint's file, and travels in a converted one."""

import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_devguard import DeviceGuard, check_inputs, latest_checkpoint, load_model
from lightning_devguard.tools.cli import main
from lightning_devguard.tools.convert import convert
from lightning_devguard.tools.verify_model import verify
from tests.files.samples import lightning, saved
from tests.toys import Classifier, X, loader, make_trainer

EVERYTHING = ["verdict", "input statistics", "test vector"]


class Forgetful(Classifier):
    def __init__(self):
        super().__init__()
        self.shift = torch.randn(16)

    def forward(self, x):
        return super().forward(x + self.shift)


def fit(model, folder, **options):
    best = ModelCheckpoint(folder / "checkpoints", "best")
    trainer = make_trainer(best, DeviceGuard(folder / "portable", **options), enable_checkpointing=True)
    trainer.fit(model, loader(), loader())
    return best.best_model_path


@pytest.fixture(scope="module")
def best(tmp_path_factory):
    """Out of the way of the tests' own folders, where nothing must be found nearby."""
    return fit(Classifier(), tmp_path_factory.mktemp("author") / "deep" / "down" / "run")


def inspected(path, capsys, status=0):
    capsys.readouterr()
    assert main(["inspect", str(path), "--json"]) == status
    return json.loads(capsys.readouterr().out)


def assert_record_is_found(path, capsys):
    found = inspected(path, capsys)
    assert (found["report"]["verdict"], found["recorded"]) == ("pass", EVERYTHING)
    assert check_inputs(path, X) == []
    assert [finding.kind for finding in check_inputs(path, X[:, :5])] == ["input-shape"]
    assert verify(load_model(Classifier, path), path).verdict == "pass"
    assert verify(Classifier().eval(), path).verdict == "fail"


def with_other_weights(source, target):
    with safetensors.safe_open(source, "pt") as file:
        safetensors.torch.save_file(Classifier().state_dict(), target, file.metadata())


def test_beside_the_guards_folder(best, capsys):
    assert_record_is_found(best, capsys)


@pytest.mark.parametrize("name", ["out.ckpt", "out.safetensors"])
def test_a_converted_file_carries_the_record_under_any_name(best, name, capsys):
    assert convert(best, name).carries == EVERYTHING
    shipped = shutil.move(name, f"renamed-{name}")
    assert_record_is_found(shipped, capsys)
    assert str(Path(best).parent.parent).encode() not in Path(convert(shipped, "again.safetensors").target).read_bytes()
    assert_record_is_found("again.safetensors", capsys)


def test_a_file_that_was_moved_away_needs_the_folder(best, capsys):
    shutil.copy(best, "moved.ckpt")
    assert [finding.kind for finding in check_inputs("moved.ckpt", X)] == ["inputs-unchecked"]
    assert main(["convert", "moved.ckpt", "bare.ckpt"]) == 0
    assert "no verdict and no test vector" in capsys.readouterr().out
    assert main(["convert", "moved.ckpt", "out.ckpt", "--dir", str(Path(best).parent.parent / "portable")]) == 0
    assert_record_is_found("out.ckpt", capsys)


def test_the_record_does_not_vouch_for_edited_weights(best, capsys):
    convert(best, "out.safetensors")
    with_other_weights("out.safetensors", "edited.safetensors")
    assert inspected("edited.safetensors", capsys)["report"]["verdict"] == "unverified"
    assert [finding.kind for finding in check_inputs("edited.safetensors", X)] == ["inputs-unchecked"]
    assert convert("edited.safetensors", "again.pt").carries == []


def test_a_failed_file_stays_failed(tmp_path, capsys):
    path = fit(Forgetful(), tmp_path)
    assert main(["inspect", path]) == 1
    assert "opens it on any machine" not in capsys.readouterr().out
    assert 'is "fail", and converting it does not change that' in str(convert(path, "out.safetensors"))
    assert inspected("out.safetensors", capsys, status=1)["report"]["verdict"] == "fail"


def test_the_statistics_of_an_unchecked_file_travel_too(tmp_path):
    fit(Classifier(), tmp_path, parity_batches=0)
    assert convert(latest_checkpoint(tmp_path), "out.safetensors").carries == ["input statistics"]
    assert check_inputs("out.safetensors", X) == []
    with_other_weights("out.safetensors", "edited.safetensors")
    assert convert("edited.safetensors", "again.pt").carries == []


def test_a_strangers_file_gets_nothing_added():
    convert(saved(lightning({"w": torch.ones(1)})), "out.safetensors")
    with safetensors.safe_open("out.safetensors", "pt") as file:
        assert file.metadata() == {"format": "pt"}
