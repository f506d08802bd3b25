"""A later check runs a script's classes as the script defines them today, or says that it could not."""

import shutil
import sys
import types
from pathlib import Path

import pytest

from lightning_devguard import DeviceGuard
from lightning_devguard.parity.record.scripts import read_excerpt
from lightning_devguard.tools.verify import verify_file
from tests.toys import loader, make_trainer

SCRIPT = """
import torch
from tests.toys import Classifier

GAIN = 2.0
WIDTH = 8
EPOCHS = 1
settings = {}
settings["shift"] = 1.0

def activation(x):
    return torch.relu(x)

class Net(Classifier):
    def __init__(self, width=WIDTH):
        super().__init__()

    def forward(self, x):
        model = self.head
        return activation(model(x)) * GAIN + settings["shift"]

model = Net()
torch.manual_seed(EPOCHS)
"""


@pytest.mark.parametrize(
    ("old", "new", "changed"),
    [
        ("EPOCHS = 1", "EPOCHS = 5", [False, False]),
        ("model = Net()", "model = Net(3)  # wider", [False, False]),
        ("torch.relu(x)", "torch.relu(\n x)  # the same", [False, False]),
        ("torch.relu", "torch.tanh", [True, False]),
        ("import torch", "import other as torch", [True, False]),
        ("GAIN = 2.0", "GAIN = 3.0", [False, True]),
        ('"shift"] = 1.0', '"shift"] = 0.0', [False, True]),
        ("model = Net()", "settings.clear()", [False, True]),
        ("model = Net()", "Net.forward = None", [False, True]),
    ],
)
def test_only_an_edit_that_the_class_depends_on_counts(old, new, changed):
    Path("a.py").write_text(SCRIPT)
    Path("b.py").write_text(SCRIPT.replace(old, new))
    before, after = (read_excerpt(name, ["Net"]).digests for name in ("a.py", "b.py"))
    assert [one != other for one, other in zip(before, after, strict=True)] == changed


def train(monkeypatch, file):
    main = types.ModuleType("__main__")
    if file:
        Path(file).write_text(SCRIPT)
        main.__file__ = file
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "__main__", main)
        exec(SCRIPT, vars(main))
        make_trainer(guard := DeviceGuard()).fit(main.model, loader(), loader())
    assert guard.reports[0].verdict == "pass"
    return guard.reports[0].checkpoint


def test_verify_follows_the_edits_of_a_script(monkeypatch):
    path = train(monkeypatch, "train.py")
    for old, new, verdict, says in [
        ("EPOCHS = 1", "EPOCHS = 5", "pass", "the same as in training"),
        ("torch.relu(x)", "x.clamp(min=0)", "pass", "has been edited since training"),
        ("torch.relu", "torch.tanh", "fail", "restore the code"),
        ("GAIN = 2.0", "GAIN = 3.0", "unverified", "the check never runs a script"),
    ]:
        Path("train.py").write_text(SCRIPT.replace(old, new))
        report = verify_file(path)
        assert report.verdict == verdict, report
        assert says in str(report)


def test_the_script_is_looked_for_in_a_copy_of_the_project(monkeypatch):
    path = train(monkeypatch, "train.py")
    Path("copy").mkdir()
    shutil.move("train.py", "copy")
    assert "train.py cannot be found" in str(verify_file(path))
    monkeypatch.chdir("copy")
    assert verify_file(path).verdict == "pass"


def test_a_notebooks_class_is_unverified_later(monkeypatch):
    report = verify_file(train(monkeypatch, None))
    assert report.verdict == "unverified"
    assert "notebook" in str(report)
