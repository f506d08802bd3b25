import argparse
import collections
import dataclasses
import enum
from pathlib import Path

import fsspec
import numpy as np
import pytest
import safetensors.torch
import torch
import torchmetrics
from lightning.fabric.utilities import AttributeDict
from torch import nn

from lightning_devguard import load_model
from lightning_devguard.files.manifest import CheckpointError
from lightning_devguard.tools.cli import main
from lightning_devguard.tools.convert import convert
from tests.data.gpu.digits_model import DigitsModel, make_net
from tests.files.samples import GPU_FILES, assert_same_state, lightning, saved
from tests.tools.test_load import Config, Configured, Tied
from tests.toys import Classifier, loader, make_trainer

Point = collections.namedtuple("Point", "x y")


class Activation(enum.Enum):
    RELU = "relu"


class Table(dict):
    @dataclasses.dataclass(slots=True)
    class Nested:
        depth: int = 2


class Row(list):
    pass


class Image(torch.Tensor):
    pass


@pytest.mark.parametrize("path", GPU_FILES, ids=lambda path: path.name)
def test_gpu_files_open_with_plain_torch_load(path):
    assert "moved from cuda:0 to the CPU" in str(convert(str(path), "out.pt"))
    content = torch.load("out.pt")
    state = content.get("state_dict") or content.get("model_state_dict") or content
    assert all(tensor.device.type == "cpu" for tensor in state.values())
    if path.suffix == ".pt":
        make_net().load_state_dict(state)
    build = DigitsModel if path.suffix == ".ckpt" else make_net
    assert_same_state(load_model(build, "out.pt").state_dict(), load_model(build, path).state_dict())


@pytest.mark.parametrize("trusted", [False, True])
@pytest.mark.parametrize(
    ("value", "plain"),
    [
        (Path("data"), "data"),
        (np.float64(0.1), 0.1),
        (np.array(["a"]), ["a"]),
        (argparse.Namespace(root=Path("a")), {"root": "a"}),
        (Config(3), {"width": 3}),
        (Table.Nested(), {"depth": 2}),
        (Table(a=Point(1, 2)), {"a": (1, 2)}),
        (AttributeDict(a=1), {"a": 1}),
        (Row([1, 2]), [1, 2]),
        (collections.defaultdict(list, a=[1]), {"a": [1]}),
        (collections.deque([1], 5), [1]),
        (frozenset([1]), {1}),
        (range(3), (0, 3, 1)),
        (b"", bytearray()),
        (torch.__version__, str(torch.__version__)),
        (Activation.RELU, "relu"),
        (nn.ReLU, "torch.nn.modules.activation.ReLU"),
        ({Config: 1}, {"tests.tools.test_load.Config": 1}),
    ],
    ids=lambda value: type(value).__name__,
)
def test_each_refused_value_becomes_plain_and_is_listed(value, plain, trusted):
    result = convert(saved({"value": value}), "out.pt", weights_only=not trusted)
    assert torch.load("out.pt") == {"value": plain}
    assert "value" in result.changes[0].path


def test_arrays_subclasses_and_cycles():
    loop = Config()
    loop.width = [loop]
    result = convert(saved({"array": np.eye(2), "image": torch.ones(2).as_subclass(Image), "loop": loop}), "out.pt")
    content = torch.load("out.pt")
    assert torch.equal(content["array"], torch.eye(2, dtype=torch.float64))
    assert type(content["image"]) is torch.Tensor
    assert content["loop"] == {"width": [None]}
    assert "Image became a plain tensor" in str(result)
    assert 'loop["width"][0]: dropped' in str(result)


@pytest.mark.filterwarnings("ignore:Attribute 'extra' is an instance of `nn.Module`")
@pytest.mark.parametrize("extra", [Path("data"), np.float64(0.1), torchmetrics.MeanSquaredError(), Config()], ids=type)
def test_lightning_takes_back_the_file_that_it_refused(extra):
    trainer = make_trainer()
    trainer.fit(Configured(extra), loader())
    trainer.save_checkpoint("stock.ckpt")
    assert [change.path for change in convert("stock.ckpt", "out.ckpt").changes] == ['hyper_parameters["extra"]']
    model = Configured.load_from_checkpoint("out.ckpt", weights_only=True)
    assert_same_state(model.state_dict(), trainer.lightning_module.state_dict())
    resumed = make_trainer(max_epochs=2)
    resumed.fit(model, loader(), ckpt_path="out.ckpt")
    assert resumed.global_step == 8


class Specified(Classifier):
    """Keeps an object of its own in the checkpoint, as pyannote's models do."""

    def on_load_checkpoint(self, checkpoint):
        self.width = checkpoint["library"]["specifications"].width


