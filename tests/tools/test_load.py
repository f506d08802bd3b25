import argparse
import dataclasses
import os
from pathlib import Path

import fsspec
import lightning.pytorch as pl
import numpy as np
import pytest
import pytorch_lightning
import safetensors.torch
import torch
import torchmetrics
from torch import nn

from lightning_devguard import load_model
from lightning_devguard.files.manifest import CheckpointError
from tests.data.gpu.digits_model import FOLDER, DigitsModel, make_loaders, make_net
from tests.files.samples import GPU_FILES, CreatesFile, assert_same_state, flip, lightning, portable, saved
from tests.toys import Classifier, X, Y, loader, make_trainer


@dataclasses.dataclass
class Config:
    width: int = 8


class Configured(Classifier):
    def __init__(self, extra=None):
        super().__init__()
        self.save_hyperparameters()


class Tied(nn.Module):
    def __init__(self, tie=True):
        super().__init__()
        self.embed, self.out = nn.Embedding(5, 3), nn.Linear(3, 5, bias=False)
        if tie:
            self.out.weight = self.embed.weight


def with_hparams(**values):
    return saved(lightning(Classifier().state_dict(), hyper_parameters=values))


@pytest.mark.parametrize("path", GPU_FILES, ids=lambda path: path.name)
def test_gpu_files_reproduce_their_logits(path):
    is_lightning = path.suffix == ".ckpt"
    model = load_model(DigitsModel if is_lightning else make_net(), path)
    expected = safetensors.torch.load_file(FOLDER / "gpu_logits.safetensors")[path.name if is_lightning else "plain"]
    images = make_loaders()[1].dataset.tensors[0]
    logits = model(images.to(next(model.parameters()).dtype))
    assert (logits - expected).norm() / expected.norm() < (1e-2 if path.stem == "bf16_true" else 1e-3)


def test_eval_mode_keeps_accuracy_on_batches_of_one_class():
    class Normalised(Classifier):
        def __init__(self):
            super().__init__()
            self.head = nn.Sequential(nn.Linear(16, 32), nn.BatchNorm1d(32), nn.Dropout(0.5), nn.Linear(32, 8))

    trainer = make_trainer(max_epochs=4)
    trainer.fit(Normalised(), loader())
    trainer.save_checkpoint("m.ckpt")

    def accuracy(model):
        return np.mean([(model(X[c == Y]).argmax(1) == c).float().mean() for c in range(8)])

    assert accuracy(Normalised.load_from_checkpoint("m.ckpt")) < 0.5
    assert accuracy(load_model(Normalised, "m.ckpt")) > 0.95


@pytest.mark.parametrize("wrap", [lambda layer: torch.compile(layer, backend="eager"), nn.DataParallel])
@pytest.mark.parametrize("wrap_saved", [True, False])
def test_a_wrapped_child_loads_in_both_directions(wrap, wrap_saved):
    plain, wrapped = Classifier(), Classifier()
    wrapped.head = wrap(wrapped.head).cpu()
    source, target = (wrapped, plain) if wrap_saved else (plain, wrapped)
    assert load_model(target, saved(lightning(source.state_dict()))) is target
    assert all(map(torch.equal, source.parameters(), target.parameters()))


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize(
    "pack",
    [
        lambda net: net,
        nn.DataParallel,
        lambda net: torch.compile(net, backend="eager"),
        lambda net: {"model": net, "epoch": 3},
        lambda net: {"ema": make_net().state_dict(), "model": net.state_dict(), "loss": torch.tensor(1.0)},
        lambda net: {"state_dict": nn.Linear(2, 2).state_dict(), "generator": net.state_dict()},
        lambda net: {"net": {"state_dict": net.state_dict()}, "args": Config()},
        lambda net: (net.state_dict(), torch.optim.Adam(net.parameters()).state_dict()),
    ],
)
def test_the_weights_are_found_in_any_structure(pack, zipped):
    net = make_net()
    path = saved(pack(net), _use_new_zipfile_serialization=zipped)
    assert_same_state(load_model(make_net, path).state_dict(), net.cpu().state_dict())


def test_a_trusted_whole_model_needs_no_constructor_arguments():
    path = saved(source := nn.Linear(3, 2))
    assert_same_state(load_model(nn.Linear, path, weights_only=False).state_dict(), source.state_dict())


