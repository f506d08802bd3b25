import argparse
import dataclasses
import enum
import functools
import http.server
import pickle
import threading
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
import torchmetrics

from lightning_devguard import DeviceGuard
from lightning_devguard.files.manifest import FORMAT_VERSION, MANIFEST_KEY, CheckpointError
from tests.resume.runs import Noisy, batches, fit, found, portable, same_weights, stock
from tests.toys import make_trainer, problems


@dataclasses.dataclass
class Config:
    width: int = 8


class Activation(enum.Enum):
    RELU = "relu"


class CreatesFile:
    def __reduce__(self):
        return Path.touch, (Path("ran").absolute(),)


class WithHparams(Noisy):
    def __init__(self, extra=None, width=8):
        super().__init__()
        self.save_hyperparameters(logger=False)

    def on_load_checkpoint(self, checkpoint):
        self.loaded = checkpoint["hyper_parameters"]


def rewritten(path, **entries):
    torch.save(torch.load(path) | entries, "edited.ckpt")
    return "edited.ckpt"


@pytest.mark.parametrize("extra", [Path("data"), np.float64(0.1), argparse.Namespace(depth=2)], ids=type)
@pytest.mark.needs("lightning", "2.6")
def test_harmless_hyperparameters_come_back_as_themselves(extra):
    fit(whole := WithHparams(extra), max_epochs=2)
    with pytest.raises(pickle.UnpicklingError):
        make_trainer(max_epochs=2).fit(WithHparams(), ckpt_path=portable(0))
    fit(resumed := WithHparams(), "again", portable(0), max_epochs=2)
    assert resumed.loaded["extra"] == extra
    assert same_weights(whole, resumed)


@pytest.mark.filterwarnings("ignore:Attribute 'extra' is an instance of")
@pytest.mark.parametrize("extra", [torchmetrics.MeanSquaredError(), Config(), {"a": [Activation.RELU]}], ids=type)
@pytest.mark.needs("lightning", "2.6")
def test_other_objects_are_dropped_and_named(extra):
    guard = fit(model := WithHparams(), ckpt_path=stock(WithHparams(extra)), max_epochs=2)
    assert model.loaded == {"width": 8}
    assert model.ended == [1]
    (note,) = found(guard, "object-left-out")
    assert note.path.startswith('checkpoint["hyper_parameters"]["extra"]')
    assert problems(guard.findings) == []


@pytest.mark.parametrize("weights_only", [None, True, False])
@pytest.mark.needs("lightning", "2.6")
def test_code_from_a_file_runs_only_when_asked(weights_only):
    path = rewritten(stock(Noisy()), hyper_parameters={"extra": CreatesFile()}, note=CreatesFile())
    fit(model := Noisy(), ckpt_path=path, max_epochs=2, weights_only=weights_only)
    assert model.ended == [1]
    assert Path("ran").exists() == (weights_only is False)


@pytest.mark.needs("lightning", "2.6")
def test_code_from_a_url_does_not_run(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "hub"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    path = rewritten(stock(Noisy()), hyper_parameters={"extra": CreatesFile()})
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            guard = fit(Noisy(), ckpt_path=f"http://127.0.0.1:{server.server_port}/{path}", max_epochs=2)
        finally:
            server.shutdown()
    assert found(guard, "object-left-out")
    assert not Path("ran").exists()


class Remembers(pl.Callback):
    def state_dict(self):
        return {"config": Config(3)}

    def load_state_dict(self, state):
        self.config = state["config"]


@pytest.mark.needs("lightning", "2.6")
def test_a_refused_object_that_is_needed_says_what_to_do():
    fit(Noisy(), callbacks=[Remembers()])
    with pytest.raises(CheckpointError, match=r'(?s)\["Remembers"\]\["config"\].*Config.*weights_only=False'):
        fit(Noisy(), "refused", portable(0), [Remembers()], max_epochs=2)
    with torch.serialization.safe_globals([Config]):
        fit(Noisy(), "allowed", portable(0), [callback := Remembers()], max_epochs=2)
    assert callback.config == Config(3)
    assert found(fit(Noisy(), "without", portable(0), max_epochs=2), "object-left-out")


@pytest.mark.parametrize("entries", [{"hyper_parameters": {"extra": Config()}}, {"extra": Config()}])
@pytest.mark.needs("lightning", "2.6")
def test_a_hook_that_wants_a_refused_object_says_what_to_do(entries):
    class Wants(Noisy):
        def on_load_checkpoint(self, checkpoint):
            self.extra = checkpoint.get("hyper_parameters", checkpoint)["extra"]

    with pytest.raises(CheckpointError, match=r'(?s)without checkpoint.*\["extra"\].*weights_only=False'):
        fit(Wants(), ckpt_path=rewritten(stock(Noisy()), **entries), max_epochs=2)


def flip_a_weight(data):
    weights = torch.load("stock.ckpt")["state_dict"]["head.weight"].numpy().tobytes()
    position = data.index(weights)
    return data[:position] + bytes([data[position] ^ 1]) + data[position + 1 :]


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (flip_a_weight, "CRC"),
        (lambda data: data[:2000], "truncated"),
        (lambda data: b"", "empty"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
    ],
)
def test_a_damaged_file_is_refused_before_the_model_is_touched(spoil, cause):
    path = Path(stock(Noisy()))
    path.write_bytes(spoil(path.read_bytes()))
    model = Noisy()
    before = model.head.weight.clone()
    with pytest.raises(CheckpointError, match=cause):
        fit(model, ckpt_path=path, max_epochs=2)
    with pytest.raises(CheckpointError, match=cause):
        make_trainer(DeviceGuard()).validate(model, batches(), ckpt_path=path)
    assert torch.equal(model.head.weight, before)


def test_a_missing_file_keeps_lightnings_error():
    with pytest.raises(FileNotFoundError, match=r"nowhere\.ckpt"):
        fit(Noisy(), ckpt_path="nowhere.ckpt")


def test_a_folder_of_shards_points_to_convert():
    Path("shards").mkdir()
    Path("shards/.metadata").touch()
    with pytest.raises(CheckpointError, match="lightning-devguard convert shards"):
        fit(Noisy(), ckpt_path="shards")


def test_a_newer_format_says_so():
    fit(Noisy())
    path = rewritten(portable(0), **{MANIFEST_KEY: {"format_version": FORMAT_VERSION + 1}})
    with pytest.raises(CheckpointError, match=r"edited\.ckpt.*newer than.*\n  Fix: upgrade"):
        fit(Noisy(), "again", path, max_epochs=2)


def test_a_checkpoint_io_with_its_own_format_is_left_to_read_it():
    class Pickles(pl.plugins.TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, path, storage_options=None):
            Path(path).write_bytes(pickle.dumps(checkpoint))

        def load_checkpoint(self, path, weights_only=None):
            return pickle.loads(Path(path).read_bytes())

    fit(model := Noisy(), ckpt_path=stock(Noisy(), plugins=[Pickles()]), max_epochs=2, plugins=[Pickles()])
    assert model.ended == [1]
