import os
from pathlib import Path

import pytest

from tests.checkpoint.saving.savers import epochs, fit, listing, make_saver, manifest, of_kind


def save_for_checking(saver, epoch):
    companion = Path("samples")
    companion.write_text(f"samples of epoch {epoch}")
    return saver.save({}, manifest(epoch), companion).result()


@pytest.mark.parametrize(("keep_last", "kept"), [(1, [3]), (2, [2, 3]), (-1, [0, 1, 2, 3])])
def test_keep_last(keep_last, kept):
    fit(keep_last=keep_last, max_epochs=4)
    assert epochs(listing()) == kept


def test_a_file_waits_for_its_check_and_goes_with_its_companion():
    saver, _ = make_saver(keep_last=1)
    paths = [save_for_checking(saver, epoch) for epoch in range(3)]
    assert saver.files == paths
    assert Path(f"{paths[1]}.parity").read_text() == "samples of epoch 1"
    saver.finish()
    for path in paths:
        saver.release(path, passed=False)
    assert listing() == ["epoch=2-step=12.ckpt", "epoch=2-step=12.ckpt.parity"]
    assert Path("samples").exists()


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


def test_a_companion_that_cannot_be_copied_does_not_cost_the_checkpoint():
    saver, log = make_saver()
    assert saver.save({}, manifest(), Path("missing")).result() in saver.files
    assert "The checkpoint beside it is whole" in str(*of_kind(log, "companion-not-saved"))