def test_equally_likely_weights_are_not_guessed_between():
    path = saved({"student": make_net().state_dict(), "teacher": make_net().state_dict()})
    with pytest.raises(CheckpointError, match="student, teacher"):
        load_model(make_net(), path)
    with pytest.raises(CheckpointError, match="holds no named weights"):
        load_model(make_net(), saved(torch.ones(3)))


def test_ties_survive_safetensors_and_widening(tmp_path):
    source = Tied().double()
    safetensors.torch.save_model(source, "tied.safetensors")
    fsspec.filesystem("memory").put_file("tied.safetensors", f"/{tmp_path.name}/tied")
    for path in ("tied.safetensors", f"memory://{tmp_path.name}/tied", saved(source.state_dict())):
        model = load_model(Tied, path)
        assert model.out.weight is model.embed.weight
        assert_same_state(model.state_dict(), source.state_dict())


def test_a_tie_that_the_file_contradicts_is_an_error():
    with pytest.raises(CheckpointError, match=r"ties out\.weight to embed\.weight"):
        load_model(Tied(), saved(Tied(tie=False).state_dict()))


@pytest.mark.parametrize(
    ("stored", "built", "result"),
    [
        (torch.float64, torch.float32, torch.float64),
        (torch.float32, torch.bfloat16, torch.float32),
        (torch.bfloat16, torch.float16, torch.float32),
        (torch.bfloat16, torch.float32, torch.float32),
    ],
)
def test_no_precision_is_lost(stored, built, result, capsys):
    source = Classifier().to(stored)
    nn.init.normal_(source.head.weight)
    model = load_model(Classifier().to(built), saved(source.state_dict()))
    assert model.dtype == model.head.weight.dtype == result
    assert torch.equal(model.head.weight.double(), source.head.weight.double())
    assert ("would round" in capsys.readouterr().err) == (result != built)


def test_a_mismatch_lists_every_key_and_changes_nothing():
    model = nn.ModuleDict({"encoder": nn.Linear(4, 3), "head": nn.Linear(3, 2), "norm": nn.LayerNorm(3)})
    before = {key: value.clone() for key, value in model.state_dict().items()}
    other = nn.ModuleDict({"enc": nn.Linear(4, 3), "head": nn.Linear(3, 7), "norm": nn.LayerNorm(3)})
    nn.init.normal_(other.norm.weight)
    with pytest.raises(CheckpointError) as caught:
        load_model(model, saved(other.state_dict()))
    assert "encoder.weight (3, 4), likely the file's enc.weight" in str(caught.value)
    assert "enc.bias (3,), likely the model's encoder.bias" in str(caught.value)
    assert "head.weight (7, 3), but (2, 3) in the model" in str(caught.value)
    assert_same_state(model.state_dict(), before)


@pytest.mark.parametrize(
    ("edit", "heading"), [(lambda s: s.pop("head.bias"), "Missing"), (lambda s: s.update(x=torch.ones(1)), "Extra")]
)
def test_one_key_too_few_or_too_many_is_an_error(edit, heading):
    state = Classifier().state_dict()
    edit(state)
    with pytest.raises(CheckpointError, match=heading):
        load_model(Classifier, saved(state))


def test_layers_that_take_their_shape_from_the_file():
    def make():
        return nn.Sequential(nn.LazyLinear(3), torch.ao.quantization.PerChannelMinMaxObserver())

    source = make()
    source(X)
    assert_same_state(load_model(make, saved(source.state_dict())).state_dict(), source.state_dict())


def test_harmless_hyperparameters_come_back_as_themselves():
    extra = {"root": Path("data"), "args": argparse.Namespace(out=Path("o")), "mean": np.float32(0.5), "raw": b""}
    arrays = [np.asfortranarray(np.arange(6.0).reshape(2, 3)), np.array(["a", "bc"]), np.array([1, None]), np.ones(0)]
    got = load_model(Configured, with_hparams(extra=[extra, *arrays], unused=Config())).hparams.extra
    assert got[0] == extra
    assert [type(value) for value in got[0].values()] == [type(value) for value in extra.values()]
    for found, expected in zip(got[1:], arrays, strict=True):
        np.testing.assert_array_equal(found, expected, strict=True)


