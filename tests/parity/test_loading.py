"""What a check says about the way that a checkpoint loads."""

import functools
import inspect
import pickle
import zipfile
from pathlib import Path

import torch

from lightning_devguard import DeviceGuard
from lightning_devguard.parity.replay.load_errors import describe
from lightning_devguard.tools.verify import verify_file
from tests.toys import Classifier, loader, make_trainer, problems


def fit(model):
    make_trainer(guard := DeviceGuard("guard")).fit(model, loader(), loader())
    return guard.reports[0]


def validated(init):
    """Raises an error of its own for a missing argument, as pydantic does."""

    @functools.wraps(init)
    def wrapper(self, **arguments):
        if missing := [name for name in list(inspect.signature(init).parameters)[1:] if name not in arguments]:
            raise ValueError(f"1 validation error for Model\n{missing[0]}\n  Field required")
        init(self, **arguments)

    return wrapper


class Validated(Classifier):
    @validated
    def __init__(self, sizes):
        super().__init__()


def test_a_missing_argument_is_recognised_whatever_the_constructor_raises():
    report = fit(Validated(sizes=[1]))
    assert report.verdict == "pass", report
    assert [(finding.kind, finding.path) for finding in report.findings] == [("loaded-into-copy", "sizes")]


def test_an_error_is_quoted_up_to_its_cause():
    error = ValueError("1 validation error for Model\nsizes\n  Field required.")
    assert describe(error) == "ValueError: 1 validation error for Model sizes Field required"


class WarmStarted(Classifier):
    def __init__(self, start, vocabulary, log, data):
        super().__init__()
        self.save_hyperparameters()
        self.head.load_state_dict(torch.load(start["weights"]))
        Path(vocabulary, "words.txt").read_text()
        with open(log, "a") as file:
            file.write("built")


def test_hyperparameters_that_name_what_the_constructor_reads_are_noted():
    torch.save(Classifier().head.state_dict(), "stage1.pt")
    Path("tokenizer").mkdir()
    Path("tokenizer/words.txt").touch()
    Path("data.csv").touch()
    report = fit(WarmStarted({"weights": "stage1.pt"}, "tokenizer", "log.txt", "data.csv"))
    assert (report.verdict, problems(report.findings)) == ("pass", [])
    noted = [finding.path for finding in report.findings if finding.kind == "needs-local-file"]
    assert sorted(noted) == ['start["weights"]', "vocabulary"]


def test_a_sidecar_of_another_release_is_calmly_unverified():
    path = fit(Classifier()).checkpoint
    Path(f"{path}.json").unlink()  # its test vector would answer in place of the sidecar
    with zipfile.ZipFile(f"{path}.parity", "w") as archive:
        archive.writestr("reference", pickle.GLOBAL + b"lightning_devguard.parity.reference\nReference\n" + pickle.STOP)
    report = verify_file(path)
    assert (report.verdict, problems(report.findings)) == ("unverified", [])
    assert "another release" in str(report)
