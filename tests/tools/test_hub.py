"""Folders and shard indexes as on the Hugging Face Hub, and `ignore=`."""

import ast
import json
import os
import re
from pathlib import Path

import fsspec
import pytest
import safetensors.torch
import torch
from torch import nn

from lightning_devguard import load_model
from lightning_devguard.files.formats import DamageError
from lightning_devguard.files.manifest import CheckpointError
from lightning_devguard.tools.cli import main
from lightning_devguard.tools.convert import convert
from lightning_devguard.tools.inspect import inspect_file
from tests.files.samples import assert_same_state, saved

INDEX = "hub/model.safetensors.index.json"


class Net(nn.Module):
    def __init__(self, width=4, classes=2, **_unnamed):
        super().__init__()
        assert not _unnamed
        self.layers = nn.Sequential(*(nn.Linear(width, width) for _ in range(3)))
        self.head = nn.Linear(width, classes)


def write(state, path):
    Path(path).parent.mkdir(exist_ok=True)
    (torch.save if path.endswith(".bin") else safetensors.torch.save_file)(dict(state), path)


def write_shards(model, pattern="model-0000{}-of-00003.safetensors", index=INDEX):
    items, places = list(model.state_dict().items()), {}
    for number in range(3):
        write(items[number::3], f"hub/{pattern.format(number + 1)}")
        places |= {key: pattern.format(number + 1) for key, _ in items[number::3]}
    if index:
        Path(index).write_text(json.dumps({"metadata": {}, "weight_map": places}))
    return model


@pytest.mark.parametrize(
    ("pattern", "index", "path"),
    [
        ("model-0000{}-of-00003.safetensors", INDEX, "hub"),
        ("model-0000{}-of-00003.safetensors", INDEX, INDEX),
        ("model-0000{}-of-00003.safetensors", None, "hub/"),
        ("pytorch_model-0000{}-of-00003.bin", "hub/pytorch_model.bin.index.json", "hub"),
        ("model.fp16-0000{}-of-00003.safetensors", "hub/model.safetensors.index.fp16.json", "hub"),
        ("piece{}.safetensors", INDEX, "hub"),
    ],
)
def test_shards_are_joined_and_a_missing_one_is_named(pattern, index, path):
    source = write_shards(Net(), pattern, index)
    saved({"lr": 0.1}, "hub/training_args.bin")
    assert_same_state(load_model(Net, path).state_dict(), source.state_dict())
    found = inspect_file(path)
    assert (found.tensors, found.values, len(found.files), found.loads_anywhere) == (8, 70, 3, True)
    convert(path, "whole.pt")
    torch.testing.assert_close(torch.load("whole.pt"), dict(source.state_dict()))

    shard = f"hub/{pattern.format(1)}"
    assert inspect_file(shard).kind.startswith("part 1 of 3")
    assert main(["inspect", shard]) == 1
    assert "only part 1 of 3" in str(convert(shard, "part.pt"))
    with pytest.raises(CheckpointError, match=r"only part 1 of 3.*\n  Fix: pass its folder"):
        load_model(Net, shard)

    os.remove(f"hub/{pattern.format(2)}")
    for reader in (inspect_file, lambda path: convert(path, "out.pt"), lambda path: load_model(Net, path)):
        with pytest.raises(DamageError, match=f"the shard {pattern.format(2)} is missing"):
            reader(path)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"weight_map": {"a": "model-00001-of-00003.safetensors"}}', "expects a in model-00001"),
        ('{"weight_map": {"a": "../other.safetensors"}}', "not in its folder"),
        ('{"weight_map": {"a": "/other.safetensors"}}', "not in its folder"),
        ('{"weight_map": {"a": 1}}', "no weight_map"),
        ('{"weight_map": {"a": "mod', "not a JSON object"),
    ],
)
def test_a_wrong_index(text, cause):
    write_shards(Net())
    Path(INDEX).write_text(text)
    for path in ("hub", INDEX):
        with pytest.raises(DamageError, match=cause):
            inspect_file(path)


def test_a_shard_that_did_not_arrive_whole_is_named():
    write_shards(Net())
    os.truncate(shard := "hub/model-00003-of-00003.safetensors", 100)
    with pytest.raises(DamageError, match=f"{shard} is truncated"):
        inspect_file("hub")
    Path(shard).write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(CheckpointError, match=f"{shard} .* Git LFS pointer"):
        inspect_file("hub")


