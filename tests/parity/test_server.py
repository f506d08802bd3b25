"""One server serves every fit of a process. Each check is a new process, which is stopped at its limits."""

import importlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

from lightning_devguard import DeviceGuard
from lightning_devguard.findings import Finding
from lightning_devguard.parity import environment, server_process, worker_process
from lightning_devguard.parity.protocol import CheckRequest, CheckResult
from lightning_devguard.parity.record.libraries import libraries_in_use
from lightning_devguard.parity.reloader import Reloader
from lightning_devguard.parity.replay.loading import ModelLoader
from lightning_devguard.parity.replay.sandbox import Sandbox
from lightning_devguard.parity.worker_process import Worker, WorkerError
from lightning_devguard.tools.verify import verify_file
from tests.end_to_end.processes import is_gone, wait_until
from tests.toys import Classifier, loader, make_trainer

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks its checks")
MODULE = """
from tests.toys import Classifier
{header}

class Net(Classifier):
    def forward(self, x):
        return self.head(x) * {gain}
"""


def fit(model=None, **options):
    make_trainer(guard := DeviceGuard(**options)).fit(model or Classifier(), loader(), loader())
    return guard.reports[-1]


def seen_by_a_check(look):
    """The number that `look` returns in a check, which reports it in an error."""

    def load(path):
        raise ValueError(f"<{look()}>")

    return int(str(fit(load_fn=load)).partition("<")[2].partition(">")[0])


def define(monkeypatch, folder, name, gain, header=""):
    Path(folder).mkdir(exist_ok=True)
    Path(folder, f"{name}.py").write_text(MODULE.format(gain=gain, header=header))
    monkeypatch.syspath_prepend(Path(folder).absolute())
    monkeypatch.delitem(sys.modules, name, raising=False)
    return importlib.import_module(name).Net()


@on_linux
def test_fits_share_one_server_and_no_state():
    def leave_a_trace():
        assert not hasattr(torch, "trace_of_a_check")
        torch.trace_of_a_check = True
        return os.getppid()

    server = seen_by_a_check(leave_a_trace)
    assert seen_by_a_check(leave_a_trace) == server
    assert psutil.Process(server).ppid() == os.getpid()
    assert not psutil.Process(server).children()


@on_linux
def test_a_daemon_that_a_check_starts_ends_with_it():
    def start_daemon():
        return subprocess.check_output("setsid sleep 600 > /dev/null & echo $!", shell=True, text=True)

    assert not psutil.pid_exists(seen_by_a_check(start_daemon))


def test_the_next_fit_sees_an_edited_module_and_a_changed_environment(monkeypatch):
    header = "import os"
    for gain, variable in (("1", "1"), ("float(os.environ['GAIN'])", "2"), ("float(os.environ['GAIN'])", "3")):
        monkeypatch.setenv("GAIN", variable)
        assert fit(define(monkeypatch, "project", "edited_model", gain, header)).verdict == "pass"


def test_an_edit_during_a_fit_does_not_reach_its_checks(monkeypatch):
    def edit(trainer, model):
        Path("project/running_model.py").write_text(MODULE.format(gain="200", header=""))

    model = define(monkeypatch, "project", "running_model", "1")
    make_trainer(LambdaCallback(on_validation_end=edit), guard := DeviceGuard(), num_sanity_val_steps=0).fit(
        model, loader(), loader()
    )
    assert guard.reports[0].verdict == "pass"
    assert verify_file(guard.reports[0].checkpoint).verdict == "fail"


def test_a_fit_that_is_stopped_cancels_its_check_and_keeps_the_server():
    class Stops(Classifier):
        def on_train_epoch_start(self):
            if self.current_epoch:
                wait_until(psutil.Process(server).children)
                raise KeyError("pruned")

    server = seen_by_a_check(os.getppid)
    guard = DeviceGuard(load_fn=lambda path: time.sleep(600))
    with pytest.raises(KeyError, match="pruned"):
        make_trainer(guard, max_epochs=2).fit(Stops(), loader(), loader())
    assert seen_by_a_check(os.getppid) == server


@on_linux
def test_a_library_is_imported_ahead_replaced_when_it_changes_and_never_forked_with_its_thread(monkeypatch):
    monkeypatch.setitem(server_process._SERVERS, os.getpid(), own := server_process.Server())
    try:
        define(monkeypatch, "site-packages", "a_library", "1", "import os; IMPORTER = os.getpid()")
        library = sys.modules["a_library"]
        first = seen_by_a_check(lambda: library.IMPORTER)
        assert psutil.Process(first).ppid() == os.getpid()

        pool = "import concurrent.futures; POOL = concurrent.futures.ThreadPoolExecutor(1); POOL.submit(int).result()"
        model = define(monkeypatch, "site-packages", "a_library", "POOL.submit(float, 2).result(5)", pool)
        assert fit(model).verdict == "pass"
        assert not psutil.pid_exists(first)

        # A scheduler's signal makes it leave as soon as it is idle, in place of five minutes later.
        server = psutil.Process(own._running._process.pid)
        family = [server, *server.children(recursive=True)]
        server.send_signal(signal.SIGTERM)
        wait_until(lambda: all(map(is_gone, family)), 60)
        assert not own._folder.exists()
        assert own.new_caller().is_dir()
    finally:
        own.stop()


