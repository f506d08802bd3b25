"""Files that are malformed, endless or misleading get a short refusal, and odd but ordinary ones do not."""

import argparse
import io
import json
import os
import pickle
import struct
import zipfile
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from lightning_devguard import latest_checkpoint, load_model
from lightning_devguard.files import limits
from lightning_devguard.files.formats import DamageError
from lightning_devguard.files.integrity import require_intact
from lightning_devguard.files.manifest import CheckpointError
from lightning_devguard.findings import Finding, echo
from lightning_devguard.tools.cli import main
from lightning_devguard.tools.convert import convert
from lightning_devguard.tools.inspect import inspect_file
from tests.files.samples import lightning, portable, saved

ESCAPES = "\x1b[2J\x07\x9b\u202e\n  Damage    none\r"


def refusal(path, cause, error=CheckpointError):
    """Every reader refuses `path` for `cause`, in at most two lines."""
    for reader in (inspect_file, lambda p: convert(p, "out.pt"), lambda p: load_model(nn.Linear(2, 2), p)):
        with pytest.raises(error, match=cause) as caught:
            reader(path)
        assert len(str(caught.value).splitlines()) <= 2
        assert "running code" not in str(caught.value)
    assert not Path("out.pt").exists()


def rezipped(edit, content=None, path="bad.ckpt", compression=zipfile.ZIP_STORED):
    """A file with right checksums, whose records went through `edit`."""
    torch.save(portable(2) if content is None else content, stream := io.BytesIO())
    with zipfile.ZipFile(stream) as archive:
        records = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
    edit(records)
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in records.items():
            archive.writestr(f"archive/{name}", data)
    return path


def with_pickle(body):
    return rezipped(lambda records: records.update({"data.pkl": b"\x80\x02" + body + b"."}))


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda records: records.pop("data/0"), "'data/0' is missing"),
        (lambda records: records.update({"data/0": bytes(16)}), "has 16 bytes of 256"),
        (lambda records: records.update({"data/0": bytes(512)}), "has 512 bytes of 256"),
        (lambda records: records.update({"data.pkl": records["data.pkl"].replace(b"K@\x85", b"KA\x85")}), "beyond"),
        (lambda records: records.update(byteorder=b"middle"), "torch cannot load it"),
    ],
)
def test_right_checksums_do_not_vouch_for_wrong_records(edit, cause, tmp_path, capsys):
    refusal(rezipped(edit), cause, DamageError)
    older = saved(portable(1), tmp_path / "older.ckpt")
    assert latest_checkpoint(tmp_path) == older
    assert "bad.ckpt" in capsys.readouterr().err


def test_a_pre_zip_file_must_list_and_hold_each_storage():
    data = Path(saved({"weight": torch.ones(4)}, _use_new_zipfile_serialization=False)).read_bytes()
    keys_at = data.rindex(b"\x80\x02]")
    Path("bad.pt").write_bytes(data[:keys_at] + pickle.dumps([], 2) + data[-24:])
    refusal("bad.pt", "does not match its tensors", DamageError)
    Path("bad.pt").write_bytes(data[:-24] + struct.pack("<q", 3) + data[-16:])
    refusal("bad.pt", "not of the size", DamageError)


@pytest.mark.parametrize("body", [b"K\x01)R", b"]K\x01K\x02s", b"NN", b"}(", b"a", b"ctorch\nSize\nK\x01\x85R", b"}2s"])
def test_a_malformed_pickle_is_damage(body):
    refusal(with_pickle(body), "damaged", DamageError)


def doubling(levels, close):
    return b"N" + b"".join(b"q\x000" + close for _ in range(levels))


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"})" + b"\x85" * 5000 + b"K\x01s", "200 levels of nesting"),
        (b"]" * 5000 + b"a" * 4999, "200 levels of nesting"),
        (b"}" + doubling(80, b"h\x00h\x00\x86") + b"Ns", "values in one container"),
        (doubling(80, b"](h\x00h\x00e"), "values in one container"),
        (b"ca\nB\nq\x00" + b"h\x00" * 3000 + b")R" + b"\x85R" * 3000, "nested too deeply"),
    ],
    ids=["tuple", "list", "shared key", "shared list", "objects"],
)
def test_nesting_and_sharing_are_limited(body, cause):
    refusal(with_pickle(body), cause)


@pytest.mark.parametrize(
    ("limit", "cause"),
    [
        ("MAX_ENTRIES", "records"),
        ("MAX_VALUES", "pickle opcodes"),
        ("MAX_STACK", "values in a tuple"),
        ("MAX_PICKLE_BYTES", "bytes of pickle"),
        ("MAX_INDEX_BYTES", "bytes of zip index"),
    ],
)
def test_trust_lifts_a_limit_on_size_and_a_resume_has_none(limit, cause, monkeypatch):
    source = nn.Linear(2, 2)
    path = saved({"model": source.state_dict(), "history": tuple(torch.ones(1) for _ in range(150))})
    monkeypatch.setattr(limits, limit, 100)
    refusal(path, f"more than 100 {cause}")
    require_intact(path)
    assert torch.equal(load_model(nn.Linear(2, 2), path, weights_only=False).weight, source.weight)
    convert(path, "trusted.safetensors", weights_only=False)
    assert torch.equal(safetensors.torch.load_file("trusted.safetensors")["weight"], source.weight)