def test_which_weights_of_a_folder_are_read():
    source = write_shards(Net(), "pytorch_model-0000{}-of-00003.bin", "hub/pytorch_model.bin.index.json")
    Path(INDEX).write_text('{"weight_map": {"a": "model-00001-of-00001.safetensors"}}')
    assert_same_state(load_model(Net, "hub").state_dict(), source.state_dict())
    write((source := Net()).state_dict(), "hub/model.safetensors")
    write(Net().state_dict(), "hub/model.fp16.safetensors")
    assert_same_state(load_model(Net, "hub").state_dict(), source.state_dict())
    for name in ("teacher", "student"):
        write(Net().state_dict(), f"two/{name}.safetensors")
    with pytest.raises(CheckpointError, match=r"several sets of weights: student\.safetensors, teacher"):
        load_model(Net, "two")


def test_a_cache_of_links_and_a_url(tmp_path):
    write((source := Net(width=6)).state_dict(), "blobs/1.safetensors")
    os.mkdir("hub")
    Path("hub/config.json").write_text('{"architectures": ["Net"], "width": 6}')
    with pytest.raises(CheckpointError, match=r"no \.safetensors or \.bin"):
        load_model(Net, "hub")
    with pytest.raises(CheckpointError, match="pass the folder that it is in"):
        load_model(Net, "hub/config.json")
    os.symlink("../blobs/1.safetensors", "hub/model.safetensors")
    for name in os.listdir("hub"):
        fsspec.filesystem("memory").put_file(f"hub/{name}", f"/{tmp_path.name}/{name}")
    for path in ("hub", f"memory://{tmp_path.name}"):
        assert_same_state(load_model(Net, path).state_dict(), source.state_dict())
        found = inspect_file(path)
        assert (found.kind, found.size_bytes) == ("weights of Net", os.path.getsize("blobs/1.safetensors"))


def offered(model, path):
    with pytest.raises(CheckpointError) as caught:
        load_model(model, path)
    found = re.search(r"ignore=(\[.*\])", str(caught.value))
    return found and ast.literal_eval(found[1])


@pytest.mark.parametrize(
    ("edit", "globs"),
    [
        (lambda state: state.update({f"layers.{n}.mask": torch.ones(1) for n in range(3)}), ["layers.*.mask"]),
        (lambda state: (state.pop("head.weight"), state.pop("head.bias")), ["head.*"]),
        (lambda state: state.update(Net(classes=9).head.state_dict(prefix="head.")), ["head.*"]),
    ],
    ids=["extra", "missing", "reshaped"],
)
def test_the_error_offers_an_ignore_that_works(edit, globs):
    edit(state := (source := Net()).state_dict())
    path, model = saved(state), Net()
    head = model.head.weight.clone()
    assert offered(model, path) == globs
    assert offered(nn.DataParallel(Net()), path) is not None
    with pytest.raises(CheckpointError, match="does not fit"):
        load_model(model, path, ignore=["other.*"])
    load_model(model, path, ignore=globs)
    assert_same_state(model.layers.state_dict(), source.layers.state_dict())
    assert torch.equal(model.head.weight, head if globs == ["head.*"] else source.head.weight)
    load_model(nn.DataParallel(Net()), path, ignore=globs[0])


def test_ignore_drops_nothing_that_fits_and_never_everything():
    path = saved((source := Net()).state_dict())
    assert_same_state(load_model(Net, path, ignore=["*"]).state_dict(), source.state_dict())
    assert offered(nn.LayerNorm(9), path) is None
    with pytest.raises(CheckpointError, match="no key in common"):
        load_model(nn.LayerNorm(9), path, ignore=["*"])
    with pytest.raises(TypeError, match="globs of keys"):
        load_model(Net, path, False)


def test_a_renamed_layer_is_not_to_be_ignored_and_a_backbone_has_its_place():
    assert offered(Net(), saved({key.replace("head", "fc"): v for key, v in Net().state_dict().items()})) is None
    with pytest.raises(CheckpointError, match=r"load_model\(model\.backbone, path\)"):
        load_model(nn.ModuleDict({"backbone": Net(), "probe": nn.Linear(2, 2)}), saved(Net().state_dict()))


def test_a_published_files_prefix_and_old_names():
    class Bare(nn.Module):
        base_model_prefix = "bert"

        def __init__(self):
            super().__init__()
            self.LayerNorm = nn.LayerNorm(3)

    state = {"LayerNorm.gamma": torch.randn(3), "LayerNorm.beta": torch.randn(3)}
    with_head = nn.ModuleDict({"bert": Bare()})
    with_head.base_model_prefix = "bert"
    assert torch.equal(load_model(with_head, saved(state)).bert.LayerNorm.weight, state["LayerNorm.gamma"])
    assert torch.equal(load_model(Bare, saved(with_head.state_dict())).LayerNorm.bias, state["LayerNorm.beta"])
