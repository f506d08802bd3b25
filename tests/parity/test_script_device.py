"""A script that chooses its device in a variable is checked as it would run on a machine without one."""

import subprocess
import sys
import types

import pytest
import torch

from lightning_devguard import DeviceGuard
from lightning_devguard.parity.environment import check_environment
from lightning_devguard.parity.replay import cpu_only
from tests.toys import loader, make_trainer, problems

SCRIPT = """
import argparse, torch
from tests.toys import Classifier
{choice}

class Net(Classifier):
    def __init__(self{argument}):
        super().__init__()
        self.where = {use}
        self.shift = torch.ones(16, device=self.where)

    def forward(self, x):
        return self.head(x + self.shift + torch.ones(16).to({late}))
"""


def fit(monkeypatch, accelerator, device, choice, use, argument="", late=None):
    source = SCRIPT.format(choice=choice, use=use, argument=argument, late=late or use).replace("GPU", device.type)
    monkeypatch.setitem(sys.modules, "__main__", main := types.ModuleType("__main__"))
    exec(source, vars(main))
    make_trainer(guard := DeviceGuard(), **accelerator).fit(main.Net(), loader(), loader())
    return guard


@pytest.mark.parametrize(
    ("choice", "use", "more", "name"),
    [
        ('DEVICE = "GPU"', "DEVICE", {}, "DEVICE"),
        ('device = torch.device("GPU:0")', "device", {}, "device"),
        ('class CFG: device = "GPU:0"', "CFG.device", {}, "CFG.device"),
        ('args = argparse.Namespace(device="GPU", rate=0.1)', "args.device", {}, "args.device"),
        ('config = {"run": {"device": "GPU"}}', 'config["run"]["device"]', {}, "config.run.device"),
        ("USE_CUDA = True", '"GPU" if USE_CUDA else "cpu"', {}, "USE_CUDA"),
        ('DEVICE = "GPU"', "where", {"argument": ", where=DEVICE", "late": "self.where"}, "DEVICE"),
    ],
)
def test_a_device_in_a_variable_passes_with_a_note(choice, use, more, name, accelerator, device, monkeypatch):
    guard = fit(monkeypatch, accelerator, device, choice, use, **more)
    assert (guard.reports[0].verdict, problems(guard.findings)) == ("pass", [])
    assert [finding.path for finding in guard.findings if finding.kind == "device-variable"] == [name]


@pytest.mark.parametrize(("use", "argument"), [('"GPU"', ""), ("where", ', where="GPU"')])
def test_a_device_that_the_constructor_spells_out_fails(use, argument, accelerator, device, monkeypatch):
    guard = fit(monkeypatch, accelerator, device, "", use, argument, "self.where")
    assert [finding.kind for finding in problems(guard.findings)] == ["load-error"]


def test_the_variable_that_hides_cuda_is_not_empty():
    """Windows drops an empty variable, and every GPU is visible again."""
    environment = {name: value for name, value in check_environment().items() if value}
    code = "import os; print(os.environ['CUDA_VISIBLE_DEVICES'], os.environ['HIP_VISIBLE_DEVICES'])"
    assert subprocess.check_output([sys.executable, "-S", "-c", code], env=environment).split() == [b"-1", b"-1"]


def test_apples_gpu_is_hidden_and_refused(monkeypatch):
    class OnMps(torch.Tensor):
        device = torch.device("mps")

    on_mps = torch.ones(1).as_subclass(OnMps)
    for home in (torch.backends.mps, torch.mps):
        monkeypatch.setattr(home, "is_available", lambda: True)
    cpu_only.hide_mps()
    try:
        assert not torch.backends.mps.is_available()
        assert torch.ones(1) + 1 == 2
        with pytest.raises(RuntimeError, match="mps"):
            on_mps + 1
    finally:
        cpu_only._NoMps().__exit__(None, None, None)
