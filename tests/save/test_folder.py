import multiprocessing
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fsspec
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.loggers.logger import DummyLogger

from lightning_devguard.save.folder import ABANDONED_AFTER_S, open_folder, temporary_name
from tests.save.savers import Gate, epochs, fit, listing, make_saver, manifest
from tests.toys import Classifier, problems


class Elsewhere(DummyLogger):
    name, version = "project", "a1b2"


@pytest.mark.parametrize(
    "make_logger",
    [lambda: False, lambda: CSVLogger("logs"), lambda: TensorBoardLogger("logs", "tb", sub_dir="sub"), Elsewhere],
    ids=["none", "csv", "tensorboard", "remote"],
)
def test_the_default_folder_lies_beside_lightnings(make_logger):
    stock = ModelCheckpoint()
    fit(None, stock, dirpath=None, logger=make_logger(), enable_checkpointing=True)
    assert listing(Path(stock.dirpath).with_name("portable")) == listing(stock.dirpath) == ["epoch=0-step=4.ckpt"]


def test_nothing_is_made_until_a_file_is_saved():
    saver, _ = make_saver(Path("runs/[a]*/é"))
    assert saver.folder == os.path.abspath("runs/[a]*/é")
    assert listing(".") == []
    for epoch in range(3):
        saver.save({}, manifest(epoch)).result()
    assert epochs(listing(saver.folder)) == [1, 2]


@pytest.mark.parametrize(
    ("dirpath", "cause"), [("file/sub", "file is not a folder"), ("file", "not a folder"), ("nosuch://a", "not known")]
)
def test_a_folder_that_cannot_be_written_fails_before_training(dirpath, cause):
    Path("file").touch()
    model = Classifier()
    with pytest.raises(OSError, match=f"cannot write checkpoints to .*{cause}.*\n  Fix: .*dirpath"):
        fit(model, dirpath=dirpath)
    assert model.global_step == 0


def test_a_second_run_and_the_users_own_files_are_left_alone():
    fit(None, ModelCheckpoint("out"), max_epochs=3, enable_checkpointing=True)
    before = {path: path.read_bytes() for path in Path("out").iterdir()}
    assert len(before) == 3
    assert "lightning_devguard" not in torch.load("out/epoch=2-step=12.ckpt")
    fit(max_epochs=4, keep_last=1)
    assert all(path.read_bytes() == content for path, content in before.items())
    assert len(listing()) == 4


@pytest.mark.parametrize("protocol", ["", "memory://"])
def test_runs_that_want_one_name_at_one_moment_each_get_their_own(protocol, tmp_path):
    location, together = f"{protocol}{tmp_path}/out", threading.Barrier(4)

    def run(number):
        folder, names = open_folder(location), []
        for epoch in range(25):
            together.wait(60)
            names.append(folder.add(f"epoch={epoch}", lambda file: file.write(bytes([number]))))
        return names

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(run, range(4)))
    fs, root = fsspec.url_to_fs(location)
    assert len(fs.ls(root)) == 100
    assert all(fs.cat_file(f"{root}/{name}") == bytes([n]) for n, names in enumerate(results) for name in names)


def kill_a_writer(folder):
    def write():
        open_folder(folder).add("epoch=9", lambda file: os.kill(os.getpid(), signal.SIGKILL))

    process = multiprocessing.get_context("fork").Process(target=write)
    process.start()
    process.join()
    (leftover,) = Path(folder).glob(".epoch=9*.tmp")
    return leftover


def test_the_next_run_clears_a_killed_runs_leftovers_but_not_a_live_runs(monkeypatch):
    Path("out").mkdir()
    Path("out/.notes.tmp").touch()
    leftover = kill_a_writer("out")
    with monkeypatch.context() as patch:
        gate, (live, _) = Gate(patch), make_saver()
        pending = live.save({}, manifest(7))
        assert gate.reached.acquire(timeout=60)
    fit()
    assert not leftover.exists()
    assert list(Path("out").glob(".epoch=7*.tmp"))
    gate.opened.set()
    pending.result()
    assert listing() == [".notes.tmp", "epoch=0-step=4.ckpt", "epoch=7-step=32.ckpt"]


def test_leftovers_in_an_earlier_version_folder_are_cleared():
    leftover = kill_a_writer("logs/lightning_logs/version_0/portable")
    fit(dirpath=None, logger=CSVLogger("logs"))
    assert not leftover.exists()


def test_another_machines_temporary_file_goes_only_once_it_is_stale(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("socket.gethostname", lambda: "another-node")
        fresh, stale = (Path(temporary_name("a.ckpt")) for _ in range(2))
    fresh.touch()
    stale.touch()
    os.utime(stale, (time.time() - ABANDONED_AFTER_S - 60,) * 2)
    open_folder(".").remove_stale_temp_files()
    assert listing(".") == [fresh.name]


@pytest.fixture
def s3(monkeypatch, tmp_path):
    """A bucket on a server of the test's own. Credentials and endpoint are explicit, so nothing else is asked."""
    from moto.server import ThreadedMotoServer  # slow to import

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "none"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "none"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    server.start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    options = {"key": "dummy", "secret": "dummy", "endpoint_url": endpoint}
    monkeypatch.setitem(fsspec.config.conf, "s3", options | {"client_kwargs": {"region_name": "eu-west-1"}})
    fs = fsspec.filesystem("s3", skip_instance_cache=True, use_listings_cache=False)
    fs.mkdir("bucket")
    yield fs
    server.stop()


def test_an_s3_url_as_dirpath(s3):
    model = Classifier()
    stock = ModelCheckpoint("s3://bucket/stock")
    guard = fit(model, stock, dirpath="s3://bucket/run/", max_epochs=3, enable_checkpointing=True)
    assert not problems(guard.findings)
    first = s3.ls("bucket/run")
    assert first == ["bucket/run/epoch=1-step=8.ckpt", "bucket/run/epoch=2-step=12.ckpt"]
    assert torch.equal(Classifier.load_from_checkpoint(f"s3://{first[1]}").head.bias, model.head.bias)

    started = []
    resumed = LambdaCallback(on_train_epoch_start=lambda trainer, _: started.append(trainer.current_epoch))
    fit(None, resumed, dirpath="s3://bucket/run", keep_last=1, max_epochs=3, ckpt_path=f"s3://{first[0]}")
    assert started == [2]
    assert len(s3.ls("bucket/run")) == 3
    assert torch.equal(Classifier.load_from_checkpoint(f"s3://{first[1]}").head.bias, model.head.bias)

    with pytest.raises(OSError, match=r"cannot write checkpoints to s3://mistyped/run: .*bucket does not exist"):
        fit(dirpath="s3://mistyped/run")
    assert listing(".") == []