def test_a_placeholder_never_reaches_the_constructor():
    path = with_hparams(extra={"nested": [Config(3)]})
    with pytest.raises(CheckpointError, match=r'(?s)extra\["nested"\]\[0\].*Config.*weights_only=False'):
        load_model(Configured, path)
    assert load_model(Configured(), path).hparams.extra is None
    assert load_model(Configured, path, weights_only=False).hparams.extra == {"nested": [Config(3)]}
    with torch.serialization.safe_globals([Config]):
        assert load_model(Configured, path).hparams.extra == {"nested": [Config(3)]}
        assert Config in torch.serialization.get_safe_globals()


def test_hooks_run_and_see_no_placeholder():
    class Hooked(pl.LightningModule):
        def configure_model(self):
            self.head = nn.Linear(16, 8)

        def on_load_checkpoint(self, checkpoint):
            self.seen = dict(checkpoint)

    state = Classifier().state_dict()
    model = load_model(Hooked, saved(lightning(state, vocabulary=["a"], callbacks={Config: {}})))
    assert model.seen["vocabulary"] == ["a"]
    assert "callbacks" not in model.seen
    with pytest.raises(CheckpointError, match="on_load_checkpoint may need vocabulary"):
        load_model(Hooked, saved(lightning(state, vocabulary=Config())))


@pytest.mark.parametrize("base", [pl.LightningModule, pytorch_lightning.LightningModule])
def test_an_old_constructor_takes_one_hparams_argument(base):
    class Old(base):
        def __init__(self, hparams):
            super().__init__()
            self.head = nn.Linear(16, hparams.width)

    content = {"global_step": 1, "lr_schedulers": [], "state_dict": Classifier().state_dict()}
    assert load_model(Old, saved(content | {"hparams": argparse.Namespace(width=8)})).head.out_features == 8
    with pytest.raises(CheckpointError, match=r"(?s)Old could not be built.*'hparams'.*pass the instance"):
        load_model(Old, saved(content))


def test_classes_named_by_lightning_cli_are_built_only_on_trust():
    class Composed(Classifier):
        def __init__(self, extra: nn.Module):
            super().__init__()
            self.extra = extra

    path = with_hparams(extra={"class_path": "torch.nn.ReLU"}, _instantiator="lightning.pytorch.cli.instantiate_module")
    with pytest.raises(CheckpointError, match=r"extra in file\.pt needs torch\.nn\.ReLU"):
        load_model(Composed, path)
    assert isinstance(load_model(Composed, path, weights_only=False).extra, nn.ReLU)


def test_a_trusted_file_goes_through_the_class_s_own_loader_and_leaves_the_gpu():
    class Library(Configured):
        @classmethod
        def load_from_checkpoint(cls, path, **options):
            model = super().load_from_checkpoint(path, **options)
            model.metric = model.hparams.extra
            return model

    metric = torchmetrics.MeanSquaredError()
    metric._device = torch.device("cuda:0")
    assert load_model(Library, with_hparams(extra=metric), weights_only=False).metric.device.type == "cpu"


@pytest.mark.parametrize("zipped", [True, False])
def test_code_in_a_file_runs_only_on_trust(zipped):
    content = {"model": Classifier().state_dict(), "x": CreatesFile(Path.touch, Path("marker"))}
    path = saved(content, _use_new_zipfile_serialization=zipped)
    load_model(Classifier, path)
    assert not Path("marker").exists()
    load_model(Classifier, path, weights_only=False)
    assert Path("marker").exists()


@pytest.mark.parametrize(
    ("extra", "protocol", "cause"), [(CreatesFile(os.mkdir, "marker"), 2, "mkdir"), (None, 4, "protocol 4")]
)
def test_what_the_safe_loader_cannot_read_says_so(extra, protocol, cause):
    path = saved({"model": Classifier().state_dict(), "x": extra}, pickle_protocol=protocol)
    with pytest.raises(CheckpointError, match=rf"{cause}.*\n.*weights_only=False"):
        load_model(Classifier, path)
    assert not Path("marker").exists()
    assert not load_model(Classifier, path, weights_only=False).training


def test_bad_input():
    with pytest.raises(TypeError, match="model or its class first"):
        load_model("file.pt", Classifier)
    with pytest.raises(CheckpointError, match="format version 2"):
        load_model(Classifier, saved(portable(1, format_version=2)))
    path = saved(Classifier().state_dict())
    with pytest.raises(ValueError, match="meta device"):
        load_model(Classifier().to("meta"), path)
    flip(path)
    with pytest.raises(CheckpointError, match="CRC"):
        load_model(Classifier, path, weights_only=False)
