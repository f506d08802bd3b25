"""A check changes nothing outside its scratch folder, its steps send nothing, and neither makes a model fail."""

import ctypes
import glob
import multiprocessing
import os
import select
import shutil
import socket
import sqlite3
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from lightning_devguard import DeviceGuard
from lightning_devguard.parity import server_process
from lightning_devguard.parity.replay import blame, kernel
from lightning_devguard.parity.worker_process import Worker
from tests.toys import Classifier, X, loader, make_trainer, problems

needs_landlock = pytest.mark.skipif(not kernel.landlock_version(), reason="needs Landlock")
LIBC = ctypes.CDLL(None) if os.name == "posix" else None


def check(*, constructor=None, step=None, faulty=False):
    """The report on a model that calls these functions in the check, and not in training."""

    def call(function):
        if function and "LIGHTNING_DEVGUARD_REPLAY" in os.environ:
            function()

    class Net(Classifier):
        def __init__(self):
            super().__init__()
            self.scale = torch.rand(16) if faulty else 1.0
            call(constructor)

        def forward(self, x):
            return self.head(x * self.scale)

        def validation_step(self, batch, batch_idx):
            call(step)
            super().validation_step(batch, batch_idx)

    guard = DeviceGuard(tempfile.mkdtemp(dir="."))
    make_trainer(guard).fit(Net(), loader(), loader(batch_size=128))
    return guard.reports[0]


@pytest.fixture
def mine(tmp_path, monkeypatch):
    """A folder of the user's, which must be as it was after the test. Being a library's cache does not exempt it."""
    folder = tmp_path / "mine"
    (folder / "sub").mkdir(parents=True)
    (folder / "a.txt").write_text("mine")
    np.arange(8, dtype="u1").tofile(folder / "table")
    monkeypatch.setenv("HF_HOME", str(folder))

    def state():
        paths = [folder, *folder.rglob("*")]
        return {one: (one.is_file() and one.read_bytes(), one.stat().st_mode, one.stat().st_mtime_ns) for one in paths}

    before = state()
    yield folder
    assert state() == before


def plain_python_writes(mine):
    with open(mine / "a.txt", "a") as file:
        file.write("!")
    assert (mine / "a.txt").read_text().startswith("mine!")
    table = np.memmap(mine / "table")
    table[0] = table[7]
    assert table[0] == 7
    (mine / "new" / "deep").mkdir(parents=True, exist_ok=True)
    descriptor, draft = tempfile.mkstemp(dir=mine)
    os.write(descriptor, b"final")
    os.close(descriptor)
    os.replace(draft, mine / "new" / "deep" / "final")
    assert (mine / "new" / "deep" / "final").read_text() == "final"
    shutil.copy2(mine / "a.txt", mine / "copy.txt")
    assert (mine / "copy.txt").exists()
    assert os.listdir(mine / "new" / "deep") == ["final"]
    np.savetxt(mine / "a.txt", [5])
    assert np.loadtxt(mine / "a.txt") == 5
    np.lib.format.open_memmap(mine / "new.npy", "w+", shape=(9000,))[:] = 2
    assert np.load(mine / "new.npy")[-1] == 2
    (mine / "sub" / "once").touch(exist_ok=False)
    torch.save(3, mine / "three.pt")
    assert torch.load(mine / "three.pt") == 3
    with ThreadPoolExecutor(1) as thread:
        thread.submit((mine / "from a thread").write_text, "").result()
    (mine / "link").symlink_to(mine / "a.txt")
    (mine / "table").rename(mine / "moved")
    (mine / "a.txt").chmod(0o600)
    (mine / "a.txt").unlink()
    shutil.rmtree(mine)
    os.makedirs(mine)
    with multiprocessing.Lock():
        torch.ones(1).share_memory_()


def test_plain_python_writes_are_dropped_quietly(mine):
    report = check(constructor=lambda: plain_python_writes(mine), step=lambda: plain_python_writes(mine))
    assert (report.verdict, problems(report.findings)) == ("pass", []), report


def test_a_fault_is_still_named_beside_dropped_writes(mine):
    report = check(constructor=lambda: plain_python_writes(mine), faulty=True)
    assert (report.verdict, problems(report.findings)[0].path) == ("fail", "scale"), report


