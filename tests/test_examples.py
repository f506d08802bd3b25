"""The examples and configs, run as their docstrings say."""

import itertools
import runpy
import signal
import sys
from pathlib import Path

import pytest
import torch
import yaml
from lightning.pytorch.utilities.exceptions import SIGTERMException

from tests.end_to_end.processes import ROOT, run_python

EXAMPLES, CONFIGS = ROOT / "examples", ROOT / "configs"


@pytest.fixture
def run(monkeypatch, capsys):
    """Run an example as `__main__` in this process, which saves an interpreter's start."""

    def run(name, *arguments):
        monkeypatch.syspath_prepend(EXAMPLES)
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr()

    return run


def test_first_use(run):
    out, err = run("first_use.py")
    assert "(epoch 2, step 48): pass" in out
    assert "DeviceGuard warning" not in err


def test_reload_fault(run):
    out, err = run("reload_fault.py")
    assert "Faulty: fail" in out
    assert "Mended: pass" in out
    assert 'register_buffer("mix"' in err


def test_resume_elsewhere(run, accelerator):
    out, err = run("resume_elsewhere.py")
    assert "Finished on the CPU at step 64" in out
    assert "bf16-mixed" in err
    assert "epoch 3: pass" in err


def test_the_preemptible_job_ends_as_the_unbroken_one(run, monkeypatch):
    def step_then_signal(optimizer, *args, **kwargs):
        if next(calls) in (5, 23):
            signal.raise_signal(signal.SIGTERM)
        return step(optimizer, *args, **kwargs)

    monkeypatch.setenv("PL_GLOBAL_SEED", "0")  # so that seed_everything's variables are removed afterwards
    monkeypatch.setenv("PL_SEED_WORKERS", "0")
    unbroken = run("preemptible.py", "unbroken", "--steps=40").out.splitlines()[-1]
    calls, step = itertools.count(1), torch.optim.Adam.step
    monkeypatch.setattr(torch.optim.Adam, "step", step_then_signal)
    for _ in range(2):
        with pytest.raises(SIGTERMException):
            run("preemptible.py", "preempted", "--steps=40")
    out, err = run("preemptible.py", "preempted", "--steps=40")
    assert out.splitlines()[-1] == unbroken
    assert unbroken.startswith("Finished at step 40")
    assert "SIGTERM at step 5. Saved" in err
    assert "SIGTERM at step 23. Saved" in err
    assert "DeviceGuard warning" not in err


def test_rehearse(run, accelerator):
    out, _ = run("rehearse.py")
    assert "noise" in out
    assert "rehearse.py:" in out
    assert "device=" in out


def test_plain_pytorch(run, accelerator):
    out, _ = run("plain_pytorch.py")
    assert "points.to(" in out
    assert "Parity: pass" in out


@pytest.mark.ecosystem
def test_fine_tune(run):
    pytest.importorskip("transformers")
    out, err = run("fine_tune.py")
    assert "(epoch 1, step 8): pass" in out
    assert "DeviceGuard warning" not in err


@pytest.mark.parametrize(
    "arguments",
    [
        ["--config", CONFIGS / "default.yaml"],
        ["--config", CONFIGS / "best_file.yaml"],
        ["--config", CONFIGS / "strict.yaml"],
        ["--trainer.max_epochs=2", "--trainer.callbacks+=lightning_devguard.DeviceGuard"],
    ],
    ids=["default", "best file", "strict", "flag"],
)
def test_lightning_cli(run, arguments):
    _, err = run("train.py", "fit", "--trainer.devices=1", *arguments)
    assert "pass (val_acc" in err
    assert "DeviceGuard warning" not in err


def test_two_processes():
    _, err = run_python(EXAMPLES / "train.py", "fit", "--config", CONFIGS / "two_processes.yaml")
    assert err.count("Of 2 files: 2 pass") == 1
    assert len(list(Path("lightning_logs/version_0/portable").glob("*.ckpt"))) == 2


def test_the_cli_shows_the_arguments_with_their_help(run, capsys):
    with pytest.raises(SystemExit):
        run("train.py", "fit", "--config", CONFIGS / "strict.yaml", "--print_config")
    (guard,) = yaml.safe_load(capsys.readouterr().out)["trainer"]["callbacks"]
    assert len(guard["init_args"]) == 15
    assert (guard["init_args"]["on_divergence"], guard["init_args"]["keep_last"]) == ("raise", 2)
    with pytest.raises(SystemExit):
        run("train.py", "fit", "--trainer.callbacks.help=lightning_devguard.DeviceGuard")
    assert "How many files to keep" in " ".join(capsys.readouterr().out.split())