def test_an_object_that_the_models_hook_needs_is_a_fault_and_is_named_on_loading(capsys):
    source = saved(lightning(Classifier().state_dict(), library={"specifications": Config(3)}))
    assert main(["convert", source, "out.ckpt"]) == 1
    assert 'library["specifications"] (tests.tools.test_load.Config)' in capsys.readouterr().out
    assert torch.load("out.ckpt")["library"] == {"specifications": {"width": 3}}
    with pytest.raises(CheckpointError, match=r'was converted.*library\["specifications"\].*\n.*weights_only=False'):
        load_model(Specified, "out.ckpt")
    assert load_model(Specified, source, weights_only=False).width == 3
    assert main(["convert", source, "out.safetensors"]) == 0


@pytest.mark.parametrize("trusted", [False, True])
@pytest.mark.parametrize(
    ("value", "severities"),
    [(Activation.RELU, ["error"]), (Point(1, 2), ["error"]), (argparse.Namespace(a=1), ["warning"]), (Path("a"), [])],
    ids=["enum", "named tuple", "settings", "path"],
)
def test_which_entries_of_the_models_own_are_reported(value, severities, trusted):
    source = saved(lightning({"w": torch.ones(1)}, mine=value, callbacks={Config: {}}))
    findings = convert(source, "out.ckpt", weights_only=not trusted).findings
    assert [finding.severity for finding in findings if finding.kind == "replaced-objects"] == severities


def test_a_hyperparameter_that_was_an_object_is_a_warning(capsys):
    class Wide(Classifier):
        def __init__(self, config):
            super().__init__()
            self.width = config.width

    source = saved(lightning(Classifier().state_dict(), hyper_parameters={"config": Config(3), "root": Path("a")}))
    assert main(["convert", source, "out.ckpt"]) == 0
    assert "now plain data: config (tests.tools.test_load.Config). " in capsys.readouterr().out
    with pytest.raises(CheckpointError, match="was converted, and has plain data in place of config"):
        load_model(Wide, "out.ckpt")


def test_a_trusted_sequence_of_any_class_becomes_a_list():
    convert(saved({"value": collections.UserList([1, 2])}), "out.pt", weights_only=False)
    assert torch.load("out.pt") == {"value": [1, 2]}


@pytest.mark.parametrize("trusted", [False, True])
def test_omegaconf(trusted, monkeypatch):
    omegaconf = pytest.importorskip("omegaconf")
    monkeypatch.setenv("TOKEN", "secret")
    written = {"width": 3, "sizes": [1, [2], {"a": "???"}], "same": "${width}", "token": "${oc.env:TOKEN}", "no": None}
    config = omegaconf.OmegaConf.create(written)
    result = convert(saved({"config": config, "sizes": config.sizes}), "out.pt", weights_only=not trusted)
    expected = written | {"same": 3} if trusted else written
    assert torch.load("out.pt") == {"config": expected, "sizes": written["sizes"]}
    assert ("--trust fills in references" in str(result)) == (not trusted)


def test_prefixes_go_from_every_set_of_weights_and_ties_stay():
    state = {f"module._orig_mod.{key}": value for key, value in Tied().state_dict().items()}
    convert(saved({"model": state, "ema": (state,)}), "out.pt")
    content = torch.load("out.pt")
    assert list(content["model"]) == list(content["ema"][0]) == ["embed.weight", "out.weight"]
    assert content["model"]["embed.weight"].data_ptr() == content["model"]["out.weight"].data_ptr()


def test_safetensors_gets_the_weights_alone():
    model = Tied()
    result = convert(saved(lightning(model.state_dict(), hyper_parameters={"a": Path()})), "out.safetensors")
    torch.testing.assert_close(safetensors.torch.load_file("out.safetensors"), dict(model.state_dict()))
    assert "hyper_parameters" in str(result).partition("so these are dropped: ")[2].splitlines()[0]
    assert "Path" not in str(result)


def test_safetensors_does_not_drop_packed_weights():
    path = saved({"scale": torch.ones(1), "packed": (torch.ones(2), torch.ones(2))})
    with pytest.raises(CheckpointError, match="packed weights"):
        convert(path, "out.safetensors")


def test_a_failure_leaves_the_old_target_and_no_partial_file(monkeypatch, tmp_path):
    def fill_the_disk(content, stream):
        stream.write(b"PK")
        raise OSError(28, "No space left on device")

    source = saved({"weight": torch.ones(2)})
    Path("out.pt").write_text("mine")
    monkeypatch.setattr(torch, "save", fill_the_disk)
    with pytest.raises(CheckpointError, match=r"out\.pt could not be written.*No space left"):
        convert(source, "out.pt", overwrite=True)
    assert Path("out.pt").read_text() == "mine"
    assert {path.name for path in tmp_path.iterdir()} == {source, "out.pt"}


def test_a_url_as_target(tmp_path):
    convert(saved({"module.weight": torch.ones(2)}), url := f"memory://{tmp_path.name}/out.pt")
    with fsspec.open(url) as stream:
        assert list(torch.load(stream)) == ["weight"]
