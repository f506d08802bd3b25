"""Small files of the kinds that people arrive with."""

import struct
import zipfile
from pathlib import Path

import torch

from lightning_devguard.files.manifest import MANIFEST_KEY, Manifest
from tests.data.gpu.digits_model import FOLDER

GPU_FILES = sorted([*FOLDER.glob("*.ckpt"), *FOLDER.glob("*.pt")])


class CreatesFile:
    """Unpickling this without restriction creates the file `marker`."""

    def __init__(self, function, *arguments):
        self.call = (function, arguments)

    def __reduce__(self):
        return self.call


def saved(content, path="file.pt", **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    torch.save(content, path, **options)
    return str(path)


def lightning(state, **entries):
    return {"pytorch-lightning_version": "2.6.6", "epoch": 1, "global_step": 8, "state_dict": state, **entries}


def portable(created_ns, **changes):
    manifest = Manifest("run", created_ns, 1, 8, "Net", "cpu", "32-true", 1, {})
    return lightning({"weight": torch.randn(64)}, **{MANIFEST_KEY: manifest.to_dict() | changes})


def tensor_bytes(path):
    """The offset of every byte of tensor data."""
    data, offsets = Path(path).read_bytes(), []
    with zipfile.ZipFile(path) as archive:
        for record in archive.infolist():
            if "/data/" in record.filename:
                start = record.header_offset + 30 + sum(struct.unpack_from("<HH", data, record.header_offset + 26))
                offsets += range(start, start + record.file_size)
    return offsets


def flip(path, offset=None, bit=0):
    data = bytearray(Path(path).read_bytes())
    data[tensor_bytes(path)[5] if offset is None else offset] ^= 1 << bit
    Path(path).write_bytes(data)


def assert_same_state(found, expected):
    assert list(found) == list(expected)
    torch.testing.assert_close(dict(found), dict(expected), rtol=0, atol=0)
