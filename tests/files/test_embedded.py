from pathlib import Path

import pytest
import safetensors.torch
import torch

from lightning_devguard.files import embedded
from lightning_devguard.files.embedded import INPUTS, REPORT, embedded_text
from lightning_devguard.files.integrity import require_intact
from lightning_devguard.files.manifest import CheckpointError

TEXT = '{"verdict": "größer"}'.encode()
SAVERS = {"file.pt": embedded.save_archive, "file.safetensors": embedded.save_safetensors}


def write(path):
    tensors = {"w": torch.randn(40, 3).bfloat16(), "count": torch.tensor(3), "none": torch.ones(0, 2)}
    with open(path, "wb") as file:
        SAVERS[path](tensors, {REPORT: TEXT}, file)
    return tensors


@pytest.mark.parametrize("path", SAVERS)
def test_a_text_comes_back_and_plain_loaders_do_not_see_it(path):
    tensors = write(path)
    assert embedded_text(path, REPORT) == TEXT
    assert embedded_text(path, INPUTS) is None
    require_intact(path)
    loaded = torch.load(path, mmap=True) if path.endswith(".pt") else safetensors.torch.load_file(path)
    torch.testing.assert_close(loaded, tensors, rtol=0, atol=0)


def test_a_text_does_not_follow_edited_weights():
    write("file.pt")
    torch.save(torch.load("file.pt"), "again.pt")
    assert embedded_text("again.pt", REPORT) is None

    tensors = write("file.safetensors")
    with safetensors.safe_open("file.safetensors", "pt") as file:
        metadata = file.metadata()
    safetensors.torch.save_file(tensors | {"w": tensors["w"] * 2}, "merged.safetensors", metadata)
    with pytest.raises(CheckpointError, match="belongs to other weights"):
        embedded_text("merged.safetensors", REPORT)


@pytest.mark.parametrize("path", SAVERS)
def test_an_oversized_text_is_refused(path, monkeypatch):
    write(path)
    monkeypatch.setattr(embedded, "MAX_TEXT_BYTES", 5)
    with pytest.raises(CheckpointError, match="more than 5 bytes"):
        embedded_text(path, REPORT)


def test_a_changed_record_is_refused():
    write("file.pt")
    Path("file.pt").write_bytes(Path("file.pt").read_bytes().replace(b"verdict", b"verdigt"))
    with pytest.raises(CheckpointError, match="CRC"):
        embedded_text("file.pt", REPORT)
