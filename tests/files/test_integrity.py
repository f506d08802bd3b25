import io
import pickle
import random
import shutil
from pathlib import Path

import fsspec
import numpy as np
import pytest
import safetensors.torch
import torch

from lightning_devguard.files.formats import DamageError
from lightning_devguard.files.integrity import require_intact
from lightning_devguard.files.manifest import MANIFEST_KEY, CheckpointError, Manifest
from lightning_devguard.tools.inspect import inspect_file
from tests.data.gpu.digits_model import FOLDER
from tests.files.samples import flip, saved, tensor_bytes


def written_by(save):
    stream = io.BytesIO()
    save(stream, np.ones(3))
    return stream.getvalue()


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 12\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html>404</html>", "an HTML page"),
        (b"<?xml version='1.0'?><Error>AccessDenied</Error>", "XML"),
        (b"Entry not found", "text that starts 'Entry not found'"),
        (b"\x82\xa6params\x81\xa7Dense_0", "Flax"),
        (b"\x89HDF\r\n\x1a\n\0\0", "HDF5"),
        (b"\x08\x07\x12\x07pytorch", "ONNX"),
        (b"\x1f\x8b\x08\0", "compressed archive"),
        (pickle.dumps({"a": 1}), "plain pickle"),
        (written_by(np.save), "NumPy array"),
        (written_by(np.savez), "NumPy archive"),
        (bytes(100), "no known format"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_checkpoint_is_named_in_two_lines(data, cause):
    Path("model.ckpt").write_bytes(data)
    with pytest.raises(CheckpointError, match=cause) as caught:
        require_intact("model.ckpt")
    where, fix = str(caught.value).splitlines()
    assert where.startswith("model.ckpt ")
    assert fix.startswith("  Fix: ")


def test_missing_file_and_plain_folder():
    with pytest.raises(CheckpointError, match="does not exist"):
        require_intact("absent.ckpt")
    with pytest.raises(CheckpointError, match="is a folder"):
        require_intact(".")


@pytest.mark.parametrize("name", ["fp32.ckpt", "state_dict_legacy.pt", "gpu_logits.safetensors"])
def test_every_format_shows_truncation(name):
    data = (FOLDER / name).read_bytes()
    require_intact(str(FOLDER / name))
    for length in (20, 300, len(data) // 2, len(data) - 1):
        Path(name).write_bytes(data[:length])
        with pytest.raises(DamageError, match="truncated"):
            require_intact(name)


def test_200_flipped_bits_in_tensor_data_are_all_found():
    shutil.copyfile(FOLDER / "fp32.ckpt", "file.ckpt")
    chance = random.Random(0)
    for offset in chance.sample(tensor_bytes("file.ckpt"), 200):
        bit = chance.randrange(8)
        flip("file.ckpt", offset, bit)
        with pytest.raises(DamageError, match=r"tensor data 'data/\d+' fails its CRC"):
            require_intact("file.ckpt")
        flip("file.ckpt", offset, bit)
    require_intact("file.ckpt")


def test_a_flipped_bit_anywhere_is_found_or_harmless():
    weight = torch.randn(8)
    path = saved({"weight": weight})
    for offset in range(0, Path(path).stat().st_size, 3):
        flip(path, offset, offset % 8)
        try:
            require_intact(path)
        except CheckpointError:
            pass
        else:
            assert torch.equal(torch.load(path)["weight"], weight), offset
        flip(path, offset, offset % 8)


def test_a_file_saved_without_checksums_is_not_called_damaged():
    torch.serialization.set_crc32_options(False)
    try:
        path = saved({"weight": torch.randn(8)})
    finally:
        torch.serialization.set_crc32_options(True)
    assert not inspect_file(path).checksums_verified
    assert inspect_file(path).values == 8


def test_urls_are_checked(tmp_path):
    url = f"memory://{tmp_path.name}/weights.safetensors"
    with fsspec.open(url, "wb") as stream:
        stream.write(safetensors.torch.save({"weight": torch.ones(4)})[:-1])
    with pytest.raises(DamageError, match="truncated"):
        require_intact(url)


def test_an_error_has_its_cause_and_fix_as_fields_and_survives_pickling():
    error = pickle.loads(pickle.dumps(DamageError("a\n  Fix: b.pt", "is empty")))
    assert error.cause == "a\n  Fix: b.pt is empty."
    assert str(error) == f"a\\n  Fix: b.pt is empty.\n  Fix: {error.fix}"


def test_a_manifest_may_lack_optional_keys_and_have_unknown_ones():
    manifest = Manifest("run", 1, 1, 8, "Net", "cpu", "32-true", 1, {})
    data = manifest.to_dict() | {"from_a_later_release": 1}
    for key in ("resume", "inputs", "buffers"):
        del data[key]
    assert Manifest.of({MANIFEST_KEY: data}) == manifest
    del data["step"]
    with pytest.raises(CheckpointError, match="has no 'step'"):
        Manifest.of({MANIFEST_KEY: data})
