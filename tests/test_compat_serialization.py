"""Pins the private names of torch that the readers use."""

import contextlib
import io

import pytest
import torch
from torch import nn

from lightning_devguard.compat import serialization


def test_the_safe_loaders_own_names():
    assert "collections.OrderedDict" in serialization.allowed_by_default()
    assert "argparse.Namespace" not in serialization.allowed_by_default()
    assert serialization.python3_name("__builtin__", "xrange") == "builtins.range"
    assert serialization.python3_name("copy_reg", "_reconstructor") == "copyreg._reconstructor"


def test_storage_sizes():
    names = ("torch.DoubleStorage", "torch.cuda.HalfStorage", "torch.storage.UntypedStorage")
    assert [serialization.storage_item_size(name) for name in names] == [8, 2, 1]


def test_the_zip_reader_rejects_a_cut_archive():
    torch.save(torch.ones(2), stream := io.BytesIO())
    serialization.open_with_torchs_zip_reader(stream)
    with pytest.raises(RuntimeError):
        serialization.open_with_torchs_zip_reader(io.BytesIO(stream.getvalue()[:200]))


def test_whether_a_load_can_skip_the_data():
    torch.save(values := torch.randn(4096), stream := io.BytesIO())
    stream.seek(0)
    refusal = contextlib.nullcontext() if serialization.LOAD_SKIPS_DATA else pytest.raises(RuntimeError)
    with refusal, torch.serialization.skip_data():
        assert not torch.equal(torch.load(stream), values)


def test_layer_versions():
    assert serialization.layer_versions(nn.BatchNorm1d(2).state_dict()) == {"": {"version": 2}}


def test_weight_norm_is_the_layers_own():
    layer = nn.utils.parametrizations.weight_norm(nn.Conv1d(3, 4, 5))
    parts = layer.parametrizations.weight
    assert torch.equal(serialization.weight_norm(parts.original0, parts.original1, 0), layer.weight)
