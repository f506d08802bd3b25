import dataclasses
import os
import shutil
import threading
import types
import weakref
from pathlib import Path

import pytest

from lightning_devguard.save import retention
from lightning_devguard.save.folder import Folder, open_folder
from tests.save.savers import Gate, epochs, fit, listing, make_saver, manifest, of_kind


def save_for_checking(saver, epoch):
    return saver.save({}, manifest(epoch), lambda file: file.write(b"samples of epoch %d" % epoch)).result()


@pytest.mark.parametrize(("keep_last", "kept"), [(1, [3]), (2, [2, 3]), (-1, [0, 1, 2, 3])])
def test_keep_last(keep_last, kept):
    fit(keep_last=keep_last, max_epochs=4)
    assert epochs(listing()) == kept


def test_a_file_waits_for_its_check_and_goes_with_its_sidecar():
    saver, _ = make_saver(keep_last=1)
    paths = [save_for_checking(saver, epoch) for epoch in range(3)]
    assert saver.files == paths
    assert Path(f"{paths[1]}.parity").read_text() == "samples of epoch 1"
    saver.finish()
    for path in paths:
        saver.release(path, passed=False)
    saver.close()
    assert listing() == ["epoch=2-step=12.ckpt", "epoch=2-step=12.ckpt.parity"]


def test_a_dead_disk_blocks_neither_a_release_nor_the_exit(monkeypatch):
    saver, _ = make_saver(keep_last=1)
    old, new = save_for_checking(saver, 0), save_for_checking(saver, 1)
    identity, callers, revived = Folder.identity, [], threading.Event()

    def stuck(folder, name):
        callers.append(threading.current_thread())
        assert revived.wait(60)
        return identity(folder, name)

    monkeypatch.setattr(Folder, "identity", stuck)
    monkeypatch.setattr(retention, "_PRUNE_WAIT_S", 0.5)
    saver.release(old, passed=False)
    assert saver.files == [new]
    saver.close()
    assert os.path.exists(old)
    revived.set()
    (pruner,) = callers
    assert pruner.daemon
    pruner.join()
    assert epochs(listing()) == [1, 1]


def test_the_sidecar_follows_the_checkpoint_on_the_writer_thread_and_is_then_let_go(monkeypatch):
    def sidecar(file):
        seen.extend([threading.current_thread().name, os.path.exists("out/epoch=0-step=4.ckpt")])

    gate, (saver, _), seen, alive = Gate(monkeypatch), make_saver(), [], weakref.ref(sidecar)
    future = saver.save({}, manifest(), sidecar)
    future.add_done_callback(lambda _: seen.append(alive()))
    del sidecar
    gate.opened.set()
    saver.finish()
    assert seen == ["devguard-writer", True, None]


def test_the_newest_file_that_passed_outlives_held_and_failed_ones():
    saver, _ = make_saver(keep_last=1)
    saver.release(save_for_checking(saver, 0), passed=True)
    second, third = save_for_checking(saver, 1), save_for_checking(saver, 2)
    saver.release(third, passed=False)
    saver.release(save_for_checking(saver, 3), passed=False)
    assert epochs(saver.files) == [0, 1, 3]
    saver.release(second, passed=True)
    assert epochs(saver.files) == [1, 3]


def test_a_name_that_another_run_has_taken_since_is_left_alone():
    (ours, _), (theirs, _) = make_saver(keep_last=1), make_saver()
    path = ours.save({}, manifest(0)).result()
    os.rename(path, "best.ckpt")
    assert theirs.save({"other": "run"}, manifest(0)).result() == path
    ours.save({}, manifest(1)).result()
    assert os.path.exists(path)
    assert epochs(ours.files) == [1]


def test_a_file_that_cannot_be_deleted_is_tried_again(monkeypatch):
    def refuse(path):
        raise PermissionError(13, "Permission denied")

    saver, log = make_saver(keep_last=1)
    saver.save({}, manifest(0)).result()
    with monkeypatch.context() as patch:
        patch.setattr(os, "remove", refuse)
        saver.save({}, manifest(1)).result()
    assert "epoch=0-step=4.ckpt could not be deleted" in str(*of_kind(log, "prune-failed"))
    assert epochs(saver.files) == [0, 1]
    saver.save({}, manifest(2)).result()
    assert epochs(listing()) == [2]


def test_a_sidecar_that_cannot_be_written_does_not_cost_the_checkpoint():
    saver, log = make_saver()
    assert saver.save({}, manifest(), lambda file: 1 / 0).result() in saver.files
    assert listing() == ["epoch=0-step=4.ckpt"]
    assert "The checkpoint beside it is whole" in str(*of_kind(log, "companion-not-saved"))


def save_as_best(saver, epoch):
    pointer = {"monitor": "loss", "mode": "min", "score": -float(epoch), "epoch": epoch, "step": 0, "created_ns": epoch}
    return saver.save({}, dataclasses.replace(manifest(epoch), best=pointer), lambda file: None).result()


def test_a_best_file_that_fails_does_not_cost_the_best_that_passed():
    saver, _ = make_saver(keep_last=1)
    saver.release(save_as_best(saver, 0), passed=True)
    saver.release(save_as_best(saver, 1), passed=False)
    for epoch in (2, 3):
        saver.release(save_for_checking(saver, epoch), passed=True)
    assert epochs(saver.files) == [0, 1, 3]
    assert [file.epoch for file in saver.best_files] == [1, 0]
    saver.release(save_as_best(saver, 4), passed=True)
    assert epochs(saver.files) == [4]


@pytest.mark.parametrize(
    ("files_that_fit", "kept"), [(100, range(8)), (13.5, [0, 6, 7]), (14.5, [0, 5, 6, 7]), (5, [0, 6, 7])]
)
def test_waiting_files_leave_room_on_the_disk(monkeypatch, files_that_fit, kept):
    def disk_usage(path):
        used = sum(file.stat().st_size for file in Path(path).iterdir())
        return types.SimpleNamespace(total=files_that_fit * size, free=files_that_fit * size - used)

    saver, log = make_saver(keep_last=2)
    save_as_best(saver, 0)
    size = 10**6
    os.truncate(f"{saver.files[0]}.parity", size)
    monkeypatch.setattr(shutil, "disk_usage", disk_usage)
    for epoch in range(1, 8):
        saver.save({}, manifest(epoch), lambda file: file.write(bytes(size))).result()
    assert epochs(saver.files) == list(kept)
    assert len(listing()) == 2 * len(kept)
    assert bool(of_kind(log, "disk-nearly-full")) == (len(kept) < 8)


@pytest.mark.parametrize("suffix", [".json", ".parity"])
@pytest.mark.parametrize("written", ["before", "in between", "over the guard's"])
def test_a_users_file_with_a_companions_name_is_never_lost(suffix, written):
    def write_if(moment):
        if moment == written:
            theirs.write_text("the user's notes")

    theirs = Path(f"out/epoch=0-step=4.ckpt{suffix}")
    theirs.parent.mkdir()
    saver, _ = make_saver(keep_last=1)
    write_if("before")
    path = saver.save({}, manifest(0)).result()
    write_if("in between")
    stored = open_folder("out").write_own(os.path.basename(path) + suffix, lambda file: file.write(b"ours"))
    write_if("over the guard's")
    saver.save({}, manifest(1)).result()
    assert stored == (written != "in between")
    assert listing() == [theirs.name, "epoch=1-step=8.ckpt"]
    assert theirs.read_text() == "the user's notes"
