"""Folders that are not a POSIX disk, against stand-ins that refuse what the real ones refuse."""

import errno
import gc
import ntpath
import os
import types
from pathlib import Path
from typing import ClassVar

import fsspec
import pytest
import torch
from fsspec.implementations.local import LocalFileSystem
from fsspec.spec import AbstractBufferedFile

from lightning_devguard import latest_checkpoint
from lightning_devguard.save import folder as folder_module
from lightning_devguard.save.folder import open_folder
from tests.save.savers import fit, listing, of_kind
from tests.toys import problems


@pytest.fixture(params=[errno.ENOSYS, errno.EPERM])
def _mounted_bucket(request, monkeypatch):
    """Like Mountpoint for S3: nothing can be renamed, and no existing file can be opened for writing."""
    open_file = LocalFileSystem._open

    def rename(*args):
        raise OSError(request.param, os.strerror(request.param))

    def open_once(self, path, mode="rb", *args, **kwargs):
        if "r" not in mode and os.path.exists(path):
            raise OSError(errno.EPERM, os.strerror(errno.EPERM))
        return open_file(self, path, mode, *args, **kwargs)

    monkeypatch.setattr(os, "replace", rename)
    monkeypatch.setattr(os, "rename", rename)
    monkeypatch.setattr(LocalFileSystem, "_open", open_once)


@pytest.mark.usefixtures("_mounted_bucket")
def test_a_mount_without_rename_gets_its_files_and_a_note():
    guard = fit(max_epochs=3)
    assert listing() == ["epoch=1-step=8.ckpt", "epoch=2-step=12.ckpt"]
    assert torch.load(latest_checkpoint("out"))["global_step"] == 12
    assert "cannot rename files" in str(*of_kind(guard, "no-rename"))
    assert not problems(guard.findings)
    for content in (b"old", b"new"):
        open_folder("out").write("report", lambda file: file.write(content))  # noqa: B023
    assert Path("out/report").read_bytes() == b"new"


@pytest.mark.usefixtures("_mounted_bucket")
def test_a_copy_that_fails_leaves_no_part_of_a_file(monkeypatch):
    def fill_up(source, target, length):
        target.write(b"part")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(folder_module.shutil, "copyfileobj", fill_up)
    with pytest.raises(OSError, match="No space"):
        open_folder("out").add("epoch=0", lambda file: file.write(b"whole"))
    assert listing() == []


class Upload(AbstractBufferedFile):
    def _upload_chunk(self, final=False):
        if final:
            self.fs.blobs[self.path] = self.buffer.getvalue()
        return final


class Azure(fsspec.AbstractFileSystem):
    """An upload appears when it is closed. A copy is only begun, so a move deletes its source too early."""

    protocol = "abfs"
    blobs: ClassVar[dict[str, bytes]] = {}

    def ls(self, path, detail=True, **kwargs):
        names = [name for name in self.blobs if path in (name, name.rpartition("/")[0])]
        return [{"name": name, "size": len(self.blobs[name]), "type": "file"} for name in names] if detail else names

    def _open(self, path, mode="rb", **kwargs):
        return Upload(self, path, mode)

    def cp_file(self, source, target, **kwargs):
        self.blobs[target] = b""

    def rm_file(self, path):
        self.blobs.pop(path, None)


@pytest.fixture
def blobs(monkeypatch):
    monkeypatch.setattr(folder_module, "url_to_fs", lambda url, **_: (Azure(), url.removeprefix("abfs://")))
    monkeypatch.setattr(Azure, "blobs", {})
    return Azure.blobs


def test_an_object_store_is_never_asked_to_move_a_file(blobs):
    folder = open_folder("abfs://container/run")
    folder.probe()
    first, second = (folder.add("epoch=0", lambda file: file.write(b"whole")) for _ in range(2))
    assert blobs == {f"container/run/{first}": b"whole", f"container/run/{second}": b"whole"}
    assert first != second


def test_an_upload_that_fails_is_never_published(blobs):
    def fail(file):
        file.write(b"part")
        raise ConnectionError

    folder = open_folder("abfs://container/run")
    folder.write("report", lambda file: file.write(b"old"))
    with pytest.raises(ConnectionError):
        folder.add("epoch=0", fail)
    with pytest.raises(ConnectionError):
        folder.write("report", fail)
    gc.collect()
    assert blobs == {"container/run/report": b"old"}


def test_an_upload_that_shows_at_once_is_removed_when_it_fails(blobs):
    """As in a zonal bucket of Google's, where nothing can be discarded."""

    def fail(file):
        blobs[file.path] = b"part"
        raise ConnectionError

    with pytest.raises(ConnectionError):
        open_folder("abfs://container/run").add("epoch=0", fail)
    assert blobs == {}


def test_the_other_versions_of_a_windows_folder_are_found(monkeypatch):
    folders = {r"C:\logs\net": ["version_0", "version_1"]}
    monkeypatch.setattr(folder_module, "os", types.SimpleNamespace(path=ntpath, listdir=folders.__getitem__))
    monkeypatch.setattr(folder_module, "url_to_fs", lambda path, **_: (LocalFileSystem(), path.replace("\\", "/")))
    versions = open_folder(r"C:\logs\net\version_1\portable").of_every_version()
    assert [folder.path("a.ckpt") for folder in versions] == [rf"C:\logs\net\version_{n}\portable\a.ckpt" for n in "01"]