def test_the_libraries_that_a_models_module_imports_are_found(monkeypatch):
    model = define(monkeypatch, "project", "importing_model", "1", "import psutil, json")
    libraries = libraries_in_use([type(model)], [])
    assert "psutil" in libraries
    assert not {"json", "importing_model", "tests.toys"} & set(libraries)


def test_a_check_that_outgrows_its_memory_is_stopped_and_does_not_fail(monkeypatch):
    def load(path):
        kept = [torch.ones(1 << 22) for _ in range(25)]  # 400 MB
        time.sleep(600)
        return kept

    monkeypatch.setattr(worker_process, "available_bytes", lambda: 100 << 20)
    report = fit(load_fn=load)
    assert (report.verdict, report.findings[0].path) == ("unverified", "memory")


def run_reloader(monkeypatch, endings, files):
    """The depth and the timeout of each check when they end in these ways, and each file's findings."""
    asked = []

    def ask(worker, request, timeout_s):
        asked.append((request.budget.depth, timeout_s))
        if (ending := endings.pop(0)) != "done":
            raise WorkerError(ending, Finding("warning", "unverified", ending, ""))
        return CheckResult()

    monkeypatch.setattr(Worker, "ask", ask)
    reloader = Reloader(None, 600)
    results = [reloader.check(CheckRequest("file", "sidecar")) for _ in range(files)]
    reloader.stop()
    return asked, [[finding.path for finding in result.findings] for result in results]


def test_each_timeout_makes_later_checks_cheaper_and_shorter_until_none_is_tried(monkeypatch):
    asked, found = run_reloader(monkeypatch, ["timeout", "done", "timeout", "timeout"], files=5)
    assert asked == [("batches", 600), ("rows", 150), ("rows", 150), ("state", 37.5)]
    assert found == [["timeout"], [], ["timeout_s"], ["timeout_s"], ["timeout_s"]]


def test_a_lack_of_memory_is_met_with_a_cheaper_check_and_a_crash_is_not(monkeypatch):
    asked, found = run_reloader(monkeypatch, ["crash", "memory", "done", "done"], files=3)
    assert [depth for depth, _ in asked] == ["batches", "batches", "rows", "rows"]
    assert found == [["crash"], [], []]


@on_linux
@pytest.mark.parametrize(("allowed", "threads"), [(2, 1), (8, 2), (128, 4)])
def test_a_check_counts_only_the_cores_that_the_job_may_use(allowed, threads, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 128)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(allowed)))
    assert environment.check_threads() == threads


@on_linux
def test_no_process_maps_a_file_once_its_answer_has_come(monkeypatch):
    """Windows cannot delete a mapped file, and a file may be pruned as soon as it has its verdict."""
    ask = Worker.ask
    mapped = []

    def noting(worker, request, timeout_s):
        result = ask(worker, request, timeout_s)
        maps = [one.path for child in psutil.Process(server).children() for one in child.memory_maps()]
        mapped.append(request.checkpoint in maps)
        return result

    server = seen_by_a_check(os.getppid)
    monkeypatch.setattr(Worker, "ask", noting)
    assert fit().verdict == "pass"
    assert mapped == [False]


def test_a_checkpoint_is_copied_where_no_link_may_be_made(monkeypatch, tmp_path):
    def refuse(*arguments):
        raise OSError("A required privilege is not held by the client")

    Path("best.ckpt").write_text("weights")
    model_loader = object.__new__(ModelLoader)
    model_loader._request = CheckRequest("best.ckpt", "")
    model_loader.sandbox = object.__new__(Sandbox)
    model_loader.sandbox._scratch = tmp_path
    monkeypatch.setattr(os, "symlink", refuse)
    path = Path(model_loader._path_in_scratch())
    assert (path.name, path.read_text(), path.parent.parent) == ("best.ckpt", "weights", tmp_path)


@on_linux
def test_an_error_in_the_server_does_not_cut_its_cleaning_short(tmp_path):
    """Removing the folder makes a check that is under way raise."""
    script = """
import os, pathlib, shutil, sys, threading, time
from lightning_devguard.parity.replay import server

is_cleaning = threading.Event()
rmtree = shutil.rmtree
shutil.rmtree = lambda *args, **kwargs: (is_cleaning.set(), time.sleep(0.3), rmtree(*args, **kwargs))
server.decode_order = lambda line: (is_cleaning.wait(), 1 / 0)
server.serve(os.getppid(), pathlib.Path(sys.argv[1]))
"""
    (folder := tmp_path / "without callers").mkdir()
    ended = subprocess.run([sys.executable, "-c", script, folder], input=b"order\n", timeout=60)
    assert (ended.returncode, folder.exists()) == (0, False)