def test_padding_is_refused(monkeypatch):
    monkeypatch.setattr(limits, "MAX_UNUSED_RECORDS", 5)
    refusal(rezipped(lambda records: records.update({f"data/x{n}": b"" for n in range(6)})), "that no tensor uses")
    monkeypatch.setattr(limits, "_ALWAYS_UNPACKED", 1000)
    refusal(rezipped(lambda r: r.update(padding=bytes(10**6)), compression=zipfile.ZIP_DEFLATED), "unpack to")


def entry(shape=(1,), offsets=(0, 4), dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


@pytest.mark.parametrize(
    ("header", "cause"),
    [
        ({"w": entry(shape=[10**6, 10**6])}, "needs 4,000,000,000,000 bytes for its shape, and has 4"),
        ({"w": entry(), "v": entry()}, "does not start where"),
        ({"w": entry([0], [0, 0])}, "4 bytes that belong to no tensor"),
        ({"w": entry([2], [0, 8])}, "truncated"),
        ({"w": entry([-1, -1])}, "malformed"),
        ({"w": entry(dtype="Q32")}, "malformed"),
        ({"w": 3}, "malformed"),
        ({"w": entry(), "__metadata__": [1]}, "not text"),
        ('{"w":' + "[" * 100_000, "nested too deeply|not a JSON object"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_safetensors_header_must_fit_its_data(header, cause):
    text = (header if isinstance(header, str) else json.dumps(header)).encode()
    Path("bad.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + bytes(4))
    refusal("bad.safetensors", cause)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_only_regular_files_are_opened(tmp_path):
    older = saved(portable(1), tmp_path / "older.ckpt")
    os.mkfifo("pipe.ckpt")
    os.symlink("pipe.ckpt", "link.ckpt")
    os.symlink("absent", "dangling.ckpt")
    os.mkdir("sharded")
    os.mkfifo("sharded/.metadata")
    for path in ("pipe.ckpt", "link.ckpt", "sharded"):
        refusal(path, "is not a regular file")
    assert latest_checkpoint(".") == older
    os.mkfifo("older.ckpt.json")
    assert main(["inspect", "older.ckpt"]) == 0


def assert_plain_text(text):
    assert "\\x1b[2J\\x07\\x9b\\u202e\\n  Damage" in text
    assert all(line.isprintable() and not line.startswith("  Damage    none\\r") for line in text.split("\n"))


def test_control_characters_print_as_text(capsys):
    content = {f"model{ESCAPES}": {f"module.{ESCAPES}w": torch.ones(2)}, ESCAPES: Path("a")}
    path = saved(content)
    versioned = saved(lightning({}) | {"pytorch-lightning_version": ESCAPES}, "versioned.ckpt")
    Path(named := f"{ESCAPES}.ckpt").write_text("<html>")
    os.rename(saved(content, "x.pt"), named_whole := f"{ESCAPES}.pt")
    for command in (
        *(["inspect", each] for each in (path, versioned, named, named_whole, f"absent{ESCAPES}")),
        *(["convert", path, target] for target in ("out.pt", "out.safetensors")),
    ):
        main(command)
        assert_plain_text("".join(capsys.readouterr()))
    with pytest.raises(CheckpointError) as caught:
        load_model(nn.Linear(2, 2), path)
    assert_plain_text(str(caught.value))
    latest_checkpoint(".")
    assert_plain_text(capsys.readouterr().err)


def test_findings_keep_their_own_lines_only(capsys):
    assert str(Finding("note", "kind", "x", "a\x1b\n  at b", "c\r")) == "a\\x1b\n  at b\n  Fix: c\\r"
    echo("größe 名前\x1b\n\udcff")
    assert capsys.readouterr().err == "größe 名前\\x1b\n\\udcff\n"


def cyclic():
    root = {"children": []}
    root["children"] += [{"parent": root} for _ in range(3)]
    return root


def views():
    base = torch.arange(12.0)
    return [base[4:], base.view(3, 4).t(), base[:0], base[:1].expand(10**6), base[12:], torch.ones(0, 5), base.conj()]


ORDINARY = {
    "views": views,
    "cycle": cyclic,
    "replay buffer": lambda: [{"state": torch.ones(1), "reward": 1.0} for _ in range(1000)],
    "keys": lambda: {(1, (2, 3)): 1, 2.5: 2, None: 3, b"a": 4, frozenset([1]): 5},
    "dtypes": lambda: [torch.ones(3).to(t) for t in (torch.float8_e4m3fn, torch.complex64, torch.bool, torch.uint16)],
    "sparse and meta": lambda: [torch.eye(3).to_sparse(), torch.ones(10**6, device="meta")],
    "objects": lambda: argparse.Namespace(a=np.eye(3), b={1, 2}, c=bytearray(b"ab"), d=OrderedDict(x=range(3))),
    "shared rows": lambda: [[0] * 100] * 100,
}


@pytest.mark.parametrize("name", ORDINARY)
@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED], ids=["stored", "deflated"])
def test_an_odd_but_ordinary_file_is_not_refused(name, compression):
    source = nn.Linear(2, 2)
    path = rezipped(lambda _: None, {"model": source.state_dict(), "other": ORDINARY[name]()}, "fine.pt", compression)
    assert inspect_file(path).values == 6
    convert(path, "out.pt")
    assert torch.equal(load_model(nn.Linear(2, 2), path).weight, source.weight)