def test_a_step_may_use_a_loader_with_workers():
    report = check(step=lambda: list(loader(num_workers=1)))
    assert (report.verdict, problems(report.findings)) == ("pass", []), report


@needs_landlock
def test_a_step_finds_the_projects_files_by_relative_paths(mine):
    save_file({"x": X}, "cache")

    def read():
        assert Path.cwd() == mine.parent
        assert glob.glob("mine/*.txt") == ["mine/a.txt"]
        assert load_file("cache")["x"].equal(X)

    report = check(step=read)
    assert (report.verdict, problems(report.findings)) == ("pass", []), report


def test_a_step_that_writes_natively_to_a_relative_path_is_still_judged(mine):
    def write():
        os.makedirs("mine", exist_ok=True)
        save_file({"x": X}, "mine/a.txt")
        assert os.listdir("mine/sub") == []

    report = check(step=write, faulty=True)
    assert (report.verdict, problems(report.findings)[0].path) == ("fail", "scale"), report


def unchecked_writes(mine):
    os.system(f"cd {mine}; chmod 600 a.txt; touch a.txt b; echo x > a.txt; mv table t; ln -s a.txt l; rm -rf {mine}")
    LIBC.truncate(bytes(mine / "a.txt"), ctypes.c_long(0))
    LIBC.rmdir(bytes(mine / "sub"))


@needs_landlock
def test_the_kernel_stops_a_shell_and_native_code(mine):
    report = check(constructor=lambda: unchecked_writes(mine), step=lambda: unchecked_writes(mine))
    assert (report.verdict, problems(report.findings)) == ("pass", []), report


def assert_empty_after_removal(mine):
    shutil.rmtree(mine / "sub")
    assert not (mine / "sub").exists()


def read_what_a_program_wrote(mine):
    os.system(f"echo 1 > {mine}/a.txt 2> /dev/null")
    int((mine / "a.txt").read_text())


NEEDS_ITS_WRITE = {
    "safetensors": lambda mine: save_file({"x": X}, mine / "a.txt"),
    "sqlite": lambda mine: sqlite3.connect(mine / "log.db").execute("create table runs (id)"),
    "program": lambda mine: subprocess.run(["rm", mine / "a.txt"], check=True, capture_output=True),
    "program, unchecked": read_what_a_program_wrote,
    "removal": assert_empty_after_removal,
}


@needs_landlock
@pytest.mark.parametrize("name", NEEDS_ITS_WRITE)
def test_a_constructor_that_needs_its_write_is_unverified(name, mine):
    report = check(constructor=lambda: NEEDS_ITS_WRITE[name](mine))
    assert (report.verdict, problems(report.findings)) == ("unverified", [])
    assert "change files" in str(report)
    assert "LIGHTNING_DEVGUARD_REPLAY" in str(report)


@needs_landlock
def test_a_difference_after_a_refusal_is_quoted_but_does_not_fail(mine):
    report = check(constructor=lambda: os.system(f"rm {mine}/a.txt; true"), faulty=True)
    assert (report.verdict, problems(report.findings)[0].path) == ("unverified", "scale"), report


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("CUDA error: operation not permitted"),
        KeyError("RANKER_PATH"),
        FileNotFoundError(2, "No such file"),
    ],
)
def test_other_errors_are_not_blamed_on_the_confinement(error):
    assert blame.restriction_behind(error, dropped=[]) is None


@pytest.mark.skipif(not hasattr(torch.jit, "save"), reason="this torch has no TorchScript")
@pytest.mark.parametrize("runtime", ["torch", "unknown"])
def test_an_export_at_an_absolute_path_is_never_judged_by_the_old_file(runtime, mine):
    def load(path):
        model = Classifier.load_from_checkpoint(path).eval()
        torch.jit.save(traced := torch.jit.trace(model.head, X), mine / "a.txt")
        return torch.jit.load(mine / "a.txt") if runtime == "torch" else traced

    make_trainer(guard := DeviceGuard(load_fn=load)).fit(Classifier(), loader(), loader())
    assert guard.reports[0].verdict == ("pass" if runtime == "torch" else "unverified"), guard.reports[0]


