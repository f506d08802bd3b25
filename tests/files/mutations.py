"""Sound files of each format, ways to spoil them, and what must hold of every reader whatever it is given."""

import argparse
import contextlib
import functools
import io
import zipfile
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import nn

from lightning_devguard import latest_checkpoint, load_model
from lightning_devguard.files.manifest import CheckpointError
from lightning_devguard.tools.convert import convert
from lightning_devguard.tools.inspect import inspect_file
from tests.files.samples import portable


def make_model():
    return nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3))


def _saved(content, **options):
    torch.save(content, stream := io.BytesIO(), **options)
    return stream.getvalue()


@functools.cache
def sound_files():

    state = make_model().state_dict()
    rich = portable(1) | {"state_dict": state, "hyper_parameters": {"args": argparse.Namespace(mean=np.ones(2))}}
    return {
        "portable": _saved(portable(1) | {"state_dict": state}),
        "objects": _saved(rich),
        "whole model": _saved(make_model()),
        "safetensors": safetensors.torch.save(dict(state)),
        "pre-zip": _saved({"model": state, "epoch": 3}, _use_new_zipfile_serialization=False),
    }


def pickle_of(data):
    return zipfile.ZipFile(io.BytesIO(data)).read("archive/data.pkl")


def with_pickle(data, pickled):
    """The archive with another pickle and right checksums, so that the change gets past the check for damage."""
    with zipfile.ZipFile(io.BytesIO(data)) as source, zipfile.ZipFile(stream := io.BytesIO(), "w") as target:
        for name in source.namelist():
            target.writestr(name, pickled if name.endswith("data.pkl") else source.read(name))
    return stream.getvalue()


def mutated(data, chance):
    """`data` with a few bytes flipped, replaced, dropped or repeated."""
    data = bytearray(data)
    for _ in range(chance.choice([1, 1, 1, 2, 5])):
        at, other, length = chance.randrange(len(data)), chance.randrange(len(data)), chance.randrange(1, 9)
        flipped = bytes([data[at] ^ 1 << chance.randrange(8)])
        piece = chance.choice([flipped, flipped, b"\xff", b"\0", b"", data[other : other + length]])
        data[at : at + max(len(piece), 1)] = piece
    return bytes(data)


def check_readers(data):
    """Each reader succeeds or raises `CheckpointError`, prints plain text, and vouches only for what torch loads."""
    Path("folder").mkdir(exist_ok=True)
    Path(path := "folder/file.ckpt").write_bytes(data)
    texts, found = [], None
    with contextlib.redirect_stderr(said := io.StringIO()):
        for reader in (
            inspect_file,
            lambda path: convert(path, "out.pt", overwrite=True),
            lambda path: load_model(make_model, path),
            lambda path: latest_checkpoint("folder"),
        ):
            try:
                result = reader(path)
            except CheckpointError as error:
                result = error
            found = result if found is None else found
            texts.append(str(result))
    assert all(line.isascii() <= line.isprintable() for line in "\n".join([*texts, said.getvalue()]).split("\n"))
    if not isinstance(found, CheckpointError) and found.loads_anywhere:
        safetensors.torch.load(data) if found.format == "safetensors" else torch.load(path, weights_only=True)
    return found
