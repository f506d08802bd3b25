import os
from pathlib import Path

import fsspec
import pytest
import torch

from lightning_devguard import DeviceGuard, latest_checkpoint
from lightning_devguard.files.manifest import CheckpointError
from tests.files.samples import CreatesFile, flip, lightning, portable, saved
from tests.toys import Classifier, loader, make_trainer


def test_newest_is_by_manifest_among_portable_files_at_any_depth(tmp_path, capsys):
    newest = saved(portable(30), tmp_path / "runs[1]/a/portable/a.ckpt")
    os.utime(newest, (0, 0))
    saved(portable(20), "runs[1]/z.ckpt")
    saved(portable(40), "runs[1]/.b.ckpt.tmp")
    saved(lightning({}), "runs[1]/stock.ckpt")
    assert latest_checkpoint(Path("runs[1]")) == newest
    assert capsys.readouterr().err == ""


def test_nothing_to_resume_from():
    assert latest_checkpoint("absent") is None
    assert latest_checkpoint(".") is None


def test_refused_objects_do_not_hide_a_file_and_do_not_run(tmp_path):
    path = saved(portable(1) | {"hyper_parameters": {"x": CreatesFile(os.mkdir, "marker")}}, tmp_path / "a.ckpt")
    assert latest_checkpoint(".") == path
    assert not Path("marker").exists()


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [(flip, "CRC"), (lambda p: flip(p, 100), "damaged"), (lambda p: os.truncate(p, 500), "truncated")],
)
def test_falls_back_on_the_previous_file_and_says_so(spoil, cause, tmp_path, capsys):
    old, new = saved(portable(1), tmp_path / "old.ckpt"), saved(portable(2), tmp_path / "new.ckpt")
    spoil(new)
    assert latest_checkpoint(tmp_path) == old
    said = capsys.readouterr().err
    assert all(part in said for part in (new, cause, f"Falling back on {old}"))
    spoil(old)
    assert latest_checkpoint(tmp_path) is None
    assert "No sound portable checkpoint" in capsys.readouterr().err


def test_a_newer_format_is_not_passed_over(tmp_path):
    saved(portable(1), "old.ckpt")
    saved(portable(2, format_version=99), "new.ckpt")
    with pytest.raises(CheckpointError, match=r"new\.ckpt.*format version 99"):
        latest_checkpoint(".")
    newest = saved(portable(3), tmp_path / "newest.ckpt")
    assert latest_checkpoint(".") == newest


def test_a_url_gives_a_url(tmp_path):
    for created in (2, 1):
        with fsspec.open(f"memory://{tmp_path.name}/run/{created}.ckpt", "wb") as stream:
            torch.save(portable(created), stream)
    with fsspec.open(latest_checkpoint(f"memory://{tmp_path.name}")) as stream:
        assert torch.load(stream)["lightning_devguard"]["created_ns"] == 2


def test_a_run_resumes_from_the_epoch_before_a_damaged_file():
    make_trainer(DeviceGuard("run", parity_batches=0), max_epochs=2).fit(Classifier(), loader())
    flip(latest_checkpoint("run"))
    assert torch.load(latest_checkpoint("run"))["global_step"] == 4
    trainer = make_trainer(max_epochs=3)
    trainer.fit(Classifier(), loader(), ckpt_path=latest_checkpoint("run"))
    assert trainer.global_step == 12