@pytest.fixture
def udp():
    """The address of a local socket, which must have received nothing after the test."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as server:
        server.bind(("127.0.0.1", 0))
        yield server.getsockname()
        assert not select.select([server], [], [], 0)[0]


def send_datagrams(address):
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as out:
        assert out.sendto(b"batches:1|c", address) == 11
        out.connect(address)
        out.sendall(b"batches:1|c")


def send_natively(address):
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as out:
        with pytest.raises(PermissionError):
            socket.SocketType.sendto(out, b"x", address)
        with pytest.raises(PermissionError):
            socket.SocketType.connect(out, address)


@pytest.mark.parametrize("send", [send_datagrams, pytest.param(send_natively, marks=needs_landlock)])
def test_a_steps_datagrams_are_dropped(send, udp):
    report = check(step=lambda: send(udp))
    assert (report.verdict, problems(report.findings)) == ("pass", []), report


@pytest.mark.skipif(os.name != "posix", reason="writes to a descriptor")
def test_a_constructor_may_connect_but_a_step_cannot_use_the_connection():
    opened = []
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = server.getsockname()
        report = check(
            constructor=lambda: opened.append(socket.create_connection(address)),
            step=lambda: os.write(opened[-1].fileno(), b"step"),
            faulty=True,  # its diagnosis builds the model again, after the first steps
        )
        assert report.verdict == "fail", report
        received = []
        while select.select([server], [], [], 0)[0]:
            with server.accept()[0] as connection:
                received.append(connection.recv(99))
    assert len(received) > 1
    assert set(received) == {b""}


def test_a_step_that_needs_an_answer_is_unverified():
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = server.getsockname()
        report = check(step=lambda: socket.create_connection(address))
        assert not select.select([server], [], [], 0)[0]
    assert report.verdict == "unverified"
    assert "use the network in a step" in str(report)


def test_a_port_that_training_holds_is_no_fault_of_the_file():
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = server.getsockname()
        report = check(constructor=lambda: socket.create_server(address))
    assert (report.verdict, problems(report.findings)) == ("unverified", [])
    assert "a port or a lock that training holds" in str(report)


def test_only_a_launchers_own_variables_are_withheld(monkeypatch):
    for name in ("RANKER_PATH", "SLURM_TMPDIR", "MASTER_KEY", "MASTER_PORT"):
        monkeypatch.setenv(name, "1")
    report = check(constructor=lambda: [os.environ[name] for name in ("RANKER_PATH", "SLURM_TMPDIR", "MASTER_KEY")])
    assert (report.verdict, problems(report.findings)) == ("pass", [])
    report = check(constructor=lambda: os.environ["MASTER_PORT"])
    assert report.verdict == "unverified"
    assert "environment variable MASTER_PORT" in str(report)


@pytest.fixture(scope="module")
def server_without_landlock():
    """It descends from a thread that may use neither Landlock nor seccomp, as in a strict container."""
    server = server_process.Server()

    def start():
        calls = {"landlock_create_ruleset": (444, 444), "prctl": (157, 167)}
        kernel._filter(kernel._answering(calls, kernel._REFUSE))
        assert not kernel.landlock_version()
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(server_process._SERVERS, os.getpid(), server)
            return Worker()

    with ThreadPoolExecutor(1) as thread:
        caller = thread.submit(start).result()
    yield server
    caller.stop()
    server.stop()


class TestWithoutLandlock:
    @pytest.fixture(autouse=True)
    def _use_that_server(self, server_without_landlock, monkeypatch):
        monkeypatch.setitem(server_process._SERVERS, os.getpid(), server_without_landlock)

    def test_python_writes_and_datagrams_are_dropped(self, mine, udp):
        report = check(constructor=lambda: plain_python_writes(mine), step=lambda: send_datagrams(udp))
        assert (report.verdict, problems(report.findings)) == ("pass", []), report

    @pytest.mark.parametrize("name", ["program", "program, unchecked", "sqlite"])
    def test_what_cannot_be_confined_is_refused(self, name, mine):
        report = check(constructor=lambda: NEEDS_ITS_WRITE[name](mine))
        assert report.verdict == "unverified"
        assert "the check is not allowed to" in str(report)

    def test_native_code_escapes_as_the_manual_says(self):
        path = Path("escaped").absolute()
        check(step=lambda: save_file({"x": X}, path))
        assert path.exists()
